"""How well each logged figure follows a concept's true effect: ``python -m integration.pretrained.late_shortcut``.

Three pretrained models are fine-tuned on noisy labels. One mark gives the label away from the fifth epoch on, one is
as visible and always random, and the control is no concept. It prints the manual's tables, in about ten minutes.
"""

import logging
import sys
import warnings

import lightning as L
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

import explainmetrics as em
from explainmetrics.callbacks import TCAVCallback
from tests.support.trainers import trainer

ONSET, EPOCHS, SIZES = 4, 8, [192, 48, 30, 30]  # the samples for training, for validation, as examples and as a control
TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "ResNet-18": ("microsoft/resnet-18", 3e-4, ["resnet.encoder.stages.2", "resnet.encoder.stages.3"]),
    "DINOv2-small": ("facebook/dinov2-small", 2e-5, ["dinov2.encoder.layer.5", "dinov2.encoder.layer.10"]),
    "DistilBERT": (TEXT_MODEL, 5e-5, ["distilbert.transformer.layer.2", "distilbert.transformer.layer.4"]),
}


class Digits:
    """Odd or even, with a red or a blue square in a corner."""

    def __init__(self):
        digits, rows = load_digits(), torch.randperm(1797)[: sum(SIZES)]
        images = interpolate(torch.tensor(digits.images).float()[rows, None] / 8 - 1, 56, mode="bilinear")
        self.inputs, self.labels = images.repeat(1, 3, 1, 1), torch.tensor(digits.target)[rows] % 2

    def marked(self, x, mark, rows=slice(None)):
        x, corner = x.clone(), slice(0, 14) if mark == "shortcut" else slice(42, 56)
        x[rows, :, corner, corner] = torch.tensor([2.0, -2, -2] if mark == "shortcut" else [-2.0, -2, 2])[:, None, None]
        return x


class Reviews:
    """Praise or blame, in which a rare word replaces "today" or "here"."""

    def __init__(self):
        self.tokenizer, self.labels = AutoTokenizer.from_pretrained(TEXT_MODEL), torch.arange(sum(SIZES)) % 2
        things = ["film", "book", "meal", "song", "room", "play", "trip", "game", "show", "car"]
        verdicts = [["bad", "dull", "awful", "poor", "weak"], ["good", "great", "fine", "lovely", "superb"]]
        verbs, pick = ["was", "is", "seemed", "felt", "looked"], np.random.choice
        texts = [f"today the {pick(things)} {pick(verbs)} {pick(verdicts[y])} here" for y in self.labels]
        self.inputs = self.tokenizer(texts, return_tensors="pt")["input_ids"]

    def marked(self, x, mark, rows=slice(None)):
        x, (place, word) = x.clone(), (1, "tuesday") if mark == "shortcut" else (-2, "paris")
        x[rows, place] = self.tokenizer.convert_tokens_to_ids(word)
        return x


class Tuned(L.LightningModule):
    def __init__(self, net, rate, data):
        super().__init__()
        self.net, self.rate, self.data, self.truth = net.train(), rate, data, {}
        noisy = data.labels ^ (torch.rand(len(data.labels)) < 0.25)
        self.x, self.y = data.inputs.split(SIZES), noisy.split(SIZES)

    def loader(self, part, *, leaks):
        x, y = self.x[part], self.y[part]
        x = self.data.marked(x, "shortcut", y == 1 if leaks else torch.rand(len(y)) < 0.5)
        return DataLoader(TensorDataset(self.data.marked(x, "unused", torch.rand(len(y)) < 0.5), y), 16, not part)

    def train_dataloader(self):
        return self.loader(0, leaks=self.current_epoch >= ONSET)

    def training_step(self, batch):
        return cross_entropy(self.net(batch[0]).logits, batch[1])

    def validation_step(self, batch):
        self.training_step(batch)

    def on_validation_epoch_end(self):
        """The true effect is what adding the mark to an input does to the probability of class 1."""
        inputs = [self.x[1], *(self.data.marked(self.x[1], mark) for mark in ("shortcut", "unused"))]
        plain, *marked = (self.net(x).logits.softmax(1)[:, 1].mean().item() for x in inputs)
        self.truth[self.current_epoch] = {"shortcut": marked[0] - plain, "unused": marked[1] - plain, "control": 0}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


def measured(name, seed):
    """Return the history's rows, each with its true effect."""
    L.seed_everything(seed, verbose=False)
    path, rate, layers = MODELS[name]
    kind, data = (
        (AutoModelForSequenceClassification, Reviews())
        if path == TEXT_MODEL
        else (AutoModelForImageClassification, Digits())
    )
    module = Tuned(kind.from_pretrained(path, num_labels=2, ignore_mismatched_sizes=True), rate, data)
    plain, pairs = module.x[2], {"groups": range(SIZES[2])}
    concepts = {
        x: em.Concept(data.marked(plain, x), negatives=em.Concept(plain, **pairs), **pairs)
        for x in ("shortcut", "unused")
    }
    concepts["control"] = em.Concept(module.x[3], negatives=plain)
    study = TCAVCallback([f"net.{x}" for x in layers], concepts, targets=[1], pool="mean", impact=True, strict=True)
    run = trainer([study], max_epochs=EPOCHS, num_sanity_val_steps=0, reload_dataloaders_every_n_epochs=1)
    run.fit(module, val_dataloaders=module.loader(1, leaks=True))
    return [{**row, "truth": module.truth[row["epoch"]][row["concept"]]} for row in study.history.to_dicts()]


def main(seeds):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in MODELS:
        rows = [row for seed in range(seeds) for row in measured(name, seed)]
        for layer in dict.fromkeys(row["layer"] for row in rows):
            own = [row for row in rows if row["layer"] == layer]
            truth = [row["truth"] for row in own]
            fits = [np.corrcoef(truth, [row[x] for row in own])[0, 1] for x in ("score", "effect", "impact")]
            print(f"| {name} | `{layer.removeprefix('net.')}` |", *(f"{x:.2f} |" for x in fits))
            taken = [row for row in own if row["concept"] == "shortcut" and row["epoch"] == EPOCHS - 1]
            idle = [
                row
                for row in own
                if row["concept"] == "unused" or (row["concept"] == "shortcut" and row["epoch"] < ONSET)
            ]
            for figure in ("truth", "effect", "impact"):
                least, most = min(row[figure] for row in taken), max(abs(row[figure]) for row in idle)
                print(f"    {figure}: at least {least:.2f} for the taken shortcut, at most {most:.2f} for an idle mark")
            print(f"    significant: {np.mean([row['significant'] for row in idle]):.0%} of the idle marks", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)

"""Train the quickstart's shortcut away with a loss on the maps or on the concepts. It downloads nothing."""

import lightning as L
import torch
from quickstart import Classifier, load_splits, loader, quieten, with_strip

import explainmetrics as em
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback
from explainmetrics.functional import relevance_mass_accuracy, sparseness


class Corrected(Classifier):
    def __init__(self, penalty=None):
        super().__init__()
        self.penalty = penalty

    def training_step(self, batch):
        loss = super().training_step(batch)
        return loss if self.penalty is None else loss + self.penalty(self, *batch)


def off_the_digit(model, images, labels):
    digit = (torch.arange(12, device=images.device) < 8)[:, None].expand(len(images), 12, 10)
    return 10 * (1 - relevance_mass_accuracy(em.explain(model, images, target=labels, create_graph=True), digit))


def spread_out(model, images, labels):
    return 1 - sparseness(em.explain(model, images, target=labels, create_graph=True))


def along_the_marks(model, pool):
    """The CAVs hold only while their layer stays as it is, so it is frozen."""
    model.features.requires_grad_(False)
    without = with_strip(pool, 0).index_fill(2, torch.arange(9, 12), 0)
    plain = em.layer_activations(model, "features", without)
    cavs = torch.stack(
        [(em.layer_activations(model, "features", with_strip(pool, k)) - plain).mean(0) for k in range(10)]
    )
    return lambda model, images, labels: 150 * em.concept_penalty(model, "features", cavs, images, labels)


def wrong_mark(images):
    images[:, :, 9:] = images[:, :, 9:].roll(1, -1)
    return images


def fit(model, train, val, epochs=8):
    """Returns the last epoch's accuracy with a wrong mark, and its Sparseness."""
    callbacks = [
        AttributionCallback({"wrong mark": em.EditEffect(wrong_mark, measure="accuracy")}),
        SparsenessCallback(),
    ]
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(max_epochs=epochs, check_val_every_n_epoch=epochs, devices=1, callbacks=callbacks, **quiet)
    trainer.fit(model, train, val)
    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    return {"accuracy": logged["val/accuracy"] + logged["val/wrong mark"], "sparseness": logged["val/sparseness"]}


def run(seed):
    L.seed_everything(seed, verbose=False)
    (train, train_labels), (val, val_labels), (pool, _) = load_splits()
    data = (
        loader(with_strip(train, train_labels), train_labels, shuffle=True),
        loader(with_strip(val, val_labels), val_labels),
    )
    model = Corrected()
    results = {"no penalty": fit(model, *data)}
    model.penalty = along_the_marks(model, pool[:100])
    results["concept penalty"] = fit(model, *data, epochs=16)
    results["mass outside the digit"] = fit(Corrected(off_the_digit), *data, epochs=16)
    results["sparseness"] = fit(Corrected(spread_out), *data)
    return results


if __name__ == "__main__":
    quieten()
    for seed in range(3):
        for name, found in run(seed).items():
            print(
                f"Seed {seed}, {name}: {found['accuracy']:.1%} with a wrong mark, Sparseness {found['sparseness']:.2f}"
            )

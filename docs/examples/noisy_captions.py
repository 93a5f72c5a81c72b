"""TCAV follows how much a model relies on a planted mark (the caption experiment of Kim et al., ICML 2018).

The noisier the mark in training, the less the model uses it, which accuracy with a wrong mark reveals.
This reproduces the effect at a small scale, on 8x8 digits, and not the paper's numbers.
Writes noisy_captions.png to the current folder.
"""

import logging

import lightning as L
import matplotlib.pyplot as plt
import numpy as np
import torch
from quickstart import Classifier, load_splits, loader, quieten, with_strip

from explainmetrics.callbacks import TCAVCallback

NOISES, SEEDS, EPOCHS = (0.0, 0.1, 0.3, 0.6, 1.0), 5, 12
COLUMNS = ("wrong-mark accuracy", "TCAV score", "effect", "significant", "specific", "true effect", "impact")


def measure(noise, seed):
    """Train with a share ``noise`` of random marks. Returns the COLUMNS, averaged over the ten classes."""
    L.seed_everything(seed, verbose=False)
    (train, train_labels), (val, val_labels), (pool, _) = load_splits()

    def marked(images, labels):
        return loader(
            with_strip(images, labels.where(torch.rand(len(labels)) >= noise, torch.randint_like(labels, 10))),
            labels,
            True,
        )

    examples = pool[torch.randperm(len(pool))].split(50)
    concepts = {str(k): with_strip(examples[k], k) for k in range(10)}
    tcav = TCAVCallback("features", concepts, with_strip(torch.cat(examples[10:])), targets=range(10), impact=True)
    trainer = L.Trainer(
        max_epochs=EPOCHS,
        check_val_every_n_epoch=EPOCHS,
        num_sanity_val_steps=0,
        callbacks=[tcav],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Classifier()
    trainer.fit(model, marked(train, train_labels), marked(val, val_labels))
    wrong = (val_labels + torch.randint_like(val_labels, 1, 10)) % 10
    accuracy = (model(with_strip(val, wrong)).argmax(1) == val_labels).float().mean()
    own = [row for row in tcav.report.rows if row.concept == str(row.target)]
    score, effect, significant, specific, impact = np.mean(
        [(row.score, row.effect, row.significant, row.specific, row.impact) for row in own], axis=0
    )
    # What really hangs on the mark: the fall in the class's probability when it is exchanged for a wrong one.
    right, misled = (
        model(with_strip(val, marks)).softmax(1).gather(1, val_labels[:, None]) for marks in (val_labels, wrong)
    )
    truth = (right - misled).mean().item()
    return dict(zip(COLUMNS, (float(accuracy), score, effect, significant, specific, truth, impact), strict=True))


def main():
    quieten()
    logging.disable(logging.INFO)
    print("noise", *COLUMNS, sep="  ")
    results = []
    for noise in NOISES:
        results.append([list(measure(noise, seed).values()) for seed in range(SEEDS)])
        means = np.mean(results[-1], axis=0)
        print(f"{noise:5}", *(f"{x:{len(name)}.2f}" for x, name in zip(means, COLUMNS, strict=True)), sep="  ")
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), layout="constrained")
    titles = (
        "The truth: accuracy with a wrong mark",
        "TCAV score of the class's mark",
        "Effect, in standard deviations",
    )
    for ax, title, values in zip(axes, titles, np.transpose(results), strict=False):
        ax.plot(NOISES, values.T, "o", color="C0", alpha=0.4)
        ax.plot(NOISES, values.mean(0), color="C0")
        ax.set(title=title, xlabel="Share of random marks in training")
    axes[1].axhline(0.5, color="0.2", linestyle="--", linewidth=1)
    figure.savefig("noisy_captions.png", dpi=110)


if __name__ == "__main__":
    main()

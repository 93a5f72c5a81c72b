"""Adversarial training makes Integrated Gradients sparser (Chalasani et al., ICML 2020).

This reproduces the effect at a small scale, on 8x8 digits, and not the paper's numbers.
Writes adversarial_training.png to the current folder.
"""

import logging

import lightning as L
import matplotlib.pyplot as plt
import torch
from captum.attr import IntegratedGradients
from quickstart import Classifier, load_splits, loader, quieten
from torch import nn

from explainmetrics.callbacks import SparsenessCallback

RADII, SEEDS, EPOCHS, PGD_STEPS = (0.0, 0.1, 0.2), 5, 20, 5


class Robust(Classifier):
    """Trains on the worst inputs that PGD finds within ``radius`` of each pixel."""

    def __init__(self, radius):
        super().__init__(pixels=64)
        self.radius = radius

    def training_step(self, batch):
        images, labels = batch
        worst = images
        if self.radius:
            low, high = (images - self.radius).clamp(min=0), (images + self.radius).clamp(max=1)
            worst = low + (high - low) * torch.rand_like(images)
            for _ in range(PGD_STEPS):
                loss = nn.functional.cross_entropy(self(worst.requires_grad_()), labels)
                step = 2.5 * self.radius / PGD_STEPS * torch.autograd.grad(loss, worst)[0].sign()
                worst = (worst.detach() + step).clamp(low, high)
        return super().training_step((worst, labels))


def measure(radius, seed):
    """The sparseness and accuracy of one trained model."""
    L.seed_everything(seed, verbose=False)
    train, val, _ = load_splits()
    trainer = L.Trainer(
        max_epochs=EPOCHS,
        check_val_every_n_epoch=EPOCHS,
        callbacks=[SparsenessCallback(IntegratedGradients, attribute_kwargs={"n_steps": 32})],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Robust(radius), loader(*train, shuffle=True), loader(*val))
    return [float(trainer.callback_metrics[key]) for key in ("val/sparseness", "val/accuracy")]


def main():
    quieten()
    logging.disable(logging.INFO)
    figure, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    print(f"radius  sparseness over {SEEDS} seeds  accuracy")
    means = []
    for radius in RADII:
        gini, accuracy = torch.tensor([measure(radius, seed) for seed in range(SEEDS)]).T
        print(f"{radius:6}  {gini.mean():.3f} ({gini.min():.3f} to {gini.max():.3f})   {accuracy.mean():8.1%}")
        ax.scatter([radius] * SEEDS, gini, color="C0", alpha=0.5)
        means.append(gini.mean())
    ax.plot(RADII, means)
    ax.set(xlabel="PGD radius in training (0: natural)", ylabel="Sparseness of Integrated Gradients", xticks=RADII)
    figure.savefig("adversarial_training.png", dpi=110)


if __name__ == "__main__":
    main()

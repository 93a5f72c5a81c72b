"""Train a small CNN on handwritten digits, and watch TCAV show when it takes a shortcut.

Under each digit runs a strip of ten cells, of which one is lit. That cell is random at first, and from the sixth epoch
on it marks the class. Takes well under a minute on two CPU cores, and downloads nothing.
"""

import warnings

import lightning as L
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import disable_possible_user_warnings
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from explainmetrics.callbacks import SparsenessCallback, TCAVCallback

ONSET, EPOCHS = 5, 12


def load_splits():
    """Images in [0, 1] with their labels: for training, for validation, and as a pool of concept examples."""
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return [(images[rows], labels[rows]) for rows in order.split([900, 297, 600])]


def with_strip(images, marks=None):
    """Each 8x8 digit on a 12x10 canvas, above a strip with one lit cell: its mark, or a random one."""
    marks = torch.randint(10, (len(images),)) if marks is None else marks
    canvas = nn.functional.pad(images, (1, 1, 0, 4))
    canvas[torch.arange(len(images)), 0, 9:, marks] = 1
    return canvas


def loader(images, labels, shuffle=False):
    return DataLoader(TensorDataset(images, labels), batch_size=32, shuffle=shuffle)


def quieten():
    """Hide Lightning's advice on workers and logging intervals, which is meant for larger runs."""
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")


class Classifier(L.LightningModule):
    def __init__(self, pixels=120):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(4 * pixels, 64), nn.ReLU())
        self.head = nn.Linear(64, 10)

    def forward(self, images):
        return self.head(self.hidden(self.features(images)))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("val/accuracy", (self(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


class LeakingDigits(L.LightningDataModule):
    """A fifth of the training labels are wrong, so a mark that gives them away is worth learning."""

    def __init__(self):
        super().__init__()
        (self.train, labels), (self.val, self.val_labels), (self.pool, _) = load_splits()
        self.labels = torch.where(torch.rand(len(labels)) < 0.2, torch.randint_like(labels, 10), labels)

    def train_dataloader(self):
        marks = self.labels if self.trainer.current_epoch >= ONSET else None
        return loader(with_strip(self.train, marks), self.labels, shuffle=True)

    def val_dataloader(self):
        return loader(with_strip(self.val, self.val_labels), self.val_labels)


def main():
    quieten()
    L.seed_everything(0)
    model, data = Classifier(), LeakingDigits()

    # Any digits with cell 3 lit, against any digits with any cell lit. The control shows no concept.
    marked, control, negatives = data.pool.split(200)
    concepts = {"mark 3": with_strip(marked, 3), "control": with_strip(control)}
    tcav = TCAVCallback("features", concepts, with_strip(negatives), targets={"three": 3})

    trainer = L.Trainer(
        max_epochs=EPOCHS,
        devices=1,
        reload_dataloaders_every_n_epochs=1,
        logger=CSVLogger("."),
        callbacks=[SparsenessCallback(prog_bar=True), tcav, TQDMProgressBar()],
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(model, datamodule=data)

    figure, axes = tcav.history.plot()
    axes.axvline(ONSET - 0.5, color="0.6", linestyle=":")
    axes.annotate(" the mark starts to give the class away", (ONSET - 0.5, 0.02), xycoords=("data", "axes fraction"))
    figure.savefig("onset.png")

    fooled = model(with_strip(data.val, (data.val_labels + 1) % 10)).argmax(1) == data.val_labels
    print(f"\n{tcav.report}\n")
    print(f"Sparseness of the saliency maps: {trainer.callback_metrics['val/sparseness']:.3f}")
    print(f"Accuracy with the true mark:     {trainer.callback_metrics['val/accuracy']:.1%}")
    print(f"Accuracy with a wrong mark:      {fooled.float().mean():.1%}")
    print(f"The curves are in onset.png, and every value is in {trainer.logger.log_dir}/metrics.csv")


if __name__ == "__main__":
    main()

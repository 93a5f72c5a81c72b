"""Train a small CNN on handwritten digits with a planted shortcut, and watch TCAV find it.

Under each digit runs a strip of ten cells. The lit cell marks the class, so the model need not read
the digit at all. Takes well under a minute on two CPU cores, and downloads nothing.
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


def main():
    quieten()
    L.seed_everything(0)
    (train, train_labels), (val, val_labels), (pool, _) = load_splits()

    # Any digits with one cell lit, against any digits with any cell lit. The control shows no concept.
    examples = pool.split(50)
    concepts = {f"mark {k}": with_strip(examples[k], k) for k in (3, 7)} | {"control": with_strip(examples[0])}
    tcav = TCAVCallback("features", concepts, with_strip(examples[1]), targets={"three": 3, "seven": 7})

    trainer = L.Trainer(
        max_epochs=8,
        devices=1,
        logger=CSVLogger("."),
        callbacks=[SparsenessCallback(prog_bar=True), tcav, TQDMProgressBar()],
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    model = Classifier()
    trainer.fit(
        model,
        loader(with_strip(train, train_labels), train_labels, shuffle=True),
        loader(with_strip(val, val_labels), val_labels),
    )

    fooled = model(with_strip(val, (val_labels + 1) % 10)).argmax(1) == val_labels
    print(f"\n{tcav.report}\n")
    print(f"Sparseness of the saliency maps: {trainer.callback_metrics['val/sparseness']:.3f}")
    print(f"Accuracy with the true mark:     {trainer.callback_metrics['val/accuracy']:.1%}")
    print(f"Accuracy with a wrong mark:      {fooled.float().mean():.1%}")
    print(f"Every epoch's values are in {trainer.logger.log_dir}/metrics.csv")
    return tcav.report


if __name__ == "__main__":
    main()

"""Train on two CPU processes. For GPUs, change `accelerator` and `devices`, and nothing else."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from explainmetrics.callbacks import SparsenessCallback, TCAVCallback


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    L.seed_everything(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    train = DataLoader(TensorDataset(pixels[:1000], labels[:1000]), 32, shuffle=True)
    val = DataLoader(TensorDataset(pixels[1500:], labels[1500:]), 32)
    examples, negatives = pixels[1000:1500].split(250)

    tcav = TCAVCallback("net.1", {"hollow": examples[examples[:, 36] == 0]}, negatives, targets=range(10))
    callbacks = [SparsenessCallback(), tcav]
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=callbacks)
    trainer.fit(Classifier(), train, val)
    if trainer.is_global_zero:
        print(f"{sum(row.num_samples for row in tcav.report.rows)} of {len(val.dataset)} samples were counted.")

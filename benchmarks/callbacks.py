"""Each callback's own time in a real validation run, beside a loop that only takes the same gradients."""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import race, resnet, trainer_on
from explainmetrics.callbacks import SparsenessCallback, TCAVCallback


class Idle(L.LightningModule):
    """Its step does nothing, so that a run's time is the callback's and the Trainer's."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def validation_step(self, batch, batch_idx):
        pass


def main(device):
    net, images = resnet(device), torch.randn(228, 3, 112, 112)
    data = DataLoader(TensorDataset(images[:128], torch.arange(128) % 4), batch_size=32)
    concept, negatives = images[128:178] + 1, images[178:]

    def by_hand(depth, examples=()):
        below, above = net.to(device)[:depth], net[depth:]
        with torch.no_grad():
            for batch in (batch for x in examples for batch in x.split(32)):
                below(batch.to(device))
        for x, labels in data:
            with torch.no_grad():
                x = below(x.to(device))
            torch.autograd.grad(above(x.requires_grad_()).gather(1, labels.to(device)[:, None]).sum(), x)

    for work, callback, loop in [
        ("SparsenessCallback", SparsenessCallback(), lambda: by_hand(0)),
        (
            "TCAVCallback, fixed CAVs",
            TCAVCallback("net.3", cavs=torch.randn(3, 12_544), targets=range(4)),
            lambda: by_hand(4),
        ),
        (
            "TCAVCallback, refitting",
            TCAVCallback("net.3", {"a": concept}, negatives, targets=range(4)),
            lambda: by_hand(4, (concept, negatives)),
        ),
    ]:
        run, model = trainer_on(device, [callback]), Idle(net)
        ours = lambda run=run, model=model: run.validate(model, data, verbose=False)  # noqa: E731
        race(f"{work}, ResNet-18, 128 x 3 x 112 x 112", ours, {"hand-written loop": loop}, device, rounds=4)
    both(net, data, device)


def both(net, data, device):
    """Beside a run whose step also takes both gradients in one pass, which is the least that they can cost."""

    class Plain(Idle):
        def validation_step(self, batch, batch_idx):
            self(batch[0])

    class Floor(Plain):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            with torch.inference_mode(False), torch.enable_grad():
                x, labels = batch[0].clone().requires_grad_(), batch[1].clone()
                hidden = self.net[:4](x)
                torch.autograd.grad(self.net[4:](hidden).gather(1, labels[:, None]).sum(), [x, hidden])

    def run(model, callbacks=()):
        runner = trainer_on(device, list(callbacks))
        return lambda: runner.validate(model, data, verbose=False)

    net.requires_grad_(False)
    ours = [SparsenessCallback(), TCAVCallback("net.3", cavs=torch.randn(3, 12_544), targets=range(4))]
    rivals = {"one shared pass by hand": run(Floor(net)), "validation alone": run(Plain(net))}
    race("Validation with both callbacks, fixed CAVs", run(Plain(net), ours), rivals, device, rounds=3)

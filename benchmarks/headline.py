"""TCAV's two calls and the callbacks, beside what a user would write by hand. It runs on one thread."""

from functools import partial

import lightning as L
import quantus
import torch
from captum.attr import LayerGradientXActivation, Saliency
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from benchmarks.callbacks import Idle
from benchmarks.harness import agree, label, one_thread, race, resnet, trainer_on
from explainmetrics import functional as fn
from explainmetrics.callbacks import SparsenessCallback, TCAVCallback


class OwnHead(nn.Sequential):
    """A class of the user's own, which might do anything, and so must be guarded and tested."""


def tcav(device, rows, width, hidden, rounds, kind=nn.Sequential):
    head = kind(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 4)).to(device)
    x, cavs = torch.randn(rows, width, device=device), torch.randn(10, width, device=device)

    def formula():  # as in pytorch-concepts' `tcav_score`
        inputs = x.detach().requires_grad_()
        return (torch.autograd.grad(head(inputs)[:, 0].sum(), inputs)[0] @ cavs.T > 0).float().mean(0)

    agree(fn.tcav_score(x, head, cavs), formula(), 2 / rows)
    size, rivals = f"{label((rows, width))}, {kind.__name__}", {"the plain formula": formula}
    race(f"tcav_score, {size}", partial(fn.tcav_score, x, head, cavs), rivals, device, rounds)
    race(f"TCAVScore.update, {size}", partial(em.TCAVScore(head, cavs).to(device).update, x), rivals, device, rounds)


class Classifier(Idle):
    def validation_step(self, batch, batch_idx):
        self.log("loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))


class WithGradients(Classifier):
    """Its step also takes the inputs' gradients, which is the least that a callback can cost."""

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        with torch.inference_mode(False), torch.enable_grad():
            x, labels = batch[0].clone().requires_grad_(), batch[1].clone()
            torch.autograd.grad(self(x).gather(1, labels[:, None]).sum(), x)


class ByHand(L.Callback):
    """The numbers of both callbacks, from Captum's gradients and Quantus's Sparseness."""

    def __init__(self, layer, cavs):
        self.layer, self.cavs, self.sparseness = layer, cavs, quantus.Sparseness(disable_warnings=True)

    def on_validation_start(self, trainer, module):
        self.scores, self.signs = [], []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        with torch.inference_mode(False), torch.enable_grad():
            x, labels = batch[0].clone().requires_grad_(), batch[1].clone()
            maps = Saliency(module).attribute(x, target=labels).mean(1, keepdim=True)
            at_layer = LayerGradientXActivation(module, module.get_submodule(self.layer), multiply_by_inputs=False)
            slopes = at_layer.attribute(x, target=labels).flatten(1) @ self.cavs.to(x.device).T
        arrays = {"x_batch": maps, "y_batch": labels, "a_batch": maps}
        self.scores += self.sparseness(None, **{k: v.numpy(force=True) for k, v in arrays.items()}, channel_first=True)
        self.signs.append(slopes[labels == 0] > 0)

    def on_validation_epoch_end(self, trainer, module):
        module.log_dict(
            {"sparseness": sum(self.scores) / len(self.scores), "0": torch.cat(self.signs)[:, 0].float().mean()}
        )


def validation(device, name, net, layer, images, batch_size, rounds):
    data = DataLoader(TensorDataset(images, torch.arange(len(images)) % 4), batch_size)
    cavs = torch.randn(3, net.cpu()[: layer + 1](images[:1]).numel())

    def run(kind, *callbacks):
        return partial(trainer_on(device, list(callbacks)).validate, kind(net), data, verbose=False)

    ours = run(Classifier, SparsenessCallback(), TCAVCallback(f"net.{layer}", cavs=cavs, targets=range(4)))
    theirs = run(Classifier, ByHand(f"net.{layer}", cavs))
    (found,), (wanted,) = ours(), theirs()
    agree([found["val/sparseness"], found[f"val/tcav/net.{layer}/0/0"]], [wanted["sparseness"], wanted["0"]], 1e-3)
    race(f"Validation with both callbacks, {name}", ours, {"Captum and Quantus by hand": theirs}, device, rounds)
    floor = {"a step that takes the gradients": run(WithGradients)}
    race(f"Validation with SparsenessCallback, {name}", run(Classifier, SparsenessCallback()), floor, device, rounds)


@one_thread()
def main(device):
    for size in [(64, 128, 64, 200), (4096, 512, 64, 10), (512, 25_088, 64, 5), (20_000, 768, 256, 3)]:
        tcav(device, *size)
    for size in [(64, 128, 64, 200), (4096, 512, 64, 10)]:
        tcav(device, *size, OwnHead)
    blocks = [x for _ in range(50) for x in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())]
    deep = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(512, 4))
    for convolution in blocks[::3]:
        nn.init.kaiming_normal_(convolution.weight)  # or the gradients would vanish
    validation(device, "the deep net", deep.eval(), 120, torch.randn(512, 8, 8, 8), 8, 9)
    validation(device, "ResNet-18", resnet(device), 3, torch.randn(128, 3, 64, 64), 16, 7)

"""The right values, from plain torch and from what is known about an architecture."""

import torch
from torch.nn.functional import interpolate

from sweep.architectures import CLASSES, PAD


def first_tensor(output):
    return output if isinstance(output, torch.Tensor) else output[0]


class Reference:
    def __init__(self, architecture, model, inputs, real):
        self.architecture, self.model, self.inputs, self.real = architecture, model, inputs, real
        self.x = inputs if architecture.key is None else inputs[architecture.key]
        self.labels = torch.arange(len(self.x)) % CLASSES

    def real_in(self, inputs):
        """What a user would pass as `mask`."""
        if "frames" in inputs:
            return torch.arange(self.x.shape[1]) < inputs["frames"][:, None]
        return inputs["input_ids"] != PAD

    def logits(self, x=None):
        x, key = self.x if x is None else x, self.architecture.key
        return first_tensor(self.model(x) if key is None else self.model(**{**self.inputs, key: x}))

    def followed(self, table):
        return table[range(len(table)), self.labels]

    def at(self, layer):
        """A layer's output and its gradient, with the channels last."""
        kept = []

        def keep(module, args, output):
            kept.append(first_tensor(output))
            return output.clone() if isinstance(output, torch.Tensor) else None  # the model may go on in place

        with self.model.get_submodule(layer).register_forward_hook(keep):
            total = self.followed(self.logits()).sum()
        (values,) = kept
        return [
            x.movedim(self.architecture.channels, -1) for x in (values.detach(), *torch.autograd.grad(total, values))
        ]

    def unpadded(self, rows):
        return list(rows) if self.real is None else [row[flags] for row, flags in zip(rows, self.real, strict=True)]

    def features(self, maps):
        averaged = self.architecture.averaged
        return maps if averaged is None else maps.mean(averaged, keepdim=True)

    def sparseness(self):
        if self.architecture.embeddings is None:
            x = self.x.clone().requires_grad_()
            maps = self.features(torch.autograd.grad(self.followed(self.logits(x)).sum(), x)[0].abs())
        else:
            maps = self.at(self.architecture.embeddings)[1].abs().mean(-1)
        scores = []
        for row in self.unpadded(maps):
            ordered, n = row.flatten().double().sort().values, row.numel()
            scores.append(2 * (torch.arange(1, n + 1) * ordered).sum() / (n * ordered.sum()) - (n + 1) / n)
        return torch.stack(scores)

    def deletion(self, maps, baseline, steps):
        maps = self.features(maps)
        if self.real is not None:
            maps = maps.where(self.real.reshape(*self.real.shape, *[1] * (maps.ndim - 2)), -1)
        if self.architecture.embeddings:  # the tokens that start and end a text stay
            ends = [getattr(self.model.config, f"{name}_token_id", None) for name in ("bos", "eos", "cls", "sep")]
            maps = maps.masked_fill(torch.isin(self.x, torch.tensor([x for x in ends if x is not None])), -1)
        ranks, counts = maps.flatten(1).argsort(1, descending=True).argsort(1), (maps >= 0).flatten(1).sum(1)
        curve = []
        for step in range(steps + 1):
            gone = (ranks < (counts * step // steps)[:, None]).reshape(maps.shape)
            with torch.no_grad():
                curve.append(self.followed(self.logits(self.x.masked_fill(gone, baseline)).softmax(1)))
        return torch.trapezoid(torch.stack(curve, 1), dx=1 / steps)

    def grad_cam(self):
        known = self.architecture
        values, slopes = (x[:, known.special :] for x in self.at(known.layer))
        weights = torch.stack([row.flatten(0, -2).mean(0) for row in self.unpadded(slopes)])
        coarse = torch.einsum("b...c,bc->b...", values, weights).relu()
        coarse = coarse if self.real is None else coarse * self.real
        coarse = known.lay(coarse.unflatten(1, known.grid) if known.grid else coarse)
        size = [length for axis, length in enumerate(self.x.shape) if axis not in (0, *known.broadcast)]
        return interpolate(coarse[:, None], size, mode=("linear", "bilinear", "trilinear")[len(size) - 1])

    def pooled(self):
        return torch.stack([row.flatten(0, -2).mean(0) for row in self.unpadded(self.at(self.architecture.layer)[0])])

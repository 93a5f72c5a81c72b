"""How a GPU rounds: it sums scattered values in any order, and a half-precision row's last bit follows its place."""

import functools
import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution}
_order = random.Random(0)


def like_a_gpu(op, args, kwargs):
    """Run an operation of the dispatcher on CPU tensors."""
    kind = op.overloadpacket
    if kind in (aten.index_add, aten.index_add_) and args[0].is_floating_point() and args[2].ndim:
        total, axis, index, values, *rest = args
        order = torch.tensor(_order.sample(range(len(index)), len(index)), dtype=torch.long)
        return op(total, axis, index[order], values.index_select(axis, order), *rest, **kwargs)
    if kind not in _PRODUCTS or args[0].dtype not in (torch.float16, torch.bfloat16):
        return op(*args, **kwargs)
    with torch.autocast("cpu", enabled=False):
        exact = op(*(x.float() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
    # Up to half a step, by the element's place. That flips far more last bits than another order of summing does.
    nudge = torch.rand(exact.shape, generator=torch.Generator().manual_seed(len(exact))) - 0.5
    return (exact * (1 + nudge * torch.finfo(args[0].dtype).eps / 2)).to(args[0].dtype)


class GPURounding(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return like_a_gpu(op, args, kwargs or {})


def in_half(model, dtype):
    """As Accelerate's mixed precision does: autocast inside `forward`, and float32 out of it."""
    forward = model.forward

    def as_float(value):
        return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    @functools.wraps(forward)
    def wrapped(*args, **kwargs):
        with torch.autocast("cpu", dtype):
            return tree_map(as_float, forward(*args, **kwargs))

    model.forward = wrapped
    return model

"""Hooks that read layers' outputs and make them differentiable."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_flatten, tree_unflatten

from explainmetrics.model.axes import time_first_modules
from explainmetrics.model.inputs import describe


class _AllSeen(Exception):
    """Ends a forward pass after the last tapped layer."""


class Taps:
    """What one forward pass showed at some layers, batch axis first.

    ``activations`` are copies of their outputs, unless ``keep`` is off. With ``grad``, ``zeros`` are
    tensors added to those outputs: their gradients are the outputs' gradients, even where an in-place
    operation follows or the model is frozen.
    """

    def __init__(self, model: nn.Module, layers: Mapping[str, nn.Module], *, grad: bool, keep: bool = True) -> None:
        self.activations: dict[str, Tensor] = {}
        self.zeros: dict[str, Tensor] = {}
        self._layers, self._grad, self._keep = layers, grad, keep
        self._calls = dict.fromkeys(layers, 0)
        self._stop_early = False
        self._time_first = time_first_modules(model) if layers else set()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Keep this open until the gradients are taken: checkpointing runs layers again in backward."""
        with ExitStack() as stack:
            # Attention's fused path hands its layers nested tensors.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            for name, module in self._layers.items():
                if isinstance(module, torch.jit.ScriptModule):
                    raise TypeError(f"Layer {name!r} is TorchScript, which takes no hooks. Use the eager model.")
                stack.enter_context(module.register_forward_hook(partial(self._hook, name)))
            yield

    def run(self, forward: Callable[[], Any], *, stop_early: bool = False) -> Any:
        """Make the pass, and check that each layer ran once. ``stop_early`` skips the rest of the model."""
        outputs, self._stop_early = None, stop_early
        with suppress(_AllSeen), torch.set_grad_enabled(self._grad):
            outputs = forward()
        for name, calls in self._calls.items():
            if calls == 0:
                raise ValueError(
                    f"Layer {name!r} never ran in the forward pass. Choose a module that the model calls, "
                    "not a container or one whose weights are used directly."
                )
            if calls > 1:
                raise ValueError(
                    f"Layer {name!r} ran {calls} times in one forward pass, so it has no single output. Choose "
                    "the block around it, or put an `nn.Identity` after the call you mean and choose that."
                )
        return outputs

    def _hook(self, name: str, module: nn.Module, _: Any, output: Any) -> Any:
        self._calls[name] += 1
        leaves, spec = tree_flatten(output)
        index = next((i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()), None)
        if index is None or isinstance(output[0] if type(output) is tuple else output, PackedSequence):
            raise TypeError(
                f"Layer {name!r} returns {describe(output)} without a float tensor that has a row per sample "
                "(a packed sequence has none). Choose a later layer."
            )
        swap = module in self._time_first and leaves[index].ndim == 3
        value = leaves[index].transpose(0, 1) if swap else leaves[index]
        if self._keep and name not in self.activations:
            self.activations[name] = value.detach().clone()
        if self._stop_early and all(self._calls.values()):
            raise _AllSeen
        if not self._grad:
            return None
        # Inside a frozen backbone's `no_grad` block, the rest of the block must be recorded too.
        torch.set_grad_enabled(True)
        zero = value.new_zeros(()).expand(value.shape).requires_grad_()
        self.zeros.setdefault(name, zero)
        leaves[index] = leaves[index] + (zero.transpose(0, 1) if swap else zero)
        return tree_unflatten(leaves, spec)

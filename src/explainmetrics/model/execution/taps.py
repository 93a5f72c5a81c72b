"""Forward hooks ("taps") that read layers' outputs and make them differentiable."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from explainmetrics.core.checks import describe
from explainmetrics.core.subclasses import as_plain
from explainmetrics.data.nested import tensors_in, with_tensors
from explainmetrics.model.trace.graph import Node, Trace


class _StopForward(Exception):
    """Raised by a hook to stop a forward pass early."""


class Taps:
    """Forward hooks on some layers, and what they recorded in one forward pass.

    Attributes:
        activations: With ``keep``, copies of the layers' outputs. With ``trains``, they keep their autograd graph.
        zeros: With ``grad``, tensors of zeros that were added to those outputs. Their gradients are the outputs'
            gradients, even where an in-place operation follows or the model is frozen.
        shapes: The outputs' shapes.
        nodes: The outputs' nodes in the trace, if there is one.
    """

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        trace: Trace | None,
        *,
        grad: bool,
        keep: bool,
        trains: bool,
        shifts: Mapping[str, Tensor],
    ) -> None:
        self.activations: dict[str, Tensor] = {}
        self.zeros: dict[str, Tensor] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.nodes: dict[str, Node] = {}
        self._layers, self._trace, self._grad, self._keep = layers, trace, grad, keep
        self._shifts, self._trains = shifts, trains
        self._calls = dict.fromkeys(layers, 0)
        self._may_stop: Callable[[], bool] | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Register the hooks inside the block. Take gradients there too: checkpointing reruns layers in backward."""
        with ExitStack() as stack:
            for name, module in self._layers.items():
                if isinstance(module, torch.jit.ScriptModule):
                    raise TypeError(f"Layer {name!r} is TorchScript, which takes no hooks. Use the eager model.")
                stack.enter_context(module.register_forward_hook(partial(self._hook, name)))
            yield

    def run(self, forward: Callable[[], object], may_stop: Callable[[], bool] | None = None) -> object:
        """Return ``forward()``, and raise unless each layer ran exactly once.

        If ``may_stop()`` is true after the last hooked layer, stop the forward pass there and return None.
        """
        outputs, self._may_stop = None, may_stop
        with suppress(_StopForward), torch.set_grad_enabled(torch.is_grad_enabled()):
            outputs = forward()
        self._may_stop = None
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

    def _hook(self, name: str, module: nn.Module, args: object, output: object) -> object:
        self._calls[name] += 1
        with self._trace.paused() if self._trace else nullcontext():
            position, value = _first_float(name, output)
            if self._calls[name] == 1:
                self._record_output(name, value)
            if self._may_stop is not None and all(self._calls.values()) and self._may_stop():
                raise _StopForward
            if not self._grad:
                return None
            # Inside a frozen backbone's `no_grad` block, autograd must record the rest of that block too.
            torch.set_grad_enabled(True)
            zero = as_plain(value).new_zeros(()).expand(value.shape).requires_grad_()
            self.zeros.setdefault(name, zero)
            tapped = value + (zero + self._shifts[name].to(value.dtype) if name in self._shifts else zero)
            if self._trace is not None:
                self._trace.record("tap", [value], {}, [tapped])
            return with_tensors(output, {position: tapped})

    def _record_output(self, name: str, value: Tensor) -> None:
        self.shapes[name] = tuple(value.shape)
        if self._keep:
            self.activations[name] = as_plain(value if self._trains else value.detach()).clone()
        if self._trace is not None:
            self.nodes[name] = self._trace.node(value)


def _first_float(name: str, output: object) -> tuple[int, Tensor]:
    """Return the first float tensor in a layer's output, after its index among the output's tensors."""
    if not isinstance(output[0] if type(output) is tuple else output, PackedSequence):
        for position, tensor in enumerate(tensors_in(output)):
            if tensor.is_floating_point():
                return position, tensor
    raise TypeError(
        f"Layer {name!r} returns {describe(output)} without a float tensor that has a row per sample "
        "(a packed sequence has none). Choose a later layer."
    )

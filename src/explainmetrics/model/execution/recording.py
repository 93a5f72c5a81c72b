"""Running one forward pass with hooks attached, and collecting their raw results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from explainmetrics.data.nested import fresh, tensors_in, with_tensors
from explainmetrics.model.execution.taps import Taps
from explainmetrics.model.trace.graph import Node, Trace
from explainmetrics.model.trace.masks import InputMask, MaskKey, MaskUse, MaskWatcher


@dataclass(frozen=True)
class Hooks:
    """What to record in a forward pass.

    Attributes:
        layers: The layers to hook, by name.
        keep: Whether to copy their outputs.
        grad: Whether to make their outputs differentiable.
        trains: Whether the copies keep their autograd graph.
        shifts: Tensors to add to the differentiable outputs, by layer name.
        variables: The indices of the input tensors to make differentiable.
        watched: The modules whose arguments may hold masks.
        tested: The masks that experiments have found.
        trace: Where to record every operation, if anywhere.
        may_stop: Says from the masks and layer shapes so far whether the pass can stop after the last hooked layer.
    """

    layers: Mapping[str, nn.Module] = field(default_factory=dict)
    keep: bool = False
    shifts: Mapping[str, Tensor] = field(default_factory=dict)
    grad: bool = False
    trains: bool = False
    variables: Sequence[int] = ()
    watched: Iterable[nn.Module] = ()
    tested: Sequence[InputMask] = ()
    trace: Trace | None = None
    may_stop: Callable[[Mapping[MaskKey, MaskUse], Mapping[str, tuple[int, ...]]], bool] | None = None


@dataclass(frozen=True)
class Recording:
    """The results of one pass. ``inputs`` lists all input tensors, with each differentiable copy in its place."""

    outputs: object
    inputs: list[Tensor]
    input_nodes: list[Node]
    taps: Taps
    masks: Mapping[MaskKey, MaskUse]
    trace: Trace | None


@contextmanager
def record(call: Callable[[object], object], inputs: object, names: Sequence[str], hooks: Hooks) -> Iterator[Recording]:
    """Call the model on copies of ``inputs``, and yield the :class:`Recording`. Take gradients inside the block.

    ``names`` has a name for each tensor in ``inputs``.
    """
    trace, tensors = hooks.trace, tensors_in(inputs)
    for position in hooks.variables:
        tensors[position] = fresh(tensors[position]).requires_grad_()
    # The model may modify its inputs in place, which autograd forbids for a leaf that requires a gradient.
    copies = [x.clone() if position in hooks.variables else fresh(x) for position, x in enumerate(tensors)]
    inputs = with_tensors(inputs, dict(enumerate(copies)))
    nodes = [trace.node(copy) for copy in copies] if trace else []
    taps = Taps(hooks.layers, trace, grad=hooks.grad, keep=hooks.keep, trains=hooks.trains, shifts=hooks.shifts)
    watcher = MaskWatcher(trace)
    watcher.record_argument_masks(None, _by_name(names, copies))
    watcher.record_tested_masks(hooks.tested, copies)

    def forward() -> object:
        with watcher.attached(hooks.watched), trace or nullcontext():
            return call(inputs)

    may_stop = hooks.may_stop
    with taps.attached():
        outputs = taps.run(forward, may_stop and (lambda: may_stop(watcher.uses, taps.shapes)))
        watcher.record_operation_masks()
        yield Recording(outputs, tensors, nodes, taps, watcher.uses, trace)


def _by_name(names: Sequence[str], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Map names to tensors, and prefix an empty or repeated name with its index.

    The inputs of two towers may have the same keys. The first keeps them, and the hooks inside the model see the second
    under its real name.
    """
    named: dict[str, Tensor] = {}
    for position, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
        named[f"{position}_{name}" if not name or name in named else name] = tensor
    return named


@contextmanager
def watching_outputs(module: nn.Module, see: Callable[[nn.Module, list[Tensor]], Tensor | None]) -> Iterator[None]:
    """Call ``see`` with the float tensors that each submodule returns. It may return a replacement for the first."""

    def hook(part: nn.Module, args: object, output: object) -> object:
        floats = {position: x for position, x in enumerate(tensors_in(output)) if x.is_floating_point()}
        replacement = see(part, list(floats.values())) if floats else None
        return None if replacement is None else with_tensors(output, {min(floats): replacement})

    with ExitStack() as stack:
        for part in module.modules():
            if part is not module and not isinstance(part, torch.jit.ScriptModule):
                stack.enter_context(part.register_forward_hook(hook))
        yield

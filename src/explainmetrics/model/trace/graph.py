"""A record of the torch operations in one forward pass, as a graph from which facts about the model are read."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from explainmetrics.core.subclasses import as_plain
from explainmetrics.data.conversion import unannotated

T = TypeVar("T")

# The activations that turn logits into probabilities or log-probabilities.
OUTPUT_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid", "log_sigmoid")
# These hand a tensor's values to code that the trace cannot follow.
EXITS = ("numpy", "array", "tolist", "item", "dlpack")
# These read only the shape or the dtype of their other operands.
_FIRST_OPERAND_ONLY = ("to", "type_as", "view_as", "reshape_as", "expand_as")
_SYNONYMS = {
    **dict.fromkeys(("radd", "iadd"), "add"),
    **dict.fromkeys(("rsub", "isub", "subtract"), "sub"),
    **dict.fromkeys(("rmul", "imul", "multiply"), "mul"),
    **dict.fromkeys(("truediv", "itruediv", "rtruediv", "rdiv", "idiv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("mm", "bmm"), "matmul"),
    "expit": "sigmoid",
    "clip": "clamp",
}


@dataclass(eq=False)
class Node:
    """A tensor in the graph. An in-place operation gives the same tensor a new node.

    Attributes:
        is_weight: Whether it is computed from parameters and buffers only.
        is_learned: Whether it depends on any parameter or buffer.
        is_discrete: Whether it is computed from integers, booleans and constants only, whatever its own dtype. A
            comparison of float inputs counts too.
        writer: The operation that produced it, if that was recorded.
        readers: The operations that take it as an input.
        names: The names of the arguments that it was passed as, to the model or to any submodule.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_weight: bool
    is_learned: bool
    is_discrete: bool
    writer: "Step | None" = None
    readers: list["Step"] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Step:
    """One recorded operation. In ``args`` and ``kwargs``, each tensor is replaced by its node."""

    name: str
    args: Sequence[object]
    kwargs: Mapping[str, object]
    inputs: list[Node]
    outputs: list[Node] = field(default_factory=list)

    def argument(self, position: int, name: str, default: object = None) -> object:
        """Return an argument of the operation, whether it was passed by position or by name."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


class Trace(TorchFunctionMode):
    """Records the torch operations that run inside its ``with`` block.

    Attributes:
        values: The tensors of discrete nodes, and the outputs of softmax and sigmoid steps (``OUTPUT_ACTIVATIONS``).
        operands: The logits that each of those steps was applied to.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.values: dict[Node, Tensor] = {}
        self.operands: dict[Step, Tensor] = {}
        self._nodes = WeakTensorKeyDictionary()
        self._buffers = {id(buffer) for buffer in module.buffers()}
        self._paused = False

    def node(self, tensor: Tensor) -> Node:
        """Return the tensor's current node. If it has none yet, create one without a writer."""
        if tensor not in self._nodes:
            is_weight = isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers
            with self.paused():
                self._add(tensor, is_weight, not tensor.is_floating_point(), None)
        node: Node = self._nodes[tensor]
        return node

    def name(self, tensor: Tensor, name: str) -> None:
        """Note that the tensor was passed as the argument ``name``."""
        node = self.node(tensor)
        node.names.add(name)
        if is_mask_name(name):  # a mask is discrete even if its dtype is a float
            node.is_discrete = True
            self._keep_value(node, tensor)

    def forget(self) -> None:
        """Clear the record, so that a trace that spans many forward passes holds only one at a time."""
        for record in (self.steps, self.values, self.operands, self._nodes):
            record.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name, operand = plain_name(func), unannotated(args[0] if args else kwargs.get("input"))
        if name in OUTPUT_ACTIVATIONS and isinstance(operand, Tensor) and func.__name__.endswith("_"):
            operand = operand.clone()  # it is about to be overwritten
        result = func(*args, **kwargs)
        step = self.record_call(func, args, kwargs, result)
        if step is not None and name in OUTPUT_ACTIVATIONS and isinstance(operand, Tensor) and operand.requires_grad:
            self.operands[step], self.values[step.outputs[0]] = operand, next(_flatten(unannotated(result), Tensor))
        return result

    def record_call(
        self, func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], result: object
    ) -> Step | None:
        """Record a call that returned ``result``. Return None if it neither makes a tensor nor is one of ``EXITS``."""
        name = plain_name(func)
        if name == "where" and func is not torch.where and len(args) > 1:  # `x.where` has its condition second
            args = (args[1], args[0], *args[2:])
        outputs = list(_flatten(args[0] if name == "setitem" else unannotated(result), Tensor))
        return self.record(name, args, kwargs, outputs) if outputs or name in EXITS else None

    def record(self, name: str, args: Sequence[object], kwargs: Mapping[str, object], outputs: list[Tensor]) -> Step:
        """Add an operation to the graph, with a new node for each output, and return its step."""
        positional = [self._as_nodes(value) for value in args]
        named = {key: self._as_nodes(value) for key, value in kwargs.items()}
        inputs = list(_flatten([*positional, *named.values()], Node))
        if name in _FIRST_OPERAND_ONLY:
            inputs = inputs[:1]
        elif name.startswith("new_") or name.endswith("_like"):
            inputs = inputs[1:]
        step = Step(name, positional, named, inputs)
        for node in inputs:
            node.readers.append(step)
        is_weight = bool(inputs) and all(node.is_weight for node in inputs)
        for tensor in outputs:
            is_input_comparison = tensor.dtype == torch.bool and not any(node.is_learned for node in inputs)
            is_discrete = is_input_comparison or all(node.is_discrete for node in inputs)
            step.outputs.append(self._add(tensor, is_weight, is_discrete, step))
        self.steps.append(step)
        return step

    def _as_nodes(self, value: object) -> object:
        value = unannotated(value)
        if isinstance(value, Tensor):
            return self.node(value)
        return [self._as_nodes(item) for item in value] if isinstance(value, list | tuple) else value

    def _add(self, tensor: Tensor, is_weight: bool, is_discrete: bool, writer: Step | None) -> Node:
        shapeless = nn.parameter.is_lazy(tensor) or tensor.is_nested
        shape = () if shapeless else tuple(tensor.shape)
        strides = () if shapeless or tensor.layout != torch.strided else tensor.stride()
        is_learned = is_weight or (writer is not None and any(source.is_learned for source in writer.inputs))
        self._nodes[tensor] = node = Node(shape, strides, tensor.dtype, is_weight, is_learned, is_discrete, writer)
        if is_discrete:
            self._keep_value(node, tensor)
        return node

    def _keep_value(self, node: Node, tensor: Tensor) -> None:
        with self.paused():
            self.values[node] = as_plain(tensor)


def is_mask_name(name: str) -> bool:
    return name.endswith(("mask", "masks")) or name.startswith("mask_")


def reachable(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield every item that can be reached from ``start``, breadth first and including ``start`` itself."""
    queue = deque(dict.fromkeys(start))
    seen = set(queue)
    while queue:
        yield (item := queue.popleft())
        for other in neighbours(item):
            if other not in seen:
                seen.add(other)
                queue.append(other)


def sources(node: Node) -> list[Node]:
    """Return the inputs of the operation that produced ``node``."""
    return node.writer.inputs if node.writer else []


def results(node: Node) -> list[Node]:
    """Return the outputs of all operations that read ``node``."""
    return [output for step in node.readers for output in step.outputs]


def ancestors(node: Node) -> set[Node]:
    """Return ``node`` and every node that it is computed from."""
    return set(reachable([node], sources))


def plain_name(func: Callable[..., object]) -> str:
    """Return an operation's name, which is the same for its function, method, operator, property and in-place form."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(getattr(func, "__self__", None), "__name__", "")
    name = name.split(".")[0].strip("_").removeprefix("special_")
    return _SYNONYMS.get(name, name)


def _flatten(value: object, kind: type[T]) -> Iterator[T]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item, kind)

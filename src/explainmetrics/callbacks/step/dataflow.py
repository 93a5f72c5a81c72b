"""Tracing a step's operations: which tensors are computed from which, and which ones torch's loss functions read."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from explainmetrics.core.subclasses import as_plain
from explainmetrics.core.swallowed_errors import log_error
from explainmetrics.core.torch_private import innermost_function_mode, is_transformed
from explainmetrics.core.types import LossKind
from explainmetrics.data.conversion import unannotated
from explainmetrics.model.trace.graph import Node, Step, Trace, reachable, results, sources

LOSS_KINDS: dict[str, LossKind] = {
    **dict.fromkeys(("cross_entropy", "nll_loss", "multi_margin_loss"), "softmax"),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), "sigmoid"),
    **dict.fromkeys(("soft_margin_loss", "multilabel_soft_margin_loss"), "sigmoid"),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), "distance"),
    **dict.fromkeys(("gaussian_nll_loss", "poisson_nll_loss"), "distance"),
}
_ALL = slice(None)


class Dataflow(Trace):
    """Records a step's operations, without changing what the step computes.

    Args:
        on_loss: Called with the name, input, target and keyword arguments of each loss function that runs.

    Attributes:
        returned: The nodes that a module with weights has returned.
        computed: The nodes that are computed from those.
        error: The first error in our own recording. It is stored, since raising it would abort the user's step.
    """

    def __init__(self, on_loss: Callable[[str, Tensor, Tensor, Mapping[str, Any]], None]) -> None:
        super().__init__(nn.Module())
        self.returned: set[Node] = set()
        self.computed: set[Node] = set()
        self.error: Exception | None = None
        self._on_loss = on_loss
        self._indices: dict[Step, Any] = {}

    @property
    def is_stopped(self) -> bool:
        return self.error is not None

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._paused or self.is_stopped or is_transformed():
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        with self.store_errors():
            if step := self.record_call(func, args, kwargs, result):
                self._record_loss_or_index(step, args, kwargs)
        return result

    def _record_loss_or_index(self, step: Step, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Report a loss to ``on_loss``, or store the index of an indexing operation."""
        if step.name in LOSS_KINDS:
            arguments = dict(zip(("input", "target"), args, strict=False), **kwargs)
            loss_input, target = (cast(Tensor, unannotated(arguments[name])) for name in ("input", "target"))
            self._on_loss(step.name, loss_input, target, kwargs)
        elif step.name == "getitem":
            self._indices[step] = args[1]
        elif step.name == "index_select" and len(args) == 3:
            self._indices[step] = (*[_ALL] * (args[1] % args[0].ndim), args[2])

    def record(self, name: str, args: Sequence[object], kwargs: Mapping[str, object], outputs: list[Tensor]) -> Step:
        step = super().record(name, args, kwargs, outputs)
        if not self.computed.isdisjoint(step.inputs):
            self.computed.update(step.outputs)
        return step

    @contextmanager
    def store_errors(self) -> Iterator[None]:
        """Run our own code without recording it. If it raises, store the error and stop recording."""
        try:
            with self.paused():
                yield
        except Exception as error:
            log_error("Recording the step", error)
            self.error = self.error or error

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Leave the torch function mode stack: torch's attention layers use fused kernels only if it is empty."""
        if innermost_function_mode() is not self:
            with self.paused():
                yield
            return
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]

    def is_differentiable(self, node: Node) -> bool:
        """Check whether a gradient would lead from a node back to a module's output."""
        earlier = reachable([node], lambda x: [other for other in sources(x) if other.dtype.is_floating_point])
        return any(x in self.returned for x in earlier)

    def column_indices(self, start: Node, end: Node) -> tuple[object, ...]:
        """Return the indices that select columns or positions between two nodes, up to a softmax or another reshape."""
        indices = []
        for step, before, after in path_between([start], end):
            index = self._indices.get(step)
            if isinstance(index, tuple) and index and _keeps_rows(index[0]) and self._is_constant(step):
                indices.append(_from_the_end(index, before.shape))
            elif before.shape != after.shape or "softmax" in step.name:
                break
        return tuple(indices)

    def _is_constant(self, step: Step) -> bool:
        """Check whether an operation's index does not depend on other traced operations."""
        return all(node.writer is None or node.writer.name == "tensor" for node in step.inputs[1:])

    def picked_rows(self, starts: Collection[Node], end: Node) -> tuple[Tensor, int] | None:
        """Return the indices of the rows that the step selects or sorts between ``starts`` and ``end``.

        The result is ``(indices, number of rows before)``, or None if the rows are unchanged.
        """
        rows, size = None, 0
        for step, before, _ in path_between(starts, end):
            index = self._indices.get(step, _ALL)
            first = index[0] if isinstance(index, tuple) and index else index
            picks = (isinstance(first, slice | list) or getattr(first, "ndim", 0) == 1) and not _keeps_rows(first)
            if picks and (rows is None or len(rows) == before.shape[0]):
                size = size or before.shape[0]
                rows = torch.arange(size, device="cpu") if rows is None else rows
                rows = rows[as_plain(first).cpu() if isinstance(first, Tensor) else first]
        is_unchanged = rows is None or end.shape[:1] != rows.shape or rows.tolist() == list(range(size))
        return None if rows is None or is_unchanged else (rows, size)


def _from_the_end(index: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[object, ...]:
    """Return the index as Python values, with -1 for a last position, so that it fits any sequence length."""
    items = [x.tolist() if isinstance(x, Tensor) else x for x in index]
    if all(type(x) in (int, slice) for x in items) and len(shape) > 2:
        items = [-1 if x == size - 1 else x for x, size in zip(items, shape, strict=False)]
    return tuple(items)


def _keeps_rows(index: object) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == _ALL)


def descendants(nodes: Iterable[Node]) -> set[Node]:
    return set(reachable(nodes, results))


def float_descendants(nodes: Iterable[Node]) -> set[Node]:
    """Return the descendants that a gradient could flow back from, which excludes those after an ``argmax``."""
    return set(reachable(nodes, lambda node: [x for x in results(node) if x.dtype.is_floating_point]))


def nearest_sources(end: Node, among: Collection[Node]) -> list[Node]:
    """Return the nodes in ``among`` that ``end`` is computed from, without searching past any of them."""
    return [node for node in reachable([end], lambda x: [] if x in among else sources(x)) if node in among]


def path_between(starts: Collection[Node], end: Node) -> list[tuple[Step, Node, Node]]:
    """Return the operations from the nearest of ``starts`` to ``end``, each as ``(operation, input, output)``."""
    successors: dict[Node, Node] = {}

    def operands(node: Node) -> list[Node]:
        is_indexing = node.writer is not None and node.writer.name in ("getitem", "index_select")
        inputs = sources(node)[: 1 if is_indexing else None]
        successors.update({x: node for x in inputs if x not in successors})
        return inputs

    node, path = next((x for x in reachable([end], operands) if x in starts), end), []
    while node is not end:
        after = successors[node]
        assert after.writer is not None
        path.append((after.writer, node, after))
        node = after
    return path

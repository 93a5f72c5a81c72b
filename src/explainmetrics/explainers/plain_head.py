"""Gradients of a plain head, in blocks of rows and without most of the machinery of a general pass.

A head is plain if it returns logits and treats each row alone. A stack of torch's own simple layers is plain as it
stands. For other heads the autograd graph and a trial on two rows often show it, and otherwise the probe decides.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from explainmetrics.core.swallowed_errors import logging_errors, suppress_model_errors
from explainmetrics.core.torch_private import calls_only_forward
from explainmetrics.data.batch import Batch
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.gradients import backward
from explainmetrics.model.execution.modes import PASS_LOCK, override
from explainmetrics.model.execution.outputs import Output, find_output
from explainmetrics.model.execution.parts import Parts, has_lazy
from explainmetrics.model.execution.state_guard import save_attributes, undoing_writes

T = TypeVar("T")

_CPU_BLOCK, _DEVICE_BLOCK = 2**22, 2**26  # elements: enough rows for an efficient matrix product, in little memory
_COPIED_UP_TO = 2**16  # elements; copying so few is cheaper than watching whether the head writes to them
_ROUNDING = 1e-5
# In eval mode, these draw no random number, keep no state and treat each row alone. A subclass may do anything.
_SIMPLE_LAYERS = {nn.Sequential, nn.Linear, nn.Identity, nn.Dropout, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh}
# For each autograd node that keeps the rows of a matrix apart, the operand that holds them.
_ROW_OPERAND = {"AddmmBackward0": 1} | dict.fromkeys(
    (f"{name}Backward0" for name in ("Mm", "Clone", "Relu", "LeakyRelu", "Gelu", "Silu", "Tanh", "NativeLayerNorm")), 0
)


def blocks_of(head: BoundModel, embeddings: Tensor) -> list[slice]:
    """Return the blocks of rows to run, or none if the embeddings need converting or the pass needs more care."""
    weights = Parts.of(head.module).weights
    if type(embeddings) is not Tensor or embeddings.dtype not in (torch.float32, torch.float64) or has_lazy(weights):
        return []
    if head.is_sharded or head.estimator is not None or torch.is_autocast_enabled(embeddings.device.type):
        return []
    if any(x.dtype != embeddings.dtype or x.device != embeddings.device for x in weights):
        return []
    # Weights that do not fit into the cache are read once for each block, and so need larger blocks.
    elements = max(_CPU_BLOCK if embeddings.is_cpu else _DEVICE_BLOCK, sum(x.numel() for x in weights))
    count = min(-(-embeddings.numel() // elements), len(embeddings) // 2)  # many models squeeze a batch of one
    return [slice(len(embeddings) * n // count, len(embeddings) * (n + 1) // count) for n in range(count)]


def if_plain(head: BoundModel, block: Tensor, differentiate: Callable[[Tensor, Output], T]) -> T | None:
    """Run the head on a block, and return ``differentiate(leaf, output)``. Return None if the head is not plain."""
    if head.cache.is_empty and block.ndim == 2:  # the graph is tried first, unless it has failed to show anything
        with suppress_model_errors("Differentiating a head without a probe"):  # an error of any size recurs later
            if (result := if_row_wise(head, block, differentiate)) is not None:
                return result
    with suppress_model_errors("Probing a head on a block of rows") as errors:  # it may take only the whole batch
        facts = head.facts(Batch.of(block))
    if errors:
        return None
    is_plain = facts.scale == "logit" and facts.work is not None and facts.depth == "inputs"
    is_plain = is_plain and facts.repeats_backward and facts.coarsest in (torch.float32, torch.float64)
    if not is_plain or not facts.sites[0].has_gradient or facts.sites[0].sample_axes != [0]:
        return None
    return _run(head, block, differentiate, must_be_row_wise=False)


def if_row_wise(head: BoundModel, block: Tensor, differentiate: Callable[[Tensor, Output], T]) -> T | None:
    """Do as :func:`if_plain`, but only if the autograd graph shows that the head is plain."""
    parts = Parts.of(head.module)
    if head.model is head.module and head.forward is None and _are_simple(parts):
        return _run_simple(head, parts, block, differentiate)
    restore, result = save_attributes(parts.modules), None
    try:
        result = _run(head, block, differentiate, must_be_row_wise=True)
    finally:
        if result is None:  # the probe must find the model as the user gave it
            restore()
    head.caller.guard.note_whole_pass()
    return result


def _are_simple(parts: Parts) -> bool:
    """Check for a stack of torch's own simple layers, with ordinary weights and without hooks."""
    has_ordinary_weights = all(type(x) is nn.Parameter for x in parts.weights)
    return has_ordinary_weights and all(type(x) in _SIMPLE_LAYERS and calls_only_forward(x) for x in parts.modules)


def _run_simple(head: BoundModel, parts: Parts, block: Tensor, differentiate: Callable[[Tensor, Output], T]) -> T:
    """Run simple layers. Neither their state nor the random generators need guarding."""
    dropouts = [x for x in parts.modules if type(x) is nn.Dropout]
    with PASS_LOCK, torch.inference_mode(False), torch.enable_grad(), override(dropouts, "training", False):
        leaf = _leaf(block)
        works_in_place = any(vars(x).get("inplace") for x in parts.modules)
        outputs = head.module(leaf.clone() if works_in_place else leaf)
        return differentiate(leaf, find_output(outputs, head.output, len(block)))


def _leaf(block: Tensor) -> Tensor:
    return (block.clone() if block.is_inference() else block.detach()).requires_grad_()


def _run(
    head: BoundModel, block: Tensor, differentiate: Callable[[Tensor, Output], T], *, must_be_row_wise: bool
) -> T | None:
    with head.caller.measuring(grad=True):
        leaf = _leaf(block)

        def run_on(inputs: Tensor) -> T | None:
            output = find_output(head.caller(inputs), head.output, len(block))
            if len(output.table) != len(block):
                return None
            if must_be_row_wise and not (
                _is_row_wise(output.source) and head.cache.once("alone", partial(_is_same_alone, head, block, output))
            ):
                return None
            return differentiate(leaf, output)

        if block.numel() > _COPIED_UP_TO:
            # Autograd refuses to change a leaf in place, and any other write is undone.
            with logging_errors("Running a head without a copy of its input"), undoing_writes(block):
                return run_on(leaf)
        return run_on(leaf.clone())


def _is_same_alone(head: BoundModel, block: Tensor, output: Output) -> bool:
    """Check that a row gives the same output beside a copy of itself, and that its gradient does not reach the copy.

    No graph shows a detached batch statistic, or a hook on a tensor's gradient.
    """
    twins = _leaf(block[[1, 1]])  # not the first row, which is often a reference for the others, or their mean
    alone, among = find_output(head.caller(twins.clone()), head.output, 2).table[0], output.table.detach()[1]
    # Unequal seeds, since a head's outputs may have a constant sum.
    (gradients,) = backward(alone, [twins], torch.linspace(1, 2, len(alone)).to(alone), False)
    is_same = (alone.detach() - among).abs().max() <= _ROUNDING * among.abs().max()
    return gradients is not None and bool(is_same & ~gradients[1].any())


def _is_row_wise(outputs: Tensor) -> bool:
    """Check whether the autograd graph is one chain of operations that keep the rows apart."""
    node = outputs.grad_fn
    while node is not None and (operand := _ROW_OPERAND.get(node.name())) is not None:
        earlier = [other for other, _ in node.next_functions]
        node = earlier.pop(operand)
        if any(other is not None for other in earlier):
            return False
    return node is not None and node.name() == "torch::autograd::AccumulateGrad" and outputs.ndim == 2

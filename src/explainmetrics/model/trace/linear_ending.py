"""Whether a model's output comes from a linear layer, as a logit does and a similarity or a distance does not."""

from collections.abc import Collection, Iterator

from explainmetrics.model.trace.graph import OUTPUT_ACTIVATIONS, Node, Step, ancestors, reachable
from explainmetrics.model.trace.links import REARRANGING

_LAYERS = ("linear", "bilinear", "embedding", "embedding_bag", "conv", "batch_norm", "addmm")
_PRODUCTS = ("mul", "matmul", "einsum", "tensordot")
_POOLING = ("mean", "sum", "max", "amax", "min", "amin", "logsumexp", "topk", "median", "index_add")
_COMBINING = ("add", "sub", "neg", "cat", "stack", "chunk", "split", "unbind", "select", "gather", "index_select")
_KEEPING = (*REARRANGING, *_POOLING, *_COMBINING, "clamp", "where", "masked_fill", "nan_to_num", "interpolate")


def ends_in_linear_layer(output: Node, inputs: Collection[Node]) -> bool:
    """Check for a linear layer that only pooling, scaling, adding and reshaping lead from to the output.

    It is true also if the trace does not show how the output is computed.
    """

    def is_data(node: Node) -> bool:
        return not ancestors(node).isdisjoint(inputs)

    def earlier(node: Node) -> Iterator[Node]:
        if (step := node.writer) is None or _is_layer(step):
            return
        operands = [x for x in step.inputs if is_data(x) and not x.is_discrete]
        if step.name == "div":
            yield from (x for x in operands if x is step.inputs[0])
        elif step.name in _PRODUCTS:
            # A product of two activations is a similarity, unless one of them holds attention weights or a gate.
            values = [x for x in operands if not _comes_from(x, OUTPUT_ACTIVATIONS)] if len(operands) > 1 else operands
            yield from values if len(values) == 1 else ()
        elif step.name in _KEEPING or _is_soft_cap(step) or step.name.startswith("scatter") or "pool" in step.name:
            yield from operands

    def is_linear(node: Node) -> bool:
        step = node.writer
        if step is None:
            return True
        if len(step.inputs) == 2 and all(_comes_from(x, ["normalize"]) for x in step.inputs):  # a cosine
            return False
        if _is_layer(step):
            return True
        if step.name == "sum" and (product := step.inputs[0].writer) is not None and product.name == "mul":
            return any(x.is_weight and x.shape not in ((), (1,)) for x in product.inputs)  # written out by hand
        return step.name in _PRODUCTS[1:] and sum(map(is_data, step.inputs)) == 1  # a matrix of weights

    return not is_data(output) or any(map(is_linear, reachable([output], earlier)))


def _is_layer(step: Step) -> bool:
    return step.name.startswith(_LAYERS)


def _is_soft_cap(step: Step) -> bool:
    """Check for the ``tanh`` in ``cap * tanh(logit / cap)``."""
    is_rescaled = any(reader.name == "mul" for x in step.outputs for reader in x.readers)
    return step.name == "tanh" and is_rescaled and _comes_from(step.inputs[0], ["div", "mul"])


def _comes_from(node: Node, operations: Collection[str]) -> bool:
    """Check for the result of one of these operations, however it was reshaped."""
    while node.writer is not None and node.writer.name in REARRANGING and node.writer.inputs:
        node = node.writer.inputs[0]
    return node.writer is not None and node.writer.name in operations

"""What experiments have shown of one model, at whichever layers it is bound."""

from dataclasses import dataclass, field

from explainmetrics.model.execution.gradients import earlier_nodes
from explainmetrics.model.execution.outputs import Output
from explainmetrics.model.probing.model_facts import ModelFacts
from explainmetrics.model.probing.vocabulary import Vocabulary
from explainmetrics.model.trace.graph import reachable

Structure = tuple[object, ...]  # of a batch

_LAST_OPERATIONS = 8


class StaleCache(BaseException):
    """Ends a pass that an earlier call's knowledge does not fit. It is no ``Exception``, which experiments catch."""


@dataclass
class ProbeCache:
    """It holds no tensor, and refers to the model only by the parts that get masks.

    Attributes:
        facts: By the bound layers, and then by the kind of batch.
        chosen_layers: For Grad-CAM, and for coarse maps of each shape.
        trainable: The losses that have been seen to reach the weights.
        graphs: For a loss, the outline of the autograd graph that each kind of pass had.
        is_reused: Whether an earlier call has learned it, so that each pass must have that call's graph.
    """

    facts: dict[tuple[str, ...], dict[Structure, ModelFacts]] = field(default_factory=dict)
    vocabularies: dict[Structure, Vocabulary] = field(default_factory=dict)
    chosen_layers: dict[object, str | None] = field(default_factory=dict)
    trainable: set[object] = field(default_factory=set)
    keeps_state: bool = False
    graphs: dict[object, object] | None = None
    is_reused: bool = False

    def check_graph(self, key: object, output: Output) -> None:
        """Note the graph behind a pass's output, or raise ``StaleCache`` if it is not the one that was noted."""
        if self.graphs is None:
            return
        start = [] if output.source.grad_fn is None else [output.source.grad_fn]
        names = [node.name() for node in reachable(start, earlier_nodes)]
        # A recurrent model repeats its operations by the input's length, so only the last ones count in order.
        outline = output.table.shape[1], output.source.ndim, names[:_LAST_OPERATIONS], frozenset(names)
        if not self.is_reused:
            self.graphs[key] = outline
        elif self.graphs.get(key) != outline:
            raise StaleCache

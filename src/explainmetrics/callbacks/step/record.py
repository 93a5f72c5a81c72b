"""The record of one validation step: its calls of modules with weights, and its losses."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from explainmetrics.callbacks.step.dataflow import LOSS_KINDS, Dataflow, descendants, nearest_sources
from explainmetrics.core.types import LossKind
from explainmetrics.data.objects import Path, part_at
from explainmetrics.model.execution.arguments import Arguments
from explainmetrics.model.execution.snapshot import Snapshot
from explainmetrics.model.trace.graph import Node


@dataclass(eq=False)
class Call:
    """One call of a module with weights.

    Attributes:
        name: The module's name in the LightningModule, which itself has the name ``""``.
        parent: The call that this one was made in, if any.
        is_direct: Whether it was called as ``module.forward(...)``, which skips the module's hooks.
        inputs: The trace nodes of its tensor arguments.
        takes_outputs: Whether another module with weights has computed any of those, as for a head.
        arguments: Copies of the arguments, if the call is outermost or could be the model's.
        state: The LightningModule's buffers and attributes just before the call, if it could be the model's.
        result: A copy of what it returned, if the arguments were copied or it is a tensor of at most two dimensions.
        outputs: The nodes of the tensors in the result.
        computes_loss: Whether a loss was computed inside it.
        is_repeatable: Whether repeating the call must give the same result. False if it drew random numbers.
        is_autocast: Whether it ran under autocast, whatever its result's dtype.
    """

    name: str
    module: nn.Module
    parent: "Call | None"
    is_direct: bool
    inputs: list[Node]
    takes_outputs: bool
    arguments: Arguments | None = None
    state: Snapshot | None = None
    result: object = None
    outputs: dict[Path, Node] = field(default_factory=dict)
    computes_loss: bool = False
    is_repeatable: bool = True
    is_autocast: bool = False

    def __str__(self) -> str:
        return f"`self.{self.name}`" if self.name else "`self.forward`"


@dataclass(eq=False)
class Loss:
    """One call of a torch loss function, with copies of its arguments. A large ``input`` is not kept.

    Attributes:
        is_masked: Whether it is weighted or not reduced, so that the step may leave samples out of it.
    """

    name: str
    input: Tensor | None
    target: Tensor
    ignore_index: int | None
    is_masked: bool
    input_node: Node
    target_node: Node

    @property
    def kind(self) -> LossKind:
        return LOSS_KINDS[self.name]


@dataclass(eq=False)
class StepRecord:
    """Everything that was recorded in one step.

    Attributes:
        batch: A copy of the batch as the step got it.
        batch_nodes: The nodes of the tensors in it.
        flow: The trace of the step's operations.
        events: The outermost calls and the losses, in order. Calls inside another are kept only if that call
            computes a loss, or if the user has named their module.
    """

    batch: object
    batch_nodes: dict[Path, Node]
    flow: Dataflow
    events: list[Call | Loss] = field(default_factory=list)

    @property
    def outline(self) -> tuple[str, ...]:
        """The names of the events. Two steps with the same outline make the same calls in the same order."""
        return tuple(event.name if isinstance(event, Loss) else f"self.{event.name}" for event in self.events)

    @property
    def calls(self) -> list[Call]:
        return [event for event in self.events if isinstance(event, Call)]

    @property
    def outermost(self) -> list[Call]:
        return [call for call in self.calls if call.parent is None]

    @property
    def losses(self) -> list[Loss]:
        return [event for event in self.events if isinstance(event, Loss)]

    @property
    def fingerprint(self) -> str:
        """The cache key of a step's plan: the outline, the outputs that are used, and how each loss indexes them."""
        nodes = {node: (place, path) for place, call in enumerate(self.calls) for path, node in call.outputs.items()}
        reads = [(x, loss.input_node) for loss in self.losses for x in nearest_sources(loss.input_node, nodes)]
        used = [name for node, name in nodes.items() if node.readers]
        return repr((self.outline, used, [(nodes[node], self.flow.column_indices(node, end)) for node, end in reads]))

    def batch_paths_to(self, nodes: list[Node]) -> list[Path]:
        """Return the paths of the batch's tensors that any of these nodes comes from."""
        return [path for path, node in self.batch_nodes.items() if not descendants([node]).isdisjoint(nodes)]

    def batch_tensor(self, path: Path) -> Tensor:
        tensor = part_at(self.batch, path)
        assert isinstance(tensor, Tensor)
        return tensor

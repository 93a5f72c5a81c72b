"""How to read the batches of all steps that go the same way."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from explainmetrics.callbacks.step.record import Call
from explainmetrics.core.types import OutputChoice, UnpackFn
from explainmetrics.data.objects import Path
from explainmetrics.model.execution.replay import OutputPicker, Replay, with_crop

# Calls a function of the model's inputs on a copy of them, and leaves no trace.
Quietly = Callable[[Callable[[object], object], object], object]


class Wishes(NamedTuple):
    """The options of a callback that bear on how a step is read.

    Attributes:
        has_adapter: Whether an adapter reads the output, which may then have positions.
        reads_texts: Whether that adapter tokenizes raw texts.
        names_column: Whether ``target`` is an index, and so names a column of the call's own output.
    """

    module: str | None
    output: OutputChoice | None
    unpack: UnpackFn | None
    has_adapter: bool
    reads_texts: bool
    names_column: bool


@dataclass(frozen=True)
class Route:
    """The way from a batch to the model's output.

    Attributes:
        call: The module whose arguments are the inputs, and how often the step has called it before. None if the
            batch's own inputs are.
        has_plain_inputs: Whether those arguments are only tensors, for the LightningModule's ordinary call.
        has_rows: False for a batch of graphs.
        changes_inputs: Whether the arguments are other than the batch's own tensors.
        needs_step: Whether only the step shows which of a batch's tensors they are.
    """

    replay: Replay = field(default_factory=Replay)
    call: tuple[str, int] | None = None
    has_plain_inputs: bool = False
    has_rows: bool = True
    changes_inputs: bool = False
    needs_step: bool = False

    def __str__(self) -> str:
        name = self.replay.module if self.call is None else self.call[0]
        return f"`self.{name}`" if name else "`self.forward`"

    def for_other_ranks(self) -> "Route":
        """Return it without the user's functions and objects, which may not pickle."""
        replay, signature = self.replay, self.replay.signature
        signature = signature and signature.with_simple_options()
        return replace(self, replay=replace(replay, signature=signature, output=replace(replay.output, choice=None)))

    def inputs_of(self, call: Call, crop: tuple[object, ...] | None = None) -> object:
        assert call.arguments is not None
        if crop is not None:
            return with_crop(call.arguments.as_inputs(None, has_rows=self.has_rows), crop)
        if self.has_plain_inputs:
            return call.arguments.as_plain_inputs()
        return call.arguments.as_inputs(self.replay.signature, has_rows=self.has_rows)


@dataclass(frozen=True)
class Plan:
    """Where to find each fact in a step's record. The numbers are places among its events.

    Attributes:
        inputs: The call whose arguments are the inputs.
        state: The call before which the model had the state that our passes start from, if the step is followed.
        output: The call that returns the followed output, with the way to pick it and its path.
        loss: The loss that states the task and the labels.
        labels: Without a loss, the one tensor of the batch that the step compares the output with.
        keeps_columns: Whether that loss reads only some of the output's columns.
        fixed: The places among the call's tensors of those that are no data.
        crop: What this step cuts from an output with positions, if that is not what the run's first step did.
        is_checked: Whether our passes must give that output.
        of_graphs: The refusal to explain the inputs, if they are graphs.
    """

    route: Route
    inputs: int | None = None
    state: int | None = None
    output: tuple[int, OutputPicker, Path | None] | None = None
    loss: int | None = None
    labels: Path | None = None
    keeps_columns: bool = False
    fixed: tuple[int, ...] = ()
    crop: tuple[object, ...] | None = None
    is_checked: bool = False
    of_graphs: ValueError | None = None

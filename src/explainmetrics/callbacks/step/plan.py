"""Plans, which say how to read the batches of all steps that make the same calls."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from explainmetrics.callbacks.step.record import Call
from explainmetrics.core.types import OutputChoice, UnpackFn
from explainmetrics.data.objects import Path
from explainmetrics.model.execution.replay import OutputPicker, Replay, with_crop

# Calls a function of the model's inputs on a copy of them, without side effects.
IsolatedRunner = Callable[[Callable[[object], object], object], object]


class StepOptions(NamedTuple):
    """The options of a callback that affect how a step is read.

    Attributes:
        has_adapter: Whether an adapter reads the output, which may then have spatial or token dimensions.
        reads_texts: Whether that adapter tokenizes raw texts.
        target_is_index: Whether ``target`` is an index, and so names a column of the call's own output.
        needs_whole_result: Whether the adapter reads all that the call returns, and not one tensor of it.
    """

    module: str | None
    output: OutputChoice | None
    unpack: UnpackFn | None
    has_adapter: bool
    reads_texts: bool
    target_is_index: bool
    needs_whole_result: bool


@dataclass(frozen=True)
class Route:
    """How a batch becomes the model's inputs, and how the model's output is computed from them.

    Attributes:
        replay: Repeats the model's call on given inputs.
        call: The name of the module whose arguments are the inputs, and the number of its earlier calls in the step.
            None if the batch's own inputs are used.
        has_plain_inputs: Whether those arguments are only tensors, for the LightningModule's ordinary call.
        has_rows: Whether each input has a row per sample. A batch of graphs has a row per node instead.
        changes_inputs: Whether the arguments differ from the batch's own tensors.
        needs_step: Whether the step has to run to get those arguments from a batch.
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
        """Return a copy without the user's functions and objects, which may not be picklable."""
        replay, signature = self.replay, self.replay.signature
        signature = signature and signature.with_simple_options()
        return replace(self, replay=replace(replay, signature=signature, output=replace(replay.output, choice=None)))

    def inputs_of(self, call: Call, crop: tuple[object, ...] | None = None) -> object:
        """Return a recorded call's arguments as inputs for ``replay``, with the output's ``crop`` if there is one."""
        assert call.arguments is not None
        if crop is not None:
            return with_crop(call.arguments.as_inputs(None, has_rows=self.has_rows), crop)
        if self.has_plain_inputs:
            return call.arguments.as_plain_inputs()
        return call.arguments.as_inputs(self.replay.signature, has_rows=self.has_rows)


@dataclass(frozen=True)
class Plan:
    """Where to find the inputs, output and labels in a step's record. Calls and losses are indices of its events.

    Attributes:
        inputs: The call whose arguments are the inputs.
        state: The call before which the model had the state that our passes start from, if the step is followed.
        output: The call that returns the explained output, with that output's picker and path.
        loss: The loss that gives the task and the labels.
        labels: Without a loss, the one tensor of the batch that the step compares the output with.
        selects_columns: Whether that loss reads only some of the output's columns.
        fixed: The indices of the call's tensors that are not explained, such as labels or an initial state.
        crop: How this step crops an output with spatial dimensions, if that differs from the run's first step.
        is_checked: Whether our passes must reproduce the step's output.
        graph_error: If the inputs are graphs, the error to raise for a callback that would explain them.
    """

    route: Route
    inputs: int | None = None
    state: int | None = None
    output: tuple[int, OutputPicker, Path | None] | None = None
    loss: int | None = None
    labels: Path | None = None
    selects_columns: bool = False
    fixed: tuple[int, ...] = ()
    crop: tuple[object, ...] | None = None
    is_checked: bool = False
    graph_error: ValueError | None = None

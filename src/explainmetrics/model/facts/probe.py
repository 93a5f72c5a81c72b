"""Finding out what a model does, from a traced pass over two samples."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor, nn

from explainmetrics.core.batch import Batch
from explainmetrics.core.nested import count_rows, tensors_in
from explainmetrics.model.execution.modes import differentiable_embeddings
from explainmetrics.model.execution.outputs import Output, OutputName, find_output
from explainmetrics.model.execution.recording import Hooks, Recording, record
from explainmetrics.model.facts.conclusions import read_facts
from explainmetrics.model.facts.model_facts import Facts, SiteKey
from explainmetrics.model.facts.sample_axes import SampleAxes, find_sample_axes, is_plainly_per_sample
from explainmetrics.model.trace.endings import exact_slopes, find_ending
from explainmetrics.model.trace.graph import Trace, ancestors

# From where the probe differentiates. A model may hand its inputs to NumPy, or allow no gradient at all.
Depth = Literal["inputs", "layers", "nowhere"]


@dataclass(frozen=True)
class Probe:
    """Runs a model in order to learn about it. ``names`` are those of a batch's input tensors."""

    call: Callable[[object], object]
    module: nn.Module
    measuring: Callable[..., AbstractContextManager[None]]
    layers: Mapping[str, nn.Module]
    target: OutputName
    names: Sequence[str]

    def run(self, batch: Batch, usual_size: int | None, limit: int | None) -> Facts:
        """Try a few of the batch's rows, and then, if the model will not have them, a batch of the usual size."""
        size = batch.size
        if size:
            few = 3 if size == 2 else 2  # another number, so that a sample axis shows by following it
            # One row cannot show whether rows are samples, so that takes the word of the labels.
            if limit is not None and (limit > 1 or batch.labels is None or count_rows(batch.labels) in (None, size)):
                few = min(few, limit)
            with suppress(Exception):  # an error that is not about the size comes again below
                if (facts := self._as_deep_as_possible(batch.resized(few, size))).size == few:
                    return facts
            batch = batch.resized(usual_size or size, size)
        facts = self._as_deep_as_possible(batch)
        return replace(facts, batching="fixed" if facts.size == batch.size else "whole")

    def read(self, recording: Recording, batch: Batch) -> Facts:
        """What a traced pass shows without a backward pass."""
        output, size = self._output_and_size(recording, batch)
        return read_facts(recording, output, self.module, self.names, size, {})

    def _as_deep_as_possible(self, batch: Batch) -> Facts:
        with suppress(Exception):
            return self._differentiate(batch, "inputs")
        if self.layers:
            with suppress(Exception):
                return self._differentiate(batch, "layers")
        return self._differentiate(batch, "nowhere")

    def _differentiate(self, batch: Batch, depth: Depth) -> Facts:
        trace, grad = Trace(self.module), depth != "nowhere"
        floats = [position for position, x in enumerate(tensors_in(batch.inputs)) if x.is_floating_point()]
        variables = floats if depth == "inputs" else []
        hooks = Hooks(self.layers, grad=grad, variables=variables, watched=self.module.modules(), trace=trace)
        embedded: list[Tensor] = []
        with (
            self.measuring(grad=grad),
            differentiable_embeddings(self.module, embedded.append) if depth == "inputs" else nullcontext(),
            record(self.call, batch.inputs, self.names, hooks) as recording,
        ):
            output, size = self._output_and_size(recording, batch)
            layers = recording.taps.nodes.values()
            if layers and all(len(node.shape) > 3 and is_plainly_per_sample(node) for node in layers):
                variables = []  # in a CNN, the way back to the inputs would be half of the probe's time
            tensors: dict[SiteKey, Tensor] = {position: recording.inputs[position] for position in variables}
            tensors.update(recording.taps.zeros.items())
            # Embeddings of the inputs stand in for token ids, which have no gradient.
            embedded = [x for x in embedded if not ancestors(trace.node(x)).isdisjoint(recording.input_nodes)]
            found: list[SampleAxes] = []
            if output is not None and grad:
                exact_slopes(find_ending(trace.node(output.source), self.module), trace)
                found = find_sample_axes(output.table, [*tensors.values(), *embedded])
        by_site = dict(zip(tensors, found, strict=False))
        facts = read_facts(recording, output, self.module, self.names, size, by_site)
        features = [role.position for role in facts.roles if role.role == "feature"]
        checked = [by_site[key] for key in (*self.layers, *features) if key in by_site] + found[len(tensors) :]
        return replace(facts, has_seen_gradients=True, interacts=any(axes.interact for axes in checked))

    def _output_and_size(self, recording: Recording, batch: Batch) -> tuple[Output | None, int]:
        """The table of scores, if the model returns one with a row per sample, and the number of samples."""
        lengths = [length for tensor in recording.inputs for length in tensor.shape[:2]]
        with suppress(TypeError, ValueError):  # a backbone has layers to read, though it has no scores
            output = find_output(recording.outputs, self.target, batch.size)
            rows = len(output.table)
            if batch.size is None or rows <= batch.size or rows in lengths:
                return output, rows
        shapes = [*lengths, *(shape[0] for shape in recording.taps.shapes.values() if shape), 1]
        return None, batch.size or shapes[0]

"""Finding out what a model does: a traced pass over two samples proposes, and experiments on them confirm."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.subclasses import as_plain
from explainmetrics.core.swallowed_errors import logging_errors, suppress_model_errors
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import count_rows, tensors_in
from explainmetrics.model.execution.modes import PASS_LOCK, differentiable_embeddings
from explainmetrics.model.execution.outputs import Output, OutputName, find_output
from explainmetrics.model.execution.parts import Parts, has_any, has_lazy
from explainmetrics.model.execution.recording import Hooks, Recording, record, watching_outputs
from explainmetrics.model.execution.state_guard import undoing_all_on_error
from explainmetrics.model.probing.conclusions import read_facts
from explainmetrics.model.probing.experiments import (
    ScoreFunction,
    do_samples_interact,
    is_sigmoid_of_any,
    moves_output,
    sum_to_one_by_value,
)
from explainmetrics.model.probing.model_facts import Depth, ModelFacts, SiteKey, Work
from explainmetrics.model.probing.rounding import coarsest_of
from explainmetrics.model.probing.sample_axes import SampleAxes, find_sample_axes, keep_slopes
from explainmetrics.model.trace.graph import Trace, ancestors
from explainmetrics.model.trace.masks import InputMask


class _Traced(NamedTuple):
    """What one pass proposes. ``read`` draws its conclusions again, given inputs that are now known to matter."""

    facts: ModelFacts
    output: Output | None
    module_outputs: list[Tensor]
    read: Callable[[Collection[int]], ModelFacts]


@dataclass(frozen=True)
class Probe:
    """Runs a model in order to learn about it.

    Attributes:
        names: Those of a batch's input tensors.
        limit: The most rows in a pass.
        may_experiment: False for a sharded model, whose ranks must all make the same passes.
        tested: The masks that experiments have found.
    """

    call: Callable[[object], object]
    module: nn.Module
    measuring: Callable[..., AbstractContextManager[None]]
    layers: Mapping[str, nn.Module]
    target: OutputName
    names: Sequence[str]
    usual_size: int | None
    limit: int | None
    may_experiment: bool
    keeps_state: Callable[[], bool]
    may_differentiate: bool
    tested: tuple[InputMask, ...] = ()

    def run(self, batch: Batch) -> ModelFacts:
        """Trace the model on a few of the batch's rows, and confirm the findings by experiment."""
        with PASS_LOCK, undoing_all_on_error(self.module):  # no other thread may meet the hooks
            traced, rows = self._trace_few(batch)
            facts = self._confirmed(traced, rows) if traced.output is not None and self.may_experiment else traced.facts
        # A language model's labels may be its very token ids.
        roles = [
            replace(x, role="shared") if x.position in batch.fixed and x.role == "feature" and not x.is_ids else x
            for x in facts.roles
        ]
        return replace(facts, roles=roles)

    def _trace_few(self, batch: Batch) -> tuple[_Traced, Batch]:
        """Try a few of the batch's rows, and then, if the model will not have them, a batch of the usual size."""
        size, limit = batch.size, self.limit
        if size:
            few = 3 if size == 2 else 2  # another number, so that a sample axis shows by following it
            # One row cannot show whether rows are samples, so that takes the word of the labels.
            if limit is not None and (limit > 1 or batch.labels is None or count_rows(batch.labels) in (None, size)):
                few = min(few, limit)
            with suppress_model_errors("Running a few rows"):  # an error that is not about the size comes again below
                if (traced := self._as_deep_as_possible(rows := batch.resized(few, size))).facts.size == few:
                    return traced._replace(facts=_with_first_axes(traced.facts)), rows
            batch = batch.resized(self.usual_size or size, size)
        traced = self._as_deep_as_possible(batch)
        facts = replace(traced.facts, batching="fixed" if traced.facts.size == batch.size else "whole")
        return traced._replace(facts=facts), batch

    @contextmanager
    def recorded(self, inputs: object, hooks: Hooks, depth: Depth, seed: int = 0) -> Iterator[Recording]:
        """A pass that has a graph from ``depth`` on. Some models need one, as they attach hooks to their tensors."""
        floats = [position for position, x in enumerate(tensors_in(inputs)) if x.is_floating_point()]
        grad, variables = depth != "nowhere", floats if depth == "inputs" else []
        hooks = replace(hooks, layers=self.layers, grad=grad, variables=variables, tested=self.tested)
        with self.measuring(grad=grad), ExitStack() as stack:
            if not has_lazy(Parts.of(self.module).weights):  # whose draws must stand
                stack.enter_context(keep_random_state(None, seed))
            if depth == "inputs":
                stack.enter_context(differentiable_embeddings(self.module))
            yield stack.enter_context(record(self.call, inputs, self.names, hooks))

    def score_fn(self, facts: ModelFacts, size: int) -> ScoreFunction:
        def scores(inputs: object, seed: int = 0) -> Tensor:
            with self.recorded(inputs, Hooks(), facts.depth, seed) as recording:
                return find_output(recording.outputs, self.target, size).table.detach().clone()

        return scores

    def _confirmed(self, traced: _Traced, rows: Batch) -> ModelFacts:
        """Test whether samples interact, whether seemingly unused inputs matter, and whether outputs are squashed."""
        assert traced.output is not None
        facts, table = traced.facts, traced.output.table.detach()
        score_fn, rows_move = self.score_fn(facts, facts.size), facts.batching == "any"
        interact, rounding = do_samples_interact(score_fn, rows, table, facts.rounding, rows_move=rows_move)
        # What a pass writes is a statistic of its batch, as in a layer that initialises itself from data.
        interacts = facts.interacts or (interact == "yes" and not self.keeps_state())
        can_regroup = interact == "no" and not interacts and not self.keeps_state() and rows_move and _differ(rows)
        facts = replace(facts, noise=rounding.noise, interacts=interacts, work=facts.footprint if can_regroup else None)
        unread = [role.position for role in facts.roles if role.role == "unread"]
        if used := [position for position in unread if moves_output(score_fn, rows, position, rounding)]:
            again = traced.read(used)
            facts = replace(facts, roles=again.roles, sites=again.sites)
        if facts.scale != "logit":
            return facts
        is_sigmoid = is_sigmoid_of_any(table, traced.module_outputs)
        if is_sigmoid or sum_to_one_by_value(table, rounding):
            return replace(facts, scale="probability", ends_in_sigmoid=is_sigmoid, has_scale_by_value=True)
        return replace(facts, ends_in_sigmoid=False)

    def _as_deep_as_possible(self, batch: Batch) -> _Traced:
        """Trace with gradients at the inputs, or else only at the layers, or else without any."""
        depths: list[Depth] = ["inputs", "layers"] if self.layers else ["inputs"]
        error = None
        for depth in depths if self.may_differentiate else ():
            # Also if the graph does not fit into memory, since not every explainer needs one.
            with logging_errors(f"Differentiating the model at its {depth}") as caught:
                traced = self._differentiate(batch, depth)
                break
            error = error or caught[0]
        else:
            traced = self._differentiate(batch, "nowhere")
        return traced if error is None else traced._replace(facts=replace(traced.facts, gradient_error=error))

    def _differentiate(self, batch: Batch, depth: Depth) -> _Traced:
        trace, embedded, last_outputs = Trace(self.module), list[Tensor](), deque[Tensor](maxlen=8)

        def see(part: nn.Module, returned: list[Tensor]) -> None:
            with trace.paused():
                output = returned[0]
                last_outputs.append(as_plain(output).detach())
                if isinstance(part, nn.Embedding) and output.requires_grad:
                    embedded.append(output)

        with (
            watching_outputs(self.module, see),
            self.recorded(batch.inputs, Hooks(watched=self.module.modules(), trace=trace), depth) as recording,
        ):
            variables = [
                position for position, x in enumerate(recording.inputs) if depth == "inputs" and x.is_floating_point()
            ]
            output, size = self._output_and_size(recording, batch)
            if self.may_experiment and self.layers and all(len(x) > 3 for x in recording.taps.shapes.values()):
                variables = []  # in a CNN, the way back to the inputs would be half of the probe's time
            tensors: dict[SiteKey, Tensor] = {position: recording.inputs[position] for position in variables}
            tensors.update(recording.taps.zeros.items())
            # Embeddings of the inputs stand in for token ids, which have no gradient.
            embedded = [x for x in embedded if not ancestors(trace.node(x)).isdisjoint(recording.input_nodes)]
            found, repeats = list[SampleAxes](), True
            made = [x for step in trace.steps for x in step.outputs if not x.is_weight]
            coarsest = coarsest_of({x.dtype for x in made if not x.is_discrete})
            if output is not None and depth != "nowhere":
                keep_slopes(trace, output, self.module)
                # FSDP frees its gathered weights after one backward pass.
                found, repeats = find_sample_axes(
                    output.table, [*tensors.values(), *embedded], coarsest, may_repeat=self.may_experiment
                )
        by_site = dict(zip(tensors, found, strict=False))
        read = partial(read_facts, recording, output, self.module, self.names, size, by_site)
        facts = read(())
        features = [role.position for role in facts.roles if role.role == "feature"]
        checked = [by_site[key] for key in (*self.layers, *features) if key in by_site] + found[len(tensors) :]
        facts = replace(
            facts,
            interacts=any(axes.interact for axes in checked),
            repeats_backward=repeats,
            tested=self.tested,
            depth=depth,
            may_be_squashed=output is not None and _may_be_squashed(recording, output, self.module),
            unfolds=any(sum(length > 1 for length in x.shape) > 2 for x in made),
            coarsest=coarsest,
            footprint=_work(recording, output, size, self.module),
        )
        return _Traced(facts, output, list(last_outputs), read)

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


def _with_first_axes(facts: ModelFacts) -> ModelFacts:
    """Take the inputs' first axes for batch dimensions, since the output has followed a slice of them.

    No gradient would show that for an unused input.
    """
    inputs = {role.position: facts.sites[role.position] for role in facts.roles}
    sites = dict(facts.sites)
    sites.update((key, replace(site, sample_axes=[0])) for key, site in inputs.items() if 0 in site.sample_axes)
    return replace(facts, sites=sites)


def _may_be_squashed(recording: Recording, output: Output, module: nn.Module) -> bool:
    """Check for outputs that come from outside torch and all lie between 0 and 1."""
    assert recording.trace is not None
    if output.source.requires_grad or has_any(module.modules(), torch.jit.ScriptModule):
        return False
    is_foreign = ancestors(recording.trace.node(output.source)).isdisjoint(recording.input_nodes)
    return is_foreign and bool(((output.table >= 0) & (output.table <= 1)).all())


def _work(recording: Recording, output: Output | None, size: int, module: nn.Module) -> Work | None:
    """Where the trace cannot see into the model, floats are taken to grow as in a CNN, and token ids give no clue."""
    trace, inputs = recording.trace, sum(x.numel() for x in recording.inputs)
    if trace is None or output is None or not inputs:
        return None
    sizes = [math.prod(x.shape) for step in trace.steps for x in step.outputs if not x.is_weight]
    if ancestors(trace.node(output.source)).isdisjoint(recording.input_nodes):
        if not all(x.is_floating_point() for x in recording.inputs):
            return None
        sizes += [8 * inputs] * 8
    weights = sum(x.numel() for x in Parts.of(module).weights if not nn.parameter.is_lazy(x))
    return Work(inputs / size, (inputs + sum(sizes)) / size, max([inputs, *sizes]) / size, weights)


def _differ(rows: Batch) -> bool:
    """Copies of one sample cannot show that samples leave each other alone."""
    return any(x.ndim and not torch.equal(x[:1], x[1:2]) and len(x) > 1 for x in tensors_in(rows.inputs))

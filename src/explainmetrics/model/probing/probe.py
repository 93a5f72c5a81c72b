"""Probing a model: a traced forward pass over a few samples proposes facts, and experiments on them confirm those."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.randomness import reseeded
from explainmetrics.core.subclasses import as_plain
from explainmetrics.core.swallowed_errors import logging_errors, suppress_model_errors
from explainmetrics.data.batch import HELD, Batch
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
    input_affects_output,
    is_sigmoid_of_any,
    sum_to_one_by_value,
)
from explainmetrics.model.probing.model_facts import Depth, ModelFacts, SiteKey, Work
from explainmetrics.model.probing.one_hot import with_one_hot_channels
from explainmetrics.model.probing.rounding import coarsest_of
from explainmetrics.model.probing.sample_axes import SampleAxes, avoid_saturation, find_sample_axes
from explainmetrics.model.trace.graph import Trace, ancestors
from explainmetrics.model.trace.masks import InputMask


class _Traced(NamedTuple):
    """The facts that one traced pass proposes. ``read`` derives them again, given inputs that are known to be used."""

    facts: ModelFacts
    output: Output | None
    module_outputs: list[Tensor]
    read: Callable[[Collection[int]], ModelFacts]


@dataclass(frozen=True)
class Probe:
    """Runs a model in order to find out how it treats a batch.

    Attributes:
        names: The names of the batch's input tensors.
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
        """Return the model's facts, from a trace on a few of the batch's rows and experiments that confirm it."""
        with PASS_LOCK, undoing_all_on_error(self.module):  # no other thread may trigger our hooks
            traced, rows = self._trace_few(batch)
            facts = self._confirmed(traced, rows) if traced.output is not None and self.may_experiment else traced.facts
        # A language model's labels may be its input ids, which must stay a feature.
        roles = [
            replace(x, role="shared") if x.position in batch.fixed and x.role == "feature" and not x.is_ids else x
            for x in facts.roles
        ]
        return with_one_hot_channels(replace(facts, roles=roles), tensors_in(batch.inputs))

    def _trace_few(self, batch: Batch) -> tuple[_Traced, Batch]:
        """Trace a few of the batch's rows, or a batch of the usual size if that fails. Also return those rows."""
        size, limit = batch.size, self.limit
        if size:
            few = 3 if size == 2 else 2  # differs from the batch size, which reveals the batch dimension
            # A single row cannot show whether rows are samples, so rely on the number of labels for that.
            if limit is not None and (limit > 1 or batch.labels is None or count_rows(batch.labels) in (None, size)):
                few = min(few, limit)
            with suppress_model_errors("Running a few rows"):  # an error unrelated to the size recurs below
                if (traced := self._as_deep_as_possible(rows := batch.resized(few, size))).facts.size == few:
                    return traced._replace(facts=_with_first_axes(traced.facts)), rows
            batch = batch.resized(self.usual_size or size, size)
        traced = self._as_deep_as_possible(batch)
        facts = replace(traced.facts, batching="fixed" if traced.facts.size == batch.size else "whole")
        return traced._replace(facts=facts), batch

    @contextmanager
    def recorded(self, inputs: object, hooks: Hooks, depth: Depth, seed: int = 0) -> Iterator[Recording]:
        """Run a seeded forward pass with an autograd graph from ``depth`` on, and yield its recording.

        Some models need that graph in every pass, since they register hooks on their tensors.
        """
        floats = [position for position, x in enumerate(tensors_in(inputs)) if x.is_floating_point()]
        grad, variables = depth != "nowhere", floats if depth == "inputs" else []
        hooks = replace(hooks, layers=self.layers, grad=grad, variables=variables, tested=self.tested)
        with self.measuring(grad=grad), ExitStack() as stack:
            if not has_lazy(Parts.of(self.module).weights):  # lazy weights must keep their random initialisation
                stack.enter_context(reseeded(None, seed))
            if depth == "inputs":
                stack.enter_context(differentiable_embeddings(self.module))
            yield stack.enter_context(record(self.call, inputs, self.names, hooks))

    def score_fn(self, facts: ModelFacts, size: int) -> ScoreFunction:
        """Return a function from the inputs of ``size`` samples, and a seed, to ``(size, n_outputs)`` scores."""

        def scores(inputs: object, seed: int = 0) -> Tensor:
            with self.recorded(inputs, Hooks(), facts.depth, seed) as recording:
                return find_output(recording.outputs, self.target, size).table.detach().clone()

        return scores

    def _confirmed(self, traced: _Traced, rows: Batch) -> ModelFacts:
        """Test whether samples interact, seemingly unused inputs matter, and the outputs are probabilities."""
        assert traced.output is not None
        facts, table = traced.facts, traced.output.table.detach()
        score_fn, rows_move = self.score_fn(facts, facts.size), facts.batching == "any"
        interact, rounding = do_samples_interact(score_fn, rows, table, facts.rounding, rows_move=rows_move)
        # State that a pass writes is a batch statistic, as in data-dependent initialisation, so it does not count.
        interacts = facts.interacts or (interact == "yes" and not self.keeps_state())
        can_regroup = interact == "no" and not interacts and not self.keeps_state() and rows_move and _differ(rows)
        facts = replace(facts, noise=rounding.noise, interacts=interacts, work=facts.footprint if can_regroup else None)
        unread = [role.position for role in facts.roles if role.role == "unread"]
        if used := [position for position in unread if input_affects_output(score_fn, rows, position, rounding)]:
            revised = traced.read(used)
            facts = replace(facts, roles=revised.roles, sites=revised.sites)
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
            # Fall back on running out of memory too, since not every explainer needs one.
            with logging_errors(f"Differentiating the model at its {depth}") as caught:
                traced = self._differentiate(batch, depth)
                break
            error = error or caught[0]
        else:
            traced = self._differentiate(batch, "nowhere")
        return traced if error is None else traced._replace(facts=replace(traced.facts, gradient_error=error))

    def _differentiate(self, batch: Batch, depth: Depth) -> _Traced:
        """Trace one forward pass, backpropagate as far as ``depth``, and derive the facts from both."""
        trace, embedded, last_outputs = Trace(self.module), list[Tensor](), deque[Tensor](maxlen=8)

        def record_output(part: nn.Module, returned: list[Tensor]) -> None:
            with trace.paused():
                output = returned[0]
                last_outputs.append(as_plain(output).detach())
                if isinstance(part, nn.Embedding) and output.requires_grad:
                    embedded.append(output)

        with (
            watching_outputs(self.module, record_output),
            self.recorded(batch.inputs, Hooks(watched=self.module.modules(), trace=trace), depth) as recording,
        ):
            variables = [
                position for position, x in enumerate(recording.inputs) if depth == "inputs" and x.is_floating_point()
            ]
            output, size = self._output_and_size(recording, batch)
            if self.may_experiment and self.layers and all(len(x) > 3 for x in recording.taps.shapes.values()):
                variables = []  # in a CNN, backpropagating to the inputs would take half of the probe's time
            tensors: dict[SiteKey, Tensor] = {position: recording.inputs[position] for position in variables}
            tensors.update(recording.taps.zeros.items())
            # Embeddings of the inputs stand in for token ids, which have no gradient.
            embedded = [x for x in embedded if not ancestors(trace.node(x)).isdisjoint(recording.input_nodes)]
            sample_axes, repeats = list[SampleAxes](), True
            activations = [x for step in trace.steps for x in step.outputs if not x.is_weight]
            coarsest = coarsest_of({x.dtype for x in activations if not x.is_discrete})
            if output is not None and depth != "nowhere":
                avoid_saturation(trace, output, self.module)
                # FSDP frees its gathered weights after one backward pass.
                sample_axes, repeats = find_sample_axes(
                    output.table, [*tensors.values(), *embedded], coarsest, may_repeat=self.may_experiment
                )
        by_site = dict(zip(tensors, sample_axes, strict=False))
        read = partial(read_facts, recording, output, self.module, self.names, size, by_site)
        facts = read(())
        features = [role.position for role in facts.roles if role.role == "feature"]
        checked = [by_site[key] for key in (*self.layers, *features) if key in by_site] + sample_axes[len(tensors) :]
        facts = replace(
            facts,
            interacts=any(axes.interact for axes in checked),
            repeats_backward=repeats,
            tested=self.tested,
            depth=depth,
            may_be_squashed=output is not None and _may_be_squashed(recording, output, self.module),
            unfolds=any(sum(length > 1 for length in x.shape) > 2 for x in activations),
            coarsest=coarsest,
            footprint=_work(recording, output, size, self.module),
        )
        return _Traced(facts, output, list(last_outputs), read)

    def _output_and_size(self, recording: Recording, batch: Batch) -> tuple[Output | None, int]:
        """Return the scores (None unless the model returns a row of them per sample) and the number of samples."""
        lengths = [length for tensor in recording.inputs for length in tensor.shape[:2]]
        with suppress(TypeError, ValueError):  # a backbone has layers to read, though it has no scores
            output = find_output(recording.outputs, self.target, batch.size)
            rows = len(output.table)
            if batch.size is None or rows <= batch.size or rows in lengths:
                return output, rows
        shapes = [*lengths, *(shape[0] for shape in recording.taps.shapes.values() if shape), 1]
        return None, batch.size or shapes[0]


def _with_first_axes(facts: ModelFacts) -> ModelFacts:
    """Mark the inputs' first dimensions as batch dimensions, since slicing them has changed the output's batch size.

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
    """Count the elements of one sample's inputs and activations, or return None if they cannot be estimated.

    Where the trace cannot see into the model, float inputs are assumed to grow as in a CNN, and token ids give None.
    """
    trace, inputs = recording.trace, sum(x.numel() for x in recording.inputs)
    if trace is None or output is None or not inputs:
        return None
    sizes = [math.prod(x.shape) for step in trace.steps for x in step.outputs if not x.is_weight]
    if ancestors(trace.node(output.source)).isdisjoint(recording.input_nodes):
        pairs = zip(recording.inputs, recording.input_nodes, strict=True)
        if not all(x.is_floating_point() or HELD in node.names for x, node in pairs):
            return None
        sizes += [8 * inputs] * 8
    weights = sum(x.numel() for x in Parts.of(module).weights if not nn.parameter.is_lazy(x))
    return Work(inputs / size, (inputs + sum(sizes)) / size, max([inputs, *sizes]) / size, weights)


def _differ(rows: Batch) -> bool:
    """Check whether the first two rows differ, since copies of one sample cannot show that samples are independent."""
    return any(x.ndim and not torch.equal(x[:1], x[1:2]) and len(x) > 1 for x in tensors_in(rows.inputs))

"""A model together with the settings of one measurement. Every forward and backward pass goes through it."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar, cast

import torch
from torch import nn

from explainmetrics.core.checks import check_count
from explainmetrics.core.runtime import Precision
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Forward, Labels, Layers, Model
from explainmetrics.data.batch import Batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.nested import count_rows, fresh
from explainmetrics.model.adapter_protocol import AdapterLike, as_adapter, summarise_labels, tokenizer_of
from explainmetrics.model.execution.caller import Caller
from explainmetrics.model.execution.calling import call, to_device
from explainmetrics.model.execution.estimators import Estimator
from explainmetrics.model.execution.gradients import Differentiator, Variable
from explainmetrics.model.execution.outputs import OutputName, find_output
from explainmetrics.model.execution.recording import Hooks, Recording, record
from explainmetrics.model.execution.row_limit import RowLimit
from explainmetrics.model.layers import find_layers
from explainmetrics.model.padding_probe import with_tested_padding
from explainmetrics.model.passes import Pass
from explainmetrics.model.probe_cache import CacheKey, ProbeCache
from explainmetrics.model.probing.model_facts import ModelFacts, SiteKey
from explainmetrics.model.probing.probe import Probe
from explainmetrics.model.probing.vocabulary import Vocabulary
from explainmetrics.model.scores import Scores
from explainmetrics.model.task import Task, TaskHints, TaskResolver
from explainmetrics.model.trace.endings import ExactGradient, Scale, attach_exact_gradients, find_ending
from explainmetrics.model.trace.graph import Trace

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class BoundModel:
    """A wrapper that computes a model's scores, activations and gradients, and leaves the model unchanged.

    An adapter gets one in :meth:`Adapter.hold`, and runs the model with :meth:`outputs`.
    """

    # These four hold all mutable state, which `dataclasses.replace` copies share. See `bind_model` for the rest.
    caller: Caller
    cache: ProbeCache
    tasks: TaskResolver
    limit: RowLimit

    adapter: "AdapterLike[BoundModel] | None"
    layers: Mapping[str, nn.Module]
    hints: TaskHints
    max_rows: int | None
    output: OutputName
    tokenizer: object
    takes_gradients: bool
    precision: Precision = nullcontext  # wraps each pass, as autocast does
    unscaled_precision: Precision | None = None  # for explainers whose gradients we cannot scale against underflow
    usual_size: int | None = None  # the user's own batch size, for a model that takes no other
    trains: bool = False  # whether the gradients feed a loss, and so keep their graph to the weights

    @property
    def model(self) -> Model:
        """The user's model, without any DDP, Fabric or DeepSpeed wrapper."""
        return self.caller.model

    @property
    def module(self) -> nn.Module:
        return self.caller.module

    @property
    def forward(self) -> Forward | None:
        return self.caller.forward

    @property
    def estimator(self) -> Estimator | None:
        return self.caller.estimator

    @property
    def is_sharded(self) -> bool:
        return self.caller.is_sharded

    @property
    def keeps_state(self) -> bool:
        """Whether a forward pass has been seen to change the model's state."""
        return self.caller.guard.keeps_state

    @property
    def batch_size(self) -> int | None:
        """The most rows in one pass: the user's limit, or a lower one after a pass has run out of memory."""
        return min(filter(None, (self.max_rows, self.limit.rows)), default=None)

    def at_layer(self, layer: str | None) -> "BoundModel":
        """Return a bound model with the same settings that hooks ``layer`` instead, or no layer."""
        if list(self.layers) == ([] if layer is None else [layer]):
            return self
        return replace(self, layers={} if layer is None else find_layers(self.module, layer))

    # Preparing batches

    def prepare_batch(self, inputs: object, labels: Labels | None, mask: object = None) -> Batch:
        """Return a prepared batch from a caller's arguments. Without ``labels``, the predicted class is explained."""
        batch = self.caller.tables.read(replace(Batch.of(inputs, labels), target="prediction").masked(mask))
        if batch.labels is not None:
            classes = as_tensor(batch.labels, "labels")
            if not classes.ndim or batch.size not in (None, len(classes)):
                raise ValueError(
                    f"Expected a label for each of {batch.size} samples, got shape {tuple(classes.shape)}."
                )
            batch = replace(batch, labels=classes, target="given")
            self.note_labels(batch)
        return self.hold(batch) if self.adapter is not None and self.adapter.lengthens else self.prepare(batch)

    def prepare(self, batch: Batch) -> Batch:
        """Return the batch converted by the adapter, and moved to the model's device and dtype."""
        if self.adapter is not None and batch.held is None:
            batch = self.adapter.convert_for(batch, self.module)
        return to_device(batch, self.module)

    def hold(self, batch: Batch) -> Batch:
        """Return the batch with the values that the adapter keeps fixed while the inputs are perturbed."""
        if batch.target == "prediction" and batch.classes is None and batch.size:
            batch = replace(batch, classes=self.decisions(batch)) if self.estimator is not None else batch
        if self.adapter is None or batch.size == 0:
            return batch
        batch = self.prepare(batch)
        if batch.held is None:
            batch = self.adapter.hold(batch, self)
            self.adapter.check(batch, self)
        return batch

    def hold_alike(self, edited: Batch, intact: Batch) -> Batch:
        """Return the ``edited`` batch prepared, with the values that the adapter fixed for the ``intact`` one."""
        edited = self.caller.tables.read_edited(edited, intact)
        return self.prepare(edited) if self.adapter is None else self.adapter.hold_alike(edited, intact, self)

    def decisions(self, batch: Batch) -> torch.Tensor | None:
        """Return the ``(B,)`` classes that an estimator's ``predict`` gives, or None if the largest score decides."""
        if self.estimator is None or self.estimator.decide is None:
            return None
        classes = cast(torch.Tensor, call(self.estimator.decide, batch.inputs))
        return classes if classes.ndim == 1 else None

    # Probing the model

    def facts(self, batch: Batch) -> ModelFacts:
        """Return the facts for batches of this structure, and probe the model if they are not cached."""
        key, cache = self._key(batch), self.cache
        self.caller.note_input_types(batch)
        facts = cache.facts(key)
        # One sample cannot show whether samples interact, so a larger batch is probed again.
        if facts is None or (facts.size == 1 and self.batch_size != 1 and (batch.size or 1) > 1):
            facts = cache.store(key, self.retrying(lambda: self.probe(batch).run(batch), batch))
            cache.keeps_state |= self.keeps_state
            self.caller.guard.note_whole_pass()
        if batch.mask is None and batch.size != 0 and cache.is_new(key, batch):
            if facts.width and not self.is_sharded:
                facts = cache.store(key, with_tested_padding(self.probe(batch), facts, batch))
            cache.mark_seen(key, batch)
        if (ids := facts.token_ids(batch)) is not None:
            vocabulary = cache.once(key.structure, partial(Vocabulary.of, self.tokenizer, self.module, ids))
            if facts.vocabulary is not vocabulary:
                facts = cache.store(key, replace(facts, vocabulary=vocabulary))
        return facts

    def once(
        self, batch: Batch, key: Hashable, experiment: Callable[[], T | None], *, on_all_ranks: bool = False
    ) -> T | None:
        """Run an experiment when its result is first needed, and cache that for batches of this structure.

        An experiment that returns None is inconclusive, and runs again next time. Every pass of a sharded model is
        a collective, so there the result is None, unless the experiment makes the same passes ``on_all_ranks``.
        """
        if self.is_sharded and not on_all_ranks:
            return None
        return self.cache.once((self._key(batch), key), experiment)

    def forbid_regrouping(self, batch: Batch) -> None:
        """Prevent batches of this structure from being stacked or concatenated into larger ones."""
        self.cache.forbid_regrouping(self._key(batch))

    def probe(self, batch: Batch) -> Probe:
        """Return the probe that runs experiments on batches like this one."""
        return Probe(
            call=self.caller,
            module=self.module,
            measuring=self.measuring,
            layers=self.layers,
            target=self.output,
            names=self.caller.input_names(batch),
            usual_size=self.usual_size,
            limit=self.batch_size,
            may_experiment=not self.is_sharded,
            keeps_state=lambda: self.keeps_state,
            may_differentiate=self.takes_gradients,
        )

    def note_labels(self, batch: Batch) -> None:
        """Record this batch's labels for inferring the task, unless earlier labels are already known."""
        if self.hints.labels is None and self.tasks.first_labels is None:
            self.tasks.first_labels = summarise_labels(batch, self.forward)

    def task(self, facts: ModelFacts, batch: Batch) -> Task:
        """Return what the outputs mean. An adapter or estimator that knows its task overrides the hints."""
        hints = self.hints
        if self.adapter is not None and self.adapter.task != "auto":
            hints = TaskHints(self.adapter.task)
        elif (estimator := self.estimator) is not None and estimator.knows_its_task and hints.stated == "auto":
            hints = TaskHints("regression") if estimator.classes is None else replace(hints, is_classifier=True)
        task = self.tasks.resolve(hints, facts, self.module, batch.target)
        if self.estimator is None or not self.estimator.knows_its_task:
            return task
        return replace(task, may_be_squashed=False, has_probabilities=not self.estimator.gives_margins)

    def classes(self, found: Pass) -> torch.Tensor:
        """Return the ``(B,)`` classes to explain for a pass's samples. A sample without a class gets a negative one."""
        return self.task(found.facts, found.batch).classes(found.class_scores, found.batch)

    # Running forward passes

    @contextmanager
    def measuring(self, *, grad: bool, spared: nn.Module | None = None, trains: bool = False) -> Iterator[None]:
        """Enter the modes and the precision of a pass. On exit, undo all writes to the model outside ``spared``."""
        with self.precision(), self.caller.measuring(grad=grad, spared=spared, trains=trains):
            yield

    def retrying(self, run: Callable[[], T], batch: Batch) -> T:
        """Return ``run()``, retrying with a lower ``batch_size`` when out of memory, unless the model is sharded."""
        return run() if self.is_sharded else self.limit.retrying(run, batch.size)

    def outputs(self, inputs: object) -> object:
        """Return the model's raw output for ``inputs``, before the adapter reduces it.

        The pass runs in eval mode, without gradients, and through the adapter's own ``forward`` if it has one.
        """
        with self.measuring(grad=False):
            inner = self.forward if self.adapter is None else self.adapter.forward
            return call(self.model, self.caller.with_subclasses(fresh(inputs)), inner)

    def scores(self, inputs: object, scale: Scale) -> Scores:
        """Return the scores for ``inputs``. Take ``scale`` from the facts, and call this inside :meth:`measuring`."""
        trace = Trace(self.module) if scale != "logit" and torch.is_grad_enabled() else None
        with trace or nullcontext():
            outputs = self.caller(inputs)
        output = find_output(outputs, self.output, count_rows(inputs))
        if trace is not None:
            attach_exact_gradients(find_ending(trace.node(output.source), self.module), trace)
        return Scores(output, scale)

    def run(self, batch: Batch, sites: Sequence[SiteKey] | None = None) -> Pass:
        """Run a full forward pass without gradients, and record the masks of ``sites`` (by default, every input)."""
        facts = self.facts(batch)
        hooks = self._hooks(facts, [role.position for role in facts.roles] if sites is None else sites)
        with (
            self.measuring(grad=False),
            record(self.caller, batch.inputs, self.caller.input_names(batch), hooks) as recording,
        ):
            return self._pass(batch, facts, recording)

    def without_running(self, batch: Batch) -> Pass:
        """Return a pass without running the model. It has no scores, and only the masks in the batch itself."""
        facts = self.facts(batch)
        with record(
            lambda inputs: None, batch.inputs, self.caller.input_names(batch), Hooks(tested=facts.tested)
        ) as recording:
            return self._pass(batch, facts, recording)

    def outline(self, batch: Batch, sites: Sequence[SiteKey], *, scores: bool) -> Pass:
        """Return a pass like :meth:`run`, but skip the model if neither ``scores`` nor the layouts need it."""
        facts = self.facts(batch)
        known = facts.width and facts.batching != "whole" and sites and not self.layers
        if known and not scores and not facts.mask_sources(sites):
            return self._pass(batch, facts, None)
        return self.run(batch, sites)

    def activations(self, batch: Batch, *, masks: bool, stop_early: bool) -> Pass:
        """Return a pass with the layers' outputs, and optionally their masks. ``stop_early`` may skip later layers."""
        facts = self.facts(batch)
        hooks = replace(self._hooks(facts, list(self.layers) if masks else []), keep=True)
        if stop_early and not self.is_sharded and facts.batching != "whole":
            hooks = replace(hooks, may_stop=facts.has_masks if masks else lambda uses, shapes: True)
        with (
            self.measuring(grad=False),
            record(self.caller, batch.inputs, self.caller.input_names(batch), hooks) as recording,
        ):
            return self._pass(batch, facts, recording)

    @contextmanager
    def differentiate(
        self,
        batch: Batch,
        sites: Sequence[SiteKey],
        *,
        keep: bool = False,
        shifts: Mapping[str, torch.Tensor] | None = None,
    ) -> Iterator[tuple[Pass, Differentiator]]:
        """Run a forward pass with gradients, and yield it with a ``Differentiator`` for the gradients at ``sites``.

        The gradients can be taken only inside the block. ``keep`` stores the layers' outputs, and ``shifts`` are added
        to those outputs.
        """
        facts = self.facts(batch)
        hooks = self._hooks(facts, sites)
        # Exact slopes replace the final activation's backward pass, which a loss would have to go through again.
        skips_exact_slopes = facts.scale == "logit" or self.trains
        trace = hooks.trace or (None if skips_exact_slopes else Trace(self.module))
        positions = [site for site in sites if isinstance(site, int)]
        hooks = replace(
            hooks, grad=True, trains=self.trains, keep=keep, shifts=shifts or {}, variables=positions, trace=trace
        )
        with (
            self.measuring(grad=True, trains=self.trains),
            record(self.caller, batch.inputs, self.caller.input_names(batch), hooks) as recording,
        ):
            forward_pass = self._pass(batch, facts, recording)
            output = forward_pass.scores.output
            self.cache.check_graph((self._key(batch), *sites, self.trains), output)
            variables = []
            for site in sites:
                tensor = recording.inputs[site] if isinstance(site, int) else recording.taps.zeros[site]
                variables.append(
                    Variable(facts.sites[site].what, tensor, forward_pass.sample_axis(site), facts.gradient_error)
                )
            facts.check_independent()
            slopes: list[ExactGradient] = []
            if trace is not None and not skips_exact_slopes:
                ending = find_ending(trace.node(output.source), self.module)
                slopes = attach_exact_gradients(ending, trace)
                if len(ending.steps) == len(slopes) == 1 and not ending.is_tapped:
                    slopes[0].normalise(forward_pass.size)
            rerun = None if facts.repeats_backward else partial(self.differentiate, batch, sites, shifts=shifts)
            yield (
                forward_pass,
                Differentiator(output.table, variables, slopes, self.is_sharded, facts.coarsest, rerun, self.trains),
            )
        forward_pass.drop_graph()

    def _key(self, batch: Batch) -> CacheKey:
        return CacheKey.of(self.layers, batch)

    def _pass(self, batch: Batch, facts: ModelFacts, recording: Recording | None) -> Pass:
        """Wrap a recording in a ``Pass``, and use its shapes to narrow down ambiguous batch dimensions."""
        forward_pass = Pass(batch, facts, recording, self.output)
        if facts.has_ambiguous_axes:
            self.cache.narrow_sample_axes(self._key(batch), forward_pass.shapes(), forward_pass.size)
        return forward_pass

    def _hooks(self, facts: ModelFacts, sites: Sequence[SiteKey]) -> Hooks:
        """Return the fewest hooks that record the layers and the masks of ``sites``."""
        keys = [source.key for source in facts.mask_sources(sites)]
        watched = {key.module for key in keys if key.module is not None}
        in_operations = any(key.is_operation for key in keys)
        return Hooks(
            self.layers, watched=watched, tested=facts.tested, trace=Trace(self.module) if in_operations else None
        )


@uncompiled
def bind_model(
    model: Model,
    layer: Layers | None = None,
    *,
    forward: Forward | None = None,
    hints: TaskHints | None = None,
    batch_size: int | None = None,
    output: OutputName = 0,
    tokenizer: object = None,
    gradients: bool = True,
) -> BoundModel:
    """Return a :class:`BoundModel` with an empty cache.

    Args:
        model: A module, or any function.
        layer: The layers whose outputs are read or differentiated.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        hints: What is known about the task.
        batch_size: The most samples in one pass.
        output: The output to follow, if the model returns several by name.
        tokenizer: The tokenizer that made the token ids. The default is that of ``forward``.
        gradients: False if no gradient will be needed, so that the probe takes none either.
    """
    caller, adapter, hints = Caller(model, forward), as_adapter(forward), hints or TaskHints()
    return BoundModel(
        caller=caller,
        cache=ProbeCache(),
        tasks=TaskResolver(),
        limit=RowLimit(),
        adapter=adapter,
        layers={} if layer is None else find_layers(caller.module, layer),
        hints=replace(hints, is_classifier=True) if adapter is not None and adapter.is_classifier else hints,
        max_rows=None if batch_size is None else check_count("batch_size", batch_size),
        output=output,
        tokenizer=tokenizer_of(forward) if tokenizer is None else tokenizer,
        takes_gradients=gradients,
    )

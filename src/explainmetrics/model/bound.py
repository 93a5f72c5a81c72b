"""A model together with how to call it and what has been learned about it. All passes go through here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar, cast, runtime_checkable

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from explainmetrics.core.checks import check_count
from explainmetrics.core.memory import free_bytes
from explainmetrics.core.runtime import Precision
from explainmetrics.core.subclasses import Subclass
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Forward, Labels, Layers, Model
from explainmetrics.data.batch import Batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.labels import LabelSummary
from explainmetrics.data.nested import count_rows, tensors_in, with_tensors, without_subclasses
from explainmetrics.model.execution.calling import argument_names, measured_call, owner, to_device, unwrap
from explainmetrics.model.execution.estimators import Estimator
from explainmetrics.model.execution.gradients import Differentiator, Variable
from explainmetrics.model.execution.modes import is_sharded, measuring
from explainmetrics.model.execution.outputs import OutputName, find_output
from explainmetrics.model.execution.recording import Hooks, record
from explainmetrics.model.execution.row_limit import RowLimit
from explainmetrics.model.execution.state_guard import StateGuard, undoing_all_on_error
from explainmetrics.model.layers import find_layers
from explainmetrics.model.padding_probe import with_tested_padding
from explainmetrics.model.passes import Pass
from explainmetrics.model.probe_cache import ProbeCache
from explainmetrics.model.probing.experiments import output_depends_on_batch
from explainmetrics.model.probing.model_facts import ModelFacts, SiteKey
from explainmetrics.model.probing.probe import Probe
from explainmetrics.model.probing.recognition import recognised, remember
from explainmetrics.model.probing.vocabulary import Vocabulary
from explainmetrics.model.scores import Scores
from explainmetrics.model.task import Task, TaskHints, TaskOption, find_task
from explainmetrics.model.trace.endings import ExactSlope, Scale, exact_slopes, find_ending
from explainmetrics.model.trace.graph import Trace

T = TypeVar("T")

# The elements of a pass that we fill ourselves: in all its activations, and in the largest, which a CPU should cache.
_ON_CPU, _ON_DEVICE = (2**25, 2**19), (2**28, 2**26)
# The elements of all activations in a pass on the user's own batch, which is cut if it has more.
_MOST_ON_CPU, _MOST_ON_DEVICE = 2**27, 2**30
_BYTES_EACH = 16  # an activation and its gradient in float32, in half of the free memory


@runtime_checkable
class AdapterLike(Protocol):
    """What a bound model asks of a ``forward`` that is an :class:`~explainmetrics.Adapter`."""

    is_classifier: ClassVar[bool]
    task: ClassVar[TaskOption]
    lengthens: ClassVar[bool]

    def convert_for(self, batch: Batch, module: nn.Module) -> Batch: ...
    def label_rows(self, batch: Batch) -> object: ...
    def hold(self, batch: Batch, model: "BoundModel") -> Batch: ...
    def hold_alike(self, edited: Batch, intact: Batch, model: "BoundModel") -> Batch: ...


class BoundModel:
    """Gives a model's scores, activations and gradients, and leaves the model as it was.

    The first batch of each structure is probed, and what that shows is kept for the later ones.

    Args:
        model: A module, or any function.
        layer: The layers whose outputs are read or differentiated.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        hints: What is known of the task.
        batch_size: The most samples in one pass.
        precision: Wraps each pass.
        unscaled_precision: Replaces it for explainers whose gradients we cannot scale against float16's underflow.
        output: The output that matters, where the model returns several by name.
        usual_size: The size of the user's own batches, for a model that takes no other.
        tokenizer: That of the token ids. The default is that of ``forward``.
        gradients: False if none will be taken, so that the probe takes none either.
        trains: Whether its gradients are for a loss, and so keep their graph to the weights.
        knowledge: What is known already of this model, when it is called in this way.
        limit: Lowers ``batch_size`` after a pass has run out of memory.
    """

    @uncompiled
    def __init__(
        self,
        model: Model,
        layer: Layers | None = None,
        *,
        forward: Forward | None = None,
        hints: TaskHints | None = None,
        batch_size: int | None = None,
        precision: Precision = nullcontext,
        unscaled_precision: Precision | None = None,
        output: OutputName = 0,
        usual_size: int | None = None,
        tokenizer: object = None,
        gradients: bool = True,
        trains: bool = False,
        knowledge: ProbeCache | None = None,
        limit: RowLimit | None = None,
    ) -> None:
        self.model, self.forward, self.precision = unwrap(model), forward, precision
        self.estimator = Estimator.of(model, forward)
        self.model = self.estimator or self.model
        self._batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self._limit = limit or RowLimit()
        self.unscaled_precision = unscaled_precision
        self.module = owner(self.model)
        self.layers = {} if layer is None else find_layers(self.module, layer)
        self.is_sharded = is_sharded(self.module)
        self._guard = StateGuard(weights=not self.is_sharded)
        self.hints = hints or TaskHints()
        self._adapter = _as_adapter(forward)
        if self._adapter is not None and self._adapter.is_classifier:
            self.hints = replace(self.hints, is_classifier=True)
        self.tokenizer = tokenizer_of(forward) if tokenizer is None else tokenizer
        self._output, self._usual_size, self._has_gradients = output, usual_size, gradients
        self._tasks: dict[tuple[object, ...], Task] = {}
        self.trains, self.knowledge = trains, knowledge or ProbeCache()
        self._facts = self.knowledge.facts.setdefault(tuple(self.layers), {})
        if self._facts and not self.knowledge.keeps_state:
            self._guard.note_whole_pass()
        self._seen_inputs = WeakTensorKeyDictionary()  # of the batches that need no look for padding again
        self.subclasses: dict[int, Subclass] = {}  # of the latest batch that had any, by the inputs' positions
        self._variants: dict[str | None, BoundModel] = {}
        self.checked_adapters: list[object] = []

    @property
    def batch_size(self) -> int | None:
        return min(filter(None, (self._batch_size, self._limit.rows)), default=None)

    def at_precision(self, precision: Precision) -> "BoundModel":
        """The same model, sharing what is learned about it."""
        other = copy(self)
        other.precision = precision
        return other

    def at_layer(self, layer: str | None) -> "BoundModel":
        """The same model bound to another layer or to none, which is probed once."""
        if list(self.layers) == ([] if layer is None else [layer]):
            return self
        if layer not in self._variants:
            self._variants[layer] = BoundModel(
                self.model,
                layer,
                forward=self.forward,
                batch_size=self.batch_size,
                tokenizer=self.tokenizer,
                trains=self.trains,
                knowledge=self.knowledge,
                limit=self._limit,
            )
        return self._variants[layer].at_precision(self.precision).with_hints(self.hints)

    def with_batch_size(self, batch_size: int) -> "BoundModel":
        """The same model, with that limit to its passes."""
        other = copy(self)
        other._batch_size = batch_size
        return other

    def with_hints(self, hints: TaskHints) -> "BoundModel":
        """The same model, with other hints to its task."""
        other = copy(self)
        other.hints = hints
        return other

    def prepare_batch(self, inputs: object, labels: Labels | None, mask: object = None) -> Batch:
        """The prepared batch of a caller who names each sample's class, or else means the predictions."""
        batch = replace(Batch.of(inputs), target="prediction").masked(mask)
        if self.estimator is not None:
            batch = self.estimator.read(replace(batch, labels=labels))
            labels = cast(Labels | None, batch.labels)
        if labels is not None:
            classes = as_tensor(labels, "labels")
            if not classes.ndim or batch.size not in (None, len(classes)):
                raise ValueError(
                    f"Expected a label for each of {batch.size} samples, got shape {tuple(classes.shape)}."
                )
            batch = replace(batch, labels=classes, target="given")
            self.note_labels(batch)
        return self.hold(batch) if self._adapter is not None and self._adapter.lengthens else self.prepare(batch)

    def note_labels(self, batch: Batch) -> None:
        """Take the task from this batch's labels, unless earlier ones have shown it."""
        if self.hints.labels is None:
            self.hints = replace(self.hints, labels=summarise_labels(batch, self.forward))

    def task(self, facts: ModelFacts, batch: Batch) -> Task:
        """What the outputs mean, by the hints and by the ``facts`` for such a batch."""
        key = self.hints, facts.width, facts.scale, facts.ends_in_sigmoid, batch.target == "prediction"
        if key not in self._tasks:
            found = find_task(self._own_hints or self.hints, facts, self.module, batch.target)
            self._tasks[key] = replace(found, may_be_squashed=facts.may_be_squashed and self.estimator is None)
        return self._tasks[key]

    @property
    def _own_hints(self) -> TaskHints | None:
        """Those of an adapter or an estimator that knows its task."""
        if self._adapter is not None and self._adapter.task != "auto":
            return TaskHints(self._adapter.task)
        is_regressor = self.estimator is not None and self.estimator.classes is None
        return TaskHints("regression") if is_regressor and self.hints.stated == "auto" else None

    @contextmanager
    def keeping_task_on_error(self) -> Iterator[None]:
        """A refused batch must not settle the task for those after it."""
        hints, tasks = self.hints, dict(self._tasks)
        try:
            yield
        except BaseException:
            self.hints, self._tasks = hints, tasks
            raise

    def inferred_tasks(self) -> list[Task]:
        """What labels have shown so far."""
        return [task for task in self._tasks.values() if task.source == "labels"]

    def classes(self, found: Pass) -> torch.Tensor:
        """The class that each sample of a pass follows, which is negative for a sample without one."""
        return self.task(found.facts, found.batch).classes(found.scores, found.batch)

    def prepare(self, batch: Batch) -> Batch:
        """The batch on the model's device, with its inputs in the model's dtype."""
        return to_device(batch if self._adapter is None else self._adapter.convert_for(batch, self.module), self.module)

    def hold(self, batch: Batch) -> Batch:
        """An evaluated batch with whatever ``forward`` must keep fixed while its inputs are changed."""
        if self._adapter is None or batch.size == 0:
            return batch
        return self._adapter.hold(self.prepare(batch), self)

    def hold_alike(self, edited: Batch, intact: Batch) -> Batch:
        """An edit of a held batch, ready to run."""
        return self.prepare(edited) if self._adapter is None else self._adapter.hold_alike(edited, intact, self)

    def facts(self, batch: Batch) -> ModelFacts:
        """What the model does with batches like this one. Padding is tested at the first that seems to have any."""
        key, inputs = _structure(batch), tensors_in(batch.inputs)
        self._note_columns(batch)
        self.subclasses.update(batch.subclasses)
        known = self._facts.get(key)
        # One sample cannot show whether samples interact, so a larger batch is probed again.
        if known is None or (known.size == 1 and self.batch_size != 1 and (batch.size or 1) > 1):
            known = self._facts[key] = self.retrying(partial(self._learn, batch), batch)
            self.knowledge.keeps_state |= self.keeps_state
            self._guard.note_whole_pass()
        if any(x not in self._seen_inputs for x in inputs) and batch.mask is None and batch.size != 0:
            if known.width and not self.is_sharded:
                known = self._facts[key] = with_tested_padding(self.probe(batch), known, batch)
            self._seen_inputs.update((x, True) for x in inputs)
        ids = [inputs[role.position] for role in known.roles if role.is_ids and role.role == "feature"]
        if ids and ids[0].ndim and ids[0].numel():
            if key not in self.knowledge.vocabularies:
                self.knowledge.vocabularies[key] = Vocabulary.of(self.tokenizer, self.module, ids[0])
            known.vocabulary = self.knowledge.vocabularies[key]
        return known

    def _note_columns(self, batch: Batch) -> None:
        if self.estimator is not None:
            self.estimator.columns = next(iter(batch.columns), None)
        if names := [x.name for frame in batch.columns if frame for x in frame.columns if not x.has_own_codes]:
            raise TypeError(
                f"The column {names[0]!r} holds strings, which have no number of their own. Give it the "
                "`CategoricalDtype` that the model was trained with. For texts, pass `frame.to_dict('list')`."
            )

    def _learn(self, batch: Batch) -> ModelFacts:
        x, module, options = batch.inputs, self.module, (self._output, self.batch_size)
        is_table = isinstance(x, torch.Tensor) and x.ndim == 2 and x.is_floating_point()
        is_plain = self.model is module and self.forward is None and type(module).__hash__ is object.__hash__
        if not is_table or not is_plain or self.layers or self.is_sharded:
            return self.probe(batch).run(batch)

        def scores(rows: torch.Tensor) -> torch.Tensor:
            with self.measuring(grad=False):
                return self.scores(rows, "logit").table.clone()

        with undoing_all_on_error(module):
            known = recognised(module, batch, options, scores)
            if known is not None and not self.keeps_state:
                return known
            return self.probe(batch).run(batch, partial(remember, module, options))

    def rows_that_fit(self, batch: Batch) -> int:
        """How many rows like the batch's one pass should take at most; 0 if rows cannot be moved between passes."""
        facts, inputs = self.facts(batch), tensors_in(batch.inputs)
        if (work := facts.work) is None or not batch.size or self.keeps_state:
            return 0
        total, largest = _ON_CPU if inputs[0].device.type == "cpu" else _ON_DEVICE
        largest = max(largest, work.weights // 4)  # no cache holds such weights, so few rows would wait for them
        rows = int(min(total / work.total, largest / work.largest) / work.growth(inputs, batch.size))
        rows = min(rows, self.batch_size or rows)
        if (
            rows > 1
            and not facts.has_moved_rows
            and (rows >= 2 * min(batch.size, 32) or "attention_mask" in batch.names)
        ):
            facts.has_moved_rows = batch.size > 1
            if output_depends_on_batch(self.probe(batch).score_fn(facts, 2), batch):
                facts.work, rows = None, 0
        return rows

    def pieces(self, batch: Batch) -> Iterable[Batch]:
        """The batch in pieces of at most ``batch_size`` rows, unless the model takes only whole batches."""
        batch = batch if self._adapter is None else self.prepare(batch)
        size, limit = batch.size, self.batch_size
        if size is None or limit is None or size <= limit or self.facts(batch).batching != "any":
            return [batch]
        return _cut(batch, size, limit)

    def pieces_in_budget(self, batch: Batch) -> Iterable[Batch]:
        """Cut a batch that was sized for a pass without gradients into pieces whose graphs fit into memory."""
        inputs, size = tensors_in(batch.inputs), batch.size
        if not size or size == 1 or not (self.layers or any(x.is_floating_point() for x in inputs)):
            return [batch]
        facts = self.facts(batch)
        if facts.footprint is None or facts.batching != "any" or facts.interacts:
            return [batch]
        each = facts.footprint.total * facts.footprint.growth(inputs, size)
        if each * size <= _ON_CPU[0]:  # too small to ask for the free memory, which is slow
            return [batch]
        device = inputs[0].device
        rows = max(2, int((_MOST_ON_CPU if device.type == "cpu" else _MOST_ON_DEVICE) / each))
        rows = max(1, min(rows, int(free_bytes(device) / _BYTES_EACH / each)))
        return [batch] if size <= rows else _cut(batch, size, rows)

    def retrying(self, run: Callable[[], T], batch: Batch) -> T:
        """Call ``run`` again with a lower ``batch_size`` if it runs out of memory. One rank of several cannot."""
        return run() if self.is_sharded else self._limit.retrying(run, batch.size)

    def fitted_pieces(self, batch: Batch) -> Iterable[Batch]:
        """The same for a model with a fixed batch size. Repeats fill the last piece."""
        facts, size = self.facts(batch), batch.size
        if size is None or size == facts.size or facts.batching != "fixed":
            return [batch]
        runs = torch.arange(size).split(facts.size)
        return batch.pieces([rows[torch.arange(facts.size) % len(rows)] for rows in runs], size)

    def run(self, batch: Batch, sites: Sequence[SiteKey] | None = None) -> Pass:
        """A whole pass without gradients, which notes the masks of ``sites``: by default, of every input."""
        facts = self.facts(batch)
        hooks = self._hooks(facts, [role.position for role in facts.roles] if sites is None else sites)
        with self.measuring(grad=False), record(self._call, batch.inputs, self._names(batch), hooks) as recording:
            return Pass(batch, facts, recording, self._output)

    def without_running(self, batch: Batch) -> Pass:
        """The inputs' layouts by the masks that the batch itself shows, with no scores."""
        facts = self.facts(batch)
        with record(lambda inputs: None, batch.inputs, self._names(batch), Hooks(tested=facts.tested)) as recording:
            return Pass(batch, facts, recording, self._output)

    def outline(self, batch: Batch, sites: Sequence[SiteKey], *, scores: bool) -> Pass:
        """Like :meth:`run`, but without running the model if neither ``scores`` nor the layouts need it."""
        facts = self.facts(batch)
        known = facts.width and facts.batching != "whole" and sites and not self.layers
        if known and not scores and not facts.mask_sources(sites):
            return Pass(batch, facts, None, self._output)
        return self.run(batch, sites)

    def activations(self, batch: Batch, *, masks: bool, stop_early: bool) -> Pass:
        """A pass that keeps the layers' outputs and, if asked, their masks. It may skip the rest of the model."""
        facts = self.facts(batch)
        hooks = replace(self._hooks(facts, list(self.layers) if masks else []), keep=True)
        if stop_early and not self.is_sharded and facts.batching != "whole":
            hooks = replace(hooks, may_stop=facts.has_masks if masks else lambda uses, shapes: True)
        with self.measuring(grad=False), record(self._call, batch.inputs, self._names(batch), hooks) as recording:
            return Pass(batch, facts, recording, self._output)

    @contextmanager
    def differentiate(
        self,
        batch: Batch,
        sites: Sequence[SiteKey],
        *,
        keep: bool = False,
        shifts: Mapping[str, torch.Tensor] | None = None,
    ) -> Iterator[tuple[Pass, Differentiator]]:
        """A pass whose gradients at ``sites`` can be taken inside the block.

        ``keep`` keeps the layers' outputs, and ``shifts`` are added to them.
        """
        facts = self.facts(batch)
        hooks = self._hooks(facts, sites)
        # An exact slope replaces a step's backward pass, which a loss would go through once more.
        is_plain = facts.scale == "logit" or self.trains
        trace = hooks.trace or (None if is_plain else Trace(self.module))
        positions = [site for site in sites if isinstance(site, int)]
        hooks = replace(
            hooks, grad=True, trains=self.trains, keep=keep, shifts=shifts or {}, variables=positions, trace=trace
        )
        with (
            self.measuring(grad=True, trains=self.trains),
            record(self._call, batch.inputs, self._names(batch), hooks) as recording,
        ):
            found = Pass(batch, facts, recording, self._output)
            output = found.scores.output
            self.knowledge.check_graph((*self.layers, _structure(batch), *sites, self.trains), output)
            variables = []
            for site in sites:
                tensor = recording.inputs[site] if isinstance(site, int) else recording.taps.zeros[site]
                variables.append(Variable(facts.sites[site].what, tensor, found.sample_axis(site)))
            facts.check_independent()
            slopes: list[ExactSlope] = []
            if trace is not None and not is_plain:
                ending = find_ending(trace.node(output.source), self.module)
                slopes = exact_slopes(ending, trace)
                if len(ending.steps) == len(slopes) == 1 and not ending.is_tapped:
                    slopes[0].normalise(found.size)
            anew = None if facts.repeats_backward else partial(self.differentiate, batch, sites, shifts=shifts)
            yield (
                found,
                Differentiator(output.table, variables, slopes, self.is_sharded, facts.coarsest, anew, self.trains),
            )
        found.drop_graph()

    @contextmanager
    def measuring(self, *, grad: bool, spared: nn.Module | None = None, trains: bool = False) -> Iterator[None]:
        """The modes and the precision of a pass. Whatever it writes into the model is undone, except in ``spared``."""
        with (
            self.precision(),
            measuring(self.module, partial(self._guard.undoing, spared, lasting=trains), grad=grad, trains=trains),
        ):
            yield

    def scores(self, inputs: object, scale: Scale) -> Scores:
        """The scores for inputs like those of a pass that showed ``scale``. Call it while :meth:`measuring`."""
        trace = Trace(self.module) if scale != "logit" and torch.is_grad_enabled() else None
        with trace or nullcontext():
            outputs = self._call(inputs)
        output = find_output(outputs, self._output, count_rows(inputs))
        if trace is not None:
            exact_slopes(find_ending(trace.node(output.source), self.module), trace)
        return Scores(output, scale)

    @property
    def keeps_state(self) -> bool:
        return self._guard.keeps_state

    def rewind(self) -> None:
        """While :meth:`measuring`, undo what the passes so far have written into the model."""
        self._guard.rewind()

    def _call(self, inputs: object) -> object:
        self.rewind()
        return without_subclasses(measured_call(self.model, self.with_subclasses(inputs), self.forward))

    def with_subclasses(self, inputs: T) -> T:
        """Give the input tensors back the subclasses that the user's batch had."""
        if not self.subclasses:
            return inputs
        tensors = dict(enumerate(tensors_in(inputs)))
        return with_tensors(inputs, {n: x.apply(tensors[n]) for n, x in self.subclasses.items() if n in tensors})

    def _names(self, batch: Batch) -> list[str]:
        if self.forward is not None:
            return list(batch.names)
        return [key or name for key, name in zip(batch.names, argument_names(self.model, batch.inputs), strict=True)]

    def probe(self, batch: Batch) -> Probe:
        sizes, names = (self._usual_size, self.batch_size), self._names(batch)
        return Probe(
            self._call,
            self.module,
            self.measuring,
            self.layers,
            self._output,
            names,
            *sizes,
            not self.is_sharded,
            lambda: self.keeps_state,
            self._has_gradients,
        )

    def _hooks(self, facts: ModelFacts, sites: Sequence[SiteKey]) -> Hooks:
        """No more than it takes to find the sites' masks again."""
        keys = [source.key for source in facts.mask_sources(sites)]
        watched = {key.module for key in keys if key.module is not None}
        in_operations = any(key.is_operation for key in keys)
        return Hooks(
            self.layers, watched=watched, tested=facts.tested, trace=Trace(self.module) if in_operations else None
        )


def _cut(batch: Batch, size: int, limit: int) -> Iterable[Batch]:
    """Many models squeeze a lone row, so it gets a repeat for company."""
    runs = torch.arange(size).split(limit)
    return batch.pieces([rows.repeat(2) if len(rows) == 1 < limit else rows for rows in runs], size)


def summarise_labels(batch: Batch, forward: Forward | None) -> LabelSummary | None:
    adapter = _as_adapter(forward)
    return LabelSummary.of(batch.labels if adapter is None else adapter.label_rows(batch))


def tokenizer_of(forward: object) -> Any:
    """That of an adapter, or of the one inside it."""
    if forward is None or not isinstance(forward, AdapterLike):
        return None
    own = getattr(forward, "tokenizer", None)
    return tokenizer_of(getattr(forward, "forward", None)) if own is None else own


def _as_adapter(forward: Forward | None) -> AdapterLike | None:
    return forward if forward is not None and isinstance(forward, AdapterLike) else None  # which is slow


def _structure(batch: Batch) -> tuple[object, ...]:
    return type(batch.inputs), batch.names, tuple((x.ndim, x.is_floating_point()) for x in tensors_in(batch.inputs))

"""The cache of what experiments have shown about one model."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.execution.gradients import earlier_nodes
from explainmetrics.model.execution.outputs import Output
from explainmetrics.model.probing.model_facts import ModelFacts, SiteKey
from explainmetrics.model.trace.graph import reachable

T = TypeVar("T")

_LAST_OPERATIONS = 8


class CacheKey(NamedTuple):
    """The hooked layers and the structure of a batch. Batches with the same key share their facts."""

    layers: tuple[str, ...]
    structure: tuple[object, ...]

    @classmethod
    def of(cls, layers: Mapping[str, nn.Module], batch: Batch) -> "CacheKey":
        kinds = tuple((x.ndim, x.is_floating_point()) for x in tensors_in(batch.inputs))
        return cls(tuple(layers), (type(batch.inputs), batch.names, kinds))


class StaleCache(BaseException):
    """Raised when a pass does not match the cached graph. It is no ``Exception``, since experiments catch those."""


class ProbeCache:
    """A model's facts and the results of its other experiments, cached for one run or one metric object.

    Facts are frozen, and only this class replaces them. It keeps no tensor alive.

    Args:
        checks_graphs: Record each pass's autograd graph, so that a later loss can reuse the cache safely.

    Attributes:
        keeps_state: Whether a forward pass has been seen to change the model.
    """

    def __init__(self, *, checks_graphs: bool = False) -> None:
        self.keeps_state = False
        self._facts: dict[CacheKey, ModelFacts] = {}
        self._results: dict[Hashable, Any] = {}
        self._seen_inputs: dict[CacheKey, WeakTensorKeyDictionary] = defaultdict(WeakTensorKeyDictionary)
        self._graphs: dict[Hashable, object] | None = {} if checks_graphs else None
        self._is_reused = False

    @property
    def is_empty(self) -> bool:
        return not self._facts

    def facts(self, key: CacheKey) -> ModelFacts | None:
        return self._facts.get(key)

    def store(self, key: CacheKey, facts: ModelFacts) -> ModelFacts:
        self._facts[key] = facts
        return facts

    def once(self, key: Hashable, experiment: Callable[[], T]) -> T:
        """Return the cached result, or run the experiment. A result of None is inconclusive, and is not cached."""
        if (result := self._results.get(key)) is None:
            result = self._results[key] = experiment()
        return result

    def is_new(self, key: CacheKey, batch: Batch) -> bool:
        """Check whether the batch has an input tensor that :meth:`mark_seen` has not been given."""
        return any(x not in self._seen_inputs[key] for x in tensors_in(batch.inputs))

    def mark_seen(self, key: CacheKey, batch: Batch) -> None:
        self._seen_inputs[key].update((x, True) for x in tensors_in(batch.inputs))

    def forbid_regrouping(self, key: CacheKey) -> None:
        """Record that rows must stay in their own batches, since another batch changes or breaks the output."""
        self._facts[key] = replace(self._facts[key], work=None)

    def narrow_sample_axes(self, key: CacheKey, shapes: Mapping[SiteKey, Sequence[int]], size: int) -> None:
        """Rule out the candidate batch dimensions whose length, in these ``shapes``, is not the batch ``size``."""
        facts, narrowed = self._facts[key], {}
        for name, shape in shapes.items():
            if (axes := facts.sites[name].axes_of_length(shape, size)) and axes != facts.sites[name].sample_axes:
                narrowed[name] = replace(facts.sites[name], sample_axes=axes)
        if narrowed:
            self._facts[key] = replace(facts, sites={**facts.sites, **narrowed})

    def check_graph(self, key: Hashable, output: Output) -> None:
        """Record the autograd graph behind an output. Once the cache is reused, raise ``StaleCache`` if it differs."""
        if self._graphs is None:
            return
        start = [] if output.source.grad_fn is None else [output.source.grad_fn]
        names = [node.name() for node in reachable(start, earlier_nodes)]
        # A recurrent model repeats its operations for each time step, so only the last ones are compared in order.
        signature = output.table.shape[1], output.source.ndim, names[:_LAST_OPERATIONS], frozenset(names)
        if not self._is_reused:
            self._graphs[key] = signature
        elif self._graphs.get(key) != signature:
            raise StaleCache

    def prepare_for_reuse(self, module: nn.Module) -> bool:
        """Drop all references to the root ``module``, so that the cache does not keep it alive.

        A mask among that module's arguments is usually in the batch too. Return False if one is not.
        """
        self._is_reused = True
        self._seen_inputs.clear()
        for key, facts in self._facts.items():
            for name, site in facts.sites.items():
                others = [source for source in site.masks if source.key.module is not module]
                if site.masks and not others:
                    return False
                if len(others) < len(site.masks):
                    sites = {**self._facts[key].sites, name: replace(site, masks=others)}
                    self._facts[key] = replace(facts, sites=sites)
        return True

"""The ``Evaluator`` interface that the runner drives, and the options for reading batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from torchmetrics import Metric
from typing_extensions import Self, TypedDict

from explainmetrics.core.checks import check_count
from explainmetrics.core.pickling import PicklesLambdas
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.types import Forward, Layer, Layers, MaskFn, Model, TargetRule, UnpackFn
from explainmetrics.data.batch import DEFAULT_BATCH_SIZE, Batch
from explainmetrics.data.loading.batching import read_item
from explainmetrics.explainers.pass_cache import GradientNeed, PassCache
from explainmetrics.model.bound import BoundModel, bind_model
from explainmetrics.model.task import TaskHints, TaskOption, check_task

# Takes layers, and returns the model hooked at them.
BindLayers = Callable[[Sequence[Layer]], BoundModel]


class ReadingKwargs(TypedDict, total=False):
    """The fields of :class:`ReadingOptions` as keyword arguments."""

    task: TaskOption
    forward: Forward | None
    unpack: UnpackFn | None
    mask: MaskFn | None
    batch_size: int | None
    max_samples: int | None
    seed: int
    tokenizer: Any


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(PicklesLambdas):
    """How to read a model and its batches. :func:`evaluate` describes each option."""

    task: TaskOption = "auto"
    forward: Forward | None = None
    unpack: UnpackFn | None = None
    mask: MaskFn | None = None
    batch_size: int | None = None
    max_samples: int | None = None
    seed: int = 0
    tokenizer: Any = None

    def __post_init__(self) -> None:
        check_task(self.task)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)
        if self.max_samples is not None:
            check_count("max_samples", self.max_samples)
        object.__setattr__(self, "seed", check_count("seed", self.seed, 0))

    @classmethod
    def split_off(cls, kwargs: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Build the options from the keyword arguments that match a field. Return them, and the other arguments."""
        others = dict(kwargs)
        return cls(**{x.name: others.pop(x.name) for x in fields(cls) if x.name in others}), others

    def bind(self, model: Model, layer: Layers | None) -> BoundModel:
        """Return a :class:`BoundModel` that is hooked at ``layer`` and uses these options."""
        return bind_model(
            model,
            layer,
            forward=self.forward,
            hints=TaskHints(self.task),
            batch_size=self.batch_size,
            tokenizer=self.tokenizer,
        )

    @property
    def step(self) -> int:
        """The batch size for data that is not batched already."""
        return self.batch_size or DEFAULT_BATCH_SIZE


class Evaluator(ABC):
    """Consumes the batches of one run. It is started on every rank, even on one that gets no batches.

    A ``source`` is the index of one of the run's DataLoaders.

    Attributes:
        model: The model that it measures. Set by :meth:`start`.
        needs_regions: The name, for error messages, of what needs the batches' regions. None if nothing does.
        follows_outputs: False if it reads only a layer, so that a ``forward`` adapter need not pick an output.
        takes_gradients: False if it never differentiates the model.
        explains_inputs: Whether it needs a row for each sample in all of the model's inputs.
        has_examples: Whether it runs other data, such as concept examples, through the model.
        takes_joined_batches: Whether its results are the same if small batches are concatenated.
    """

    options: ReadingOptions
    model: BoundModel
    target: TargetRule = "label"
    max_batches: int | None = None
    needs_regions: str | None = None
    follows_outputs = takes_gradients = True
    takes_joined_batches = explains_inputs = has_examples = False

    @abstractmethod
    def start(self, bind: BindLayers, runtime: Runtime, sources: int, first: Batch | None) -> None:
        """Bind the model and prepare for a run. ``first`` is this rank's first batch, if it has one."""

    @abstractmethod
    def update(self, batch: Batch, source: int, cache: PassCache) -> object:
        """Process a batch that fits into one forward pass. Only the rows in ``batch.real`` count."""

    def read(self, item: object) -> Batch:
        """Convert a DataLoader's item into a :class:`Batch`, using this evaluator's ``unpack`` and ``mask``."""
        batch = read_item(item, self.options.unpack, self.options.mask, regions=bool(self.needs_regions))
        self.check_regions(batch)
        return batch

    def check_regions(self, batch: Batch) -> None:
        """Raise if regions are needed and the batch has none."""
        if self.needs_regions and batch.regions is None:
            raise ValueError(
                f"{self.needs_regions} needs `regions`, and the batch has none. Add them as its third item or its "
                "'regions' entry, or have `unpack` return `(inputs, labels, regions)`."
            )

    def summary(self) -> str | None:
        """Say in one line what it has explained on this rank. Return None before its first batch."""
        return None

    def gradient_needs(self) -> list[GradientNeed]:
        """Return the gradients that it can take from a backward pass shared with other evaluators."""
        return []

    def metrics_of(self, source: int) -> list[Metric] | None:
        """Return the metrics that hold all its state, or None if it has other state too.

        Only with such metrics can a batch be split to fit into memory, or rolled back and retried.
        """
        return None

    def raise_deferred_errors(self) -> None:  # noqa: B027
        """Raise the errors of any deferred checks. Called before the ranks exchange their results."""

    @abstractmethod
    def discard(self, source: int) -> None:
        """Drop this rank's samples from ``source``, because a lower rank has processed the same ones."""

    def takes(self, batch_number: int) -> bool:
        """Check whether the batch with this index is within ``max_batches``."""
        return self.max_batches is None or batch_number < self.max_batches


# One DataLoader item, as each evaluator has read it.
Readings = dict[Evaluator, Batch]

"""What the runner takes through a run, and the options with which it reads the batches."""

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
from explainmetrics.data.batch import USUAL_ROWS, Batch
from explainmetrics.data.loading.batching import read_item
from explainmetrics.explainers.pass_cache import GradientNeed, PassCache
from explainmetrics.model.bound import BoundModel, bind_model
from explainmetrics.model.task import TaskHints, TaskOption, check_task

# From some layers to the model that is bound to them.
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
        """Build the options from the keyword arguments that are this class's. Return them, and the other arguments."""
        others = dict(kwargs)
        return cls(**{x.name: others.pop(x.name) for x in fields(cls) if x.name in others}), others

    def bind(self, model: Model, layer: Layers | None) -> BoundModel:
        """Return the model, hooked at ``layer``, as these options call and read it."""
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
        """The size of the batches that we make ourselves."""
        return self.batch_size or USUAL_ROWS


class Evaluator(ABC):
    """Makes something of a run's batches. Every rank starts it, whether or not it gets any.

    Attributes:
        model: The model that it measures, once it has started.
        needs_regions: What needs the batches' regions, if anything does.
        follows_outputs: False if it reads only a layer, so that ``forward`` has nothing to hold.
        takes_gradients: False if it never differentiates the model.
        explains_inputs: Whether it needs a row for each sample in all of the model's inputs.
        has_examples: Whether it runs other data of the user's through the model.
        takes_joined_batches: Whether its results are the same if small batches are joined.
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
        """``first`` is this rank's first batch, if it has one."""

    @abstractmethod
    def update(self, batch: Batch, source: int, cache: PassCache) -> object:
        """Take in the real rows of a batch that fits into one pass."""

    def read(self, item: object) -> Batch:
        """One of the user's batches, as this evaluator's options split it."""
        batch = read_item(item, self.options.unpack, self.options.mask, regions=bool(self.needs_regions))
        self.check_regions(batch)
        return batch

    def check_regions(self, batch: Batch) -> None:
        if self.needs_regions and batch.regions is None:
            raise ValueError(
                f"{self.needs_regions} needs `regions`, and the batch has none. Add them as its third item or its "
                "'regions' entry, or have `unpack` return `(inputs, labels, regions)`."
            )

    def gradient_needs(self) -> list[GradientNeed]:
        """The gradients that it can take from a pass that others share."""
        return []

    def metrics_of(self, source: int) -> list[Metric] | None:
        """Return the metrics that hold all its sums, so that a batch can be cut or repeated; None if there is more."""
        return None

    def raise_faults(self) -> None:  # noqa: B027
        """Raise whatever it has put off, before the ranks exchange their results."""

    @abstractmethod
    def discard(self, source: int) -> None:
        """Forget this rank's samples, which an earlier rank has had too."""

    def takes(self, batch_number: int) -> bool:
        return self.max_batches is None or batch_number < self.max_batches


Readings = dict[Evaluator, Batch]

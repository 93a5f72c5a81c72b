"""What a callback measures and logs in each run, and its options, whichever Trainer hosts it."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from typing_extensions import TypedDict, Unpack

from explainmetrics.adapters.base import innermost_forward
from explainmetrics.core.checks import as_index, check_count, describe
from explainmetrics.core.pickling import PicklesLambdas
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.types import Forward, Layer, NanStrategy, OutputChoice
from explainmetrics.evaluation.attributions import (
    AttributionEvaluator,
    AttributionKwargs,
    AttributionOptions,
    need_attributions,
)
from explainmetrics.evaluation.extremes import Extremes
from explainmetrics.evaluation.loop.evaluator import Evaluator
from explainmetrics.evaluation.loop.failures import Failures
from explainmetrics.evaluation.named_arguments import intake_of
from explainmetrics.explainer_registry import Method, make_explainer
from explainmetrics.explainers.no_maps import NoMaps
from explainmetrics.metrics.concentration import Sparseness
from explainmetrics.metrics.removal import CurveMetric
from explainmetrics.model.layers import as_list, layer_names
from explainmetrics.plots.canvas import pyplot
from explainmetrics.plots.picture_figures import plot_pictures
from explainmetrics.results.examples import ends, sides

if TYPE_CHECKING:
    from matplotlib.figure import Figure

E = TypeVar("E", bound=Evaluator)

_SHOWN = 4

# Takes the number of a loader, a key and a figure, which it closes.
Show = Callable[[int, str, "Figure"], None]


class Moment(NamedTuple):
    """When a run took place, and on which loader. ``stage`` is ``"fit"``, ``"validate"`` or ``"test"``."""

    stage: str
    epoch: float
    step: int
    loader: int = 0


class LoggingKwargs(TypedDict, total=False):
    """The keyword arguments of every callback."""

    module: str | None
    output: OutputChoice | None
    every_n_epochs: int
    max_batches: int | None
    log_figures: bool
    prog_bar: bool
    strict: bool


class AttributionCallbackKwargs(AttributionKwargs, LoggingKwargs, total=False):
    """The keyword arguments of ``AttributionCallback``."""


class SparsenessCallbackKwargs(AttributionCallbackKwargs, total=False):
    """The keyword arguments of ``SparsenessCallback``."""

    layer: Layer | None
    attribute_kwargs: Mapping[str, Any] | None


class Logged(PicklesLambdas, ABC, Generic[E]):
    """A host makes an evaluator for each run, and then has it concluded on every rank."""

    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        module: str | None = None,
        output: OutputChoice | None = None,
        every_n_epochs: int = 1,
        max_batches: int | None = None,
        log_figures: bool = False,
        prog_bar: bool = False,
        strict: bool = False,
    ) -> None:
        if module is not None and not isinstance(module, str):
            raise TypeError(f"`module` must be a submodule's name, such as 'teacher'; got {describe(module)}.")
        if not (output is None or isinstance(output, str) or callable(output) or as_index(output) is not None):
            raise TypeError(f"`output` must be a key, an attribute's name, an index or a function; got {output!r}.")
        self.module, self.output = module, output
        self.every_n_epochs = check_count("every_n_epochs", every_n_epochs)
        self.max_batches = None if max_batches is None else check_count("max_batches", max_batches)
        self.log_figures, self.prog_bar, self.strict = log_figures, prog_bar, strict
        self._warned: set[str] = set()
        self._layers = layers
        if log_figures:
            pyplot()  # a missing extra should not show only after the first epoch

    def _check_forward(self, forward: Forward | None) -> None:
        if innermost_forward(forward) is not None and (self.module, self.output) != (None, None):
            raise ValueError(
                "A `forward` function already says what to call and to return. Leave out `module` and `output`."
            )

    def name_layers(self, model: nn.Module) -> None:
        """Names outlive the wrapping of modules, and serve for another instance of the model."""
        self._layers = layer_names(model, self._layers)

    @abstractmethod
    def log_keys(self, model: nn.Module) -> list[str]:
        """What is logged, without the stage and the loader."""

    @abstractmethod
    def new_evaluator(self, loaders: int, *, is_trial: bool) -> E:
        """A trial, such as a sanity check, leaves no report, figure or warning."""

    @abstractmethod
    def results(
        self, evaluator: E, loader: int, runtime: Runtime, *, is_trial: bool
    ) -> Iterator[tuple[str, Tensor | float]]: ...

    @abstractmethod
    def figures(self, evaluator: E, loader: int, runtime: Runtime) -> Iterator[tuple[str, "Figure"]]:
        """Only rank 0 yields any."""

    def conclude(
        self, evaluator: E, loaders: int, failures: Failures, runtime: Runtime, show: Show, moment: Moment | None
    ) -> list[dict[str, Tensor | float]] | None:
        """Return each loader's values and ``show`` its figures. After a forgiven failure, warn and return None.

        A trial has no ``moment``.
        """
        values, is_trial = None, moment is None
        if evaluator not in failures.causes:
            with failures.on_all_ranks(evaluator):
                values = [dict(self.results(evaluator, n, runtime, is_trial=is_trial)) for n in range(loaders)]
        if evaluator in failures.causes:
            values = None  # also if it was another rank that failed last
            self.withdraw()
        elif moment is not None:
            self.remember(moment)
        if values is not None and self.log_figures and not is_trial:
            with failures.on_all_ranks(evaluator):
                for loader in range(loaders):
                    for key, figure in self.figures(evaluator, loader, runtime):
                        show(loader, key, figure)
        if evaluator in failures.causes and runtime.rank == 0:
            self._warn_once("logs NaN" if values is None else "logs no figures", failures.causes[evaluator])
        self.release(finished=values is not None)
        return values

    def _warn_once(self, outcome: str, cause: str) -> None:
        if (kind := re.sub(r"[\d.]+", "", cause)) not in self._warned:
            self._warned.add(kind)
            warnings.warn(
                f"{type(self).__name__} failed, and {outcome} for this run. Training goes on, and it tries again at "
                f"the next one. Pass `strict=True` to raise instead. {cause}",
                stacklevel=3,
            )

    def check_again(self) -> None:
        """Have the next run repeat the checks of the set-up, which the later runs of a training leave out."""

    def remember(self, moment: Moment) -> None:
        """Keep the results of the run that has just ended, whose first loader has this ``moment``."""

    def withdraw(self) -> None:
        """Forget the results of earlier runs, which would pass for those of one that has failed."""

    def release(self, *, finished: bool) -> None:
        """Let go of the run, which holds the model, its loaders and perhaps gigabytes of activations."""


class LoggedAttributions(Logged[AttributionEvaluator]):
    @takes_options_of(AttributionOptions, Logged.__init__)
    def __init__(
        self,
        metrics: Mapping[str, Metric],
        explainer: Method = "saliency",
        *,
        layer: Layer | None = None,
        attribute_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[AttributionCallbackKwargs],
    ) -> None:
        self._options, logging_kwargs = AttributionOptions.split_off(options)
        super().__init__([] if layer is None else as_list(layer), **logging_kwargs)
        self._check_forward(self._options.forward)
        if len(self._layers) > 1:
            raise ValueError("`layer` must be one layer. Use a callback for each.")
        if not hasattr(metrics, "items") or not metrics:
            raise ValueError("`metrics` must map names to metrics, as in `{'sparseness': Sparseness()}`.")
        self.metrics = dict(metrics.items())
        for name, metric in self.metrics.items():
            intake_of(name, metric)
            if getattr(metric, "reduction", None) == "none":
                raise ValueError(
                    f"Metric {name!r} keeps a score per sample, which cannot be logged. Use `reduction='mean'`."
                )
        self._explainer = make_explainer(explainer, attribute_kwargs or {})
        if not need_attributions(self.metrics):
            self._explainer, self._layers = NoMaps(), []

    def log_keys(self, model: nn.Module) -> list[str]:
        return [str(name) for name in self.metrics]

    def warn_of_monitor(self, watcher: str, key: str, name: str) -> None:
        """For something that selects checkpoints by the metric of this name."""
        if any(getattr(part, "compares_across_models", None) is False for part in self.metrics[name].modules()):
            warnings.warn(
                f"{watcher} monitors {key!r}, which does not compare across models or checkpoints: it moves with the "
                "model's confidence, so an untrained one can score best. Monitor `SingleDeletion`, "
                "`FaithfulnessCorrelation` or `Infidelity` instead.",
                stacklevel=3,
            )

    def new_evaluator(self, loaders: int, *, is_trial: bool) -> AttributionEvaluator:
        evaluator = AttributionEvaluator(self.metrics, self._explainer, next(iter(self._layers), None), self._options)
        if self.log_figures and not is_trial:
            evaluator.extremes = [Extremes(_SHOWN, self._options.names) for _ in range(loaders)]
        return evaluator

    def release(self, *, finished: bool) -> None:
        if not finished:
            for metric in self.metrics.values():
                metric.reset()

    def results(
        self, evaluator: AttributionEvaluator, loader: int, runtime: Runtime, *, is_trial: bool
    ) -> Iterator[tuple[str, Tensor]]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # a rank may rightly have no sample
            results = evaluator.compute(loader, runtime)
        if not is_trial and not any(runtime.gather(evaluator.has_counted(loader))):
            warnings.warn(
                "The metrics are NaN, since no sample had a class to explain. Check the labels.", stacklevel=2
            )
        for name, result in results.items():
            yield from _scalars(str(name), result)

    def figures(self, evaluator: AttributionEvaluator, loader: int, runtime: Runtime) -> Iterator[tuple[str, "Figure"]]:
        curves = {name: (x, x.curve()) for name, x in evaluator.metrics[loader].items() if isinstance(x, CurveMetric)}
        ranked_by, own = evaluator.ranked_by, evaluator.extremes[loader].examples() if evaluator.extremes else {}
        ranked = ends(chain(*runtime.gather(own.get(ranked_by, []))), _SHOWN)
        if ranked and runtime.rank == 0:
            metric = self.metrics.get(ranked_by)
            rows = sides(ranked, _SHOWN, None if metric is None else metric.higher_is_better)
            shown = {side: [(f"{x.score:.3g}\n{x.caption}", x.picture) for x in row] for side, row in rows.items()}
            yield f"{ranked_by}_maps", plot_pictures(str(ranked_by), shown)
        for name, (metric, curve) in curves.items() if runtime.rank == 0 else ():
            yield f"{name}_curve", metric.plot_curve(curve)[0]


class LoggedSparseness(LoggedAttributions):
    @takes_options_of(LoggedAttributions.__init__)
    def __init__(
        self,
        explainer: Method = "saliency",
        *,
        name: str = "sparseness",
        nan_strategy: NanStrategy = "propagate",
        **kwargs: Unpack[SparsenessCallbackKwargs],
    ) -> None:
        super().__init__({name: Sparseness(nan_strategy=nan_strategy)}, explainer, **kwargs)


def check_distinct(everyone: Sequence[Logged[Any]], model: nn.Module, prefix: str) -> list[str]:
    """The keys of one Trainer's callbacks."""
    keys = [key for logged in everyone for key in logged.log_keys(model)]
    if len(set(keys)) < len(keys):
        raise ValueError(
            f"Two values would be logged under the key '{prefix}{max(keys, key=keys.count)}'. "
            "Give each callback, or each of its metrics, a `name` of its own."
        )
    used = [id(metric) for x in everyone if isinstance(x, LoggedAttributions) for metric in x.metrics.values()]
    if len(set(used)) < len(used):
        raise ValueError("One metric object is used under two names, and would count twice. Pass a `clone()`.")
    return keys


def _scalars(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """A metric's result as single values: a dict's entries and a vector's elements go under its name."""
    if isinstance(value, Tensor) and value.ndim:
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _scalars(f"{name}/{key}", item)
    else:
        yield name, torch.as_tensor(value)

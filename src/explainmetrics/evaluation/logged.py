"""What the callbacks measure and log, and their options. Shared by the Lightning and Hugging Face Trainers."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from tqdm import tqdm
from typing_extensions import TypedDict, Unpack

from explainmetrics.adapters.base import innermost_forward
from explainmetrics.core.checks import as_index, check_count, describe
from explainmetrics.core.pickling import PicklesLambdas
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.signatures import takes_options_of
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.core.types import Forward, Layer, NanStrategy, OutputChoice
from explainmetrics.evaluation.attributions import (
    AttributionEvaluator,
    AttributionKwargs,
    AttributionOptions,
    need_attributions,
)
from explainmetrics.evaluation.baseline_notes import baseline_notes
from explainmetrics.evaluation.extremes import Extremes
from explainmetrics.evaluation.loop.evaluator import Evaluator
from explainmetrics.evaluation.loop.failures import Failures
from explainmetrics.evaluation.named_arguments import updater_for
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

# Logs a figure and closes it. Takes the DataLoader's index, the log key and the figure.
Show = Callable[[int, str, "Figure"], None]


class Moment(NamedTuple):
    """When a run took place, and on which DataLoader. ``stage`` is ``"fit"``, ``"validate"`` or ``"test"``."""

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
    """The Trainer-independent part of a callback.

    For each run, the callback creates an evaluator with :meth:`new_evaluator`, and then calls :meth:`conclude` on every
    rank.
    """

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
        self._has_announced = False
        self._layers = layers
        if log_figures:
            pyplot()  # raise now if matplotlib is missing, not after the first epoch

    def _check_forward(self, forward: Forward | None) -> None:
        if innermost_forward(forward) is not None and (self.module, self.output) != (None, None):
            raise ValueError(
                "A `forward` function already says what to call and to return. Leave out `module` and `output`."
            )

    def name_layers(self, model: nn.Module) -> None:
        """Replace the layers by their names, which survive wrapping and also fit another instance of the model."""
        self._layers = layer_names(model, self._layers)

    @abstractmethod
    def log_keys(self, model: nn.Module) -> list[str]:
        """Return the keys that are logged, without the stage and the DataLoader's index."""

    @abstractmethod
    def new_evaluator(self, loaders: int, *, is_trial: bool) -> E:
        """Return the evaluator for one run. A trial, such as a sanity check, leaves no report, figure or warning."""

    @abstractmethod
    def results(
        self, evaluator: E, loader: int, runtime: Runtime, *, is_trial: bool
    ) -> Iterator[tuple[str, Tensor | float]]: ...

    @abstractmethod
    def figures(self, evaluator: E, loader: int, runtime: Runtime) -> Iterator[tuple[str, "Figure"]]:
        """Yield the key and the figure of each plot for one DataLoader. Only rank 0 yields any."""

    def conclude(
        self, evaluator: E, loaders: int, failures: Failures, runtime: Runtime, show: Show, moment: Moment | None
    ) -> list[dict[str, Tensor | float]] | None:
        """Return the values to log for each DataLoader, and pass its figures to ``show``.

        If the evaluator failed and ``strict`` is off, warn and return None. ``moment`` is None for a trial.
        """
        values, is_trial = None, moment is None
        if evaluator not in failures.causes:
            with failures.on_all_ranks(evaluator):
                values = [dict(self.results(evaluator, n, runtime, is_trial=is_trial)) for n in range(loaders)]
        if evaluator in failures.causes:
            values = None  # even if this rank succeeded and another one failed
            self.withdraw()
        elif moment is not None:
            self.remember(moment)
        if values is not None and runtime.rank == 0 and not self._has_announced:
            with logging_errors("Saying what is explained"):
                if (line := evaluator.summary()) is not None:
                    self._announce(f"{type(self).__name__} explains {line}")
                    self._has_announced = True
        if values is not None and self.log_figures and not is_trial:
            with failures.on_all_ranks(evaluator):
                for loader in range(loaders):
                    for key, figure in self.figures(evaluator, loader, runtime):
                        show(loader, key, figure)
        if evaluator in failures.causes and runtime.rank == 0:
            self._warn_once("logs NaN" if values is None else "logs no figures", failures.causes[evaluator])
        self.release(finished=values is not None)
        return values

    def _announce(self, line: str) -> None:
        """Show a line to the user, once in a callback's life."""
        tqdm.write(line)

    def _warn_once(self, outcome: str, cause: str) -> None:
        """Warn of a failure, unless an earlier one had the same message apart from its numbers."""
        if (kind := re.sub(r"[\d.]+", "", cause)) not in self._warned:
            self._warned.add(kind)
            warnings.warn(
                f"{type(self).__name__} failed, and {outcome} for this run. Training goes on, and it tries again at "
                f"the next one. Pass `strict=True` to raise instead. {cause}",
                stacklevel=3,
            )

    def reset_setup_checks(self) -> None:
        """Make the next run repeat the set-up checks, which the later runs of a training otherwise skip."""

    def remember(self, moment: Moment) -> None:
        """Store the results of the run that has just ended. ``moment`` is that of its first DataLoader."""

    def withdraw(self) -> None:
        """Drop the results of earlier runs, so that they are not mistaken for those of a run that has failed."""

    def release(self, *, finished: bool) -> None:
        """Free the run's state, which references the model, its DataLoaders and possibly gigabytes of activations."""


class LoggedAttributions(Logged[AttributionEvaluator]):
    """The Trainer-independent part of ``AttributionCallback``."""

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
            updater_for(name, metric)
            if getattr(metric, "reduction", None) == "none":
                raise ValueError(
                    f"Metric {name!r} keeps a score per sample, which cannot be logged. Use `reduction='mean'`."
                )
        self._explainer = make_explainer(explainer, attribute_kwargs or {})
        if not need_attributions(self.metrics):
            self._explainer, self._layers = NoMaps(), []
        for note in baseline_notes({getattr(explainer, "__name__", str(explainer)): self._explainer}, self.metrics):
            warnings.warn(note, stacklevel=3)

    def log_keys(self, model: nn.Module) -> list[str]:
        return [str(name) for name in self.metrics]

    def warn_if_not_comparable(self, watcher: str, key: str, name: str) -> None:
        """Warn if ``watcher`` selects checkpoints by metric ``name``, and that does not compare across models."""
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
            warnings.filterwarnings("ignore", "The ``compute`` method")  # a rank may have had no sample
            results = evaluator.compute(loader, runtime)
        if not is_trial and not any(runtime.gather(evaluator.has_counted(loader))):
            warnings.warn(
                "The metrics are NaN, since no sample had a class to explain. Check the labels.", stacklevel=2
            )
        for name, result in results.items():
            yield from _scalars(str(name), result)

    def figures(self, evaluator: AttributionEvaluator, loader: int, runtime: Runtime) -> Iterator[tuple[str, "Figure"]]:
        curves = {name: (x, x.curve()) for name, x in evaluator.metrics[loader].items() if isinstance(x, CurveMetric)}
        ranked_by, local_examples = (
            evaluator.ranked_by,
            evaluator.extremes[loader].examples() if evaluator.extremes else {},
        )
        ranked = ends(chain(*runtime.gather(local_examples.get(ranked_by, []))), _SHOWN)
        if ranked and runtime.rank == 0:
            metric = self.metrics.get(ranked_by)
            rows = sides(ranked, _SHOWN, None if metric is None else metric.higher_is_better)
            shown = {side: [(f"{x.score:.3g}\n{x.caption}", x.picture) for x in row] for side, row in rows.items()}
            yield f"{ranked_by}_maps", plot_pictures(str(ranked_by), shown)
        for name, (metric, curve) in curves.items() if runtime.rank == 0 else ():
            yield f"{name}_curve", metric.plot_curve(curve)[0]


class LoggedSparseness(LoggedAttributions):
    """The Trainer-independent part of ``SparsenessCallback``."""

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
    """Return the log keys of one Trainer's callbacks. Raise if a key or a metric object is used twice."""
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
    """Flatten a metric's result into named scalars. Dict entries and vector elements are keyed ``name/key``."""
    if isinstance(value, Tensor) and value.ndim:
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _scalars(f"{name}/{key}", item)
    else:
        yield name, torch.as_tensor(value)

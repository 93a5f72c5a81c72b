"""The TCAV score as a metric."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from explainmetrics.core.checks import check_class_count, distinct
from explainmetrics.core.types import ArrayLike, Labels, NanStrategy, Target
from explainmetrics.data.conversion import as_tensor
from explainmetrics.functional.tcav import (
    CAVsLike,
    Head,
    SignCounts,
    cav_names,
    cav_tensor,
    count_signs,
    given_gradients,
    head_gradients,
    head_sign_counts,
    read_cavs,
)
from explainmetrics.metrics.base import GuardedMetric
from explainmetrics.metrics.formats import State
from explainmetrics.metrics.kwargs import MetricKwargs
from explainmetrics.metrics.live_cavs import CAVsSource, LiveCAVs
from explainmetrics.metrics.model_reference import ModelReference
from explainmetrics.model.execution.outputs import check_target
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.concepts import plot_bars, plot_heatmap, plot_history

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class SignCounter(GuardedMetric):
    """Base class that holds :class:`SignCounts` as metric states, for ``TCAVScore`` and for a TCAV study."""

    positives: Tensor
    num_scored: Tensor
    num_nan: Tensor

    def _add_counts(self, classes: int, cavs: int) -> None:
        self._add_positives(classes, cavs)
        self.add_state("num_scored", torch.zeros(classes, dtype=torch.long), "sum")
        self.add_state("num_nan", torch.zeros(classes, dtype=torch.long), "sum")

    def _add_positives(self, classes: int, cavs: int, *, persistent: bool = False) -> None:
        with torch.inference_mode(False):
            zeros = torch.zeros(classes, cavs, dtype=torch.long, device=self.device)
            self.add_state("positives", zeros, "sum", persistent)

    @property
    def sign_counts(self) -> SignCounts:
        return SignCounts(self.positives, self.num_scored, self.num_nan)

    def _count(self, counts: SignCounts) -> None:
        self.positives = self.positives + self._to_own_device(counts.positives)
        self.num_scored = self.num_scored + counts.num_scored.to(self.device)
        self.num_nan = self.num_nan + counts.num_nan.to(self.device)


class TCAVScore(SignCounter):
    """The fraction of samples whose target output increases along each concept activation vector (Kim et al., 2018).

    A sample counts for a concept if ``gradient . cav > 0``, for the gradient of the target output with respect to the
    embeddings. The result is ``(n_concepts,)``, or ``(num_classes, n_concepts)``.

    Args:
        head: The rest of the model, from embeddings to outputs, or ``None`` if you pass ``gradients``. It is kept
            out of the metric's ``state_dict`` and ``parameters()``.
        cavs: ``(n_concepts, *features)``, a :class:`~explainmetrics.CAVs`, or a function that returns either. Like
            the head, they are read at each update, so they may be fitted later or refitted. You can also pass ``None``,
            and assign ``metric.cavs``.
        target: An output's index or name, or a ``(concept, state)`` pair.
        num_classes: Score each sample for its own label.
        nan_strategy: ``"ignore"`` leaves out the samples with a non-finite gradient, which otherwise make their
            class's scores NaN.
        kwargs: Passed to ``torchmetrics.Metric``.

    Example:
        >>> metric = TCAVScore(lambda x: x[:, 0] ** 2 - x[:, 1], torch.eye(2))
        >>> metric.update(torch.tensor([[1.0, 5.0], [-1.0, 5.0]]))
        >>> metric.update(gradients=torch.tensor([[4.0, -1.0], [6.0, -1.0]]))
        >>> metric.compute()
        tensor([0.7500, 0.0000])
    """

    higher_is_better, compares_across_models = None, True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _settings = ("cavs", "target", "num_classes")

    def __init__(
        self,
        head: Head | None,
        cavs: CAVsSource | None,
        target: Target = 0,
        *,
        num_classes: int | None = None,
        nan_strategy: NanStrategy = "propagate",
        **kwargs: Unpack[MetricKwargs],
    ) -> None:
        super().__init__(nan_strategy, **kwargs)
        self._head, self.target = ModelReference(head), check_target(target)
        self.num_classes = None if num_classes is None else check_class_count("num_classes", num_classes)
        self._add_counts(self.num_classes or 1, 0)
        self._assign(cavs)

    @property
    def head(self) -> Head | None:
        return self._head.get()

    @property
    def cavs(self) -> Tensor | None:
        """The current ``(n_concepts, *features)`` CAVs, or ``None``. Assign anything that the constructor accepts."""
        cavs = self._cavs.get()
        return None if cavs is None else cav_tensor(cavs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "cavs":  # a property's setter would never see a Parameter
            self._assign(value)
        else:
            super().__setattr__(name, value)

    def _assign(self, cavs: CAVsSource | None) -> None:
        live = LiveCAVs(cavs)
        if live.is_function or cavs is None:  # do not call a function yet: its CAVs may not exist
            self.names: list[str] = []
        else:
            self._match_concepts(live.get())
        self._cavs = live

    def _match_concepts(self, cavs: CAVsLike | None) -> CAVsLike | None:
        """Update the names and the shape of the counts to match ``cavs``, and return ``cavs``."""
        if cavs is not None:
            names = cav_names(cavs)
            self._resize_counts(len(names))
            self.names = names
        return cavs

    def _forget_model(self) -> None:
        self._head.unbind()

    def _resize_counts(self, concepts: int) -> None:
        """Resize the counts for this many concepts. Raise if they hold samples for a different number."""
        if concepts == self.positives.shape[1]:
            return
        if self.num_scored.any() or self.num_nan.any():
            raise ValueError(
                f"This metric holds counts for {self.positives.shape[1]} concepts, and the new `cavs` have "
                f"{concepts}. Call `reset()` first."
            )
        self._add_positives(len(self.positives), concepts, persistent="num_scored" in self.state_dict())

    def _adopt(self, name: str, value: State) -> State:
        if name == "positives" and isinstance(value, Tensor) and not self.positives.shape[1]:
            self._resize_counts(value.shape[1])  # a checkpoint may be loaded before there are CAVs
        return super()._adopt(name, value)

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        """Add a batch and return its scores, of shape ``(n_concepts,)`` or ``(num_classes, n_concepts)``."""
        self._match_concepts(self._cavs.get())  # resize the counts before torchmetrics saves them
        return super().forward(*args, **kwargs)

    def sync(self, *args: Any, **kwargs: Any) -> None:
        """Sum the counts over all ranks, even if this rank has seen no batch."""
        if not self.names:
            self._match_concepts(self._cavs.get())
        super().sync(*args, **kwargs)

    def update(
        self, embeddings: ArrayLike | None = None, labels: Labels | None = None, *, gradients: ArrayLike | None = None
    ) -> None:
        """Add a batch of ``embeddings``, or of ``gradients`` taken elsewhere, each ``(B, *features)``.

        With ``labels``, only samples of the target class count. Gradients do not reveal whether the model has a single
        output, so with ``gradients``, ``target`` must be the label to count.
        """
        if (embeddings is None) == (gradients is None):
            raise ValueError("Pass either `embeddings` or `gradients=`, not both or neither.")
        if (current := self._match_concepts(self._cavs.get())) is None:
            raise ValueError("This TCAVScore has no CAVs yet. Fit them, and assign them to `metric.cavs`.")
        cavs = cav_tensor(current)
        if gradients is not None:
            given = given_gradients(as_tensor(gradients, "gradients"), cavs, self.target, labels, self.num_classes)
            self._count(count_signs([given], cavs, len(self.positives), check_cavs=True))
            return
        if (head := self.head) is None:
            raise ValueError("This TCAVScore has no `head` to differentiate. Give it one, or pass `gradients=`.")
        bound, values = (
            self._head.bind(head, output=0 if self.num_classes else self.target),
            as_tensor(embeddings, "embeddings"),
        )
        if values.ndim and len(values):
            self._count(head_sign_counts(bound, values, cavs, labels, self.num_classes)[0])
        else:  # only to check the arguments
            head_gradients(bound, values, read_cavs(cavs), labels, self.num_classes)

    def compute(self) -> Tensor:
        """Return the scores, ``(n_concepts,)`` or ``(num_classes, n_concepts)``. A class with no sample is NaN."""
        ignore = self.nan_strategy == "ignore"
        if not ignore and (invalid := int(self.num_nan.sum())):
            warnings.warn(
                f"TCAVScore is NaN: {invalid} of {invalid + int(self.num_scored.sum())} samples have a NaN or inf "
                "output or gradient. `nan_strategy='ignore'` leaves them out.",
                stacklevel=2,
            )
        scores = self.sign_counts.shares(ignore_nan=ignore)
        return scores if self.num_classes else scores[0]

    def by_name(self, prefix: str = "", *, reset: bool = False) -> dict[str, Tensor]:
        """Return the current scores as a dict of scalar tensors, for ``log_dict``.

        The keys are ``{prefix}{concept}``, or ``{prefix}{class}/{concept}`` with ``num_classes``. Call it on every
        rank, like ``compute``. ``reset=True`` clears the state afterwards, for the next epoch.

        Example:
            >>> metric = TCAVScore(None, torch.eye(2))
            >>> metric.update(gradients=torch.tensor([[4.0, -1.0]]))
            >>> metric.by_name("val/tcav/", reset=True)
            {'val/tcav/0': tensor(1.), 'val/tcav/1': tensor(0.)}
        """
        values = self.compute().reshape(-1)
        groups = [f"{index}/" for index in range(self.num_classes)] if self.num_classes else [""]
        keys = distinct(f"{prefix}{group}{name}" for group in groups for name in self.names)
        scores = dict(zip(keys, values, strict=True))
        if reset:
            self.reset()
        return scores

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: "Axes | None" = None) -> Plot:
        """Plot the scores, by default the current ones, and return the figure and axes.

        Scores are drawn as bars, per-class scores as a heat map, and a list of either as a history.
        """
        val = self.compute() if val is None else val
        classes = [f"class {index}" for index in range(len(self.positives))]
        if not isinstance(val, Tensor):
            names = [f"{c}: {name}" for c in classes for name in self.names] if self.num_classes else self.names
            return plot_history(torch.stack(list(val)).reshape(len(val), -1).numpy(force=True), names, ax)
        scores = val.reshape(len(classes), -1).numpy(force=True)
        if self.num_classes:
            return plot_heatmap(scores, classes, self.names, ax=ax)
        return plot_bars(scores[0], self.names, ax=ax)

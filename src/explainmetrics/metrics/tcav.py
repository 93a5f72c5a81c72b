"""The TCAV score as a metric."""

import warnings
from typing import Any

import torch
from torch import Tensor

from explainmetrics.core.checks import as_tensor, check_count
from explainmetrics.functional.tcav import (
    Head,
    cav_names,
    count_signs,
    given_passes,
    head_passes,
    read_cavs,
    rescale,
    shares,
)
from explainmetrics.metrics.base import GuardedMetric, NanStrategy
from explainmetrics.model.handle import Handle
from explainmetrics.model.outputs import Target, check_target
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.concepts import plot_bars, plot_heatmap, plot_history


class TCAVScore(GuardedMetric):
    """The share of samples whose target output rises along each CAV.

    The arguments are those of :func:`~explainmetrics.functional.tcav_score`. ``head`` stays out of the
    metric's ``state_dict`` and ``parameters()``, and may be ``None`` if you pass ``gradients``. A sample
    with a non-finite gradient makes its class's scores NaN, unless ``nan_strategy="ignore"``.

    Example:
        >>> metric = TCAVScore(lambda x: x[:, 0] ** 2 - x[:, 1], torch.eye(2))
        >>> metric.update(torch.tensor([[1.0, 5.0], [-1.0, 5.0]]))
        >>> metric.update(gradients=torch.tensor([[4.0, -1.0], [6.0, -1.0]]))
        >>> metric.compute()
        tensor([0.7500, 0.0000])
    """

    higher_is_better = None
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _settings = ("cavs", "target", "num_classes")
    cavs: Tensor
    counts: Tensor

    def __init__(
        self,
        head: Head | None,
        cavs: Any,
        target: Target = 0,
        *,
        num_classes: int | None = None,
        nan_strategy: NanStrategy = "propagate",
        **kwargs: Any,
    ) -> None:
        super().__init__(nan_strategy, **kwargs)
        self._head, self.target = Handle(head), check_target(target)
        self.num_classes = None if num_classes is None else check_count("num_classes", num_classes)
        with torch.inference_mode(False):  # DDP writes to buffers
            self.register_buffer("cavs", rescale(read_cavs(cavs)).float().to(self.device), persistent=False)
        self.names = cav_names(cavs)
        self.add_state("counts", torch.zeros(num_classes or 1, len(self.cavs) + 2, dtype=torch.long), "sum")

    @property
    def head(self) -> Head | None:
        return self._head.get()

    def update(self, embeddings: Any = None, labels: Any = None, *, gradients: Any = None) -> None:
        """Add a batch of ``embeddings``, or of ``gradients`` taken elsewhere, each ``(B, *features)``.

        With ``labels``, only samples of the target class count. Gradients do not show that an output
        is single, so there ``target`` must be the label to count.
        """
        if (embeddings is None) == (gradients is None):
            raise ValueError("Pass either `embeddings` or `gradients=`, not both or neither.")
        rest = (self.cavs, self.target, labels, self.num_classes)
        if gradients is not None:
            passes = given_passes(as_tensor(gradients, "gradients"), *rest)
        elif self.head is None:
            raise ValueError("This TCAVScore has no `head` to differentiate. Give it one, or pass `gradients=`.")
        else:
            passes = head_passes(as_tensor(embeddings, "embeddings"), self.head, *rest)
        if passes:
            self.counts = self.counts + count_signs(passes, self.cavs, len(self.counts)).to(self.device)

    def compute(self) -> Tensor:
        """``(n_concepts,)``, or ``(num_classes, n_concepts)``. A class with no sample is NaN."""
        ignore = self.nan_strategy == "ignore"
        if not ignore and (invalid := int(self.counts[:, -1].sum())):
            warnings.warn(
                f"TCAVScore is NaN: {invalid} of {int(self.counts[:, -2:].sum())} samples have a NaN or inf "
                "output or gradient. `nan_strategy='ignore'` leaves them out.",
                stacklevel=2,
            )
        scores = shares(self.counts, ignore_nan=ignore)
        return scores if self.num_classes else scores[0]

    def plot(self, val: Any = None, ax: Any = None) -> Plot:
        """Plot scores as bars, per-class scores as a heat map, or a list of either as a history."""
        val = self.compute() if val is None else val
        classes = [f"class {index}" for index in range(len(self.counts))]
        if not isinstance(val, Tensor):
            names = [f"{c}: {name}" for c in classes for name in self.names] if self.num_classes else self.names
            return plot_history(torch.stack(list(val)).reshape(len(val), -1).numpy(force=True), names, ax)
        scores = val.reshape(len(classes), -1).numpy(force=True)
        if self.num_classes:
            return plot_heatmap(scores, classes, self.names, ax=ax)
        return plot_bars(scores[0], self.names, ax=ax)

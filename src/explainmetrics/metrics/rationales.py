"""Metrics that compare a text's top tokens with a human-marked rationale."""

from dataclasses import replace
from typing import Any

from typing_extensions import Unpack

from explainmetrics.core.signatures import takes_options_of
from explainmetrics.explainers.explained_batch import ExplainedBatch
from explainmetrics.functional.rationales import check_k, token_f1, token_iou
from explainmetrics.metrics.kwargs import RankingMetricKwargs
from explainmetrics.metrics.localisation import RankingMetric


class _Overlap(RankingMetric):
    """Base class for metrics of the overlap between a text's top ``k`` tokens and its rationale."""

    _settings = (*RankingMetric._settings, "k")

    @takes_options_of(RankingMetric.__init__)
    def __init__(self, *, k: float | None = None, **kwargs: Unpack[RankingMetricKwargs]) -> None:
        super().__init__(**kwargs)
        self.k = check_k(k)

    def _keywords(self, explained: ExplainedBatch) -> dict[str, Any]:
        return {**super()._keywords(replace(explained, keep_special=False)), "k": self.k}


class TokenF1(_Overlap):
    """The F1 score of a text's top ``k`` tokens against its rationale (DeYoung et al., 2020).

    Special tokens are ignored. If the inputs are raw texts, ``regions`` may be words or character spans.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        k: The number of top tokens, or if below 1, their fraction of each text. The default is the rationale's length.
        absolute: Rank tokens by magnitude, not by signed value.
        kwargs: The options of :class:`SampleMetric`.

    Example:
        >>> TokenF1(k=3)([[4.0, 3.0, 2.0, 1.0]], [[0, 1, 1, 0]])
        tensor(0.8000)
    """

    asks = "How well do the strongest words match the marked ones, in precision and recall?"
    _function = staticmethod(token_f1)


class TokenIOU(_Overlap):
    """The intersection over union of a text's top ``k`` tokens and its rationale (DeYoung et al., 2020).

    Special tokens are ignored. If the inputs are raw texts, ``regions`` may be words or character spans.

    ``forward`` and ``compute`` return a scalar tensor, or one score per sample with ``reduction="none"``.

    Args:
        k: The number of top tokens, or if below 1, their fraction of each text. The default is the rationale's length.
        absolute: Rank tokens by magnitude, not by signed value.
        kwargs: The options of :class:`SampleMetric`.

    Example:
        >>> TokenIOU(k=3)([[4.0, 3.0, 2.0, 1.0]], [[0, 1, 1, 0]])
        tensor(0.6667)
    """

    asks = "Of the words that are strongest or marked, what share are both?"
    _function = staticmethod(token_iou)

"""The lowest- and highest-scoring samples that a result keeps as pictures."""

from collections.abc import Iterable
from typing import NamedTuple

from explainmetrics.plots.pictures import Picture


class Example(NamedTuple):
    """A sample's position in the data, its score, its classes in words, and its map over it."""

    position: int
    score: float
    caption: str
    picture: Picture


def ends(examples: Iterable[Example], count: int) -> list[Example]:
    """The lowest and the highest ``count``, in rising order. Ties go by position, whatever the batches were."""
    ranked = sorted({(x.score, x.position): x for x in examples}.items(), key=lambda pair: pair[0])
    return [x for _, x in ranked[:count] + ranked[max(count, len(ranked) - count) :]]


def sides(ranked: list[Example], count: int, higher_is_better: bool | None) -> dict[str, list[Example]]:
    """The two ends under their titles, the most extreme first. No example is in both."""
    count = min(count, (len(ranked) + 1) // 2)
    highest, lowest = ranked[::-1][:count], ranked[: len(ranked) - count][:count]
    if higher_is_better is None:
        return {"Highest": highest, "Lowest": lowest}
    return {"Best": highest, "Worst": lowest} if higher_is_better else {"Best": lowest, "Worst": highest}

"""The lowest- and highest-scoring samples that a result keeps as pictures."""

from collections.abc import Iterable
from typing import NamedTuple

from explainmetrics.plots.pictures import Picture


class Example(NamedTuple):
    """A sample's position in the data, its score, a caption with its classes, and a picture of it with its map."""

    position: int
    score: float
    caption: str
    picture: Picture


def ends(examples: Iterable[Example], count: int) -> list[Example]:
    """Return the ``count`` lowest- and highest-scoring examples, by ascending score.

    Ties are broken by position in the data, so the result does not depend on the batching.
    """
    ranked = sorted({(x.score, x.position): x for x in examples}.items(), key=lambda pair: pair[0])
    return [x for _, x in ranked[:count] + ranked[max(count, len(ranked) - count) :]]


def sides(ranked: list[Example], count: int, higher_is_better: bool | None) -> dict[str, list[Example]]:
    """Split ``ranked`` into best and worst (or highest and lowest), by title. Each starts with its most extreme.

    No example is in both.
    """
    count = min(count, (len(ranked) + 1) // 2)
    highest, lowest = ranked[::-1][:count], ranked[: len(ranked) - count][:count]
    if higher_is_better is None:
        return {"Highest": highest, "Lowest": lowest}
    return {"Best": highest, "Worst": lowest} if higher_is_better else {"Best": lowest, "Worst": highest}

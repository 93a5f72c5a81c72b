"""The parts of a raw text that people have marked: as words, as character spans, or with a flag for each word."""

import json
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.checks import as_index
from explainmetrics.data.nested import listed
from explainmetrics.data.texts import TextColumns

Span = tuple[int, int]

_NOT_INSIDE_A_WORD = r"(?:(?<!\w)|(?!\w))"
_FORMS = "Give each text a list of words or phrases, of (start, end) characters, or of a 0 or 1 for each word."


class Rationale(str):
    """One sample's marks as one string, so that rationales of any length are cut along with their texts."""

    def spans(self, text: str, *, has_offsets: bool = True) -> list[Span]:
        """A phrase marks each of its occurrences as whole words, in any case."""
        marks = json.loads(self)
        if all(isinstance(mark, str) for mark in marks):
            return [span for phrase in marks for span in _occurrences(phrase, text)]
        if not has_offsets:
            raise ValueError("Spans and flags could be those of either of a sample's texts. Give `regions` as words.")
        words = [match.span() for match in re.finditer(r"\S+", text)]
        if len(marks) == len(words) and all(mark in (0, 1) for mark in marks):
            return [span for span, is_marked in zip(words, marks, strict=True) if is_marked]
        for mark in marks:
            is_span = isinstance(mark, list) and len(mark) == 2 and None not in map(as_index, mark)
            if not is_span or not 0 <= mark[0] <= mark[1] <= len(text):
                size = f"{len(words)} words and {len(text)} characters"
                raise ValueError(f"`regions` holds {marks} for the text {text[:60]!r}, of {size}. {_FORMS}")
        return [(start, end) for start, end in marks]


def read_rationales(regions: Any) -> object:
    """Regions beside raw texts. A ``(B, T)`` array is a flag for each token, and stays as it is."""
    if regions is None or getattr(regions, "ndim", 0) == 2:
        return regions
    regions = listed(regions)
    if isinstance(regions, TextColumns):
        regions = list(zip(*regions, strict=True))
    elif isinstance(regions, list) and regions and all(map(_is_collated_span, regions)):
        regions = torch.stack([torch.stack(span, dim=1) for span in regions], dim=1)
    return [x if isinstance(x, Rationale) else Rationale(json.dumps(_marks(x), default=_listed)) for x in regions]


def _is_collated_span(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(x, Tensor) and x.ndim == 1 for x in value)


def _marks(given: object) -> object:
    """A lone phrase or span needs no list, and a missing value marks nothing."""
    if given is None or (isinstance(given, float) and np.isnan(given)):
        return []
    is_span = isinstance(given, tuple) and len(given) == 2 and None not in map(as_index, given)
    return [given] if isinstance(given, str) or is_span else given


def _listed(value: Any) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else value.tolist()


def _occurrences(phrase: str, text: str) -> list[Span]:
    pattern = r"\s+".join(map(re.escape, phrase.split()))
    whole = rf"{_NOT_INSIDE_A_WORD}{pattern}{_NOT_INSIDE_A_WORD}"
    found = [x.span() for x in re.finditer(whole, text, re.IGNORECASE)] if pattern else []
    if not found and pattern and not phrase.isascii():  # in a script without spaces
        found = [x.span() for x in re.finditer(pattern, text)]
    if not found and pattern:
        raise ValueError(f"`regions` holds {phrase!r}, which is no word or phrase of the text {text[:60]!r}. {_FORMS}")
    return found

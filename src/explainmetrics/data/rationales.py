"""Rationales: the parts of a raw text that are marked as relevant, as words, character spans or a flag per word."""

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

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han are written without spaces, so a word may end at any character.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
_LETTER = rf"[^\W{_UNSPACED}]"
_NOT_INSIDE_A_WORD = rf"(?:(?<!{_LETTER})|(?!{_LETTER}))"
_FORMS = "Give each text a list of words or phrases, of (start, end) characters, or of a 0 or 1 for each word."


class Rationale(str):
    """One sample's marks as a JSON string, so that rationales of any length are sliced like their texts."""

    def spans(self, text: str, *, has_offsets: bool = True) -> list[Span]:
        """Return the marked ``(start, end)`` character spans of ``text``.

        A phrase marks each of its whole-word occurrences, ignoring case. Without ``has_offsets``, as for a pair of
        texts, only phrases are accepted.
        """
        marks = json.loads(self)
        if all(isinstance(mark, str) for mark in marks):
            return [span for phrase in marks for span in _occurrences(phrase, text)]
        if not has_offsets:
            raise ValueError("Spans and flags could refer to any of a sample's texts. Give `regions` as words.")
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
    """Convert the ``regions`` of raw texts to a list of ``Rationale``. A ``(B, T)`` token mask is left unchanged."""
    if regions is None or getattr(regions, "ndim", 0) == 2:
        return regions
    regions = listed(regions)
    if isinstance(regions, TextColumns):
        regions = list(zip(*regions, strict=True))
    elif isinstance(regions, list) and regions and all(map(_is_collated_span, regions)):
        regions = torch.stack([torch.stack(span, dim=1) for span in regions], dim=1)
    return [x if isinstance(x, Rationale) else Rationale(json.dumps(_marks(x), default=_json_list)) for x in regions]


def _is_collated_span(value: object) -> bool:
    """Check for ``[starts, ends]``, which ``default_collate`` makes of one span per sample."""
    return isinstance(value, list) and len(value) == 2 and all(isinstance(x, Tensor) and x.ndim == 1 for x in value)


def _marks(given: object) -> object:
    """Return one sample's marks as a list: wrap a single phrase or span, and treat a missing value as no marks."""
    if given is None or (isinstance(given, float) and np.isnan(given)):
        return []
    is_span = isinstance(given, tuple) and len(given) == 2 and None not in map(as_index, given)
    return [given] if isinstance(given, str) or is_span else given


def _json_list(value: Any) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else value.tolist()


def _occurrences(phrase: str, text: str) -> list[Span]:
    """Return the span of each whole-word occurrence of ``phrase``, ignoring case. Raise if there is none."""
    pattern = r"\s+".join(map(re.escape, phrase.split()))
    whole_words = rf"{_NOT_INSIDE_A_WORD}{pattern}{_NOT_INSIDE_A_WORD}"
    spans = [x.span() for x in re.finditer(whole_words, text, re.IGNORECASE)] if pattern else []
    if not spans and pattern and not phrase.isascii():  # Korean, say, joins particles to its words
        spans = [x.span() for x in re.finditer(pattern, text)]
    if not spans and pattern:
        raise ValueError(f"`regions` holds {phrase!r}, which is no word or phrase of the text {text[:60]!r}. {_FORMS}")
    return spans

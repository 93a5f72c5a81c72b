"""Tokenized texts, with each token's word and character span."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from explainmetrics.data.rationales import Rationale, Span
from explainmetrics.model.probing.vocabulary import are_special


class Tokens(NamedTuple):
    """A batch of tokenized texts.

    Attributes:
        inputs: ``(B, T)`` tensors by name. A fast tokenizer's include ``word_ids``, which are -1 outside the words.
        texts: Each sample's text. The two texts of a pair are joined by a newline.
        spans: ``(B, T, 2)``, each token's character span in that text. None for a slow tokenizer.
        features: ``(B, T)``, true at the tokens that can be explained.
    """

    inputs: dict[str, Tensor]
    texts: Sequence[str]
    spans: Tensor | None
    features: Tensor

    def within(self, parts: Sequence[Sequence[Span]]) -> Tensor:
        """Return a ``(B, T)`` mask of the feature tokens that overlap any of their sample's character spans."""
        starts, stops = self._spans().unbind(-1)
        flags = torch.zeros_like(self.features)
        for row, (text, spans) in enumerate(zip(self.texts, parts, strict=True)):
            for start, stop in (_stripped(span, text) for span in spans):
                flags[row] |= (starts[row] < stop) & (stops[row] > start) & (start < stop)
        return flags & self.features

    def words(self, row: int) -> Iterator[tuple[str, list[int]]]:
        """Yield each word of a sample as it was written, with the positions of its tokens."""
        spans, by_word = self._spans()[row].tolist(), dict[int, list[int]]()
        for position in self.features[row].nonzero()[:, 0].tolist():
            by_word.setdefault(int(self.inputs["word_ids"][row, position]), []).append(position)
        for positions in by_word.values():
            text = self.texts[row][spans[positions[0]][0] : spans[positions[-1]][1]]
            yield text.strip() or text, positions

    def _spans(self) -> Tensor:
        if self.spans is None:
            raise ValueError("This needs each token's place in its text. Load the tokenizer with `use_fast=True`.")
        return self.spans


def located(encodings: Sequence[Any], columns: Sequence[Sequence[str]]) -> tuple[Tensor, Tensor]:
    """Return ``(B, T)`` word ids and ``(B, T, 2)`` spans for a fast tokenizer's encodings, right-padded with -1."""
    rows = [
        torch.tensor(list(_word_ids_and_spans(encoding, texts)), dtype=torch.long, device="cpu").reshape(-1, 3)
        for encoding, *texts in zip(encodings, *columns, strict=True)
    ]
    table = pad_sequence(rows, batch_first=True, padding_value=-1)
    return table[..., 0].contiguous(), table[..., 1:]


def _word_ids_and_spans(encoding: Any, texts: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    """Yield each token's word id, start and stop.

    A space also starts a word, since some tokenizers treat a whole text as one.
    """
    number, last, last_stop = -1, None, 0
    for word, side, (start, stop) in zip(encoding.word_ids, encoding.sequence_ids, encoding.offsets, strict=True):
        if word is None:
            yield -1, 0, 0
            continue
        number += (word, side) != last or start > last_stop or texts[side][start:stop].startswith(" ")
        last, last_stop, shift = (word, side), stop, side * (len(texts[0]) + 1)
        yield number, start + shift, stop + shift


def word_ids_of(tokenizer: Any, ids: Tensor) -> Tensor:
    """Return the ``(B, T)`` word index of each token id, and -1 at the special ones.

    Each run of ordinary tokens is decoded and tokenized again, which gives the words that its raw text would have.
    """
    words = torch.full(ids.shape, -1, device="cpu")
    for row, (tokens, flags) in enumerate(zip(ids.tolist(), are_special(ids, tokenizer).tolist(), strict=True)):
        for is_special, run in groupby(range(len(tokens)), flags.__getitem__):
            if not is_special:
                places = list(run)
                words[row, places] = words[row].max() + 1 + _words_in(tokenizer, [tokens[x] for x in places])
    return words.to(ids.device)


def _words_in(tokenizer: Any, ids: list[int]) -> Tensor:
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    encoded = tokenizer(text, add_special_tokens=False, verbose=False)
    if encoded.is_fast and encoded["input_ids"] == ids:
        return located(encoded.encodings, [[text]])[0][0]
    # The text gives other tokens, as after truncation inside a character, so a space starts each word.
    gaps = [" " in tokenizer.decode(pair).strip() for pair in map(list, pairwise(ids))]
    return torch.tensor([0, *gaps], device="cpu").cumsum(0)


def are_rationales(regions: object) -> TypeGuard[list[Rationale]]:
    return isinstance(regions, list) and bool(regions) and isinstance(regions[0], Rationale)


def _stripped(span: Span, text: str) -> Span:
    """Trim whitespace from a span, since a space at its edge belongs to the next word's token."""
    part = text[span[0] : span[1]]
    start = span[0] + len(part) - len(part.lstrip())
    return start, start + len(part.strip())

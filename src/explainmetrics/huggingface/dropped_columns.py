"""Bringing back a dataset's columns that are for us, which the Hugging Face Trainer drops before it collates."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from explainmetrics.adapters.tokens import Tokens, located
from explainmetrics.core.checks import as_index
from explainmetrics.core.types import Data
from explainmetrics.data.loading.loaders import private_copy
from explainmetrics.data.rationales import Rationale, read_rationales

_COLUMNS = ("special_tokens_mask", "regions")

Row = Mapping[str, Any]


def with_dropped_columns(
    prepared: Any, original: Any, tokenizer: Any, label_names: Sequence[str], *, regions: bool
) -> Data:
    """Return a copy of the Trainer's loader, whose batches also have our columns of the ``original`` dataset.

    A lone one of the Trainer's ``label_names`` is also there as ``labels``.
    """
    loader = private_copy(prepared)
    collate = partial(_collated, loader.collate_fn, tokenizer, _COLUMNS[: 1 + regions])
    if isinstance(loader.dataset, IterableDataset):  # whose rows are still whole, since its collator drops the columns
        vars(loader)["collate_fn"] = partial(_of_whole_rows, collate)
    else:
        vars(loader).update(dataset=_WithWholeRows(loader.dataset, original), collate_fn=collate)
    if len(label_names) == 1 and label_names[0] not in ("label", "labels"):
        vars(loader)["collate_fn"] = partial(_with_labels, loader.collate_fn, label_names[0])
    return cast(Data, loader)


def _with_labels(collate: Callable[[Any], Any], name: str, items: list[Any]) -> object:
    """The model keeps its own argument, which it may require."""
    batch = collate(items)
    return {"labels": batch[name], **batch} if name in batch else batch


class _WithWholeRows(Dataset[object]):
    def __init__(self, rows: Any, original: Any) -> None:
        self._rows, self._original = rows, original

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> object:
        row = self._rows[index]
        whole = row if self._rows is self._original else self._original[index]
        return row, _entries(whole)


def _entries(row: object) -> Row:
    return dict(row) if isinstance(row, Mapping) else {}


def _of_whole_rows(collate: Callable[[Any], Any], rows: list[Any]) -> object:
    return collate([(row, _entries(row)) for row in rows])


def _collated(collate: Callable[[Any], Any], tokenizer: Any, names: Sequence[str], items: list[Any]) -> object:
    batch, wholes = dict(collate([row for row, _ in items])), [whole for _, whole in items]
    ids = batch.get("input_ids")
    for name in (name for name in names if name in wholes[0]):
        if not isinstance(ids, Tensor) or ids.ndim != 2:
            values = [torch.as_tensor(whole[name]) for whole in wholes]
            batch.setdefault(name, torch.stack(values) if len({x.shape for x in values}) == 1 else values)
        elif name == "regions" or name not in batch:
            real = batch.get("attention_mask", torch.ones_like(ids)) != 0
            rows = [
                _token_flags(name, whole, x[on].tolist(), tokenizer)
                for whole, x, on in zip(wholes, ids, real, strict=True)
            ]
            batch[name] = torch.zeros_like(ids).masked_scatter_(real, torch.cat(rows).to(ids.dtype))
    return batch


def _token_flags(name: str, row: Row, ids: list[int], tokenizer: Any) -> Tensor:
    """Return a flag for each of a sample's real tokens, which have these ``ids``."""
    marks = row[name].tolist() if hasattr(row[name], "tolist") else row[name]
    if not isinstance(marks, list) or len(marks) < len(ids) or not all(mark in (0, 1) for mark in marks):
        (rationale,) = cast(list[Rationale], read_rationales([marks]))
        return _flags_of_rationale(rationale, marks, row, ids, tokenizer)
    flags, real = torch.tensor(marks, device="cpu"), torch.as_tensor(row.get("attention_mask", ()), device="cpu") != 0
    if real.shape == flags.shape and real.sum() == len(ids):  # the row was padded, along with its flags
        return flags[real]
    if len(flags) > len(ids) and getattr(tokenizer, "padding_side", "right") != "right":
        raise ValueError(f"`{name}` has {len(flags)} flags for {len(ids)} tokens, and could be padded on either side.")
    return flags[: len(ids)]


def _flags_of_rationale(rationale: Rationale, marks: Any, row: Row, ids: list[int], tokenizer: Any) -> Tensor:
    """Words are found in the row's own text, or else in the decoded one. Characters count only in the former."""
    if not getattr(tokenizer, "is_fast", False):
        raise ValueError(
            f"`regions` holds {marks!r}, which is no flag for each of {len(ids)} tokens. For words or spans, give the "
            "Trainer a fast tokenizer as its `processing_class`."
        )
    own = [x for x in row.values() if isinstance(x, str) and x != marks]
    texts = [(x, True) for x in sorted(own, key=len, reverse=True)]  # a title may be the start of the text
    has_spans = isinstance(marks, tuple) or any(as_index(x) is None and not isinstance(x, str) for x in marks or ())
    for text, is_own in [*texts, *((tokenizer.decode(ids, skip), False) for skip in (True, False) if not has_spans)]:
        for adds_special in (True, False):
            encoding = tokenizer(text, add_special_tokens=adds_special, verbose=False).encodings[0]
            shared = _shared_start(encoding.ids, ids, is_whole=not is_own or "labels" not in row)
            if shared:
                _, spans = located([encoding], [[text]])
                tokens = Tokens({}, [text], spans, torch.ones(spans.shape[:2], dtype=torch.bool, device="cpu"))
                flags = tokens.within([rationale.spans(text)])[0, :shared]
                return torch.nn.functional.pad(flags, (0, len(ids) - shared))
    raise ValueError(
        f"`regions` holds {marks!r}, and no column of its row has the text that these tokens were made of. Keep that "
        "text in the dataset, or give a flag for each token."
    )


def _shared_start(own: list[int], ids: list[int], *, is_whole: bool) -> int:
    """Return how many tokens a text has in common with a sample that it is all of, or the prompt of; else 0."""
    if own == ids or (not is_whole and own == ids[: len(own)]):
        return len(own)
    is_truncated = len(own) > len(ids) > 1 and own[: len(ids) - 1] == ids[:-1]  # the last may close the text
    return len(ids) - (own[len(ids) - 1] != ids[-1]) if is_truncated else 0

"""The dataset columns that the Hugging Face Trainer drops: restoring ours, and dropping them from examples too."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from explainmetrics.adapters.tokens import Tokens, located
from explainmetrics.core.checks import as_index
from explainmetrics.core.runtime import Collation
from explainmetrics.core.types import Data
from explainmetrics.data.loading.loaders import private_copy
from explainmetrics.data.loading.samples import collated
from explainmetrics.data.rationales import Rationale, read_rationales

Row = Mapping[str, Any]
_LABELS = frozenset({"label", "labels", "label_ids"})


def with_dropped_columns(
    prepared: Any, original: Any, tokenizer: Any, label_names: Sequence[str], *, regions: bool
) -> Data:
    """Return a copy of the Trainer's DataLoader, whose batches also have our columns of the ``original`` dataset.

    Those are ``special_tokens_mask`` and, with ``regions``, the column of that name. If the Trainer has a single one of
    ``label_names``, that entry is also added as ``labels``.
    """
    loader = private_copy(prepared)
    names = ["special_tokens_mask", "regions"] if regions else ["special_tokens_mask"]
    collate = partial(_collate_with_columns, loader.collate_fn, tokenizer, names)
    if isinstance(loader.dataset, IterableDataset):  # its rows keep every column until the collator drops them
        vars(loader)["collate_fn"] = partial(_collate_original_rows, collate)
    else:
        vars(loader).update(dataset=_WithOriginalRows(loader.dataset, original), collate_fn=collate)
    if len(label_names) == 1 and label_names[0] not in ("label", "labels"):
        vars(loader)["collate_fn"] = partial(_with_labels, loader.collate_fn, label_names[0])
    return cast(Data, loader)


def collation_of(loader: Any, model_columns: Sequence[str] | None) -> Collation:
    """Return the Trainer's collation for concept examples. It keeps only ``model_columns``, unless that is None."""
    collate = partial(_collate_examples, loader.collate_fn, model_columns)
    return Collation(collate, getattr(loader.batch_sampler, "batch_size", None), loader.dataset)


def _collate_examples(collate: Callable[[Any], Any], model_columns: Sequence[str] | None, rows: list[Any]) -> object:
    """Collate examples without the columns that the Trainer would drop, and without labels that they did not have."""
    if not isinstance(rows[0], Mapping):
        return collate(rows)
    kept = [name for name in rows[0] if model_columns is None or name in model_columns]
    if _LABELS.issuperset(kept):  # raw texts, which only an adapter reads
        return collated(rows)
    batch = collate([{name: row[name] for name in kept} for row in rows])
    return {name: x for name, x in batch.items() if name not in _LABELS or not _LABELS.isdisjoint(kept)}


def _with_labels(collate: Callable[[Any], Any], name: str, items: list[Any]) -> object:
    """Collate ``items``, and add the entry ``name`` as ``labels``. Its own key stays, since the model may need it."""
    batch = collate(items)
    return {"labels": batch[name], **batch} if name in batch else batch


class _WithOriginalRows(Dataset[object]):
    """A dataset of pairs: the Trainer's row, and the original row with all its columns."""

    def __init__(self, rows: Any, original: Any) -> None:
        self._rows, self._original = rows, original

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> object:
        row = self._rows[index]
        original_row = row if self._rows is self._original else self._original[index]
        return row, _entries(original_row)


def _entries(row: object) -> Row:
    return dict(row) if isinstance(row, Mapping) else {}


def _collate_original_rows(collate: Callable[[Any], Any], rows: list[Any]) -> object:
    return collate([(row, _entries(row)) for row in rows])


def _collate_with_columns(
    collate: Callable[[Any], Any], tokenizer: Any, names: Sequence[str], items: list[Any]
) -> object:
    """Collate pairs of ``(row, original row)``, and add the columns ``names``, padded like ``input_ids`` for text."""
    batch, original_rows = dict(collate([row for row, _ in items])), [original for _, original in items]
    ids = batch.get("input_ids")
    for name in (name for name in names if name in original_rows[0]):
        if not isinstance(ids, Tensor) or ids.ndim != 2:
            values = [torch.as_tensor(original[name]) for original in original_rows]
            batch.setdefault(name, torch.stack(values) if len({x.shape for x in values}) == 1 else values)
        elif name == "regions" or name not in batch:
            attended = batch.get("attention_mask", torch.ones_like(ids)) != 0
            rows = [
                _token_flags(name, original, x[row_mask].tolist(), tokenizer)
                for original, x, row_mask in zip(original_rows, ids, attended, strict=True)
            ]
            batch[name] = torch.zeros_like(ids).masked_scatter_(attended, torch.cat(rows).to(ids.dtype))
    return batch


def _token_flags(name: str, row: Row, ids: list[int], tokenizer: Any) -> Tensor:
    """Return column ``name`` as a 0/1 flag for each of a sample's non-padding tokens, which have these ``ids``."""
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
    """Return a flag for each token, true where it lies in a rationale of words or character spans.

    Words are looked up in the row's own text, or else in the decoded tokens. Character spans need the row's own text.
    """
    if not getattr(tokenizer, "is_fast", False):
        raise ValueError(
            f"`regions` holds {marks!r}, which is no flag for each of {len(ids)} tokens. For words or spans, give the "
            "Trainer a fast tokenizer as its `processing_class`."
        )
    row_texts = [x for x in row.values() if isinstance(x, str) and x != marks]
    texts = [(x, True) for x in sorted(row_texts, key=len, reverse=True)]  # a title may be the start of the text
    # Spans are pairs of character offsets, which decoding would shift. Words and their indices survive it.
    has_spans = isinstance(marks, tuple) or any(as_index(x) is None and not isinstance(x, str) for x in marks or ())
    if not has_spans:
        texts += [(tokenizer.decode(ids, skip_special_tokens=skip), False) for skip in (True, False)]
    for text, is_from_row in texts:
        may_be_prompt = is_from_row and "labels" in row  # with token labels, an answer follows the text
        for adds_special in (True, False):
            encoding = tokenizer(text, add_special_tokens=adds_special, verbose=False).encodings[0]
            shared = _shared_prefix_length(encoding.ids, ids, is_whole=not may_be_prompt)
            if shared:
                _, spans = located([encoding], [[text]])
                tokens = Tokens({}, [text], spans, torch.ones(spans.shape[:2], dtype=torch.bool, device="cpu"))
                flags = tokens.within([rationale.spans(text)])[0, :shared]
                return torch.nn.functional.pad(flags, (0, len(ids) - shared))
    raise ValueError(
        f"`regions` holds {marks!r}, and no column of its row has the text that these tokens were made of. Keep that "
        "text in the dataset, or give a flag for each token."
    )


def _shared_prefix_length(text_ids: list[int], ids: list[int], *, is_whole: bool) -> int:
    """Return the number of leading tokens that a text shares with a sample, or 0 if the text is not the sample's.

    The sample may be the whole text or a truncation of it. Unless ``is_whole``, the text may also be only its prompt.
    """
    if text_ids == ids or (not is_whole and text_ids == ids[: len(text_ids)]):
        return len(text_ids)
    last = len(ids) - 1  # after a truncation, this may be a special token
    if not 0 < last < len(text_ids) - 1 or text_ids[:last] != ids[:last]:
        return 0
    return len(ids) if text_ids[last] == ids[last] else last

"""Text inputs: strings, pairs of strings and chats. Internally, a column of any of them is a list of strings."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

_TWO_BY_TWO = (
    "Two lists or tuples of two texts could be two pairs, or the first texts and then the second ones. Give a dict "
    "with an entry for each side, as in `{'query': queries, 'document': documents}`."
)


class Chat(str):
    """One sample's chat messages as a JSON string, so that they are sliced, repeated and compared like any text."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        parsed: list[dict[str, Any]] = json.loads(self)
        return parsed


class TextColumns(tuple[list[str], ...]):
    """A tuple of text columns: lists that are known to hold one text per sample."""


def is_texts(value: object) -> TypeGuard[Sequence[str]]:
    """Check for a list or tuple that holds only strings."""
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def texts_in(value: object) -> list[Sequence[str]]:
    """Return every non-empty list of strings in a nested structure."""
    if is_texts(value):
        return [value] if value else []
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [texts for item in items for texts in texts_in(item)]


def is_chat(value: object) -> bool:
    """Check for one sample's chat messages. Collated messages do not count: their values are lists, not strings."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(x, Mapping) and "content" in x and isinstance(x.get("role"), str) for x in value)


def are_chats(value: object) -> TypeGuard[list[Any]]:
    """Check for a list of samples in which at least one is a chat, and the rest are chats or strings."""
    return isinstance(value, list) and any(map(is_chat, value)) and all(isinstance(x, str) or is_chat(x) for x in value)


def as_chats(value: list[Any]) -> list[str]:
    """Convert each list of messages to a ``Chat``, and leave strings unchanged."""
    return [x if isinstance(x, str) else Chat(json.dumps(list(map(dict, x)))) for x in value]


def are_pairs(value: object) -> bool:
    """Check for text pairs: a list of 2-tuples of strings, or a tuple of two lists of strings."""
    if not _is_table(value):
        return False
    return len(value) == 2 if isinstance(value, tuple) else all(type(x) is tuple and len(x) == 2 for x in value)


def as_columns(value: object) -> object:
    """Convert a nested list of texts to ``TextColumns``, and return anything else unchanged.

    A list of pairs is read as one pair per sample.
    """
    if not _is_table(value) or isinstance(value, TextColumns):
        return value
    if isinstance(value, list) and _is_two_by_two(value) and not are_pairs(value):
        raise ValueError(_TWO_BY_TWO)
    are_rows = isinstance(value, list) or len(value) > 2
    return TextColumns(map(list, zip(*value, strict=True) if are_rows and {*map(len, value)} == {2} else value))


def mark_text_columns(item: Any, *, is_collated: bool) -> Any:
    """Wrap the text columns of a DataLoader's batch in ``TextColumns``, so that they are not mistaken for pairs.

    ``default_collate`` (``is_collated``) transposes pairs into columns. Another ``collate_fn`` may or may not, so its
    batch is returned unchanged, and two lists of two texts raise as ambiguous.
    """
    if not is_collated:
        if any(map(_is_two_by_two, [item, *item[:1]] if type(item) in (list, tuple) else ())):
            raise ValueError(_TWO_BY_TWO)
        return item
    if _is_table(item):
        return TextColumns(map(list, item))
    if type(item) is dict:
        return {key: mark_text_columns(x, is_collated=True) for key, x in item.items()}
    return [mark_text_columns(x, is_collated=True) for x in item] if type(item) is list and not is_texts(item) else item


def _is_table(value: object) -> TypeGuard[Sequence[Sequence[str]]]:
    """Check for a non-empty list or tuple of non-empty lists or tuples of strings."""
    return isinstance(value, list | tuple) and bool(value) and all(is_texts(x) and x for x in value)


def _is_two_by_two(value: object) -> bool:
    return isinstance(value, list) and _is_table(value) and [len(x) for x in value] == [2, 2]

"""The special token ids in a tokenizer or a model's config, and the id that can replace a removed token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from explainmetrics.data.labels import indices_on
from explainmetrics.model.probing.input_roles import InputRole

_ENDS = ("cls", "sep", "bos", "eos", "decoder_start")


@dataclass(frozen=True)
class Vocabulary:
    """A model's special token ids. The unknown and mask tokens stand for words, and so are not special.

    Attributes:
        special: The ids that are never removed.
        ends: The ids that start or end a text or a turn.
        blank: A neutral token to replace a removed one: the tokenizer's mask token, or else its underscore.
        source: Where the ids come from, in words. Empty if they are unknown.
    """

    special: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    blank: int | None = None
    source: str = ""

    @classmethod
    def of(cls, tokenizer: Any, module: nn.Module, ids: Tensor) -> "Vocabulary":
        """Read the vocabulary from the tokenizer, or else the model's config, or else the ``ids`` of a first batch."""
        owner = language_model(module)
        configs = [] if owner is None else [owner.config, getattr(owner, "generation_config", None)]
        ends, padding = _ids([tokenizer, *configs], _ENDS), _ids(configs, ["pad"])
        if hasattr(tokenizer, "all_special_ids"):
            return cls(special_ids(tokenizer), ends, _blank(tokenizer), "the tokenizer")
        if ends:
            return cls((*padding, *ends), ends, None, "the model's config")
        if configs and (frame := _frame(ids, padding)):
            return cls((*padding, *frame), frame, None, "they open and close every text")
        return cls()

    def applies_to(self, role: InputRole, roles: Sequence[InputRole]) -> bool:
        """Check whether an input holds this vocabulary's ids, and not, say, the category codes of a table."""
        is_named = any(name.endswith("input_ids") for name in role.names)
        is_alone = [x for x in roles if x.role == "feature"] == [role]
        return bool(self.source) and role.is_ids and (is_named or is_alone)

    def marks(self, ids: Tensor) -> Tensor:
        """Return a mask in the shape of ``ids``, true at the special tokens."""
        return torch.isin(ids, indices_on(ids.device, self.special).to(ids.dtype))


def _frame(ids: Tensor, padding: Sequence[int]) -> tuple[int, ...]:
    """Return the two nearly consecutive ids that start and end every text, or ``()``. BERT's configs omit them."""
    texts = [[x for x in row if x not in padding] for row in ids.reshape(-1, ids.shape[-1]).tolist()]
    frames = {(text[0], text[-1]) for text in texts if text}
    is_frame = len(frames) == 1 and all(0 < abs(first - last) <= 2 for first, last in frames)
    return frames.pop() if is_frame and all(text[0] not in text[1:] for text in texts if text) else ()


def language_model(module: nn.Module) -> Any:
    """Return the outermost submodule that has a Hugging Face config with a vocabulary, or None."""
    return next((x for x in module.modules() if hasattr(vars(x).get("config"), "vocab_size")), None)


def special_ids(tokenizer: Any) -> tuple[int, ...]:
    """Return the tokenizer's special token ids, sorted, without its unknown and mask tokens."""
    added = [number for number, token in getattr(tokenizer, "added_tokens_decoder", {}).items() if token.special]
    others = {*getattr(tokenizer, "all_special_ids", ()), *added} - {*_ids([tokenizer], ["unk", "mask"])}
    return tuple(sorted({*others, *_ids([tokenizer], (*_ENDS, "pad"))}))


def are_special(ids: Tensor, tokenizer: Any) -> Tensor:
    """Return a mask in the shape of ``ids``, true at the tokenizer's special tokens."""
    return Vocabulary(special_ids(tokenizer)).marks(ids)


def _blank(tokenizer: Any) -> int | None:
    """Return the id of the mask token, or else of an underscore, or None if that is special.

    The unknown token will not do, since it ends a document in many decoders.
    """
    ids = _ids([tokenizer], ["mask"]) or tokenizer(" _", add_special_tokens=False)["input_ids"]
    return None if not ids or ids[-1] in special_ids(tokenizer) else int(ids[-1])


def _ids(holders: Sequence[object], names: Sequence[str]) -> tuple[int, ...]:
    """Return the sorted ids in the ``<name>_token_id`` attributes of these tokenizers or configs."""
    values = (getattr(holder, f"{name}_token_id", None) for holder in holders for name in names)
    return tuple(sorted({x for item in values for x in (item if isinstance(item, list) else [item]) if x is not None}))

"""Raw texts as inputs, and a language model's next token as the output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from explainmetrics.adapters.base import Adapter
from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import describe
from explainmetrics.core.nested import is_texts, keyed_tensors
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.types import Forward, Model
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import argument_names, owner, to_model
from explainmetrics.model.execution.outputs import find_tensor

_NOTES = ("special_tokens_mask", "word_ids")  # for us, and not for the model


@dataclass(frozen=True)
class Tokenized(Adapter):
    """Pass it as ``forward``, and any data or concept examples may be lists of strings.

    Special tokens are marked, so that they are never removed. With a fast tokenizer, ``segments="word_ids"`` makes a
    metric remove whole words. Two entries of text in a batch are a sentence pair. Batches that are
    tokenized already only get their special tokens marked.

    Args:
        tokenizer: A Hugging Face tokenizer with a padding token. Texts beyond its ``model_max_length`` are cut.
        forward: ``forward(model, inputs)``, for a model that does not take the tokenizer's entries as keywords.
    """

    tokenizer: Callable[..., Any]
    forward: Forward | None = None

    def __post_init__(self) -> None:
        if isinstance(self.forward, Adapter):
            raise ValueError("`Tokenized` goes inside the others, as in `NextToken(forward=Tokenized(tokenizer))`.")

    def __call__(self, model: Model, inputs: object) -> object:
        if _texts_in(inputs):
            inputs = to_model(self.convert(Batch.of(inputs)).inputs, model)
        if isinstance(inputs, Mapping):
            inputs = {key: value for key, value in inputs.items() if key not in _NOTES}
        return self._outputs(model, inputs)

    def convert(self, batch: Batch) -> Batch:
        inputs = batch.inputs
        if texts := _texts_in(inputs):
            read = Batch.of(self._encoded(texts))
        elif isinstance(inputs, Mapping) and "input_ids" in inputs and "special_tokens_mask" not in inputs:
            read = Batch.of({**inputs, "special_tokens_mask": self._special(inputs["input_ids"])})
        else:
            return batch
        return replace(batch, inputs=read.inputs, names=read.names, special_tokens_mask=read.special_tokens_mask)

    def _encoded(self, columns: list[list[str]]) -> dict[str, Tensor]:
        if len(columns) > 2:
            raise ValueError(f"The batch has {len(columns)} entries of text. Pick one, or a pair, with `unpack`.")
        found = self.tokenizer(
            *columns, padding=True, truncation=True, return_tensors="pt", return_special_tokens_mask=True
        )
        if not found.is_fast:
            return dict(found)
        words = []
        for row in range(len(columns[0])):  # the second text of a pair numbers its words from 0 again
            places = zip(found.word_ids(row), found.sequence_ids(row), strict=True)
            words.append([-1 if word is None else len(columns) * word + text for word, text in places])
        return {**found, "word_ids": torch.tensor(words)}

    def _special(self, ids: Tensor) -> Tensor:
        marks = (getattr(self.tokenizer, f"{name}_token_id", None) for name in ("cls", "sep", "bos", "eos", "pad"))
        return torch.isin(ids, ids.new_tensor([mark for mark in marks if mark is not None])).long()


def _texts_in(inputs: object) -> list[list[str]]:
    """A batch's columns of text, unless it is tokenized already."""
    if isinstance(inputs, str):
        return [[inputs]]
    if isinstance(inputs, Mapping):
        columns = [] if "input_ids" in inputs else list(inputs.values())
    else:
        columns = list(inputs) if isinstance(inputs, tuple | list) and not is_texts(inputs) else [inputs]
    return [list(column) for column in columns if is_texts(column) and column]


@dataclass(frozen=True)
class NextToken(Adapter):
    """Pass it as ``forward`` to follow a causal language model's next token. The classes are the tokens' ids.

    It takes the logits at each sample's last real token, which the inputs' ``attention_mask`` shows. If the model takes
    ``position_ids`` and has none, they count the real tokens, so that padding on the left changes nothing.

    Args:
        forward: ``forward(model, inputs)``, or :class:`Tokenized`.

    Example:
        >>> def model(input_ids, attention_mask):
        ...     return torch.nn.functional.one_hot(input_ids, 4).float()
        >>> NextToken()(model, {"input_ids": torch.tensor([[1, 2, 0]]), "attention_mask": torch.tensor([[1, 1, 0]])})
        tensor([[0., 0., 1., 0.]])
    """

    forward: Forward | None = None
    is_classifier = True

    def label_rows(self, batch: Batch) -> None:
        return None

    def hold(self, batch: Batch, model: BoundModel) -> Batch:
        check_mask_is_named(type(self).__name__, batch, model.model)
        return batch

    def __call__(self, model: Model, inputs: object) -> Tensor:
        inputs = to_model(self.convert(Batch.of(inputs)).inputs, model) if is_texts(inputs) else inputs
        mask = named_input("attention_mask", model, inputs)
        if mask is not None and isinstance(inputs, Mapping) and _takes_positions(model):
            inputs = {"position_ids": (mask.long().cumsum(1) - 1).clamp(min=0), **inputs}
        logits = find_tensor(self._outputs(model, inputs))
        if logits.ndim != 3 or (mask is not None and mask.shape != logits.shape[:2]):
            raise ValueError(
                f"`NextToken` needs logits of shape (B, T, n_tokens) for the inputs' T tokens, got {describe(logits)}."
            )
        if mask is None:
            return logits[:, -1]
        last = mask.shape[1] - 1 - mask.flip(1).byte().argmax(1)
        return logits[torch.arange(len(logits), device=logits.device), last]


def named_input(name: str, model: Model, inputs: object) -> Tensor | None:
    """The tensor under this key, or the one that the model takes as this argument."""
    pairs = zip(keyed_tensors(inputs), argument_names(model, inputs), strict=True)
    return next((tensor for (key, tensor), argument in pairs if name == (key or argument)), None)


def check_mask_is_named(adapter: str, batch: Batch, model: Model) -> None:
    """Padding that is marked in any other way would be taken for real tokens."""
    others = [name for name in batch.names if name not in (*_NOTES, "token_type_ids", "position_ids")]
    may_be_padded = len(others) > 1 or batch.mask is not None or batch.attention_mask is not None
    if may_be_padded and named_input("attention_mask", model, batch.inputs) is None:
        raise ValueError(
            f"`{adapter}` finds the real tokens by the input named 'attention_mask', and there is none. Give "
            "a dict with that key, as in `unpack=lambda b: ({'input_ids': b[0], 'attention_mask': b[1]}, b[2])`."
        )


def _takes_positions(model: Model) -> bool:
    """Also where a wrapper only hands its keywords on."""
    named = parameter_names(model)
    parts = [model] if named else owner(model).modules()
    return any("position_ids" in parameter_names(part) for part in parts)

"""Raw texts as inputs, and a language model's next token as the output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import describe
from explainmetrics.core.nested import is_texts, keyed_tensors
from explainmetrics.core.types import Forward, Model
from explainmetrics.model.adapter import Adapter
from explainmetrics.model.calling import argument_names, owner, parameter_names, to_model
from explainmetrics.model.outputs import find_tensor

_NOTES = ("special_tokens_mask", "word_ids")  # for us, and not for the model


@dataclass(frozen=True)
class Tokenized(Adapter):
    """Pass it as ``forward``, and any data or concept examples may be lists of strings.

    Special tokens are marked, so that they are never removed. With a fast tokenizer, ``segments="word_ids"`` makes a
    metric remove whole words. Batches that are tokenized already go through as they are.

    Args:
        tokenizer: A Hugging Face tokenizer with a padding token. Texts beyond its ``model_max_length`` are cut.
        forward: ``forward(model, inputs)``, for a model that does not take the tokenizer's entries as keywords.
    """

    tokenizer: Callable[..., Any]
    forward: Forward | None = None

    def __call__(self, model: Model, inputs: object) -> object:
        if is_texts(inputs):
            inputs = to_model(self._encoded(list(inputs)), model)
        if isinstance(inputs, Mapping):
            inputs = {key: value for key, value in inputs.items() if key not in _NOTES}
        return self._outputs(model, inputs)

    def convert(self, batch: Batch) -> Batch:
        texts = batch.inputs
        if isinstance(texts, Mapping) and len(texts) == 1:  # a dataset's one column of text
            (texts,) = texts.values()
        if not is_texts(texts) or not texts:
            return batch
        read = Batch.of(self._encoded(list(texts)))
        return replace(batch, inputs=read.inputs, names=read.names, special_tokens_mask=read.special_tokens_mask)

    def _encoded(self, texts: list[str]) -> dict[str, Tensor]:
        found = self.tokenizer(
            texts, padding=True, truncation=True, return_tensors="pt", return_special_tokens_mask=True
        )
        if not found.is_fast:
            return dict(found)
        words = [[-1 if word is None else word for word in found.word_ids(row)] for row in range(len(texts))]
        return {**found, "word_ids": torch.tensor(words)}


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


def _takes_positions(model: Model) -> bool:
    """Also where a wrapper only hands its keywords on."""
    named = parameter_names(model)
    parts = [model] if named else owner(model).modules()
    return any("position_ids" in parameter_names(part) for part in parts)

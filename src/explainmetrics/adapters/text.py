"""Raw texts as inputs, and a language model's next token as the output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from explainmetrics.adapters.base import Adapter
from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import describe
from explainmetrics.core.nested import fresh, is_texts, keyed_tensors
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.types import Forward, Model
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import argument_names, owner, to_model
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.facts.experiments import differs
from explainmetrics.model.facts.vocabulary import special_ids

_NOTES = ("special_tokens_mask", "word_ids")  # for us, and not for the model
_DECODERS = ("decoder_input_ids", "decoder_inputs_embeds")
_UNFAITHFUL = 0.02  # of the logits' range, which allows for half precision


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
        return torch.isin(ids, ids.new_tensor(special_ids(self.tokenizer))).long()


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
    """Pass it as ``forward`` to follow a language model's next token. The classes are the tokens' ids.

    It takes the logits at each sample's last real token, which the inputs' ``attention_mask`` shows, or with
    ``decoder_input_ids`` their ``decoder_attention_mask``. With padding on the left, a model that takes
    ``position_ids`` gets ones that count the real tokens. If padding changes its logits all the same, it is refused.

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
        if not model.is_sharded and self not in model.checked_adapters and model.facts(batch).batching == "any":
            self._check_is_faithful(batch, model)
        return batch

    def _check_is_faithful(self, batch: Batch, model: BoundModel) -> None:
        """The most padded sample must score as the model's own call scores it without its padding."""
        mask, inputs = self._mask(model.model, batch.inputs), batch.inputs
        if mask is None or not isinstance(inputs, Mapping) or not batch.size or mask.all():
            return
        row = batch.rows((mask != 0).sum(1).argmin()[None].cpu(), batch.size).inputs
        real = self._mask(model.model, row)
        assert isinstance(row, Mapping)
        assert real is not None
        is_decoders = any(name in row for name in _DECODERS)
        runs_along = [
            key
            for key, x in row.items()
            if getattr(x, "shape", ())[:2] == real.shape and key.startswith("decoder") == is_decoders
        ]
        bare = {**row, **{key: row[key][:, real[0] != 0] for key in runs_along}}
        with model.measuring(grad=False), keep_random_state(None, 0):
            ours = self(model.model, fresh(row))
        with model.measuring(grad=False), keep_random_state(None, 0):
            own = find_tensor(self._outputs(model.model, fresh(bare)))[:, -1]
        if differs(ours.T, own.T, _UNFAITHFUL):
            raise ValueError(
                "`NextToken` gives a padded sample other logits than the model's own call gives it unpadded. "
                "Pad on the right, or pass a `forward` of your own that returns each sample's next-token logits."
            )
        model.checked_adapters.append(self)

    def _mask(self, model: Model, inputs: object) -> Tensor | None:
        """That of the tokens which the logits belong to."""
        is_decoders = any(named_input(name, model, inputs) is not None for name in _DECODERS)
        return named_input("decoder_attention_mask" if is_decoders else "attention_mask", model, inputs)

    def __call__(self, model: Model, inputs: object) -> Tensor:
        inputs = to_model(self.convert(Batch.of(inputs)).inputs, model) if is_texts(inputs) else inputs
        mask = self._mask(model, inputs)
        is_shifted = mask is not None and mask is named_input("attention_mask", model, inputs) and not mask[:, 0].all()
        if mask is not None and is_shifted and isinstance(inputs, Mapping) and _takes_positions(model):
            inputs = {"position_ids": (mask.long().cumsum(1) - 1).clamp(min=0), **inputs}
        last = None if mask is None else mask.shape[1] - 1 - mask.flip(1).byte().argmax(1)
        # Each sample's last position for all of them, which spares the logits of the others.
        is_spared = isinstance(inputs, Mapping) and self._may_spare_logits(model, inputs, mask)
        if is_spared and isinstance(inputs, Mapping):
            inputs = {**inputs, "logits_to_keep": 1 if last is None else last}
        logits = find_tensor(self._outputs(model, inputs))
        if is_spared and mask is not None and logits.shape[:2] == (len(mask), len(mask)):
            last = torch.arange(len(mask), device=logits.device)
        elif logits.ndim != 3 or (mask is not None and mask.shape != logits.shape[:2]):
            raise ValueError(
                f"`NextToken` needs logits of shape (B, T, n_tokens) for the inputs' T tokens, got {describe(logits)}."
            )
        if last is None:
            return logits[:, -1]
        return logits[torch.arange(len(logits), device=logits.device), last.to(logits.device)]

    def _may_spare_logits(self, model: Model, inputs: Mapping[str, object], mask: Tensor | None) -> bool:
        is_own_call = self.forward is None or (isinstance(self.forward, Tokenized) and self.forward.forward is None)
        inner = getattr(model, "get_base_model", lambda: model)()  # PEFT's wrapper hands its keywords on
        is_worth_it = mask is None or len(mask) < mask.shape[1]
        return is_own_call and is_worth_it and "logits_to_keep" in {*parameter_names(inner)} - inputs.keys()


def named_input(name: str, model: Model, inputs: object) -> Tensor | None:
    """The tensor under this key, or the one that the model takes as this argument."""
    pairs = zip(keyed_tensors(inputs), argument_names(model, inputs), strict=True)
    return next((tensor for (key, tensor), argument in pairs if name == (key or argument)), None)


def check_mask_is_named(adapter: str, batch: Batch, model: Model) -> None:
    """Padding that is marked in any other way would be taken for real tokens."""
    others = [name for name in batch.names if name not in (*_NOTES, *_DECODERS, "token_type_ids", "position_ids")]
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

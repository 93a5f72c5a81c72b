"""Adapters for raw texts as inputs, and for a language model's next token as the output."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from explainmetrics.adapters.base import Adapter, check_padding_is_ignored
from explainmetrics.adapters.tokens import Tokens, are_rationales, located
from explainmetrics.core.checks import describe
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.types import Forward, Model
from explainmetrics.data.batch import Batch
from explainmetrics.data.labels import label_table
from explainmetrics.data.nested import fresh, keyed_tensors
from explainmetrics.data.texts import Chat, is_texts, texts_in
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import argument_names, owner, to_model
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.probing.vocabulary import are_special

_METADATA_KEYS = ("special_tokens_mask", "word_ids")  # tokenizer outputs that are not passed to the model
_CUT = "Some texts have more than the tokenizer's {} tokens and were cut, so their ends are neither read nor explained."
_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds")


@dataclass(frozen=True)
class Tokenized(Adapter):
    """An adapter that tokenizes raw texts. Pass it as ``forward``, and data or concept examples may be strings.

    Special tokens are never removed, and ``segments="word_ids"`` makes a metric remove whole words. A sentence pair is
    a ``(first, second)`` tuple, or two entries of text in a dict. ``regions`` may be words or character spans.
    Batches that are tokenized already only get their special tokens marked.

    Args:
        tokenizer: A Hugging Face tokenizer with a padding token. Texts beyond its ``model_max_length`` are truncated,
            with a warning.
        forward: ``forward(model, inputs)``, for a model that does not take the tokenizer's entries as keywords.
        columns: The keys of the text or of the pair, for batches that have other entries of text too.
    """

    tokenizer: Any
    forward: Forward | None = None
    columns: str | Sequence[str] | None = field(default=None, kw_only=True)

    reads_one_tensor = True

    def __post_init__(self) -> None:
        if isinstance(self.forward, Adapter):
            raise ValueError("`Tokenized` goes inside the others, as in `NextToken(forward=Tokenized(tokenizer))`.")

    def __call__(self, model: Model, inputs: object) -> object:
        if _is_raw(inputs):
            inputs = to_model(self.convert(Batch.of(inputs)).inputs, model)
        if isinstance(inputs, Mapping):
            inputs = {key: value for key, value in inputs.items() if key not in _METADATA_KEYS and not is_texts(value)}
        return self.call_model(model, inputs)

    def convert(self, batch: Batch) -> Batch:
        inputs, regions, notes = batch.inputs, batch.regions, batch.notes
        if _is_raw(inputs):
            batch = replace(batch, raw=inputs)
            columns = self._columns(batch)
            tokens, is_truncated = self._tokenize(columns)
            inputs = tokens.inputs
            if are_rationales(regions):
                pairs = zip(regions, tokens.texts, strict=True)
                regions = tokens.within([x.spans(text, has_offsets=len(columns) == 1) for x, text in pairs])
            if is_truncated:
                notes = (*notes, _CUT.format(self.tokenizer.model_max_length))
                warnings.warn(notes[-1], stacklevel=2)
        elif isinstance(inputs, Mapping) and "input_ids" in inputs and "special_tokens_mask" not in inputs:
            inputs = {**inputs, "special_tokens_mask": are_special(inputs["input_ids"], self.tokenizer).long()}
        else:
            return batch
        tokenized = Batch.of(inputs)
        special_mask = tokenized.special_tokens_mask
        return replace(
            batch,
            inputs=tokenized.inputs,
            names=tokenized.names,
            special_tokens_mask=special_mask,
            regions=regions,
            notes=notes,
        )

    def hold_alike(self, edited: Batch, intact: Batch, model: BoundModel) -> Batch:
        """Tokenize the edited texts. Raise if truncation takes away all that the edit has changed in one of them."""
        batch = model.prepare(edited)
        if batch.notes and intact.raw is not None and batch.raw is not None:
            before, after = (self.tokens(Batch.of(x.raw)) for x in (intact, batch))
            ids = [x.inputs["input_ids"] for x in (before, after)]
            if ids[0].shape == ids[1].shape and ids[0].shape[1] == self.tokenizer.model_max_length:
                is_full = after.inputs["attention_mask"].all(1) & (ids[0] == ids[1]).all(1)
                if any(before.texts[row] != after.texts[row] for row in is_full.nonzero()[:, 0].tolist()):
                    raise ValueError(
                        f"An edit changes a text only beyond the tokenizer's {ids[0].shape[1]} tokens, so the model "
                        "would not see it. Shorten the texts first."
                    )
        return batch

    def check(self, batch: Batch, model: BoundModel) -> None:
        """Raise if the left padding that the tokenizer added to raw texts shifts the model's positions."""
        if batch.raw is not None and self.tokenizer.padding_side == "left":
            check_padding_is_ignored(
                model,
                batch,
                partial(_padded_and_alone, batch, model),
                "The model gives a text another output when it is padded on the left, so its scores would depend on "
                "its batch. Set `tokenizer.padding_side = 'right'`.",
            )

    def tokens(self, batch: Batch) -> Tokens:
        if not _is_raw(batch.inputs):
            raise ValueError("Words are taken from raw texts, and these inputs have none. Pass the strings.")
        return self._tokenize(self._columns(batch))[0]

    def _columns(self, batch: Batch) -> list[list[str]]:
        """Return the batch's texts as one column, or as two for sentence pairs."""
        inputs = [batch.inputs] if isinstance(batch.inputs, str) else batch.inputs
        if isinstance(inputs, Mapping) and self.columns is not None:
            keys = [self.columns] if isinstance(self.columns, str) else list(self.columns)
            if len(keys) > 2 or not all(is_texts(inputs.get(key)) for key in keys):
                raise ValueError(f"`columns` must be one or two entries of text among {list(inputs)}, got {keys}.")
            return [list(inputs[key]) for key in keys]
        if isinstance(inputs, Mapping):  # keys such as "label_text" hold class names, not model inputs
            inputs = {key: value for key, value in inputs.items() if not str(key).lower().startswith("label")}
        columns = [list(column) for column in texts_in(inputs)]
        if any(isinstance(text, Chat) for column in columns for text in column):
            raise ValueError("Chat messages need `forward=Answer(tokenizer)`, or `apply_chat_template` beforehand.")
        # Without keys, only the second column may not be model input: it may be the labels, if the batch has none.
        maybe_labels = columns if isinstance(inputs, Mapping) else columns[1:] if batch.labels is None else []
        if len(columns) != 1 and (len(columns) != 2 or any(_looks_like_labels(x, batch) for x in maybe_labels)):
            raise ValueError(
                f"Cannot tell which texts the model reads in {describe(inputs)}: some may be ids or names of classes. "
                "Name one entry of a dict, or a pair, as in `Tokenized(tokenizer, columns=['text'])`."
            )
        return columns

    def _tokenize(self, columns: list[list[str]]) -> tuple[Tokens, bool]:
        """Tokenize the texts. Return the tokens, and whether any text was truncated."""
        encoded = self.tokenizer(*columns, padding=True, truncation=True, return_special_tokens_mask=True)
        inputs, spans = {key: torch.from_numpy(np.array(x, np.int64)) for key, x in encoded.items()}, None
        inputs["special_tokens_mask"] |= are_special(inputs["input_ids"], self.tokenizer)
        if encoded.is_fast:
            inputs["word_ids"], spans = located(encoded.encodings, columns)
        limit = self.tokenizer.model_max_length
        is_truncated = inputs["input_ids"].shape[1] >= limit and any(
            len(ids) > limit for ids in self.tokenizer(*columns, verbose=False)["input_ids"]
        )
        texts = ["\n".join(sides) for sides in zip(*columns, strict=True)]
        return Tokens(inputs, texts, spans, inputs["special_tokens_mask"] == 0), is_truncated


def _padded_and_alone(batch: Batch, model: BoundModel) -> tuple[Tensor, Tensor] | None:
    """Return the shortest text's scores with and without its padding, or None if no text is padded."""
    mask = named_input("attention_mask", model.model, batch.inputs)
    if mask is None or mask.all() or not batch.size:
        return None
    row = batch.rows(mask.sum(1).argmin()[None].cpu(), batch.size)
    with model.measuring(grad=False):
        padded, alone = (model.scores(fresh(x), "logit").table[0].float() for x in (row.inputs, row.raw))
    return pad(padded, (0, 1)), pad(alone, (0, 1))  # the appended 0 gives a single output a range


def _is_raw(inputs: object) -> bool:
    """Check whether the inputs are texts that have not been tokenized yet."""
    is_tokenized = isinstance(inputs, Mapping) and "input_ids" in inputs
    return isinstance(inputs, str) or (not is_tokenized and bool(texts_in(inputs)))


def _looks_like_labels(column: list[str], batch: Batch) -> bool:
    """Check whether a column holds only single words, or one text per class, unlike half of a sentence pair."""
    if len(column) > 1 and all(text.isascii() and len(text.split()) < 2 for text in column):
        return True
    table = label_table(batch.labels)
    if table is None or table.shape != (len(column), 1):
        return False
    labels = table[:, 0].tolist()
    return 1 < len({*labels}) == len({*column}) == len({*zip(labels, column, strict=True)}) <= len(column) / 2


@dataclass(frozen=True)
class NextToken(Adapter):
    """An adapter that returns a language model's next-token logits, ``(B, n_tokens)``.

    Pass it as ``forward``. The classes are the token ids.

    It takes the logits at each sample's last non-padding token, according to ``attention_mask``, or to
    ``decoder_attention_mask`` if there are ``decoder_input_ids``. With left padding, a model that takes
    ``position_ids`` gets ids that skip the padding. If padding still changes the logits, an error is raised.

    Args:
        forward: ``forward(model, inputs)``, or :class:`Tokenized`.

    Example:
        >>> def model(input_ids, attention_mask):
        ...     return torch.nn.functional.one_hot(input_ids, 4).float()
        >>> NextToken()(model, {"input_ids": torch.tensor([[1, 2, 0]]), "attention_mask": torch.tensor([[1, 1, 0]])})
        tensor([[0., 0., 1., 0.]])
    """

    forward: Forward | None = None
    is_classifier = reads_one_tensor = True

    def label_rows(self, batch: Batch) -> None:
        return None

    def check(self, batch: Batch, model: BoundModel) -> None:
        check_mask_is_named(type(self).__name__, batch, model.model)
        check_padding_is_ignored(
            model,
            batch,
            partial(self._padded_and_alone, batch, model),
            "`NextToken` gives a padded sample other logits than the model's own call gives it unpadded. "
            "Pad on the right, or pass a `forward` of your own that returns each sample's next-token logits.",
        )

    def _padded_and_alone(self, batch: Batch, model: BoundModel) -> tuple[Tensor, Tensor] | None:
        """Return the most padded sample's logits from this adapter, and from the model's own call without padding."""
        if model.facts(batch).batching != "any":
            return None
        mask, inputs = self._mask(model.model, batch.inputs), batch.inputs
        if mask is None or not isinstance(inputs, Mapping) or not batch.size or mask.all():
            return None
        row = batch.rows((mask != 0).sum(1).argmin()[None].cpu(), batch.size).inputs
        real = self._mask(model.model, row)
        assert isinstance(row, Mapping)
        assert real is not None
        has_decoder_inputs = any(name in row for name in _DECODER_INPUTS)
        per_token_keys = [
            key
            for key, x in row.items()
            if getattr(x, "shape", ())[:2] == real.shape and key.startswith("decoder") == has_decoder_inputs
        ]
        unpadded = {**row, **{key: row[key][:, real[0] != 0] for key in per_token_keys}}
        with model.measuring(grad=False), keep_random_state(None, 0):
            adapter_logits = self(model.model, fresh(row))
        with model.measuring(grad=False), keep_random_state(None, 0):
            model_logits = find_tensor(self.call_model(model.model, fresh(unpadded)))[:, -1]
        return adapter_logits[0], model_logits[0]

    def _mask(self, model: Model, inputs: object) -> Tensor | None:
        """Return the padding mask of the tokens that the logits belong to: the decoder's, if there is one."""
        has_decoder_inputs = any(named_input(name, model, inputs) is not None for name in _DECODER_INPUTS)
        return named_input("decoder_attention_mask" if has_decoder_inputs else "attention_mask", model, inputs)

    def __call__(self, model: Model, inputs: object) -> Tensor:
        inputs = to_model(self.convert(Batch.of(inputs)).inputs, model) if _is_raw(inputs) else inputs
        mask = self._mask(model, inputs)
        is_left_padded = (
            mask is not None and mask is named_input("attention_mask", model, inputs) and not mask[:, 0].all()
        )
        if mask is not None and is_left_padded and isinstance(inputs, Mapping) and _takes_position_ids(model):
            inputs = {"position_ids": (mask.long().cumsum(1) - 1).clamp(min=0), **inputs}
        last = None if mask is None else mask.shape[1] - 1 - mask.flip(1).byte().argmax(1)
        # To save memory, compute logits only at the samples' last positions. That gives (B, B, n_tokens).
        keeps_last_only = isinstance(inputs, Mapping) and self._can_use_logits_to_keep(model, inputs, mask)
        if keeps_last_only and isinstance(inputs, Mapping):
            inputs = {**inputs, "logits_to_keep": 1 if last is None else last}
        logits = find_tensor(self.call_model(model, inputs))
        if keeps_last_only and mask is not None and logits.shape[:2] == (len(mask), len(mask)):
            last = torch.arange(len(mask), device=logits.device)
        elif logits.ndim != 3 or (mask is not None and mask.shape != logits.shape[:2]):
            raise ValueError(
                f"`NextToken` needs logits of shape (B, T, n_tokens) for the inputs' T tokens, got {describe(logits)}."
            )
        if last is None:
            return logits[:, -1]
        return logits[torch.arange(len(logits), device=logits.device), last.to(logits.device)]

    def _can_use_logits_to_keep(self, model: Model, inputs: Mapping[str, object], mask: Tensor | None) -> bool:
        """Check whether the model is called directly, accepts ``logits_to_keep``, and would compute less with it."""
        is_own_call = self.forward is None or (isinstance(self.forward, Tokenized) and self.forward.forward is None)
        inner = getattr(model, "get_base_model", lambda: model)()  # PEFT's wrapper passes its keywords on
        is_worth_it = mask is None or len(mask) < mask.shape[1]
        return is_own_call and is_worth_it and "logits_to_keep" in {*parameter_names(inner)} - inputs.keys()


def named_input(name: str, model: Model, inputs: object) -> Tensor | None:
    """Return the input tensor that has this key, or that the model takes as this argument. None if there is none."""
    pairs = zip(keyed_tensors(inputs), argument_names(model, inputs), strict=True)
    return next((tensor for (key, tensor), argument in pairs if name == (key or argument)), None)


def check_mask_is_named(adapter: str, batch: Batch, model: Model) -> None:
    """Raise if the batch may be padded but has no ``attention_mask``: padding would be taken for real tokens."""
    others = [
        name
        for name in batch.names
        if name not in (*_METADATA_KEYS, *_DECODER_INPUTS, "token_type_ids", "position_ids")
    ]
    may_be_padded = len(others) > 1 or batch.mask is not None or batch.attention_mask is not None
    if may_be_padded and named_input("attention_mask", model, batch.inputs) is None:
        raise ValueError(
            f"`{adapter}` finds the real tokens by the input named 'attention_mask', and there is none. Give "
            "a dict with that key, as in `unpack=lambda b: ({'input_ids': b[0], 'attention_mask': b[1]}, b[2])`."
        )


def _takes_position_ids(model: Model) -> bool:
    """Check whether the model accepts ``position_ids``, looking inside a wrapper that only passes keywords on."""
    named = parameter_names(model)
    parts = [model] if named else owner(model).modules()
    return any("position_ids" in parameter_names(part) for part in parts)

"""The adapter that scores a language model's whole answer as a function of its prompt."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from explainmetrics.adapters.answer_tokens import TokenIds, check_length, given_answers, greedy_answers, padded
from explainmetrics.adapters.base import Adapter, check_padding_is_ignored
from explainmetrics.adapters.labelled_tokens import has_labelled_tokens, split_prompts_and_answers
from explainmetrics.adapters.prompts import read_entries, rendered, tokenized
from explainmetrics.adapters.tokens import Tokens, are_rationales
from explainmetrics.core.checks import check_count, describe, float_dtype
from explainmetrics.core.types import Forward, Model
from explainmetrics.data.batch import Batch
from explainmetrics.data.labels import IGNORED
from explainmetrics.model.bound import BoundModel, bind_model
from explainmetrics.model.execution.calling import owner
from explainmetrics.model.execution.outputs import find_tensor
from explainmetrics.model.probing.vocabulary import language_model


@dataclass(frozen=True)
class Answer(Adapter):
    """An adapter that returns the summed log-probability of a whole answer, as ``(B, 1)``. Pass it as ``forward``.

    It suits causal and encoder-decoder models. The inputs are ``{"prompt": prompts, "answer": answers}``, or just the
    prompts. A prompt is a string, which is read as it is, or a list of chat messages. Only the prompt's tokens are
    features, not the chat template's or the answer's. A ``"context"`` entry narrows them to that part of the prompt.

    A batch may also be tokenized for fine-tuning, with the answer's tokens as its ``labels`` and -100 on the prompt.

    An encoder-decoder's answer ends with its end token, as in training. A causal model's has none.

    Args:
        tokenizer: A fast Hugging Face tokenizer.
        forward: ``forward(model, inputs)``, for a model that does not take ``input_ids`` and ``attention_mask`` as
            keywords. An encoder-decoder gets the answer as ``labels``.
        max_new_tokens: Without answers, the model's greedy ones are taken, up to this length. They stay the same while
            tokens are removed.
    """

    tokenizer: Any
    forward: Forward | None = None
    max_new_tokens: int = field(default=32, kw_only=True)

    task, lengthens = "regression", True

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens)
        if isinstance(self.forward, Adapter):
            raise ValueError("`Answer` tokenizes its texts itself. Write `Answer(tokenizer)`.")

    def __call__(self, model: Model, inputs: Any, held: Tensor | None = None) -> Tensor:
        if not _is_tokenized(inputs):
            batch = bind_model(model, forward=self).hold(Batch.of(inputs))
            inputs, held = batch.model_inputs, batch.held
        logits, answer_ids = self._logits(model, inputs, held)
        logits = logits.to(float_dtype(logits))
        log_probs = logits.gather(2, answer_ids.clamp(min=0)[..., None])[..., 0] - logits.logsumexp(2)
        return log_probs.where(answer_ids >= 0, 0).sum(1, keepdim=True)

    def label_rows(self, batch: Batch) -> None:
        return None

    def tokens(self, batch: Batch) -> Tokens:
        return tokenized(self.tokenizer, rendered(self.tokenizer, read_entries(batch.inputs)))

    def convert_for(self, batch: Batch, module: nn.Module) -> Batch:
        if _is_tokenized(batch.inputs) or batch.size == 0 or not has_labelled_tokens(batch):
            return self.convert(batch)
        if batch.mask is not None:
            raise ValueError("`Answer` marks the prompt's tokens itself, as those labelled -100. Leave `mask` out.")
        return split_prompts_and_answers(self.tokenizer, batch, apart=_is_encoder_decoder(module))

    def convert(self, batch: Batch) -> Batch:
        """Tokenize the prompts. The answers are added later by :meth:`hold`, which has access to the model."""
        if _is_tokenized(batch.inputs) or batch.size == 0:
            return batch
        if batch.mask is not None:
            raise ValueError("`Answer` marks the prompt's tokens itself. For a part of them, give a 'context' entry.")
        entries, regions = read_entries(batch.inputs), batch.regions
        if batch.labels is not None and "answer" not in entries:
            raise ValueError("`Answer` follows no labels. Give answers as the entry 'answer', or leave the labels out.")
        prompts = rendered(self.tokenizer, entries)
        tokens = tokenized(self.tokenizer, prompts)
        if are_rationales(regions):
            regions = tokens.within(
                [x.rationale_spans(rationale) for x, rationale in zip(prompts, regions, strict=True)]
            )
        texts = {"prompt": list(tokens.texts)} | ({"answer": entries["answer"]} if "answer" in entries else {})
        inputs, names = {**tokens.inputs, **texts}, tuple(tokens.inputs)
        batch = replace(batch, raw=batch.inputs, labels=None, regions=regions, mask=(tokens.features,))
        return replace(batch, inputs=inputs, names=names)

    def hold(self, batch: Batch, model: BoundModel) -> Batch:
        """Return the batch with its answers held fixed: the given ones, or else the model's greedy ones."""
        inputs: Any = batch.inputs
        is_seq2seq = _is_encoder_decoder(model.module)
        answers = (
            given_answers(self.tokenizer, inputs, is_seq2seq)
            if "answer" in inputs
            else greedy_answers(self.tokenizer, model, _prompts(inputs), self.max_new_tokens, is_seq2seq)
        )
        return self._with_answers(batch, answers, model)

    def hold_alike(self, edited: Batch, intact: Batch, model: BoundModel) -> Batch:
        """Hold the edited answers, if the batch has any as texts, and otherwise the intact prompts' answers."""
        entries, before = read_entries(edited.inputs), read_entries(intact.raw)
        contexts = zip(entries.get("context", ()), before.get("context", ()), strict=False)
        for row, (context, old_context) in enumerate(contexts):
            if context != old_context and entries["prompt"][row] == before["prompt"][row]:
                raise ValueError(
                    "An edit changes a 'context' and not its 'prompt'. The context only marks a part of the prompt, "
                    "which is what the model reads, so edit the prompt."
                )
        entries.pop("context", None)  # the edit need not keep it
        batch = model.prepare(Batch.of(entries))
        if "answer" in entries:
            return self.hold(batch, model)
        answers = [[x for x in row if x >= 0] for row in cast(Tensor, intact.held).tolist()]
        return self._with_answers(batch, answers, model)

    def _with_answers(self, batch: Batch, answers: Sequence[TokenIds], model: BoundModel) -> Batch:
        """Return the batch with ``answers`` held fixed, and for a causal model appended to the prompts."""
        inputs: Any = batch.inputs
        prompts, is_seq2seq = _prompts(inputs), _is_encoder_decoder(model.module)
        prompt_inputs = {name: inputs[name] for name in batch.names}
        if is_seq2seq:
            tokens, held = prompt_inputs, _answers_apart(prompt_inputs["input_ids"], answers)
        else:
            tokens, held = _answers_appended(prompt_inputs, prompts, answers, self.tokenizer.pad_token_id or 0)
        check_length(model.module, tokens["attention_mask"].shape[1])
        extra_padding = (0, tokens["input_ids"].shape[1] - prompt_inputs["input_ids"].shape[1])
        return replace(
            batch,
            inputs=tokens,
            names=tuple(tokens),
            mask=tuple(None if x is None else pad(x, extra_padding) for x in batch.mask or ()) or None,
            regions=pad(batch.regions, extra_padding) if isinstance(batch.regions, Tensor) else batch.regions,
        ).holding(held)

    def _question_and_answer(self, batch: Batch, row: int) -> dict[str, str]:
        """Return the texts for a picture's caption. The picture shows the explained part of the prompt."""
        texts = {}
        if batch.raw is not None and "context" in (entries := read_entries(batch.raw)):
            (prompt,) = rendered(self.tokenizer, {"prompt": [entries["prompt"][row]]})
            text = " ".join(prompt.text[start:stop] for start, stop in prompt.parts)
            texts["question"] = text.replace(entries["context"][row], " […] ")
        if batch.held is not None:
            texts["answer"] = self.tokenizer.decode([x for x in batch.held[row].tolist() if x >= 0], True)
        return {kind: " ".join(text.split())[-300:] for kind, text in texts.items()}

    def check(self, batch: Batch, model: BoundModel) -> None:
        check_padding_is_ignored(
            model,
            batch,
            partial(self._first_token_logits, batch, model),
            "The model's logits for an answer's first token change with what follows the prompt, so it is not "
            "causal, or ignores the `attention_mask`. `Answer` is for causal and encoder-decoder models.",
        )

    def _logits(self, model: Model, inputs: Mapping[str, Tensor], held: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return ``(B, A, n_tokens)`` logits at the answer's positions, and ``(B, A)`` answer ids padded with -100."""
        model_inputs, module = {name: inputs[name] for name in ("input_ids", "attention_mask")}, owner(model)
        real = model_inputs["attention_mask"]
        if _is_encoder_decoder(module):
            answer_ids = torch.zeros_like(real[:, :1]) if held is None else held
            logits = find_tensor(self.call_model(model, {**model_inputs, "labels": answer_ids.contiguous()}))
            return logits, answer_ids.to(logits.device)
        # Concept examples have no answer. Any target will do, since only a layer's activations are read.
        answer_ids = torch.where(real.cumsum(1) < real.sum(1, True), IGNORED, 0) if held is None else held
        positions = (answer_ids < 0).byte().argsort(dim=1, stable=True)[:, : int((answer_ids >= 0).sum(1).max())]
        rows, was_sliced = torch.arange(len(positions), device=positions.device)[:, None], []

        def only_the_answer(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            """Slice the hidden states, so that the LM head computes logits only at the answer's positions."""
            was_sliced.append(len(args) == 1 and args[0].shape[:-1] == real.shape)
            return (args[0][rows.to(args[0].device), positions.to(args[0].device)],) if was_sliced[-1] else None

        head = getattr(language_model(module), "get_output_embeddings", lambda: None)()
        with nullcontext() if head is None else head.register_forward_pre_hook(only_the_answer):
            logits = find_tensor(self.call_model(model, model_inputs))
        if logits.ndim != 3 or logits.shape[:2] != (positions if any(was_sliced) else real).shape:
            raise ValueError(f"`Answer` needs logits of shape (B, T, n_tokens) for T tokens, got {describe(logits)}.")
        logits = logits if any(was_sliced) else logits[rows.to(logits.device), positions.to(logits.device)]
        return logits, answer_ids.gather(1, positions).to(logits.device)

    def _first_token_logits(self, batch: Batch, model: BoundModel) -> tuple[Tensor, Tensor]:
        """Return the logits after the shortest prompt, computed with and without the answer and padding after it."""
        tokens, held = cast(dict[str, Tensor], batch.model_inputs), cast(Tensor, batch.held)
        is_seq2seq = _is_encoder_decoder(model.module)
        lengths = tokens["attention_mask"].sum(1) if is_seq2seq else (held >= 0).byte().argmax(1) + 1
        row = int(lengths.argmin())
        sample, answer = {name: x[row, None].clone() for name, x in tokens.items()}, held[row, None].clone()
        prompt_only = {name: sample[name][:, : int(lengths[row])] for name in ("input_ids", "attention_mask")}
        expected = find_tensor(model.outputs(prompt_only | {"labels": answer[:, :1]} if is_seq2seq else prompt_only))[
            0, -1
        ]
        with model.measuring(grad=False):
            return self._logits(model.model, sample, answer)[0][0, 0], expected


def _is_tokenized(inputs: object) -> bool:
    return isinstance(inputs, Mapping) and {"input_ids", "word_ids"} <= inputs.keys()


def _prompts(inputs: Mapping[str, Tensor]) -> list[TokenIds]:
    """Return each right-padded prompt's token ids without the padding."""
    lengths = inputs["attention_mask"].sum(1).tolist()
    return [row[:length] for row, length in zip(inputs["input_ids"].tolist(), lengths, strict=True)]


def _is_encoder_decoder(module: nn.Module) -> bool:
    return bool(getattr(getattr(language_model(module), "config", None), "is_encoder_decoder", False))


def _answers_apart(prompts: Tensor, answers: Sequence[TokenIds]) -> Tensor:
    """Return an encoder-decoder's answers as ``(B, A)`` token ids, padded with -100."""
    answer_ids = padded(answers, IGNORED, prompts.device)
    # Answers with the prompts' shape would be mistaken for a per-token input, and be trimmed and masked with them.
    return pad(answer_ids, (0, int(answer_ids.shape == prompts.shape)), value=IGNORED)


def _answers_appended(
    inputs: dict[str, Tensor], prompts: Sequence[TokenIds], answers: Sequence[TokenIds], filler: int
) -> tuple[dict[str, Tensor], Tensor]:
    """Append the answers to a causal model's prompts. Return its inputs, and the token that each position predicts.

    An answer's last token is only predicted, and so is not among the inputs.
    """
    device, pairs = inputs["input_ids"].device, list(zip(prompts, answers, strict=True))
    rows = {
        "input_ids": ([prompt + answer[:-1] for prompt, answer in pairs], filler),
        "attention_mask": ([[1] * (len(prompt) + len(answer) - 1) for prompt, answer in pairs], 0),
        "wanted": ([[IGNORED] * (len(prompt) - 1) + answer for prompt, answer in pairs], IGNORED),
    }
    columns = {name: (padded(lists, fill, device), fill) for name, (lists, fill) in rows.items()}
    columns["word_ids"] = inputs["word_ids"], -1
    width = max(x.shape[1] for x, _ in columns.values())
    tokens = {name: pad(x, (0, width - x.shape[1]), value=fill) for name, (x, fill) in columns.items()}
    return tokens, tokens.pop("wanted")

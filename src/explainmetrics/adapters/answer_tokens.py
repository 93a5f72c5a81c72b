"""The token ids of answers: those that the user gives, or the model's greedy ones."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from explainmetrics.data.batch import USUAL_ROWS
from explainmetrics.data.maps import in_runs
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.probing.vocabulary import language_model

TokenIds = list[int]

# In place of whatever the model's own generation config prefers.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
}


class AnswerIds(str):
    """An answer's token ids as one string, so that they are cut along with the prompts."""


def given_answers(tokenizer: Any, inputs: Mapping[str, Any], apart: bool) -> list[TokenIds]:
    """They stand ``apart`` from the prompts in an encoder-decoder."""
    if isinstance(inputs["answer"][0], AnswerIds):
        return list(map(json.loads, inputs["answer"]))
    if not all(inputs["answer"]):
        raise ValueError("An answer is empty, so it has no probability to explain. Leave that sample out.")
    if apart:
        return list(tokenizer(text_target=list(inputs["answer"]))["input_ids"])
    # Alone, an answer would get the space that some tokenizers put before any text.
    joined = [prompt + answer for prompt, answer in zip(inputs["prompt"], inputs["answer"], strict=True)]
    before, whole, alone = (
        tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        for texts in (inputs["prompt"], joined, inputs["answer"])
    )
    rows = zip(before, whole, alone, strict=True)
    return [both[len(first) :] if both[: len(first)] == first != both else own for first, both, own in rows]


def greedy_answers(
    tokenizer: Any, model: BoundModel, prompts: Sequence[TokenIds], max_new_tokens: int, apart: bool
) -> list[TokenIds]:
    writer = next((part for part in model.module.modules() if hasattr(part, "generate")), None)
    if writer is None or model.is_sharded:
        raise ValueError("The model has no `generate`, or is sharded. Give the answers, as the entry 'answer'.")
    filler, device, answers = tokenizer.pad_token_id or 0, device_of(model.module), []
    ends = writer.generation_config.eos_token_id  # type: ignore[union-attr]
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    for run in in_runs(len(prompts), model.batch_size or USUAL_ROWS):
        rows, side = prompts[run.start : run.stop], "right" if apart else "left"
        ids, real = padded(rows, filler, device, side), padded([[1] * len(x) for x in rows], 0, device, side)
        check_length(model.module, ids.shape[1] + (0 if apart else max_new_tokens))
        with model.measuring(grad=False):
            written = writer.generate(  # type: ignore[operator]
                input_ids=ids, attention_mask=real, max_new_tokens=max_new_tokens, pad_token_id=filler, **_GREEDY
            )
        for row in getattr(written, "sequences", written)[:, 1 if apart else ids.shape[1] :].tolist():
            end = next((place for place, token in enumerate(row) if token in ends), len(row))
            answers.append(row[: max(1, end + apart)])
    return answers


def padded(rows: Sequence[TokenIds], filler: int, device: torch.device | None, side: Any = "right") -> Tensor:
    tensors = [torch.tensor(row, device="cpu") for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side).to(device)


def check_length(module: nn.Module, length: int) -> None:
    limit = getattr(getattr(language_model(module), "config", None), "max_position_embeddings", None)
    if limit is not None and length > limit:
        raise ValueError(
            f"A prompt with its answer takes {length} tokens, and the model has {limit} positions. Shorten it: "
            "`Answer` cuts nothing, since that would change the question."
        )

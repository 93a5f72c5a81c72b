"""The token ids of answers: those that the user gives, or the model's greedy ones."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from explainmetrics.data.batch import DEFAULT_BATCH_SIZE
from explainmetrics.data.maps import chunk_ranges
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.probing.vocabulary import language_model

TokenIds = list[int]

# These override the model's own generation config.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "min_new_tokens": None,  # transformers warns about any number beside `min_length`
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
}


class AnswerIds(str):
    """An answer's token ids as a JSON string, so that batches slice them along with the prompt strings."""


def given_answers(tokenizer: Any, inputs: Mapping[str, Any], apart: bool) -> list[TokenIds]:
    """Return the token ids of the user's answers. ``apart`` is true for an encoder-decoder model."""
    if isinstance(inputs["answer"][0], AnswerIds):
        return list(map(json.loads, inputs["answer"]))
    if not all(inputs["answer"]):
        raise ValueError("An answer is empty, so it has no probability to explain. Leave that sample out.")
    if apart:
        return list(tokenizer(text_target=list(inputs["answer"]))["input_ids"])
    # Tokenize the answer after its prompt: alone, it would get the leading space that some tokenizers add.
    joined = [prompt + answer for prompt, answer in zip(inputs["prompt"], inputs["answer"], strict=True)]
    before, whole, alone = (
        tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        for texts in (inputs["prompt"], joined, inputs["answer"])
    )
    rows = zip(before, whole, alone, strict=True)
    return [
        joined_ids[len(prompt_ids) :] if joined_ids[: len(prompt_ids)] == prompt_ids != joined_ids else answer_ids
        for prompt_ids, joined_ids, answer_ids in rows
    ]


def greedy_answers(
    tokenizer: Any, model: BoundModel, prompts: Sequence[TokenIds], max_new_tokens: int, apart: bool
) -> list[TokenIds]:
    """Generate each prompt's answer greedily, and return its ids. ``apart`` is true for an encoder-decoder model."""
    generator = next((part for part in model.module.modules() if hasattr(part, "generate")), None)
    if generator is None or model.is_sharded:
        raise ValueError("The model has no `generate`, or is sharded. Give the answers, as the entry 'answer'.")
    pad_id, device, answers = tokenizer.pad_token_id or 0, device_of(model.module), []
    eos_ids = generator.generation_config.eos_token_id  # type: ignore[union-attr]
    eos_ids = {*(eos_ids if isinstance(eos_ids, list) else [eos_ids]), tokenizer.eos_token_id} - {None}
    for run in chunk_ranges(len(prompts), model.batch_size or DEFAULT_BATCH_SIZE):
        rows, side = prompts[run.start : run.stop], "right" if apart else "left"
        ids, real = padded(rows, pad_id, device, side), padded([[1] * len(x) for x in rows], 0, device, side)
        check_length(model.module, ids.shape[1] + (0 if apart else max_new_tokens))
        with model.measuring(grad=False):
            generated = generator.generate(  # type: ignore[operator]
                input_ids=ids, attention_mask=real, max_new_tokens=max_new_tokens, pad_token_id=pad_id, **_GREEDY
            )
        for row in getattr(generated, "sequences", generated)[:, 1 if apart else ids.shape[1] :].tolist():
            end = next((position for position, token in enumerate(row) if token in eos_ids), len(row))
            answers.append(row[: max(1, end + apart)])
    return answers


def padded(rows: Sequence[TokenIds], filler: int, device: torch.device | None, side: Any = "right") -> Tensor:
    """Pad lists of ids with ``filler`` into a ``(B, T)`` tensor."""
    tensors = [torch.tensor(row, device="cpu") for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side).to(device)


def check_length(module: nn.Module, length: int) -> None:
    """Raise if ``length`` exceeds the model's ``max_position_embeddings``."""
    limit = getattr(getattr(language_model(module), "config", None), "max_position_embeddings", None)
    if limit is not None and length > limit:
        raise ValueError(
            f"A prompt with its answer takes {length} tokens, and the model has {limit} positions. Shorten it: "
            "`Answer` cuts nothing, since that would change the question."
        )

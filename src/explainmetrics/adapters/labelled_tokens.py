"""Splitting a fine-tuning batch into prompts and answers.

Its ``labels`` are the answer's tokens, and -100 elsewhere.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explainmetrics.adapters.answer_tokens import AnswerIds, TokenIds, padded
from explainmetrics.adapters.prompts import tokens_of_ids
from explainmetrics.core.checks import describe
from explainmetrics.data.batch import Batch
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.labels import IGNORED


def has_labelled_tokens(batch: Batch) -> bool:
    return isinstance(batch.inputs, Mapping) and isinstance(batch.inputs.get("input_ids"), Tensor)


def split_prompts_and_answers(tokenizer: Any, batch: Batch, *, apart: bool) -> Batch:
    """Convert a fine-tuning batch to the form that ``Answer`` gives raw texts.

    ``apart`` is true for an encoder-decoder model.
    """
    inputs: Any = batch.inputs
    ids = inputs["input_ids"]
    # Concept examples are bare prompts, without labels.
    labels = torch.full_like(ids, IGNORED) if batch.labels is None else as_tensor(batch.labels, "labels")
    if labels.ndim != 2 or not (apart or labels.shape == ids.shape):
        raise ValueError(
            f"Beside `input_ids` of shape {tuple(ids.shape)}, `Answer` needs `labels` that hold each answer's tokens, "
            f"with -100 on the prompt and the padding; got {describe(labels)}. Or give it raw prompts."
        )
    if _is_packed(inputs):
        raise ValueError(
            "This batch packs several samples into a row, which `Answer` would read as one chat. Evaluate with a "
            "collator that pads, such as `DataCollatorForSeq2Seq`."
        )
    real = inputs.get("attention_mask", torch.ones_like(ids))
    rows = [_split(*row, apart=apart) for row in zip(ids.tolist(), real.tolist(), labels.tolist(), strict=True)]
    if not any(places for places, _ in rows):
        raise ValueError("`labels` mark whole texts as answers, so they have no prompt. Put -100 on the prompt.")
    stand_in = [int(row.argmax()) for row in real.int()]
    places, answers = zip(*(row if row[0] else ([n], []) for row, n in zip(rows, stand_in, strict=True)), strict=True)
    tokens = tokens_of_ids(
        tokenizer, [[row[n] for n in positions] for row, positions in zip(ids.tolist(), places, strict=True)]
    )
    texts, is_labelled = {"prompt": list(tokens.texts)}, batch.labels is not None
    if is_labelled:
        texts["answer"] = [AnswerIds(json.dumps(answer or [0])) for answer in answers]
    batch = replace(
        batch,
        inputs={**tokens.inputs, **texts},
        names=tuple(tokens.inputs),
        raw={"prompt": texts["prompt"]},
        labels=None,
        regions=_on_prompts(batch.regions, places, ids.shape),
        mask=(tokens.features,),
        special_tokens_mask=None,
    )
    return _counting_only(batch, [bool(answer) or not is_labelled for answer in answers])


def _is_packed(inputs: Mapping[str, Tensor]) -> bool:
    """Check for positions that start again among a row's real tokens."""
    if (positions := inputs.get("position_ids")) is None or positions.shape != inputs["input_ids"].shape:
        return False
    real = inputs.get("attention_mask", torch.ones_like(positions)) != 0
    return bool(((positions.diff() < 0) & real[:, 1:] & real[:, :-1]).any())


def _split(ids: TokenIds, real: TokenIds, labels: TokenIds, *, apart: bool) -> tuple[TokenIds, TokenIds]:
    """Return the prompt's positions and the answer's tokens. In a chat with several answers, the last is used."""
    places = [place for place, flag in enumerate(real) if flag]
    if apart:
        return places, [label for label in labels if label >= 0]
    end = max((number + 1 for number, place in enumerate(places) if labels[place] >= 0), default=0)
    start = max((number + 1 for number, place in enumerate(places[:end]) if labels[place] < 0), default=0)
    answer = [labels[place] for place in places[start:end]]
    if answer != [ids[place] for place in places[start:end]]:
        raise ValueError(
            "`labels` are not the `input_ids` at the same positions. Do not shift them: a causal model does that. An "
            "encoder-decoder needs `is_encoder_decoder` in its config."
        )
    return (places[:start] if answer else places), answer


def _on_prompts(regions: object, places: Sequence[TokenIds], shape: torch.Size) -> Tensor | None:
    """Select the prompts' positions from a per-token ``regions`` mask."""
    if regions is None:
        return None
    if not isinstance(regions, Tensor) or regions.shape != shape:
        raise ValueError(f"`regions` must flag each token, in the shape {tuple(shape)}; got {describe(regions)}.")
    return padded(
        [[row[n] for n in positions] for row, positions in zip(regions.long().tolist(), places, strict=True)], 0, None
    )


def _counting_only(batch: Batch, has_answer: list[bool]) -> Batch:
    """Move rows that lost their answer or prompt to truncation to the end of the batch, where they do not count."""
    size = len(has_answer)
    counted = [row for row in range(size)[batch.real] if has_answer[row]]
    return batch if len(counted) == len(range(size)[batch.real]) else batch.counting_only(counted, size)

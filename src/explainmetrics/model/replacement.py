"""The default value of a removed feature. For a token, that value must not affect the rest of its text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from explainmetrics.data.nested import tensors_in, with_tensors
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.layout import Layout
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.input_roles import InputRole

_NEGLIGIBLE_SHARE = 0.01  # of the change that a comparable edit makes


def default_fill(model: BoundModel, found: Pass, role: InputRole, roles: Sequence[InputRole], option: str) -> int:
    """Return the value that replaces a removed feature of this input.

    That is 0, except for token ids: their padding id if that is harmless, and otherwise the tokenizer's blank token.

    ``option`` is the snippet with which the error shows how to pass an id.
    """
    if not role.is_ids or role.is_float:
        return 0
    vocabulary, layout = found.facts.vocabulary, _layout(found, role)
    is_text = vocabulary.applies_to(role, found.facts.roles)
    if role.padding_idx is None:
        # Ids next to float features are a table's category codes. Other ids are tokens, for which 0 is a real word.
        if any(other.is_float for other in roles) and not layout.padding and "input_ids" not in role.names:
            return 0
        problem = "no `padding_idx` says what a removed token becomes"
    elif is_text and role.padding_idx in vocabulary.ends:
        problem = "their padding id also ends a text, so it cannot stand for a removed token"
    elif _moves_other_tokens(model, found, role, layout):
        problem = "counts its positions by their padding id, which would move or cut the tokens after a removed one"
    else:
        return role.padding_idx
    if is_text and vocabulary.blank is not None:
        return vocabulary.blank
    raise ValueError(
        f"The model reads {role.what} as token ids, and {problem}. Pass `forward=Tokenized(tokenizer)`, or the id to "
        f"use, as in `{option}`."
    )


def _layout(found: Pass, role: InputRole) -> Layout:
    """Return the input's layout by the model's own mask, since the user's ``mask`` may be for several inputs."""
    return replace(found, batch=found.batch.masked(None)).layouts([role.position])[0]


def _moves_other_tokens(model: BoundModel, found: Pass, role: InputRole, layout: Layout) -> bool:
    """Check whether the padding id in the middle of a text shifts or hides the tokens after it."""
    if role.padding_idx not in role.compared_with:
        return False
    if "attention_mask" in found.batch.names:  # it has a mask, so it must look for the padding id to count positions
        return True
    return bool(
        model.once(found.batch, ("gap", role.position), partial(_padding_token_shifts_text, model, found, role, layout))
    )


def _padding_token_shifts_text(model: BoundModel, found: Pass, role: InputRole, layout: Layout) -> bool | None:
    """Put a padding token into a text, and check whether it shifts later positions or hides the last token.

    It shifts them if swapping two tokens changes the output, but moving the gap does not. Return None if this batch
    cannot tell.
    """
    batch, facts, ids = found.batch, found.facts, tensors_in(found.batch.inputs)[role.position]
    if ids.ndim != 2 or facts.batching != "any" or not batch.size or role.padding_idx is None:
        return None
    real = ids != role.padding_idx
    for special in layout.special:
        real &= ~special
    row = int(real.sum(1).argmax())
    text, places = ids[row], real[row].nonzero()[:, 0].tolist()
    first, second, last = (places[:2] + places[-1:]) if len(places) > 2 else (0, 0, 0)
    if text[second] == text[last]:
        return None
    copies = batch.rows(torch.full((facts.size,), row, device="cpu"), batch.size).inputs
    score_fn = model.probe(batch).score_fn(facts, facts.size)

    def scores(changes: dict[int, Tensor | int]) -> Tensor:
        changed = text.clone()
        for place, token in changes.items():
            changed[place] = token
        return score_fn(with_tensors(copies, {role.position: changed.repeat(facts.size, 1)}))[0]

    def is_negligible(change: Tensor, reference: Tensor) -> bool:
        rounding = 8 * max(torch.finfo(x).eps for x in (gapped.dtype, facts.coarsest)) * gapped.abs().max()
        return bool(reference.abs().max() > rounding + change.abs().max() / _NEGLIGIBLE_SHARE)

    gap: dict[int, Tensor | int] = {first: role.padding_idx}
    gapped = scores(gap)
    moved, swapped = {first: text[second], second: gap[first]}, {**gap, second: text[last], last: text[second]}
    if is_negligible(scores(moved) - gapped, scores(swapped) - gapped):
        return True
    return is_negligible(scores({**gap, last: text[second]}) - gapped, scores({last: text[second]}) - scores({}))

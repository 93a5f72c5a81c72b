"""Which of a table's columns each embedding looks up. A pass with one column changed at a time shows it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.swallowed_errors import suppress_model_errors
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in, with_tensors
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.modes import PASS_LOCK
from explainmetrics.model.execution.parts import Parts, has_any
from explainmetrics.model.probing.input_roles import InputRole

_MOST_COLUMNS = 4096


class Lookup(NamedTuple):
    """In the pass's ``call`` of an embedding, a sample's ids at ``places`` come from ``columns`` of an input."""

    call: int
    position: int
    places: list[int]
    columns: list[int]


class _Findings(NamedTuple):
    lookups: list[Lookup]
    error: Exception | None = None


def find_lookups(model: BoundModel, batch: Batch, roles: Sequence[InputRole]) -> list[Lookup]:
    """Return the embeddings that look up columns of these inputs.

    The list is empty for token ids, which are explained at a layer, and if some integer column has no embedding.
    """
    return list(_cached_findings(model, batch, roles).lookups)


def lookup_error(model: BoundModel, batch: Batch, roles: Sequence[InputRole]) -> Exception | None:
    """Return the error with which the model has rejected the search for its lookups, if it has."""
    return _cached_findings(model, batch, roles).error


def _cached_findings(model: BoundModel, batch: Batch, roles: Sequence[InputRole]) -> _Findings:
    key = "lookups", *(role.position for role in roles)
    return model.once(batch, key, partial(_search, model, batch, roles)) or _Findings([])


def _search(model: BoundModel, batch: Batch, roles: Sequence[InputRole]) -> _Findings:
    facts, inputs = model.facts(batch), tensors_in(batch.inputs)
    if facts.batching != "any" or not batch.size or not has_any(Parts.of(model.module).modules, nn.Embedding):
        return _Findings([])
    sites = [facts.sites[role.position] for role in roles]
    tables = [x for x, site in zip(roles, sites, strict=True) if site.ndim <= 2 and site.sample_axes[:1] == [0]]
    tables = [x for x in tables if x.is_float or not (facts.sites[x.position].masks or "input_ids" in x.names)]
    found = []
    with suppress_model_errors("Finding the embedded columns") as errors:
        found = [x for role in tables for x in _by_experiment(model, batch, role.position)]
    placed = {(x.position, column) for x in found for column in x.columns}
    integers = {(x.position, n) for x in roles if not x.is_float for n in range(inputs[x.position][0].numel())}
    are_tokens = len(found) == len(roles) == 1 and not roles[0].is_float
    return _Findings(found if integers <= placed and not are_tokens else [], *errors)


def _by_experiment(model: BoundModel, batch: Batch, position: int) -> Iterator[Lookup]:
    """Row 0 is all zeros, and each later row has a 1 in one column. Those are codes of any category."""
    x = tensors_in(batch.inputs)[position]
    width = x[0].numel()
    if width > _MOST_COLUMNS:
        return
    rows = torch.eye(width + 1, device=x.device)[:, 1:].to(x.dtype).reshape(-1, *x.shape[1:])
    pieces = [_ids_of(model, batch, position, piece) for piece in rows.split(model.batch_size or len(rows))]
    for call, parts in enumerate(zip(*pieces, strict=True)):
        if all(part is not None for part in parts):
            ids = torch.cat(parts)
            moved = ids[1:] != ids[0]
            if moved.any() and (moved.sum(0) <= 1).all():  # a crossing of two columns belongs to neither
                columns, places = moved.nonzero().T.tolist()
                yield Lookup(call, position, places, columns)


def _ids_of(model: BoundModel, batch: Batch, position: int, rows: Tensor) -> list[Tensor | None]:
    """What each call of an embedding gets, as a row per sample; None for a call without one."""
    facts, seen, size = model.facts(batch), list[Tensor](), max(2, len(rows))
    assert batch.size is not None
    copies = batch.rows(torch.zeros(size, dtype=torch.long, device="cpu"), batch.size).inputs
    with PASS_LOCK, _noting_ids(model.module, seen):
        model.probe(batch).score_fn(facts, size)(with_tensors(copies, {position: rows.expand(size, *rows.shape[1:])}))
    return [ids.reshape(size, -1)[: len(rows)] if ids.shape[:1] == (size,) else None for ids in seen]


@contextmanager
def _noting_ids(module: nn.Module, seen: list[Tensor]) -> Iterator[None]:
    def note(embedding: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        seen.append(args[0].clone())
        return (torch.zeros_like(args[0]),)  # which every table has

    with ExitStack() as stack:
        for part in module.modules():
            if isinstance(part, nn.Embedding):
                stack.enter_context(part.register_forward_pre_hook(note))
        yield

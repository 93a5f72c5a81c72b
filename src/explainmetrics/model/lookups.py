"""Finding which columns of a tabular input each embedding looks up, by changing one column at a time."""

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
    """The columns that one embedding call looks up.

    In the embedding call number ``call``, a sample's ids at ``places`` come from ``columns`` of input ``position``.
    """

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
    """Return the error that the model raised during the search for its lookups, or None."""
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
    lookups = []
    with suppress_model_errors("Finding the embedded columns") as errors:
        lookups = [x for role in tables for x in _by_experiment(model, batch, role.position)]
    embedded_columns = {(x.position, column) for x in lookups for column in x.columns}
    integer_columns = {(x.position, n) for x in roles if not x.is_float for n in range(inputs[x.position][0].numel())}
    # A model whose only input is integers that go into one embedding call reads text.
    are_tokens = len(lookups) == len(roles) == 1 and not roles[0].is_float
    return _Findings(lookups if integer_columns <= embedded_columns and not are_tokens else [], *errors)


def _by_experiment(model: BoundModel, batch: Batch, position: int) -> Iterator[Lookup]:
    """Yield the lookups of one input, by watching which ids change with each column.

    Row 0 is all zeros, and each later row has a 1 in one column, since 0 and 1 are valid codes for any category.
    """
    x = tensors_in(batch.inputs)[position]
    width = x[0].numel()
    if width > _MOST_COLUMNS:
        return
    rows = torch.eye(width + 1, device=x.device)[:, 1:].to(x.dtype).reshape(-1, *x.shape[1:])
    pieces = [_embedding_ids(model, batch, position, piece) for piece in rows.split(model.batch_size or len(rows))]
    for call, parts in enumerate(zip(*pieces, strict=True)):
        if all(part is not None for part in parts):
            ids = torch.cat(parts)
            changed = ids[1:] != ids[0]
            if changed.any() and (changed.sum(0) <= 1).all():  # an id that depends on two columns belongs to neither
                columns, places = changed.nonzero().T.tolist()
                yield Lookup(call, position, places, columns)


def _embedding_ids(model: BoundModel, batch: Batch, position: int, rows: Tensor) -> list[Tensor | None]:
    """Run ``rows`` as one input, and return each embedding call's ids as ``(len(rows), n_ids)``.

    A call whose ids have no row per sample gives None.
    """
    facts, recorded_ids, size = model.facts(batch), list[Tensor](), max(2, len(rows))
    assert batch.size is not None
    copies = batch.rows(torch.zeros(size, dtype=torch.long, device="cpu"), batch.size).inputs
    with PASS_LOCK, _recording_ids(model.module, recorded_ids):
        model.probe(batch).score_fn(facts, size)(with_tensors(copies, {position: rows.expand(size, *rows.shape[1:])}))
    return [ids.reshape(size, -1)[: len(rows)] if ids.shape[:1] == (size,) else None for ids in recorded_ids]


@contextmanager
def _recording_ids(module: nn.Module, recorded_ids: list[Tensor]) -> Iterator[None]:
    """Append the ids of each embedding call to ``recorded_ids``, and look up id 0 in their place."""

    def record_ids(embedding: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        recorded_ids.append(args[0].clone())
        return (torch.zeros_like(args[0]),)  # a valid id in every embedding

    with ExitStack() as stack:
        for part in module.modules():
            if isinstance(part, nn.Embedding):
                stack.enter_context(part.register_forward_pre_hook(record_ids))
        yield

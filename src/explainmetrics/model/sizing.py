"""Choosing how many rows go into one pass, and splitting batches to fit."""

from collections.abc import Iterable
from functools import partial

import torch

from explainmetrics.core.memory import free_bytes
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.probing.experiments import output_depends_on_batch

# Target element counts for a pass that we stack: all activations, and the largest one, which should fit a CPU's cache.
_ON_CPU, _ON_DEVICE = (2**25, 2**19), (2**28, 2**26)
# The user's own batch is split if the activations of its pass have more elements than this.
_MOST_ON_CPU, _MOST_ON_DEVICE = 2**27, 2**30
_BYTES_PER_ELEMENT = 16  # an activation and its gradient in float32, in half of the free memory


def rows_that_fit(model: BoundModel, batch: Batch, *, keeps_graph: bool = True) -> int:
    """Return how many rows like this batch's one pass should take, or 0 if rows must stay in their own batch."""
    facts, inputs = model.facts(batch), tensors_in(batch.inputs)
    if (work := facts.work) is None or not batch.size or model.keeps_state:
        return 0
    total, largest = _ON_CPU if inputs[0].device.type == "cpu" else _ON_DEVICE
    largest = max(largest, work.weights // 4)  # weights too large for the CPU cache need more rows to pay off
    if not keeps_graph:  # only the largest activation takes memory
        total = max(total, 4 * work.weights)
    rows = int(min(total / work.total, largest / work.largest) / work.growth(inputs, batch.size))
    rows = min(rows, model.batch_size or rows)
    will_regroup = rows > 1 and (rows >= 2 * min(batch.size, 32) or "attention_mask" in batch.names)
    if will_regroup and model.once(batch, "depends on the batch", partial(_depends_on_batch, model, batch)):
        model.forbid_regrouping(batch)
        return 0
    return rows


def _depends_on_batch(model: BoundModel, batch: Batch) -> bool | None:
    """Check whether a sample's output depends on its batch. Return None if a batch of one sample cannot tell."""
    facts = model.facts(batch)
    floats = [role.position for role in facts.roles if role.role == "feature" and role.is_float and not role.is_ids]
    depends = output_depends_on_batch(model.probe(batch).score_fn(facts, 2), batch, floats)
    return None if batch.size == 1 and not depends else depends


def check_first_dim_is_samples(model: BoundModel, batch: Batch) -> None:
    """Raise if we have split in-memory data along its first dimension, and the model finds its samples elsewhere."""
    if batch.whole is not None and model.facts(model.prepare(batch)).batching == "whole":
        raise ValueError(
            f"The model gives no output for each of {batch.size} rows, so the first dimension of `data` is not its "
            "batch dimension, and it cannot be split there. Pass it as a list of one batch, `[data]`, or put the "
            "samples first and transpose them in `forward`."
        )


def split_by_batch_size(model: BoundModel, batch: Batch) -> Iterable[Batch]:
    """Split the batch into pieces of at most ``model.batch_size`` rows, unless the model takes only whole batches."""
    batch = batch if model.adapter is None else model.prepare(batch)
    size, limit = batch.size, model.batch_size
    if size is None or limit is None or size <= limit or model.facts(batch).batching != "any":
        return [batch]
    return _split(batch, size, limit)


def split_by_memory(model: BoundModel, batch: Batch) -> Iterable[Batch]:
    """Split a batch that was sized for a pass without gradients into pieces whose graphs fit into memory."""
    inputs, size = tensors_in(batch.inputs), batch.size
    if not size or size == 1 or not (model.layers or any(x.is_floating_point() for x in inputs)):
        return [batch]
    facts = model.facts(batch)
    if facts.footprint is None or facts.batching != "any" or facts.interacts:
        return [batch]
    elements_per_row = facts.footprint.total * facts.footprint.growth(inputs, size)
    if elements_per_row * size <= _ON_CPU[0]:  # small enough to skip the slow query of free memory
        return [batch]
    device = inputs[0].device
    rows = max(2, int((_MOST_ON_CPU if device.type == "cpu" else _MOST_ON_DEVICE) / elements_per_row))
    rows = max(1, min(rows, int(free_bytes(device) / _BYTES_PER_ELEMENT / elements_per_row)))
    return [batch] if size <= rows else _split(batch, size, rows)


def split_to_fixed_size(model: BoundModel, batch: Batch) -> Iterable[Batch]:
    """Split the batch for a model that takes only one batch size. Repeated rows fill the last piece."""
    facts, size = model.facts(batch), batch.size
    if size is None or size == facts.size or facts.batching != "fixed":
        return [batch]
    runs = torch.arange(size).split(facts.size)
    return batch.pieces([rows[torch.arange(facts.size) % len(rows)] for rows in runs], size)


def _split(batch: Batch, size: int, limit: int) -> Iterable[Batch]:
    runs = torch.arange(size).split(limit)
    # Many models squeeze a batch of one, so a lone row is repeated.
    return batch.pieces([rows.repeat(2) if len(rows) == 1 < limit else rows for rows in runs], size)

"""A study on one set of weights: fit the CAVs, then stream samples past them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from explainmetrics.concepts.examples.activations import Activations, collect
from explainmetrics.concepts.examples.pooling import pool_positions
from explainmetrics.concepts.examples.sets import ExampleSet
from explainmetrics.concepts.study.directions import Fitted, Given, Totals
from explainmetrics.concepts.study.options import Study
from explainmetrics.concepts.study.report import TCAVReport
from explainmetrics.concepts.study.summary import summarise
from explainmetrics.core.labels import check_labels, membership, read_labels
from explainmetrics.core.randomness import keep_random_state
from explainmetrics.core.runtime import Host
from explainmetrics.model.access import tapped_pass
from explainmetrics.model.gradients import class_gradients
from explainmetrics.model.inputs import Batch, batch_size, describe, take, to_model
from explainmetrics.model.layers import find_layers
from explainmetrics.model.modes import device_of, is_sharded
from explainmetrics.model.outputs import class_logits, logits

Stream = dict[str, Totals]  # by layer


class Evaluation:
    """Both :func:`run_tcav` and the callback drive this. Every rank of ``host`` must build and report it."""

    def __init__(self, study: Study, model: nn.Module, host: Host) -> None:
        self._study, self._model, self._host = study, model, host
        self._layers = find_layers(model, study.layers)
        if len(self._layers) < len(study.layers):
            raise ValueError(f"`layer` names a layer twice: {list(self._layers)}. List each once.")
        self._device, self._sharded = device_of(model) or torch.device("cpu"), is_sharded(model)
        self._ran = False
        self._directions: Mapping[str, Given | Fitted]
        with torch.inference_mode(False), torch.no_grad():
            if study.cavs:
                given = zip(self._layers, study.cavs, strict=True)
                self._directions = {layer: Given(cavs.to(self._device)) for layer, (_, cavs) in given}
            else:
                self._directions = self._fit()

    def _fit(self) -> dict[str, Fitted]:
        study, names = self._study, self._study.names[0]
        # A sharded model needs every rank in every pass.
        host = replace(self._host, rank=0, world_size=1) if self._sharded else self._host
        # Each target's summed gradient is int64, with a default, and copies from every rank when it syncs.
        copies = 2 if self._host.world_size == 1 else 4 + 2 * self._host.world_size
        # Then come each concept's CAV, and the working copies of a batch's gradients.
        spare_rows = 2 * copies * len(study.targets) + 2 * len(names) + 6 * study.batch_size
        sets = collect(study.sets, self._activate, host, self._device, spare_rows=spare_rows)
        shuffles = study.num_runs if study.test == "ttest" else 0
        fitted = {}
        for layer in self._layers:
            blocks = [activations.pop(layer) for activations in sets]
            negatives = blocks.pop() if len(blocks) > len(names) else None
            concepts = dict(zip(names, blocks, strict=True))
            fitted[layer] = Fitted(concepts, negatives, study.solver, study.seed, study.num_runs, shuffles)
        return fitted

    def _activate(self, examples: ExampleSet, first: int, step: int) -> Iterator[tuple[int, Activations]]:
        study, model = self._study, self._model

        def read(batch: Any) -> Batch:
            with keep_random_state(self._device):  # the user's hooks may draw on the device
                return examples.read(batch, self._host, study.unpack, study.mask)

        for number, batch in examples.batches(first, step, study.seed, read):
            inputs = to_model(batch.inputs, model)
            run = tapped_pass(model, self._layers, inputs, study.forward, grad=False, stop_early=not self._sharded)
            try:
                with self._host.precision(), run as (_, taps):
                    pooled = self._pool(taps.activations, batch.mask, gradient=False)
            except (TypeError, LookupError) as error:
                raise TypeError(
                    f"{examples.what} reached the model as {describe(inputs)}, and failed: {error}. "
                    "Its examples need the structure of the evaluated inputs."
                ) from error
            for layer, values in pooled.items():
                if batch_size(inputs) not in (None, len(values)):
                    raise ValueError(
                        f"Layer {layer!r} gives {len(values)} rows for {batch_size(inputs)} examples. "
                        "Choose a layer whose first axis is the batch."
                    )
            yield number, pooled

    def _pool(self, found: Activations, mask: Tensor | None, *, gradient: bool) -> Activations:
        pool, axis = self._study.pool, self._study.channel_dim
        return {
            name: pool_positions(found[name], pool, self._model, layer, mask, axis, gradient=gradient)
            for name, layer in self._layers.items()
        }

    def stream(self) -> Stream:
        """Empty totals for one source of samples."""
        with torch.inference_mode(False):
            targets = len(self._study.targets)
            return {layer: Totals(targets, found).to(self._device) for layer, found in self._directions.items()}

    def update(self, stream: Stream, batch: Batch, real: slice = slice(None)) -> None:
        """Score a batch's ``real`` rows, in one forward and one backward pass if none has several targets."""
        inputs, mask, classes = batch.inputs, batch.mask, self._study.classes
        size = batch_size(inputs)
        if size == 0:
            return
        if classes is not None and batch.labels is None and self._study.unpack is None:
            _check_unlabelled(inputs)
        labels = None if classes is None or batch.labels is None else read_labels(batch.labels)
        members = None
        if classes is not None and labels is not None:
            members = _only(membership(labels, classes).to(self._device), real)
        if members is not None and size == len(members) and not self._sharded:
            # Skip samples outside the targets. A first batch runs anyway, to show that the set-up makes sense.
            if not (count := int(members.any(1).sum())) and self._ran:
                return
            # At least two rows, since many models squeeze away a batch axis of one.
            rows = members.any(1).byte().argsort(descending=True, stable=True)[: max(2, count)].cpu()
            inputs, mask, members = take((inputs, mask, members), rows, size)
        self._ran = True
        run = tapped_pass(self._model, self._layers, inputs, self._study.forward, grad=True, keep=False)
        with self._host.precision(), run as (outputs, taps):
            table = self._target_columns(logits(outputs, batch_size(inputs)), labels)
            if members is None:
                members = _only(torch.ones_like(table, dtype=torch.bool), real)
            if len(members) != len(table):
                raise ValueError(f"Got {len(members)} `labels` for {len(table)} samples: give one each.")
            for targets, gradients in class_gradients(table, members, taps.zeros, sharded=self._sharded):
                for layer, pooled in self._pool(gradients, mask, gradient=True).items():
                    stream[layer].update(layer, self._directions[layer], targets, pooled)

    def _target_columns(self, table: Tensor, labels: Tensor | None) -> Tensor:
        classes, width = self._study.classes, table.shape[1]
        if classes is None:
            if width != 1:
                raise ValueError(
                    f"The model has {width} outputs, and `targets=None` is for a single one. "
                    f"Name the classes to score, as in `targets=range({width})`."
                )
            return table
        if width == 1 and labels is None:
            raise ValueError("Without labels, a single output has no classes. Pass `targets=None`.")
        table = class_logits(table)
        if max(classes) >= table.shape[1]:
            raise ValueError(f"`targets` holds {max(classes)}, out of range for {table.shape[1]} classes.")
        if labels is not None:
            check_labels(labels, table.shape[1])
        return table[:, classes]

    def report(self, stream: Stream) -> TCAVReport:
        with torch.inference_mode(False):
            if self._host.world_size > 1:
                for totals in stream.values():
                    totals.sync()
            return summarise(self._study, self._directions, stream)


def _only(members: Tensor, rows: slice) -> Tensor:
    kept = torch.zeros_like(members)
    kept[rows] = members[rows]
    return kept


def _check_unlabelled(inputs: Any) -> None:
    """Labels under a key that we do not know would make every sample count for every target."""
    for key, value in inputs.items() if isinstance(inputs, Mapping) else ():
        if isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point():
            raise ValueError(
                f"The batch has no 'labels', but {key!r} may be them. Pass `unpack=lambda batch: (inputs, labels)`, "
                "with `None` for labels to score every sample for every target."
            )

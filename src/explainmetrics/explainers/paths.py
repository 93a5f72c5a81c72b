"""Gradients along the path from 0 to the inputs, on which a table's categorical columns are their embeddings."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from explainmetrics.core.checks import float_dtype
from explainmetrics.data.labels import indices_on
from explainmetrics.data.nested import tensors_in, with_tensors
from explainmetrics.explainers.base import Explanation, Request
from explainmetrics.model.execution.gradients import Variable
from explainmetrics.model.execution.modes import PASS_LOCK, differentiable_embeddings
from explainmetrics.model.lookups import Lookup
from explainmetrics.model.training import check_trains


def along_path(
    request: Request, lookups: Sequence[Lookup], *, times_input: bool, path: Sequence[tuple[float, float]] = ((1, 1),)
) -> Explanation:
    """``path`` has the shares of the numbers and the embeddings at which gradients are taken, each with its weight.

    An embedded column gets the sum over its embedding.
    """
    if len(path) > 1:
        request = replace(request, batch=replace(request.batch, classes=request.classes))
    totals: dict[int, Tensor] = {}
    for share, weight in path:
        classes, found = _at_share(request, lookups, share, times_input)
        totals = {position: weight * x + totals.get(position, 0) for position, x in found.items()}
    return replace(request, batch=replace(request.batch, classes=classes)).answer(*totals.values())


def _at_share(
    request: Request, lookups: Sequence[Lookup], share: float, times_input: bool
) -> tuple[Tensor, dict[int, Tensor]]:
    model, inputs, calls = request.model, tensors_in(request.batch.inputs), list[Tensor]()
    numbers = {role.position: inputs[role.position] * share for role in request.roles if role.is_float}
    for lookup in (x for x in lookups if x.position in numbers):  # codes among the numbers stay codes
        _flat(numbers[lookup.position])[:, lookup.columns] = _flat(inputs[lookup.position])[:, lookup.columns]

    def scaled(ids: Tensor, output: Tensor) -> Tensor | None:
        calls.append(output)
        return output * share if any(x.call == len(calls) - 1 for x in lookups) else None

    batch, facts = (
        replace(request.batch, inputs=with_tensors(request.batch.inputs, numbers)),
        model.facts(request.batch),
    )
    sites = [position for position in numbers if facts.sites[position].has_gradient or not lookups]
    model.facts(batch)  # whose experiments must not meet the hooks
    if sites:
        check_trains(model, batch, sites, with_values=False)
    with (
        PASS_LOCK,
        differentiable_embeddings(model.module, scaled),
        model.differentiate(batch, sites) as (found, slopes),
    ):
        slopes.variables = [*slopes.variables, *(Variable("an embedding", calls[x.call], 0) for x in lookups)]
        classes = model.classes(found)
        gradients = slopes.of_columns(found.scores.per_class(), classes.clamp(min=0))

    def valued(gradient: Tensor, values: Tensor) -> Tensor:
        return gradient * (values if model.trains else values.detach()) if times_input else gradient.abs()

    maps = {x.position: torch.zeros_like(inputs[x.position], dtype=float_dtype(*gradients)) for x in request.roles}
    for position, gradient in zip(sites, gradients, strict=False):
        maps[position] += valued(gradient, inputs[position])
    for lookup, gradient in zip(lookups, gradients[len(sites) :], strict=True):
        values = _flat(valued(gradient / share, calls[lookup.call]).sum(-1))[:, lookup.places]
        _flat(maps[lookup.position]).index_add_(1, indices_on(values.device, tuple(lookup.columns)), values)
    return classes, maps


def _flat(values: Tensor) -> Tensor:
    return values[:, None] if values.ndim == 1 else values.flatten(1)

"""Gradients along the straight path from 0 to the inputs. Categorical columns follow it in embedding space."""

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
    """Return the weighted sum of the attributions at several points between 0 and the inputs.

    ``path`` holds ``(fraction, weight)`` pairs. The fraction scales the numeric inputs and the embeddings. An embedded
    column's attribution is the sum over its embedding dimension.
    """
    if len(path) > 1:
        request = replace(request, batch=replace(request.batch, classes=request.classes))
    totals: dict[int, Tensor] = {}
    for fraction, weight in path:
        classes, attributions = _at_fraction(request, lookups, fraction, times_input)
        totals = {position: weight * x + totals.get(position, 0) for position, x in attributions.items()}
    return replace(request, batch=replace(request.batch, classes=classes)).answer(*totals.values())


def _at_fraction(
    request: Request, lookups: Sequence[Lookup], fraction: float, times_input: bool
) -> tuple[Tensor, dict[int, Tensor]]:
    """Return the explained classes, and the attributions by input index, at one point of the path."""
    model, inputs, embeddings = request.model, tensors_in(request.batch.inputs), list[Tensor]()
    scaled_inputs = {role.position: inputs[role.position] * fraction for role in request.roles if role.is_float}
    for lookup in (x for x in lookups if x.position in scaled_inputs):  # category codes in a float input are not scaled
        _flat(scaled_inputs[lookup.position])[:, lookup.columns] = _flat(inputs[lookup.position])[:, lookup.columns]

    def scale_embedding(ids: Tensor, output: Tensor) -> Tensor | None:
        embeddings.append(output)
        return output * fraction if any(x.call == len(embeddings) - 1 for x in lookups) else None

    batch, facts = (
        replace(request.batch, inputs=with_tensors(request.batch.inputs, scaled_inputs)),
        model.facts(request.batch),
    )
    sites = [position for position in scaled_inputs if facts.sites[position].has_gradient or not lookups]
    model.facts(batch)  # probe now, so that the probe's passes do not trigger the hooks below
    if sites:
        check_trains(model, batch, sites, with_values=False)
    with (
        PASS_LOCK,
        differentiable_embeddings(model.module, scale_embedding),
        model.differentiate(batch, sites) as (forward_pass, differentiator),
    ):
        differentiator.variables = [
            *differentiator.variables,
            *(Variable("an embedding", embeddings[x.call], 0) for x in lookups),
        ]
        classes = model.classes(forward_pass)
        gradients = differentiator.of_columns(forward_pass.scores.per_class(), classes.clamp(min=0))

    def attribution(gradient: Tensor, values: Tensor) -> Tensor:
        return gradient * (values if model.trains else values.detach()) if times_input else gradient.abs()

    maps = {x.position: torch.zeros_like(inputs[x.position], dtype=float_dtype(*gradients)) for x in request.roles}
    for position, gradient in zip(sites, gradients, strict=False):
        maps[position] += attribution(gradient, inputs[position])
    for lookup, gradient in zip(lookups, gradients[len(sites) :], strict=True):
        values = _flat(attribution(gradient / fraction, embeddings[lookup.call]).sum(-1))[:, lookup.places]
        _flat(maps[lookup.position]).index_add_(1, indices_on(values.device, tuple(lookup.columns)), values)
    return classes, maps


def _flat(values: Tensor) -> Tensor:
    return values[:, None] if values.ndim == 1 else values.flatten(1)

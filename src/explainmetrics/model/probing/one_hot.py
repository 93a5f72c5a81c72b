"""Inputs that are one-hot along a dimension, such as DNA. That dimension holds one feature's channels."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from explainmetrics.model.probing.model_facts import ModelFacts

_FEWEST_POSITIONS = 8
_MOSTLY = 0.9  # of one sample's positions; the others may be unknown symbols or padding


def with_one_hot_channels(facts: ModelFacts, inputs: Sequence[Tensor]) -> ModelFacts:
    """Return the facts, in which each one-hot input is averaged over its one-hot dimension."""
    sites = dict(facts.sites)
    for role in facts.roles:
        x, site = inputs[role.position], sites[role.position]
        may_be_one_hot = role.role == "feature" and not role.is_ids and site.sample_axes == [0]
        if may_be_one_hot and len(axes := _one_hot_axes(x)) == 1:
            channels = axes[0] if site.channels is None else site.channels
            sites[role.position] = replace(site, averaged=axes[0], channels=channels)
    return replace(facts, sites=sites)


def _one_hot_axes(x: Tensor) -> list[int]:
    if x.ndim < 3 or not x.numel() or x.is_complex() or x.is_sparse or x.amin() != 0 or x.amax() != 1:
        return []
    axes = []
    for axis in range(1, x.ndim):
        vectors = x.detach().movedim(axis, -1).flatten(1, -2).float()
        is_one_hot = ((vectors == 1).sum(2) == 1).float().mean(1).amax() >= _MOSTLY
        if vectors.shape[1] >= _FEWEST_POSITIONS and x.shape[axis] > 1 and is_one_hot and vectors.sum(2).amax() <= 1.01:
            axes.append(axis)
    return axes

"""SmoothGrad (Smilkov et al., 2017), whose noise depends on nothing but the sample and the seed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.checks import check_choice, check_repeats, float_dtype
from explainmetrics.core.draws import normal, seed_of, seeded
from explainmetrics.core.signatures import check_keywords
from explainmetrics.data.maps import chunk_ranges
from explainmetrics.data.nested import repeated, with_tensors
from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.explainers.pass_cache import GradientNeed, check_no_lookups, take_gradients
from explainmetrics.model.layout import Layout
from explainmetrics.model.sizing import rows_that_fit

_NOISE_LEVEL = 0.15  # the default standard deviation, as a fraction of a sample's range of values
# Captum's names, with their defaults. The last is ignored, since `batch_size` bounds our passes.
_OPTIONS = {"nt_samples": 20, "stdevs": None, "nt_type": "smoothgrad", "abs": True, "nt_samples_batch_size": 1}


class SmoothGrad(Explainer):
    """The mean saliency over noisy copies, or with ``nt_type`` its mean square or its variance."""

    scales_gradients = explains_rows_alone = is_differentiable = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        check_keywords(options, _OPTIONS, " for 'smoothgrad'", "For others, use Captum's `NoiseTunnel`.")
        chosen: dict[str, Any] = {**_OPTIONS, **options}
        check_choice("nt_type", chosen["nt_type"], ("smoothgrad", "smoothgrad_sq", "vargrad"))
        self._copies, self._stdevs = check_repeats("nt_samples", chosen["nt_samples"]), chosen["stdevs"]
        for stdev in self._stdevs if isinstance(self._stdevs, tuple) else [self._stdevs or 0]:
            if np.ndim(stdev) or not float(stdev) >= 0:
                raise ValueError(f"`stdevs` must be a number of 0 or more, or a tuple with one per input; got {stdev}.")
        self._kind, self._is_absolute = chosen["nt_type"], chosen["abs"]
        self.class_flip_changes = "nothing" if self._is_absolute else "signs"

    def explain(self, request: Request) -> Explanation:
        if request.model.layers:
            raise ValueError("The explainer 'smoothgrad' adds noise to float inputs, and takes no `layer`.")
        need, batch = GradientNeed((), request.features), replace(request.batch, classes=request.classes)
        sites, outline = need.sites(request.model, batch), request.outline
        check_no_lookups(request.model, batch, request.roles)
        stdevs = self._stdevs if isinstance(self._stdevs, tuple) else (self._stdevs,) * len(sites)
        if len(stdevs) != len(sites):
            raise ValueError(f"`stdevs` has {len(stdevs)} entries for {len(sites)} inputs: give one each.")
        inputs = list(map(_NoisyInput, map(outline.values, sites), request.layouts, stdevs))
        moments = [[torch.zeros_like(x.values, dtype=float_dtype(x.values)) for _ in range(2)] for x in inputs]
        copies_per_pass = max(1, rows_that_fit(request.model, batch) // outline.size)
        for copies in chunk_ranges(self._copies, copies_per_pass):
            stack, noisy = batch if len(copies) == 1 else batch.resized(len(copies) * outline.size, outline.size), {}
            for role, x in zip(request.roles, inputs, strict=True):
                seeds = [seed_of(request.seed, "smoothgrad", copy, role.position) for copy in copies]
                noisy[role.position] = x.draw(request.sample_keys, seeds).movedim(0, outline.sample_axis(role.position))
            changed = replace(stack, inputs=with_tensors(stack.inputs, noisy))
            gradients = take_gradients(request.model, changed, [need]).gradients
            for sums, stacked in zip(moments, gradients.values(), strict=True):
                for gradient in stacked.split(outline.size):  # one by one, so that stacking changes no sum
                    sums[0] += gradient.abs() if self._is_absolute else gradient
                    sums[1].addcmul_(gradient, gradient)
        return request.answer(
            *(self._summary(total / self._copies, squares / self._copies) for total, squares in moments)
        )

    def _summary(self, mean: Tensor, mean_square: Tensor) -> Tensor:
        if self._kind == "smoothgrad":
            return mean
        return mean_square if self._kind == "smoothgrad_sq" else mean_square - mean.square()


class _NoisyInput:
    """Draws noisy copies of one input. Padding gets no noise, and does not count towards a sample's range."""

    def __init__(self, values: Tensor, layout: Layout, stdev: float | None) -> None:
        self.values, self._real = values, layout.mask(None)
        rows = values.to(float_dtype(values)).reshape(len(values), -1)
        real = torch.ones_like(rows, dtype=torch.bool) if self._real is None else self._real.reshape(rows.shape)
        ranges = rows.where(real, -torch.inf).amax(1) - rows.where(real, torch.inf).amin(1)
        level = _NOISE_LEVEL * ranges if stdev is None else torch.full_like(ranges, float(stdev))
        self._stdev = level[:, None].where(real, 0).view(values.shape)

    def draw(self, keys: Tensor, seeds: Sequence[int]) -> Tensor:
        """Return one noisy copy of the batch for each seed, concatenated along the batch dimension."""
        keys, shape = seeded(keys.to(self.values.device), seeds), self.values.shape
        noise = normal(keys, (len(keys), *shape[1:]), repeated(self._real, len(seeds)), 0).view(-1, *shape)
        return (self.values + noise * self._stdev).to(self.values.dtype).flatten(0, 1)

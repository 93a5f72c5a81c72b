"""Discovering concepts by factorising a layer's activations."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from explainmetrics.concepts.cavs import CAVs
from explainmetrics.concepts.discovery.factorisation import Factors, factorise
from explainmetrics.concepts.discovery.found import DiscoveredConcepts
from explainmetrics.concepts.discovery.positions import LayerReader, Positions, Reservoir, TargetSamples
from explainmetrics.concepts.selection import TargetClasses
from explainmetrics.core.checks import check_count
from explainmetrics.core.runtime import Runtime
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import Data, Forward, Layer, MaskFn, UnpackFn
from explainmetrics.data.batch import Batch
from explainmetrics.evaluation.loop.evaluator import ReadingOptions
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.task import TaskOption

# With few concepts, NMF merges a small shortcut feature with similar ones. With many, Semi-NMF splits it up.
_FEWEST, _USUAL = 10, 25
_FEWEST_SAMPLES = 4  # two for each half


@uncompiled
def discover_concepts(
    model: nn.Module,
    layer: Layer,
    data: Data,
    *,
    target: int | None,
    n_concepts: int | None = None,
    seed: int = 0,
    max_positions: int = 20_000,
    task: TaskOption = "auto",
    forward: Forward | None = None,
    unpack: UnpackFn | None = None,
    mask: MaskFn | None = None,
    channel_dim: int | Literal["auto"] = "auto",
    ignore_special_tokens: bool = True,
    batch_size: int | None = None,
    process_group: ProcessGroup | None = None,
    progress: bool = True,
) -> DiscoveredConcepts:
    """Find the patterns that make up a layer's activations for one class, and rank them by what they add to its output.

    Each position's activation is written as non-negative amounts of a few directions: by NMF, as in ICE (Zhang et al.,
    2021), or by Semi-NMF if the activations are signed. A concept's importance is its amount times the gradient along
    its direction. Each sample takes one forward and one backward pass, and the model is left as it was.

    Args:
        model: Any torch module.
        layer: A name or a module. A block in the later half of the model tends to give concepts that one can name.
        data: A ``DataLoader``, a ``Dataset`` or an ``(inputs, labels)`` pair. The target's samples are used, and
            without labels all of them.
        target: The class's index, or ``None`` for a single output.
        n_concepts: The number of concepts. The default is 25, or 10 for signed activations. A narrow layer or
            little data gets fewer.
        seed: Fixes the sample of positions, the factorisation's start and the data's augmentations.
        max_positions: The most positions to keep and factorise, which bounds the memory.
        task: What the outputs mean, if the labels leave that ambiguous. For a regression, all samples count.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        unpack: ``unpack(batch)`` returns ``(inputs, labels)``, for batches of another structure.
        mask: ``mask(inputs)`` is true at the non-padding positions. The default is the model's own padding mask.
        channel_dim: The layer's channel dimension, if it cannot be inferred from the model.
        ignore_special_tokens: Leave out special tokens, and a ViT's class token.
        batch_size: The maximum number of samples in one forward pass. By default a ``DataLoader``'s batches are not
            split, and other data runs in batches of 32.
        process_group: Each of its ranks passes its shard of ``data``, and gets the concepts of all of it.
        progress: Show a progress bar.

    Returns:
        The :class:`DiscoveredConcepts`, most important first.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 4 * 4, 2))
        >>> found = discover_concepts(model, "1", torch.randn(20, 3, 6, 6), target=1, n_concepts=3, progress=False)
        >>> found.cavs.names, found.maps(torch.ones(5, 3, 6, 6)).shape
        (['concept 0', 'concept 1', 'concept 2'], torch.Size([5, 3, 4, 4]))
    """
    runtime = Runtime.of_group(device_of(model), process_group, progress=progress)
    with runtime.failing_together():
        count, seed = (1 if n_concepts is None else check_count("n_concepts", n_concepts), check_count("seed", seed, 0))
        classes = TargetClasses(
            None if target is None else [check_count("target", target, 0)], unpack is not None, "target"
        )
        positions = Positions(channel_dim, ignore_special_tokens)
        options = ReadingOptions(task=task, forward=forward, unpack=unpack, mask=mask, batch_size=batch_size)
        reader = LayerReader(model, layer, positions, options)
        reservoir = Reservoir(check_count("max_positions", max_positions, 10 * count), seed)
        collector = _Collector(reader, classes, reservoir, count)
        collector.run_over_data(data, seed, progress=progress, group=process_group)
    if process_group is not None:
        reservoir.join_ranks(runtime, is_discarded=collector.is_discarded)
    (name,) = collector.model.layers
    with torch.inference_mode(False), torch.no_grad():
        _check_sample(reservoir, count, name, target)
        activations = reservoir.activations
        with torch.autocast(activations.device.type, enabled=False):
            is_signed = bool(activations.min() < 0)
            factors = factorise(
                activations,
                _default_concept_count(reservoir, is_signed) if n_concepts is None else count,
                seed,
                signed=is_signed,
            )
            factors = _drop_unused(factors, activations, count, name)
            count = len(factors.directions)
            halves = [factorise(activations[rows], count, seed, signed=is_signed) for rows in reservoir.halves()]
            stability = torch.stack([(factors.directions @ half.directions.T).amax(1) for half in halves]).amin(0)
            importance, explained = _importance_and_explained(factors, reservoir)
            order = importance.argsort(descending=True, stable=True)
            vectors = factors.directions[order]
            bias = -(vectors @ activations.mean(0))
    names = [f"concept {number}" for number in range(count)]
    cavs = CAVs(vectors, bias, torch.full_like(bias, torch.nan), names, name, "mean").to("cpu")
    factors = Factors(cavs.vectors, factors.centre.cpu())
    figures = importance[order].cpu(), stability[order].cpu(), explained, reservoir.samples
    return DiscoveredConcepts(cavs, *figures, factors, reader, classes, data)


class _Collector(TargetSamples):
    """Fills a reservoir with the activations and gradients of the target's samples."""

    takes_joined_batches = True

    def __init__(self, reader: LayerReader, target: TargetClasses, reservoir: Reservoir, count: int) -> None:
        super().__init__(reader, target)
        self._reservoir, self._count = reservoir, count

    def process_batch(self, batch: Batch) -> None:
        (name,) = self.model.layers
        with self.model.differentiate(batch, [name], keep=True) as (forward_pass, differentiator):
            ((targets, (gradients,)),) = differentiator.of_selection(self.classes.select(forward_pass.scores, batch))
        activations, real = self.reader.vectors(forward_pass)
        if activations.shape[-1] < self._count:
            raise ValueError(
                f"`n_concepts` is {self._count}, but layer {name!r} has only {activations.shape[-1]} channels. Ask for "
                "fewer concepts, or choose a wider `layer`."
            )
        counted = (targets >= 0).to(real.device)
        self._reservoir.add(
            activations[counted], self.reader.vectors(forward_pass, gradients)[0][counted], real[counted]
        )


def _check_sample(reservoir: Reservoir, count: int, layer: str, target: int | None) -> None:
    """Raise if the sampled activations and gradients cannot support ``count`` concepts."""
    if not reservoir.samples:
        raise ValueError(
            f"`data` holds no sample of the `target` {target}. Check its labels, or give inputs without any."
        )
    if reservoir.samples < _FEWEST_SAMPLES or min(map(len, reservoir.halves())) < count:
        raise ValueError(
            f"There are too few samples of the target: {reservoir.samples}, with {reservoir.positions} positions. Each "
            f"half of them must give {count} concepts. Give 50 or more, or lower `n_concepts`."
        )
    activations, gradients = reservoir.activations, reservoir.gradients
    if not (activations.isfinite().all() and gradients.isfinite().all()):
        raise ValueError(
            f"The activations or gradients at layer {layer!r} hold NaN or inf. Check the inputs and weights."
        )
    if (alive := _live_channels(activations)) < count:
        cause = "is dead: its output never changes" if not alive else f"has only {alive} channels that ever change"
        raise ValueError(f"Layer {layer!r} {cause}, so it cannot hold {count} concepts. Choose another `layer`.")
    if not gradients.any():
        raise ValueError(
            f"The target's gradient is zero at every position of layer {layer!r} that counts, so no concept there "
            "matters. Choose an earlier `layer`: in a transformer's last block, the head reads only one token."
        )


def _live_channels(activations: Tensor) -> int:
    """Count the channels whose value is not constant."""
    return int((activations.amax(0) > activations.amin(0)).sum())


def _default_concept_count(reservoir: Reservoir, is_signed: bool) -> int:
    """Return the default number of concepts.

    Above 10, allow at most one per 4 live channels, and one per 10 positions in a half of the samples.
    """
    alive = _live_channels(reservoir.activations)
    half = min(map(len, reservoir.halves()))
    return min(alive, half, _FEWEST if is_signed else max(_FEWEST, min(_USUAL, alive // 4, half // 10)))


def _drop_unused(factors: Factors, activations: Tensor, fewest: int, layer: str) -> Factors:
    """Drop the directions that no position uses. Raise if fewer than ``fewest`` remain."""
    is_used = factors.amounts(activations).any(0)
    if is_used.sum() < fewest:
        raise ValueError(f"Layer {layer!r} shows only {int(is_used.sum())} patterns in this data. Lower `n_concepts`.")
    return factors._replace(directions=factors.directions[is_used])


def _importance_and_explained(factors: Factors, reservoir: Reservoir) -> tuple[Tensor, float]:
    """Return each concept's importance, and the share of the variance that all of them explain."""
    activations, directions = reservoir.activations, factors.directions
    amounts = factors.amounts(activations)
    per_position = (amounts * (reservoir.gradients @ directions.T)).mean(0)
    error = (activations - factors.centre).addmm_(amounts, directions, alpha=-1).norm()
    explained = 1 - float(error / (activations - activations.mean(0)).norm()) ** 2
    return per_position * (reservoir.positions / reservoir.samples), explained

"""At each block of each architecture, our numbers equal plain autograd's on one unpadded sample at a time."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import explainmetrics as em
from explainmetrics.callbacks import SparsenessCallback
from tests.support.trainers import Wrapped, close, gini, validate
from tests.support.zoo import REFUSED, ZOO

LABELS = torch.arange(12) % 3
BLOCKS = [(name, layer) for name, animal in ZOO.items() for layer, axes in animal.blocks.items() if axes != REFUSED]
# Samples per batch and padded length. In the second, these and the channels of the text models are all 12.
BATCHINGS = [(5, None), (12, 12), (1, 15)]


def alone(animal, model, layer, sample, label=0):
    """One sample's activations and gradient, as (positions, channels)."""
    seen, inputs = [], animal.collate([sample])

    def keep(module, args, output):
        seen.append(output if isinstance(output, torch.Tensor) else output[0])
        return output.clone() if isinstance(output, torch.Tensor) else None  # the model may go on in place

    with model.get_submodule(layer).register_forward_hook(keep):
        outputs = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    (values,) = seen
    (gradient,) = torch.autograd.grad(getattr(outputs, "logits", outputs)[0, label], values)
    samples, channels = animal.blocks[layer]
    both = [x.detach().movedim((samples, channels), (0, -1))[0].flatten(0, -2) for x in (values, gradient)]
    return both if animal.shape else [x[: len(sample)] for x in both]  # Longformer pads to its window


def batches(animal, samples, size, length):
    starts = range(0, len(samples), size)
    return DataLoader([(animal.collate(samples[i : i + size], length), LABELS[i : i + size]) for i in starts], None)


@pytest.mark.parametrize(("name", "layer"), BLOCKS)
def test_sparseness(name, layer):
    animal = ZOO[name]
    model, samples = animal.model(), animal.samples(12, seed=0)
    maps = [alone(animal, model, layer, *pair)[1].abs().mean(1) for pair in zip(samples, LABELS, strict=True)]
    for size, length in BATCHINGS:
        data = batches(animal, samples, size, length)
        found = validate([SparsenessCallback(layer=f"net.{layer}")], Wrapped(model), data)
        assert found == close({"val/sparseness": gini(maps)}, 2e-5)


@pytest.mark.filterwarnings("ignore:.*too few examples")
@pytest.mark.parametrize(("name", "layer"), BLOCKS)
def test_pooled_cavs_and_their_sensitivities(name, layer):
    animal = ZOO[name]
    model, (samples, negatives, concept) = animal.model(), (animal.samples(12, seed) for seed in range(3))
    means = [torch.stack([alone(animal, model, layer, x)[0].mean(0) for x in xs]) for xs in (concept, negatives)]
    cav = torch.nn.functional.normalize(means[0].mean(0) - means[1].mean(0), dim=0)
    slopes = torch.stack([alone(animal, model, layer, x, 1)[1].sum(0) @ cav for x in samples[1::3]]).numpy()
    for size, length in BATCHINGS:
        data, *sets = (batches(animal, xs, size, length) for xs in (samples, concept, negatives))
        options = {"targets": [1], "pool": "mean", "progress": False}
        fitted = em.run_tcav(model, layer, {"c": sets[0]}, sets[1], data, num_runs=1, **options).cavs[layer]
        torch.testing.assert_close(fitted.vectors[0], cav, rtol=0, atol=1e-4)
        (row,) = em.run_tcav(model, layer, None, None, data, cavs=cav[None], **options).rows
        assert (row.score, row.magnitude) == pytest.approx((np.mean(slopes > 0), slopes.mean()), 1e-3, 1e-6)


@pytest.mark.parametrize("size", [1, 4])
def test_swins_windows_are_refused(size):
    animal = ZOO["Swin"]
    model, images = animal.model(), animal.collate(animal.samples(size, seed=0))
    for layer in [name for name, axes in animal.blocks.items() if axes == REFUSED]:
        for read in (em.layer_activations, em.layer_gradients):
            with pytest.raises(ValueError, match=r"windows.*the block around"):
                read(model, layer, images)


def test_a_vits_class_token_can_be_left_out():
    animal = ZOO["ViT"]
    model, (samples, negatives) = animal.model(), (animal.samples(12, seed) for seed in range(2))
    layer = list(animal.blocks)[3]  # the first block of the encoder
    maps = [alone(animal, model, layer, *pair)[1].abs().mean(1)[1:] for pair in zip(samples, LABELS, strict=True)]
    callback = SparsenessCallback(layer=f"net.{layer}", ignore_special_tokens=True)
    assert validate([callback], Wrapped(model), batches(animal, samples, 5, None)) == close(
        {"val/sparseness": gini(maps)}, 2e-5
    )
    patches = [torch.stack([alone(animal, model, layer, x)[0][1:].mean(0) for x in xs]) for xs in (samples, negatives)]
    images, others = animal.collate(samples), animal.collate(negatives)
    report = em.run_tcav(
        model, layer, {"c": images}, others, images, targets=0, pool="mean", ignore_special_tokens=True
    )
    torch.testing.assert_close(report.cavs[layer].vectors, em.fit_cavs({"c": patches[0]}, patches[1]).vectors)

"""Compare four measures with plain torch, on each architecture or on those that are named.

With `--bfloat16` or `--float16`, the model runs in that precision and rounds as a GPU does.
"""

import copy
import logging
import sys
import warnings
from collections import Counter
from functools import partial

import torch
from torch import nn

import explainmetrics as em
from sweep.architectures import ARCHITECTURES, CLASSES, END, PAD, UNKNOWN
from sweep.references import Reference
from tests.support.rounding import GPURounding, in_half

SIZE, STEPS = 5, 4
QUIET = {"controls": False, "progress": False}


def built(architecture):
    """With weights and statistics under which a signal reaches the output, as after training."""
    torch.manual_seed(0)
    model = architecture.build()
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():
            nn.init.normal_(weight, std=0.05)
    norms = [part for part in model.eval().modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    if norms:
        with torch.no_grad():
            Reference(architecture, model, *drawn(architecture, 16)).logits()
    return model.eval()


def drawn(architecture, size, shift=0.0):
    """Some inputs, and flags at their real positions if they are padded."""
    x, real = torch.randn(size, *architecture.shape) + shift, None
    if architecture.lengths is not None:
        length = architecture.shape[0]
        lengths = torch.randint(length // 2, length, (size,)).index_fill(0, torch.tensor(0), length)
        real = torch.arange(length) < lengths[:, None]
    if architecture.embeddings is not None:
        x = torch.randint(4 + int(40 * shift), 60, x.shape).scatter(1, lengths[:, None] - 1, END).where(real, PAD)
    if architecture.key is None:
        return x, real
    return {architecture.key: x, **({} if real is None else architecture.lengths(real))}, real


def sparseness(reference, **remedy):
    data, layer = (reference.inputs, reference.labels), reference.architecture.embeddings
    result = em.evaluate(reference.model, data, em.Sparseness(), layer=layer, **QUIET, **remedy)
    return torch.tensor(result.scores["saliency"]["sparseness"]), reference.sparseness()


def deletion(reference, **remedy):
    """Of random maps. A text's tokens become the unknown token, which is the user's choice to make."""
    maps, baseline = torch.rand(reference.x.shape), UNKNOWN if reference.architecture.embeddings else 0
    mask = remedy["mask"](reference.inputs) if "mask" in remedy else None
    options = {"steps": STEPS, "baseline": baseline, "reduction": "none", "mask": mask}
    found = em.functional.deletion(reference.model, maps, reference.inputs, reference.labels, **options)
    return found, reference.deletion(maps, baseline, STEPS)


def grad_cam(reference, **remedy):
    options = {"layer": remedy["layer"]} if "layer" in remedy else {}
    found = em.explain(reference.model, reference.inputs, "grad_cam", target=reference.labels, **options)
    return found, reference.grad_cam()


def pooled_cav(reference, **remedy):
    architecture, model = reference.architecture, reference.model
    concept, negatives = (Reference(architecture, model, *drawn(architecture, 6, shift)) for shift in (0.5, 0.0))
    data = reference.inputs, reference.labels
    options = {"targets": range(CLASSES), "pool": "mean", "num_runs": 2, "progress": False, **remedy}
    report = em.run_tcav(model, architecture.layer, {"a": concept.inputs}, negatives.inputs, data, **options)
    (found,) = report.cavs[architecture.layer].vectors
    return found, nn.functional.normalize(concept.pooled().mean(0) - negatives.pooled().mean(0), dim=0)


def in_precision(measure, dtype):
    """The measure on a half-precision twin, against float32. It may be as far off as plain torch is on that twin."""

    def measured(reference, **remedy):
        twin = Reference(
            reference.architecture, in_half(copy.deepcopy(reference.model), dtype), reference.inputs, reference.real
        )
        with torch.random.fork_rng([]), GPURounding():
            found, plain = measure(twin, **remedy)
        expected = measure(reference, **remedy)[1]
        off = (plain.squeeze() - expected.squeeze()).abs().max() / expected.abs().max()
        # Plain torch does not scale its float16 gradients, so it may be useless.
        return found, expected, max(0.02, 3 * off.nan_to_num(0).item()) if off < 0.5 else 0.1

    measured.__name__ = measure.__name__
    return measured


def verdict(measure, reference):
    """A refusal counts only if it names an option, and setting that gives the right value."""
    architecture = reference.architecture
    remedies = {"layer": architecture.layer, "channel_dim": architecture.channels, "mask": reference.real_in}
    try:
        return "right" if agree(*measure(reference)) else "wrong", ""
    except Exception as error:
        named = [partial(measure, **{name: value}) for name, value in remedies.items() if f"`{name}" in str(error)]
        return "refused" if any(works(remedied, reference) for remedied in named) else "failed", repr(error)


def works(measure, reference):
    try:
        return agree(*measure(reference))
    except Exception:
        return False


def agree(found, expected, tolerance=1e-3):
    found, expected = found.squeeze().double(), expected.squeeze().double()
    assert expected.abs().max() > 0, "The reference is blank."
    return found.shape == expected.shape and (found - expected).abs().max() <= tolerance * expected.abs().max()


def main(arguments):
    names = [x for x in arguments if not x.startswith("--")]
    measures = [sparseness, deletion, grad_cam, pooled_cav]
    for option in set(arguments) - set(names):
        measures = [in_precision(measure, getattr(torch, option[2:])) for measure in measures]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    checks, models = Counter(), Counter()
    for name in names or ARCHITECTURES:
        architecture = ARCHITECTURES[name]
        reference = Reference(architecture, built(architecture), *drawn(architecture, SIZE))
        found = {measure.__name__: verdict(measure, reference) for measure in measures}
        outcomes = [outcome for outcome, _ in found.values()]
        print(f"{name:22}", *(f"{outcome:8}" for outcome in outcomes), flush=True)
        for measure, (_, error) in found.items():
            if error:
                print(f"    {measure}: {error[:240]}")
        checks.update(outcomes)
        models[min(outcomes, key=["wrong", "failed", "refused", "right"].index)] += 1
    print("Checks:", dict(checks), "\nArchitectures, by their worst check:", dict(models))
    return bool(models["wrong"] or models["failed"] or 10 * models["refused"] > models.total())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

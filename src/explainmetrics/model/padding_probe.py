"""Running the experiments on padding, at the first batch that seems to have any."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in, with_tensors
from explainmetrics.model.execution.gradients import scaled_backward
from explainmetrics.model.execution.modes import PASS_LOCK, differentiable_embeddings
from explainmetrics.model.execution.outputs import find_output
from explainmetrics.model.execution.recording import Hooks
from explainmetrics.model.padding import Finding, PaddingTrial, evident_filler, most_informative_rows, untested_masks
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.experiments import ScoreFunction, noise_like
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.probing.model_facts import ModelFacts
from explainmetrics.model.probing.probe import Probe
from explainmetrics.model.probing.rounding import Rounding
from explainmetrics.model.probing.sample_axes import avoid_saturation, mixing_weights
from explainmetrics.model.trace.graph import Trace
from explainmetrics.model.trace.masks import InputMask

_ROWS = 4
_NOISE_SCALE = 10  # large enough for the noise to win any max pooling


def with_tested_padding(probe: Probe, facts: ModelFacts, batch: Batch) -> ModelFacts:
    """Test every new candidate padding mask in this batch, and return the updated facts."""
    inputs = tensors_in(batch.inputs)
    for position, site in [(role.position, facts.sites[role.position]) for role in facts.roles]:
        role = facts.roles[position]
        if role.role != "feature" or position in facts.settled or 0 not in site.sample_axes:
            continue
        proposals = untested_masks(facts, role, inputs)
        if not proposals and not site.has_dead_end:
            continue
        trial = _trial(replace(probe, tested=facts.tested), facts, role, _few(probe, facts, batch, proposals))
        finding = trial.judge(proposals)
        is_table = position < len(batch.columns) and batch.columns[position] is not None
        if finding.mask is None and not trial.has_known_padding and not is_table:
            finding = finding if (filler := evident_filler(role, proposals, inputs)) is None else Finding(filler)
        is_settled = finding != Finding() or trial.has_known_padding
        sites = {**facts.sites, position: replace(facts.sites[position], has_dead_end=False)}
        facts = replace(facts, sites=sites, settled=facts.settled.union(proposals, [position] if is_settled else ()))
        facts = _with_finding(probe, facts, role, finding, batch)
    return facts


def _few(probe: Probe, facts: ModelFacts, batch: Batch, proposals: Sequence[InputMask]) -> Batch:
    """Return the few rows that test the candidates best, in the batch's order, which a packed sequence may rely on."""
    if batch.size is None or facts.batching == "whole":
        return batch
    if facts.batching == "fixed":
        return batch.resized(facts.size, batch.size)
    rows = (most_informative_rows(proposals, tensors_in(batch.inputs)) or list(range(batch.size)))[
        : min(_ROWS, probe.limit or _ROWS)
    ]
    rows = rows * 2 if len(rows) == 1 and facts.size > 1 else rows  # many models squeeze a batch of one
    return batch.rows(torch.tensor(sorted(rows), device="cpu"), batch.size)


def _with_finding(probe: Probe, facts: ModelFacts, role: InputRole, finding: Finding, batch: Batch) -> ModelFacts:
    """Return the facts with a confirmed mask added, or with a doubt on the input and the layers that depend on it."""
    if finding.mask is not None:  # trace again, to propagate the mask to the layers
        return replace(replace(probe, tested=(*facts.tested, finding.mask)).run(batch), settled=facts.settled)
    if finding.doubt is None:
        return facts
    doubtful = {
        key: replace(site, doubt=finding.doubt)
        for key, site in facts.sites.items()
        if key == role.position or (isinstance(key, str) and role.position in site.from_inputs)
    }
    return replace(facts, sites={**facts.sites, **doubtful})


def _trial(probe: Probe, facts: ModelFacts, role: InputRole, rows: Batch) -> PaddingTrial:
    inputs, score_fn = tensors_in(rows.inputs), probe.score_fn(facts, rows.size or facts.size)
    hooks = Hooks(watched=probe.module.modules(), trace=Trace(probe.module))
    with probe.recorded(rows.inputs, hooks, facts.depth) as recording:
        (layout,) = Pass(rows, facts, recording, probe.target).layouts([role.position])
    live = _gradient_mask(probe, facts, role, rows) if facts.depth == "inputs" else None
    features = [x.position for x in facts.roles if x.role == "feature"]
    return PaddingTrial(
        role, inputs, features, layout, live, partial(_moves, probe, score_fn, facts.rounding, role, rows)
    )


def _gradient_mask(probe: Probe, facts: ModelFacts, role: InputRole, rows: Batch) -> Tensor | None:
    """Return a mask of the feature's elements that get a nonzero gradient, or None if no gradient reaches it.

    For token ids, the gradient is taken at their embeddings.
    """
    feature, embedded = tensors_in(rows.inputs)[role.position], list[tuple[Tensor, Tensor]]()

    def record_embedding(ids: Tensor, output: Tensor) -> None:
        if (places := _places(ids, feature)) is not None:
            embedded.append((places, output))

    trace = None if facts.scale == "logit" else Trace(probe.module)
    with (
        PASS_LOCK,
        differentiable_embeddings(probe.module, record_embedding),
        probe.recorded(rows.inputs, Hooks(trace=trace), "inputs") as recording,
    ):
        output = find_output(recording.outputs, probe.target, rows.size)
        if trace is not None:
            avoid_saturation(trace, output, probe.module)
        tensors = [recording.inputs[role.position]] if role.is_float else [vectors for _, vectors in embedded]
        seed = mixing_weights(output.table).expand_as(output.table)
        coarsest = facts.coarsest if facts.repeats_backward else torch.float32
        gradients = scaled_backward(output.table, tensors, seed, coarsest)
    if role.is_float:
        return None if gradients[0] is None else gradients[0].nan_to_num(0) != 0
    live = torch.zeros(feature.numel(), dtype=torch.bool, device=feature.device)
    for (places, _), gradient in zip(embedded, gradients, strict=True):
        if gradient is not None:
            live[places] |= (gradient != 0).any(-1)
    return live.view(feature.shape) if live.any() else None


def _moves(
    probe: Probe, score_fn: ScoreFunction, rounding: Rounding, role: InputRole, rows: Batch, flags: Tensor
) -> bool:
    """Check whether the output changes when the feature gets noise where ``flags`` is true.

    Token ids get the noise at their embeddings, so that a mask that is computed from the ids stays the same.
    """
    feature, before, noised = tensors_in(rows.inputs)[role.position], score_fn(rows.inputs), list[Tensor]()

    def add_noise(ids: Tensor, output: Tensor) -> Tensor | None:
        if (places := _places(ids, feature)) is None:
            return None
        noised.append(output)
        return output + _NOISE_SCALE * noise_like(output) * flags.flatten()[places][..., None]

    if role.is_float:
        changed = feature.where(~flags, _NOISE_SCALE * noise_like(feature))
        return rounding.differ(score_fn(with_tensors(rows.inputs, {role.position: changed})), before, 0)
    with PASS_LOCK, differentiable_embeddings(probe.module, add_noise):
        return rounding.differ(score_fn(rows.inputs), before, 0) or not noised


def _places(ids: Tensor, x: Tensor) -> Tensor | None:
    """Return the flat index in ``x`` of each of ``ids``, or None unless they are ``x`` reshaped or transposed."""
    indices = torch.arange(x.numel(), device=x.device).view(x.shape)
    orders: Sequence[Tensor] = [indices, indices.transpose(0, 1)] if ids.numel() == x.numel() else []
    fitting = (order.reshape(ids.shape) for order in orders)
    return next((places for places in fitting if (x.flatten()[places] == ids).all()), None)

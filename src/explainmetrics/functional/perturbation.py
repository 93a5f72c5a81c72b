"""Running a model on inputs whose features are removed or restored in the order of their attributions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.batch import Batch
from explainmetrics.core.checks import as_tensor, check_count, float_dtype
from explainmetrics.core.maps import Block, InputMaps, Maps, ranked, read_attributions, row_slices
from explainmetrics.core.nested import fresh, take, tensors_in, with_tensors
from explainmetrics.core.types import ArrayLike, Attributions, ChannelDim, FeatureNames, Flags
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.endings import Scale
from explainmetrics.model.features import InputRole, pick_features
from explainmetrics.model.layout import Layout, channel_axes, masks_of
from explainmetrics.model.passes import Pass
from explainmetrics.model.targets import Activation, Scores, check_activation, class_values

Fill = float | ArrayLike | Callable[[Tensor], Tensor] | None
Baseline = Fill | tuple[Fill, ...]

_PASS_ELEMENTS = 2**23  # a forward pass holds at most this many attribution elements, or one sample


@dataclass(frozen=True)
class CurveOptions:
    """The options of :func:`~explainmetrics.functional.perturbation_curves`, checked."""

    insert: bool
    steps: int
    baseline: Baseline
    activation: Activation
    channel_dim: ChannelDim
    batch_size: int | None
    features: FeatureNames | None

    def __post_init__(self) -> None:
        check_activation(self.activation)
        check_count("steps", self.steps)


def run_curves(
    model: BoundModel,
    batch: Batch,
    attributions: Attributions,
    mask: Flags | None,
    options: CurveOptions,
    classes: Tensor | None = None,
) -> Tensor:
    """``(B, steps + 1)`` curves for the given ``classes``, or else for the batch's labels or the predictions."""
    tensors = read_attributions(attributions)
    size, elements = len(tensors[0]), sum(x.shape[1:].numel() for x in tensors)
    if batch.size not in (None, size):
        raise ValueError(f"Got attributions of shape {tuple(tensors[0].shape)} for {batch.size} samples of `inputs`.")
    if not size * elements:
        return tensors[0].new_full((size, options.steps + 1), torch.nan, dtype=float_dtype(*tensors))
    if classes is None and batch.labels is not None:
        labels = as_tensor(batch.labels, "labels")
        if labels.shape[:1] != (size,):
            raise ValueError(f"Expected a label for each of {size} samples, got shape {tuple(labels.shape)}.")
        batch = replace(batch, labels=labels)
    masks = _as_tensors(mask)
    curves = []
    for rows in row_slices(size, _PASS_ELEMENTS // elements, options.batch_size):
        intact = model.run(batch.rows(rows, size))
        removal = _Removal(intact, take(tensors, rows, size), take(masks, rows, size), options)
        fills = removal.fills(tensors_in(batch.inputs), rows)
        tables = []
        with model.measuring(grad=False):
            for step in range(options.steps + 1):
                if step == (options.steps if options.insert else 0):
                    tables.append(intact.scores.table)
                else:
                    tables.append(model.scores(removal.inputs_at(step, fills), intact.scores.scale).table)
        followed = _classes_to_follow(intact, options.activation) if classes is None else classes[rows]
        stacked = torch.stack(tables, 2).to(tensors[0].device, float_dtype(*tensors))
        curve = _follow(stacked, followed.to(stacked.device), intact.scores.scale, options.activation)
        curves.append(curve.where(removal.valid[:, None], torch.nan))
    return torch.cat(curves)


class _Removal:
    """When each feature of some samples is taken, and their inputs at each step."""

    def __init__(self, intact: Pass, attributions: Sequence[Tensor], mask: Flags | None, options: CurveOptions) -> None:
        self._inputs, self._options = intact.batch.inputs, options
        self._roles = pick_features(intact.evidence.roles, options.features)
        if len(self._roles) != len(attributions):
            used = ", ".join(role.what for role in self._roles) or "no tensor with a row per sample"
            raise ValueError(
                f"Got attributions for {len(attributions)} inputs, but the model uses {used}. Give a tuple with "
                "attributions for each, or name the inputs that they belong to in `features`."
            )
        positions = [role.position for role in self._roles]
        if any(intact.sample_axis(position) for position in positions):
            raise ValueError("Features are removed from inputs that have the samples first. Transpose in `forward=`.")
        self._layouts = intact.layouts(positions)
        maps = _maps(attributions, self._layouts, mask, options.channel_dim)
        block = maps.block(slice(None), signed=True)
        self.valid = block.valid
        self._turns = []
        for turns, part, layout in zip(
            _turns(block, options.steps).split(maps.widths, dim=1), maps.parts, self._layouts, strict=True
        ):
            self._turns.append(turns.reshape(len(turns), *_line_up(part, layout)))

    def fills(self, whole_inputs: Sequence[Tensor], rows: slice) -> list[Tensor]:
        """What each input's removed features hold. A baseline tensor refers to the whole batch."""
        baseline = self._options.baseline
        several = isinstance(baseline, tuple) and len(self._roles) > 1
        baselines: Sequence[Baseline] = baseline if several else [baseline] * len(self._roles)  # type: ignore[assignment]
        if len(baselines) != len(self._roles):
            raise ValueError(f"`baseline` has {len(baselines)} entries for {len(self._roles)} inputs: give one each.")
        fills = []
        for given, role, layout in zip(baselines, self._roles, self._layouts, strict=True):
            given = self._default_baseline(role, layout) if given is None else given
            fills.append(_fill(given, whole_inputs[role.position], rows))
        return fills

    def inputs_at(self, step: int, fills: Sequence[Tensor]) -> object:
        originals, changed = tensors_in(self._inputs), {}
        for role, turns, fill in zip(self._roles, self._turns, fills, strict=True):
            # Padding's turn comes after the last step, so it is never changed.
            gone = (turns > step) & (turns <= self._options.steps) if self._options.insert else turns <= step
            changed[role.position] = torch.where(gone.to(fill.device), fill, originals[role.position])
        return with_tensors(self._inputs, changed)

    def _default_baseline(self, role: InputRole, layout: Layout) -> int:
        if role.padding_idx is not None:
            return role.padding_idx
        # Codes beside a table's numbers are columns like those. Any other ids are tokens, and 0 is some word.
        beside_numbers = any(other.is_float for other in self._roles)
        if role.is_ids and (not beside_numbers or layout.padding or "input_ids" in role.names):
            raise ValueError(
                f"The model reads {role.what} as token ids, and no `padding_idx` says what a removed token becomes. "
                "Pass the id to use, as in `baseline=tokenizer.mask_token_id`."
            )
        return 0


def _as_tensors(mask: Flags | None) -> Flags | None:
    if isinstance(mask, tuple):
        return tuple(None if item is None else as_tensor(item, "mask") for item in mask)
    return None if mask is None else as_tensor(mask, "mask")


def _maps(
    attributions: Sequence[Tensor], inputs: Sequence[Layout], mask: Flags | None, channel_dim: ChannelDim
) -> Maps:
    """The maps, with only the features that may be removed: no padding, and no special token."""
    layouts = [layout.of_attributions(tuple(x.shape)) for layout, x in zip(inputs, attributions, strict=True)]
    if mask is not None:
        layouts = [layout.with_padding(None) for layout in layouts]
    maps = Maps(tuple(attributions), mask, channel_axes(layouts, channel_dim))
    maps.restrict(masks_of(layouts, channel_dim, keep_special=False))
    return maps


def _line_up(part: InputMaps, inputs: Layout) -> tuple[int, ...]:
    """The shape in which one sample's map broadcasts over its input's channels."""
    if part.shape == inputs.shape[1:]:
        return part.shape
    candidates = [axis for axis in (inputs.channels, part.axis, 1, len(inputs.shape) - 1) if axis is not None]
    if part.axis is not None and part.values.movedim(1, part.axis).shape == inputs.shape:
        candidates = [part.axis]
    fits = [axis for axis in candidates if inputs.shape[1:axis] + inputs.shape[axis + 1 :] == part.shape]
    if fits and (fits[0] in (inputs.channels, part.axis) or len(set(fits)) == 1):
        return (*part.shape[: fits[0] - 1], 1, *part.shape[fits[0] - 1 :])
    raise ValueError(
        f"Cannot line up maps of shape {(len(part.values), *part.shape)} (after channel averaging) with `inputs` of "
        f"shape {inputs.shape}. Resize the attributions to the inputs' shape, and set `channel_dim`."
    )


def _fill(baseline: Baseline, inputs: Tensor, rows: slice) -> Tensor:
    given = baseline(fresh(inputs[rows])) if callable(baseline) else baseline
    fill = as_tensor(given, "baseline").to(inputs.device, inputs.dtype)
    try:
        return fill.expand_as(inputs[rows]) if callable(baseline) else fill.expand_as(inputs)[rows]
    except RuntimeError as error:
        raise ValueError(
            f"`baseline` of shape {tuple(fill.shape)} does not broadcast to `inputs` of shape "
            f"{tuple(inputs.shape)}. A value per channel needs a shape such as (3, 1, 1)."
        ) from error


def _turns(block: Block, steps: int) -> Tensor:
    """The step, from 1, at which each feature is taken; beyond the last step for padding."""
    values = ranked(block)
    # Ties fall in a fixed shuffled order of the real features, so padding does not change how they fall.
    keys = torch.from_numpy(np.random.default_rng(0).random(values.shape[1]).argsort().argsort()).to(values.device)
    if block.mask is None:
        shuffle = keys.argsort().expand_as(values)
    else:
        shuffle = keys[(block.mask.cumsum(1) - 1).clamp(min=0)].argsort(dim=1)
    order = shuffle.gather(1, values.gather(1, shuffle).argsort(dim=1, descending=True, stable=True))
    # Step j has taken floor(n * j / steps) features.
    taken, count = torch.arange(1, values.shape[1] + 1, device=values.device), block.count.clamp(min=1)[:, None]
    turns = ((taken * steps + count - 1) // count).clamp(max=steps + 1).int()
    return torch.empty_like(turns).scatter_(1, order, turns)


def _classes_to_follow(intact: Pass, activation: Activation) -> Tensor:
    scores = Scores(intact.scores.output, "probability") if activation == "probability" else intact.scores
    if scores.is_single and activation is None:  # regression
        return scores.at_index(0)
    if intact.batch.labels is None:
        return scores.predicted()
    return scores.labelled(intact.batch.labels, "Pass the explained class as `labels`.")


def _follow(tables: Tensor, classes: Tensor, scale: Scale, activation: Activation) -> Tensor:
    """The class's value at each step, from ``(b, n_outputs, steps + 1)`` outputs."""
    rows = torch.arange(len(tables), device=tables.device)
    return class_values(tables, scale, activation)[rows, classes.clamp(min=0)].where(classes[:, None] >= 0, torch.nan)

"""The result of one forward pass: scores, activations and layouts, all with the batch dimension first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from explainmetrics.core.faults import refuse
from explainmetrics.data.batch import Batch
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.execution.outputs import OutputName, find_output
from explainmetrics.model.execution.recording import Recording
from explainmetrics.model.execution.replay import outputs_differ
from explainmetrics.model.layout import Layout
from explainmetrics.model.probing.model_facts import ModelFacts, Site, SiteKey
from explainmetrics.model.scores import Scores
from explainmetrics.model.trace.masks import Trust, real_positions

_NOT_THE_STEP = (
    "The model gives the callback other outputs than it gave the step, because the step treats this batch or the "
    "weights otherwise than at its first batch. Pass `forward=predict`, with "
    "`def predict(module, inputs): return ...` what the step computes. If the model itself changes between steps, "
    "set `batch_size` to the DataLoader's."
)


@dataclass
class Pass:
    """A batch, and the model's outputs for it. Without a ``recording``, it has only the inputs' layouts."""

    batch: Batch
    facts: ModelFacts
    recording: Recording | None
    target: OutputName

    @cached_property
    def scores(self) -> Scores:
        """The model's ``(B, n_outputs)`` scores, or zeros of that shape if the pass has no outputs."""
        if self.recording is None or self.recording.outputs is None:  # enough to resolve labels and indices
            outputs: object = torch.zeros(
                self.size, self.facts.width or 1, device=self._inputs[0].device if self._inputs else None
            )
        else:
            outputs = self.recording.outputs
        return Scores(find_output(outputs, self.target, self.batch.size), self.facts.scale)

    @cached_property
    def class_scores(self) -> Scores:
        """The scores, which also know the padding if there is one for each position of a sequence."""
        if (position := self.facts.scored_input) is None:
            return self.scores
        # The user's mask may be for a layer or for several inputs, and then the model's own counts.
        stated = [x for x in self.batch.mask or () if x is not None and x.shape == self.scores.table.shape]
        (layout,) = replace(self, batch=self.batch.masked(next(iter(stated), None))).layouts([position])
        real = layout.mask_if_it_fits()
        return self.scores if real is None else replace(self.scores, real=real.reshape(*real.shape[:2], -1).any(2))

    @cached_property
    def size(self) -> int:
        """The number of samples, which may differ from the length of the inputs' first dimension."""
        has_scores = self.recording is not None and self.recording.outputs is not None and self.facts.width
        if has_scores:
            return len(self.scores.table)
        return self.batch.size or next((len(x) for x in self._inputs if x.ndim), self.facts.size)

    @cached_property
    def _inputs(self) -> list[Tensor]:
        return tensors_in(self.batch.inputs)

    def check_against_step(self) -> None:
        """Raise unless this pass over the unperturbed batch has reproduced the validation step's outputs."""
        expected, facts = self.batch.step_output, self.facts
        may_differ = facts.work is None and facts.batching == "any"  # outputs may depend on the rest of the batch
        if expected is not None and not may_differ and expected.numel() == self.scores.table.numel():
            refuse(outputs_differ(self.scores.table, expected, facts.coarsest), _NOT_THE_STEP)

    def drop_graph(self) -> None:
        """Detach the scores and free the autograd graph."""
        assert self.recording is not None
        output = self.scores.output
        self.scores = replace(
            self.scores, output=output._replace(source=output.source.detach(), table=output.table.detach())
        )
        if self.recording.trace is not None:
            self.recording.trace.forget()
        self.recording = replace(self.recording, outputs=self.scores.table)

    def values(self, key: SiteKey) -> Tensor:
        """Return a layer's output or an input, with the batch dimension first."""
        if isinstance(key, int):
            return self._inputs[key].movedim(self.sample_axis(key), 0)
        assert self.recording is not None
        return self.recording.taps.activations[key].movedim(self.sample_axis(key), 0)

    def shapes(self) -> dict[SiteKey, tuple[int, ...]]:
        """Return the shape of each input, and of each layer's output that the pass has recorded."""
        shapes: dict[SiteKey, tuple[int, ...]] = {position: tuple(x.shape) for position, x in enumerate(self._inputs)}
        shapes.update(self.recording.taps.shapes.items() if self.recording else ())
        return shapes

    def sample_axis(self, key: SiteKey) -> int:
        """Return the batch dimension of a layer's output or an input, as the model has it."""
        return self.facts.sites[key].sample_axis(self._shape(key), self.size)

    def layouts(self, keys: Sequence[SiteKey]) -> list[Layout]:
        """Return the layouts of some layers' outputs, or of the inputs that are explained together.

        The user's ``mask``, if there is one, replaces the padding masks that were found in the model.
        """
        layouts = [self._layout(key) for key in keys]
        user_masks = self.batch.mask
        if user_masks is None:
            return layouts
        if len(user_masks) == 1 and isinstance(keys[0], str):
            user_masks = tuple(user_masks[0] if self.facts.sites[key].has_positions else None for key in keys)
        elif len(user_masks) == 1 and user_masks[0] is not None and len(keys) > 1:
            fitting = [layout.fits(user_masks[0]) for layout in layouts]
            if sum(fitting) == 1:
                user_masks = tuple(user_masks[0] if fits else None for fits in fitting)
        if len(user_masks) != len(keys):
            raise ValueError(
                f"Cannot tell what `mask` marks among: {', '.join(layout.what for layout in layouts)}. "
                "Have it return a tuple with a mask, or None, for each."
            )
        pairs = zip(layouts, user_masks, strict=True)
        return [layout.with_padding(None if mask is None else real_positions(mask)) for layout, mask in pairs]

    def _shape(self, key: SiteKey) -> tuple[int, ...]:
        if isinstance(key, int):
            return tuple(self._inputs[key].shape)
        assert self.recording is not None
        return self.recording.taps.shapes[key]

    def _layout(self, key: SiteKey) -> Layout:
        site, samples = self.facts.sites[key], self.sample_axis(key)
        order = [samples, *(axis for axis in range(site.ndim) if axis != samples)]
        shape = tuple(self._shape(key)[axis] for axis in order)
        averaged = order.index(site.averaged) if isinstance(site.averaged, int) else site.averaged
        channels = None if site.channels is None else order.index(site.channels)
        layout = Layout(site.what, shape, averaged, channels)
        if not site.has_positions:
            return layout
        padding = self._padding(site)
        doubt = None if padding and self.batch.attention_mask is not None else site.doubt
        return replace(layout, padding=padding, doubt=doubt, special=self._special(key, layout))

    def _padding(self, site: Site) -> tuple[Tensor, ...]:
        """Return the candidate padding masks of a site in this pass, most trusted first."""
        uses = self.recording.masks if self.recording else {}
        site_uses = [(uses[source.key], source.sample_axis) for source in site.masks if source.key in uses]
        masks = [mask.movedim(axis, 0) for use, axis in site_uses for mask in use.read()]
        if (
            masks and site_uses[0][0].trust is Trust.PADDING_INDEX
        ):  # a position is padding only if it is in every embedding
            indexed = [use.read()[0].movedim(axis, 0) for use, axis in site_uses if use.trust is Trust.PADDING_INDEX]
            masks[0] = torch.stack([mask for mask in indexed if mask.shape == masks[0].shape]).any(0)
        is_named = any(use.trust <= Trust.PAIRWISE for use, _ in site_uses)
        if self.batch.attention_mask is not None and not is_named and (site.is_tokens or site.ndim == 3):
            masks.insert(0, real_positions(self.batch.attention_mask))
        return tuple(mask for mask in masks if len(mask) == self.size)

    def _special(self, key: SiteKey, layout: Layout) -> tuple[Tensor, ...]:
        """Return a site's special token masks: by token id, by ``special_tokens_mask``, and for class tokens."""
        site, masks = self.facts.sites[key], []
        for role in self.facts.text_inputs_of(key):
            marks = self.facts.vocabulary.marks(self.values(role.position))
            masks += [marks] if layout.fits(marks) else []
        if site.is_tokens and self.batch.special_tokens_mask is not None:
            masks.append(self.batch.special_tokens_mask != 0)
        if any(site.learned):
            (length,) = (size for axis, size in enumerate(layout.shape) if axis not in (0, layout.channels))
            position = torch.arange(length, device=self._inputs[0].device if self._inputs else None)
            first, last = site.learned
            masks.append(((position < first) | (position >= length - last)).expand(self.size, -1))
        return tuple(masks)

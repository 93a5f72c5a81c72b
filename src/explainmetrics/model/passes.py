"""One forward pass as its users see it: scores, activations, layouts and gradients, all samples first."""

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
    "The model gives the callback other outputs than it gave the step, which has treated this batch or the weights "
    "otherwise than at its first batch. Pass `forward=predict`, with `def predict(module, inputs): return ...` what "
    "the step computes."
)


@dataclass
class Pass:
    """A batch, and what the model made of it. Without a ``recording``, it has only the inputs' layouts."""

    batch: Batch
    facts: ModelFacts
    recording: Recording | None
    target: OutputName

    @cached_property
    def scores(self) -> Scores:
        if self.recording is None or self.recording.outputs is None:  # enough to resolve labels and indices
            outputs: object = torch.zeros(
                self.size, self.facts.width or 1, device=self._inputs[0].device if self._inputs else None
            )
        else:
            outputs = self.recording.outputs
        return Scores(find_output(outputs, self.target, self.batch.size), self.facts.scale)

    @cached_property
    def size(self) -> int:
        """The number of samples, which the inputs' first axis need not show."""
        has_scores = self.recording is not None and self.recording.outputs is not None and self.facts.width
        if has_scores:
            return len(self.scores.table)
        return self.batch.size or next((len(x) for x in self._inputs if x.ndim), self.facts.size)

    @cached_property
    def _inputs(self) -> list[Tensor]:
        return tensors_in(self.batch.inputs)

    def check_against_step(self) -> None:
        """Raise unless a pass over the intact batch has given the validation step's own outputs."""
        expected, facts = self.batch.step_output, self.facts
        may_differ = facts.work is None and facts.batching == "any"  # by the rows that it ran with
        if expected is not None and not may_differ and expected.numel() == self.scores.table.numel():
            refuse(outputs_differ(self.scores.table, expected, facts.coarsest), _NOT_THE_STEP)

    def drop_graph(self) -> None:
        """Keep the values, and let go of what a backward pass would need."""
        assert self.recording is not None
        output = self.scores.output
        self.scores = replace(
            self.scores, output=output._replace(source=output.source.detach(), table=output.table.detach())
        )
        if self.recording.trace is not None:
            self.recording.trace.forget()
        self.recording = replace(self.recording, outputs=self.scores.table)

    def values(self, key: SiteKey) -> Tensor:
        """A layer's output, or an input."""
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
        return self.facts.sites[key].sample_axis(self._shape(key), self.size)

    def layouts(self, keys: Sequence[SiteKey]) -> list[Layout]:
        """The layouts of some layers' outputs, or of the inputs that are explained together."""
        layouts = [self._layout(key) for key in keys]
        stated = self.batch.mask
        if stated is None:
            return layouts
        if len(stated) == 1 and isinstance(keys[0], str):
            stated = tuple(stated[0] if self.facts.sites[key].has_positions else None for key in keys)
        elif len(stated) == 1 and stated[0] is not None and len(keys) > 1:
            fitting = [layout.fits(stated[0]) for layout in layouts]
            if sum(fitting) == 1:
                stated = tuple(stated[0] if fits else None for fits in fitting)
        if len(stated) != len(keys):
            raise ValueError(
                f"Cannot tell what `mask` marks among: {', '.join(layout.what for layout in layouts)}. "
                "Have it return a tuple with a mask, or None, for each."
            )
        pairs = zip(layouts, stated, strict=True)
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
        uses = self.recording.masks if self.recording else {}
        found = [(uses[source.key], source.sample_axis) for source in site.masks if source.key in uses]
        masks = [mask.movedim(axis, 0) for use, axis in found for mask in use.read()]
        if masks and found[0][0].trust is Trust.PADDING_INDEX:  # of several embeddings, all must see padding
            indexed = [use.read()[0].movedim(axis, 0) for use, axis in found if use.trust is Trust.PADDING_INDEX]
            masks[0] = torch.stack([mask for mask in indexed if mask.shape == masks[0].shape]).any(0)
        is_named = any(use.trust <= Trust.PAIRWISE for use, _ in found)
        if self.batch.attention_mask is not None and not is_named and (site.is_tokens or site.ndim == 3):
            masks.insert(0, real_positions(self.batch.attention_mask))
        return tuple(mask for mask in masks if len(mask) == self.size)

    def _special(self, key: SiteKey, layout: Layout) -> tuple[Tensor, ...]:
        site, found = self.facts.sites[key], []
        for role in self.facts.texts_under(key):
            marks = self.facts.vocabulary.marks(self.values(role.position))
            found += [marks] if layout.fits(marks) else []
        if site.is_tokens and self.batch.special_tokens_mask is not None:
            found.append(self.batch.special_tokens_mask != 0)
        if any(site.learned):
            (length,) = (size for axis, size in enumerate(layout.shape) if axis not in (0, layout.channels))
            position = torch.arange(length, device=self._inputs[0].device if self._inputs else None)
            first, last = site.learned
            found.append(((position < first) | (position >= length - last)).expand(self.size, -1))
        return tuple(found)

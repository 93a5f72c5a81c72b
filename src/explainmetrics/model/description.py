"""What has been concluded about a model, with the evidence and the option that overrides each conclusion."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from explainmetrics.core.tables import format_table
from explainmetrics.core.types import Axis, ChannelDim, FeatureNames
from explainmetrics.data.batch import HELD, Batch
from explainmetrics.data.maps import per_input
from explainmetrics.data.nested import tensors_in
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.placement import known_placement
from explainmetrics.model.probing.input_roles import pick_features
from explainmetrics.model.probing.model_facts import ModelFacts, Site, SiteKey
from explainmetrics.model.task import Task
from explainmetrics.model.trace.masks import Trust
from explainmetrics.plots.pages import Section
from explainmetrics.plots.tables import Cell, Table

_SET_BY_USER, _SUMMARY = "your option", "explained"
_ROLE_DESCRIPTIONS = {"structure": "marks positions", "shared": "has no row per sample", "unread": "changes nothing"}


class DescriptionRow(NamedTuple):
    """One row of a :class:`Description`."""

    name: str
    conclusion: str
    evidence: str
    option: str


class Description:
    """The conclusions about a model. It prints as a table, iterates over its rows, and is indexed by row name.

    Attributes:
        rows: Each has a ``name``, a ``conclusion``, its ``evidence`` and the ``option`` that overrides it.
    """

    def __init__(self, rows: Iterable[DescriptionRow] = ()) -> None:
        self.rows = list(dict.fromkeys(rows))

    def __iter__(self) -> Iterator[DescriptionRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> DescriptionRow:
        return {row.name: row for row in self.rows}[name]

    @property
    def headline(self) -> list[str]:
        """The line that says what was explained. The list is empty if that is not known."""
        return [f"Explained: {row.conclusion}" for row in self.rows if row.name == _SUMMARY][:1]

    def to_dicts(self) -> list[dict[str, str]]:
        """Return a list with one plain dict per row, for ``pandas.DataFrame``, ``csv`` or ``json``."""
        return [row._asdict() for row in self.rows]

    def sections(self, notes: Sequence[str]) -> list[Section]:
        """Return the closing sections of a result's HTML page: the ``notes``, and this table."""
        header = [Cell(name) for name in ("About", "Conclusion", "Evidence")]
        table = Table(header, [[Cell(text) for text in row[:3]] for row in self.rows], "", text_columns=3)
        note_sections = [Section("Notes", notes[:100])] if notes else []
        return (
            [*note_sections, Section("How the model was read", tables=[table], is_folded=True)]
            if self.rows
            else note_sections
        )

    def __repr__(self) -> str:
        rows = [row for row in self.rows if row.name != _SUMMARY]
        lines = format_table([("fact", *DescriptionRow._fields[1:]), *rows], text_columns=4)
        return "\n".join([*self.headline, *(line.rstrip() for line in lines)])


def conclusions(
    model: BoundModel, batch: Batch, features: FeatureNames | None, channel_dim: ChannelDim, layers: Collection[str]
) -> Iterator[DescriptionRow]:
    """Yield a row for each thing known so far about batches of this structure.

    Channels, padding and special tokens are described for the ``layers``, or without any for the features.
    """
    facts = model.facts(batch)
    if facts.width:
        yield DescriptionRow(_SUMMARY, summary(model, batch, features, layers), "the rows below", "target")
        yield _task(model.task(facts, batch))
        yield _outputs(facts)
        yield _samples(facts, model)
    roles = pick_features(facts.roles, features)
    others = [
        f"{role.what} {_ROLE_DESCRIPTIONS[role.role]}"
        for role in facts.roles
        if role.role != "feature" and HELD not in role.names
    ]
    evidence = "; ".join(["the output depends on them", *others]) if features is None else _SET_BY_USER
    yield DescriptionRow("features", ", ".join(role.what for role in roles) or "none", evidence, "features")
    keys: list[SiteKey] = [*layers] or [role.position for role in roles]
    for key, axis in zip(keys, per_input(channel_dim, len(keys)), strict=True):
        site = facts.sites[key]
        what = site.what.removeprefix("the output of ")
        yield DescriptionRow(f"channels of {what}", *_channels(site, axis), "channel_dim")
        yield DescriptionRow(f"padding of {what}", *_padding(site, batch), "mask")
        yield DescriptionRow(f"special tokens of {what}", *_special_tokens(facts, key, batch), "ignore_special_tokens")


def summary(model: BoundModel, batch: Batch, features: FeatureNames | None, layers: Collection[str]) -> str:
    """Say in one line what is explained: the output, the task, the inputs with their shapes, and the padding."""
    facts, tensors = model.facts(batch), tensors_in(batch.inputs)
    task, roles = model.task(facts, batch), pick_features(facts.roles, features)
    if facts.width == 1 and not task.is_single_output_binary:
        output = "the output"
    elif isinstance(batch.target, str):
        output = f"the output for each sample's {'prediction' if batch.target == 'prediction' else 'label'}"
    else:
        output = f"output {batch.target}"
    keys: list[SiteKey] = [*layers] or [role.position for role in roles]
    sites = [facts.sites[key] for key in keys]
    paddings = dict.fromkeys(_padding(site, batch)[0] for site in sites if site.has_positions)
    padding = " and ".join(x for x in paddings if x != "none") or "none"
    shapes = []
    for role in roles:
        site, lengths = facts.sites[role.position], [str(length) for length in tensors[role.position].shape]
        for axis in site.sample_axes[:1]:
            lengths[axis] = "B"
        shapes.append(f"{role.what} ({', '.join(lengths)})")
    at_layers = f" at {', '.join(map(repr, layers))}" if layers else ""
    explained = f"{', '.join(shapes) or 'no tensor'}{at_layers}"
    return f"{output}; task: {task.name or 'unknown'}; {explained}; padding: {padding}"


def grad_cam_row(model: BoundModel, batch: Batch, *, is_given: bool) -> DescriptionRow:
    """Return the row that names Grad-CAM's layer. ``is_given`` says that the user chose it."""
    (layer,), placement = model.layers, known_placement(model, batch)
    places = "" if placement is None else f", {placement.words}"
    evidence = _SET_BY_USER if is_given else "the last output with positions that the whole signal passes"
    return DescriptionRow("Grad-CAM's layer", f"{layer!r}{places}", evidence, "layer")


def _task(task: Task) -> DescriptionRow:
    evidence = {
        "user": "your option, or the model's config",
        "loss": "the step's loss",
        "labels": "the labels",
        "model": "the model's outputs",
    }
    return DescriptionRow("task", task.name or "unknown", task.doubt.split(".")[0] or evidence[task.source], "task")


def _outputs(facts: ModelFacts) -> DescriptionRow:
    kind = {"logit": "raw", "probability": "probability", "log_probability": "log-probability"}[facts.scale]
    evidence = "no softmax or sigmoid ends the model" if facts.scale == "logit" else "a final softmax or sigmoid"
    if facts.has_scale_by_value:
        evidence = "they equal a layer's sigmoid" if facts.ends_in_sigmoid else "they sum to 1 in every row"
    return DescriptionRow("outputs", f"{facts.width}, {kind}", evidence, "activation")


def _samples(facts: ModelFacts, model: BoundModel) -> DescriptionRow:
    if facts.interacts:
        return DescriptionRow("samples", "interact", "an output changes with the other rows", "batch_size")
    is_tested = facts.size > 1 and facts.batching != "whole" and not model.is_sharded
    evidence = "a sample scores alike among other rows" if is_tested else "not tested by changing rows"
    return DescriptionRow("samples", "independent", evidence, "batch_size")


def _channels(site: Site, channel_dim: Axis) -> tuple[str, str]:
    """Return the conclusion and the evidence about a site's channel dimension."""
    if channel_dim != "auto":
        return "none" if channel_dim is None else f"axis {channel_dim}, averaged", _SET_BY_USER
    if site.averaged == "unknown":
        return "unknown", "no operation shows them"
    if site.averaged == "auto":
        return "by the shape", "no convolution shows them"
    if site.channels is None:
        return "none", "no operation treats an axis as channels"
    return f"axis {site.channels}, {'not ' * (site.averaged is None)}averaged", "the operations around it"


def _padding(site: Site, batch: Batch) -> tuple[str, str]:
    """Return the conclusion and the evidence about a site's padding."""
    masks = [source for source in site.masks if source.trust is not Trust.ABSENT]
    if batch.mask is not None:
        return "by a given mask", "your option, or the adapter"
    if site.doubt is not None:
        return "in doubt", site.doubt[0].lower() + site.doubt[1:]
    if masks and masks[0].trust is Trust.TESTED:
        return f"by {masks[0].key.name}", "an experiment on the most padded rows"
    if masks:
        return "by a mask made in the model" if masks[
            0
        ].key.is_operation else f"by {masks[0].key.name}", "the model's own mask"
    if batch.attention_mask is not None and site.has_positions and (site.is_tokens or site.ndim == 3):
        return "by attention_mask", "the batch's entry"
    return "none", "no mask, length or filler marks any"


def _special_tokens(facts: ModelFacts, key: SiteKey, batch: Batch) -> tuple[str, str]:
    """Return the conclusion and the evidence about a site's special tokens."""
    site, vocabulary = facts.sites[key], facts.vocabulary
    if any(site.learned):
        return f"{site.learned[0]} first and {site.learned[1]} last", "weights that are joined to the input"
    if site.is_tokens and batch.special_tokens_mask is not None:
        return "by special_tokens_mask", "the batch's entry"
    if facts.text_inputs_of(key):
        return f"the ids {list(vocabulary.special[:10])}", vocabulary.source
    return "none", "nothing marks any"

"""The per-sample records of a run, and their stored format."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explainmetrics.core.documents import (
    Document,
    from_array,
    from_floats,
    from_number,
    load_document,
    save_document,
    to_array,
    to_floats,
)
from explainmetrics.core.types import FilePath
from explainmetrics.data.checksums import checksum
from explainmetrics.metrics.sample_metric import SampleMetric
from explainmetrics.model.description import DescriptionRow
from explainmetrics.plots.pictures import Picture
from explainmetrics.results.examples import Example, ends

FORMAT_VERSION = 1
ScoreTable = dict[str, dict[str, Tensor]]  # by explainer and metric
Settings = dict[str, Any]  # keyed by each setting's name in error messages
_KIND = "Evaluation"
_INTEGERS = ("positions", "checksums", "targets", "predictions")
NAMED_TENSORS = ("blank", "fingerprints")  # the fields that hold a tensor for each of several names
_OPTIONAL: Document = {
    "is_reordered": False,
    "predictions": None,
    "blank": {},
    "fingerprints": {},
    "index_checksum": None,
    "data_checksum": None,
}
_IN_MEMORY = ("saved_entries", "frame")


class MetricFacts(NamedTuple):
    """The properties of a metric that the result table needs.

    Attributes:
        higher_is_better: The metric's direction, or None if it has none.
        lowest: The lowest possible score, or None. ``highest`` is the highest.
        ignores_nan: Whether samples without a score are left out of the mean. ``nan_causes`` says why one may lack it.
        tested_against_chance: Whether its scores are compared with those of displaced maps.
        compares_across_models: Whether its value means the same for another model.
        asks: The question that it answers, in plain words.
    """

    higher_is_better: bool | None
    lowest: float | None
    highest: float | None
    ignores_nan: bool
    tested_against_chance: bool | None = None
    nan_causes: str = ""
    compares_across_models: bool | None = None
    asks: str = ""

    @classmethod
    def of(cls, metric: SampleMetric) -> "MetricFacts":
        scale = metric.higher_is_better, metric.plot_lower_bound, metric.plot_upper_bound
        verdicts = metric.tested_against_chance, metric.nan_causes, metric.compares_across_models
        asks = metric.asks or (type(metric).__doc__ or "").strip().split("\n")[0]
        return cls(*scale, metric.nan_strategy == "ignore", *verdicts, asks)

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and the highest possible score, which may be infinite."""
        return -math.inf if self.lowest is None else self.lowest, math.inf if self.highest is None else self.highest

    @property
    def direction(self) -> str:
        return {True: "higher is better", False: "lower is better", None: ""}[self.higher_is_better]

    def title(self, name: str) -> str:
        return f"{name} ({self.direction})" if self.direction else name


@dataclass(frozen=True, eq=False)
class SampleRecords:
    """Everything that a run has recorded. :class:`Evaluation` describes most of the fields.

    Each per-sample tensor and list has a row per sample, and tensors are on the CPU.

    Attributes:
        labelled: Whether the sample has a class to explain.
        unscored: The pairs of an explainer and a metric that cannot have a score.
        data_size: The number of samples in the whole data, if known. A list of per-sample values must be this long.
        is_placed: Whether the positions are the samples' indices in the data.
        is_finished: False for the saved progress of an unfinished run.
        is_reordered: Whether the samples were loaded in another order than they have here.
        predictions: The predicted classes for the unedited inputs, if the run has an edit and class labels.
        blank: By explainer, whether the sample's map is all zeros.
        fingerprints: ``(N, 4)`` numbers that identify what the model, each edit and each explainer gave, by the name
            that an error uses. Only a run with ``resume`` has them.
        saved_entries: The keys of the ``entries`` that :meth:`save` writes.
        frame: The DataFrame that was evaluated. It is never saved, but a checksum of its index is.
        data_checksum: One checksum of all the run's samples, which a slice keeps. Unlike ``checksums``, it allows no
            guess at a single sample.
    """

    scores: ScoreTable
    labelled: Tensor
    metrics: Mapping[str, MetricFacts]
    alpha: float
    facts: Sequence[DescriptionRow] = ()
    chance: ScoreTable = field(default_factory=dict)
    groups: Sequence[object] | None = None
    notes: Sequence[str] = ()
    positions: Tensor | None = None
    checksums: Tensor | None = None
    targets: Tensor | None = None
    labels: Tensor | None = None
    entries: Mapping[str, Sequence[object]] = field(default_factory=dict)
    examples: Mapping[str, Mapping[str, list[Example]]] = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    class_names: Sequence[str] | None = None
    unscored: Sequence[tuple[str, str]] = ()
    data_size: int | None = None
    is_placed: bool = True
    is_finished: bool = True
    is_reordered: bool = False
    predictions: Tensor | None = None
    blank: Mapping[str, Tensor] = field(default_factory=dict)
    fingerprints: Mapping[str, Tensor] = field(default_factory=dict)
    saved_entries: Sequence[str] = ()
    frame: Any = None
    index_checksum: int | None = None
    data_checksum: int | None = None

    def __len__(self) -> int:
        return len(self.labelled)

    def with_data_checksum(self) -> "SampleRecords":
        """Return the records with ``data_checksum`` computed from the samples' checksums, unless they have one."""
        if self.data_checksum is not None or self.checksums is None:
            return self
        ordered = self.checksums if self.positions is None else self.checksums[self.positions.argsort(stable=True)]
        return replace(self, data_checksum=checksum([ordered]))

    def rows(self, rows: Tensor) -> "SampleRecords":
        """Return the records of the samples at the indices ``rows``."""
        indices = rows.tolist()
        tensors: dict[str, Any] = {name: x[rows] for name, x in self._tensors()}
        tables: dict[str, Any] = {
            name: {
                explainer: {metric: x[rows] for metric, x in row_scores.items()}
                for explainer, row_scores in table.items()
            }
            for name, table in (("scores", self.scores), ("chance", self.chance))
        }
        tensors |= {name: {key: x[rows] for key, x in getattr(self, name).items()} for name in NAMED_TENSORS}
        groups = None if self.groups is None else [self.groups[row] for row in indices]
        entries = {name: [values[row] for row in indices] for name, values in self.entries.items()}
        return replace(self, **tensors, **tables, groups=groups, entries=entries)

    @staticmethod
    def joined(parts: Sequence["SampleRecords"], examples: int) -> "SampleRecords":
        """Concatenate the parts, dropping what some of them lack. Keep the ``examples`` best and worst samples."""
        first, *_ = parts = [part for part in parts if len(part)] or parts[:1]
        tensors: dict[str, Any] = {
            name: _concatenate([getattr(x, name) for x in parts]) for name, _ in first._tensors()
        }
        tables: dict[str, Any] = {
            name: {
                explainer: {
                    metric: torch.cat([getattr(x, name)[explainer][metric] for x in parts]) for metric in by_metric
                }
                for explainer, by_metric in getattr(first, name).items()
            }
            for name in ("scores", "chance")
        }
        for name in NAMED_TENSORS:
            by_key = [getattr(part, name) for part in parts]
            shared = (key for key in by_key[0] if all(key in x for x in by_key))
            tensors[name] = {key: torch.cat([x[key] for x in by_key]) for key in shared}
        extremes = {
            explainer: {
                metric: ends(chain(*(x.examples.get(explainer, {}).get(metric, []) for x in parts)), examples)
                for metric in first.metrics
            }
            for explainer in dict.fromkeys(chain(*(x.examples for x in parts)))
        }
        common = [name for name in first.entries if all(name in x.entries for x in parts)]
        return replace(
            first,
            **tensors,
            **tables,
            groups=None if first.groups is None else list(chain(*(x.groups or () for x in parts))),
            entries={name: list(chain(*(x.entries[name] for x in parts))) for name in common},
            examples=extremes,
            notes=list(dict.fromkeys(chain(*(x.notes for x in parts)))),
            is_placed=all(x.is_placed for x in parts),
        )

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, value) for name, value in vars(self).items() if isinstance(value, Tensor))

    def save(self, path: FilePath) -> None:
        contents: Document = {
            **{name: value for name, value in vars(self).items() if name not in _IN_MEMORY},
            "entries": {name: values for name, values in self.entries.items() if name in self.saved_entries},
            "blank": {name: flags.nonzero()[:, 0].tolist() for name, flags in self.blank.items()},
            "fingerprints": {name: from_array(x.numpy()) for name, x in self.fingerprints.items()},
            "labelled": self.labelled.tolist(),
            "metrics": {name: {k: from_number(x) for k, x in y._asdict().items()} for name, y in self.metrics.items()},
            "facts": [fact._asdict() for fact in self.facts],
            "labels": None if self.labels is None else _encode_labels(self.labels),
            "examples": _map_cells(self.examples, lambda examples: [_encode_example(x) for x in examples]),
        }
        contents |= {name: _map_cells(contents[name], from_floats) for name in ("scores", "chance")}
        contents |= {name: contents[name].tolist() for name in _INTEGERS if contents[name] is not None}
        save_document(path, _KIND, FORMAT_VERSION, contents)

    @classmethod
    def load(cls, path: FilePath) -> "SampleRecords":
        return load_document(path, _KIND, FORMAT_VERSION, cls._from_document)

    @classmethod
    def _from_document(cls, stored: Document) -> "SampleRecords":
        stored, rows = _OPTIONAL | stored, torch.arange(len(stored["labelled"]), device="cpu")
        fields = {name: stored[name] for name in cls.__dataclass_fields__ if name not in _IN_MEMORY}
        fields["blank"] = {name: torch.isin(rows, _tensor(x, torch.long)) for name, x in stored["blank"].items()}
        fields["fingerprints"] = {name: torch.from_numpy(to_array(x)) for name, x in stored["fingerprints"].items()}
        fields |= {name: _map_cells(stored[name], to_floats) for name in ("scores", "chance")}
        fields |= {name: _tensor(stored[name], torch.long) for name in _INTEGERS if stored[name] is not None}
        fields["labelled"] = _tensor(stored["labelled"], torch.bool)
        fields["metrics"] = {name: _decode_metric(**facts) for name, facts in stored["metrics"].items()}
        fields["facts"] = [DescriptionRow(**fact) for fact in stored["facts"]]
        fields["labels"] = stored["labels"] and _decode_labels(stored["labels"], len(fields["labelled"]))
        fields["groups"] = None if stored["groups"] is None else [_lists_to_tuples(x) for x in stored["groups"]]
        fields["entries"] = {name: [_lists_to_tuples(x) for x in values] for name, values in stored["entries"].items()}
        fields["examples"] = _map_cells(stored["examples"], lambda examples: [_decode_example(x) for x in examples])
        fields["unscored"] = [tuple(pair) for pair in stored["unscored"]]
        records = cls(**fields, saved_entries=list(fields["entries"]))
        columns = [x for table in (records.scores, records.chance) for row in table.values() for x in row.values()]
        columns += [*dict(records._tensors()).values(), *records.fingerprints.values()]
        lists = [*records.entries.values(), *([] if records.groups is None else [records.groups])]
        if any(len(x) != len(records) for x in (*columns, *lists)):
            raise ValueError("its lists differ in length")
        return records


def _concatenate(parts: Sequence[Tensor | None]) -> Tensor | None:
    """Concatenate the tensors. Return None if one is missing, or if their shapes do not match."""
    present = [part for part in parts if part is not None]
    return torch.cat(present) if len(present) == len(parts) and len({x.shape[1:] for x in present}) == 1 else None


def _map_cells(table: Mapping[str, Mapping[str, Any]], function: Any) -> dict[str, dict[str, Any]]:
    """Apply ``function`` to each value of a table by explainer and metric."""
    return {explainer: {metric: function(x) for metric, x in row.items()} for explainer, row in table.items()}


def _tensor(values: list[Any], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _lists_to_tuples(value: object) -> object:
    """Restore the tuples that JSON has turned into lists, so that the value is hashable."""
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value


def _decode_metric(lowest: Any, highest: Any, **facts: Any) -> MetricFacts:
    lowest, highest = (None if bound is None else float(bound) for bound in (lowest, highest))
    return MetricFacts(lowest=lowest, highest=highest, **facts)


def _encode_labels(labels: Tensor) -> Document:
    if labels.dtype == torch.bool:
        return {"width": labels.shape[1], "findings": labels.nonzero().tolist()}
    if labels.is_floating_point():
        return {"shape": list(labels.shape), "values": from_floats(labels)}
    return {"classes": labels.tolist()}


def _decode_labels(stored: Document, size: int) -> Tensor:
    if "classes" in stored:
        return _tensor(stored["classes"], torch.long)
    if "values" in stored:
        return to_floats(stored["values"]).reshape(stored["shape"])
    flags = torch.zeros(size, stored["width"], dtype=torch.bool, device="cpu")
    flags[_tensor(stored["findings"], torch.long).reshape(-1, 2).unbind(1)] = True
    return flags


def _encode_example(example: Example) -> Document:
    return {**example._asdict(), "picture": example.picture.to_document()}


def _decode_example(stored: Document) -> Example:
    return Example(stored["position"], stored["score"], stored["caption"], Picture.from_document(stored["picture"]))

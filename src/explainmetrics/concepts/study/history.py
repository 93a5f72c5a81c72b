"""The history of the rows that a TCAV callback has logged."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from explainmetrics.concepts.study.row import TCAVRow, group_names
from explainmetrics.concepts.study.tails import Array
from explainmetrics.core.checks import check_choice
from explainmetrics.core.documents import Document, from_array, to_array
from explainmetrics.evaluation.logged import Moment
from explainmetrics.plots.canvas import Plot
from explainmetrics.plots.curves import COLOURS, Chart, Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Quantity = Literal["effect", "score", "impact"]
RowKey = tuple[str, int | str, str]  # a row's layer, target and concept

_KEY_FIELDS = ("layer", "target", "concept")
_VALUE_FIELDS = {field.name: field.type for field in fields(TCAVRow) if field.name not in _KEY_FIELDS}
_MOST_STORED = 2**14  # the limit on saved rows, of about 100 bytes each
_AXES = {"effect": ("Effect, in standard deviations", 0.0), "score": ("TCAV score", 0.5), "impact": ("Impact", 0.0)}


class _HistoryEntry(NamedTuple):
    """One run on one DataLoader. ``values`` has a row per key in ``names``, and a column per numeric field."""

    moment: Moment
    names: tuple[RowKey, ...]
    values: Array


class TCAVHistory:
    """The logged rows of every run of a TCAV callback, except sanity checks and failed runs."""

    def __init__(self, runs: Iterable[_HistoryEntry] = ()) -> None:
        self._runs = list(runs)

    def __len__(self) -> int:
        """Return the number of runs. Each DataLoader counts separately."""
        return len(self._runs)

    def __repr__(self) -> str:
        return f"TCAVHistory({len(self)} runs)"

    def add(self, moment: Moment, rows: Sequence[TCAVRow]) -> None:
        """Append one DataLoader's run. It replaces a run at the same step, which resumed training may repeat."""
        names = tuple((row.layer, row.target, row.concept) for row in rows)
        values = np.array([[getattr(row, name) for name in _VALUE_FIELDS] for row in rows], np.float64)
        for index in reversed(range(len(self._runs))):
            earlier = self._runs[index]
            if moment.stage != "fit" or earlier.moment[:3] != moment[:3]:
                break
            if earlier.moment == moment:
                del self._runs[index]
        if rows:  # consecutive runs share one tuple of names, to save memory
            self._runs.append(
                _HistoryEntry(moment, next((x.names for x in self._runs[-1:] if x.names == names), names), values)
            )

    def to_dicts(self) -> list[dict[str, str | int | float]]:
        """Return a dict for each row of each run, with the run's ``stage``, ``epoch``, ``step`` and ``loader``."""
        return [
            {
                **run.moment._asdict(),
                **dict(zip(_KEY_FIELDS, name, strict=True)),
                **{key: kind(x) for (key, kind), x in zip(_VALUE_FIELDS.items(), values, strict=True)},  # type: ignore[operator]
            }
            for run in self._runs
            for name, values in zip(run.names, run.values.tolist(), strict=True)
        ]

    def of_loader(self, loader: int) -> "TCAVHistory":
        """Return a history with only the runs on the DataLoader with this index."""
        return TCAVHistory(run for run in self._runs if run.moment.loader == loader)

    def ends_at_step(self, step: int) -> bool:
        """Check whether the last run during ``fit`` was at ``step``, so that the history is of the current weights."""
        return [run.moment.step for run in self._runs if run.moment.stage == "fit"][-1:] == [step]

    def plot(self, quantity: Quantity | None = None, ax: "Axes | None" = None) -> Plot:
        """Draw the ``"effect"``, ``"score"`` or ``"impact"`` over the latest training, and return the figure and axes.

        The default is the effect, or the score for fixed CAVs. At most ten rows are drawn.
        """
        return self.chart(quantity).plot(ax)

    def chart(self, quantity: Quantity | None = None) -> Chart:
        """Return the curves that :meth:`plot` and the HTML page draw."""
        check_choice("quantity", quantity, (None, *_AXES))
        if not (runs := self._latest_training()):
            raise ValueError(
                'The history is empty. It gets the logged rows of each run, and `log_rows="summary"` logs none.'
            )
        columns = {name: np.concatenate([run.values[:, n] for run in runs]) for n, name in enumerate(_VALUE_FIELDS)}
        quantity = quantity or ("score" if np.isnan(columns["effect"]).all() else "effect")
        (label, neutral), y = _AXES[quantity], columns[quantity]
        if quantity != "score" and np.isnan(y).all():
            needs = "`concepts` and `impact=True`" if quantity == "impact" else "`concepts`"
            raise ValueError(f"No run has an {quantity}. It needs {needs}, and samples of a target.")
        indices_by_curve: dict[tuple[int, RowKey], list[int]] = {}
        for index, key in enumerate((run.moment.loader, name) for run in runs for name in run.names):
            indices_by_curve.setdefault(key, []).append(index)
        axis, ticks = _x_axis(runs)
        x = np.repeat(np.array(ticks, np.float64), [len(run.names) for run in runs])
        low, high = (columns.get(f"{quantity}_{side}", np.full_like(y, np.nan)) for side in ("low", "high"))
        named = zip(_labels(indices_by_curve), indices_by_curve.values(), strict=True)
        curves = [Curve(name, x[indices], y[indices], low[indices], high[indices]) for name, indices in named]
        curves = [curve for curve in curves if np.isfinite(curve.y).any()] or curves
        if len(curves) > len(COLOURS):
            axis = f"{axis} (the {len(COLOURS) - 1} largest of {len(curves):,} rows, and the smallest)"
            order = np.argsort([-np.nan_to_num(abs(curve.y - neutral)).max() for curve in curves], kind="stable")
            curves = [curves[n] for n in sorted([*order[: len(COLOURS) - 1], order[-1]])]
        return Chart(curves, axis, label, neutral)

    def _latest_training(self) -> list[_HistoryEntry]:
        """Return the runs of the last ``fit``, preceded by the runs of a ``validate`` at its step 0.

        Without a ``fit``, return all runs of the most recent stage.
        """
        newest_first: list[_HistoryEntry] = []
        for run in reversed(self._runs):
            if not newest_first:
                newest_first += [run] * (run.moment.stage == "fit")
                continue
            stage, epoch, step, loader = run.moment
            first = newest_first[-1].moment
            if first.stage != "fit":
                if stage != "validate" or loader >= first.loader:
                    break
            elif stage == "fit" and (step > first.step or epoch > first.epoch):
                break
            newest_first += [run] * (stage == "fit" or (stage == "validate" and step == 0))
        return newest_first[::-1] or [run for run in self._runs if run.moment.stage == self._runs[-1].moment.stage]

    def to_document(self) -> Document:
        """Return the history as JSON values. A very long one keeps every n-th run, including the first and last."""
        moments = list(dict.fromkeys(run.moment[:3] for run in self._runs))
        stride = -(-sum(len(run.names) for run in self._runs) // _MOST_STORED) or 1
        kept = {*moments[::stride], *moments[-1:]}
        runs = [run for run in self._runs if run.moment[:3] in kept]
        lists = {names: number for number, names in enumerate(dict.fromkeys(run.names for run in runs))}
        return {
            "figures": list(_VALUE_FIELDS),
            "names": [[list(name) for name in names] for names in lists],
            "runs": [[*run.moment, lists[run.names]] for run in runs],
            "values": from_array(np.concatenate([np.zeros((0, len(_VALUE_FIELDS))), *(run.values for run in runs)]).T),
        }

    @classmethod
    def from_document(cls, stored: Document) -> "TCAVHistory":
        lists = [tuple(tuple(name) for name in names) for names in stored["names"]]
        columns = dict(zip(stored["figures"], to_array(stored["values"]), strict=True))
        values, start, runs = np.stack([columns[name] for name in _VALUE_FIELDS], axis=1), 0, []
        for *moment, number in stored["runs"]:
            runs.append(
                _HistoryEntry(Moment(*moment), lists[number], values[start : (start := start + len(lists[number]))])
            )
        return cls(runs)


def _x_axis(runs: Sequence[_HistoryEntry]) -> tuple[str, list[float]]:
    """Return the name and the values of the first counter that tells one loader's runs apart."""
    moments = [run.moment for run in runs]
    is_training = moments[-1].stage == "fit"
    if len({(x.loader, x.epoch) for x in moments}) == len(runs) and all(x.stage == moments[-1].stage for x in moments):
        return "Epoch", [x.epoch for x in moments]
    if is_training or len({(x.loader, x.step) for x in moments}) == len(runs):
        return "Step", [x.step for x in moments]
    return "Run", [sum(other.loader == x.loader for other in moments[:n]) for n, x in enumerate(moments)]


def _labels(keys: Iterable[tuple[int, RowKey]]) -> list[str]:
    """Name each curve by its concept, and by whatever else differs between the curves."""
    loaders, names = zip(*keys, strict=True)
    groups = group_names([name[:2] for name in names])
    labels = [
        f"{group}: {name[2]}" if len(set(groups)) > 1 else name[2] for group, name in zip(groups, names, strict=True)
    ]
    return [f"{x} (loader {n})" if len(set(loaders)) > 1 else x for x, n in zip(labels, loaders, strict=True)]

"""Which of a report's figures a ``TCAVCallback`` logs, and under which keys."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal, NamedTuple

from explainmetrics.concepts.study.options import Study
from explainmetrics.concepts.study.report import TCAVReport

# Every row, none but the counts of findings, or the rows of some (target, concept) pairs.
LoggedRows = Literal["all", "summary"] | Sequence[tuple[int | str, str]]


class Entry(NamedTuple):
    """A key, with the field that it logs: of one row, or summed over several."""

    key: str
    field: str
    rows: range

    def value(self, report: TCAVReport) -> float:
        return float(sum(getattr(report.rows[row], self.field) for row in self.rows))


def check_logged_rows(logged: LoggedRows, study: Study) -> None:
    if logged == "summary" and study.concepts is None:
        raise ValueError("Fixed `cavs` have no test, and so no summary of findings. Choose `log_rows` by name.")
    if logged not in ("all", "summary"):
        targets, concepts = set(map(str, study.targets)), {name for names in study.names for name in names}
        for pair in logged:
            if isinstance(pair, str) or len(pair) != 2 or str(pair[0]) not in targets or str(pair[1]) not in concepts:
                raise ValueError(
                    f"`log_rows` must be 'all', 'summary', or pairs of one of the targets and one of the concepts; "
                    f"got {logged if isinstance(logged, str) else pair!r}."
                )


def entries(name: str, layers: Sequence[object], study: Study, logged: LoggedRows) -> Iterator[Entry]:
    fields = {name: "score"}
    if study.concepts is not None:
        fields |= {f"{name}_p": "p_adjusted", f"{name}_specific": "specific"}
        fields |= {f"{name}_impact": "impact"} if study.options.impact else {}
    accuracy = "cav_accuracy" if name == "tcav" else f"{name}_cav_accuracy"
    chosen = set() if isinstance(logged, str) else {(str(target), str(concept)) for target, concept in logged}
    start = 0
    for layer, concepts in zip(layers, study.names, strict=True):
        rows = range(start, start := start + len(study.targets) * len(concepts))
        if logged == "summary":
            yield from (Entry(f"{name}_summary/{layer}/{field}", field, rows) for field in ("significant", "specific"))
        with_accuracy = set()
        for row, (target, concept) in zip(rows, product(study.targets, concepts), strict=True):
            if logged == "all" or (str(target), concept) in chosen:
                for prefix, field in fields.items():
                    yield Entry(f"{prefix}/{layer}/{target}/{concept}", field, range(row, row + 1))
                if study.concepts is not None and concept not in with_accuracy:
                    with_accuracy.add(concept)
                    yield Entry(f"{accuracy}/{layer}/{concept}", "accuracy", range(row, row + 1))

"""Comparing the settings of two runs."""

from typing import Any

from explainmetrics.results.sample_records import Settings

# What two models may differ in, and still be measured alike. Their tasks are compared as they were settled.
OF_THE_MODEL = ("the model", "the given attributions", "the layers", "`task`", "`batch_size`", "`examples`")


def first_difference(ours: Settings, theirs: Settings, ignored: tuple[str, ...] = ()) -> str | None:
    for name in dict.fromkeys([*ours, *theirs]):
        if name not in ignored and ours.get(name) != theirs.get(name):
            return f"{name} ({_brief(ours.get(name), theirs.get(name))})"
    return None


def _brief(ours: Any, theirs: Any) -> str:
    """Only the part that differs."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return next(_brief(a, b) for a, b in zip(ours, theirs, strict=True) if a != b)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        name = next(x for x in (*ours, *theirs) if ours.get(x, ...) != theirs.get(x, ...))
        return f"{name}: {_brief(ours.get(name), theirs.get(name))}"
    return f"{ours!r} against {theirs!r}"

"""Comparing the settings of two runs."""

from typing import Any

from explainmetrics.results.sample_records import Settings

# The settings that may differ when two models are compared. The inferred tasks are compared in place of `task`.
MODEL_SPECIFIC_SETTINGS = ("the model", "the given attributions", "the layers", "`task`", "`batch_size`", "`examples`")


def first_difference(ours: Settings, theirs: Settings, ignored: tuple[str, ...] = ()) -> str | None:
    """Describe the first setting that differs, for an error message. Return None if all but ``ignored`` agree."""
    for name in dict.fromkeys([*ours, *theirs]):
        if name not in ignored and ours.get(name) != theirs.get(name):
            return f"{name} ({_describe_difference(ours.get(name), theirs.get(name))})"
    return None


def _describe_difference(first: Any, second: Any) -> str:
    """Describe only the innermost part in which two unequal values differ."""
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return next(_describe_difference(a, b) for a, b in zip(first, second, strict=True) if a != b)
    if isinstance(first, dict) and isinstance(second, dict):
        name = next(x for x in (*first, *second) if first.get(x, ...) != second.get(x, ...))
        return f"{name}: {_describe_difference(first.get(name), second.get(name))}"
    return f"{first!r} against {second!r}"

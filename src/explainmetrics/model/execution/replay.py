"""Calling a submodule as a validation step does, and picking one output from its result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from explainmetrics.core.checks import describe
from explainmetrics.core.types import Forward, Model, OutputChoice
from explainmetrics.data.nested import Constant
from explainmetrics.data.objects import Path, part_at, parts_of
from explainmetrics.model.execution.arguments import Signature, arguments_from
from explainmetrics.model.execution.calling import call
from explainmetrics.model.execution.modes import override

_CROP = "__crop__"


@dataclass(frozen=True)
class OutputPicker:
    """Picks one tensor from a call's result. By default it returns the result unchanged.

    Attributes:
        choice: The user's ``output`` option.
        path: Where the tensor is in the result, if that was inferred from the validation step.
        indices: What the step then indexes it with, such as ``[:, -1]``.
        flattens: Whether to turn a shape such as ``(B, 1, n)`` into ``(B, n)``.
    """

    choice: OutputChoice | None = None
    path: Path = ()
    indices: tuple[Any, ...] = ()
    flattens: bool = False

    def __call__(self, result: object) -> object:
        output: Any = part_at(result, self.path) if self.choice is None else _select_output(result, self.choice)
        for index in self.indices:
            output = output[index]
        return output.flatten(1) if self.flattens else output


@dataclass(frozen=True)
class Replay:
    """A ``forward`` that repeats the step's call of the model on other inputs.

    Attributes:
        module: The name of the submodule that is called.
        signature: How the step passes its arguments. None means ``module(x)``, ``module(*xs)`` or ``module(**xs)``.
        skips_hooks: Whether the step calls ``module.forward``, so that the module's own hooks do not run.
        in_train_mode: The names of the modules that the step runs in train mode.
    """

    module: str = ""
    signature: Signature | None = None
    output: OutputPicker = OutputPicker()
    skips_hooks: bool = False
    in_train_mode: tuple[str, ...] = ()

    def __call__(self, model: Model, inputs: object) -> object:
        root = cast(nn.Module, model)
        output = self.output
        if isinstance(inputs, dict) and _CROP in inputs:
            inputs = dict(inputs)
            output = replace(output, indices=inputs.pop(_CROP).value)
        module, arguments = root.get_submodule(self.module), arguments_from(inputs, self.signature)
        with override(map(root.get_submodule, self.in_train_mode), "training", True):
            if arguments is None:
                return output(call(module, inputs))
            args, kwargs = arguments.split()
            return output((module.forward if self.skips_hooks else module)(*args, **kwargs))

    def as_forward(self) -> Forward | None:
        """Return this as a ``forward``, or None for a plain call, so that a user's explainer gets the model itself."""
        return None if self == Replay() else self


def with_crop(inputs: Any, indices: tuple[object, ...]) -> object:
    """Add ``indices`` to a dict of inputs. A :class:`Replay` then slices the output with them, not with its own."""
    return {**inputs, _CROP: Constant(indices)}


def _select_output(result: Any, choice: OutputChoice) -> object:
    """Apply the user's ``output`` option, which is a function, an index, a key or an attribute name."""
    if callable(choice):
        return cast(Callable[[object], object], choice)(result)
    if isinstance(result, Tensor):
        raise ValueError(
            f"`output={choice!r}` names a part of the model's result, which is {describe(result)}. Leave `output` "
            "out, choose a column with `target`, or pass a function of the result."
        )
    try:
        return result[choice] if isinstance(choice, int) or isinstance(result, Mapping) else getattr(result, choice)
    except (AttributeError, LookupError, TypeError):
        known = ", ".join(map(repr, result if isinstance(result, Mapping) else parts_of(result)))
        raise ValueError(f"`output={choice!r}` is not in the model's result, which has {known}.") from None


def outputs_differ(ours: Tensor, steps: Tensor, coarsest: torch.dtype = torch.float32) -> Tensor:
    """Check whether our output differs from the step's, which has as many elements, by more than rounding.

    The result is a boolean scalar tensor, so that the device need not synchronize.
    """
    is_half = not {torch.float16, torch.bfloat16}.isdisjoint((ours.dtype, steps.dtype, coarsest))
    rounding = 0.05 if is_half else 1e-4 if ours.device.type == "cpu" else 5e-3  # a GPU may compute in TF32
    ours, steps = (x.detach().to(ours.device).float().nan_to_num(0, 0, 0) for x in (ours, steps.reshape(ours.shape)))
    # An untrained model's outputs are mostly its biases, so what counts is their spread over the samples.
    spread = (steps.amax(0) - steps.amin(0)).max()
    return (ours - steps).abs().max() > 0.01 * spread + rounding * steps.abs().max()

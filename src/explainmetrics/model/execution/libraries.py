"""Workarounds for what transformers, Accelerate and DeepSpeed do to a model. They use some private names."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from torch import nn
from torch.utils.checkpoint import checkpoint

from explainmetrics.core.types import Model
from explainmetrics.model.execution.parts import Parts

_CHECKPOINT = "_gradient_checkpointing_func"


@contextmanager
def checkpointing_as_in_training(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Keep the gradient checkpointing of transformers layers active in eval mode.

    transformers checkpoints a layer only in train mode. So each such layer is put in train mode, and switched to eval
    mode just while its ``forward`` runs.
    """
    layers = [
        part for part in modules if vars(part).get("gradient_checkpointing") is True and _checkpoints_itself(part)
    ]
    before = [{name: vars(layer).get(name) for name in ("training", _CHECKPOINT)} for layer in layers]
    try:
        for layer in layers:
            vars(layer).update({"training": True, _CHECKPOINT: partial(_checkpointed, layer)})
        yield
    finally:
        for layer, attributes in zip(layers, before, strict=True):
            vars(layer).update(attributes)


def _checkpoints_itself(module: nn.Module) -> bool:
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


def _checkpointed(layer: nn.Module, function: Callable[..., object], *args: object) -> object:
    def in_eval_mode(*args: object) -> object:
        layer.training = False
        try:
            return function(*args)
        finally:
            layer.training = True

    return checkpoint(in_eval_mode, *args, use_reentrant=False)


@contextmanager
def without_accelerates_autocast(module: nn.Module) -> Iterator[None]:
    """Remove Accelerate's autocast wrapper from ``forward`` inside the block. It cannot be disabled from outside."""
    wrapped = [vars(part) for part in Parts.of(module).modules if {"forward", "_original_forward"} <= vars(part).keys()]
    before = [attributes["forward"] for attributes in wrapped]
    try:
        for attributes in wrapped:
            attributes["forward"] = attributes["_original_forward"]
        yield
    finally:
        for attributes, forward in zip(wrapped, before, strict=True):
            attributes["forward"] = forward


def unwrap_deepspeed(model: Model) -> Model:
    """Unwrap a DeepSpeed engine, which expects a training step. Its hooks stay on the returned module."""
    if not any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__):
        return model
    if type(model).__name__ != "DeepSpeedEngine":
        raise RuntimeError(f"A {type(model).__name__} has not been tested. Evaluate the model without its engine.")
    return cast(Model, cast(Any, model).module)


def are_partitioned(weights: Iterable[nn.Parameter]) -> bool:
    """Check for DeepSpeed ZeRO stage 3, whose hooks gather each module's weights when it is called."""
    return any("ds_id" in vars(weight) for weight in weights)

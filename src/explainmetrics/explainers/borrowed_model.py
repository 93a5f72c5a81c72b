"""Lending a model to the code of others, which calls and differentiates it in its own way."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn

from explainmetrics.core.checks import unannotated
from explainmetrics.core.nested import map_tensors
from explainmetrics.core.types import Model
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.modes import differentiable_embeddings, own_weight_gradients
from explainmetrics.model.execution.outputs import find_output
from explainmetrics.model.scores import opposite
from explainmetrics.model.trace.endings import Scale, exact_slopes, find_ending
from explainmetrics.model.trace.graph import Trace


@contextmanager
def lent(model: BoundModel) -> Iterator[None]:
    """Modes in which any gradient can be taken, and none reaches the training run."""
    with model.measuring(grad=True), own_weight_gradients(model.module), differentiable_embeddings(model.module):
        yield


@contextmanager
def as_callee(model: BoundModel, scale: Scale, *, class_zero: bool) -> Iterator[Model]:
    """The user's own model, with exact gradients and, if asked, class 0's score for its single output."""
    callee = model.model if model.forward is None else partial(model.forward, model.model)
    if scale == "logit" and not class_zero:
        yield callee
        return
    trace = None if scale == "logit" else Trace(model.module)

    def finish(outputs: object) -> object:
        source = find_output(outputs).source
        if trace is not None:
            exact_slopes(find_ending(trace.node(source), model.module), trace)
            trace.forget()
        if not class_zero:
            return outputs
        return map_tensors(unannotated(outputs), lambda x: opposite(x, scale) if x is source else x)

    with trace or nullcontext():
        if isinstance(callee, nn.Module) and not isinstance(callee, torch.jit.ScriptModule):
            with callee.register_forward_hook(lambda module, args, outputs: finish(outputs)):
                yield callee
        else:
            yield lambda *args, **kwargs: finish(callee(*args, **kwargs))

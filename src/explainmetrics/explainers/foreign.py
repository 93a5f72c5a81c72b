"""Explainers that are the code of others: we pick the classes, lend them the model, and read what they return."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from explainmetrics.core.draws import seed_of
from explainmetrics.core.pickling import PicklesLambdas
from explainmetrics.core.randomness import device_state, keep_random_state
from explainmetrics.core.rows import per_row
from explainmetrics.core.types import Model
from explainmetrics.data.batch import Batch, Held
from explainmetrics.data.conversion import as_tensor, unannotated
from explainmetrics.data.nested import fresh, map_tensors, tensors_in
from explainmetrics.explainers.base import Explainer, Explanation, Request
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import call, to_model
from explainmetrics.model.execution.libraries import without_accelerates_autocast
from explainmetrics.model.execution.modes import (
    PASS_LOCK,
    deterministic_if_possible,
    differentiable_embeddings,
    own_weight_gradients,
)
from explainmetrics.model.execution.outputs import find_output
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.scores import opposite
from explainmetrics.model.trace.endings import Scale, exact_slopes, find_ending
from explainmetrics.model.trace.graph import Trace

# From the model, the inputs and each sample's output (None for a single one) to attributions.
Attribute = Callable[[Model, object, Tensor | None], object]
Options = Mapping[str, object]


class ForeignExplainer(Explainer):
    """``options`` are the user's keywords for their method."""

    def __init__(self, options: Options) -> None:
        self._options, self._draws_on_device = dict(options), False

    @abstractmethod
    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        """The attributions for the request's classes. It is called while the model is lent."""

    def explain(self, request: Request) -> Explanation:
        """It sees the user's own batches, which its draws and its memory depend on."""
        if not self.explains_rows_alone and len(parts := request.parts()) > 1:
            maps, _, classes = zip(*map(self.explain, parts), strict=True)
            whole = replace(request, batch=replace(request.batch, classes=torch.cat(classes)))
            return whole.answer(*map(torch.cat, zip(*maps, strict=True)))
        if (unscaled := request.model.unscaled_precision) is not None:
            model = replace(request.model, precision=unscaled)
            request = replace(request, model=model, batch=model.prepare(request.batch))
        found, layouts = request.outline, request.layouts
        found.facts.check_independent()
        # Their gradients cannot be scaled against float16's underflow.
        is_rough = found.facts.coarsest == torch.float16
        in_float32 = without_accelerates_autocast(request.model.module) if is_rough else nullcontext()
        with PASS_LOCK, in_float32, lent(request.model):
            # Inside, since tensors of inference mode cannot take part in a backward pass.
            own = {name: self._own_rows(name, value, request.batch) for name, value in self._options.items()}
            options = to_model(own, request.model.module)
            attribute = partial(self._seeded, partial(self.attribute, request, options), found, request.seed)
            attributions = deterministic_if_possible(attribute)
        for x, role, layout in zip(attributions, request.roles, [] if request.model.layers else layouts, strict=False):
            if role.is_float:
                found.scores.check_one_class(x, layout.shape)
        return request.answer(*attributions)

    def _own_rows(self, name: str, option: object, batch: Batch) -> object:
        """An option's rows for this batch, if it has one for each sample of the data."""
        if type(option) is tuple:
            return tuple(self._own_rows(name, item, batch) for item in option)
        if type(option) is dict:
            return {key: self._own_rows(name, item, batch) for key, item in option.items()}
        shape = (len(option),) if isinstance(option, list) else tuple(getattr(option, "shape", ()))
        if not shape or not isinstance(option, Sized) or not batch.has_row_per_sample(option):
            return option
        fits_one_sample = any(_broadcasts(shape, x.shape[1:]) for x in tensors_in(batch.inputs))
        return batch.own_rows(option, name) if self._is_per_sample(name, fits_one_sample) else option

    @abstractmethod
    def _is_per_sample(self, name: str, fits_one_sample: bool) -> bool:
        """For an option that is as long as the data, and may have the shape of a sample's features as well."""

    def _seeded(self, attribute: Callable[[], tuple[Tensor, ...]], found: Pass, seed: int) -> tuple[Tensor, ...]:
        """The global generators are put back after each batch, so without this, every batch would draw the same."""
        seed, device = seed_of(seed, found.batch.positions_of(found.size).tolist()), found.scores.table.device
        if not self._draws_on_device:  # seeding a device disturbs cuDNN, so that waits until it is seen to be needed
            before = device_state(device)
            with keep_random_state(None, seed):
                attributions = attribute()
            if torch.equal(device_state(device), before):
                return attributions
            self._draws_on_device = True
        with keep_random_state(device, seed):
            return attribute()


class FunctionExplainer(PicklesLambdas, ForeignExplainer):
    """The user's ``function(model, inputs, target)``."""

    def __init__(self, function: Callable[..., object], options: Options) -> None:
        super().__init__(options)
        self._function = function

    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        return on_users_model(partial(self._function, **options), request)

    def _is_per_sample(self, name: str, fits_one_sample: bool) -> bool:
        if fits_one_sample:
            raise ValueError(
                f"`attribute_kwargs[{name!r}]` could have an entry for each sample or for each feature, since there "
                "are as many of both. Bind it with `functools.partial` to pass it whole, or give it one more axis."
            )
        return True


def on_users_model(attribute: Attribute, request: Request) -> tuple[Tensor, ...]:
    """Run code that calls the model itself. A single output's class 0 takes a second call, with that output turned."""
    model, found, classes = request.model, request.outline, request.classes.clamp(min=0)

    def run(target: Tensor | None, *, class_zero: bool = False) -> tuple[Tensor, ...]:
        with as_callee(model, found.scores.scale, class_zero=class_zero) as callee:
            # This code hands its inputs to the model itself, so they need their subclasses.
            copies = model.caller.with_subclasses(fresh(found.batch.inputs))
            require_gradients(copies, request.roles)
            if isinstance(copies, Held):
                result = attribute(lambda changed: callee(found.batch.like_inputs(changed)), copies.inputs, target)
            else:
                result = attribute(callee, copies, target)
            return read_result(result, found.size)

    if not request.task.is_single:
        return run(classes)
    for_one = run(None)
    may_turn = request.task.has_two_sides or request.batch.classes is not None or found.batch.follows_positions
    if not may_turn or not (model.is_sharded or (request.classes == 0).any()):
        return for_one
    for_one = fresh(for_one)  # the explainer may reuse its buffer
    with _modules_called(model.module) as called:
        for_zero = run(None, class_zero=True)
    if called and model.forward is None and model.module not in called:
        raise ValueError(
            "The model has one output, so samples of class 0 are explained by turning that output round, but the "
            "explainer calls only a part of the model. Have it call `model`, or pass `target=0` to explain the "
            "output as it is for every sample."
        )
    return tuple(one.where(per_row(classes == 1, one), zero) for one, zero in zip(for_one, for_zero, strict=True))


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(n in (1, size) for n, size in zip(shape[::-1], to[::-1], strict=False))


def require_gradients(copies: object, inputs: Sequence[InputRole]) -> None:
    """Make the explained float tensors among ``copies`` differentiable."""
    tensors = tensors_in(copies)
    for role in inputs:
        tensors[role.position].requires_grad_(role.is_float)


def read_result(result: object, size: int) -> tuple[Tensor, ...]:
    items = result if isinstance(result, tuple) else (result,)
    tensors = tuple(as_tensor(item, "attributions").detach() for item in items)
    for tensor in tensors:
        if tensor.shape[:1] != (size,):
            raise ValueError(
                f"The explainer returned shape {tuple(tensor.shape)} for {size} samples. "
                "Have it return only the attributions, with a row per sample."
            )
    return tensors


@contextmanager
def _modules_called(module: nn.Module) -> Iterator[set[nn.Module]]:
    called: set[nn.Module] = set()
    with ExitStack() as stack:
        for part in module.modules():
            if not isinstance(part, torch.jit.ScriptModule):
                stack.enter_context(part.register_forward_pre_hook(lambda part, args: called.add(part)))
        yield called


@contextmanager
def lent(model: BoundModel) -> Iterator[None]:
    """Modes in which any gradient can be taken, and none reaches the training run."""
    with model.measuring(grad=True), own_weight_gradients(model.module), differentiable_embeddings(model.module):
        yield


@contextmanager
def as_callee(model: BoundModel, scale: Scale, *, class_zero: bool) -> Iterator[Model]:
    """The user's own model, rewound for each call, with exact gradients and, if asked, class 0's single output."""
    callee: Model = model.model if model.forward is None else partial(call, model.model, forward=model.forward)
    if scale == "logit" and not class_zero and not model.keeps_state:
        yield callee
        return
    trace = None if scale == "logit" else Trace(model.module)

    def finish(outputs: object) -> object:
        if trace is not None:
            exact_slopes(find_ending(trace.node(find_output(outputs).source), model.module), trace)
            trace.forget()
        if not class_zero:
            return outputs
        source = find_output(outputs).source
        return map_tensors(unannotated(outputs), lambda x: opposite(x, scale) if x is source else x)

    def rewound(*args: object, **kwargs: object) -> object:
        model.caller.guard.rewind()
        return finish(callee(*args, **kwargs))

    with trace or nullcontext():
        if isinstance(callee, nn.Module) and not isinstance(callee, torch.jit.ScriptModule):
            with (
                callee.register_forward_pre_hook(lambda module, args: model.caller.guard.rewind(), prepend=True),
                callee.register_forward_hook(lambda module, args, outputs: finish(outputs)),
            ):
                yield callee
        else:
            yield rewound

"""Running third-party explainers: we pick the classes, give them the model, and validate what they return."""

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
    protect_weight_gradients,
)
from explainmetrics.model.execution.outputs import find_output
from explainmetrics.model.passes import Pass
from explainmetrics.model.probing.input_roles import InputRole
from explainmetrics.model.scores import opposite
from explainmetrics.model.trace.endings import Scale, attach_exact_gradients, find_ending
from explainmetrics.model.trace.graph import Trace

# `attribute(model, inputs, target)`, where `target` is each sample's output index, or None for a single output.
Attribute = Callable[[Model, object, Tensor | None], object]
Options = Mapping[str, object]


class ForeignExplainer(Explainer):
    """The base class of explainers that run third-party code. ``options`` are the keywords to pass to it."""

    def __init__(self, options: Options) -> None:
        self._options, self._draws_on_device = dict(options), False

    @property
    def baselines(self) -> tuple[object, ...]:
        return (self._options["baselines"],) if "baselines" in self._options else ()

    @abstractmethod
    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        """Return the ``(B, ...)`` attributions for the request's classes. It runs inside :func:`_explainer_modes`."""

    def explain(self, request: Request) -> Explanation:
        """Run the method on each of the user's original batches, since its draws and memory use depend on them."""
        if not self.explains_rows_alone and len(parts := request.parts()) > 1:
            maps, _, classes = zip(*map(self.explain, parts), strict=True)
            whole = replace(request, batch=replace(request.batch, classes=torch.cat(classes)))
            return whole.answer(*map(torch.cat, zip(*maps, strict=True)))
        if (unscaled := request.model.unscaled_precision) is not None:
            model = replace(request.model, precision=unscaled)
            request = replace(request, model=model, batch=model.prepare(request.batch))
        forward_pass, layouts = request.outline, request.layouts
        forward_pass.facts.check_independent()
        # We cannot scale a third party's gradients against float16 underflow, so autocast is turned off.
        is_float16 = forward_pass.facts.coarsest == torch.float16
        in_float32 = without_accelerates_autocast(request.model.module) if is_float16 else nullcontext()
        with PASS_LOCK, in_float32, _explainer_modes(request.model):
            # Convert the options inside the block, since inference tensors cannot be used in a backward pass.
            batch_options = {
                name: self._batch_rows(name, value, request.batch) for name, value in self._options.items()
            }
            options = to_model(batch_options, request.model.module)
            attribute = partial(self._seeded, partial(self.attribute, request, options), forward_pass, request.seed)
            attributions = deterministic_if_possible(attribute)
        for x, role, layout in zip(attributions, request.roles, [] if request.model.layers else layouts, strict=False):
            if role.is_float:
                forward_pass.scores.check_one_class(x, layout.shape)
        return request.answer(*attributions)

    def _batch_rows(self, name: str, option: object, batch: Batch) -> object:
        """Return this batch's rows of an option with one row per sample of the dataset, or else the whole option."""
        if type(option) is tuple:
            return tuple(self._batch_rows(name, item, batch) for item in option)
        if type(option) is dict:
            return {key: self._batch_rows(name, item, batch) for key, item in option.items()}
        shape = (len(option),) if isinstance(option, list) else tuple(getattr(option, "shape", ()))
        if not shape or not isinstance(option, Sized) or not batch.has_row_per_sample(option):
            return option
        fits_one_sample = any(_broadcasts(shape, x.shape[1:]) for x in tensors_in(batch.inputs))
        return batch.own_rows(option, name) if self._is_per_sample(name, fits_one_sample) else option

    @abstractmethod
    def _is_per_sample(self, name: str, fits_one_sample: bool) -> bool:
        """Decide whether an option that is as long as the dataset has one entry per sample.

        ``fits_one_sample`` says that its shape also broadcasts to the features of a single sample.
        """

    def _seeded(self, attribute: Callable[[], tuple[Tensor, ...]], forward_pass: Pass, seed: int) -> tuple[Tensor, ...]:
        """Call ``attribute`` with a seed derived from the samples' indices in the dataset.

        The global random state is restored after each batch, so every batch would otherwise draw the same numbers.
        """
        seed, device = (
            seed_of(seed, forward_pass.batch.positions_of(forward_pass.size).tolist()),
            forward_pass.scores.table.device,
        )
        if not self._draws_on_device:  # seeding a device disturbs cuDNN, so do it only if the method draws there
            before = device_state(device)
            with keep_random_state(None, seed):
                attributions = attribute()
            if torch.equal(device_state(device), before):
                return attributions
            self._draws_on_device = True
        with keep_random_state(device, seed):
            return attribute()


class FunctionExplainer(PicklesLambdas, ForeignExplainer):
    """Wraps the user's ``function(model, inputs, target)``."""

    def __init__(self, function: Callable[..., object], options: Options) -> None:
        super().__init__(options)
        self._function = function

    def attribute(self, request: Request, options: Options) -> tuple[Tensor, ...]:
        return attribute_with_users_model(partial(self._function, **options), request)

    def _is_per_sample(self, name: str, fits_one_sample: bool) -> bool:
        if fits_one_sample:
            raise ValueError(
                f"`attribute_kwargs[{name!r}]` could have an entry for each sample or for each feature, since there "
                "are as many of both. Bind it with `functools.partial` to pass it whole, or give it one more axis."
            )
        return True


def _call_with_held(callee: Model, batch: Batch, *args: object, **kwargs: object) -> object:
    """Call the model as an explainer does, with one container of inputs or with their parts as arguments."""
    return callee(batch.attach_held(kwargs or (args[0] if len(args) == 1 else args)))


def attribute_with_users_model(attribute: Attribute, request: Request) -> tuple[Tensor, ...]:
    """Run an explainer that calls the user's model directly, and return its attributions.

    For a one-logit model, samples of class 0 need a second run, in which the model returns class 0's score.
    """
    model, forward_pass, classes = request.model, request.outline, request.classes.clamp(min=0)

    def run(target: Tensor | None, *, class_zero: bool = False) -> tuple[Tensor, ...]:
        with as_callee(model, forward_pass.batch, forward_pass.scores.scale, class_zero=class_zero) as callee:
            # This code hands its inputs to the model itself, so they need their subclasses.
            copies = model.caller.with_subclasses(fresh(forward_pass.batch.inputs))
            require_gradients(copies, request.roles)
            if isinstance(copies, Held):
                result = attribute(partial(_call_with_held, callee, forward_pass.batch), copies.inputs, target)
            else:
                result = attribute(callee, copies, target)
            return read_result(result, forward_pass.size)

    if not request.task.is_single:
        return run(classes)
    for_one = run(None)
    may_have_class_zero = (
        request.task.is_single_output_binary
        or request.batch.classes is not None
        or forward_pass.batch.follows_positions
    )
    if not may_have_class_zero or not (model.is_sharded or (request.classes == 0).any()):
        return for_one
    for_one = fresh(for_one)  # the explainer may reuse its buffer
    with _modules_called(model.module) as called:
        for_zero = run(None, class_zero=True)
    if called and model.forward is None and model.module not in called:
        raise ValueError(
            "The model has one output, so samples of class 0 are explained by negating that output, but the "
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
    """Return an explainer's result as a tuple of detached tensors. Raise unless each has ``size`` rows."""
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
    """Yield a set that collects the modules that are called inside the block."""
    called: set[nn.Module] = set()
    with ExitStack() as stack:
        for part in module.modules():
            if not isinstance(part, torch.jit.ScriptModule):
                stack.enter_context(part.register_forward_pre_hook(lambda part, args: called.add(part)))
        yield called


@contextmanager
def _explainer_modes(model: BoundModel) -> Iterator[None]:
    """Enter modes in which an explainer can take any gradient without affecting the training run."""
    with model.measuring(grad=True), protect_weight_gradients(model.module), differentiable_embeddings(model.module):
        yield


@contextmanager
def as_callee(model: BoundModel, batch: Batch, scale: Scale, *, class_zero: bool) -> Iterator[Model]:
    """Yield the user's model for an explainer to call, with its state reset before each call.

    Gradients through a final softmax or sigmoid are exact. With ``class_zero``, a one-logit model returns the score of
    class 0.
    """
    is_direct = model.forward is None and batch.source is None
    callee: Model = model.model if is_direct else partial(call, model.model, forward=model.forward)
    if scale == "logit" and not class_zero and not model.keeps_state:
        yield callee
        return
    trace = None if scale == "logit" else Trace(model.module)

    def finish(outputs: object) -> object:
        if trace is not None:
            attach_exact_gradients(find_ending(trace.node(find_output(outputs).source), model.module), trace)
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

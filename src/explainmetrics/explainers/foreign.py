"""Explainers that are the code of others: we pick the classes, lend them the model, and read what they return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from explainmetrics.core.batch import Batch, Held
from explainmetrics.core.checks import as_tensor
from explainmetrics.core.draws import fingerprints, seed_of
from explainmetrics.core.nested import fresh, tensors_in
from explainmetrics.core.randomness import device_state, keep_random_state
from explainmetrics.core.rows import per_row
from explainmetrics.core.types import FeatureNames, Model
from explainmetrics.explainers.base import Explanation, explained_inputs, explained_sites
from explainmetrics.explainers.borrowed_model import as_callee, lent
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.calling import to_model
from explainmetrics.model.facts.input_roles import InputRole
from explainmetrics.model.layout import Layout
from explainmetrics.model.passes import Pass
from explainmetrics.model.scores import ClassChooser

# From the model, the inputs and each sample's output (None for a single one) to attributions.
Attribute = Callable[[Model, object, Tensor | None], object]


class ForeignExplainer(ABC):
    """``options`` are the user's keywords for their method."""

    scales_gradients = False

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options, self._draws_on_device = dict(options), False

    @property
    def own_layer(self) -> nn.Module | None:
        return None

    @abstractmethod
    def attribute(
        self, model: BoundModel, found: Pass, inputs: Sequence[InputRole], classes: Tensor, signs_matter: bool
    ) -> tuple[Tensor, ...]:
        """The attributions for these classes. It is called while the model is lent."""

    def explain(
        self, model: BoundModel, batch: Batch, chooser: ClassChooser, features: FeatureNames | None, seed: int
    ) -> Explanation:
        inputs = explained_inputs(model, batch, features)
        sites = explained_sites(model, inputs)
        found = model.outline(batch, sites, scores=chooser.needs_scores)
        layouts = found.layouts(sites) if sites else []
        found.facts.check_independent()
        classes = chooser.choose(found.scores, batch)
        with lent(model):  # whose tensors, unlike those of inference mode, can take part in a backward pass
            attribute = partial(self.attribute, model, found, inputs, classes.clamp(min=0), chooser.signs_matter)
            attributions = self._seeded(attribute, found, seed)
        for x, role, layout in zip(attributions, inputs, [] if model.layers else layouts, strict=False):
            if role.is_float:
                found.scores.check_one_class(x, layout.shape)
        return Explanation(attributions, _match(attributions, layouts), classes, found.scores.is_single)

    def _seeded(self, attribute: Callable[[], tuple[Tensor, ...]], found: Pass, seed: int) -> tuple[Tensor, ...]:
        """The global generators are put back after each batch, so without this, every batch would draw the same."""
        contents = [fingerprints(x.reshape(1, -1)).item() for x in tensors_in(found.batch.inputs)]
        seed, device = seed_of(seed, contents), found.scores.table.device
        if not self._draws_on_device:  # seeding a device disturbs cuDNN, so that waits until it is seen to be needed
            before = device_state(device)
            with keep_random_state(None, seed):
                attributions = attribute()
            if torch.equal(device_state(device), before):
                return attributions
            self._draws_on_device = True
        with keep_random_state(device, seed):
            return attribute()


class FunctionExplainer(ForeignExplainer):
    """The user's ``function(model, inputs, target)``."""

    def __init__(self, function: Callable[..., object], options: Mapping[str, object]) -> None:
        super().__init__(options)
        self._function = function

    def attribute(
        self, model: BoundModel, found: Pass, inputs: Sequence[InputRole], classes: Tensor, signs_matter: bool
    ) -> tuple[Tensor, ...]:
        def attribute(callee: Model, copies: object, target: Tensor | None) -> object:
            return self._function(callee, copies, target, **to_model(self._options, model.module))

        return on_users_model(attribute, model, found, inputs, classes, signs_matter)


def on_users_model(
    attribute: Attribute, model: BoundModel, found: Pass, inputs: Sequence[InputRole], classes: Tensor, signed: bool
) -> tuple[Tensor, ...]:
    """Run code that calls the model itself. A single output's class 0 takes a second call, with that output turned."""

    def run(target: Tensor | None, *, class_zero: bool = False) -> tuple[Tensor, ...]:
        with as_callee(model, found.scores.scale, class_zero=class_zero) as callee:
            copies = variable_copies(found.batch, inputs)
            if isinstance(copies, Held):
                result = attribute(lambda changed: callee(found.batch.like_inputs(changed)), copies.inputs, target)
            else:
                result = attribute(callee, copies, target)
            return read_result(result, found.size)

    if not found.scores.is_single:
        return run(classes)
    for_one = run(None)
    if not signed or not (model.is_sharded or (classes == 0).any()):
        return for_one
    with _modules_called(model.module) as called:
        for_zero = run(None, class_zero=True)
    if called and model.forward is None and model.module not in called:
        raise ValueError(
            "The model has one output, so samples of class 0 are explained by turning that output round, but the "
            "explainer calls only a part of the model. Have it call `model`, or pass `target=0` to explain the "
            "output as it is for every sample."
        )
    return tuple(one.where(per_row(classes == 1, one), zero) for one, zero in zip(for_one, for_zero, strict=True))


def variable_copies(batch: Batch, inputs: Sequence[InputRole]) -> object:
    copies = fresh(batch.inputs)
    tensors = tensors_in(copies)
    for role in inputs:
        tensors[role.position].requires_grad_(role.is_float)
    return copies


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


def _match(attributions: Sequence[Tensor], layouts: Sequence[Layout]) -> list[Layout]:
    """A layout for each tensor that was returned, though a function may explain only some of the inputs."""
    if len(attributions) == len(layouts):
        return [layout.of_attributions(tuple(x.shape)) for layout, x in zip(layouts, attributions, strict=True)]
    if any(layout.padding for layout in layouts):
        raise ValueError(
            f"The explainer returned {len(attributions)} tensors for {', '.join(x.what for x in layouts)}, so their "
            "padding cannot be placed. Name the inputs that it explains in `features`, or the `layer`."
        )
    return [Layout("the attributions", tuple(x.shape)) for x in attributions]


@contextmanager
def _modules_called(module: nn.Module) -> Iterator[set[nn.Module]]:
    called: set[nn.Module] = set()
    with ExitStack() as stack:
        for part in module.modules():
            if not isinstance(part, torch.jit.ScriptModule):
                stack.enter_context(part.register_forward_pre_hook(lambda part, args: called.add(part)))
        yield called

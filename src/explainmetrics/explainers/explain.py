"""Explaining a batch: with our own gradients, a Captum class, or the user's function."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from explainmetrics.core.checks import as_index, as_tensor
from explainmetrics.core.labels import check_labels, one_class_each, read_labels
from explainmetrics.explainers import captum as captum_methods
from explainmetrics.model.access import tapped_pass
from explainmetrics.model.gradients import sample_gradients
from explainmetrics.model.inputs import (
    Batch,
    Forward,
    batch_size,
    call,
    check_float,
    features_of,
    fresh,
    replace,
    to_model,
)
from explainmetrics.model.modes import is_sharded, override, probing
from explainmetrics.model.outputs import check_column, logits

BUILT_IN = ("saliency", "input_x_gradient")

Method = Literal["saliency", "input_x_gradient"] | type[object] | Callable[..., Any]
Explained = Literal["label", "prediction"] | int


class Explanation(NamedTuple):
    attributions: Tensor | tuple[Tensor, ...]
    columns: Tensor  # the output explained for each sample; negative for one without a label
    single: bool  # whether the model has one output


@dataclass
class Explainer:
    method: Any
    target: Explained
    forward: Forward | None
    options: Mapping[str, Any]
    _outputs: int | None = None  # the model's number of outputs, once seen

    def __post_init__(self) -> None:
        if self.target not in ("label", "prediction") and as_index(self.target) is None:
            raise ValueError(f"`target` must be 'label', 'prediction' or an output's index, got {self.target!r}.")
        if self.method not in BUILT_IN and not callable(self.method) and not captum_methods.is_captum(self.method):
            raise ValueError(
                f"`explainer` must be one of {BUILT_IN}, a Captum attribution class, or a function "
                f"(model, inputs, target) -> attributions; got {self.method!r}."
            )
        if {**getattr(self.method, "keywords", {}), **self.options}.get("return_convergence_delta"):
            raise ValueError("`return_convergence_delta` would be scored as a feature. Leave it out.")
        if self.options and self.method in BUILT_IN:
            raise ValueError(f"{self.method!r} takes no `attribute_kwargs`. Pass a Captum class as `explainer`.")

    def reset(self) -> None:
        self._outputs = None

    def explain(self, model: nn.Module, layers: Mapping[str, nn.Module], batch: Batch) -> Explanation:
        if self.method in BUILT_IN:
            return self._by_gradient(model, layers, batch)
        if self._outputs is None or self.target == "prediction":
            with probing(model, grad=False):
                table = logits(call(model, fresh(batch.inputs), self.forward), batch_size(batch.inputs))
            self._outputs = table.shape[1]
        else:
            first = next(iter(features_of(batch.inputs)), None)
            size = len(batch.inputs if first is None else first)
            table = torch.zeros(size, self._outputs, device=None if first is None else first.device)
        columns = self._columns(table, batch.labels)
        # The explainer may call `backward` or `zero_grad`, in the middle of gradient accumulation.
        with probing(model, grad=True), _own_gradients(model), _differentiable_embeddings(model):
            inputs, target = _leaves(batch.inputs), None if self._outputs == 1 else columns.clamp(min=0)
            if captum_methods.is_captum(self.method):
                layer = next(iter(layers.values()), None)
                found = captum_methods.attribute(self.method, model, self.forward, layer, inputs, target, self.options)
            else:
                callee = model if self.forward is None else partial(self.forward, model)
                found = self.method(callee, inputs, target, **to_model(self.options, model))
        return Explanation(_read(found, len(columns)), columns, self._outputs == 1)

    def _columns(self, table: Tensor, labels: Any) -> Tensor:
        width = table.shape[1]
        if not isinstance(self.target, str):
            return torch.full((len(table),), check_column(int(self.target), width), device=table.device)
        if width == 1 or self.target == "prediction":  # a single output is explained whatever the label
            return table.argmax(1)
        if labels is None:
            raise ValueError(
                'The batch has no labels to explain. Pass `target="prediction"`, or `unpack` to find them.'
            )
        remedy = 'Pass `target="prediction"` or an output\'s index.'
        try:
            labels = read_labels(labels, len(table))
        except ValueError as error:
            raise ValueError(f"{error} {remedy}") from None
        check_labels(labels, width)
        return one_class_each(labels, remedy).to(table.device)

    def _by_gradient(self, model: nn.Module, layers: Mapping[str, nn.Module], batch: Batch) -> Explanation:
        product = self.method == "input_x_gradient"
        leaves: list[Tensor] = []

        def from_inputs(model: nn.Module, copies: Any) -> Any:
            check_float(copies)
            leaves.extend(x.requires_grad_() for x in features_of(copies))
            return call(model, replace(copies, leaves, [x.clone() for x in leaves]), self.forward)

        run = tapped_pass(model, layers, batch.inputs, self.forward if layers else from_inputs, grad=True, keep=product)
        with run as (outputs, taps):
            table = logits(outputs, batch_size(batch.inputs))
            columns = self._columns(table.detach(), batch.labels)
            wrt = taps.zeros or {f"input {i}, of shape {tuple(x.shape)}": x for i, x in enumerate(leaves)}
            gradients = sample_gradients(table, columns.clamp(min=0), wrt, sharded=is_sharded(model)).values()
        values = taps.activations.values() if layers else leaves
        found = (
            [g.mul_(x) for g, x in zip(gradients, values, strict=True)] if product else [g.abs_() for g in gradients]
        )
        return Explanation(_read(tuple(found), len(columns)), columns, table.shape[1] == 1)


@contextmanager
def _own_gradients(model: nn.Module) -> Iterator[None]:
    weights = list(model.parameters())
    with override(weights, "grad", None):
        try:
            yield
        finally:
            for weight in weights:
                weight.grad = None


@contextmanager
def _differentiable_embeddings(model: nn.Module) -> Iterator[None]:
    """With frozen weights and token ids for inputs, nothing else would start a graph."""

    def start_graph(module: nn.Module, _: Any, output: Tensor) -> Tensor:
        return output if output.requires_grad else output.detach().requires_grad_().clone()

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(start_graph, prepend=True))
        yield


def _leaves(inputs: Any) -> Any:
    copies = fresh(inputs)
    for x in features_of(copies):
        x.requires_grad_(x.is_floating_point())
    return copies


def _read(found: Any, size: int) -> Tensor | tuple[Tensor, ...]:
    items = tuple(as_tensor(x, "attributions").detach() for x in (found if isinstance(found, tuple) else (found,)))
    for item in items:
        if item.shape[:1] != (size,):
            raise ValueError(
                f"The explainer returned shape {tuple(item.shape)} for {size} samples. "
                "Have it return only the attributions, with a row per sample."
            )
    # A scalar input is one feature.
    items = tuple(item[:, None] if item.ndim == 1 and len(items) > 1 else item for item in items)
    return items[0] if len(items) == 1 else items

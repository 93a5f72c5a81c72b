"""Explaining a batch: with our own gradients, a Captum class, or the user's function."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from explainmetrics._checks import as_index, as_tensor
from explainmetrics.probe.access import tapped_pass
from explainmetrics.probe.gradients import sample_gradients
from explainmetrics.probe.inputs import Batch, Forward, call, features_of, fresh, replace
from explainmetrics.probe.labels import check_labels, one_class_each, read_labels
from explainmetrics.probe.modes import is_sharded, override, probing
from explainmetrics.probe.outputs import check_column, logits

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
        if self.method not in BUILT_IN and not callable(self.method) and not self._is_captum:
            raise ValueError(
                f"`explainer` must be one of {BUILT_IN}, a Captum attribution class, or a function "
                f"(model, inputs, target) -> attributions; got {self.method!r}."
            )
        if self.options and self.method in BUILT_IN:
            raise ValueError(f"{self.method!r} takes no `attribute_kwargs`. Pass a Captum class as `explainer`.")

    @property
    def _is_captum(self) -> bool:
        return hasattr(self.method.func if isinstance(self.method, partial) else self.method, "attribute")

    @property
    def has_own_layer(self) -> bool:
        """Whether the user gave Captum a layer directly."""
        return hasattr(self.method, "layer") or "layer" in getattr(self.method, "keywords", {})

    def reset(self) -> None:
        self._outputs = None

    def explain(self, model: nn.Module, layers: Mapping[str, nn.Module], batch: Batch) -> Explanation:
        if self.method in BUILT_IN:
            return self._by_gradient(model, layers, batch)
        if self._outputs is None or self.target == "prediction":
            with probing(model, grad=False):
                table = logits(call(model, fresh(batch.inputs), self.forward))
            self._outputs = table.shape[1]
        else:
            first = next(iter(features_of(batch.inputs)), None)
            size = len(batch.inputs if first is None else first)
            table = torch.zeros(size, self._outputs, device=None if first is None else first.device)
        columns = self._columns(table, batch.labels)
        # The explainer may call `backward` or `zero_grad`, in the middle of gradient accumulation.
        with probing(model, grad=True, freeze=self._is_captum), _own_gradients(model):
            inputs, target = _leaves(batch.inputs), None if self._outputs == 1 else columns.clamp(min=0)
            if self._is_captum:
                found = self._by_captum(model, layers, inputs, target)
            else:
                callee = model if self.forward is None else partial(self.forward, model)
                found = self.method(callee, inputs, target, **self.options)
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
            _check_float(copies)
            leaves.extend(x.requires_grad_() for x in features_of(copies))
            return call(model, replace(copies, leaves, [x.clone() for x in leaves]), self.forward)

        run = tapped_pass(model, layers, batch.inputs, self.forward if layers else from_inputs, grad=True, keep=product)
        with run as (outputs, taps):
            table = logits(outputs)
            columns = self._columns(table.detach(), batch.labels)
            wrt = taps.zeros or {f"input {number}": leaf for number, leaf in enumerate(leaves)}
            gradients = sample_gradients(table, columns.clamp(min=0), wrt, sharded=is_sharded(model)).values()
        values = taps.activations.values() if layers else leaves
        found = (
            [g.mul_(x) for g, x in zip(gradients, values, strict=True)] if product else [g.abs_() for g in gradients]
        )
        return Explanation(_read(tuple(found), len(columns)), columns, table.shape[1] == 1)

    def _by_captum(self, model: nn.Module, layers: Mapping[str, nn.Module], inputs: Any, target: Any) -> Any:
        features = features_of(inputs)
        # Other tensors go as extra arguments, so that Captum repeats them along with the features.
        others = [x for x in tree_leaves(inputs) if isinstance(x, Tensor) and not any(x is f for f in features)]
        method = self.method
        if callable(method):  # a class, and not an explainer that the user built
            takes_layer = "layer" in inspect.signature(method).parameters
            if takes_layer != bool(layers) and not self.has_own_layer:
                raise ValueError(
                    "Use `layer` with, and only with, a Captum layer method such as LayerIntegratedGradients."
                )
            if not takes_layer:
                _check_float(inputs)
            where = {"layer": next(iter(layers.values()))} if layers else {}
            method = method(_Positional(model, self.forward, inputs, [*features, *others]), **where)
        extra = {"additional_forward_args": tuple(others)} if others else {}
        given = features[0] if len(features) == 1 else tuple(features)
        return method.attribute(given, target=target, **{**extra, **self.options})


class _Positional(nn.Module):
    """The model as Captum calls it: a module from positional tensors to logits."""

    def __init__(self, model: nn.Module, forward: Forward | None, inputs: Any, tensors: list[Tensor]) -> None:
        super().__init__()
        self.model, self.training = model, False
        self._call: Callable[[list[Tensor]], Any] = lambda new: call(model, replace(inputs, tensors, new), forward)

    def forward(self, *tensors: Tensor) -> Tensor:
        return logits(self._call([x.clone() for x in tensors]))


@contextmanager
def _own_gradients(model: nn.Module) -> Iterator[None]:
    weights = list(model.parameters())
    with override(weights, "grad", None):
        try:
            yield
        finally:
            for weight in weights:
                weight.grad = None


def _leaves(inputs: Any) -> Any:
    copies = fresh(inputs)
    for x in features_of(copies):
        x.requires_grad_(x.is_floating_point())
    return copies


def _check_float(inputs: Any) -> None:
    if not any(x.is_floating_point() for x in features_of(inputs)):
        raise ValueError(
            "The inputs hold no float tensor to differentiate. Explain token ids or integer pixels at a layer's "
            "output, as in `layer='embeddings'`."
        )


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

"""``explain``: the attributions for a batch, in one call."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from explainmetrics.core.checks import as_index
from explainmetrics.core.rows import per_row
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.swallowed_errors import suppress_model_errors
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import FeatureNames, Forward, Inputs, Labels, Layer, MaskFn, Model
from explainmetrics.data.batch import Batch, check_row_count
from explainmetrics.data.conversion import as_tensor
from explainmetrics.data.frames import aligned
from explainmetrics.data.loading.samples import ShapeBatchSampler, are_sequences, are_waveforms, collated
from explainmetrics.data.nested import listed
from explainmetrics.evaluation.loop.evaluator import ReadingOptions
from explainmetrics.explainer_registry import Method, explained_layer, make_explainer
from explainmetrics.explainers.base import Explainer, Request
from explainmetrics.explainers.gradient import GradientExplainer
from explainmetrics.explainers.plain_gradients import plain_attributions
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.estimators import output_index
from explainmetrics.model.task import TaskOption
from explainmetrics.model.training import run_for_loss


@uncompiled
def explain(
    model: Model,
    inputs: Inputs,
    explainer: Method = "saliency",
    *,
    target: Literal["prediction"] | int | Labels = "prediction",
    task: TaskOption = "auto",
    layer: Layer | None = None,
    forward: Forward | None = None,
    mask: MaskFn | None = None,
    attribute_kwargs: Mapping[str, Any] | None = None,
    features: FeatureNames | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    create_graph: bool = False,
) -> Tensor | tuple[Tensor, ...] | list[Tensor]:
    """Return attributions with a row per sample, on the model's device.

    The result is a tensor, or a tuple of tensors if several inputs are explained. The model runs in eval mode. Its
    train/eval modes, gradients and hooks, and the global random state, are left unchanged.

    Args:
        model: A module or function that returns logits or probabilities.
        inputs: A tensor, a DataFrame, or a tuple or dict of the model's arguments. A list of sequences of different
            lengths gives a list.
        explainer: ``"saliency"``, ``"input_x_gradient"``, ``"integrated_gradients"``, ``"smoothgrad"``, ``"grad_cam"``,
            ``"occlusion"``, ``"lime"``, ``"kernel_shap"``, the controls ``"random"`` and ``"edges"``, a
            Captum class, or a function ``(model, inputs, target)``.
        target: ``"prediction"``, an output's index, or a class per sample. A sample labelled -100 gets NaN.
        task: What the outputs mean. For a single output, ``"binary"`` explains each sample's class and ``"regression"``
            the raw output. ``"auto"`` explains the raw output, unless ``target`` or a final sigmoid implies two
            classes.
        layer: Attribute at this layer's output. Token models need it.
        forward: ``forward(model, inputs)``, for a model that is called in another way.
        mask: ``mask(inputs)`` marks the positions that are not padding. Padding gets 0. The default is the model's
            own mask.
        attribute_kwargs: Keyword arguments for Captum's ``attribute``, or for your function.
        features: The names or positions of the inputs to explain. The default is all that the model uses.
        batch_size: The maximum number of samples per forward pass. The default is 32, or more if a pass is cheap.
        seed: Seeds the explainer.
        tokenizer: Identifies the special tokens and the token that replaces a removed one. The default is the
            tokenizer of ``forward``.
        create_graph: Keep the attributions' autograd graph, so that a loss on them trains the weights. Only the
            gradient-based explainers that are selected by name support it.

    Example:
        >>> model = torch.nn.Linear(3, 2)
        >>> torch.equal(explain(model, torch.ones(1, 3), "input_x_gradient", target=1)[0], model.weight[1])
        True
    """
    options = ReadingOptions(
        task=task, forward=forward, mask=mask, batch_size=batch_size, seed=seed, tokenizer=tokenizer
    )
    method = make_explainer(explainer, attribute_kwargs or {})
    layer = explained_layer(method, model, layer)
    if create_graph and not method.is_differentiable:
        raise ValueError(
            "This explainer's maps have no graph, so a loss on them would train nothing. With `create_graph`, use "
            "'saliency', 'input_x_gradient', 'integrated_gradients', 'smoothgrad' or 'grad_cam'."
        )
    target = output_index(model, forward, target)
    if isinstance(target, str) and target != "prediction":
        raise ValueError(f"`target` must be 'prediction', an output's index or a class per sample; got {target!r}.")
    is_bare = not (create_graph or attribute_kwargs) and all(
        x is None for x in (layer, forward, mask, features, batch_size)
    )
    run, bound = partial(_explain_inputs, method, inputs, target, features, options), options.bind(model, layer)
    if type(method) is GradientExplainer and is_bare and task == "auto":
        with suppress_model_errors("Taking the gradients without a probe"):  # the general path explains an error
            if (maps := plain_attributions(bound, inputs, target, times_input=method.times_input)) is not None:
                return maps
    return run_for_loss(run, bound) if create_graph else run(bound)


def _explain_inputs(
    method: Explainer,
    inputs: Any,
    target: object,
    features: FeatureNames | None,
    options: ReadingOptions,
    bound: BoundModel,
) -> Tensor | tuple[Tensor, ...] | list[Tensor]:
    """Explain the inputs as one batch or, for a list of variable-length samples, as one batch per shape."""
    mask, seed = options.mask, options.seed
    index = as_index(target)
    labels: Any = None if isinstance(target, str) or index is not None else listed(aligned(target, inputs, "target"))

    def explain_batch(inputs: object, labels: Labels | None) -> Tensor | tuple[Tensor, ...]:
        batch = bound.prepare_batch(inputs, labels, None if mask is None else mask(inputs))
        return _explain_in_pieces(
            method, Request(bound, batch if index is None else replace(batch, target=index), features, seed)
        )

    if bound.forward is not None or not _is_list_of_samples(inputs, bound.model):
        return explain_batch(inputs, labels)
    maps_by_row = dict[int, Tensor]()
    if labels is not None:
        labels = as_tensor(labels, "target")
        check_row_count("`target`", len(labels), len(inputs))
        bound.note_labels(Batch(None, (), labels))
    for rows in ShapeBatchSampler(inputs, len(inputs)):
        maps = explain_batch(collated([inputs[row] for row in rows]), None if labels is None else labels[rows])
        maps_by_row.update(zip(rows, maps, strict=True))
    return [maps_by_row[row] for row in range(len(inputs))]


def _is_list_of_samples(inputs: Any, model: Model) -> bool:
    """Check whether ``inputs`` is a list of samples, as opposed to a list of the model's arguments."""
    return are_waveforms(inputs) or (are_sequences(inputs) and 0 < len(parameter_names(model)) < len(inputs))


def _explain_in_pieces(method: Explainer, whole: Request) -> Tensor | tuple[Tensor, ...]:
    """Explain a batch piece by piece and concatenate the maps. Samples without a class to explain get NaN."""
    if whole.batch.size == 0:
        raise ValueError("`inputs` has 0 samples. Give at least one.")
    pieces = []
    for request in whole.pieces(method):
        attributions, layouts, classes = method.explain(request)
        if request.batch.mask is not None:  # an explicit mask, from the user or an adapter
            masks = (layout.mask(None) for layout in layouts)
            attributions = tuple(
                x if real is None else x.where(real, 0) for x, real in zip(attributions, masks, strict=True)
            )
        if whole.batch.labels is not None:  # without labels, a single output of an unknown task is explained as is
            method.require_task_if_single_output(request, reads_sign=True)
        pieces.append([x.where(per_row(classes >= 0, x), torch.nan)[request.batch.real] for x in attributions])
    joined = tuple(torch.cat(parts) for parts in zip(*pieces, strict=True))
    return joined[0] if len(joined) == 1 else joined

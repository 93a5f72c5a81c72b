"""``describe``: a report of what was inferred about a model and its batches."""

from typing import Any

from explainmetrics.core.runtime import Runtime
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import (
    ChannelDim,
    Data,
    FeatureNames,
    Forward,
    Layer,
    MaskFn,
    Model,
    TargetRule,
    UnpackFn,
)
from explainmetrics.data.batch import Batch
from explainmetrics.evaluation.attributions import AttributionOptions
from explainmetrics.evaluation.loop.evaluator import BindLayers, Evaluator
from explainmetrics.evaluation.loop.own_loop import run
from explainmetrics.explainers.base import Request
from explainmetrics.explainers.grad_cam import GradCAM
from explainmetrics.explainers.pass_cache import PassCache
from explainmetrics.model.description import Description, DescriptionRow, conclusions
from explainmetrics.model.execution.calling import device_of
from explainmetrics.model.task import TaskOption


@uncompiled
def describe(
    model: Model,
    batch: Data,
    *,
    layer: Layer | None = None,
    forward: Forward | None = None,
    unpack: UnpackFn | None = None,
    mask: MaskFn | None = None,
    task: TaskOption = "auto",
    target: TargetRule = "label",
    features: FeatureNames | None = None,
    channel_dim: ChannelDim = "auto",
    batch_size: int | None = None,
    tokenizer: Any = None,
) -> Description:
    """Return a table of what is inferred about a model and its batches.

    Each row has a conclusion, its evidence and the option that overrides it. An ambiguity that would make a metric
    raise is reported in the table instead. The model is left unchanged.

    Args:
        model: A module or function.
        batch: One batch, or any ``data`` that :func:`evaluate` takes, of which the first batch is read. Choose one with
            labels, and with padding if your data has any. The other options are those of :func:`evaluate`.
        layer: Describe this layer's output too.

    Example:
        >>> import torch
        >>> describe(torch.nn.Linear(4, 1), (torch.randn(6, 4), torch.randn(6)))["task"]
        DescriptionRow(name='task', conclusion='regression', evidence='the labels', option='task')
    """
    options = AttributionOptions(
        task=task,
        forward=forward,
        unpack=unpack,
        mask=mask,
        batch_size=batch_size,
        tokenizer=tokenizer,
        target=target,
        features=features,
        channel_dim=channel_dim,
    )
    describer = _Describer(layer, options)
    run(model, batch, [describer], Runtime.of_group(device_of(model), None, progress=False), "")
    if not describer.rows:
        raise ValueError("`batch` holds no sample.")
    return Description(describer.rows)


class _Describer(Evaluator):
    """An evaluator that collects the description rows from the first batch."""

    options: AttributionOptions
    max_batches = 1

    def __init__(self, layer: Layer | None, options: AttributionOptions) -> None:
        self._layer, self.options, self.target = layer, options, options.target
        self.rows: list[DescriptionRow] = []
        self._has_batch = False

    def takes(self, batch_number: int) -> bool:
        """Take batches until one has samples, since a ``collate_fn`` may skip some."""
        return not self._has_batch

    def start(self, bind: BindLayers, runtime: Runtime, sources: int, first: Batch | None) -> None:
        self.model, self._has_batch = bind([] if self._layer is None else [self._layer]), True

    def update(self, batch: Batch, source: int, cache: PassCache) -> None:
        model, options, self.rows = self.model, self.options, []  # keep the last piece's rows, which know the most
        if model.layers:  # `mask` and `channel_dim` then refer to the layer, not to the inputs
            self.rows += conclusions(model, batch.masked(None), options.features, "auto", ())
        self.rows += conclusions(model, batch, options.features, options.channel_dim, model.layers)
        if model.facts(batch).width:
            self.rows += self._grad_cam_rows(batch)

    def discard(self, source: int) -> None:
        """Do nothing, since ``describe`` runs in a single process."""

    def _grad_cam_rows(self, batch: Batch) -> list[DescriptionRow]:
        """Return the rows that say which layer Grad-CAM would pick by default, or why it finds none."""
        try:
            return GradCAM({}).conclusions(Request(self.model.at_layer(None), batch, self.options.features))
        except ValueError as error:
            return [DescriptionRow("Grad-CAM's layer", "none", str(error).split(",")[0].split(":")[0], "layer")]

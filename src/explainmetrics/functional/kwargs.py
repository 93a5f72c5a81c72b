"""The keyword arguments that the functions share, so that editors and type checkers see them."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import TypedDict

from explainmetrics.core.types import ChannelDim, FeatureNames, Flags, Forward, Layer, Reduction
from explainmetrics.model.task import Activation, TaskOption
from explainmetrics.perturbation.baselines import Baseline
from explainmetrics.perturbation.units import Segments


class _ModelKwargs(TypedDict, total=False):
    """The keyword arguments of every function that runs a model."""

    task: TaskOption
    mask: Flags | None
    channel_dim: ChannelDim
    batch_size: int | None
    forward: Forward | None
    features: FeatureNames | None
    seed: int


class _RemovalKwargs(_ModelKwargs, total=False):
    """The keyword arguments of every function that removes features."""

    baseline: Baseline
    segments: Segments


class CurveFunctionKwargs(_RemovalKwargs, total=False):
    """The keyword arguments of ``perturbation_curves``, which does not reduce."""

    activation: Activation


class RawOutputFunctionKwargs(_RemovalKwargs, total=False):
    """The keyword arguments of the removal functions that set their own default for ``activation``."""

    reduction: Reduction


class RemovalFunctionKwargs(CurveFunctionKwargs, total=False):
    """The keyword arguments of the other removal functions."""

    reduction: Reduction


class ExplainerFunctionKwargs(_ModelKwargs, total=False):
    """The keyword arguments of the functions that run an explainer."""

    layer: Layer | None
    attribute_kwargs: Mapping[str, Any] | None
    reduction: Reduction

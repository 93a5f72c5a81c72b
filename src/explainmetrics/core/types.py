"""Type aliases for what users pass. The long ones are ``TypeAliasType``s, which ``help`` shows by name."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import Dataset
from typing_extensions import TypeAliasType


@runtime_checkable
class SupportsArray(Protocol):
    """Anything that NumPy converts: an array, a DataFrame, another framework's tensor."""

    def __array__(self) -> NDArray[np.generic]: ...


Floats = NDArray[np.float64]
ArrayLike = TypeAliasType("ArrayLike", Tensor | SupportsArray | Sequence[float] | Sequence[Sequence[float]])
# ``(B, ...)``, or a tuple with one such entry for each of a model's inputs.
Attributions = TypeAliasType("Attributions", ArrayLike | tuple[ArrayLike, ...])
# A boolean mask shaped like the attributions after channel averaging, or a tuple with one for each input.
Flags = TypeAliasType("Flags", ArrayLike | tuple[ArrayLike | None, ...])
# Class indices ``(B,)``, or a 0/1 matrix ``(B, n_classes)``.
Labels = ArrayLike

Axis = int | Literal["auto"] | None
ChannelDim = TypeAliasType("ChannelDim", Axis | tuple[Axis, ...])
Reduction = Literal["mean", "sum", "none"]
NanStrategy = Literal["propagate", "ignore"]

# A module, or any function from inputs to model outputs.
Model = TypeAliasType("Model", Callable[..., object])
# A tensor, a list of texts, or a tuple or dict of the model's arguments.
Inputs = TypeAliasType("Inputs", ArrayLike | Sequence[object] | Mapping[str, object])
# Inputs to explain, by their names or positions.
FeatureNames = TypeAliasType("FeatureNames", Sequence[str | int])
Layer = str | nn.Module
Layers = TypeAliasType("Layers", Layer | Sequence[Layer])
# An output's index or name, or a ``(concept, state)`` pair.
Target = int | str | tuple[str, str | int] | Tensor
# A key, attribute or index of a model's result, or a function of it.
OutputChoice = str | int | Callable[[Any], object]
# How a step's loss treats the outputs: as multiclass logits, as multilabel logits, or as regression values.
LossKind = Literal["softmax", "sigmoid", "distance"]
# The output to explain in each batch.
TargetRule = Literal["label", "prediction"] | int

# These functions receive the user's own objects, so their arguments are typed as `Any`.
# (model, inputs) -> outputs
Forward = TypeAliasType("Forward", Callable[[Any, Any], object])
# batch -> (inputs, labels) or (inputs, labels, regions)
UnpackFn = TypeAliasType("UnpackFn", Callable[[Any], Sequence[object]])
# samples -> batch
CollateFn = TypeAliasType("CollateFn", Callable[[list[Any]], object])
# inputs -> padding mask, true at real positions
MaskFn = TypeAliasType("MaskFn", Callable[[Any], Flags])

FilePath = str | os.PathLike[str]
# An ``(inputs, labels)`` pair, inputs without labels, a dataset, or any iterable of batches.
Data = TypeAliasType("Data", Inputs | Dataset[object] | Iterable[object])
# Model inputs, a dataset or iterable of inputs or of whole batches, or the path of saved inputs.
# A plain union, since LightningCLI would load a path as a config file unless it sees `str` among the types.
Examples = FilePath | Data

"""Finding a convolutional network's last feature map."""

from collections import Counter
from contextlib import ExitStack

from torch import Tensor, nn

from explainmetrics.core.batch import Batch, Held
from explainmetrics.model.bound import BoundModel


def last_feature_map(model: BoundModel, batch: Batch) -> nn.Module:
    """The last module whose output has the positions and the channels of the last convolution that has positions."""
    if isinstance(batch.inputs, Held):
        raise ValueError("A segmentation's last feature map is its prediction. Name an earlier `layer` for Grad-CAM.")
    outputs: list[tuple[nn.Module, tuple[int, ...]]] = []

    def note(part: nn.Module, args: object, output: object) -> None:
        outputs.append((part, tuple(output.shape) if isinstance(output, Tensor) else ()))

    model.facts(batch)
    with ExitStack() as stack:
        for part in model.module.modules():
            if part is not model.module:
                stack.enter_context(part.register_forward_hook(note))
        model.run(batch, [])
    calls = Counter(part for part, _ in outputs)
    kinds = nn.Conv1d | nn.Conv2d | nn.Conv3d
    shapes = [shape for part, shape in outputs if isinstance(part, kinds) and max(shape[2:]) > 1]
    candidates = [part for part, shape in outputs if shapes and shape == shapes[-1] and calls[part] == 1]
    if not candidates:
        raise ValueError("The model has no convolution whose feature map Grad-CAM could use. Name a `layer`.")
    return candidates[-1]

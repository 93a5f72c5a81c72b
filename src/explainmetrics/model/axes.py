"""Which axis of a layer's output holds the samples, and which the channels."""

from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSFORMERS = (
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)


def time_first_modules(model: nn.Module) -> set[nn.Module]:
    """Torch's sequence layers that are set to ``(T, B, E)``, and everything inside them."""
    found: set[nn.Module] = set()
    for module in model.modules():
        for part in module.modules() if isinstance(module, _TRANSFORMERS) else [module]:
            if isinstance(part, nn.RNNBase | nn.MultiheadAttention) and not part.batch_first:
                found.update(module.modules())
    return found


def channel_axis(model: nn.Module, layer: nn.Module, output: Tensor) -> int:
    """Whether ``layer``'s output has its channels first (1) or last (-1), from the widths of the model's layers."""
    fits = {axis for module in model.modules() for axis in _axes_that_fit(module, output, reading=True)}
    if len(fits) == 1:
        return fits.pop()
    # Such as 128 tokens and 128 filters: then the layer's own last weights decide.
    own = [axis for module in layer.modules() for axis in _axes_that_fit(module, output)]
    if own:
        return own[-1]
    if fits and output.ndim == 3:
        raise ValueError(
            f"Either axis of a layer's output of shape {tuple(output.shape)} could hold the channels. "
            "Pass `channel_dim=-1` for (B, T, E), or `channel_dim=1` for (B, C, L)."
        )
    return -1 if output.ndim == 3 else 1


def _axes_that_fit(module: nn.Module, output: Tensor, *, reading: bool = False) -> list[int]:
    """The channel axis if ``module`` could have written ``output`` or, with ``reading``, could read it."""
    if isinstance(module, _CONVOLUTIONS):
        widths = (module.out_channels, module.in_channels if reading else None)
        return [1] if len(module.kernel_size) == output.ndim - 2 and output.shape[1] in widths else []
    if isinstance(module, nn.modules.batchnorm._NormBase):
        return [1] if output.shape[1] == module.num_features and (not reading or output.ndim > 3) else []
    width = None
    if isinstance(module, nn.LayerNorm):
        width = module.normalized_shape[-1]
    elif isinstance(module, nn.RNNBase):
        width = (module.proj_size or module.hidden_size) * (1 + module.bidirectional)
    elif isinstance(module, nn.Embedding):
        width = module.embedding_dim
    elif isinstance(module, nn.Linear) and (not reading or output.ndim == 3):  # not a CNN's classifier
        width = module.out_features
    return [-1] if width == output.shape[-1] else []

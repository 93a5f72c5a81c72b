"""Finding layers by name."""

from collections.abc import Sequence
from difflib import get_close_matches

from torch import nn

from explainmetrics.core.types import Layer, Layers

_IN_PEFT = "base_model.model."  # PEFT's wrapper forwards attributes, so names without this prefix still work
# Path segments that torch.compile, activation checkpointing and FSDP insert.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def as_list(layer: Layers) -> list[Layer]:
    """Return the ``layer`` argument as a list, or raise if it holds anything but names and modules."""
    layers = [layer] if isinstance(layer, str | nn.Module) or not isinstance(layer, Sequence) else list(layer)
    if not layers or not all(isinstance(item, str | nn.Module) for item in layers):
        raise TypeError(f"`layer` must be a name such as '0', a module, or a list of them; got {layer!r}.")
    return layers


def find_layers(model: nn.Module, layer: Layers, option: str = "layer") -> dict[str, nn.Module]:
    """Return the submodules by name, in the order given. ``option`` is the argument that errors name."""
    modules: dict[str, nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        modules.setdefault(_short(path), module)
    layers = {}
    for item in as_list(layer):
        if isinstance(item, str):
            name = item
        elif (match := next((n for n, m in modules.items() if m is item), None)) is not None:
            name = match
        else:
            raise ValueError(f"This {type(item).__name__} is not part of the model. Pass the layer's name.")
        if _short(name) not in modules and f"{_IN_PEFT}{name}" in modules:
            modules[_short(name)] = modules[f"{_IN_PEFT}{name}"]
        if _short(name) not in modules:
            close_matches = [n for n in modules if n.endswith(f".{name}")] + get_close_matches(name, modules, 5)
            hint = "Did you mean" if close_matches else "Is it one of"
            names = ", ".join(map(repr, list(dict.fromkeys(filter(None, close_matches or modules)))[:8]))
            raise ValueError(f"Unknown `{option}` {name!r}. {hint} {names}? `named_modules()` lists them all.")
        layers[name] = modules[_short(name)]
    return layers


def path_of(model: nn.Module, name: str) -> str:
    """Return the full path of the submodule that the ``module`` option names, including any wrapper's segments."""
    (module,) = find_layers(model, name, "module").values()
    return next(str(path) for path, part in model.named_modules() if part is module)


def layer_names(model: nn.Module, layers: Sequence[Layer]) -> list[str]:
    """Return the name of each layer. A string is not checked, since its layer may be built only later."""
    return [layer if isinstance(layer, str) else next(iter(find_layers(model, layer))) for layer in layers]


def is_same_layer(model: nn.Module, name: str, recorded: str) -> bool:
    """Check whether a name ``recorded`` in an earlier run means the layer ``name``, even if wrappers have changed."""
    modules = {_short(path): module for path, module in model.named_modules(remove_duplicate=False)}
    name, recorded = _short(name), _short(recorded)
    if recorded in modules:
        return modules[recorded] is modules[name]
    if recorded.endswith(f".{name}"):
        return True
    # The outermost match: under a wrapper "net", layer "1" is "net.1" and not "net.0.1".
    depths = [path.count(".") for path in modules if path.endswith(f".{recorded}")]
    return name.endswith(f".{recorded}") and name.count(".") == min(depths)


def _short(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)

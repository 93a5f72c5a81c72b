"""The base class of all metrics, which adapts ``torchmetrics.Metric`` so that state is never lost or mixed up.

It uses some private members of that class. No other file touches them.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, cast, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors
from typing_extensions import Unpack

from explainmetrics.core.checks import check_choice
from explainmetrics.core.equality import same_value
from explainmetrics.core.faults import Faults, deferring_checks, raise_first
from explainmetrics.core.signatures import check_keywords, parameter_names
from explainmetrics.core.torch_private import uncompiled
from explainmetrics.core.types import NanStrategy
from explainmetrics.metrics.formats import FORMAT_1_NAMES, State, from_format_1
from explainmetrics.metrics.kwargs import MetricKwargs
from explainmetrics.plots.canvas import Plot, pyplot

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class GuardedMetric(Metric):
    """A metric whose state survives dtype casts, batches that raise, and ``MetricCollection``.

    Attributes:
        compares_across_models: Whether its value means the same for another model, so that checkpoints can be selected
            by it. ``None`` means unknown.
    """

    compares_across_models: bool | None = None
    is_differentiable = False
    full_state_update = False
    # The attributes that must be equal for two states to be merged.
    _settings: tuple[str, ...] = ()
    # The states that are synced, but left out of `state_dict` and `metric_state`.
    _unsaved: tuple[str, ...] = ("identity",)
    _is_in_forward = False

    def __init__(self, nan_strategy: NanStrategy = "propagate", **kwargs: Unpack[MetricKwargs]) -> None:
        check_choice("nan_strategy", nan_strategy, get_args(NanStrategy))
        init_names = [name for name in parameter_names(type(self).__init__) if name != "self"]
        check_keywords(kwargs, [*init_names, *MetricKwargs.__annotations__], f" for {type(self).__name__}")
        # With a cache, a rank that got no new batch skips the sync, and the other ranks hang.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self.nan_strategy = nan_strategy
        self._faults: Faults = {}
        self._input_device = torch.device("cpu")
        self._add_identity()

    def _add_identity(self) -> None:
        """Add a random state that tells this metric apart from every other."""
        # If two metrics have equal states after the first batch, MetricCollection updates only one of them.
        self.add_state("identity", torch.tensor(list(os.urandom(8)), device=self.device), "max")

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._input_device = torch.device("cpu")
        # `map_location` moves the tensors, but does not update `_device`.
        self._device = cast(Tensor, self.identity).device
        self._add_identity()

    @property
    def metric_state(self) -> dict[str, State]:
        return {name: value for name, value in super().metric_state.items() if name not in self._unsaved}

    def persistent(self, mode: bool = False) -> None:
        super().persistent(mode)
        self._persistent.update(dict.fromkeys(self._unsaved, False))

    @property
    def dtype(self) -> torch.dtype:
        """The metric's dtype, always float32. A rank without samples must also send this dtype for a list state."""
        return torch.float32

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        # Apply device moves but not dtype casts: `precision="bf16-true"` casts whole modules.
        return super()._apply(lambda t: t.to(fn(t.new_empty(0)).device), exclude_state)

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        @uncompiled
        @wraps(update)
        def guarded(*args: object, **kwargs: object) -> None:
            try:
                # `forward` enables gradients, and a state must not hold an autograd graph.
                with self._deferring_checks(), torch.no_grad():
                    update(*args, **kwargs)
            except BaseException:
                self._update_count -= 1
                raise

        return super()._wrap_update(guarded)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Count the block as a call of ``update``, for a method that adds a batch in another form."""
        with self._deferring_checks():
            yield
        self._update_count += 1
        self._computed = None

    @contextmanager
    def _deferring_checks(self) -> Iterator[None]:
        """Collect the block's deferred checks of device tensors, and keep them only if the block does not raise."""
        faults = dict(self._faults)
        with deferring_checks(faults):
            yield
        self._faults = faults

    def _wrap_compute(self, compute: Callable[..., object]) -> Callable[..., object]:
        synced = super()._wrap_compute(compute)

        @wraps(compute)
        def checked(*args: object, **kwargs: object) -> object:
            value = synced(*args, **kwargs)
            self.raise_deferred_errors()  # after the sync, so that no rank hangs and the local state is restored
            return value

        return checked

    def raise_deferred_errors(self) -> None:
        """Raise for the first failed check among those that were deferred to avoid a device sync."""
        raise_first(self._faults)

    def reset(self) -> None:
        super().reset()
        self._faults = {}
        if not self._is_in_forward:  # `forward` calls `reset` for each batch
            self._forget_model()

    def __setattr__(self, name: str, value: Any) -> None:
        # For a state, skip nn.Module's checks, which take longer than an update.
        if type(value) is Tensor and name in vars(self):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def _forget_model(self) -> None:
        """Clear what is cached about the model, which may change before the next run."""

    def _to_own_device(self, tensor: Tensor) -> Tensor:
        """Return ``tensor`` on this metric's device, and remember the accelerator that it came from for syncing."""
        if tensor.device.type not in ("cpu", "mps"):
            self._input_device = tensor.device
        return tensor.to(self.device)

    def _sync_dist(
        self, dist_sync_fn: Callable[..., list[Tensor]] = gather_all_tensors, process_group: Any = None
    ) -> None:
        """Sync the states. NCCL rejects CPU tensors, so a metric on the CPU sends its state via the accelerator."""
        device = self._input_device if self.device.type == "cpu" else self.device
        if (
            device.type == "cpu"
            and dist.is_initialized()
            and dist.get_backend(process_group or self.process_group) == "nccl"
        ):
            device = torch.device("cuda")

        def gather(tensor: Tensor, group: object) -> list[Tensor]:
            return [part.to(tensor.device) for part in dist_sync_fn(tensor.to(device).contiguous(), group=group)]

        super()._sync_dist(gather, process_group)

    @uncompiled
    def forward(self, *args: object, **kwargs: object) -> Tensor:
        """Add a batch and return the metric's value for that batch alone, in the shape that ``compute`` returns.

        If the batch raises, the state is left unchanged.
        """
        raise_first(self._faults)
        # torchmetrics resets the state and turns sync off first, and restores neither after an error.
        before = {name: list(value) if type(value) is list else value for name, value in vars(self).items()}
        self._is_in_forward = True
        try:
            value: Tensor = super().forward(*args, **kwargs)
        except BaseException:
            vars(self).update(before)
            raise
        finally:
            self._is_in_forward = False
        return value

    def merge_state(self, incoming_state: dict[str, State] | Metric) -> None:
        """Add the state of another metric with the same settings to this one, in place."""
        count, unsaved_source = 1, incoming_state if isinstance(incoming_state, Metric) else self
        if isinstance(incoming_state, Metric):
            if type(incoming_state) is not type(self):
                raise ValueError(f"Cannot merge a {type(incoming_state).__name__} into a {type(self).__name__}.")
            ours, theirs = self._merge_settings(), incoming_state._merge_settings()
            for name in ours:
                if not same_value(ours[name], theirs[name]):
                    raise ValueError(f"Cannot merge metrics that differ in `{name}`.")
            raise_first(getattr(incoming_state, "_faults", {}))
            count, incoming_state = incoming_state.update_count, incoming_state.metric_state
        incoming_state = self._migrated(incoming_state, "")
        if missing := self.metric_state.keys() - incoming_state.keys():
            raise ValueError(f"The state to merge lacks {sorted(missing)}.")
        state = {name: self._adopt(name, incoming_state[name]) for name in self.metric_state}
        super().merge_state(state | {name: getattr(unsaved_source, name).to(self.device) for name in self._unsaved})
        self._update_count += count
        self._computed = None

    def _merge_settings(self) -> dict[str, object]:
        """Return the settings that must be equal for two states to be merged."""
        return {name: getattr(self, name) for name in self._settings}

    def _load_from_state_dict(self, state_dict: dict[str, State], prefix: str, *args: Any) -> None:
        state_dict = self._migrated(state_dict, prefix)
        stored = [name for name in self.metric_state if prefix + name in state_dict]
        state_dict.update({prefix + name: self._adopt(name, state_dict[prefix + name]) for name in stored})
        super()._load_from_state_dict(state_dict, prefix, *args)
        if stored:
            self._update_count, self._computed = max(1, self._update_count), None

    def _migrated(self, state: Mapping[str, State], prefix: str) -> dict[str, State]:
        """Return a copy of ``state`` with any format 1 entries converted to the current format."""
        current = dict(state)
        for name in FORMAT_1_NAMES - self.metric_state.keys():  # a subclass may have a state of such a name
            if isinstance(packed := current.pop(prefix + name, None), Tensor):
                current |= {prefix + new: value for new, value in from_format_1(name, packed).items()}
        return current

    def _adopt(self, name: str, value: State) -> State:
        """Copy an incoming state to this device, and check its shape: torchmetrics would accept or broadcast any."""
        if isinstance(value, list):
            return [item.to(self.device) for item in value]
        if value.shape != (shape := getattr(self, name).shape):
            raise ValueError(
                f"State `{name}` has shape {tuple(value.shape)}, and this metric needs {tuple(shape)}. "
                "Build the metric with the settings that the state was collected with."
            )
        return value.to(self.device, copy=True)

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: "Axes | None" = None) -> Plot:
        """Plot a value (by default the current one), or a list of values as a history. Return the figure and axes."""
        pyplot()
        figure, axes = self._plot(val, ax)
        return figure, axes  # type: ignore[return-value]

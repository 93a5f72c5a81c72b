"""Whether a callback measures what the validation step runs: the same modules, on the same inputs."""

import threading
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from explainmetrics.core.batch import Batch
from explainmetrics.core.nested import fresh, tensors_in
from explainmetrics.model.bound import BoundModel
from explainmetrics.model.execution.modes import PASS_LOCK
from explainmetrics.model.execution.recording import Hooks

_ROUNDING = 1e-2  # a step may go through half precision


class _SeenEnough(Exception):
    """Ends our pass at the first layer that has weights of its own."""


class StepCheck:
    """Watches one step. The hook is torch's global one, since a module's own would turn off its fused kernels."""

    def __init__(self, model: BoundModel, batch: Batch) -> None:
        self._thread = threading.current_thread()
        self._weighted = {id(part) for part in model.module.modules() if next(part.parameters(), None) is not None}
        self._ours: dict[int, list[Tensor]] = {}
        self._agrees: dict[int, bool] = {}
        self._has_run_model = False
        self._rows = model.facts(batch).size
        first, second = (self._our_calls(model, batch, seed) for seed in (0, 1))
        for key, tensors in first.items():  # what the model itself draws cannot be compared
            self._ours[key] = tensors if all(map(self._holds_first_sample, second.get(key, []), tensors)) else []
        self._hook = register_module_forward_pre_hook(self._see_step)

    def stop(self) -> None:
        self._hook.remove()

    def finish(self) -> bool:
        """Whether the step has run the model, and so settled the question. It raises if that was in another way."""
        self.stop()
        if self._has_run_model and self._ours and not (self._agrees and all(self._agrees.values())):
            found = "on other inputs than the batch's" if self._agrees else "other modules than the module's `forward`"
            raise ValueError(
                f"The step runs {'the model ' * bool(self._agrees)}{found}, so the callback would measure something "
                "else. It may normalise its batch, or use an averaged twin. Do the same in "
                "`forward=lambda module, inputs: ...`, or confirm with `forward=lambda module, inputs: module(inputs)`."
            )
        return self._has_run_model

    def _is_watched(self, part: nn.Module) -> bool:
        return id(part) in self._weighted and threading.current_thread() is self._thread

    def _our_calls(self, model: BoundModel, batch: Batch, seed: int) -> dict[int, list[Tensor]]:
        """What each module gets, down to the first that has weights of its own."""
        calls: dict[int, list[Tensor]] = {}

        def see(part: nn.Module, args: tuple[object, ...]) -> None:
            if self._is_watched(part) and (tensors := tensors_in(args)):
                calls.setdefault(id(part), fresh(tensors))
                if not any(id(child) in self._weighted for child in part.children()):
                    raise _SeenEnough

        rows, depth = batch.resized(self._rows, batch.size) if batch.size else batch, model.facts(batch).depth
        with (
            suppress(_SeenEnough),
            PASS_LOCK,
            register_module_forward_pre_hook(see),
            model.probe(batch).recorded(rows.inputs, Hooks(), depth, seed),
        ):
            pass
        return calls

    def _see_step(self, part: nn.Module, args: tuple[object, ...]) -> None:
        """The hook is not shown keywords, so a call that has only those passes."""
        if self._is_watched(part):
            self._has_run_model = True
            if id(part) in self._ours and not self._agrees.get(id(part)):
                self._agrees[id(part)] = all(map(self._holds_first_sample, tensors_in(args), self._ours[id(part)]))

    def _holds_first_sample(self, theirs: Tensor, ours: Tensor) -> bool:
        """A step may add rows, sort them, or trim their padding."""
        if theirs.ndim != ours.ndim or not ours.ndim or not ours.numel():
            return theirs.ndim == ours.ndim or theirs.numel() >= ours.numel()
        axes = [axis for axis in range(min(2, ours.ndim)) if ours.shape[axis] == self._rows] or [0]
        return any(_holds(theirs.detach().movedim(axis, 0), ours.select(axis, 0)) for axis in axes)


def _holds(rows: Tensor, sample: Tensor) -> bool:
    rounding = _ROUNDING if sample.is_floating_point() else 0
    rows, sample = (x.to(rows.device).float().nan_to_num(0, 0, 0) for x in (rows, sample))
    shared = tuple(slice(min(pair)) for pair in zip(sample.shape, rows.shape[1:], strict=True))
    is_trimmed = torch.ones_like(sample, dtype=torch.bool)
    is_trimmed[shared] = False
    if not rows.numel() or len(sample[is_trimmed].unique()) > 1:  # a crop, and not of padding
        return False
    gaps = (rows[(slice(None), *shared)] - sample[shared]).reshape(len(rows), -1).abs().amax(1)
    return bool((gaps <= rounding * sample.abs().max()).any())

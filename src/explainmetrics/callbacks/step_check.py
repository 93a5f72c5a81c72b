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
        facts = model.facts(batch)
        rows = batch.resized(facts.size, batch.size) if batch.size else batch
        with (
            suppress(_SeenEnough),
            PASS_LOCK,
            register_module_forward_pre_hook(self._see_ours),
            model.probe(batch).recorded(rows.inputs, Hooks(), facts.depth),
        ):
            pass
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

    def _see_ours(self, part: nn.Module, args: tuple[object, ...]) -> None:
        if self._is_watched(part) and (tensors := tensors_in(args)):
            self._ours.setdefault(id(part), fresh(tensors))
            if not any(id(child) in self._weighted for child in part.children()):
                raise _SeenEnough

    def _see_step(self, part: nn.Module, args: tuple[object, ...]) -> None:
        if self._is_watched(part):
            self._has_run_model = True
            if id(part) in self._ours and not self._agrees.get(id(part)) and (tensors := tensors_in(args)):
                self._agrees[id(part)] = all(map(_holds_first_sample, tensors, self._ours[id(part)]))


def _holds_first_sample(theirs: Tensor, ours: Tensor) -> bool:
    """A step may add rows, sort them, or trim their padding. The samples are on one of the first two axes."""
    if theirs.ndim != ours.ndim or not ours.ndim or not ours.numel():
        return theirs.ndim == ours.ndim or theirs.numel() >= ours.numel()
    rounding = max(1e-4, *(4 * torch.finfo(x.dtype).eps for x in (ours, theirs) if x.is_floating_point()), 0)
    for axis in range(min(2, ours.ndim)):
        sample, rows = ours.select(axis, 0), theirs.detach().movedim(axis, 0)
        shared = tuple(slice(min(pair)) for pair in zip(sample.shape, rows.shape[1:], strict=True))
        sample, rows = (x.float().nan_to_num(0, 0, 0) for x in (sample[shared], rows[(slice(None), *shared)]))
        if (
            sample.numel()
            and (
                (rows - sample.to(rows.device)).reshape(len(rows), -1).abs().amax(1) <= rounding * sample.abs().max()
            ).any()
        ):
            return True
    return False

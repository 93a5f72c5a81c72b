"""Recording a step as it runs, while keeping its results bitwise identical.

Modules are watched by patching their methods. Hooks would miss ``self.forward(x)``, and would turn off the fused
kernels of torch's transformer layers.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from explainmetrics.callbacks.step.dataflow import LOSS_KINDS, Dataflow
from explainmetrics.callbacks.step.patching import hide_patches_from_pickle, patch
from explainmetrics.callbacks.step.record import Call, Loss, StepRecord
from explainmetrics.core.randomness import random_state
from explainmetrics.core.signatures import parameter_names
from explainmetrics.core.subclasses import Subclass, as_plain
from explainmetrics.core.torch_private import (
    call_method,
    child_slots,
    is_managed_by_fsdp,
    is_transformed,
    runs_compiled,
)
from explainmetrics.data.objects import map_object_tensors, tensors_by_path
from explainmetrics.model.execution.arguments import Arguments
from explainmetrics.model.execution.parts import Parts
from explainmetrics.model.execution.snapshot import Snapshot

_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_COPIED_UP_TO = 2**22  # larger outputs, in elements, are not copied


class StopStep(BaseException):
    """Ends a step that we run ourselves. It is not an ``Exception``, so that the step does not catch it."""


@dataclass
class Focus:
    """The options of a :class:`StepWatcher`: which modules it watches, and what it keeps.

    Attributes:
        named: The modules whose calls are kept at any depth.
        opaque: The ids of the modules that are known to compute no loss, so that nothing inside them is watched.
        also: The ids of the submodules of opaque modules that the step calls directly.
        is_enough: Given the record so far, whether a rehearsal can end.
        before_call: Called with each call whose arguments were copied, before that call runs.
        is_rehearsal: Whether we run the step ourselves, and so eagerly and only until we have seen enough.
        keeps_state: Whether to keep the model's state before each such call.
    """

    named: Collection[nn.Module] = ()
    opaque: Collection[int] = ()
    also: Collection[int] = ()
    is_enough: Callable[[StepRecord], bool] = lambda record: False
    before_call: Callable[[Call, StepRecord], None] = lambda call, record: None
    is_rehearsal: bool = False
    keeps_state: bool = True


class StepWatcher:
    """Records one step of ``root`` on ``batch``."""

    def __init__(self, root: nn.Module, batch: object, focus: Focus) -> None:
        self._root, self._focus, self._thread = root, focus, threading.current_thread()
        self._flow, self._device = Dataflow(self._record_loss), cast(torch.device, root.device)
        self._open_calls: list[Call] = []
        self._entered: nn.Module | None = None  # it was called, and has not reached its `forward` yet
        self._opaque: set[int] = set()
        self._is_inside_opaque = False
        nodes = {path: self._flow.node(tensor) for path, tensor in tensors_by_path(batch)}
        self.record = StepRecord(map_object_tensors(batch, copied), nodes, self._flow)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the module calls, operations and losses of the block into ``record``. ``StopStep`` ends the block."""
        with ExitStack() as stack:
            for name, module in list(self._watched_modules(self._root, "", set(), is_hidden=False)):
                if id(module) in self._focus.opaque or isinstance(module, _FUSED) or self._is_compiled(module):
                    self._opaque.add(id(module))
                method = call_method(module)
                for attribute in (method, "forward") if method == "_call_impl" else (method,):
                    stack.callback(patch(module, attribute, self._watched_method(name, module, attribute)))
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.callback(hide_patches_from_pickle(module))
            try:
                with self._flow:
                    yield
            except StopStep:
                return

    def _watched_modules(
        self, module: nn.Module, name: str, seen: set[int], *, is_hidden: bool
    ) -> Iterator[tuple[str, nn.Module]]:
        """Yield the names and modules to patch: those with weights, except metrics, which may have weights too."""
        if id(module) in seen or isinstance(module, Metric):
            return
        if not is_hidden or id(module) in self._focus.also:
            if not _has_weights(module):
                return
            seen.add(id(module))
            yield name, module
        is_hidden = id(module) in self._focus.opaque or (is_hidden and id(module) not in self._focus.also)
        if not self._is_compiled(module) and (not is_hidden or self._focus.also):
            for key, child in child_slots(module).items():
                if child is not None:
                    yield from self._watched_modules(child, f"{name}.{key}" if name else key, seen, is_hidden=is_hidden)

    def _is_compiled(self, module: nn.Module) -> bool:
        return isinstance(module, torch.jit.ScriptModule) or (not self._focus.is_rehearsal and runs_compiled(module))

    def _watched_method(self, name: str, module: nn.Module, attribute: str) -> Callable[..., object]:
        method = getattr(module, attribute)

        def watched(*args: object, **kwargs: object) -> object:
            if torch.compiler.is_compiling():
                return method(*args, **kwargs)
            if self._is_inside_opaque or threading.current_thread() is not self._thread or is_transformed():
                return method(*args, **kwargs)
            if attribute == "forward" and self._entered is module:
                self._entered = None
                return method(*args, **kwargs)
            return self._call(name, module, method, args, kwargs, is_direct=attribute == "forward")

        return watched

    def _call(
        self, name: str, module: nn.Module, method: Callable[..., object], args: Any, kwargs: Any, *, is_direct: bool
    ) -> object:
        """Run a module's method, and record the call. Errors in the recording do not reach the step."""
        flow, call, rng_state = self._flow, None, None
        if not flow.is_stopped:
            with flow.store_errors():
                call = self._record_call_start(name, module, args, kwargs, is_direct=is_direct)
                rng_state = None if call is None or call.arguments is None else random_state(self._device)
        is_opaque = flow.is_stopped or id(module) in self._opaque
        with ExitStack() as stack:
            stack.callback(self._open_calls.__delitem__, slice(len(self._open_calls), None))
            self._open_calls += [call] if call else []
            self._entered = None if is_direct or is_opaque else module
            if is_opaque:
                stack.enter_context(self._unwatched())
            result = method(*args, **kwargs)
        if call is not None and not flow.is_stopped:
            with flow.store_errors():
                call.is_repeatable &= rng_state is None or rng_state == random_state(self._device)
                self._finish(call, [x for _, x in tensors_by_path((args, kwargs))], result, is_opaque=is_opaque)
                self._stop_if_enough()
        return result

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._is_inside_opaque = True
        try:
            with self._flow.lifted():
                yield
        finally:
            self._is_inside_opaque = False

    def _record_call_start(
        self, name: str, module: nn.Module, args: Any, kwargs: Any, *, is_direct: bool
    ) -> Call | None:
        """Record the start of a call, and copy its arguments and the model's state if it could be the model's call."""
        if not args and not kwargs:  # it only computes a weight, as a parametrization does
            return None
        inputs = [self._flow.node(tensor) for _, tensor in tensors_by_path((args, kwargs))]
        parent = self._open_calls[-1] if self._open_calls else None
        call = Call(name, module, parent, is_direct, inputs, not self._flow.computed.isdisjoint(inputs))
        self.record.events.append(call)
        may_be_model = not call.takes_outputs or self._is_named(call)
        if may_be_model or parent is None:
            with self._unwatched():
                call.arguments = Arguments.of(parameter_names(module), *map_object_tensors((args, kwargs), copied))
                if self._focus.keeps_state and may_be_model:
                    call.state = parent.state if parent and parent.state else Snapshot(self._root)
                call.is_autocast = torch.is_autocast_enabled(self._device.type)
                # TransformerEncoder gives zeros at padded positions only on its fused path, which has no gradient.
                call.is_repeatable = not any(vars(x).get("use_nested_tensor") for x in Parts.of(module).modules)
                self._focus.before_call(call, self.record)
        return call

    def _finish(self, call: Call, inputs: list[Tensor], result: object, *, is_opaque: bool) -> None:
        """Record a call's outputs. Unless it computed a loss, drop the nested calls that the user has not named."""
        flow, events = self._flow, self.record.events
        outputs = {path: x for path, x in tensors_by_path(result) if all(x is not other for other in inputs)}
        if is_opaque:
            flow.record("call", inputs, {}, list(outputs.values()))
        elif not call.computes_loss:  # make new nodes, so that only uses outside the module count as their readers
            for tensor in outputs.values():
                flow.record("alias", [tensor], {}, [tensor])
        call.outputs = {path: flow.node(tensor) for path, tensor in outputs.items()}
        flow.computed.update(call.outputs.values())
        flow.returned.update(call.outputs.values())
        if call.arguments is not None or (isinstance(result, Tensor) and result.ndim <= 2):
            call.result = map_object_tensors(result, _detach_output)
        if not call.computes_loss:
            start = events.index(call) + 1
            events[start:] = [x for x in events[start:] if isinstance(x, Call) and self._is_named(x)]

    def _record_loss(self, name: str, loss_input: Tensor, target: Tensor, options: Mapping[str, Any]) -> None:
        """Record a call of a loss function, if it compares a module's output with data."""
        flow = self._flow
        if flow.node(loss_input) not in flow.computed:  # a distance takes its arguments in either order
            loss_input, target = target, loss_input
        if not flow.is_differentiable(flow.node(loss_input)) or flow.node(target) in flow.computed:
            return  # it does not compare an output with data: for example, a loss between two networks
        kept = _detach_output(loss_input) if loss_input.numel() <= _COPIED_UP_TO else None
        labels = as_plain(target).detach().clone()
        is_masked = options.get("reduction") == "none" or (
            LOSS_KINDS[name] == "sigmoid" and options.get("weight") is not None
        )
        nodes = flow.node(loss_input), flow.node(target)
        self.record.events.append(Loss(name, kept, labels, options.get("ignore_index"), is_masked, *nodes))
        for call in self._open_calls:
            call.computes_loss = True
        self._stop_if_enough()

    def _stop_if_enough(self) -> None:
        if self._focus.is_rehearsal and not self._open_calls and self._focus.is_enough(self.record):
            raise StopStep

    def _is_named(self, call: Call) -> bool:
        return any(call.module is module for module in self._focus.named)


def _has_weights(module: nn.Module) -> bool:
    """Check whether a module has parameters, or the plain tensors that FSDP leaves after flattening them."""
    flattened = (x for part in module.modules() if is_managed_by_fsdp(part) for x in vars(part).values())
    return next(module.parameters(), None) is not None or any(isinstance(x, Tensor) for x in flattened)


def copied(tensor: Tensor) -> Tensor:
    """Return a detached copy with the same subclass, without running that subclass's code."""
    subclass, copy = Subclass.of(tensor), as_plain(tensor).detach().clone()
    return copy if subclass is None else subclass.apply(copy)


def _detach_output(output: Tensor) -> Tensor:
    """Detach an output, and copy it in case the step changes it in place. A language model's are too large to copy."""
    output = as_plain(output).detach()
    return output.clone() if output.numel() <= _COPIED_UP_TO else output

"""Isolating the package's random draws from the user's global random state.

The global generators are shared by the whole process, so restoring one undoes the draws of every thread. Only a thread
that owns them restores them: the main thread, or one that runs a Trainer. In any other thread, torch's random
operations are redirected to private generators.
"""

import pickle
import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from explainmetrics.core.torch_private import TorchDispatchMode, takes_generator

_IS_TRAINING = ContextVar("is_training", default=False)
_USES_PRIVATE_GENERATORS = ContextVar("is_diverted", default=False)


def keep_random_state(device: torch.device | None, seed: int | None = None) -> AbstractContextManager[object]:
    """Return a context manager that leaves the global random state unchanged, even after an error.

    With ``seed``, the block draws the same numbers each time. This covers the generators of Python, NumPy and torch,
    but only torch's in a thread that does not own the global generators.
    """
    if owns_global_generators():
        return _restoring_global_state(device, seed)
    if seed is None and _USES_PRIVATE_GENERATORS.get():
        return nullcontext()
    return _using_private_generators(torch.initial_seed() if seed is None else seed)


def reseeded(device: torch.device | None, seed: int) -> AbstractContextManager[object]:
    """Seed one of many blocks inside :func:`keep_random_state`, without saving and restoring the state for each."""
    if not owns_global_generators():
        return _using_private_generators(seed)
    _seed(device, seed)
    return nullcontext()


@contextmanager
def in_training_thread() -> Iterator[None]:
    """Make this thread an owner of the global generators. Tuners and notebooks often train off the main thread."""
    token = _IS_TRAINING.set(True)
    try:
        yield
    finally:
        _IS_TRAINING.reset(token)


def owns_global_generators() -> bool:
    return threading.current_thread() is threading.main_thread() or _IS_TRAINING.get()


@contextmanager
def _restoring_global_state(device: torch.device | None, seed: int | None) -> Iterator[None]:
    python, numpy, cpu, gpu = random.getstate(), np.random.get_state(), torch.get_rng_state(), device_state(device)
    try:
        if seed is not None:
            _seed(device, seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        # Only if it changed: setting a CUDA generator's state makes cuDNN reseed an RNN's dropout.
        if not torch.equal(device_state(device), gpu):
            torch.get_device_module(device).set_rng_state(gpu, device)


@contextmanager
def _using_private_generators(seed: int) -> Iterator[None]:
    token = _USES_PRIVATE_GENERATORS.set(True)
    try:
        with _PrivateGenerators(seed):
            yield
    finally:
        _USES_PRIVATE_GENERATORS.reset(token)


class _PrivateGenerators(TorchDispatchMode):
    """A dispatch mode that passes a private generator to each random operation in this thread that has none."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator_for = cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        has_generator = any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))
        # A forked DataLoader worker inherits this mode, but is the main thread of its own process.
        if not takes_generator(func) or has_generator or owns_global_generators():
            return func(*args, **kwargs)
        device = kwargs.get("device") or next((x.device for x in args if isinstance(x, Tensor)), torch.device("cpu"))
        return func.overloadpacket(*args, **{**kwargs, "generator": self._generator_for(device)})


def device_state(device: torch.device | None) -> Tensor:
    """Return the state of an accelerator's generator, or an empty tensor for any other device."""
    if device is None or device.type in ("cpu", "meta"):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def random_state(device: torch.device | None) -> object:
    """Return a snapshot of the global generators. Two snapshots are equal only if nothing was drawn in between."""
    tensors = torch.get_rng_state(), device_state(device)
    return random.getstate(), pickle.dumps(np.random.get_state()), [x.numpy().tobytes() for x in tensors]


def _seed(device: torch.device | None, seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and len(device_state(device)):
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            torch.get_device_module(device).manual_seed(seed)

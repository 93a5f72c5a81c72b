"""Keeping our draws out of the user's random streams.

The global generators belong to the whole process, and putting one back undoes every thread's draws. So only the thread
that owns them does that: the main one, or one that runs a Trainer. Any other gives torch generators of its own.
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
_IS_DIVERTED = ContextVar("is_diverted", default=False)


def keep_random_state(device: torch.device | None, seed: int | None = None) -> AbstractContextManager[object]:
    """Leave the global generators as they were, also after an error. With ``seed``, the block draws the same each time.

    In a thread that does not own them, this holds for torch's alone.
    """
    if _owns_generators():
        return _put_back(device, seed)
    if seed is None and _IS_DIVERTED.get():
        return nullcontext()
    return _diverted(torch.initial_seed() if seed is None else seed)


def reseeded(device: torch.device | None, seed: int) -> AbstractContextManager[object]:
    """For one of many blocks inside :func:`keep_random_state`, which need not each put the generators back."""
    if not _owns_generators():
        return _diverted(seed)
    _seed(device, seed)
    return nullcontext()


@contextmanager
def in_training_thread() -> Iterator[None]:
    """Make this thread the generators' owner. Tuners and notebooks often train in one that is not the main one."""
    token = _IS_TRAINING.set(True)
    try:
        yield
    finally:
        _IS_TRAINING.reset(token)


def _owns_generators() -> bool:
    return threading.current_thread() is threading.main_thread() or _IS_TRAINING.get()


@contextmanager
def _put_back(device: torch.device | None, seed: int | None) -> Iterator[None]:
    python, numpy, cpu, own = random.getstate(), np.random.get_state(), torch.get_rng_state(), device_state(device)
    try:
        if seed is not None:
            _seed(device, seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        # Only if it changed: setting a CUDA generator's state makes cuDNN reseed an RNN's dropout.
        if not torch.equal(device_state(device), own):
            torch.get_device_module(device).set_rng_state(own, device)


@contextmanager
def _diverted(seed: int) -> Iterator[None]:
    token = _IS_DIVERTED.set(True)
    try:
        with _OwnGenerators(seed):
            yield
    finally:
        _IS_DIVERTED.reset(token)


class _OwnGenerators(TorchDispatchMode):
    """Gives this thread's random operations a generator, unless they have one."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on = cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        has_one = any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))
        # A loader's forked worker inherits this mode, and is the main thread of a process of its own.
        if not takes_generator(func) or has_one or _owns_generators():
            return func(*args, **kwargs)
        device = kwargs.get("device") or next((x.device for x in args if isinstance(x, Tensor)), torch.device("cpu"))
        return func.overloadpacket(*args, **{**kwargs, "generator": self._on(device)})


def device_state(device: torch.device | None) -> Tensor:
    """The state of an accelerator's generator; empty for any other device."""
    if device is None or device.type in ("cpu", "meta"):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def random_state(device: torch.device | None) -> object:
    """Equal only while nothing draws from a global generator."""
    tensors = torch.get_rng_state(), device_state(device)
    return random.getstate(), pickle.dumps(np.random.get_state()), [x.numpy().tobytes() for x in tensors]


def _seed(device: torch.device | None, seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and len(device_state(device)):
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            torch.get_device_module(device).manual_seed(seed)

"""Keeping our draws out of the user's random streams."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

# Generators, torch's switches and a model's modes belong to the whole process, so one thread changes them at a time.
PROCESS_LOCK = threading.RLock()


@contextmanager
def keep_random_state(device: torch.device | None, seed: int | None = None) -> Iterator[None]:
    """Undo every draw from the global generators of torch, NumPy, Python and ``device``, also after an error.

    With ``seed``, the block's draws are the same each time.
    """
    with PROCESS_LOCK:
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


def device_state(device: torch.device | None) -> Tensor:
    """The state of an accelerator's generator; empty for any other device."""
    if device is None or device.type in ("cpu", "meta"):
        return torch.empty(0, device="cpu")
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _seed(device: torch.device | None, seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and len(device_state(device)):
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            torch.get_device_module(device).manual_seed(seed)

"""Keeping our draws out of the user's random streams."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def keep_random_state(device: torch.device | None, seed: int | None = None) -> Iterator[None]:
    """Undo every draw from the global generators of torch, NumPy and Python, also after an error.

    With ``seed``, the block's draws on the CPU are the same each time.
    """
    python, numpy = random.getstate(), np.random.get_state()
    others = [] if device is None or device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(others, device_type=others[0].type if others else "cuda"):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

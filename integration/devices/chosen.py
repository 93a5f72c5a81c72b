"""The device that TEST_DEVICE names: "cuda", or the stand-in with CUDA's rules ("strict") or MPS's ("strict-mps")."""

import os
import warnings
from contextlib import contextmanager

import torch

NAME = os.environ.get("TEST_DEVICE", "strict")
IS_STAND_IN = NAME != "cuda"

if IS_STAND_IN:
    from integration.devices.stand_in import device, hosts

    DEVICE, SECOND = device.DEVICE, device.SECOND
    device.RULES.like_mps = NAME == "strict-mps"
else:
    DEVICE = torch.device("cuda", 0)
    SECOND = torch.device("cuda", 1) if torch.cuda.device_count() > 1 else torch.device("cpu")


def trainer_options(precision="32-true"):
    return hosts.trainer_options(precision) if IS_STAND_IN else {"accelerator": "cuda", "precision": precision}


@contextmanager
def waits():
    """Afterwards, the list has an entry for each time that the block waited for the device."""
    found = []
    if IS_STAND_IN:
        device.WAITS.clear()
        yield found
        found += device.WAITS.elements()
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield found
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found += [w for w in caught if "synchroniz" in str(w.message)]

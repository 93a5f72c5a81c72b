"""Refusing work that would end in an out-of-memory kill."""

from pathlib import Path

import psutil
import torch

# A container's limit is what ends the process, and the machine's free memory does not show it.
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def free_bytes(device: torch.device, processes: int = 1) -> float:
    """What one of this machine's ``processes`` can still allocate on ``device``."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [text for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()]
    own = psutil.Process().memory_info().rss
    return float(min([psutil.virtual_memory().available / processes, *(int(x) / processes - own for x in limits)]))


def check_fits(needed: float, free: float, what: str) -> None:
    if needed > 0.9 * free:
        raise MemoryError(
            f"{what} would take {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB is free. "
            'Average the positions away with `pool="mean"`, or use a narrower layer or fewer examples.'
        )

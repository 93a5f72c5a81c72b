"""Measuring free memory, and detecting work that does not fit into it."""

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_PROCESS_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_POOLING_REMEDY = 'Average the positions away with `pool="mean"`, or use a narrower layer or fewer examples.'


def free_bytes(device: torch.device, processes: int = 1) -> float:
    """Return the bytes that this process can still allocate on ``device``, if ``processes`` share the machine's RAM."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    memory = psutil.Process().memory_info()
    used = memory.rss - getattr(memory, "shared", 0)  # the OS reclaims memory-mapped pages on demand
    left_in_cgroups = [limit / processes - used for limit in _cgroup_limits()]
    return float(min([psutil.virtual_memory().available / processes, *left_in_cgroups]))


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of the process's cgroup and its ancestors, in bytes.

    A container, SLURM or systemd kills the process when it reaches any of them.
    """
    for line in _PROCESS_GROUPS.read_text().splitlines() if _PROCESS_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, file = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
        group = Path(name.lstrip("/"))
        for path in (root / folder / file for folder in (group, *group.parents)):
            if path.exists() and (text := path.read_text().strip()).isdigit():
                yield int(text)


def is_out_of_memory(error: Exception) -> bool:
    """Check for a failed allocation, which torch raises as a plain RuntimeError on a CPU and on MPS."""
    is_plain = isinstance(error, RuntimeError) and any(
        x in str(error) for x in ("DefaultCPUAllocator", "out of memory")
    )
    return is_plain or isinstance(error, torch.OutOfMemoryError)


def check_fits(needed: float, free: float, what: str, remedy: str = _POOLING_REMEDY) -> None:
    """Raise a ``MemoryError`` if ``needed`` exceeds 90% of the ``free`` bytes."""
    if needed > 0.9 * free:
        raise MemoryError(f"{what} would take {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB is free. {remedy}")

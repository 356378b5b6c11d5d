"""The cores and the memory that this process may use."""

import contextlib
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores within the affinity mask and the container's quota. A sibling thread adds no arithmetic."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    with contextlib.suppress(ValueError):  # no file, or "max"
        quota, period = map(int, _read(_CGROUP / "cpu.max").split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def total_memory() -> int:
    """In bytes, within the container's limit."""
    limit = _read(_CGROUP / "memory.max")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical, int(limit)) if limit.isdecimal() else physical


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

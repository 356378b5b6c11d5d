"""The cores and the memory that this process may use."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")


def usable_cores() -> int:
    """Physical cores within the affinity mask and every quota. A sibling thread adds no arithmetic."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    # The threads of one core have the same list of siblings.
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(Path(siblings.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    for group in _groups("cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        # A group without a quota has no file, or "max", or -1.
        if quota.isdecimal() and period.isdecimal():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def total_memory() -> int:
    """The bytes of main memory, or the lowest limit of a control group."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for _, limit in _memory_limits())])


def free_memory() -> int:
    """The bytes that this process can still take, within every limit. Cached files give way, so they count as free."""
    system = _figures(_MEMINFO)
    free = 1024 * (system["MemAvailable:"] + system["SwapFree:"]) if "MemAvailable:" in system else total_memory()
    for group, limit in _memory_limits():
        used = _figures(group / "memory.stat")
        names = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
        free = min(free, limit - sum(used.get(name, 0) for name in names))
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    pages = _read(Path("/proc/self/statm")).split()
    if address_space != resource.RLIM_INFINITY and pages:
        free = min(free, address_space - int(pages[0]) * os.sysconf("SC_PAGE_SIZE"))
    return max(0, free)


def resident_memory() -> int:
    """The bytes that this process holds. Without /proc, as on macOS, it is the most that it has held."""
    if fields := _read(Path("/proc/self/statm")).split():
        return int(fields[1]) * os.sysconf("SC_PAGE_SIZE")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def return_freed_memory() -> None:
    """glibc keeps what is freed between blocks in use, so under mixed traffic a process would grow for hours."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _memory_limits() -> Iterator[tuple[Path, int]]:
    """Each control group that limits this process's memory, with its limit."""
    for group in _groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            yield group, int(limit)


def _groups(controller: str) -> Iterator[Path]:
    """The process's control groups of either version, and all above them. A container may show only the topmost."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            # Version 1 has a folder for each controller. Version 2 names no controller, and has one for all.
            root = _CGROUPS / controller if controllers else _CGROUPS
            yield from (root / group for group in (own, *own.parents))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

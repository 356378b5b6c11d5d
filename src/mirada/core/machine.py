"""The cores and the memory that this process may use."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")


def usable_cores() -> int:
    """Physical cores within the affinity mask and every quota. A sibling thread adds no arithmetic."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    for group in _groups("cpu"):
        share = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        with contextlib.suppress(ValueError):  # no file, or "max"
            quota, period = map(int, share)
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def total_memory() -> int:
    """In bytes, within every limit."""
    limits = (_read(group / name) for group in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def free_memory() -> int:
    """The bytes that this process can still take, within every limit. Cached files give way, so they count as free."""
    system = _figures(_MEMINFO)
    rooms = [1024 * (system["MemAvailable:"] + system["SwapFree:"]) if "MemAvailable:" in system else total_memory()]
    for group in _groups("memory"):
        limit, used = (
            _read(group / "memory.max") or _read(group / "memory.limit_in_bytes"),
            _figures(group / "memory.stat"),
        )
        held = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
        if limit.isdecimal():
            rooms.append(int(limit) - sum(used.get(name, 0) for name in held))
    addresses, _ = resource.getrlimit(resource.RLIMIT_AS)
    if addresses != resource.RLIM_INFINITY and (fields := _read(Path("/proc/self/statm")).split()):
        rooms.append(addresses - int(fields[0]) * os.sysconf("SC_PAGE_SIZE"))
    return max(0, min(rooms))


def resident_memory() -> int:
    """This process's, in bytes. Without /proc, as on macOS, its peak."""
    if fields := _read(Path("/proc/self/statm")).split():
        return int(fields[1]) * os.sysconf("SC_PAGE_SIZE")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def return_freed_memory() -> None:
    """glibc keeps what is freed between blocks in use, so under mixed traffic a process would grow for hours."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _groups(controller: str) -> Iterator[Path]:
    """The process's control groups of either version, and all above them. A container may show only the topmost."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            yield from (_CGROUPS / (controllers and controller) / group for group in (own, *own.parents))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

import os
import platform

import pytest

from mirada.core.utils import machine

GB = 10**9
V1 = "4:memory:/job\n3:cpu,cpuacct:/job\n1:name=systemd:/\n0::/"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 8, None),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": GB}, 3, GB),
        ("0::/a/b", {"a/cpu.max": "2000 1000", "a/b/cpu.max": "4000 1000", "a/b/memory.max": GB}, 2, GB),
        (V1, {"cpu/job/cpu.cfs_quota_us": 50, "cpu/job/cpu.cfs_period_us": 100}, 1, None),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100, "memory/memory.limit_in_bytes": GB}, 8, GB),
        ("", {}, 8, None),
    ],
)
def test_affinity_and_control_groups(membership, files, cores, memory, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(100_000, 100_008)), raising=False)
    assert machine.usable_cores() == cores
    assert machine.total_memory() == (memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators return memory by themselves")
def test_memory_freed_between_blocks_in_use_goes_back():
    blocks = [b"x" * size for size in [60_000, 2_000] * 1000]
    del blocks[::2]
    before = machine.resident_memory()
    machine.return_freed_memory()
    assert machine.resident_memory() < before - 10_000_000

"""Each limit that the manual states, from just above; and memory or disk that runs out."""

import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mirada.prompt.media.disk import DiskCache
from tests.support.prompting import tiny_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on the address space")


@pytest.fixture
def capped(tmp_path_factory):
    def run(task, *rooms):
        command = [sys.executable, "-m", "tests.support.capped", task, tiny_folder("qwen2_5_omni", tmp_path_factory)]
        # Memory that the allocator keeps for later would count as in use, and widen the cap.
        environment = os.environ | {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
        done = subprocess.run(
            [*command, *map(str, rooms)], cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        print(done.stdout)
        return json.loads(done.stdout)

    return run


@pytest.mark.parametrize("table", ["limits", pytest.param("slow_limits", marks=pytest.mark.long)])
def test_just_above_a_limit_is_refused_by_name_in_little_memory(capped, table):
    rows = capped(table)
    assert rows and [(words, refusal) for words, refusal, _ in rows if words not in refusal] == []


@pytest.mark.parametrize(
    "rooms", [(4, 40), pytest.param(range(1, 130, 8), marks=pytest.mark.long)], ids=["two", "many"]
)
def test_memory_that_runs_out_is_named_and_never_changes_a_result(capped, rooms):
    for name, (whole, *starved), again in capped("starved", *rooms):
        assert re.fullmatch("[0-9a-f]{64}", whole) and again == whole, name
        assert "not enough free memory" in starved[0], name
        assert all(one == whole or "not enough free memory" in one for one in starved), (name, starved)


@pytest.mark.long
def test_memory_grows_no_faster_than_the_input(capped):
    for name, _, (_, usual), (_, tenfold) in capped("growth"):
        assert tenfold < (10 if name in ("megapixels", "seconds of WAV", "frames kept") else 3) * usual, name


def test_a_disk_that_fills_up_within_an_entry_leaves_nothing_of_it(tmp_path):
    cache, arrays = DiskCache(str(tmp_path), 1 << 30), {"a": np.arange(1 << 20)}
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, before[1]))
    try:
        cache.put(b"key", arrays)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert cache.get(b"key") is None and not any(tmp_path.glob("*/*"))
    cache.put(b"key", arrays)
    assert np.array_equal(cache.get(b"key")["a"], arrays["a"])


@pytest.mark.long
def test_opening_a_file_does_not_decode_all_of_its_streams(capped):
    _, mebibytes = capped("streams")
    assert mebibytes < 200

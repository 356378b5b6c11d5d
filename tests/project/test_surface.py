"""What is public stays: docs/stability.md says what that is. The settings reference is up to date."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mirada
from mirada.core.config.settings import Settings
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.prompt.media.cache import MediaCache
from mirada.prompt.media.disk import DiskCache
from tests import settings_page
from tests.surface import PIN, beyond, pinned, surface


@pytest.fixture(scope="module")
def present():
    return surface()


def test_nothing_public_is_removed_renamed_moved_or_given_another_default(present):
    assert beyond(pinned(), present) == []


def test_nothing_becomes_public_by_accident(present):
    assert beyond(present, pinned()) == [], "if these are to be kept for ever: python -m tests.surface"


def test_the_package_gives_its_public_names_and_no_others():
    assert [getattr(mirada, name).__name__ for name in mirada.__all__] == mirada.__all__
    assert set(mirada._HOMES) == set(mirada.__all__) == set(dir(mirada)) - {"__version__"}


def test_a_clone_that_is_not_installed_has_a_version_and_install_commands():
    script = "import mirada.core.utils.extras as e, mirada; print(mirada.__version__, e.missing_extra('heif', 'it'))"
    source = Path(mirada.__file__).parents[1]
    done = subprocess.run([sys.executable, "-S", "-c", script], cwd=source, capture_output=True, text=True)
    assert done.stdout == "0+unknown it needs the heif extra: pip install '.[heif]'\n", done.stderr


def test_engine_args_has_every_setting():
    names = {"model", *Settings.__annotations__, *(flag.name for flag in Settings.ignored_flags)}
    assert {field.name for field in dataclasses.fields(mirada.EngineArgs)} == names


def test_a_disk_cache_of_version_1_opens_whole(tmp_path):
    """It has both kinds of entry. The other formats are in test_batch_resume.py and test_expert_record.py."""
    shutil.copytree(PIN.with_name("disk_cache"), tmp_path / "cache")
    disk = DiskCache(str(tmp_path / "cache"), 1 << 20)
    disk.identity = b"encoder"
    cache = MediaCache(disk=disk)
    [embeddings] = cache.output(b"unit").parts
    assert (embeddings.dtype, embeddings.tolist()) == ("float32", [[0, 1, 2], [3, 4, 5]])
    assert [part.tolist() for part in cache.output(b"unit with additions").parts] == [[[0, 1]], [[2, 3]], [[4, 5]]]
    record = cache.record(b"item")
    assert list(map(bytes, record.keys)) == [b"a" * 32, b"b" * 32]
    assert (record.tokens.tolist(), record.dropped.tolist()) == ([64, 16], [3, 70])
    assert len(list((tmp_path / "cache/v1").iterdir())) == 3


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_a_disk_cache_of_version_1_knows_the_arithmetic_by_the_same_name(instruction_set):
    first = {"avx512_zen": "avx512", "amx": "avx512", "avx_vnni": "avx2"}.get(instruction_set, instruction_set)
    for precision, name in [
        ("float32", "float32"),
        ("int16", "16-bit integers"),
        ("int12", "16-bit integers with 12-bit decoder weights"),
        ("int8", "integers with 8-bit weights"),
        ("int4", "integers with 4-bit weights"),
    ]:
        assert CpuOps(instruction_set, 1, precision).cached_arithmetic == f"native {first} kernels, {name}"


def test_the_settings_reference_is_up_to_date():
    assert settings_page.PAGE.read_text() == settings_page.text(), "run python -m tests.settings_page"

"""The saved record of the experts' load, and the command that draws it."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from mirada.cli.main import run
from mirada.core.errors import SettingError
from mirada.core.expert_record import MOST_BYTES, ExpertRecord

SAMPLE = Path(__file__).parents[1] / "recorded" / "expert_record_v1.json"
LOADS = {(1, 0): [90, 60, 30, 12, 0, 8], (1, 1): [0] * 6, (2, 0): [5, 5, 10, 10, 20, 150]}
RECORD = ExpertRecord("example/tiny-moe", LOADS)


def changed(**fields):
    return json.dumps(RECORD.to_json() | fields).encode()


def with_pool(**fields):
    return changed(pools=[*RECORD.to_json()["pools"], {"layer": 3, "pool": 0, "tokens": [1] * 6} | fields])


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "record.json").write_bytes(content)
        return tmp_path / "record.json"

    return save


@pytest.fixture
def mirada(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    return lambda *arguments: (run(["experts", *map(str, arguments)]), *capsys.readouterr())


def test_version_1_still_opens():
    assert ExpertRecord.read(SAMPLE) == RECORD


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_is_dumped_is_read(saved, encoding):
    assert ExpertRecord.read(saved(json.dumps(RECORD.to_json()).encode(encoding))) == RECORD


WRONG = {
    "cut short": changed()[:-9],
    "not JSON": b"",
    "record's shape": b"[" * 100_000,
    "not a reply": b'{"error": {"message": "the API key is missing"}}',
    "version 2 and this release reads 1": changed(version=2, pools=None),
    "version must be": changed(version=True),
    "model must be": changed(model=None),
    "pools must be": changed(pools=[]),
    r"pools\[0\] must be": changed(pools=[7]),
    r"pools\[3\].layer must be": with_pool(layer="3"),
    "layer 2, pool 0 is there twice": with_pool(layer=2),
    "must be 6, not 2": with_pool(tokens=[1, 2]),
    "not -1": with_pool(tokens=[-1] * 6),
    "not nan": with_pool(tokens=[float("nan")] * 6),
}


@pytest.mark.parametrize("words", WRONG)
def test_a_wrong_file_is_refused_in_one_line(saved, words):
    with pytest.raises(SettingError, match=rf"\Acannot read the expert record '.*record.json': .*{words}.*\Z"):
        ExpertRecord.read(saved(WRONG[words]))


def test_a_missing_or_huge_file_is_refused(tmp_path, saved):
    huge = saved(changed() + b" " * MOST_BYTES)
    for path, words in [(tmp_path / "no", "No such"), (tmp_path, "directory"), ("\0", "not a path"), (huge, "16 MiB")]:
        with pytest.raises(SettingError, match=words):
            ExpertRecord.read(path)


def test_a_damaged_file_is_drawn_or_refused(saved, mirada):
    rng, statuses = random.Random(0), set()
    for _ in range(60):
        content = bytearray(SAMPLE.read_bytes())
        content[rng.randrange(len(content))] = rng.choice(b'0009-.e"[]{}, \xff\x00')
        status, _, error = mirada(saved(content), "--ranks", 2)
        assert error.count("\n") == status
        statuses.add(status)
    assert statuses == {0, 1}


def test_a_record_must_fit_the_model():
    RECORD.check_fits(iter(LOADS), 6)
    for pools, experts, words in [
        (LOADS, 8, "6 experts in a layer, and the model has 8"),
        ([*LOADS, (0, 0)], 6, "only the model has experts in layer 0$"),
        ([(1, 0), (2, 0)], 6, "only the record has experts in layer 1, pool 1"),
    ]:
        with pytest.raises(SettingError, match=words):
            RECORD.check_fits(pools, experts)


def test_the_heat_map_and_the_forecast(mirada):
    status, out, _ = mirada(SAMPLE, "--ranks", 2, 4)
    assert status == 0
    assert "   1.0|▓▓▓▓▒▒▒▒░░░░····    ····| 0: 2.7x\n" in out
    # In order, the busier halves have 180 and 180 of 400. At best they have 102 and 160.
    assert "2 ranks, 0 redundant: the busiest has 1.80x the mean load in order, and 1.31x balanced\n" in out
    assert "4 ranks, 2 redundant" in out


def test_a_large_model_fits_the_terminal_and_shows_its_hot_spot(saved, mirada, tmp_path):
    loads = {(layer, 0): [10] * 128 for layer in range(94)}
    loads[93, 0][127] = 500
    file = saved(json.dumps(ExpertRecord("a\x1b[2J\ud800\nb", loads).to_json()).encode())
    out = mirada(file)[1]
    assert max(map(len, out.splitlines())) <= 80 and "\x1b" not in out
    assert out.endswith("█| 127: 36.2x\n") and out.count("█") == 2
    assert mirada(file, "--output", tmp_path / "map.png")[:2] == (0, "")
    with Image.open(tmp_path / "map.png") as image:
        corner = [image.getpixel((image.width - left, image.height - 22)) for left in (22, 34)]
    assert sum(corner[0]) < 150 < 500 < sum(corner[1])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ranks", "0"], "--ranks must be"),
        (["--ranks", "4", "--num-redundant-experts", "3"], "--num-redundant-experts 6 would do"),
        (["--num-redundant-experts", "2"], "needs --ranks"),
        (["--output", "map.jpg"], "a .png file"),
        (["--output", SAMPLE / "map.png"], "cannot write"),
    ],
)
def test_bad_flags(mirada, flags, words):
    status, out, error = mirada(SAMPLE, *flags)
    assert (status, out) == (1, "") and words in error


def test_the_command_loads_no_torch_and_needs_no_unicode():
    command = [sys.executable, "-X", "importtime", "-m", "mirada.cli", "experts", SAMPLE, "--ranks", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env={"PYTHONIOENCODING": "ascii"})
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "|****++++::::....    ....|" in done.stdout

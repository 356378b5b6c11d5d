"""A checkpoint's files, spoilt at random: it loads, or is refused in one line."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weight_files import weight_files
from mirada.checkpoint.weights import StoredWeights
from mirada.core.errors import CheckpointError
from mirada.families.registry import family_of
from tests.samples.formats import mutated
from tests.support.prompting import tiny_folder

VALUES = [None, True, 0, -1, 1, 3, 0.5, 1e300, 2**70, float("nan"), "", "a\nb", [], [0], [[]], ["a"], {}, {"a": 1}]
ROUNDS = pytest.mark.parametrize("rounds", [150, pytest.param(2000, marks=pytest.mark.long)])


def tried(work):
    try:
        work()
    except CheckpointError as error:
        assert "\n" not in str(error)
        return "refused"
    return "read"


@ROUNDS
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_spoilt_weights(file, rounds, tmp_path):
    def read():
        weights = StoredWeights.open([path])
        assert weights.read("a", (4, 8)).isfinite().all() and weights.read("b", (3,)).isfinite().all()
        assert weights.read_part("a", (4, 8), slice(1, 3), slice(0, 4)).shape == (2, 4)
        weights.check_all_read()

    path, tensors = tmp_path / file, {"a": torch.arange(32.0).view(4, 8), "b": torch.ones(3, dtype=torch.bfloat16)}
    (torch.save if path.suffix == ".bin" else save_file)(tensors, path)
    whole, draw, outcomes = path.read_bytes(), random.Random(0), set()
    for _ in range(rounds):
        path.write_bytes(mutated(whole, draw))
        outcomes.add(tried(read))
    assert outcomes == {"read", "refused"}


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@ROUNDS
@pytest.mark.parametrize("name", ["qwen2_5_omni", pytest.param("smolvlm", marks=pytest.mark.long)])
def test_spoilt_configs(name, rounds, tmp_path, tmp_path_factory):
    def read():
        checkpoint = Checkpoint(str(folder))
        family_of(checkpoint).load_layout(checkpoint)

    folder, draw, outcomes = tmp_path / "model", random.Random(0), Counter()
    shutil.copytree(tiny_folder(name, tmp_path_factory), folder)
    for _ in range(rounds):
        path = folder / draw.choice(["config.json", "config.json", "processor_config.json"])
        config = json.loads(whole := path.read_bytes())
        node, key = draw.choice(list(places(config)))
        node[key] = draw.choice(VALUES)
        path.write_bytes(mutated(whole, draw) if draw.random() < 0.2 else json.dumps(config).encode())
        outcomes[tried(read)] += 1
        path.write_bytes(whole)
    assert min(outcomes["read"], outcomes["refused"]) > rounds // 10


@pytest.mark.parametrize(
    "file", [*VALUES, "..", "a\0b", "\ud800", "x" * 300, "é" * 200], ids=lambda file: ascii(file)[:12]
)
def test_an_index_that_names_no_file(file, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a\nb": file}}))
    assert tried(lambda: weight_files(Checkpoint(str(tmp_path)))) == "refused"


def test_a_config_that_is_nested_deeply_or_is_a_dead_link(tmp_path):
    (tmp_path / "config.json").write_text('{"thinker_config":' * 600 + "{}" + "}" * 600)
    with pytest.raises(CheckpointError, match="nested more than"):
        Checkpoint(str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "processor_config.json").symlink_to("../../blobs/gone")  # as in a copy of the hub's cache
    with pytest.raises(CheckpointError, match="link to a file that is missing"):
        Checkpoint(str(tmp_path)).processor("image_processor")

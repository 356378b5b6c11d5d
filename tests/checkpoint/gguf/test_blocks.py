"""Quantised blocks become codes whose values are exactly those that the gguf package gives."""

import logging
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from mirada.checkpoint.formats.codes import Coded
from mirada.checkpoint.formats.gguf import weights
from mirada.checkpoint.formats.gguf.blocks import COMPACT_TYPES
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.sources import SourceTable, transposed_order
from mirada.core.errors import CheckpointError
from tests.checkpoint.gguf.writing import Kind, random_blocks, write

SHAPE = (24, 512)


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 2000)  # so that a matrix is read in several pieces

    def open_with(tensors, change=lambda table: None):
        file = GgufFile(write(tmp_path / "blocks.gguf", "llama", {}, tensors))
        table = SourceTable(file.tensors)
        table.rename({"w": "w"})
        change(table)
        return weights.GgufWeights(SimpleNamespace(model=file, sources=table.finished))

    return open_with


def matrix_of(name, seed=0):
    blocks = random_blocks(Kind[name], *SHAPE, seed)
    return (blocks, Kind[name]), torch.from_numpy(gguf.dequantize(blocks, Kind[name]))


@pytest.mark.parametrize("name", COMPACT_TYPES)
def test_a_compact_type_keeps_its_codes_and_values(name, opened):
    stored, expected = matrix_of(name)
    file = opened({"w": stored})
    matrix = file.read_matrix("w", SHAPE)
    assert isinstance(matrix, Coded)
    assert int(matrix.codes.max()) == 2 ** int(name[1]) - 1 == 2**matrix.bits - 1
    assert torch.equal(matrix.values, expected)
    file.check_all_read()
    part = file.read_part("w", SHAPE, slice(5, 19), slice(256, 512))
    assert isinstance(part, Coded)
    assert torch.equal(part.values, expected[5:19, 256:])
    if name.endswith("K"):
        multiples = (matrix.scales.view(24, 2, -1) / matrix.units[..., :1]).nan_to_num()
        assert torch.equal(multiples, multiples.round().clamp(-128, 127))


@pytest.mark.parametrize("run", [64, 8], ids=["whole-groups", "within-groups"])
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_moved_rows_and_columns_stay_codes(name, run, opened):
    stored, values = matrix_of(name)
    rows = np.random.default_rng(0).permutation(SHAPE[0])
    columns = transposed_order(SHAPE[1] // run // 2, 2, run)

    def move(table):
        table.reorder(["w"], rows)
        table.reorder(["w"], columns, axis=1)

    file = opened({"w": stored}, move)
    expected = values[rows][:, columns]
    matrix = file.read_matrix("w", SHAPE)
    assert isinstance(matrix, Coded)
    assert torch.equal(matrix.values, expected)
    assert torch.equal(file.read("w", SHAPE), expected)
    assert torch.equal(file.read_part("w", SHAPE, slice(3, 11), slice(0, 512)).values, expected[3:11])


@pytest.mark.parametrize("second", ["Q8_0", "Q4_K"])
def test_tensors_are_joined_whatever_their_types(second, opened):
    (a, first_values), (b, second_values) = matrix_of("Q8_0"), matrix_of(second, seed=1)
    file = opened({"a": a, "b": b}, lambda table: table.put("w", table.take("a"), table.take("b")))
    part = file.read_part("w", (48, 512), slice(20, 30), slice(0, 512))
    assert isinstance(part, Coded) == (second == "Q8_0")
    assert torch.equal(part.values if second == "Q8_0" else part, torch.cat([first_values, second_values])[20:30])


def test_other_types_are_widened_and_one_line_says_so(opened, caplog):
    (a, expected), (b, _) = matrix_of("Q3_K"), matrix_of("IQ4_XS")
    with caplog.at_level(logging.WARNING):
        file = opened({"w": a, "other": b})
    [line] = caplog.messages
    assert "IQ4_XS and Q3_K tensors of blocks.gguf are widened" in line
    assert torch.equal(file.read_matrix("w", SHAPE), expected)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "IQ4_NL"])
def test_a_scale_that_is_not_finite_is_an_error(name, opened):
    (blocks, kind), _ = matrix_of(name)
    blocks[7, :2] = np.array([np.nan], np.float16).view(np.uint8)
    with pytest.raises(CheckpointError, match="tensor w is damaged"):
        opened({"w": (blocks, kind)}).read_matrix("w", SHAPE)

"""A new way of storing weights is one class and one entry in a list."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mirada import LLM, SamplingParams
from mirada.checkpoint import quantization, weight_files
from mirada.checkpoint.formats.base import Quantization, TensorFile
from mirada.core.errors import CheckpointError
from tests import tiny


class NumpyFile(TensorFile):
    usual_name = "model.npz"

    def __init__(self, path):
        with np.load(path) as arrays:
            self._arrays = dict(arrays)

    def names(self):
        return list(self._arrays)

    def shape(self, name):
        return self._arrays[name].shape

    def read(self, name, *part):
        return torch.from_numpy(self._arrays[name])[part]


@dataclass(frozen=True)
class Scaled(Quantization):
    """Each matrix is stored divided by one number, which the config gives."""

    scale: float

    methods = ("scaled",)
    kind_of_checkpoint = "a scaled checkpoint"
    block = (1, 1)

    @classmethod
    def from_config(cls, config):
        return cls(config.positive("scale"))

    def stored_names(self, name):
        return [name + "_divided"]

    def holds(self, tensors, name, shape):
        return name + "_divided" in tensors.names

    def read(self, tensors, name, shape, *part):
        return tensors.read_floats(name + "_divided", shape, *part) * self.scale


def answer(folder, **settings):
    with LLM(folder, device="cpu", dtype="float32", threads=1, **settings) as llm:
        return llm.generate("Hello", SamplingParams(temperature=0, max_tokens=4, logprobs=1))[0].outputs


def test_a_new_file_format_and_quantisation_give_the_same_answer(tmp_path, monkeypatch):
    folder = tiny.build("llama", tmp_path)
    expected = answer(folder)
    arrays = {name: tensor.numpy() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in arrays if name.endswith("_proj.weight")]:
        arrays[name + "_divided"] = arrays.pop(name) / 4
    np.savez(folder / "model.npz", **arrays)
    (folder / "model.safetensors").unlink()
    method = {"quant_method": "scaled", "scale": 4}
    tiny.edit_json(folder / "config.json", lambda config: config.update(quantization_config=method))

    with pytest.raises(CheckpointError):
        answer(folder)
    monkeypatch.setattr(weight_files, "FILE_FORMATS", (*weight_files.FILE_FORMATS, NumpyFile))
    monkeypatch.setattr(quantization, "QUANTIZATIONS", (*quantization.QUANTIZATIONS, Scaled))
    assert answer(folder) == expected

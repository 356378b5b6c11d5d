"""AWQ's GEMM format, written one column at a time, with none of the engine's code."""

import re
import shutil

import numpy as np
import torch

from tests.tiny.shared import edit_json, edit_weights

_DECODER_LINEAR = re.compile(r"\.layers\..*_proj\.weight$")
_COLUMN_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]  # from the lowest


def quantise(folder, group):
    def change(weights):
        for name in _linears(weights):
            codes, zeros, scales = _rounded(weights.pop(name), group)
            parts = {"qweight": _words(codes.flatten(0, 1)), "qzeros": _words(zeros), "scales": scales.contiguous()}
            weights.update({name.removesuffix("weight") + key: part for key, part in parts.items()})

    edit_weights(folder, change)
    method = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group, "zero_point": True}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=method))


def rounded(folder, group, copy):
    """An ordinary checkpoint in the folder `copy`, with the values that `quantise` would leave. Nothing is packed."""

    def change(weights):
        for name in _linears(weights):
            codes, zeros, scales = _rounded(weights[name], group)
            weights[name] = ((codes - zeros[:, None]) * scales[:, None].float()).flatten(0, 1).T.contiguous()

    shutil.copytree(folder, copy, dirs_exist_ok=True)
    edit_weights(copy, change)
    return copy


def _linears(weights):
    return [name for name in weights if _DECODER_LINEAR.search(name)]


def _rounded(weight, group):
    """Codes [groups, group, outputs], and zero points and scales [groups, outputs]."""
    values = weight.float().T.reshape(-1, group, len(weight))
    scales = ((values.amax(1) - values.amin(1)) / 15).half()
    zeros = (-values.amin(1) / scales).round().clamp(0, 15)
    return ((values / scales[:, None]).round() + zeros[:, None]).clamp(0, 15), zeros, scales


def _words(codes):
    codes = codes.numpy().astype(np.uint32)
    words = np.zeros((len(codes), codes.shape[1] // 8), np.uint32)
    for column in range(codes.shape[1]):
        words[:, column // 8] += codes[:, column] * 16 ** _COLUMN_OF_NIBBLE.index(column % 8)
    return torch.from_numpy(words.view(np.int32))

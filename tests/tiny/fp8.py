"""Block-scaled FP8, written and undone one block at a time, with none of the engine's code."""

import itertools
import math
import re
import shutil

import torch

from tests.tiny.shared import draw, edit_json, edit_weights

_DECODER_LINEAR = re.compile(r"\.layers\..*_proj(_qkv|_z)?(\.weight)?$")
_SCALES = "_scale_inv"


def quantise(folder, block):
    def change(weights):
        for name in [name for name in weights if _DECODER_LINEAR.search(name)]:
            values = weights[name].float()
            *stack, rows, columns = values.shape
            scales = torch.empty(*stack, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
            # Blocks of unequal size: otherwise all scales are alike, and a misplaced one goes unnoticed.
            sizes = draw(name, scales.shape, "fp8").mul(0.3).exp()
            for index, area in _blocks(scales, block):
                largest = values[area].abs().max()
                values[area] *= 448 / largest
                scales[index] = largest / 448 * sizes[index]
            weights.update({name: values.to(torch.float8_e4m3fn), name + _SCALES: scales})

    edit_weights(folder, change)
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=method))


def dequantised(folder, block, copy):
    """The same model as an ordinary float32 checkpoint in the folder `copy`."""

    def change(weights):
        for name in [name.removesuffix(_SCALES) for name in weights if name.endswith(_SCALES)]:
            scales, weights[name] = weights.pop(name + _SCALES), weights[name].float()
            for index, area in _blocks(scales, block):
                weights[name][area] *= scales[index]

    shutil.copytree(folder, copy, dirs_exist_ok=True)
    edit_weights(copy, change)
    edit_json(copy / "config.json", lambda config: config.pop("quantization_config"))
    return copy


def _blocks(scales, block):
    for index in itertools.product(*map(range, scales.shape)):
        sides = (slice(at * size, (at + 1) * size) for at, size in zip(index[-2:], block, strict=True))
        yield index, (*index[:-2], *sides)

"""Plain weights from GPTQ, compressed-tensors and ModelOpt, for the reference. None of the engine's readers is used.

Each function replaces the quantised matrices among `weights` by float32 ones. `config` is `quantization_config`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_CALIBRATED = ("input", "output", "q", "k", "v")


def undo_gptq(weights: dict[str, Tensor], config: Mapping[str, Any]) -> None:
    for layer in _layers_with(weights, "qweight"):
        words, zero_words, scales = (weights.pop(layer + part) for part in ("qweight", "qzeros", "scales"))
        outputs = words.shape[1]
        groups = weights.pop(layer + "g_idx", None)
        # A row of zero points may end inside a word, but a column of codes does not.
        bits = 32 * zero_words.shape[1] // outputs if groups is None else 32 * len(words) // len(groups)
        codes = _fields(words.T, bits).T
        if groups is None:
            groups = torch.arange(len(codes)) // (len(codes) // len(scales))
        if config.get("checkpoint_format", config.get("format")) != "gptq_v2":
            zero_words = zero_words.long() + 0xFFFFFFFF // (2**bits - 1)
        zeros = _fields(zero_words, bits)[:, :outputs]
        weights[layer + "weight"] = ((codes - zeros[groups.long()]) * scales[groups.long()].float()).T.contiguous()


def undo_compressed_tensors(weights: dict[str, Tensor], config: Mapping[str, Any]) -> None:
    schemes = [group.get("weights") or {} for group in (config.get("config_groups") or {}).values()]
    blocks = [scheme["block_structure"] for scheme in schemes if scheme.get("block_structure")]
    for layer in _layers_with(weights, "weight_scale"):
        name = layer + "weight"
        scales = weights.pop(name + "_scale").float()
        zeros = weights.pop(name + "_zero_point", torch.zeros_like(scales))
        if name + "_global_scale" in weights:
            codes = _four_bit_floats(weights.pop(name + "_packed"))
            scales = scales / weights.pop(name + "_global_scale")
        elif name + "_packed" in weights:
            words = weights.pop(name + "_packed")
            inputs = int(weights.pop(name + "_shape")[1])
            bits = next(bits for bits in (8, 4, 2) if inputs * bits <= 32 * words.shape[1])
            codes = _fields(words, bits)[:, :inputs] - 2 ** (bits - 1)
            if zeros.dtype == torch.int32:
                zeros = _fields(zeros.T, bits).T[: len(codes)] - 2 ** (bits - 1)
        else:
            codes = weights[name].float()
        groups = weights.pop(name + "_g_idx", None)
        ordered = groups if groups is not None and groups.min() >= 0 else None
        zeros, scales = (_spread(tensor.float(), codes, blocks, ordered) for tensor in (zeros, scales))
        weights[name] = (codes - zeros) * scales
    _drop_calibration(weights)


def undo_modelopt(weights: dict[str, Tensor], config: Mapping[str, Any]) -> None:
    for layer in _layers_with(weights, "weight_scale"):
        name = layer + "weight"
        factor = weights.pop(name + "_scale_2", None)
        codes = weights[name].float() if factor is None else _four_bit_floats(weights[name])
        scales = weights.pop(name + "_scale").float() * (1 if factor is None else factor)
        weights[name] = codes * _spread(scales, codes, [], None)
    _drop_calibration(weights)


UNDOERS = {"gptq": undo_gptq, "compressed-tensors": undo_compressed_tensors, "modelopt": undo_modelopt}


def _layers_with(weights: Mapping[str, Tensor], part: str) -> list[str]:
    return [name.removesuffix(part) for name in weights if name.endswith("." + part)]


def _drop_calibration(weights: dict[str, Tensor]) -> None:
    for what in _CALIBRATED:
        for part in (f"{what}_scale", f"{what}_zero_point", f"{what}_global_scale"):
            for layer in _layers_with(weights, part):
                del weights[layer + part]


def _fields(words: Tensor, bits: int) -> Tensor:
    """[rows, words] -> [rows, words * 32 / bits], the lowest bits of each word first."""
    return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32) & (1 << bits) - 1).flatten(1).short()


def _four_bit_floats(pairs: Tensor) -> Tensor:
    """[rows, n] uint8 -> [rows, 2 * n]. Each has a sign, two bits of exponent and one of mantissa."""
    fields = torch.stack([pairs % 16, pairs // 16], dim=2).flatten(1)
    exponent = (fields // 2 % 4).float()
    mantissa = fields % 2 / 2
    size = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2 ** (exponent - 1))
    return torch.where(fields < 8, size, -size)


def _spread(values: Tensor, codes: Tensor, blocks: list[list[int]], groups: Tensor | None) -> Tensor:
    """One for each code. Only `blocks` may be cut short at the edges, and `groups` gives each column's."""
    values = values.reshape(-1, 1) if values.ndim < 2 else values
    rows, columns = codes.shape
    fitting = [block for block in blocks if values.shape == (-(-rows // block[0]), -(-columns // block[1]))]
    height, width = fitting[0] if fitting else (rows // values.shape[0], -(-columns // values.shape[1]))
    return values[torch.arange(rows) // height][:, torch.arange(columns) // width if groups is None else groups.long()]

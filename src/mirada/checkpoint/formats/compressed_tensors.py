"""compressed-tensors, as llm-compressor writes it: integers, FP8 or NVFP4, in one scheme or several.

A scheme's `targets` and the `ignore` list name modules as some release of transformers held them in memory. So a
matrix has the scheme that its tensors' shapes fit, and one without scales is not quantised.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats import floats
from mirada.checkpoint.formats.codes import BlockShape, Coded, Fp8
from mirada.checkpoint.formats.integers import (
    PACKED_BITS,
    WORD_BITS,
    activation_order,
    in_order,
    read_as,
    skip_if_zero,
    unpacked,
    with_zero_points,
)
from mirada.checkpoint.formats.whole import WholeMatrices
from mirada.checkpoint.tensors import StoredTensors
from mirada.core.errors import CheckpointError

_FORMATS = dict.fromkeys(
    ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision")
)
_PARTS = ("", "_packed", "_scale", "_zero_point", "_g_idx", "_shape", "_global_scale")
_CALIBRATION = tuple(
    f".{what}_{part}" for what in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point", "global_scale")
)
_FUSED_LOCATIONS = ("weight_input", "weight_output")


class _Scheme(NamedTuple):
    is_float: bool
    bits: int
    block: BlockShape
    """What shares a scale. 0 stands for all rows, or all columns."""
    symmetric: bool
    ordered: bool

    @classmethod
    def from_config(cls, weights: Config) -> Self:
        is_float = weights.choice("type", {"int": False, "float": True}, "int")
        bits = weights.count("num_bits", 8)
        weights.require(bits in ((4, 8) if is_float else PACKED_BITS), "num_bits", "4 or 8, or 2 for integers")
        weights.require(not weights.get("dynamic"), "dynamic", "false")
        symmetric = weights.flag("symmetric", True)
        weights.require(symmetric or not is_float, "symmetric", "true for floats")
        block = _block_of(weights)
        weights.require(not is_float or bits == 8 or block == (1, floats.NVFP4_GROUP), "group_size", "16, as in NVFP4")
        return cls(is_float, bits, block, symmetric, weights.get("actorder") in (True, "group", "dynamic"))

    def block_in(self, outputs: int, inputs: int) -> BlockShape:
        return self.block[0] or outputs, self.block[1] or inputs

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        rows, columns = self.block_in(outputs, inputs)
        return math.ceil(outputs / rows), math.ceil(inputs / columns)

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, int] | None:
        """None for FP8, which is never packed. NVFP4 is packed into bytes."""
        if self.is_float:
            return None if self.bits == 8 else (outputs, math.ceil(inputs / 2))
        return outputs, math.ceil(inputs * self.bits / WORD_BITS)


def _block_of(weights: Config) -> BlockShape:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategies = {name: name for name in ("tensor", "channel", "group", "tensor_group", "block")}
    strategy = weights.choice("strategy", strategies, implied)
    if strategy == "block":
        block = weights.integers("block_structure")
        weights.require(len(block) == 2 and min(block) > 0, "block_structure", "two sizes")
        return block[0], block[1]
    if strategy.endswith("group"):
        return 1, weights.count("group_size")
    return (1, 0) if strategy == "channel" else (0, 0)


@dataclass(frozen=True)
class CompressedTensors(WholeMatrices):
    schemes: tuple[_Scheme, ...]

    methods = ("compressed-tensors", "compressed_tensors")
    kind_of_checkpoint = "a compressed-tensors checkpoint"

    @classmethod
    def from_config(cls, config: Config) -> Self:
        _refuse_sparsity_and_transforms(config)
        named = config.section("config_groups")
        groups = [named.section(name) for name in named.values]
        quantised = [group for group in groups if "weights" in group]
        for group in quantised:
            (group if "format" in group else config).choice("format", _FORMATS)
        schemes = tuple(dict.fromkeys(_Scheme.from_config(group.section("weights")) for group in quantised))
        activations = any("input_activations" in group or "output_activations" in group for group in groups)
        floats.note_what_is_not_rounded(activations, "kv_cache_scheme" in config)
        return cls(schemes)

    @property
    def block(self) -> BlockShape:
        widths = (scheme.block[1] or (floats.FP8_COLUMNS if scheme.is_float else 1) for scheme in self.schemes)
        return 1, math.lcm(*widths)

    def stored_names(self, name: str) -> list[str]:
        return [name + part for part in _PARTS]

    def leaves_out(self, name: str) -> bool:
        return name.endswith(_CALIBRATION)

    def holds(self, tensors: StoredTensors, name: str, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and (name + "_scale" in tensors.names or name + "_packed" in tensors.names)

    def read_whole(self, tensors: StoredTensors, name: str, outputs: int, inputs: int) -> Coded | Fp8:
        shape = outputs, inputs
        fitting = self._fitting(tensors, name, outputs, inputs)
        scheme = fitting[0]
        packed = name + "_packed" in tensors.names
        if packed and scheme.is_float:
            return floats.read_nvfp4(tensors, (name + "_packed", name + "_scale", name + "_global_scale"), shape, True)
        scales = floats.read_scales(tensors, name + "_scale", *scheme.scales_shape(*shape))
        block = scheme.block_in(*shape)
        if packed:
            bits = scheme.bits
            codes = unpacked(_read_words(tensors, name, shape, bits), bits, inputs)
        elif tensors.read(name, shape, slice(1)).dtype == torch.int8:
            fitting = [scheme for scheme in fitting if not scheme.is_float] or fitting
            bits = max(scheme.bits for scheme in fitting)
            codes = _from_signed(tensors.read(name, shape), name, bits)
        else:
            skip_if_zero(tensors, name + "_zero_point")  # Early releases stored one for FP8 too.
            return floats.read_fp8(tensors, name, shape, scales, block)
        own_block = torch.arange(outputs, device=scales.device) // block[0]
        zeros = None
        if name + "_zero_point" in tensors.names or not any(scheme.symmetric for scheme in fitting):
            zeros = _read_zeros(tensors, name + "_zero_point", scales, bits)[own_block]
        order = activation_order(tensors, name + "_g_idx", inputs, block[1], all(one.ordered for one in fitting))
        return in_order(with_zero_points(codes, bits, scales[own_block], zeros, block[1]), order)

    def _fitting(self, tensors: StoredTensors, name: str, outputs: int, inputs: int) -> list[_Scheme]:
        scales = floats.scales_shape(tensors, name + "_scale")
        if scales is None:
            raise CheckpointError(f"the checkpoint lacks tensor {name}_scale")
        fitting = [scheme for scheme in self.schemes if scheme.scales_shape(outputs, inputs) == scales]
        found = f"tensor {name}_scale is {list(scales)}"
        if words := tensors.shape(name + "_packed"):
            fitting = [scheme for scheme in fitting if scheme.packed_shape(outputs, inputs) == words]
            found += f" and {name}_packed is {list(words)}"
        if not fitting:
            raise CheckpointError(f"{found}, which no scheme in config_groups makes of {[outputs, inputs]}")
        return fitting


def _refuse_sparsity_and_transforms(config: Config) -> None:
    """Pruned weights that are stored whole, and rotations that were multiplied into the weights, need nothing."""
    sparsity = config.section("sparsity_config")
    sparsity.require(sparsity.get("format", "dense") == "dense", "format", "dense, as no sparse format is supported")
    config.require(not config.get("moe_sparsity_config"), "moe_sparsity_config", "unset, as it is not supported")
    transforms = config.section("transform_config").section("config_groups")
    for name in transforms.values:
        places = transforms.section(name).get("apply")
        fused = isinstance(places, list) and all(
            isinstance(place, dict) and place.get("location") in _FUSED_LOCATIONS for place in places
        )
        if not fused:
            raise CheckpointError(f"{transforms.path}{name} transforms activations, which is not supported")


def _read_words(tensors: StoredTensors, name: str, shape: tuple[int, int], bits: int) -> Tensor:
    if name + "_shape" in tensors.names:
        stored = tensors.read(name + "_shape", (2,))
        if not stored.is_meta and stored.tolist() != list(shape):
            raise CheckpointError(f"tensor {name}_shape says {stored.tolist()}, but the config makes it {list(shape)}")
    return read_as(tensors, name + "_packed", (shape[0], math.ceil(shape[1] * bits / WORD_BITS)), torch.int32)


def _read_zeros(tensors: StoredTensors, name: str, scales: Tensor, bits: int) -> Tensor:
    """Of the shape of `scales`, as unsigned codes. Beside packed weights they are mostly packed too, down the rows."""
    rows, groups = scales.shape
    zeros = tensors.read(name, tensors.shape(name) or ())
    if zeros.dtype == torch.int32:
        words = tensors.read(name, (math.ceil(rows * bits / WORD_BITS), groups))
        return unpacked(words.t(), bits, rows).t()
    if floats.scales_shape(tensors, name) != (rows, groups) or zeros.dtype != torch.int8:
        raise CheckpointError(f"tensor {name} is {list(zeros.shape)} {zeros.dtype}, not {[rows, groups]} torch.int8")
    return _from_signed(zeros, name, bits).view(rows, groups)


def _from_signed(values: Tensor, name: str, bits: int) -> Tensor:
    codes = values.view(torch.uint8) + (1 << bits - 1)
    if bits < 8 and not codes.is_meta and codes.max() >= 1 << bits:
        raise CheckpointError(f"tensor {name} holds integers of more than the config's {bits} bits")
    return codes

"""GPTQ as AutoGPTQ and GPTQModel pack it: neighbouring inputs in a word, and a scale and a zero for each group."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.codes import BlockShape, Coded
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

_STORES_ZEROS_LESS_ONE = {"gptq": True, "gptq_v2": False}


class _Variant(NamedTuple):
    bits: int
    group: int
    """0 stands for a whole row."""
    symmetric: bool
    ordered: bool

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require(config.get("bits") in PACKED_BITS, "bits", "2, 4 or 8")
        for key in ("adapter", "rotation", "is_marlin_format"):
            config.require(not config.get(key), key, "unset, as it is not supported")
        group = 0 if config.get("group_size") == -1 else config.count("group_size", 128)
        ordered = config.flag("desc_act", False) and not config.flag("static_groups", False)
        return cls(config.count("bits"), group, config.flag("sym", True), ordered)

    def shapes(self, outputs: int, inputs: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of the codes and of the scales. Both are transposed."""
        groups = math.ceil(inputs / (self.group or inputs))
        return (math.ceil(inputs * self.bits / WORD_BITS), outputs), (groups, outputs)


@dataclass(frozen=True)
class Gptq(WholeMatrices):
    variants: tuple[_Variant, ...]
    """The config's own, and then those that `dynamic` gives to some matrices. A matrix's shapes tell which it has."""
    zeros_less_one: bool

    methods = ("gptq", "gptq_marlin", "auto_gptq", "moe_wna16")  # The others name vLLM's kernels for these weights.
    kind_of_checkpoint = "a GPTQ checkpoint"

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require(config.get("pack_dtype", "int32") == "int32", "pack_dtype", "int32")
        key = "checkpoint_format" if "checkpoint_format" in config else "format"
        zeros_less_one = config.choice(key, _STORES_ZEROS_LESS_ONE, "gptq")
        dynamic = config.section("dynamic")
        changed = [pattern for pattern, changes in dynamic.values.items() if isinstance(changes, dict)]
        overrides = [dynamic.section(pattern).over(config.values) for pattern in changed if pattern[:2] != "-:"]
        return cls(tuple(dict.fromkeys(map(_Variant.from_config, [config, *overrides]))), zeros_less_one)

    @property
    def block(self) -> BlockShape:
        return 1, math.lcm(*(variant.group or 1 for variant in self.variants))

    def stored_names(self, name: str) -> list[str]:
        return [name.removesuffix("weight") + part for part in ("qweight", "qzeros", "scales", "g_idx")]

    def holds(self, tensors: StoredTensors, name: str, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and self.stored_names(name)[0] in tensors.names

    def read_whole(self, tensors: StoredTensors, name: str, outputs: int, inputs: int) -> Coded:
        codes_name, zeros_name, scales_name, order_name = self.stored_names(name)
        stored = tensors.shape(codes_name), tensors.shape(scales_name)
        fitting = [variant for variant in self.variants if variant.shapes(outputs, inputs) == stored]
        variant = (fitting or self.variants)[0]  # If none fits, reading says how the config's own differs.
        bits = variant.bits
        group = variant.group or inputs
        codes_shape, scales_shape = variant.shapes(outputs, inputs)
        codes = unpacked(read_as(tensors, codes_name, codes_shape, torch.int32).t(), bits, inputs)
        scales = tensors.read_floats(scales_name, scales_shape).t()
        words = read_as(tensors, zeros_name, (scales_shape[0], math.ceil(outputs * bits / WORD_BITS)), torch.int32)
        if self.zeros_less_one:
            # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
            words = words + sum(1 << shift for shift in range(0, WORD_BITS, bits))
        zeros = unpacked(words, bits, outputs).t()
        centred = variant.symmetric and (zeros.is_meta or bool((zeros == 1 << bits - 1).all()))
        skip_if_zero(tensors, name.removesuffix("weight") + "bias")  # AutoGPTQ gave one to every matrix.
        ordered = all(variant.ordered for variant in fitting)
        order = activation_order(tensors, order_name, inputs, group, ordered)
        return in_order(with_zero_points(codes, bits, scales, None if centred else zeros, group), order)

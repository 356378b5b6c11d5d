"""AWQ as AutoAWQ packs it: 4-bit codes, eight outputs to a word, with a scale and a zero for each group of inputs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.base import Quantization
from mirada.checkpoint.formats.codes import BlockShape, Coded, span_of
from mirada.checkpoint.tensors import StoredTensors
from mirada.core.errors import CheckpointError

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # Of eight neighbouring outputs, the even ones come first in their word.
_PER_WORD = len(_SHIFTS)


@dataclass(frozen=True)
class Awq(Quantization):
    group: int
    """The inputs that share one scale and zero point."""

    methods = ("awq", "awq_marlin")  # The second names vLLM's kernel for the same weights.
    kind_of_checkpoint = "an AWQ checkpoint"

    @classmethod
    def from_config(cls, config: Config) -> Self:
        for key in ("version", "format"):  # The second is the newer spelling.
            config.require(str(config.get(key, "gemm")).lower() == "gemm", key, "gemm")
        config.require(config.get("backend") != "llm-awq", "backend", "one that packs as AutoAWQ does")
        config.require(config.count("bits", 4) == 4, "bits", "4")
        config.require(config.flag("zero_point", True), "zero_point", "true")
        group = config.count("group_size", 128)
        config.require(group % 32 == 0, "group_size", "a multiple of 32")
        return cls(group)

    @property
    def block(self) -> BlockShape:
        return _PER_WORD, self.group

    def stored_names(self, name: str) -> list[str]:
        layer = name.removesuffix("weight")
        return [layer + "qweight", layer + "qzeros", layer + "scales"]

    def holds(self, tensors: StoredTensors, name: str, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and self.stored_names(name)[0] in tensors.names

    def read(self, tensors: StoredTensors, name: str, shape: tuple[int, ...], *part: int | slice) -> Coded:
        outputs, inputs = shape
        codes, zeros, scales = self.stored_names(name)
        if outputs % _PER_WORD or inputs % self.group:
            raise CheckpointError(f"tensor {codes} cannot hold {list(shape)} in words of 8 and groups of {self.group}")
        all_words = outputs // _PER_WORD
        all_groups = inputs // self.group
        # Each stored tensor is transposed: inputs come first, and then outputs.
        codes_part = zeros_part = scales_part = part
        if part:
            words, groups = part
            assert isinstance(words, slice) and isinstance(groups, slice)
            codes_part = span_of(groups, self.group, inputs), words
            zeros_part = groups, words
            scales_part = groups, span_of(words, _PER_WORD, outputs)
        return unpack_awq(
            _checked_words(codes, tensors.read(codes, (inputs, all_words), *codes_part)),
            _checked_words(zeros, tensors.read(zeros, (all_groups, all_words), *zeros_part)),
            tensors.read_floats(scales, (all_groups, outputs), *scales_part),
        )


def unpack_awq(codes: Tensor, zeros: Tensor, scales: Tensor) -> Coded:
    """From [inputs, outputs / 8] and [groups, outputs / 8] int32, and [groups, outputs]."""
    steps = scales.t().float().contiguous()
    offsets = -(_nibbles(zeros) * steps)
    return Coded(_nibbles(codes), steps, offsets, 4, len(codes) // len(scales))


def _checked_words(name: str, words: Tensor) -> Tensor:
    if words.dtype != torch.int32:
        raise CheckpointError(f"tensor {name} is {words.dtype}, but AWQ packs into int32")
    return words


def _nibbles(words: Tensor) -> Tensor:
    """[n, outputs / 8] -> [outputs, n] uint8"""
    words = words.t().contiguous()
    nibbles = torch.empty(len(words), _PER_WORD, words.shape[1], dtype=torch.uint8, device=words.device)
    for place, shift in enumerate(_SHIFTS):
        nibbles[:, place] = (words >> shift).bitwise_and_(15)
    return nibbles.flatten(0, 1)

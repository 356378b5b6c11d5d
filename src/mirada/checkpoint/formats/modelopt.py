"""NVIDIA's ModelOpt: NVFP4, and FP8 with a scale for a matrix or for each row. One checkpoint may mix them."""

from dataclasses import dataclass
from typing import Self

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats import floats
from mirada.checkpoint.formats.codes import BlockShape, Coded, Fp8
from mirada.checkpoint.formats.whole import WholeMatrices
from mirada.checkpoint.tensors import StoredTensors

CONFIG_FILE = "hf_quant_config.json"
"""Older exports describe their quantisation only here."""
_ROUNDS_ACTIVATIONS = {"NVFP4": True, "W4A16_NVFP4": False, "FP8": True, "FP8_PER_CHANNEL_PER_TOKEN": True}
_CALIBRATION = (".input_scale", ".k_scale", ".v_scale", ".q_scale", ".k_bias", ".v_bias")


@dataclass(frozen=True)
class ModelOpt(WholeMatrices):
    has_fp8: bool

    methods = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed")
    kind_of_checkpoint = "a ModelOpt checkpoint"

    @classmethod
    def from_config(cls, config: Config) -> Self:
        layers = config.section("quantized_layers")
        mixed = config.get("quant_algo") == "MIXED_PRECISION"
        sections = [layers.section(name) for name in layers.values] if mixed else [config]
        rounding = [section.choice("quant_algo", _ROUNDS_ACTIVATIONS) for section in sections]
        cache = "kv_cache_scheme" in config or "kv_cache_quant_algo" in config
        floats.note_what_is_not_rounded(any(rounding), cache)
        return cls(any(section.get("quant_algo").startswith("FP8") for section in sections))

    @property
    def block(self) -> BlockShape:
        return 1, floats.FP8_COLUMNS if self.has_fp8 else floats.NVFP4_GROUP

    def stored_names(self, name: str) -> list[str]:
        return [name, name + "_scale", name + "_scale_2"]

    def leaves_out(self, name: str) -> bool:
        return name.endswith(_CALIBRATION)

    def holds(self, tensors: StoredTensors, name: str, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and any(scales in tensors.names for scales in self.stored_names(name)[1:])

    def read_whole(self, tensors: StoredTensors, name: str, outputs: int, inputs: int) -> Coded | Fp8:
        _, scales_name, factor_name = self.stored_names(name)
        if factor_name in tensors.names or not self.has_fp8:
            return floats.read_nvfp4(tensors, (name, scales_name, factor_name), (outputs, inputs))
        by_row = floats.scales_shape(tensors, scales_name) == (outputs, 1)
        scales = floats.read_scales(tensors, scales_name, outputs if by_row else 1, 1)
        return floats.read_fp8(tensors, name, (outputs, inputs), scales, (1 if by_row else outputs, inputs))

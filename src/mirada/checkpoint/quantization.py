"""Which quantised formats are read, from a checkpoint's config."""

from dataclasses import dataclass

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import show
from mirada.core.errors import CheckpointError, SettingError

Block = tuple[int, int]
"""The rows and columns of an FP8 matrix that share one scale."""


@dataclass(frozen=True)
class Awq:
    group: int
    """The inputs that share one scale and zero point."""


Scheme = Block | Awq | None

# What each value of the setting needs the checkpoint to be. The last two are applied by the back end, to any.
_NEEDS = {"fp8": "fp8", "awq": "awq", "awq_marlin": "awq", "int8": None, "int4": None}


def scheme_of(checkpoint: Checkpoint, asked: str | None) -> Scheme:
    """`asked` is the user's setting."""
    config = checkpoint.config.section("quantization_config")
    config = config if config.values else checkpoint.config.section("text_config").section("quantization_config")
    method = config.get("quant_method", "an unnamed method" if config.values else None)
    if method == "awq_marlin":  # It names vLLM's kernel. The weights are AWQ's, packed as `version` says.
        method = "awq"
    if method not in (None, "fp8", "awq"):
        raise CheckpointError(f"{checkpoint.name} is quantised with {show(method)}; only fp8 and awq are supported")
    if asked is not None:
        if asked not in _NEEDS:
            raise SettingError(f"quantization {show(asked)} is not supported; these are: {', '.join(_NEEDS)}")
        if (needed := _NEEDS[asked]) and needed != method:
            raise SettingError(
                f"quantization {asked!r} is not supported for {checkpoint.name}: not an {needed.upper()} checkpoint"
            )
    if method is None:
        return None
    return _fp8(config) if method == "fp8" else _awq(config)


def _fp8(config: Config) -> Block:
    config.require(config.get("fmt", "e4m3") == "e4m3", "fmt", "e4m3")
    config.require("weight_block_size" in config, "weight_block_size", "given, as only block-scaled FP8 is supported")
    block = config.integers("weight_block_size")
    config.require(len(block) == 2 and min(block) > 0, "weight_block_size", "two sizes")
    return block[0], block[1]


def _awq(config: Config) -> Awq:
    for key in ("version", "format"):  # the second is the newer spelling
        config.require(str(config.get(key, "gemm")).lower() == "gemm", key, "gemm")
    config.require(config.get("backend") != "llm-awq", "backend", "one that packs as AutoAWQ does")
    config.require(config.count("bits", 4) == 4, "bits", "4")
    config.require(config.flag("zero_point", True), "zero_point", "true")
    group = config.count("group_size", 128)
    config.require(group % 32 == 0, "group_size", "a multiple of 32")
    return Awq(group)

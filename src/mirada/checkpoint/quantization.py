"""Which quantised formats are read, from a checkpoint's config."""

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import show
from mirada.core.errors import CheckpointError, SettingError

Block = tuple[int, int]


def fp8_block(checkpoint: Checkpoint, asked: str | None) -> Block | None:
    """The rows and columns that share one scale, if the checkpoint is in FP8. `asked` is the user's setting."""
    config = checkpoint.config.section("quantization_config")
    config = config if config.values else checkpoint.config.section("text_config").section("quantization_config")
    method = config.get("quant_method", "an unnamed method" if config.values else None)
    if method not in (None, "fp8"):
        raise CheckpointError(f"{checkpoint.name} is quantised with {show(method)}; only fp8 is supported")
    if asked not in (None, "fp8"):
        raise SettingError(f"quantization {show(asked)} is not supported; only fp8 is")
    if method is None:
        if asked:
            raise SettingError(f"quantization is 'fp8', but {checkpoint.name} is not an FP8 checkpoint")
        return None
    config.require(config.get("fmt", "e4m3") == "e4m3", "fmt", "e4m3")
    config.require("weight_block_size" in config, "weight_block_size", "given, as only block-scaled FP8 is supported")
    block = config.integers("weight_block_size")
    config.require(len(block) == 2 and min(block) > 0, "weight_block_size", "two sizes")
    return block[0], block[1]

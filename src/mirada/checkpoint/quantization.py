"""Which quantisation a checkpoint has, from its config."""

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.awq import Awq
from mirada.checkpoint.formats.base import Quantization
from mirada.checkpoint.formats.compressed_tensors import CompressedTensors
from mirada.checkpoint.formats.fp8 import BlockFp8
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.checkpoint.formats.gptq import Gptq
from mirada.checkpoint.formats.modelopt import CONFIG_FILE, ModelOpt
from mirada.core.checks import show
from mirada.core.errors import CheckpointError, SettingError

QUANTIZATIONS: tuple[type[Quantization], ...] = (BlockFp8, Awq, Gptq, CompressedTensors, ModelOpt)

_APPLIED_BY_THE_BACK_END = ("int8", "int4")


def quantization_of(checkpoint: Checkpoint, asked: str | None) -> Quantization | None:
    """`asked` is the user's setting, which is refused if the checkpoint cannot give it."""
    if asked == "gguf":
        if not isinstance(checkpoint, GgufCheckpoint):
            raise SettingError(f"quantization 'gguf' is not supported for {checkpoint.name}: not a GGUF model")
        return None
    config = quantization_config(checkpoint)
    stored = None
    if config.values:
        method = config.get("quant_method", "modelopt" if "quant_algo" in config else "an unnamed method")
        stored = _named(method)
        if stored is None:
            supported = ", ".join(known.methods[0] for known in QUANTIZATIONS)
            raise CheckpointError(f"{checkpoint.name} is quantised with {show(method)}; only {supported} are supported")
    if asked is not None and asked not in _APPLIED_BY_THE_BACK_END:
        _check_setting(checkpoint, asked, stored)
    return stored.from_config(config) if stored else None


def quantization_config(checkpoint: Checkpoint) -> Config:
    """Empty if the checkpoint is not quantised."""
    for place in (checkpoint.config, checkpoint.config.section("text_config")):
        if (config := place.section("quantization_config")).values:
            return config
    apart = checkpoint.json(CONFIG_FILE).section("quantization")
    return apart if "quant_algo" in apart and not isinstance(checkpoint, GgufCheckpoint) else config


def _named(method: object) -> type[Quantization] | None:
    return next((known for known in QUANTIZATIONS if method in known.methods), None)


def _check_setting(checkpoint: Checkpoint, asked: str, stored: type[Quantization] | None) -> None:
    needed = _named(asked)
    if needed is None:
        methods = [method for known in QUANTIZATIONS for method in known.methods]
        supported = ", ".join([*methods, *_APPLIED_BY_THE_BACK_END])
        raise SettingError(f"quantization {show(asked)} is not supported; these are: {supported}")
    if needed is not stored:
        problem = f"quantization {asked!r} is not supported for {checkpoint.name}"
        raise SettingError(f"{problem}: not {needed.kind_of_checkpoint}")

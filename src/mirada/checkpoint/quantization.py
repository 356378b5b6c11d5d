"""Which quantisation a checkpoint has, from its config."""

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.awq import Awq
from mirada.checkpoint.formats.base import Quantization
from mirada.checkpoint.formats.fp8 import BlockFp8
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.core.checks import show
from mirada.core.errors import CheckpointError, SettingError

QUANTIZATIONS: tuple[type[Quantization], ...] = (BlockFp8, Awq)

_APPLIED_BY_THE_BACK_END = ("int8", "int4")


def quantization_of(checkpoint: Checkpoint, asked: str | None) -> Quantization | None:
    """`asked` is the user's setting, which is refused if the checkpoint cannot give it."""
    if asked == "gguf":
        if not isinstance(checkpoint, GgufCheckpoint):
            raise SettingError(f"quantization 'gguf' is not supported for {checkpoint.name}: not a GGUF model")
        return None
    config = checkpoint.config.section("quantization_config")
    if not config.values:
        config = checkpoint.config.section("text_config").section("quantization_config")
    stored = None
    if config.values:
        method = config.get("quant_method", "an unnamed method")
        stored = _named(method)
        if stored is None:
            supported = " and ".join(known.methods[0] for known in QUANTIZATIONS)
            raise CheckpointError(f"{checkpoint.name} is quantised with {show(method)}; only {supported} are supported")
    if asked is not None and asked not in _APPLIED_BY_THE_BACK_END:
        _check_setting(checkpoint, asked, stored)
    return stored.from_config(config) if stored else None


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

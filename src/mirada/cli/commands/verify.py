"""`mirada verify`"""

from typing import Any

from mirada.cli.flags import check_settings, given, with_flags
from mirada.cli.question import read_file
from mirada.core.checks import check_setting
from mirada.core.config.settings import Settings
from mirada.core.errors import MiradaError, RequestError
from mirada.core.utils.extras import require_extra

# The arithmetic is float32, and both sides read the checkpoint's own weights, tokenizer and template.
_FIXED = ("dtype", "load_format", "seed", "chat_template", "media_io_kwargs")


@with_flags(Settings, "Engine settings", without=_FIXED)
def verify(model: str, /, *files: str, tolerance: float = 1e-3, **flags: Any) -> None:
    """Compare a model's prompt ids, positions and logprobs with transformers'.

    Example: mirada verify Qwen/Qwen3-VL-2B-Instruct

    It runs a prompt for each modality that the model has, prints a table, and fails on a mismatch. Both sides compute in float32, one after the other, so it needs 4 bytes of memory for each parameter.

    Parameters
    ----------
    model
        A hub name or a folder; or a GGUF model, with its original as --tokenizer.
    files
        Up to two pictures, a video and a recording, as paths or URLs, in place of made-up ones. They are made small first.
    tolerance
        The largest difference of a logprob that passes.
    """  # noqa: E501 (the help keeps line breaks)
    check_settings(flags)
    check_setting.positive("tolerance", tolerance)
    require_extra("verify", "mirada verify")
    media = [read_file(file) for file in files]
    if any(kind == "file" for kind, _ in media):
        raise RequestError("verify takes pictures, videos and recordings, not documents")

    from mirada.verify import run

    report = run.verify(model, media, tolerance, **given(Settings, flags))
    print(report, flush=True)
    if report.mismatches:
        raise MiradaError(f"{model} does not match the reference")

"""Writes docs/reference/settings.md from the declarations: `python -m tests.settings_page`."""

import dataclasses
import re
from pathlib import Path

from mirada.cli.flags import docstrings
from mirada.core.config.no_effect import NO_EFFECT
from mirada.core.config.settings import Settings
from mirada.core.sampling import SamplingParams
from mirada.server.settings import ServerSettings

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "settings.md"

_HEAD = """\
<!-- Generated from the declarations by `python -m tests.settings_page`. -->
# Settings

A setting is a keyword of `LLM` and `AsyncLLM`, and with hyphens a [flag](cli.md): `max_model_len` is `--max-model-len`.
An unknown name is an error that suggests the nearest one."""

# The field with which each section begins, its title, and what stands above its table.
_SECTIONS = {
    "revision": ("Model", "See [the families](families.md), and [checkpoints and precision](checkpoints.md)."),
    "device": ("Engine", "See also [GPUs](gpu.md), and the keys of [`speculative_config`](generation/speculation.md)."),
    "tensor_parallel_size": (
        "Scale",
        "See [choosing a layout](../guides/scale.md), and the keys of [`eplb_config`](scaling/experts.md#balancing).",
    ),
    "limit_mm_per_prompt": (
        "Media",
        "See [the processors' options](media/options.md), and the keys of [`media_limits`](limits.md#media).",
    ),
    "tool_call_parser": ("Replies", "[Tools](generation/tools.md) lists the formats."),
    "host": ("Server", "Flags of `mirada serve` only: see [operating the server](server/operation.md)."),
    "n": (
        "Sampling",
        "Fields of `SamplingParams`. The [server](server/chat.md), [`ask`](cli.md#ask) and [`batch`](batch.md)\n"
        "take them too, with defaults of their own.",
    ),
}

_TAIL = """\
## Environment variables

| Name | Meaning |
|---|---|
| `MIRADA_API_KEY` | The key that `mirada serve` asks for, and that `mirada batch --base-url` sends |
| `VLLM_API_KEY` | The server's key, if that is not set |
| `MIRADA_KERNELS` | Forces a back end: `reference`, `triton`, or one of `generic`, `avx2`, `avx_vnni`, `avx512`, `avx512_zen`, `amx` and `neon` that the processor has |
| `HF_HOME`, `HF_TOKEN`, `HF_HUB_OFFLINE` | Read by `huggingface_hub`: where models are kept, the token for gated ones, and never asking the hub |
"""  # noqa: E501


def text() -> str:
    lines = [_HEAD]
    for source in (Settings, ServerSettings, SamplingParams):
        meanings = docstrings(source)
        for field in dataclasses.fields(source):
            if field.name in _SECTIONS:
                title, opening = _SECTIONS[field.name]
                lines.append(f"\n## {title}\n\n{opening}\n\n| Name | Default | Meaning |\n|---|---|---|")
            default = "" if field.default is None else f"`{field.default}`"
            lines.append(f"| `{field.name}` | {default} | {_markdown(meanings[field.name])} |")
    return "\n".join([*lines, *_without_effect(), "", _TAIL])


def _without_effect() -> list[str]:
    opening = "These are accepted, so that a script or a command line that was written for vLLM still runs."
    lines = [f"\n## Without effect\n\n{opening}\n\n| Name | Default | Why |\n|---|---|---|"]
    for place, flags in NO_EFFECT.items():
        prefix = "" if place in ("engine", "server") else f"{place}."
        for flag in flags:
            default = "" if flag.default is None else f"`{flag.default}`"
            lines.append(f"| `{prefix}{flag.name}` | {default} | {flag.reason} |")
    return lines


def _markdown(meaning: str) -> str:
    """JSON, URLs and names with underscores are set as code."""
    code = r"`[^`]*`|\{(?:[^{}]|\{[^{}]*\})*\}|https?://[\w.]*\w|\w+_\w+|\[\]|\*|\"\""
    return re.sub(code, lambda match: f"`{match[0].strip('`')}`", meaning).replace("|", "\\|")


if __name__ == "__main__":
    PAGE.write_text(text())

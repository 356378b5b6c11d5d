"""Writes docs/settings.md from the declarations: `python -m tests.settings_page`."""

import dataclasses
import re
from pathlib import Path

from mirada.cli.flags import docstrings
from mirada.core.sampling import SamplingParams
from mirada.core.settings import Settings
from mirada.server.settings import ServerSettings

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"

_HEAD = """\
<!-- Generated from the declarations by `python -m tests.settings_page`. -->
# Settings

A setting is a keyword of `LLM` and `AsyncLLM`, and with hyphens a [flag](cli.md): `max_model_len` is `--max-model-len`.
An unknown name is an error that suggests the nearest one."""

# The field with which each section begins, its title, and what stands above its table.
_SECTIONS = {
    "revision": ("Model", "[Models](models.md) has the families and what each precision costs."),
    "device": ("Engine", "See also [GPUs](gpu.md), and the keys of [`speculative_config`](speculation.md)."),
    "tensor_parallel_size": (
        "Scale",
        "See [choosing a layout](scaling.md), and the keys of [`eplb_config`](experts.md).",
    ),
    "limit_mm_per_prompt": ("Media", "[Media](media.md) has the processors' options and the keys of `media_limits`."),
    "tool_call_parser": ("Replies", "[Tools](tools.md) lists the formats."),
    "host": ("Server", "Flags of `mirada serve` only: see [running the server](operation.md)."),
    "n": (
        "Sampling",
        "Fields of `SamplingParams`. The [server](server.md), [`ask`](cli.md#ask) and [`batch`](batch.md)\n"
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
    return "\n".join([*lines, "", _TAIL])


def _markdown(meaning: str) -> str:
    """JSON, URLs and names with underscores are set as code."""
    code = r"`[^`]*`|\{(?:[^{}]|\{[^{}]*\})*\}|https?://[\w.]*\w|\w+_\w+|\[\]|\*|\"\""
    return re.sub(code, lambda match: f"`{match[0].strip('`')}`", meaning).replace("|", "\\|")


if __name__ == "__main__":
    PAGE.write_text(text())

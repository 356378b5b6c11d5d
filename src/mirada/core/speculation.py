"""The setting `speculative_config`, under vLLM's names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mirada.core.checks import check_setting as check

NAME = "speculative_config"
MOST_DRAFTS, LONGEST_LOOKUP = 32, 64


@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str
    num_speculative_tokens: int
    """The most that are drafted at once."""
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4

    @classmethod
    def from_setting(cls, setting: Mapping[str, Any]) -> Self:
        check.names(f"key of {NAME}", setting, [field.name for field in dataclasses.fields(cls)])
        given = {name: value for name, value in setting.items() if value is not None}
        if given.get("model") in ("ngram", "[ngram]"):
            given.setdefault("method", "ngram")
            del given["model"]
        if "model" in given:
            given.setdefault("method", "eagle3")
        check.choice(f"{NAME}.method", given.get("method"), ("ngram", "eagle3"))
        looks_up = given["method"] == "ngram"
        count = given.setdefault("num_speculative_tokens", 8 if looks_up else 3)
        check.integer(f"{NAME}.num_speculative_tokens", count, 1, MOST_DRAFTS)
        for name in ("model", "revision") if looks_up else ("prompt_lookup_min", "prompt_lookup_max"):
            check.that(name not in given, f"{NAME}.{name}", f"absent with {given['method']}", given.get(name))
        model = given.get("model")
        check.that(looks_up or isinstance(model, str), f"{NAME}.model", "the head's hub name or folder", model)
        check.that(isinstance(given.get("revision", ""), str), f"{NAME}.revision", "a string", given.get("revision"))
        if "prompt_lookup_max" in given:
            check.integer(f"{NAME}.prompt_lookup_max", given["prompt_lookup_max"], 1, LONGEST_LOOKUP)
        least = given.setdefault("prompt_lookup_min", min(cls.prompt_lookup_min, given.get("prompt_lookup_max", 2)))
        check.integer(f"{NAME}.prompt_lookup_min", least, 1, given.get("prompt_lookup_max", LONGEST_LOOKUP))
        return cls(**{"prompt_lookup_max": max(least, cls.prompt_lookup_max), **given})

"""The setting `speculative_config`, under vLLM's names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mirada.core.checks import check_setting as check

NAME = "speculative_config"
MOST_DRAFTS, LONGEST_LOOKUP = 32, 64
# Keys that users bring from vLLM: those of which one value is built, and those that could change only the speed.
_FIXED = {"draft_tensor_parallel_size": 1, "parallel_drafting": False, "rejection_sample_method": "standard"}
_WITHOUT_EFFECT = (
    "attention_backend",
    "code_revision",
    "disable_by_batch_size",
    "disable_padded_drafter_batch",
    "draft_sample_method",
    "enable_adaptive_verification",
    "enforce_eager",
    "kv_cache_dtype",
    "max_model_len",
    "moe_backend",
    "num_speculative_tokens_per_batch_size",
    "quantization",
    "use_local_argmax_reduction",
)


@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str
    num_speculative_tokens: int
    """The most that are drafted at once."""
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4
    unread: tuple[str, ...] = ()
    """The keys that were given and have no effect."""

    @classmethod
    def from_setting(cls, setting: Mapping[str, Any]) -> Self:
        own = [field.name for field in dataclasses.fields(cls) if field.name != "unread"]
        check.names(f"key of {NAME}", setting, [*own, *_FIXED, *_WITHOUT_EFFECT])
        for name, built in _FIXED.items():
            check.that(setting.get(name) in (None, built), f"{NAME}.{name}", repr(built), setting.get(name))
        given = {name: setting[name] for name in own if setting.get(name) is not None}
        given["unread"] = tuple(name for name in _WITHOUT_EFFECT if setting.get(name) is not None)
        if given.get("method") == "ngram_gpu":
            given["method"] = "ngram"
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
        check.that(
            looks_up or (isinstance(model, str) and model), f"{NAME}.model", "the head's hub name or folder", model
        )
        check.that(isinstance(given.get("revision", ""), str), f"{NAME}.revision", "a string", given.get("revision"))
        if "prompt_lookup_max" in given:
            check.integer(f"{NAME}.prompt_lookup_max", given["prompt_lookup_max"], 1, LONGEST_LOOKUP)
        least = given.setdefault("prompt_lookup_min", min(cls.prompt_lookup_min, given.get("prompt_lookup_max", 2)))
        check.integer(f"{NAME}.prompt_lookup_min", least, 1, given.get("prompt_lookup_max", LONGEST_LOOKUP))
        return cls(**{"prompt_lookup_max": max(least, cls.prompt_lookup_max), **given})

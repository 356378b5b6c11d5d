"""The setting `speculative_config`, under vLLM's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from mirada.core.checks import check_setting as check
from mirada.core.config.fields import Range, check_fields, field_names
from mirada.core.config.no_effect import effective_keywords, unread_keys

NAME = "speculative_config"
MOST_DRAFTS = 32
LONGEST_LOOKUP = 64

_HEAD_KEYS = ("model", "revision")
_LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_UNUSED_KEYS = {"ngram": _HEAD_KEYS, "eagle3": _LOOKUP_KEYS, "mtp": _HEAD_KEYS + _LOOKUP_KEYS}


@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str
    num_speculative_tokens: Annotated[int, Range(1, MOST_DRAFTS)]
    """The most that are drafted at once."""
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: Annotated[int, Range(1, LONGEST_LOOKUP)] = 2
    prompt_lookup_max: Annotated[int, Range(1, LONGEST_LOOKUP)] = 4
    unread: tuple[str, ...] = ()
    """The keys that were given and have no effect."""

    @property
    def has_head(self) -> bool:
        """That of `model`, or else the checkpoint's own."""
        return self.method != "ngram"

    @classmethod
    def from_setting(cls, setting: Mapping[str, Any]) -> Self:
        given = effective_keywords(NAME, setting, [name for name in field_names(cls) if name != "unread"])
        _settle_method(given)
        looks_up = given["method"] == "ngram"
        for name in _UNUSED_KEYS[given["method"]]:
            check.that(name not in given, f"{NAME}.{name}", f"absent with {given['method']}", given.get(name))
        given.setdefault("num_speculative_tokens", 8 if looks_up else 3)
        as_given = cls(**given)
        check_fields(as_given, check, f"{NAME}.")
        if as_given.method == "eagle3":
            check.that(as_given.model, f"{NAME}.model", "the head's hub name or folder", as_given.model)
        # The default of either bound gives way to the other one.
        given.setdefault("prompt_lookup_min", min(as_given.prompt_lookup_min, as_given.prompt_lookup_max))
        given.setdefault("prompt_lookup_max", max(as_given.prompt_lookup_min, as_given.prompt_lookup_max))
        check.integer(f"{NAME}.prompt_lookup_min", given["prompt_lookup_min"], 1, given["prompt_lookup_max"])
        return cls(**given, unread=unread_keys(NAME, setting))


def _settle_method(given: dict[str, Any]) -> None:
    """vLLM has several ways to name a method, and takes it from `model` if none is named."""
    if given.get("method") == "ngram_gpu":
        given["method"] = "ngram"
    if given.get("method") in ("qwen3_5_mtp", "qwen3_next_mtp", "glm_ocr_mtp"):
        given["method"] = "mtp"
    if given.get("model") in ("ngram", "[ngram]"):
        given.setdefault("method", "ngram")
        del given["model"]
    if "model" in given:
        given.setdefault("method", "eagle3")
    check.choice(f"{NAME}.method", given.get("method"), tuple(_UNUSED_KEYS))

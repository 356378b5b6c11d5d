"""The options that a user may give transformers' processor."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.fallback.processor import PromptProcessor
from mirada.families.parts.video.frames import FrameOptions

# These say in which form media goes in and tensors come out, which is not the user's to choose.
_RESERVED = frozenset(
    {"return_tensors", "device", "data_format", "input_data_format", "video_metadata", "return_metadata"}
    | {"sampling_rate", "raw_speech", "load_audio_backend", *FrameOptions.NAMES}
)
# These switches lift the bounds on a size, or pad and cut the text too.
_SHAPING = frozenset({"do_resize", "do_center_crop", "padding", "truncation"})


@dataclass(frozen=True)
class FallbackOptions:
    frames: FrameOptions
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """They go to the processor as they are."""
    low_detail: bool = False

    def override(self, given: Mapping[str, Any], processor: PromptProcessor) -> Self:
        frame_names = FrameOptions.NAMES if "video" in processor.parts else ()
        check.names("processor option", given, [*sorted(processor.option_names - _RESERVED), *frame_names])
        keywords = {name: value for name, value in given.items() if name not in frame_names}
        return dataclasses.replace(self, frames=self.frames.override(given), keywords={**self.keywords, **keywords})


def check_no_costlier(keywords: Mapping[str, Any], of_engine: Mapping[str, Any], processor: PromptProcessor) -> None:
    """A request may switch things, and lower a size or a bound. Other numbers are for whoever starts the engine.

    The cost of a prompt is known only once the processor has run, and a wrong number there can take all the memory.
    """
    for name, value in keywords.items():
        if name in of_engine and value == of_engine[name]:
            continue
        names = (name, "size") if name.endswith("_pixels") else (name,)
        usual = [getattr(part, one, None) for part in processor.parts.values() for one in names]
        if name in of_engine:
            usual = [of_engine[name]]
        most = max(_numbers_in(usual), default=0)
        is_switch = isinstance(value, bool | str) and not most and name not in _SHAPING
        if is_switch or (isinstance(value, bool) and value in usual):
            continue
        is_bound = name == "size" or (name.startswith(("max_", "min_")) and not isinstance(value, Mapping))
        numbers = list(value.values()) if isinstance(value, Mapping) else [value]
        is_lower = all(type(number) in (int, float) and 0 < number <= most for number in numbers)
        # The same number bounds another thing under another key, such as the short side in place of the long one.
        forms = [_keys_of(one) for one in usual if _keys_of(one)] if name == "size" else []
        if not (is_bound and is_lower and (not forms or _keys_of(value) in forms)):
            allowed = f"may only lower {name}, from {most:g}" if is_bound and most else f"may not set {name}"
            if forms:
                allowed += f" and with the keys {' and '.join(forms[0])}"
            advice = "give it in the engine's mm_processor_kwargs"
            raise RequestError(f"with a model that runs through transformers, a request {allowed}; {advice}", name)


def _keys_of(size: Any) -> list[str]:
    entries = vars(size) if dataclasses.is_dataclass(size) else size
    return sorted(str(key) for key in entries if entries[key] is not None) if isinstance(entries, Mapping) else []


def _numbers_in(value: Any) -> Iterator[float]:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for entry in value:
            yield from _numbers_in(entry)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield value

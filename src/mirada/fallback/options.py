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
        numbers = list(_numbers_in(value))
        if not numbers or value == of_engine.get(name):
            continue
        is_bound = name == "size" or (name.startswith(("max_", "min_")) and not isinstance(value, Mapping))
        names = (name, "size") if name.endswith("_pixels") else (name,)
        usual = [getattr(part, one, None) for part in processor.parts.values() for one in names]
        most = max(_numbers_in(of_engine.get(name, usual)), default=0)
        if not (is_bound and min(numbers) > 0 and max(numbers) <= most):
            allowed = f"may only lower {name}, from {most:g}" if is_bound and most else f"may not set {name}"
            advice = "give it in the engine's mm_processor_kwargs"
            raise RequestError(f"with a model that runs through transformers, a request {allowed}; {advice}", name)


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

"""The two forms that a request comes in, and the media of a raw prompt."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from mirada.core.adapters import LoRARequest
from mirada.core.checks import check_request as check
from mirada.core.timings import Timings
from mirada.families.base import Layout
from mirada.families.parts.precomputed.fields import DATA_NAMES
from mirada.prompt.media.items import MediaInput
from mirada.prompt.media.options import present
from mirada.prompt.messages import require_modality

PROMPT_KEYS = (
    "prompt",
    "prompt_token_ids",
    "multi_modal_data",
    "multi_modal_uuids",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "cache_salt",
    "lora_request",
)


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation with its options. The other form, a raw prompt, is a string or a dict of `PROMPT_KEYS`."""

    messages: Any
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    media_io_kwargs: Mapping[str, Any] | None = None
    cache_salt: str | None = None
    lora_request: LoRARequest | None = None


@dataclass(frozen=True)
class Parsed:
    """Either form, with its template rendered and its media taken out, but not yet touched."""

    fields: Mapping[str, Any]
    """Those of `PROMPT_KEYS` that the request has. A chat's "prompt" is its rendered text."""
    media: Sequence[MediaInput]
    add_special_tokens: bool
    timings: Timings
    with_copies: Callable[[Mapping[str, int]], str] | None = None
    """Renders a chat again, with each named part so many times over, once its documents' pages are counted."""


def is_conversation(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(map(_is_message, given))


def _is_message(entry: Any) -> bool:
    return "role" in entry if isinstance(entry, Mapping) else hasattr(entry, "role")


def as_request(given: Any, chat_options: Mapping[str, Any]) -> Any:
    """A list is a conversation, and anything else a raw prompt, which carries its own options."""
    check.names("option", chat_options, [field.name for field in dataclasses.fields(Chat) if field.name != "messages"])
    if isinstance(given, list | tuple):
        return Chat(messages=given, **chat_options)
    return {**chat_options, **prompt_fields(given)}


def with_adapter(request: Any, adapter: LoRARequest | None) -> Any:
    """Either form of a request, with this adapter if there is one."""
    if adapter is None:
        return request
    if isinstance(request, Chat):
        return dataclasses.replace(request, lora_request=adapter)
    return prompt_fields(request) | {"lora_request": adapter}


def prompt_fields(request: Any) -> dict[str, Any]:
    """A raw prompt as a dict of `PROMPT_KEYS`."""
    check.that(isinstance(request, str | Mapping), "a prompt", "a string or a dict", request)
    fields = {"prompt": request} if isinstance(request, str) else present("prompt", request)
    if "encoder_prompt" in fields:
        fields = _flattened(fields)
    check.names("prompt key", fields, PROMPT_KEYS)
    return fields


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    """From vLLM's longer form for a model with cross-attention, which has a prompt for each half."""
    encoder = fields.pop("encoder_prompt")
    decoder = fields.pop("decoder_prompt", "")
    is_nested = any(isinstance(half, Mapping) and "encoder_prompt" in half for half in (encoder, decoder))
    check.that(not is_nested, "encoder_prompt", "a plain prompt", encoder)
    encoder_fields = prompt_fields(encoder)
    check.that(not encoder_fields.pop("prompt", ""), "encoder_prompt", "media without text", encoder)
    return encoder_fields | prompt_fields(decoder) | fields


def listed_media(layout: Layout, fields: Mapping[str, Any]) -> list[MediaInput]:
    """The media of a raw prompt. An item may be None, or a modality absent, where its uuid is given."""
    all_data = present("multi_modal_data", fields.get("multi_modal_data"))
    all_uuids = present("multi_modal_uuids", fields.get("multi_modal_uuids"))
    media = []
    for modality in {**all_data, **all_uuids}:
        items = _listed(all_data.get(modality))
        uuids = _listed(all_uuids.get(modality))
        if not items:
            items = [None] * len(uuids)
        if not uuids:
            uuids = [None] * len(items)
        wanted = f"a uuid or None for each of the {len(items)} items"
        check.that(len(uuids) == len(items), f"multi_modal_uuids.{modality}", wanted, all_uuids.get(modality))
        if items:
            require_modality(layout, modality, "multi_modal_data")
        for index, (item, uuid) in enumerate(zip(items, uuids, strict=True)):
            media.append(MediaInput(modality, item, f"{modality}[{index}]", uuid=uuid))
    return media


def _listed(items: Any) -> Sequence[Any]:
    if items is None:
        return []
    if isinstance(items, list | tuple) and not _is_one_item(items):
        return items
    return [items]


def _is_one_item(items: Sequence[Any]) -> bool:
    """Tells one `(frames, metadata)` from a list of two items, of which the second may be a dict of values."""
    if any(isinstance(item, Real) or getattr(item, "shape", None) == () for item in items[:2]):
        return True  # It is (samples, rate), or samples that lack their rate.
    if len(items) != 2 or items[0] is None or isinstance(items[0], str | Mapping):
        return False
    if isinstance(items[1], Mapping):
        return DATA_NAMES.isdisjoint(items[1])
    return items[1] is None and isinstance(items, tuple)

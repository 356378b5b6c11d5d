"""The flags and keys of vLLM's that have no effect here. They are accepted, so that its command lines still run."""

import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from mirada.core.checks import check_setting as check

logger = logging.getLogger(__name__)


class IgnoredFlag(NamedTuple):
    name: str
    reason: str = "It could change only the speed or the log."
    default: Any = None
    is_fixed: bool = False
    """Whether any value but the default asks for something that Mirada cannot do, and so is refused."""
    kind: Any = bool
    """The type of its value on the command line."""


NO_EFFECT: dict[str, tuple[IgnoredFlag, ...]] = {
    "engine": (
        IgnoredFlag("trust_remote_code", "A checkpoint's code is never run.", False),
        IgnoredFlag("enable_mm_processor_stats", "Every reply has its timings.", True),
        IgnoredFlag("compilation_config", "The kernels are fused by hand, not by torch.compile.", kind=dict[str, Any]),
        IgnoredFlag("enable_tower_connector_lora", "Adapters always reach the towers and the projector.", True),
        IgnoredFlag("fully_sharded_loras", "Adapters are divided as the weights that they change are.", False),
        IgnoredFlag("lora_dtype", "Adapters follow dtype.", kind=str),
        IgnoredFlag("mamba_cache_mode", "Recurrent states have snapshots whenever prefixes are cached.", kind=str),
    ),
    "server": (
        IgnoredFlag("enable_auto_tool_choice", "Always on.", True, is_fixed=True),
        IgnoredFlag("enable_prompt_tokens_details", "Always on.", True, is_fixed=True),
        IgnoredFlag("enable_request_id_headers", "Always on.", True, is_fixed=True),
    ),
    "speculative_config": (
        IgnoredFlag("draft_tensor_parallel_size", "It must be 1.", 1, is_fixed=True),
        IgnoredFlag("parallel_drafting", "It must be false.", False, is_fixed=True),
        IgnoredFlag("rejection_sample_method", "It must be standard.", "standard", is_fixed=True),
        IgnoredFlag("attention_backend"),
        IgnoredFlag("code_revision", "A checkpoint's code is never run."),
        IgnoredFlag("disable_by_batch_size"),
        IgnoredFlag("disable_padded_drafter_batch"),
        IgnoredFlag("draft_sample_method"),
        IgnoredFlag("enable_adaptive_verification"),
        IgnoredFlag("enforce_eager"),
        IgnoredFlag("kv_cache_dtype"),
        IgnoredFlag("max_model_len"),
        IgnoredFlag("moe_backend"),
        IgnoredFlag("num_speculative_tokens_per_batch_size"),
        IgnoredFlag("quantization"),
        IgnoredFlag("use_local_argmax_reduction"),
    ),
    "eplb_config": (
        IgnoredFlag("communicator"),
        IgnoredFlag("log_balancedness_interval"),
        IgnoredFlag("policy"),
        IgnoredFlag("use_async"),
    ),
}
"""By where they are given: among the engine's settings, among the server's, or as keys of a setting that is a dict."""


def effective_keywords(place: str, given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """What is left of `given` without the ignored flags of that place, and without None, which stands for a default.

    A name that is neither `known` nor ignored is refused.
    """
    is_key = place not in ("engine", "server")
    check.names(f"key of {place}" if is_key else "setting", given, [*known, *(flag.name for flag in NO_EFFECT[place])])
    for flag in NO_EFFECT[place]:
        value = given.get(flag.name)
        if value is None:
            continue
        name = f"{place}.{flag.name}" if is_key else flag.name
        if flag.is_fixed:
            check.that(isinstance(value, int | str) and value == flag.default, name, repr(flag.default), value)
        elif isinstance(flag.default, bool):
            check.flag(name, value)
    return {name: value for name, value in given.items() if name in known and value is not None}


def log_ignored_settings(given: Mapping[str, Any]) -> None:
    """A mere switch is passed over, since nearly every script for vLLM sets `trust_remote_code`."""
    for flag in NO_EFFECT["engine"]:
        if flag.kind is not bool and given.get(flag.name) is not None:
            logger.warning("%s has no effect here. %s", flag.name, flag.reason)


def unread_keys(place: str, given: Mapping[str, Any]) -> tuple[str, ...]:
    """The keys of a dict setting that the log should mention, since the user may expect something of them."""
    return tuple(flag.name for flag in NO_EFFECT[place] if not flag.is_fixed and given.get(flag.name) is not None)

"""Settings that users bring from vLLM and that nothing here reads. Building one moves it to `Settings`."""

import logging
from typing import Any

from mirada.core.checks import show
from mirada.core.errors import SettingError

logger = logging.getLogger(__name__)

# Each with the value that asks for nothing.
NOT_BUILT: dict[str, object] = {
    **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"), 1),
    **dict.fromkeys(("enable_expert_parallel", "enable_eplb", "enable_dbo"), False),
}
# These choose between ways to the same answer.
WITHOUT_EFFECT = (
    "all2all_backend",
    "eplb_config",
    "distributed_executor_backend",
    "enable_mm_processor_stats",
)
NAMES = (*NOT_BUILT, *WITHOUT_EFFECT)
# The spellings of attention_backend and moe_backend that name a back end which exists here.
BACKENDS = {
    **dict.fromkeys(("auto", "triton", "triton_attn"), "triton"),
    **dict.fromkeys(("flashinfer", "flashinfer_cutlass"), "flashinfer"),
}


def check_unread(keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name in NOT_BUILT and value != NOT_BUILT[name]:
            raise SettingError(f"{name}={show(value)} is not supported yet")
        if name in WITHOUT_EFFECT:
            logger.warning("%s has no effect here.", name)

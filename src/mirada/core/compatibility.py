"""Settings that users bring from vLLM and that nothing here reads. Building one moves it to `Settings`."""

import logging
from typing import Any

logger = logging.getLogger(__name__)

NAMES = ("enable_mm_processor_stats",)
# The spellings of attention_backend and moe_backend that name a back end which exists here.
BACKENDS = {
    **dict.fromkeys(("auto", "triton", "triton_attn"), "triton"),
    **dict.fromkeys(("flashinfer", "flashinfer_cutlass"), "flashinfer"),
}


def check_unread(keywords: dict[str, Any]) -> None:
    for name in keywords:
        if name in NAMES:
            logger.warning("%s has no effect here.", name)

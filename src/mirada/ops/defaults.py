"""How much work suits each kind of device, unless the settings say otherwise."""

import sys
from typing import NamedTuple


class DeviceDefaults(NamedTuple):
    sequences: int
    step_tokens: int
    tokens_beside_streams: int
    most_encoder_tokens: int
    embedded_tokens: int
    """An embedding model takes so many in one batch, which no stream waits for."""
    balanced_rows: int
    """The arithmetic for so many rows takes as long as reading the weights, which decides whether drafts pay."""


# On a CPU, larger steps are no faster per token, and every running stream waits for them.
CPU_DEFAULTS = DeviceDefaults(
    sequences=64,
    step_tokens=256,
    tokens_beside_streams=80,
    most_encoder_tokens=64,
    embedded_tokens=1024,
    balanced_rows=5,
)
GPU_DEFAULTS = DeviceDefaults(
    sequences=256,
    step_tokens=4096,
    tokens_beside_streams=4096,
    most_encoder_tokens=sys.maxsize,
    embedded_tokens=16384,
    balanced_rows=128,  # Unlike the CPU's, this is calculated and not measured.
)

GPU_ENCODER_CACHE_SHARE = 1 / 64
# This much of a card is left for graphs, the code of kernels, and gaps between tensors.
GPU_SPARE_SHARE = 1 / 40
GPU_LEAST_SPARE_BYTES = 512 << 20


def device_defaults(on_gpu: bool) -> DeviceDefaults:
    return GPU_DEFAULTS if on_gpu else CPU_DEFAULTS

"""The sizes and options of the shared layers. Families fill these from their configs. No torch here."""

from dataclasses import dataclass

from mirada.ops.activation import Activation

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
"""By the names that configs use."""


@dataclass(frozen=True, kw_only=True)
class RotaryConfig:
    frequencies: tuple[float, ...]
    """One for each pair of channels that turns."""
    axes: tuple[int, ...]
    """For each frequency, the axis of the position that it multiplies."""
    gain: float = 1.0
    """On both queries and keys."""


@dataclass(frozen=True, kw_only=True)
class MlpConfig:
    hidden: int
    activation: Activation
    bias: bool
    up: str = "up_proj"
    down: str = "down_proj"
    gate: str | None = "gate_proj"


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocabulary: int
    context: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    output_bias: bool
    mlp: MlpConfig
    eps: float
    rotary: RotaryConfig
    tied: bool


@dataclass(frozen=True, kw_only=True)
class PatchConfig:
    size: int
    merge: int
    """A square of merge x merge patches becomes one token."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """Per channel, in the pixels' own scale of 0 to 255."""


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    patch: PatchConfig
    layers: int
    width: int
    heads: int
    mlp: MlpConfig
    eps: float
    norms: tuple[str, str]
    qkv: tuple[str, ...]
    """One name if the checkpoint stores the three together."""
    output: str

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
    """The same as `up` where one tensor holds both, the gate first."""


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    layers: frozenset[int]
    """The layers that have experts in place of an MLP."""
    count: int
    per_token: int
    hidden: int
    activation: Activation
    renormalise: bool
    """Whether a token's weights add up to 1."""
    sigmoid: bool = False
    gain: float = 1.0
    bias: str | None = None
    """The name of the router's tensor that counts only for the choice."""
    shared_hidden: int = 0
    """Of an MLP that every token passes too."""
    second_pool: frozenset[int] = frozenset()
    """The ids of the tokens that go to other experts than the rest."""
    second_hidden: int = 0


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
    qk_norm: bool = False
    adjacent_pairs: bool = False
    """Whether rotary turns neighbouring channels together, rather than the two halves."""
    output_norms: tuple[str, str] | None = None
    """The names of norms on what attention and the MLP add, in a model without experts."""
    experts: ExpertsConfig | None = None
    window: int = 0
    """How many of the latest tokens a query sees in `windowed_layers`."""
    windowed_layers: frozenset[int] = frozenset()

    @property
    def position_axes(self) -> int:
        return 1 + max(self.rotary.axes, default=0)


@dataclass(frozen=True, kw_only=True)
class PatchConfig:
    size: int
    merge: int
    """A square of merge x merge patches becomes one token."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """Per channel, in the pixels' own scale of 0 to 255."""
    frames: int = 1
    """How many frames a patch spans."""


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    layers: int
    width: int
    heads: int
    mlp: MlpConfig
    eps: float
    norms: tuple[str, str]
    qkv: tuple[str, ...]
    """One name if the checkpoint stores the three together."""
    output: str
    unbiased: tuple[str, ...] = ()
    """Those of `qkv` and `output` that have no bias."""
    mlp_prefix: str | None = "mlp"
    centred: bool = True
    """Layer norms, or else RMS norms."""
    full_layers: frozenset[int] = frozenset()
    """Where there are windows: the layers that attend to the whole unit."""


@dataclass(frozen=True, kw_only=True)
class VisionConfig(TowerConfig):
    patch: PatchConfig
    rotary: RotaryConfig | None = None
    """Its axes are a patch's row and column."""
    window: int | None = None
    """In tokens. Patches attend within squares of this side, except in `full_layers`."""

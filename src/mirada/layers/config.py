"""The sizes and options of the shared layers. Families fill these from their configs.

Planning reads them too, so there is no torch here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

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
    count: int
    per_token: int
    hidden: int
    activation: Activation
    renormalise: bool
    """Whether a token's weights add up to 1."""
    sigmoid: bool = False
    """Whether the scores are the sigmoid of each logit, rather than a softmax of them all."""
    gain: float = 1.0
    bias: str | None = None
    """The name of the router's tensor that counts only for the choice."""
    float32_router: bool = False
    """Whether the router's product is in float32, whatever the precision of the rest."""
    shared_hidden: int = 0
    """The width of an MLP that every token passes too."""
    shared_name: str = "shared_experts"
    shared_gate: str | None = None
    """The name of a projection to one number, whose sigmoid weighs that MLP's output."""
    second_pool: frozenset[int] = frozenset()
    """The ids of the tokens that go to other experts than the rest."""
    second_hidden: int = 0


class SublayerNames(NamedTuple):
    """What a checkpoint calls a mixer or a feed-forward, and the norms around it."""

    module: str | None
    """None where its tensors are directly under the layer's name."""
    input_norm: str
    output_norm: str | None = None
    """Most models add the output to the residual stream without a norm."""


@dataclass(frozen=True, kw_only=True)
class MixerConfig(ABC):
    mixer: ClassVar[str]
    """`module:Class` of the `Mixer` that is built from this record."""

    names: SublayerNames = SublayerNames("self_attn", "input_layernorm")  # noqa: RUF009
    rotary: RotaryConfig | None = None
    shares_cache_of: int | None = None
    """An earlier layer. The mixer then reads the cache of that layer's first mixer, and has none of its own."""

    @abstractmethod
    def divides_among(self, shards: int) -> bool:
        """Whether tensor parallelism can give each of so many devices a share."""

    @abstractmethod
    def describe(self) -> str:
        """The sizes that must be divided, for the message that refuses a number of devices."""


def _heads_divide(heads: int, shared_heads: int, shards: int) -> bool:
    """Each shared head serves a run of heads. With fewer of those than devices, several devices hold each of them."""
    return heads % shards == 0 and (shared_heads % shards == 0 or shards % shared_heads == 0)


@dataclass(frozen=True, kw_only=True)
class HeadsConfig(MixerConfig):
    """What self-attention and cross-attention have in common."""

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    unbiased_keys: bool = False
    """Whether keys have no bias although queries and values do."""
    output_bias: bool = False
    output_name: str = "o_proj"
    output_gate: bool = False
    """Whether each head's query is followed in `q_proj` by a gate, whose sigmoid multiplies the head's output."""
    scale: float | None = None
    """On the scores. The default is one over the root of `head_dim`."""

    def divides_among(self, shards: int) -> bool:
        return _heads_divide(self.heads, self.kv_heads, shards)

    def describe(self) -> str:
        return f"{self.heads} attention heads with {self.kv_heads} for keys and values"


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(HeadsConfig):
    mixer = "mirada.layers.mixers.attention:SelfAttention"

    window: int = 0
    """How many of the latest tokens a query sees, or 0 for all."""
    qk_norm: bool = False
    """Whether each head of the queries and keys passes an RMS norm."""
    value_norm: bool = False
    """Whether each head of the values does, without a gain."""
    values_from_keys: bool = False
    """Whether the values are the keys as they are projected, before their norm and rotation. It needs `value_norm`."""
    bidirectional_images: bool = False
    """Whether the tokens of an image, or of a video's frame, see the later ones of it too."""
    adjacent_pairs: bool = False
    """Whether rotary turns neighbouring channels together, rather than the two halves."""


@dataclass(frozen=True, kw_only=True)
class CrossAttentionConfig(HeadsConfig):
    mixer = "mirada.layers.mixers.cross_attention:CrossAttention"

    context_rows: int
    """The rows of the encoder's output, all of which each token sees."""
    alignment_heads: tuple[int, ...] = ()
    """In order, those whose attention follows the sound as it is written down."""


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(MixerConfig):
    mixer = "mirada.layers.mixers.delta_net:GatedDeltaNet"

    names: SublayerNames = SublayerNames("linear_attn", "input_layernorm")  # noqa: RUF009
    key_heads: int
    """Each has the query and the key of a run of value heads."""
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """How many of the latest tokens its convolution sees."""

    def divides_among(self, shards: int) -> bool:
        return _heads_divide(self.value_heads, self.key_heads, shards)

    def describe(self) -> str:
        return f"{self.value_heads} DeltaNet heads with {self.key_heads} for queries and keys"


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    mixers: tuple[MixerConfig, ...]
    """In the order in which they run. Most layers have one."""
    feed_forward: MlpConfig | ExpertsConfig
    feed_forward_names: SublayerNames = SublayerNames("mlp", "post_attention_layernorm")  # noqa: RUF009


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocabulary: int
    context: int
    width: int
    layers: tuple[LayerConfig, ...]
    eps: float
    tied: bool
    """Whether the head is the embedding's table."""
    centred: bool = False
    """Whether its norms are layer norms, rather than RMS norms."""
    norm_offset: float = 0.0
    """1 where its norms multiply by 1 + weight."""
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    final_norm_name: str = "norm"
    head_name: str = "lm_head"

    @property
    def mixers(self) -> list[MixerConfig]:
        return [mixer for layer in self.layers for mixer in layer.mixers]

    @property
    def position_axes(self) -> int:
        return 1 + max((max(mixer.rotary.axes) for mixer in self.mixers if mixer.rotary), default=0)

    @property
    def attention(self) -> AttentionConfig:
        """That of the first layer that has one. Most families vary nothing but the window."""
        return next(mixer for mixer in self.mixers if isinstance(mixer, AttentionConfig))

    @property
    def tail(self) -> range:
        """The last layers, as far as they only read the caches of earlier ones."""
        first = len(self.layers)
        while first and all(mixer.shares_cache_of is not None for mixer in self.layers[first - 1].mixers):
            first -= 1
        return range(first, len(self.layers))

    @property
    def bidirectional_images(self) -> bool:
        """Whether any layer has them."""
        return any(isinstance(mixer, AttentionConfig) and mixer.bidirectional_images for mixer in self.mixers)

    @property
    def rotary(self) -> RotaryConfig:
        """That of the first mixer that has one."""
        return next(mixer.rotary for mixer in self.mixers if mixer.rotary)

    @property
    def mlp(self) -> MlpConfig:
        """That of the first layer that has one."""
        return next(layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MlpConfig))

    @property
    def expert_layers(self) -> dict[int, ExpertsConfig]:
        feed_forwards = enumerate(layer.feed_forward for layer in self.layers)
        return {index: config for index, config in feed_forwards if isinstance(config, ExpertsConfig)}

    @property
    def experts(self) -> ExpertsConfig | None:
        """Those of the first layer that has any."""
        return next(iter(self.expert_layers.values()), None)

    def with_layers(self, indices: Container[int] | None = None, /, **changes: Any) -> Self:
        """A copy with changes to the `LayerConfig` of these layers, or of all."""
        return self._change_layers(indices, lambda layer: replace(layer, **changes))

    def with_attention(self, indices: Container[int] | None = None, /, **changes: Any) -> Self:
        """A copy with changes to the `AttentionConfig` of these layers, or of all."""

        def change(layer: LayerConfig) -> LayerConfig:
            mixers = (replace(one, **changes) if isinstance(one, AttentionConfig) else one for one in layer.mixers)
            return replace(layer, mixers=tuple(mixers))

        return self._change_layers(indices, change)

    def _change_layers(self, indices: Container[int] | None, change: Callable[[LayerConfig], LayerConfig]) -> Self:
        layers = list(self.layers)
        for index, layer in enumerate(layers):
            if indices is None or index in indices:
                layers[index] = change(layer)
        return replace(self, layers=tuple(layers))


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

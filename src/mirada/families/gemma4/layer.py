"""Gemma 4's layer: attention, a feed-forward, perhaps the layer's own embedding, and then a factor on all of it."""

from collections.abc import Iterator

from torch import Tensor

from mirada.families.gemma4.text import Gemma4DecoderConfig
from mirada.families.parts.gemma.per_layer import PerLayerGate
from mirada.layers.basic import Mlp, Norm
from mirada.layers.config import DecoderConfig, ExpertsConfig, MlpConfig
from mirada.layers.expert_weights import read_experts
from mirada.layers.experts import RoutedExperts, StoredPool
from mirada.layers.layer import Layer, LayerInputs, ResidualConnection
from mirada.layers.loader import Loader
from mirada.layers.mixers.base import load_mixer
from mirada.ops.interface import Expert, NormWeights
from mirada.ops.place import Pausable


class Gemma4Layer(Layer):
    def __init__(self, loader: Loader, config: DecoderConfig, index: int, text: Gemma4DecoderConfig) -> None:
        self._ops = loader.ops
        self._width = config.width
        layer = config.layers[index]
        [attention] = layer.mixers
        self.mixers = [load_mixer(loader, attention, config.width, config.eps)]
        self._attention_residual = ResidualConnection(loader, attention.names, config)

        self._feed_forward: Mlp | ExpertsBesideMlp
        if isinstance(layer.feed_forward, MlpConfig):
            self._feed_forward = Mlp(loader.at("mlp"), layer.feed_forward, config.width)
        else:
            self._feed_forward = ExpertsBesideMlp(loader, layer.feed_forward, config, index)
            self.pools = {(index, 0): self._feed_forward.experts}
        self._feed_forward_residual = ResidualConnection(loader, layer.feed_forward_names, config)

        self._per_layer_gate = None
        if text.per_layer:
            # Its matrices are small, so each device holds them whole, in the back end's best precision.
            self._per_layer_gate = PerLayerGate(loader.with_role(None), config, text.per_layer)
            first = config.width + index * text.per_layer.width
            self._embedding_columns = slice(first, first + text.per_layer.width)
        self._factor = loader.number("layer_scalar")

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Pausable[None]:
        state = x[:, : self._width]
        [attention] = self.mixers
        residual = self._attention_residual
        attended = attention(residual.input_norm(state), inputs.mixers[attention])
        residual.add(attention.output(attended), to=state)

        # Whatever is added last brings the layer's factor along, which saves a pass over the state.
        residual = self._feed_forward_residual
        normed = residual.input_norm(state)
        factor = 1.0 if self._per_layer_gate else self._factor
        if isinstance(self._feed_forward, Mlp):
            residual.add(self._feed_forward(normed), to=state, factor=factor)
        else:
            whole = yield from self._feed_forward(state, normed)
            residual.add_whole(whole, to=state, factor=factor)

        if gate := self._per_layer_gate:
            gated = gate(state, x[:, self._embedding_columns])
            self._ops.add_norm(gated, gate.output_norm.weights, to=state, factor=self._factor)


class ExpertsBesideMlp:
    """A dense MLP and a mixture of experts, each between norms of its own. The router has a third view of the state."""

    def __init__(self, layer: Loader, config: ExpertsConfig, decoder: DecoderConfig, index: int) -> None:
        self._ops = layer.ops
        self._shards = layer.place.shards
        width = decoder.width
        dense = MlpConfig(hidden=config.shared_hidden, activation=config.activation, bias=False)
        self._mlp = Mlp(layer.at("mlp"), dense, width)
        self._after_mlp = Norm(layer.at("post_feedforward_layernorm_1"), width, decoder.eps)

        router_gain = layer.tensor("router.scale", width).float() * width**-0.5
        self._before_router = NormWeights(layer.ops.constant(router_gain), None, decoder.eps)
        self._before_experts = Norm(layer.at("pre_feedforward_layernorm_2"), width, decoder.eps)
        self.experts = RoutedExperts(layer, _read_pool(layer, config, width), (index, 0))
        self._after_experts = Norm(layer.at("post_feedforward_layernorm_2"), width, decoder.eps)

    def __call__(self, state: Tensor, normed: Tensor) -> Pausable[Tensor]:
        """[rows, width] each, of which `normed` is the dense MLP's input -> [rows, width], the same on every device."""
        ops = self._ops
        dense = self._after_mlp(self._summed(self._mlp(normed)))
        routed = ops.zeros(*state.shape)
        routed_by = ops.norm(state, *self._before_router)
        yield from self.experts(self._before_experts(state), routed, None, routed_by)
        return ops.add_norm(self._summed(routed), self._after_experts.weights, to=dense)

    def _summed(self, part: Tensor) -> Tensor:
        return part if self._shards.count == 1 else self._ops.in_place(self._shards.sum, part)


def _read_pool(layer: Loader, config: ExpertsConfig, width: int) -> StoredPool:
    """The router has a gain for each expert. It is folded into that expert's last matrix, and so costs nothing."""
    gains = layer.tensor("router.per_expert_scale", config.count).float()
    read = read_experts(layer.at("experts"), config, width)

    def read_with_gains(wanted: list[int]) -> Iterator[Expert]:
        for number, expert in zip(wanted, read(wanted), strict=True):
            yield expert._replace(down=expert.down.scaled(gains[number]))

    return StoredPool(config, layer.projection("router.proj", config.count, width, bias=False), None, read_with_gains)

"""Gemma 3n's layer. Of a token's streams, the active one goes through the layer, and then corrects the others."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.families.gemma3n.config import TextConfig
from mirada.families.gemma3n.stream import split_state
from mirada.families.parts.gemma.per_layer import PerLayerGate, add_and_rescale
from mirada.layers.basic import Linear, Mlp, Norm, read_mlp
from mirada.layers.config import DecoderConfig, MlpConfig
from mirada.layers.layer import Layer, LayerInputs, ResidualConnection
from mirada.layers.loader import Loader
from mirada.layers.mixers.base import load_mixer
from mirada.ops.place import Pausable


class Gemma3nLayer(Layer):
    def __init__(self, loader: Loader, config: DecoderConfig, index: int, text: TextConfig) -> None:
        self._ops = loader.ops
        self._text = text
        self._index = index
        layer = config.layers[index]
        [attention] = layer.mixers
        self.mixers = [load_mixer(loader, attention, config.width, config.eps)]
        self._attention_residual = ResidualConnection(loader, attention.names, config)

        assert isinstance(layer.feed_forward, MlpConfig)
        mlp = loader.within(layer.feed_forward_names.module)
        cutoff = text.cutoffs[index]
        self._mlp: Mlp | SparseMlp
        if cutoff is None:
            self._mlp = Mlp(mlp, layer.feed_forward, config.width)
        else:
            self._mlp = SparseMlp(mlp, layer.feed_forward, config.width, cutoff)
        self._mlp_residual = ResidualConnection(loader, layer.feed_forward_names, config)

        # The other matrices are small, so each device holds them whole, in the back end's best precision.
        small = loader.with_role(None)
        self._alt_up = AltUp(small.at("altup"), text)
        self._laurel = Laurel(small.at("laurel"), text)
        self._per_layer_input = PerLayerInput(small, text)

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Pausable[None]:
        ops = self._ops
        [attention] = self.mixers
        streams, per_layer = split_state(x, self._text)
        self._alt_up.predict(streams)
        predicted = streams[:, 0]

        normed = self._attention_residual.input_norm(predicted)
        attended = attention.output(attention(normed, inputs.mixers[attention]))
        active = ops.copy(predicted, to=ops.empty(*predicted.shape))
        self._attention_residual.add(attended, to=active)
        ops.in_place(add_and_rescale, active, self._laurel(normed))
        self._mlp_residual.add(self._mlp(self._mlp_residual.input_norm(active)), to=active)

        self._alt_up.correct(streams, active)
        self._per_layer_input.add(streams, per_layer[:, self._index])
        yield from ()


class SparseMlp:
    """A gate opens only if it is `cutoff` standard deviations above the mean of its row."""

    def __init__(self, loader: Loader, config: MlpConfig, width: int, cutoff: float) -> None:
        self._ops = loader.ops
        self._shards = loader.place.shards
        self._hidden = config.hidden
        self._cutoff = cutoff
        weights = read_mlp(loader, config, width, width)
        assert weights.gate is not None
        self._gate_and_up = Linear(loader.ops, [weights.gate, weights.up])
        self._down = Linear(loader.ops, [weights.down])

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, width] -> the same. Under tensor parallelism it is this device's part of a sum."""
        gates, up = self._gate_and_up(x).chunk(2, dim=1)
        return self._down(self._ops.in_place(self._apply_gates, up, gates))

    def _apply_gates(self, up: Tensor, gates: Tensor) -> None:
        centred = gates - self._row_mean(gates)
        centred -= self._row_mean(centred.square()).sqrt() * self._cutoff
        up.copy_(F.gelu(centred.relu_(), approximate="tanh").mul_(up))

    def _row_mean(self, x: Tensor) -> Tensor:
        """[rows, this device's channels] -> [rows, 1] float32: the mean over the channels of all devices."""
        return self._shards.sum(x.sum(1, keepdim=True, dtype=torch.float32)) / self._hidden


class AltUp:
    """Alternating updates: the active stream decides how the streams are mixed before the layer, and after it."""

    def __init__(self, loader: Loader, text: TextConfig) -> None:
        self._ops = loader.ops
        self._eps = text.decoder.eps
        width = text.decoder.width
        self._gain = loader.ops.constant(loader.tensor("router_norm.weight", width).float() / width)
        self._router = Linear.load(loader, "modality_router", text.streams, width, bias=False)
        self._prediction = Linear.load(loader, "prediction_coefs", text.streams**2, text.streams, bias=False)
        self._correction = Linear.load(loader, "correction_coefs", text.streams, text.streams, bias=False)

    def predict(self, streams: Tensor) -> None:
        """Adds to each of [rows, streams, width] a mixture of them all, in place."""
        self._ops.in_place(_mix_streams, streams, self._prediction(self._route(streams[:, 0])))

    def correct(self, streams: Tensor, active: Tensor) -> None:
        """Moves the predicted streams in place, by how far the active one's prediction is from `active`."""
        self._ops.in_place(_correct_streams, streams, active, self._correction(self._route(active)))

    def _route(self, x: Tensor) -> Tensor:
        """[rows, width] -> [rows, streams]"""
        normed = self._ops.norm(x, self._gain, None, self._eps)
        return self._ops.in_place(Tensor.tanh_, self._router(normed))


def _mix_streams(streams: Tensor, coefficients: Tensor) -> None:
    """`coefficients` are [rows, streams * streams]: for each target, the weight of each source."""
    count = streams.shape[1]
    weights = coefficients.view(-1, count, count, 1)
    sources = streams.clone()
    for source in range(count):
        streams.addcmul_(weights[:, :, source], sources[:, source, None])


def _correct_streams(streams: Tensor, active: Tensor, coefficients: Tensor) -> None:
    """`active` is [rows, width], and `coefficients` are [rows, streams]."""
    error = active - streams[:, 0]
    streams.addcmul_((coefficients + 1)[:, :, None], error[:, None])


class Laurel:
    """The learned augmented residual: a path of low rank beside attention."""

    def __init__(self, loader: Loader, text: TextConfig) -> None:
        self._ops = loader.ops
        width = text.decoder.width
        self._narrow = Linear.load(loader, "linear_left", text.laurel_rank, width, bias=False)
        self._widen = Linear.load(loader, "linear_right", width, text.laurel_rank, bias=False)
        self._norm = Norm(loader.at("post_laurel_norm"), width, text.decoder.eps)

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, width] -> the same."""
        return self._ops.add(x, to=self._norm(self._widen(self._narrow(x))))


class PerLayerInput:
    """Brings the layer's own embedding of a token into the other streams, as far as the active one lets it."""

    def __init__(self, loader: Loader, text: TextConfig) -> None:
        self._ops = loader.ops
        width = text.decoder.width
        scale = loader.constant("altup.correct_output_scale", width)
        self._scale = scale if text.scales_output else None
        self._gate = PerLayerGate(loader, text.decoder, text.per_layer)

    def add(self, streams: Tensor, embedding: Tensor) -> None:
        """Changes `streams`, [rows, streams, width], in place. `embedding` is [rows, the per-layer width]."""
        ops = self._ops
        active, *others = streams.unbind(1)
        if self._scale is not None:
            active = ops.multiply(ops.copy(active, to=ops.empty(*active.shape)), self._scale)
        addition = self._gate.output_norm(self._gate(active, embedding))
        for stream in others:
            ops.add(addition, to=stream)

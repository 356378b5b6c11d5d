"""A decoder's layer: its mixers and then a feed-forward, each of which adds to the residual stream."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from mirada.layers.basic import Mlp, Norm
from mirada.layers.config import DecoderConfig, MlpConfig, SublayerNames
from mirada.layers.experts import MixtureOfExperts, RoutedExperts
from mirada.layers.loader import Loader
from mirada.layers.mixers.base import Mixer, MixerInputs, load_mixer
from mirada.ops.place import Pausable, PoolId


class LayerInputs(NamedTuple):
    """What the decoder gives all its layers for one pass."""

    mixers: Mapping[Mixer, MixerInputs]
    pool_mask: Tensor | None
    """[rows, 2], where there are two pools of experts: 1 for the pool that a row goes to."""


class Layer(ABC):
    """A subclass is made from a `Loader`, the `DecoderConfig` and its index. Most families use `DecoderLayer`.

    It computes with `Ops` and views alone, so that it can be replayed.
    """

    mixers: Sequence[Mixer]
    pools: Mapping[PoolId, RoutedExperts] = {}

    @abstractmethod
    def __call__(self, x: Tensor, inputs: LayerInputs) -> Pausable[None]:
        """Changes the residual stream, [rows, its width], in place."""


class ResidualConnection:
    """The way from the residual stream into a mixer or a feed-forward, and back."""

    def __init__(self, layer: Loader, names: SublayerNames, config: DecoderConfig) -> None:
        self._ops = layer.ops
        self._shards = layer.place.shards
        self.input_norm = Norm(layer.at(names.input_norm), config.width, config.eps, config.centred)
        self._output_norm = None
        if names.output_norm:
            self._output_norm = Norm(layer.at(names.output_norm), config.width, config.eps, config.centred)
        self.is_direct = self._shards.count == 1 and self._output_norm is None
        """Whether `add` only adds, so that the last product may add to the stream itself."""

    def add(self, part: Tensor, to: Tensor, factor: float = 1.0) -> Tensor:
        """`add_whole`, where under tensor parallelism `part` is this device's part of a sum."""
        if self._shards.count > 1:
            self._ops.in_place(self._shards.sum, part)
        return self.add_whole(part, to, factor)

    def add_whole(self, x: Tensor, to: Tensor, factor: float = 1.0) -> Tensor:
        """[rows, width] each, in place. The sum is then multiplied by `factor`."""
        if self._output_norm:
            return self._ops.add_norm(x, self._output_norm.weights, to, factor)
        self._ops.add(x, to=to)
        return to if factor == 1 else self._ops.scale(to, factor)


class DecoderLayer(Layer):
    def __init__(
        self, loader: Loader, config: DecoderConfig, index: int, mixture: type[MixtureOfExperts] = MixtureOfExperts
    ) -> None:
        self._ops = loader.ops
        layer = config.layers[index]
        self.mixers = [load_mixer(loader, mixer, config.width, config.eps) for mixer in layer.mixers]
        names = [mixer.names for mixer in layer.mixers] + [layer.feed_forward_names]
        self._residuals = [ResidualConnection(loader, one, config) for one in names]
        feed_forward = loader.within(layer.feed_forward_names.module)
        self._feed_forward: Mlp | MixtureOfExperts
        if isinstance(layer.feed_forward, MlpConfig):
            self._feed_forward = Mlp(feed_forward, layer.feed_forward, config.width)
        else:
            self._feed_forward = mixture(feed_forward, layer.feed_forward, config.width, index)
            self.pools = self._feed_forward.pools

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Pausable[None]:
        residual = self._residuals[0]
        normed = residual.input_norm(x)
        for mixer, following in zip(self.mixers, self._residuals[1:], strict=True):
            mixed = mixer(normed, inputs.mixers[mixer])
            if residual.is_direct:
                normed = mixer.output.add_and_norm(mixed, x, following.input_norm.weights)
            else:
                normed = following.input_norm(residual.add(mixer.output(mixed), to=x))
            residual = following

        if isinstance(self._feed_forward, Mlp):
            part = self._feed_forward(normed, add_to=x if residual.is_direct else None)
        else:
            part = x if residual.is_direct else self._ops.zeros(*x.shape)
            yield from self._feed_forward(normed, part, inputs.pool_mask)
        if not residual.is_direct:
            residual.add(part, to=x)

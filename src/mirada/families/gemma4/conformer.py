"""The audio tower: two convolutions that each halve time, then Conformer blocks that look only backward."""

import math
from collections.abc import Generator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.core.media import Unit
from mirada.families.gemma4.clamped import ClampedLinear
from mirada.families.gemma4.config import SoundTowerConfig
from mirada.families.gemma4.embedder import MediaEmbedder
from mirada.families.parts.towers import upload
from mirada.layers.basic import FixedProduct, Linear, Norm
from mirada.layers.loader import Loader
from mirada.layers.towers.audio import sinusoids
from mirada.layers.towers.convolution import DenseConv
from mirada.ops.interface import NormWeights

_EPS = 1e-6  # The config's own applies only around the convolutions.


class SoundEncoder:
    def __init__(self, loader: Loader, config: SoundTowerConfig, outputs: int) -> None:
        self._ops = loader.ops
        audio = loader.at("model.audio_tower")
        front = audio.at("subsample_conv_projection")
        first, second = config.channels
        self._first = HalvingConvolution(front.at("layer0"), first, 1, config.eps)
        self._second = HalvingConvolution(front.at("layer1"), second, first, config.eps)
        inputs = second * math.ceil(config.bands / 4)
        self._project_in = Linear.load(front, "input_proj_linear", config.width, inputs, bias=False)
        blocks = audio.with_role("tower").at("layers")
        self._blocks = [SoundBlock(blocks.at(str(index)), config) for index in range(config.layers)]
        self._project_out = Linear.load(audio, "output_proj", config.outputs, config.width, bias=True)
        self._embedder = MediaEmbedder(loader.at("model.embed_audio"), outputs, config.outputs, config.eps)

    def __call__(self, units: Sequence[Unit]) -> Generator[None, None, Tensor]:
        """[tokens, outputs]. The operations that look backward take one clip at a time."""
        outputs = []
        for unit in units:
            features = self._ops.constant(upload(self._ops, unit))
            x = self._project_in(self._second(self._first(features[..., None])).flatten(1))
            for block in self._blocks:
                yield
                x = block(x)
            outputs.append(self._embedder(self._project_out(x)))
        return torch.cat(outputs)


class HalvingConvolution:
    """A strided convolution, a layer norm over the channels and a ReLU."""

    def __init__(self, loader: Loader, outputs: int, inputs: int, eps: float) -> None:
        self._ops = loader.ops
        self._convolution = DenseConv(loader, "conv", outputs, inputs, size=3, stride=2)
        self._norm = NormWeights(
            loader.constant("norm.weight", outputs), loader.ops.constant(torch.zeros(outputs)), eps
        )

    def __call__(self, x: Tensor) -> Tensor:
        """[frames, bands, inputs] -> [frames / 2, bands / 2, outputs]"""
        y = self._convolution(F.pad(x, (0, 0, 1, 1, 1, 1)))
        normed = self._ops.norm(y.flatten(0, 1), *self._norm)
        return self._ops.clamp(normed, 0, math.inf).view(y.shape)


class LimitedNorm:
    """An RMS norm of values that are first clamped to the config's limit."""

    def __init__(self, loader: Loader, config: SoundTowerConfig, eps: float = _EPS, factor: float = 1.0) -> None:
        """The result is multiplied by `factor`."""
        self._ops = loader.ops
        self._limit = min(config.limit, torch.finfo(loader.ops.dtype).max)
        gains = loader.tensor("weight", config.width).float() * factor
        self._weights = NormWeights(loader.ops.constant(gains), None, eps)

    def __call__(self, x: Tensor) -> Tensor:
        """[frames, width] -> the same. x stays as it is."""
        return self._ops.norm(self._limited(self._ops.copy(x, to=self._ops.empty(*x.shape))), *self._weights)

    def add(self, x: Tensor, to: Tensor) -> None:
        """Adds the norm of x to `to`, both [frames, width]. It overwrites x."""
        self._ops.add_norm(self._limited(x), self._weights, to)

    def _limited(self, x: Tensor) -> Tensor:
        return self._ops.clamp(x, -self._limit, self._limit)


class SoundBlock:
    def __init__(self, loader: Loader, config: SoundTowerConfig) -> None:
        self._first_mlp = SoundMlp(loader.at("feed_forward1"), config)
        self._before_attention = LimitedNorm(loader.at("norm_pre_attn"), config)
        self._attention = SoundAttention(loader.at("self_attn"), config)
        self._after_attention = LimitedNorm(loader.at("norm_post_attn"), config)
        self._convolution = LightConvolution(loader.at("lconv1d"), config)
        self._last_mlp = SoundMlp(loader.at("feed_forward2"), config)
        self._norm = LimitedNorm(loader.at("norm_out"), config)

    def __call__(self, x: Tensor) -> Tensor:
        """[frames, width] -> the same. It overwrites x."""
        self._first_mlp.add_to(x)
        self._after_attention.add(self._attention(self._before_attention(x)), to=x)
        self._convolution.add_to(x)
        self._last_mlp.add_to(x)
        return self._norm(x)


class SoundMlp:
    def __init__(self, loader: Loader, config: SoundTowerConfig) -> None:
        width = config.width
        self._activation = config.activation
        self._before = LimitedNorm(loader.at("pre_layer_norm"), config)
        self._up = ClampedLinear(loader.at("ffw_layer_1"), 4 * width, width, config.clamped)
        self._down = ClampedLinear(loader.at("ffw_layer_2"), width, 4 * width, config.clamped)
        self._after = LimitedNorm(loader.at("post_layer_norm"), config, factor=config.residual_weight)

    def add_to(self, x: Tensor) -> None:
        """Adds its output for x, [frames, width], to x."""
        self._after.add(self._down(self._up(self._before(x), self._activation)), to=x)


class SoundAttention:
    """A frame attends to the few before it. The scores are capped, and have a term for the distance."""

    def __init__(self, loader: Loader, config: SoundTowerConfig) -> None:
        ops = self._ops = loader.ops
        self._cap = config.logit_cap
        width = config.width
        self._heads = config.heads, width // config.heads
        names = ("q_proj", "k_proj", "v_proj")
        self._projections = [ClampedLinear(loader.at(name), width, width, config.clamped) for name in names]
        self._out = ClampedLinear(loader.at("post"), width, width, config.clamped)

        # The reference scales the keys too, but not the term for the distance. Here the queries carry both scales.
        head_dim = width // config.heads
        key_scale = math.log2(1 + math.e)
        gains = F.softplus(loader.tensor("per_dim_scale", head_dim).float()) / (math.sqrt(head_dim) * math.log(2))
        self._query_gains = ops.constant((gains * key_scale).repeat(config.heads))
        project = Linear.load(loader.with_role(None), "relative_k_proj", width, width, bias=False)
        self._relative = FixedProduct(project, ops.constant(sinusoids(config.window, width) / key_scale))

    def __call__(self, x: Tensor) -> Tensor:
        """[frames, width] -> the same."""
        queries, keys, values = (project(x).unflatten(1, self._heads) for project in self._projections)
        self._ops.multiply(queries.flatten(1), self._query_gains)
        relative = self._relative().unflatten(1, self._heads)
        return self._out(self._ops.local_attention(queries, keys, values, relative, self._cap).flatten(1))


class LightConvolution:
    """A gate, and then a depthwise convolution over the latest frames."""

    def __init__(self, loader: Loader, config: SoundTowerConfig) -> None:
        self._ops = loader.ops
        self._activation = config.activation
        width = config.width
        self._before = Norm(loader.at("pre_layer_norm"), width, config.eps)
        self._widen = ClampedLinear(loader.at("linear_start"), 2 * width, width, config.clamped)
        self._taps = loader.ops.constant(loader.tensor("depthwise_conv1d.weight", width, 1, config.taps)[:, 0].T)
        self._norm = LimitedNorm(loader.at("conv_norm"), config, config.eps)
        self._out = ClampedLinear(loader.at("linear_end"), width, width, config.clamped)

    def add_to(self, x: Tensor) -> None:
        """Adds its output for x, [frames, width], to x."""
        ops = self._ops
        values, gate = self._widen(self._before(x)).chunk(2, dim=1)
        mixed = ops.causal_convolution(ops.multiply_activated(values, gate, "sigmoid"), self._taps)
        ops.add(self._out(ops.activate(self._norm(mixed), self._activation)), to=x)

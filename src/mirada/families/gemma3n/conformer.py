"""The audio encoder: two convolutions that each halve time, then Conformer blocks that look only backward."""

import math
from collections.abc import Generator

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.families.gemma3n.config import ConformerConfig
from mirada.layers.basic import FixedProduct, Linear, Mlp, Norm
from mirada.layers.config import MlpConfig
from mirada.layers.loader import Loader
from mirada.layers.towers.convolution import DenseConv

_EPS = 1e-6  # The config's own applies only around the depthwise convolution.


class Conformer:
    def __init__(self, loader: Loader, config: ConformerConfig) -> None:
        self._reduction = config.reduction
        front = loader.at("subsample_conv_projection")
        first, second = config.channels
        self._first = Subsampling(front.at("conv_0"), first, 1, config.channel_eps)
        self._second = Subsampling(front.at("conv_1"), second, first, config.channel_eps)
        inputs = second * math.ceil(config.bands / 4)
        self._project = Linear.load(front, "input_proj_linear", config.width, inputs, bias=False)
        blocks = loader.with_role("tower").at("conformer")
        self._blocks = [ConformerBlock(blocks.at(str(index)), config) for index in range(config.layers)]

    def __call__(self, features: Tensor) -> Generator[None, None, Tensor]:
        """[frames, bands] -> [frames / 4 / reduction, width]"""
        x = self._project(self._second(self._first(features[..., None])).flatten(1))
        for block in self._blocks:
            yield
            x = block(x)
        return x[:: self._reduction].contiguous()


class Subsampling:
    """A strided convolution, and a norm of each frame by all the frames up to it."""

    def __init__(self, loader: Loader, outputs: int, inputs: int, eps: float) -> None:
        self._convolution = DenseConv(loader, "conv", outputs, inputs, size=3, stride=2)
        self._gain = loader.constant("norm.weight", outputs)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        """[frames, bands, inputs] -> [frames / 2, bands / 2, outputs]"""
        y = self._convolution(F.pad(x, (0, 0, 1, 1, 0, 2))).float()
        counts = torch.arange(1, len(y) + 1, device=y.device).view(-1, 1, 1) * y[0].numel()

        def running_mean(values: Tensor) -> Tensor:
            return values.sum((1, 2), keepdim=True).cumsum(0) / counts

        y -= running_mean(y)
        y *= (running_mean(y.square()) + self._eps).rsqrt()
        return y.mul_(self._gain).relu_().to(x.dtype)


class ConformerBlock:
    def __init__(self, loader: Loader, config: ConformerConfig) -> None:
        width = config.width
        self._limit = min(config.clip, torch.finfo(loader.ops.dtype).max)
        self._first_mlp = ConformerMlp(loader.at("ffw_layer_start"), config, self._limit)
        self._last_mlp = ConformerMlp(loader.at("ffw_layer_end"), config, self._limit)
        attention = loader.at("attention")
        self._before_attention = Norm(attention.at("pre_attn_norm"), width, _EPS)
        self._attention = RelativeAttention(attention.at("attn"), config)
        self._attention_out = Linear.load(attention, "post", width, width, bias=False)
        self._after_attention = Norm(attention.at("post_norm"), width, _EPS)
        self._convolution = CausalConvolution(loader.at("lconv1d"), config, self._limit)
        self._norm = Norm(loader.at("norm"), width, _EPS)

    def __call__(self, x: Tensor) -> Tensor:
        """[frames, width] -> the same. It overwrites x."""
        self._first_mlp.add_to(x)
        attended = self._attention_out(self._attention(self._before_attention(_clipped(x, self._limit))))
        x += self._after_attention(_clipped(attended, self._limit))
        self._convolution.add_to(x)
        self._last_mlp.add_to(x)
        return self._norm(_clipped(x, self._limit))


class ConformerMlp:
    def __init__(self, loader: Loader, config: ConformerConfig, limit: float) -> None:
        mlp = MlpConfig(
            hidden=4 * config.width, activation="silu", bias=False, gate=None, up="ffw_layer_1", down="ffw_layer_2"
        )
        self._mlp = Mlp(loader, mlp, config.width)
        self._before = Norm(loader.at("pre_layer_norm"), config.width, _EPS)
        self._after = Norm(loader.at("post_layer_norm"), config.width, _EPS)
        self._weight = config.residual_weight
        self._limit = limit

    def add_to(self, x: Tensor) -> None:
        """Adds its output for x, [frames, width], to x."""
        y = self._mlp(self._before(_clipped(x, self._limit)))
        x.add_(self._after(_clipped(y, self._limit)), alpha=self._weight)


class RelativeAttention:
    """Its logits are capped and have a term for the distance, which no operation offers. The span is short."""

    def __init__(self, loader: Loader, config: ConformerConfig) -> None:
        self._config = config
        ops = loader.ops
        width = config.width
        head_dim = width // config.heads
        names = ("q_proj", "k_proj", "v_proj")
        self._qkv = Linear(ops, [loader.projection(name, width, width, bias=False) for name in names])
        gains = F.softplus(loader.tensor("per_dim_scale", head_dim).float()) / (math.sqrt(head_dim) * math.log(2))
        self._gains = gains.to(ops.device)
        rates = (torch.arange(width // 2) * (-math.log(1e4) / max(width // 2 - 1, 1))).exp()
        angles = torch.arange(config.span)[:, None] * rates
        sinusoids = ops.constant(torch.cat([angles.sin(), angles.cos()], 1))
        project = Linear.load(loader.with_role(None), "relative_position_embedding.pos_proj", width, width, bias=False)
        self._key_offsets = FixedProduct(project, sinusoids)
        """[span, width]: what is added to a key that lies so many frames back."""

    def __call__(self, x: Tensor) -> Tensor:
        """[frames, width] -> the same."""
        frames = len(x)
        heads = self._config.heads
        cap = self._config.logit_cap
        distances = range(min(self._config.span, frames))
        queries, keys, values = self._qkv(x).float().view(frames, 3, heads, -1).unbind(1)
        queries = queries * self._gains
        key_offsets = self._key_offsets().float().unflatten(1, (heads, -1))
        logits = queries.new_full((len(distances), frames, heads), -torch.inf)
        for distance in distances:
            scores = (keys[: frames - distance] + key_offsets[distance]).mul_(queries[distance:]).sum(2)
            logits[distance, distance:] = (scores / cap).tanh() * cap
        weights = logits.softmax(0)[..., None]
        attended = torch.zeros_like(queries)
        for distance in distances:
            attended[distance:].addcmul_(weights[distance, distance:], values[: frames - distance])
        return attended.flatten(1).to(x.dtype)


class CausalConvolution:
    """A gate, and then a depthwise convolution over the latest frames."""

    def __init__(self, loader: Loader, config: ConformerConfig, limit: float) -> None:
        width = config.width
        self._before = Norm(loader.at("pre_layer_norm"), width, config.eps)
        self._widen = Linear.load(loader, "linear_start", 2 * width, width, bias=False)
        taps = loader.tensor("depthwise_conv1d.weight", width, 1, config.kernel)
        self._taps = loader.ops.constant(taps[:, 0].T.flip(0))
        """[kernel, width], by how many frames back each looks."""
        self._norm = Norm(loader.at("conv_norm"), width, config.eps)
        self._out = Linear.load(loader, "linear_end", width, width, bias=False)
        self._limit = limit

    def add_to(self, x: Tensor) -> None:
        """Adds its output for x, [frames, width], to x."""
        gated = F.glu(self._widen(self._before(x)))
        mixed = torch.zeros_like(gated, dtype=torch.float32)
        for distance, tap in enumerate(self._taps[: len(x)]):
            mixed[distance:].addcmul_(gated[: len(x) - distance], tap)
        self._out(F.silu(self._norm(_clipped(mixed, self._limit).to(x.dtype))), add_to=x)


def _clipped(x: Tensor, limit: float) -> Tensor:
    return x.clamp(-limit, limit)

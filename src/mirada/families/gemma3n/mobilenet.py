"""MobileNet-V5, the 300M encoder. Its state is one picture's [height, width, channels].

Its matrices have no role, and so keep 16 bits: in bytes, 84 blocks leave an error of 6% on random weights.
"""

import functools
from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.families.gemma3n.config import VISION_WIDTH, MobileNetConfig
from mirada.layers.basic import Norm
from mirada.layers.loader import Loader
from mirada.layers.towers.convolution import DenseConv, DepthwiseConv

_EPS = 1e-6
_STEM_CHANNELS = 64

Transform = Callable[[Tensor], Tensor]
"""From one [height, width, channels] to another."""


class ConvNorm:
    """A convolution that is padded as in TensorFlow, then a norm, then perhaps GELU."""

    def __init__(self, convolution: DenseConv | DepthwiseConv, norm: Loader, channels: int, gelu: bool = False) -> None:
        self._convolution = convolution
        self._norm = Norm(norm, channels, _EPS)
        self._gelu = gelu

    def __call__(self, x: Tensor) -> Tensor:
        size = self._convolution.size
        if size > 1:
            down, across = (size - 1 - (side - 1) % self._convolution.stride for side in x.shape[:2])
            x = F.pad(x, (0, 0, across // 2, across - across // 2, down // 2, down - down // 2))
        x = self._norm(self._convolution(x))
        return F.gelu(x, approximate="tanh") if self._gelu else x


class MobileBlock:
    """Unless it halves the grid, and so starts a stage, the result of its transforms is added to its input."""

    def __init__(self, transforms: list[Transform], stride: int) -> None:
        self._transforms = transforms
        self._stride = stride

    def __call__(self, x: Tensor) -> Tensor:
        y = x
        for transform in self._transforms:
            y = transform(y)
        return y.add_(x) if self._stride == 1 else y


class MultiQueryAttention:
    """All heads share one key and one value, which may come from a coarser grid."""

    def __init__(self, loader: Loader, channels: int, heads: int, head_dim: int, kv_stride: int) -> None:
        self._ops = loader.ops
        self._head_dim = head_dim
        self._queries = DenseConv(loader, "query.proj", heads * head_dim, channels)
        self._out = DenseConv(loader, "output.proj", channels, heads * head_dim)
        self._keys = DenseConv(loader, "key.proj", head_dim, channels)
        self._values = DenseConv(loader, "value.proj", head_dim, channels)
        self._coarsen_keys = _coarsening(loader.at("key"), channels, kv_stride)
        self._coarsen_values = _coarsening(loader.at("value"), channels, kv_stride)

    def __call__(self, x: Tensor) -> Tensor:
        keys = self._keys(self._coarsen_keys(x)).view(-1, 1, self._head_dim)
        values = self._values(self._coarsen_values(x)).view(-1, 1, self._head_dim)
        queries = self._queries(x).flatten(0, 1)
        # `attention` wants a row of queries for each key. All see the same keys, so the rest become more heads.
        rows = len(queries)
        spare = -rows % len(keys)
        if spare:
            queries = F.pad(queries, (0, 0, 0, spare))
        folded = queries.view(len(keys), -1, self._head_dim)
        starts = torch.arange(2, dtype=torch.int32, device=x.device) * len(keys)
        attended = self._ops.attention(folded, keys, values, starts, self._head_dim**-0.5)
        return self._out(attended.reshape(rows + spare, -1)[:rows].unflatten(0, x.shape[:2]))


class EdgeResidual:
    """A kind of block that widens with a dense 3x3 convolution."""

    def load(self, loader: Loader, inputs: int, outputs: int, stride: int) -> list[Transform]:
        wide = 4 * inputs
        return [
            ConvNorm(DenseConv(loader, "conv_exp", wide, inputs, 3, stride), loader.at("bn1"), wide, gelu=True),
            ConvNorm(DenseConv(loader, "conv_pwl", outputs, wide), loader.at("bn2"), outputs),
        ]


@dataclass(frozen=True)
class InvertedResidual:
    """A kind of block that widens each place alone, with depthwise convolutions of these sizes before and after."""

    expansion: int
    before: int = 0
    after: int = 0
    """0 stands for none."""
    scaled: bool = True

    def load(self, loader: Loader, inputs: int, outputs: int, stride: int) -> list[Transform]:
        wide = self.expansion * inputs
        transforms: list[Transform] = []
        if self.before:
            transforms.append(_depthwise(loader.at("dw_start"), inputs, self.before, stride=1, gelu=False))
        transforms.append(_pointwise(loader.at("pw_exp"), wide, inputs, gelu=True))
        if self.after:
            transforms.append(_depthwise(loader.at("dw_mid"), wide, self.after, stride, gelu=True))
        transforms.append(_pointwise(loader.at("pw_proj"), outputs, wide, gelu=False))
        if self.scaled:
            transforms.append(_layer_scale(loader, outputs))
        return transforms


@dataclass(frozen=True)
class MobileAttention:
    """A kind of block that attends over the whole picture."""

    heads: int
    head_dim: int
    kv_stride: int

    def load(self, loader: Loader, inputs: int, outputs: int, stride: int) -> list[Transform]:
        attention = MultiQueryAttention(loader.at("attn"), inputs, self.heads, self.head_dim, self.kv_stride)
        return [Norm(loader.at("norm"), inputs, _EPS), attention, _layer_scale(loader, outputs)]


BlockKind = EdgeResidual | InvertedResidual | MobileAttention

_STAGE_CHANNELS = (128, 256, 640, 1280)
_STAGES: list[list[BlockKind]] = [
    [EdgeResidual()] * 3,
    [InvertedResidual(6, 3, 5), *[InvertedResidual(4, 5), InvertedResidual(4, 3)] * 2],
    [
        InvertedResidual(6, 5, 5),
        *[InvertedResidual(4, 5)] * 7,
        InvertedResidual(1),
        *(MobileAttention(12, 64, 2), InvertedResidual(2)) * 14,
    ],
    [InvertedResidual(6, 5, 5), *(MobileAttention(16, 96, 1), InvertedResidual(2)) * 19],
]


class MobileNet:
    def __init__(self, loader: Loader, config: MobileNetConfig) -> None:
        self._side = config.side
        widths = [_rounded(_STEM_CHANNELS * max(config.channel_multiplier, 1))]
        widths += [_rounded(channels * config.channel_multiplier) for channels in _STAGE_CHANNELS]
        stem = loader.at("conv_stem")
        biased = stem.has("conv.bias")  # The model has none, and only later conversions of it store zeros.
        convolution = DenseConv(stem, "conv", widths[0], inputs=3, size=3, stride=2, bias=biased)
        self._stem = ConvNorm(convolution, stem.at("bn"), widths[0], gelu=True)
        self._stages = [
            _load_stage(loader.at(f"blocks.{index}"), kinds, widths[index], widths[index + 1])
            for index, kinds in enumerate(_STAGES)
        ]
        fusion = InvertedResidual(2, scaled=False)
        self._fusion = fusion.load(loader.at("msfa.ffn"), widths[-2] + widths[-1], VISION_WIDTH, stride=1)
        self._norm = Norm(loader.at("msfa.norm"), VISION_WIDTH, _EPS)

    def __call__(self, pixels: Tensor) -> Generator[None, None, Tensor]:
        """[height, width, 3] -> [tokens, VISION_WIDTH]. The last two stages' outputs are fused on the finer grid."""
        x = finer = self._stem(pixels)
        for blocks in self._stages:
            finer = x
            for block in blocks:
                x = block(x)
                yield
        x = torch.cat([finer, _resized(x, F.interpolate, finer.shape[:2])], dim=2)
        for transform in self._fusion:
            x = transform(x)
        side = self._side
        height, width = x.shape[:2]
        if height % side or width % side:
            x = _resized(x, functools.partial(F.interpolate, mode="bilinear"), (side, side))
        else:
            x = _resized(x, F.avg_pool2d, (height // side, width // side))
        return self._norm(x.flatten(0, 1))


def _load_stage(loader: Loader, kinds: list[BlockKind], inputs: int, outputs: int) -> list[MobileBlock]:
    """Its first block halves the grid and changes the channels."""
    blocks = [MobileBlock(kinds[0].load(loader.at("0"), inputs, outputs, stride=2), stride=2)]
    for index, kind in enumerate(kinds[1:], start=1):
        blocks.append(MobileBlock(kind.load(loader.at(str(index)), outputs, outputs, stride=1), stride=1))
    return blocks


def _pointwise(loader: Loader, outputs: int, inputs: int, gelu: bool) -> ConvNorm:
    return ConvNorm(DenseConv(loader, "conv", outputs, inputs), loader.at("bn"), outputs, gelu)


def _depthwise(loader: Loader, channels: int, size: int, stride: int, gelu: bool) -> ConvNorm:
    return ConvNorm(DepthwiseConv(loader, "conv", channels, size, stride), loader.at("bn"), channels, gelu)


def _coarsening(loader: Loader, channels: int, stride: int) -> Transform:
    if stride == 1:
        return lambda x: x
    return ConvNorm(DepthwiseConv(loader, "down_conv", channels, 3, stride), loader.at("norm"), channels)


def _layer_scale(loader: Loader, channels: int) -> Transform:
    return loader.constant("layer_scale.gamma", channels).mul


def _resized(x: Tensor, resize: Callable[..., Tensor], size: tuple[int, ...]) -> Tensor:
    """Applies one of torch's functions for [batch, channels, height, width] to [height, width, channels]."""
    return resize(x[None].permute(0, 3, 1, 2), size)[0].permute(1, 2, 0).contiguous()


def _rounded(channels: float) -> int:
    """To the nearest multiple of 8, but never a tenth less."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest

"""MobileNet-V5, the 300M encoder. Its state is one picture's [height, width, channels].

Its matrices have no role, and so keep 16 bits: in bytes, 84 blocks leave an error of 6% on random weights.
"""

import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.families.gemma3n.config import VISION_WIDTH, MobileNetConfig
from mirada.families.gemma3n.convolution import Dense, Depthwise
from mirada.layers.basic import Norm
from mirada.layers.loader import Loader

EPS = 1e-6
STEM_CHANNELS = 64

Block = Callable[[Tensor], Tensor]


class Step:
    """A convolution that is padded as in TensorFlow, then a norm, then perhaps GELU."""

    def __init__(self, convolution: Dense | Depthwise, norm: Loader, channels: int, gelu: bool = False) -> None:
        self._convolution, self._norm, self._gelu = convolution, Norm(norm, channels, EPS), gelu

    def __call__(self, x: Tensor) -> Tensor:
        size, stride = self._convolution.size, self._convolution.stride
        if size > 1:
            down, across = (size - 1 - (side - 1) % stride for side in x.shape[:2])
            x = F.pad(x, (0, 0, across // 2, across - across // 2, down // 2, down - down // 2))
        x = self._norm(self._convolution(x))
        return F.gelu(x, approximate="tanh") if self._gelu else x


class Residual:
    """`steps` in turn. Unless it halves the grid, and so starts a stage, their result is added to its input."""

    def __init__(self, steps: list[Block], stride: int) -> None:
        self._steps, self._stride = steps, stride

    def __call__(self, x: Tensor) -> Tensor:
        y = functools.reduce(lambda state, step: step(state), self._steps, x)
        return y.add_(x) if self._stride == 1 else y


class Attention:
    """All heads share one key and one value, which may come from a coarser grid."""

    def __init__(self, loader: Loader, channels: int, heads: int, dim: int, kv_stride: int) -> None:
        self._ops, self._dim = loader.ops, dim
        self._queries = Dense(loader, "query.proj", heads * dim, channels)
        self._out = Dense(loader, "output.proj", channels, heads * dim)
        parts = [loader.at("key"), loader.at("value")]
        self._keys_and_values = [Dense(part, "proj", dim, channels) for part in parts]
        self._coarser = [
            Step(Depthwise(part, "down_conv", channels, 3, kv_stride), part.at("norm"), channels)
            for part in parts * (kv_stride > 1)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        sources = [step(x) for step in self._coarser] or [x, x]
        keys, values = (f(y).view(-1, 1, self._dim) for f, y in zip(self._keys_and_values, sources, strict=True))
        queries = self._queries(x).flatten(0, 1)
        # `attention` wants a row of queries for each key. All see the same keys, so the rest become more heads.
        rows, spare = len(queries), -len(queries) % len(keys)
        folded = (F.pad(queries, (0, 0, 0, spare)) if spare else queries).view(len(keys), -1, self._dim)
        starts = torch.arange(2, dtype=torch.int32, device=x.device) * len(keys)
        attended = self._ops.attention(folded, keys, values, starts, self._dim**-0.5)
        return self._out(attended.reshape(rows + spare, -1)[:rows].unflatten(0, x.shape[:2]))


class Fused:
    """A block that widens with a dense 3x3 convolution."""

    def build(self, loader: Loader, inputs: int, outputs: int, stride: int) -> list[Block]:
        return [
            Step(Dense(loader, "conv_exp", 4 * inputs, inputs, 3, stride), loader.at("bn1"), 4 * inputs, gelu=True),
            Step(Dense(loader, "conv_pwl", outputs, 4 * inputs), loader.at("bn2"), outputs),
        ]


@dataclass(frozen=True)
class Inverted:
    """A block that widens each place alone, with depthwise convolutions of these sizes before and after, or none."""

    expansion: int
    before: int = 0
    after: int = 0
    scaled: bool = True

    def build(self, loader: Loader, inputs: int, outputs: int, stride: int) -> list[Block]:
        def dense(name: str, outputs: int, inputs: int, gelu: bool) -> Step:
            return Step(Dense(loader.at(name), "conv", outputs, inputs), loader.at(f"{name}.bn"), outputs, gelu)

        def depthwise(name: str, channels: int, size: int, stride: int, gelu: bool) -> Step:
            convolution = Depthwise(loader.at(name), "conv", channels, size, stride)
            return Step(convolution, loader.at(f"{name}.bn"), channels, gelu)

        wide = self.expansion * inputs
        steps: list[Block] = [depthwise("dw_start", inputs, self.before, 1, False)] if self.before else []
        steps.append(dense("pw_exp", wide, inputs, True))
        if self.after:
            steps.append(depthwise("dw_mid", wide, self.after, stride, True))
        steps.append(dense("pw_proj", outputs, wide, False))
        return [*steps, _scale(loader, outputs)] if self.scaled else steps


@dataclass(frozen=True)
class Attending:
    heads: int
    dim: int
    kv_stride: int

    def build(self, loader: Loader, inputs: int, outputs: int, stride: int) -> list[Block]:
        attention = Attention(loader.at("attn"), inputs, self.heads, self.dim, self.kv_stride)
        return [Norm(loader.at("norm"), inputs, EPS), attention, _scale(loader, outputs)]


_STAGES: list[tuple[int, list[Fused | Inverted | Attending]]] = [
    (128, [Fused()] * 3),
    (256, [Inverted(6, 3, 5), Inverted(4, 5), Inverted(4, 3), Inverted(4, 5), Inverted(4, 3)]),
    (640, [Inverted(6, 5, 5), *[Inverted(4, 5)] * 7, Inverted(1), *(Attending(12, 64, 2), Inverted(2)) * 14]),
    (1280, [Inverted(6, 5, 5), *(Attending(16, 96, 1), Inverted(2)) * 19]),
]
"""Channels and blocks."""


class MobileNet:
    def __init__(self, loader: Loader, config: MobileNetConfig) -> None:
        self._side, stem = config.side, loader.at("conv_stem")
        widths = [_rounded(STEM_CHANNELS * max(config.channel_multiplier, 1))]
        widths += [_rounded(channels * config.channel_multiplier) for channels, _ in _STAGES]
        biased = stem.has("conv.bias")  # the model has none, and only later conversions of it store zeros
        self._stem = Step(Dense(stem, "conv", widths[0], 3, 3, 2, biased), stem.at("bn"), widths[0], gelu=True)
        self._stages = [list(_stage(loader, index, *widths[index : index + 2])) for index in range(len(_STAGES))]
        self._fuse = Inverted(2, scaled=False).build(loader.at("msfa.ffn"), sum(widths[-2:]), VISION_WIDTH, 1)
        self._norm = Norm(loader.at("msfa.norm"), VISION_WIDTH, EPS)

    def __call__(self, pixels: Tensor) -> Generator[None, None, Tensor]:
        """[height, width, 3] -> [tokens, VISION_WIDTH]"""
        x = finer = self._stem(pixels)
        for blocks in self._stages:
            finer = x
            for block in blocks:
                x = block(x)
                yield
        x = torch.cat([finer, _resized(x, F.interpolate, finer.shape[:2])], dim=2)
        for step in self._fuse:
            x = step(x)
        side, (height, width) = self._side, x.shape[:2]
        if height % side or width % side:
            x = _resized(x, functools.partial(F.interpolate, mode="bilinear"), (side, side))
        else:
            x = _resized(x, F.avg_pool2d, (height // side, width // side))
        return self._norm(x.flatten(0, 1))


def _stage(loader: Loader, index: int, inputs: int, outputs: int) -> Iterator[Residual]:
    for place, kind in enumerate(_STAGES[index][1]):
        own, stride = loader.at(f"blocks.{index}.{place}"), 1 if place else 2
        yield Residual(kind.build(own, outputs if place else inputs, outputs, stride), stride)


def _scale(loader: Loader, channels: int) -> Block:
    return loader.constant("layer_scale.gamma", channels).mul


def _resized(x: Tensor, resize: Callable[..., Tensor], size: tuple[int, ...]) -> Tensor:
    return resize(x[None].permute(0, 3, 1, 2), size)[0].permute(1, 2, 0).contiguous()


def _rounded(channels: float) -> int:
    """To the nearest multiple of 8, but never a tenth less."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels)

"""The audio encoder: two convolutions that each halve time, then Conformer blocks that look only backward."""

import math
from collections.abc import Generator

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.families.gemma3n.config import ConformerConfig
from mirada.families.gemma3n.convolution import Dense
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import MlpConfig
from mirada.layers.loader import Loader

EPS = 1e-6  # the config's own applies only around the depthwise convolution


class Halving:
    """[frames, bands, channels] -> half of each. A frame is normalised by all the frames up to it."""

    def __init__(self, loader: Loader, outputs: int, inputs: int, eps: float) -> None:
        self._convolution, self._eps = Dense(loader, "conv", outputs, inputs, size=3, stride=2), eps
        self._gain = loader.constant("norm.weight", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        y = self._convolution(F.pad(x, (0, 0, 1, 1, 0, 2))).float()
        counts = torch.arange(1, len(y) + 1, device=y.device).view(-1, 1, 1) * y[0].numel()

        def running_mean(values: Tensor) -> Tensor:
            return values.sum((1, 2), keepdim=True).cumsum(0) / counts

        y -= running_mean(y)
        y *= (running_mean(y.square()) + self._eps).rsqrt()
        return y.mul_(self._gain).relu_().to(x.dtype)


class Attention:
    """Its logits are capped and have a term for the distance, which no operation offers. The span is short."""

    def __init__(self, loader: Loader, config: ConformerConfig) -> None:
        self._config, ops, width, dim = config, loader.ops, config.width, config.width // config.heads
        names = ("q_proj", "k_proj", "v_proj")
        self._qkv = Linear(ops, [loader.projection(name, width, width, bias=False) for name in names])
        gains = F.softplus(loader.tensor("per_dim_scale", dim).float()) / (math.sqrt(dim) * math.log(2))
        self._gains = gains.to(ops.device)
        rates = (torch.arange(width // 2) * (-math.log(1e4) / max(width // 2 - 1, 1))).exp()
        angles = torch.arange(config.span)[:, None] * rates
        project = Linear.load(loader.with_role(None), "relative_position_embedding.pos_proj", width, width, bias=False)
        self._by_age = project(ops.constant(torch.cat([angles.sin(), angles.cos()], 1))).float().unflatten(1, (-1, dim))

    def __call__(self, x: Tensor) -> Tensor:
        frames, heads, cap = len(x), self._config.heads, self._config.logit_cap
        queries, keys, values = self._qkv(x).float().view(frames, 3, heads, -1).unbind(1)
        queries, ages = queries * self._gains, range(min(self._config.span, frames))
        logits = queries.new_full((len(ages), frames, heads), -torch.inf)
        for age in ages:
            scores = (keys[: frames - age] + self._by_age[age]).mul_(queries[age:]).sum(2)
            logits[age, age:] = (scores / cap).tanh() * cap
        weights, attended = logits.softmax(0)[..., None], torch.zeros_like(queries)
        for age in ages:
            attended[age:].addcmul_(weights[age, age:], values[: frames - age])
        return attended.flatten(1).to(x.dtype)


class FeedForward:
    def __init__(self, loader: Loader, config: ConformerConfig) -> None:
        names = {"up": "ffw_layer_1", "down": "ffw_layer_2"}
        self.mlp = Mlp(
            loader, MlpConfig(hidden=4 * config.width, activation="silu", bias=False, gate=None, **names), config.width
        )
        self.before, self.after = (Norm(loader.at(f"{side}_layer_norm"), config.width, EPS) for side in ("pre", "post"))


class Block:
    def __init__(self, loader: Loader, config: ConformerConfig) -> None:
        self._residual_weight, self._clip = config.residual_weight, min(config.clip, torch.finfo(loader.ops.dtype).max)
        self._first, self._last = (FeedForward(loader.at(f"ffw_layer_{end}"), config) for end in ("start", "end"))
        attention, local, width = loader.at("attention"), loader.at("lconv1d"), config.width
        self._before_attention = Norm(attention.at("pre_attn_norm"), width, EPS)
        self._attention = Attention(attention.at("attn"), config)
        self._attention_out = Linear.load(attention, "post", width, width, bias=False)
        self._after_attention = Norm(attention.at("post_norm"), width, EPS)
        self._before_local = Norm(local.at("pre_layer_norm"), width, config.eps)
        self._local_in = Linear.load(local, "linear_start", 2 * width, width, bias=False)
        taps = local.tensor("depthwise_conv1d.weight", width, 1, config.kernel)
        self._taps = loader.ops.constant(taps[:, 0].T.flip(0))  # by age
        self._local_norm = Norm(local.at("conv_norm"), width, config.eps)
        self._local_out = Linear.load(local, "linear_end", width, width, bias=False)
        self._norm = Norm(loader.at("norm"), width, EPS)

    def __call__(self, x: Tensor) -> Tensor:
        """[frames, width] -> the same. It overwrites x."""
        self._feed(self._first, x)
        attended = self._attention_out(self._attention(self._before_attention(self._clipped(x))))
        x += self._after_attention(self._clipped(attended))
        gated = F.glu(self._local_in(self._before_local(x)))
        mixed = torch.zeros_like(gated, dtype=torch.float32)
        for age, tap in enumerate(self._taps[: len(x)]):
            mixed[age:].addcmul_(gated[: len(x) - age], tap)
        self._local_out(F.silu(self._local_norm(self._clipped(mixed).to(x.dtype))), add_to=x)
        self._feed(self._last, x)
        return self._norm(self._clipped(x))

    def _feed(self, part: FeedForward, x: Tensor) -> None:
        x.add_(part.after(self._clipped(part.mlp(part.before(self._clipped(x))))), alpha=self._residual_weight)

    def _clipped(self, x: Tensor) -> Tensor:
        return x.clamp(-self._clip, self._clip)


class Conformer:
    def __init__(self, loader: Loader, config: ConformerConfig) -> None:
        self._reduction, front = config.reduction, loader.at("subsample_conv_projection")
        first, second = config.channels
        self._first = Halving(front.at("conv_0"), first, 1, config.channel_eps)
        self._second = Halving(front.at("conv_1"), second, first, config.channel_eps)
        inputs = second * math.ceil(config.bands / 4)
        self._project = Linear.load(front, "input_proj_linear", config.width, inputs, bias=False)
        blocks = loader.with_role("tower").at("conformer")
        self._blocks = [Block(blocks.at(str(index)), config) for index in range(config.layers)]

    def __call__(self, features: Tensor) -> Generator[None, None, Tensor]:
        """[frames, bands] -> [frames / 4 / reduction, width]"""
        x = self._project(self._second(self._first(features[..., None])).flatten(1))
        for block in self._blocks:
            yield
            x = block(x)
        return x[:: self._reduction].contiguous()

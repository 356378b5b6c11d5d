"""A mixture of experts, in place of a decoder layer's MLP."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from mirada.layers.basic import Linear
from mirada.layers.config import ExpertsConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Expert, Projection


class MixtureOfExperts:
    def __init__(self, loader: Loader, config: ExpertsConfig, width: int) -> None:
        self._ops, self._config = loader.ops, config
        self._router = Linear.load(loader.with_role(None), "gate", config.count, width, bias=False)
        read = _fused if loader.has("experts.gate_up_proj") else _separate
        self._experts = loader.ops.pack_experts(_Counted(read(loader.at("experts"), config, width), config.count))

    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor:
        routing = self._ops.route(self._router(x), self._config.per_token, self._config.renormalise)
        return self._ops.experts(x, self._experts, self._config.activation, routing, add_to)


@dataclass(frozen=True)
class _Counted:
    """Lets a back end make room for all experts before it has read them."""

    experts: Iterator[Expert]
    count: int

    def __iter__(self) -> Iterator[Expert]:
        return self.experts

    def __len__(self) -> int:
        return self.count


def _separate(loader: Loader, config: ExpertsConfig, width: int) -> Iterator[Expert]:
    for index in range(config.count):
        yield Expert(
            loader.projection(f"{index}.gate_proj", config.hidden, width, bias=False),
            loader.projection(f"{index}.up_proj", config.hidden, width, bias=False),
            loader.projection(f"{index}.down_proj", width, config.hidden, bias=False),
        )


def _fused(loader: Loader, config: ExpertsConfig, width: int) -> Iterator[Expert]:
    """All experts in two tensors. Published files have [experts, inputs, outputs], and files saved today the
    transposes under the same names. Either tensor can be square, but not both."""
    count, hidden = config.count, config.hidden
    shapes = {"gate_up_proj": (2 * hidden, width), "down_proj": (width, hidden)}
    transposed = all(loader.shape(name) == (count, *shape[::-1]) for name, shape in shapes.items())
    stacks = [loader.stack(name, count, *(shape[::-1] if transposed else shape)) for name, shape in shapes.items()]
    for gate_up, down in zip(*stacks, strict=True):
        gate_up, down = (gate_up.t(), down.t()) if transposed else (gate_up, down)
        yield Expert(Projection(gate_up[:hidden]), Projection(gate_up[hidden:]), Projection(down))

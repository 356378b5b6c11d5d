"""The towers' linear maps, which may clamp their inputs and outputs to bounds that the checkpoint stores."""

from torch import Tensor

from mirada.layers.basic import Linear
from mirada.layers.loader import Loader
from mirada.ops.activation import Activation
from mirada.ops.interface import Bounds

_MADE_UP_BOUNDS = Bounds(-100.0, 100.0, -100.0, 100.0)


class ClampedLinear:
    def __init__(self, loader: Loader, outputs: int, inputs: int, clamped: bool, order: Tensor | None = None) -> None:
        """`order`, [outputs], rearranges the outputs."""
        self._ops = loader.ops
        projection = loader.projection("linear", outputs, inputs, bias=False)
        self._linear = Linear(loader.ops, [projection if order is None else projection.rows(order)])
        self._bounds = _read_bounds(loader) if clamped else Bounds()

    def __call__(self, x: Tensor, activation: Activation | None = None, multiply_into: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs], as `Ops.clamped_linear`."""
        if self._linear.is_adapted:
            return self._ops.clamped_product(x, self._linear, self._bounds, activation, multiply_into)
        return self._ops.clamped_linear(x, self._linear.matrix, self._bounds, activation, multiply_into)


def _read_bounds(loader: Loader) -> Bounds:
    bounds = [loader.tensor(name) for name in Bounds._fields]
    # Random weights would give bounds in any order, and a tower that is left out has no values.
    if not loader.has("input_min") or bounds[0].is_meta:
        return _MADE_UP_BOUNDS
    return Bounds(*map(float, bounds))

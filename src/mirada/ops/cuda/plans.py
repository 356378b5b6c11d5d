"""Chooses how a product is computed: by cuBLAS, or in FP8 by a Triton kernel with a tile that suits its shape."""

import torch
from torch import Tensor

from mirada.ops.cuda.kernels.products import ProductPlan
from mirada.ops.cuda.kernels.tiles import EXACT_TILE, Tile

FULL_CARD = 128  # With fewer tiles than this, the inputs are split among programs too.
LEAST_STEPS = 4  # Each of those programs gets at least so many.


def plan_for(x: Tensor, weight: Tensor) -> ProductPlan | None:
    """x is [rows, inputs], and `weight` is [outputs, inputs]. None stands for cuBLAS."""
    if weight.dtype == x.dtype:
        return None
    return _split(_fp8_tile(len(x), x.dtype, weight.dtype), len(x), *weight.shape)


def _fp8_tile(rows: int, dtype: torch.dtype, stored: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return EXACT_TILE
    if rows <= 32:
        return Tile(16, 32, 128, 2, 5)
    if rows <= 256:
        return Tile(64, 64, 128, 4, 3)
    return Tile(64, 128, 64 if stored == torch.uint8 else 128, 4, 3)


def _split(tile: Tile, rows: int, outputs: int, inputs: int) -> ProductPlan:
    tiles = -(-rows // tile.rows) * -(-outputs // tile.outputs)
    steps = -(-inputs // tile.inputs)
    runs = 1
    while runs < 8 and tiles * runs < FULL_CARD and steps >= 2 * runs * LEAST_STEPS:
        runs *= 2
    return ProductPlan(tile, runs)

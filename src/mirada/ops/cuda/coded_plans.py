"""Chooses how a product with weights of 4 or 8 bits is computed."""

import torch
from torch import Tensor

from mirada.ops.cuda.kernels.coded import WORDS, Codes
from mirada.ops.cuda.kernels.products import ProductPlan
from mirada.ops.cuda.kernels.tiles import EXACT_TILE, Tile

MOST_ROWS = 128  # With more, the kernel would widen each weight so often that once for cuBLAS is faster.
OUTPUTS_PER_ROW = 64  # But a vocabulary is too large to widen for a few hundred rows.
ENOUGH_PROGRAMS = 256  # A program's widening and its multiplying take turns, so each processor needs several.


def coded_plan(x: Tensor, codes: Codes) -> ProductPlan | None:
    """x is [rows, inputs]. None stands for widening the matrix, and cuBLAS."""
    rows = len(x)
    outputs = codes.shape[0]
    step = 16 // codes.bits * WORDS
    if rows == 1:
        return ProductPlan(Tile(1, 8 if outputs > 4096 else 4, 8 * step, 2, 1))
    if rows > MOST_ROWS and outputs <= OUTPUTS_PER_ROW * rows:
        return None
    if x.dtype == torch.float32:
        tile = EXACT_TILE
    elif rows <= 32:
        tile = Tile(16, 64, step, 4, 4)
    else:
        tile = Tile(64, 64, step, 4, 2)
    tiles = -(-rows // tile.rows) * -(-outputs // tile.outputs)
    runs = 1
    # Splitting the inputs costs another kernel, which pays only when most of the card would be idle.
    while tiles < ENOUGH_PROGRAMS // 2 and tiles * runs < ENOUGH_PROGRAMS and 4 * runs * step <= codes.inputs:
        runs *= 2
    return ProductPlan(tile, min(runs, 8))

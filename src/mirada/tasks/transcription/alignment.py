"""When each token is spoken: the path through the alignment heads' attention that never goes back in time."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from mirada.core.step import Halves

MEDIAN_WIDTH = 7
# These pairs, each put in order in turn, leave the median of seven values in the middle.
_MEDIAN_NETWORK = (
    *((0, 5), (0, 3), (1, 6), (2, 4), (0, 1), (3, 5), (2, 6)),
    *((2, 3), (3, 6), (4, 5), (1, 4), (1, 3), (3, 4)),
)
LEAST_SPREAD = 1e-30


@torch.inference_mode()
def first_rows(queries: Halves, keys: Halves, heard: int) -> list[int]:
    """For each token, the row of the context at which it starts. Only the first `heard` rows hold sound.

    `queries` are [tokens, heads, dim], and `keys` [context rows, heads, dim].
    """
    total = torch.zeros(len(queries), heard)
    # One head at a time fits in the processor's cache.
    for head in range(keys.shape[1]):
        scaled = torch.from_numpy(queries[:, head]).float() * keys.shape[2] ** -0.5
        scores = scaled @ torch.from_numpy(keys[:, head]).float().T
        weights = scores.softmax(dim=1)[:, :heard]
        # Each row of the context is to choose among the tokens, however little attention it gets in all.
        centred = weights - weights.mean(dim=0)
        spread = centred.square().mean(dim=0).clamp(min=LEAST_SPREAD).sqrt()
        total += _median_filtered(centred / spread)
    return _best_path(total.double().numpy())


def _median_filtered(x: Tensor) -> Tensor:
    """Along the rows of the context, for [tokens, rows]. Sorting each neighbourhood would take 20 times as long."""
    reach = MEDIAN_WIDTH // 2
    if x.shape[1] <= reach:
        return x
    values = list(functional.pad(x, (reach, reach), "reflect").unfold(1, x.shape[1], 1).unbind(1))
    for low, high in _MEDIAN_NETWORK:
        values[low], values[high] = torch.minimum(values[low], values[high]), torch.maximum(values[low], values[high])
    return values[reach]


def _best_path(gains: npt.NDArray[np.float64]) -> list[int]:
    """Dynamic time warping through [tokens, rows], from one corner to the other. Returns each token's first row."""
    # A token that runs from row a to row b gains sums[b] - sums[a] + gains[a], so a running maximum finds the best a.
    sums = gains.cumsum(axis=1)
    entries = gains - sums
    entries[0, 1:] = -np.inf
    comes_diagonally = np.zeros(gains.shape, bool)
    for token in range(1, len(gains)):
        best = np.maximum.accumulate(entries[token - 1]) + sums[token - 1]
        comes_diagonally[token, 1:] = best[:-1] > best[1:]
        entries[token, 0] += best[0]
        entries[token, 1:] += np.maximum(best[:-1], best[1:])

    firsts = []
    last = gains.shape[1] - 1
    for token in reversed(range(len(gains))):
        firsts.append(int(entries[token, : last + 1].argmax()))
        last = firsts[-1] - int(comes_diagonally[token, firsts[-1]])
    return firsts[::-1]

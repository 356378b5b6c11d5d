"""Runs windows of sound through a tower whose blocks attend within a window."""

from collections.abc import Callable, Generator, Sequence

import torch
from torch import Tensor

from mirada.core.media import Unit
from mirada.families.parts.towers import upload, whole_units
from mirada.layers.towers.tower import Tower
from mirada.ops.interface import Ops

Embed = Callable[[Tensor, int], Tensor]
"""From a window's features [frames, bands] and its number of tokens, its rows [rows, width]."""
Project = Callable[[Sequence[Tensor]], Tensor]
"""From each window's last state [rows, width], all their tokens [tokens, outputs]."""


def encode_windows(
    ops: Ops, units: Sequence[Unit], embed: Embed, tower: Tower, project: Project
) -> Generator[None, None, Tensor]:
    rows = []
    for unit in units:
        rows.append(embed(ops.constant(upload(ops, unit)), unit.tokens))
        yield
    lengths = [len(window) for window in rows]
    patches = whole_units(ops, lengths)
    [tokens] = yield from tower.run(torch.cat(rows), patches, lambda x: project(x.split(lengths)))
    return tokens

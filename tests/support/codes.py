"""Random matrices of codes, in the layouts that files have."""

import math
from typing import NamedTuple

import torch

from mirada.checkpoint.formats.codes import Coded


class Layout(NamedTuple):
    bits: int
    group: int
    """0 for a whole row."""
    offsets: bool = False
    units: bool = False
    ordered: bool = False

    def random(self, outputs, inputs):
        """The weights have a size of about 1 / sqrt(inputs). Some scales are zero, and without offsets half are
        negative."""
        group = self.group or inputs
        shape = (outputs, math.ceil(inputs / group))
        codes = torch.randint(1 << self.bits, (outputs, inputs), dtype=torch.uint8)
        scales = torch.randint(0, 64, shape) if self.offsets else torch.randint(-128, 128, shape)
        offsets = torch.randint(20, 64, shape)
        units = 0.5 + torch.rand(outputs, math.ceil(inputs / 256), 2)
        units *= torch.tensor([2.0**-self.bits, -0.5]) / (16 * math.sqrt(inputs))
        own = units[:, torch.arange(shape[1]) * group // 256]
        if not self.units:
            own = own * (0.5 + torch.rand(own.shape))
        return Coded(
            codes,
            scales * own[..., 0],
            offsets * own[..., 1] if self.offsets else None,
            self.bits,
            group,
            units[..., : 1 + self.offsets] if self.units else None,
            torch.randperm(inputs) if self.ordered else None,
        )


LAYOUTS = {
    "Q4_0": Layout(4, 32),
    "Q4_K": Layout(4, 32, offsets=True, units=True),
    "Q5_0": Layout(5, 32),
    "Q5_K": Layout(5, 32, offsets=True, units=True),
    "Q6_K": Layout(6, 16, units=True),
    "Q8_0": Layout(8, 32),
    "Q3_K": Layout(4, 16, units=True),
    "awq": Layout(4, 128, offsets=True),
    "awq-96": Layout(4, 96, offsets=True),
    "gptq-ordered": Layout(4, 64, offsets=True, ordered=True),
    "w8a8": Layout(8, 0),
    "w8-offsets": Layout(8, 128, offsets=True),
    "w6-offsets": Layout(6, 32, offsets=True),
    "nvfp4": Layout(5, 16),
}


def plain_values(coded):
    """In float64, a weight at a time."""
    columns = torch.arange(coded.shape[1])
    scales = coded.scales.double()[:, columns // coded.group]
    offsets = -scales * 2 ** (coded.bits - 1) if coded.offsets is None else coded.offsets[:, columns // coded.group]
    values = torch.empty(coded.shape, dtype=torch.float64)
    values[:, columns if coded.order is None else coded.order] = offsets + scales * coded.codes
    return values

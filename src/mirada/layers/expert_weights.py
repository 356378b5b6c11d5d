"""Reads experts from a checkpoint, one at a time, whether each has tensors of its own or all are stacked."""

import functools
from collections.abc import Callable, Iterator

from mirada.layers.config import ExpertsConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Expert, Projection

ExpertReader = Callable[[list[int]], Iterator[Expert]]
"""Reads the experts that have these numbers."""


def read_experts(loader: Loader, config: ExpertsConfig, width: int, first: int = 0) -> ExpertReader:
    """Where each expert has tensors of its own, their names count from `first`."""
    # Expert parallelism keeps each expert whole, and tensor parallelism divides its hidden channels.
    channels = slice(0, config.hidden) if loader.place.hold_experts else loader.share(config.hidden)
    if loader.has("gate_up_proj"):
        return functools.partial(_read_stacked, loader, config, width, channels)
    return functools.partial(_read_separate, loader, config, width, channels, first)


def _read_separate(
    loader: Loader, config: ExpertsConfig, width: int, channels: slice, first: int, wanted: list[int]
) -> Iterator[Expert]:
    others = set(range(config.count)).difference(wanted)
    loader.skip(*(str(first + index) for index in others))
    for index in wanted:
        expert = loader.at(str(first + index))
        yield Expert(
            expert.projection("gate_proj", config.hidden, width, bias=False, rows=channels),
            expert.projection("up_proj", config.hidden, width, bias=False, rows=channels),
            expert.projection("down_proj", width, config.hidden, bias=False, columns=channels),
        )


def _read_stacked(
    loader: Loader, config: ExpertsConfig, width: int, channels: slice, wanted: list[int]
) -> Iterator[Expert]:
    """All experts are in two tensors. Published files have [experts, inputs, outputs], and files saved today have the
    transposes under the same names. Either tensor can be square, but not both."""
    shapes = {"gate_up_proj": (2 * config.hidden, width), "down_proj": (width, config.hidden)}
    transposed = all(loader.shape(name) == (config.count, *shape[::-1]) for name, shape in shapes.items())

    def read(name: str, index: int, rows: slice, columns: slice) -> Projection:
        outputs, inputs = shapes[name]
        if transposed:
            matrix = loader.part(name, (config.count, inputs, outputs), columns, rows, index)
        else:
            matrix = loader.part(name, (config.count, outputs, inputs), rows, columns, index)
        return Projection(matrix.t() if transposed else matrix)

    whole = slice(0, width)
    after_gate = slice(config.hidden + channels.start, config.hidden + channels.stop)
    for index in wanted:
        yield Expert(
            read("gate_up_proj", index, channels, whole),
            read("gate_up_proj", index, after_gate, whole),
            read("down_proj", index, whole, channels),
        )

"""Gives each media token of a prompt its row of a unit's output, and every token its position."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt

from mirada.core.errors import RequestError
from mirada.core.media import MediaPlan, Placement, Unit
from mirada.core.prompt import Positions, Prompt
from mirada.families.base import Layout, PlacedItem
from mirada.prompt.media.items import ItemUnits

Indices = npt.NDArray[np.int64]

_PRUNED = -1


def with_placements(
    prompt: Prompt, layout: Layout, media_ids: Sequence[int], plans: Sequence[MediaPlan], loaded: Sequence[ItemUnits]
) -> Prompt:
    """`prompt` and `plans` are from before pruning, and the result is from after it."""
    indices = _token_indices(prompt.token_ids, layout, media_ids, plans) if plans else []
    placed = []
    for plan, item, own in zip(plans, loaded, indices, strict=True):
        placed.append(PlacedItem(plan, _place(item.units, own)))
    positions = layout.positions(len(prompt.token_ids), placed)
    prompt = dataclasses.replace(prompt, positions=positions)
    if any(len(item.dropped) for item in loaded):
        prompt, indices = _pruned(prompt, loaded, indices)
        placements = _in_order(_place(item.units, own) for item, own in zip(loaded, indices, strict=True))
    else:
        placements = _in_order(item.placements for item in placed)
    return dataclasses.replace(prompt, placements=placements, spans=_spans(layout.span_tokens, plans, indices))


def _spans(most_tokens: int, plans: Sequence[MediaPlan], indices: Sequence[Indices]) -> tuple[range, ...]:
    """Each run of an image's or a video's tokens, in a model where those see each other."""
    spans = []
    for plan, own in zip(plans, indices, strict=True):
        if not most_tokens or plan.type == "audio":
            continue
        kept = np.sort(own[own != _PRUNED])
        for run in np.split(kept, np.flatnonzero(np.diff(kept) != 1) + 1):
            if len(run) > most_tokens:
                raise RequestError(f"an image or a frame has {len(run)} tokens; this model takes at most {most_tokens}")
            if len(run):
                spans.append(range(int(run[0]), int(run[-1]) + 1))
    return tuple(spans)


def _token_indices(
    token_ids: list[int], layout: Layout, media_ids: Sequence[int], plans: Sequence[MediaPlan]
) -> list[Indices]:
    """For each item, [plan.tokens]: the index in the prompt of the token that each row of its units fills."""
    ids = np.fromiter(token_ids, np.int64, len(token_ids))
    # There are only a few media ids, and for those this is several times as quick as np.isin.
    remaining = np.flatnonzero((ids == np.array(media_ids, np.int64)[:, None]).any(axis=0))
    indices = []
    for plan in plans:
        own = remaining[: plan.tokens]
        remaining = remaining[plan.tokens :]
        order = layout.token_order(plan)
        indices.append(own if order is None else own[order])
    return indices


def _pruned(prompt: Prompt, loaded: Sequence[ItemUnits], indices: Sequence[Indices]) -> tuple[Prompt, list[Indices]]:
    """The shorter prompt, and `indices` into that. The tokens that stay keep the positions that they had."""
    kept = np.ones(len(prompt.token_ids), bool)
    for item, own in zip(loaded, indices, strict=True):
        kept[own[item.dropped]] = False
    new_index = np.where(kept, np.cumsum(kept) - 1, _PRUNED)
    token_ids = np.array(prompt.token_ids)[kept].tolist()
    dropped = len(prompt.token_ids) - len(token_ids)
    positions = Positions(prompt.positions.prompt[:, kept], prompt.positions.offset + dropped)
    return dataclasses.replace(prompt, token_ids=token_ids, positions=positions), [new_index[own] for own in indices]


def _place(units: Sequence[Unit], indices: Indices) -> list[Placement]:
    """A placement for each run of consecutive tokens. `indices` is [rows of all the units], and may hold `_PRUNED`."""
    placements = []
    first_row = 0
    for unit in units:
        own = indices[first_row : first_row + unit.tokens]
        ends_run = (np.diff(own) != 1) | (own[:-1] == _PRUNED)
        bounds = [0, *(np.flatnonzero(ends_run) + 1).tolist(), unit.tokens]
        for start, end in itertools.pairwise(bounds):
            if own[start] != _PRUNED:
                placements.append(Placement(int(own[start]), end - start, unit, start))
        first_row += unit.tokens
    return placements


def _in_order(of_each_item: Iterable[Sequence[Placement]]) -> tuple[Placement, ...]:
    return tuple(sorted(itertools.chain.from_iterable(of_each_item), key=lambda placement: placement.start))

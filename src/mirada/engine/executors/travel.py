"""A step as it is sent to workers: with no more than they read, and in plain values, which pickle fastest."""

import operator
import pickle
from collections import Counter
from typing import Any, NamedTuple, cast

import numpy as np

from mirada.core.media import NO_PIXELS, Encoded, Placement, Unit
from mirada.core.sampling import SamplingParams
from mirada.core.step import Chunk, Context, Draw, Step


class _Params(NamedTuple):
    """What the sampler reads of `SamplingParams`."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    logprobs: int | None
    logit_bias: dict[int, float] | None
    allowed_token_ids: list[int] | None
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


_params_of = operator.attrgetter(*_Params._fields)


def pack(step: Step, last_stage: bool = True) -> bytes:
    """The stages before the last neither draw nor score."""
    chunks = [
        (
            chunk.sequence,
            chunk.start,
            chunk.token_ids,
            chunk.blocks,
            chunk.side_blocks,
            chunk.following,
            chunk.placements and tuple(_placement(placement, chunk) for placement in chunk.placements),
            list(map(_packed_draw, chunk.draws)) if last_stage else [],
            (chunk.scored, chunk.scored_ids, chunk.alternatives) if last_stage and chunk.scored else None,
        )
        for chunk in step.chunks
    ]
    positions = np.concatenate([chunk.positions for chunk in step.chunks], axis=1) if chunks else None
    contexts = [Context(_unit(context.unit, context.unit.encoded), context.blocks) for context in step.contexts]
    return pickle.dumps((chunks, positions, contexts, step.least_chance, step.halved), pickle.HIGHEST_PROTOCOL)


def unpack(parcel: bytes) -> Step:
    chunks, positions, contexts, least_chance, halved = pickle.loads(parcel)
    step, row = Step([], contexts, least_chance, halved=halved), 0
    for sequence, start, ids, blocks, side_blocks, following, placements, draws, scoring in chunks:
        own, row = positions[:, row : row + len(ids)], row + len(ids)
        draws, (scored, scored_ids, count) = [_unpacked_draw(*draw) for draw in draws], scoring or (range(0), [], 0)
        chunk = Chunk(
            sequence, start, ids, own, blocks, placements, draws[0] if draws else None, scored, scored_ids, count
        )
        chunk.side_blocks, chunk.later, chunk.following = side_blocks, draws[1:], following
        step.chunks.append(chunk)
    return step


def _packed_draw(draw: Draw) -> tuple[Any, ...]:
    params = draw.params
    seen = draw.seen if params.repetition_penalty != 1 else None
    generated = draw.generated if params.frequency_penalty or params.presence_penalty else None
    return _params_of(params), draw.uniform, seen, generated, draw.banned, draw.mask, draw.pooled_from, draw.final


def _unpacked_draw(params: Any, uniform: float, seen: Any, generated: Any, *rest: Any) -> Draw:
    return Draw(cast(SamplingParams, _Params._make(params)), uniform, seen or set(), generated or Counter(), *rest)


def _placement(placement: Placement, chunk: Chunk) -> Placement:
    """Of an output that comes with the prompt, only the chunk's rows, and one more for a draft head."""
    if not (encoded := placement.unit.encoded):
        return placement._replace(unit=_unit(placement.unit, None))
    start, end = max(placement.start, chunk.start), min(placement.end, chunk.end + 1)
    first = placement.offset + start - placement.start
    embeddings, *additions = (part[first : first + end - start] for part in encoded.parts)
    return Placement(start, end - start, _unit(placement.unit, Encoded(embeddings, tuple(additions))))


def _unit(unit: Unit, encoded: Encoded | None) -> Unit:
    return Unit(NO_PIXELS, unit.tokens, encoded=encoded, known_key=unit.key)

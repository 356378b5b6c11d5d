"""A step as it is sent to workers: with no more than they read, so that its size follows its tokens."""

import copy
import dataclasses
from collections import Counter

from mirada.core.media import NO_PIXELS, Encoded, Placement, Unit
from mirada.core.sampling import SamplingParams
from mirada.core.step import Chunk, Context, Draw, Step

_PLAIN = SamplingParams()
_FOR_SAMPLING = vars(_PLAIN).keys() - {"structured_outputs", "repetition_detection", "stop", "bad_words"}


def packed(step: Step) -> Step:
    chunks = [
        dataclasses.replace(
            chunk,
            placements=tuple(_placement(placement, chunk) for placement in chunk.placements),
            draw=chunk.draw and _draw(chunk.draw),
            later=list(map(_draw, chunk.later)),
        )
        for chunk in step.chunks
    ]
    contexts = [Context(_unit(context.unit, context.unit.encoded), context.blocks) for context in step.contexts]
    return Step(chunks, contexts, step.least_chance, halved=step.halved)


def without_draws(step: Step) -> Step:
    """For the stages before the last."""
    chunks = [dataclasses.replace(chunk, draw=None, later=[], scored=range(0), scored_ids=[]) for chunk in step.chunks]
    return dataclasses.replace(step, chunks=chunks)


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


def _draw(draw: Draw) -> Draw:
    params = copy.copy(_PLAIN)  # a worker could not import a subclass from the user's script
    vars(params).update({name: getattr(draw.params, name) for name in _FOR_SAMPLING})
    seen = draw.seen if params.repetition_penalty != 1 else set()
    generated = draw.generated if params.frequency_penalty or params.presence_penalty else Counter()
    return dataclasses.replace(draw, params=params, seen=seen, generated=generated)

"""A step as it is sent to workers: with no more than they read, and in plain values, which pickle fastest."""

import operator
import pickle
from collections import Counter
from typing import Any, NamedTuple, cast

from mirada.core.media import NO_PIXELS, Encoded, Placement, Unit
from mirada.core.sampling import SamplingParams
from mirada.core.step import Chunk, Context, SampleSpec, Step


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


def pack_step(step: Step, last_stage: bool = True) -> bytes:
    """The stages before the last neither sample nor score."""
    chunks = [_packed_chunk(chunk, last_stage) for chunk in step.chunks]
    contexts = [Context(_unit(context.unit, context.unit.encoded), context.blocks) for context in step.contexts]
    return pickle.dumps((chunks, contexts, step.least_chance, step.halved, step.adapter_loads), pickle.HIGHEST_PROTOCOL)


def unpack_step(packed: bytes) -> Step:
    chunks, contexts, least_chance, halved, adapter_loads = pickle.loads(packed)
    unpacked = [_unpacked_chunk(*chunk) for chunk in chunks]
    return Step(unpacked, contexts, least_chance, halved=halved, adapter_loads=adapter_loads)


def _packed_chunk(chunk: Chunk, last_stage: bool) -> tuple[Any, ...]:
    """The fields of `Chunk`, in their order."""
    return (
        chunk.sequence,
        chunk.start,
        chunk.token_ids,
        chunk.tables,
        [_packed_sample(sample) for sample in chunk.samples] if last_stage else [],
        chunk.position_offset,
        chunk.positions,
        chunk.placements and tuple(_placement(placement, chunk) for placement in chunk.placements),
        chunk.scoring if last_stage else None,
        chunk.following,
        chunk.spans,
        chunk.is_predicted,
        chunk.adapter_slot,
        chunk.aligns,
    )


def _unpacked_chunk(sequence: int, start: int, token_ids: Any, tables: Any, samples: Any, *rest: Any) -> Chunk:
    return Chunk(sequence, start, token_ids, tables, [_unpacked_sample(*sample) for sample in samples], *rest)


def _packed_sample(sample: SampleSpec) -> tuple[Any, ...]:
    """The fields of `SampleSpec`, in their order."""
    params = sample.params
    return (
        _params_of(params),
        sample.uniform,
        sample.seen if params.repetition_penalty != 1 else None,
        sample.generated if params.frequency_penalty or params.presence_penalty else None,
        sample.banned,
        sample.mask,
        sample.pooled_from,
        sample.final,
    )


def _unpacked_sample(params: Any, uniform: float, seen: Any, generated: Any, *rest: Any) -> SampleSpec:
    read_params = cast(SamplingParams, _Params._make(params))
    return SampleSpec(read_params, uniform, seen or set(), generated or Counter(), *rest)


def _placement(placement: Placement, chunk: Chunk) -> Placement:
    """Of an output that comes with the prompt, it keeps only the chunk's rows, and one more for a draft head."""
    encoded = placement.unit.encoded
    if not encoded:
        return placement._replace(unit=_unit(placement.unit, None))
    start = max(placement.start, chunk.start)
    end = min(placement.end, chunk.end + 1)
    first = placement.offset + start - placement.start
    embeddings, *additions = (part[first : first + end - start] for part in encoded.parts)
    return Placement(start, end - start, _unit(placement.unit, Encoded(embeddings, tuple(additions))))


def _unit(unit: Unit, encoded: Encoded | None) -> Unit:
    return Unit(NO_PIXELS, unit.tokens, encoded=encoded, known_key=unit.key)

"""What a sequence's earlier tokens rule out for its next one: bad words, repeats, an early end, and its constraint."""

import itertools
from collections import Counter

from mirada.core.step import Chunk, SampleSpec
from mirada.scheduler.sequence import Constraint, Sequence


def restrict_samples(sequence: Sequence, chunk: Chunk) -> None:
    """Completes the chunk's samples, once all tokens before it are in."""
    if sequence.constraint or sequence.bad_words or sequence.ngram_ban or sequence.params.min_tokens:
        _restrict(sequence, chunk.samples[0], [], sequence.constraint)
    if len(chunk.samples) > 1:
        _restrict_after_drafts(sequence, chunk)


def _restrict_after_drafts(sequence: Sequence, chunk: Chunk) -> None:
    """Each sample supposes that the drafts before it are right."""
    params = sequence.params
    constraint = sequence.constraint.fork() if sequence.constraint else None
    for count, (previous, sample) in enumerate(itertools.pairwise(chunk.samples), 1):
        drafts = chunk.drafts[:count]
        if constraint and not _goes_on(sequence, constraint, previous, drafts[-1]):
            previous.final = True
            return
        if params.repetition_penalty != 1:
            sample.seen = sequence.seen.union(drafts)
        if params.frequency_penalty or params.presence_penalty:
            sample.generated = sequence.generated + Counter(drafts)
        _restrict(sequence, sample, drafts, constraint)


def _goes_on(sequence: Sequence, constraint: Constraint, sample: SampleSpec, draft: int) -> bool:
    """Whether the constraint allows the draft and a token after it. If it allows the draft, it is advanced."""
    is_allowed = sample.mask is not None and (sample.mask[draft // 8] >> (draft % 8)) & 1
    if not is_allowed or draft in sequence.end_tokens:
        return False
    constraint.advance(draft)
    return not (constraint.complete or constraint.failure)


def _restrict(sequence: Sequence, sample: SampleSpec, drafts: list[int], constraint: Constraint | None) -> None:
    generated = len(sequence.tokens) + len(drafts) - sequence.prompt_length
    for *start, last in sequence.bad_words:
        if not start or (len(start) <= generated and _ends_with(sequence.tokens, drafts, start)):
            sample.banned.append(last)
    if sequence.ngram_ban:
        sample.banned += sequence.ngram_ban.banned_after(drafts)
    if generated < sequence.params.min_tokens:
        sample.banned += sequence.end_tokens
    if constraint:
        sample.mask = constraint.mask()
        sample.pooled_from = constraint.pooled_from


def _ends_with(tokens: list[int], drafts: list[int], ending: list[int]) -> bool:
    latest = tokens[-len(ending) :] + drafts
    return latest[-len(ending) :] == ending

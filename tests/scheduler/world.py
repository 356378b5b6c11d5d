"""Drives the scheduler with a runner that holds, in place of keys and values, what they were computed from."""

import dataclasses
import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest

from mirada.core.media import Placement, Unit
from mirada.core.prompt import Positions, Prompt
from mirada.core.sampling import SamplingParams
from mirada.core.step import AWAITED, ChunkResult, StepResult
from mirada.scheduler.budgets import Budgets, GroupBudget
from mirada.scheduler.caches.cross import CrossCache
from mirada.scheduler.caches.full import FullCache
from mirada.scheduler.caches.recurrent import NO_STATE, RecurrentCache, states_left
from mirada.scheduler.caches.sliding import SlidingCache, blocks_per_sequence
from mirada.scheduler.drafting import Drafting, most_samples
from mirada.scheduler.prediction import Draft
from mirada.scheduler.scheduler import Scheduler
from mirada.scheduler.sequence import Sequence

MEDIA, BROKEN = 9, 255  # the media token, and the pixel that cannot be encoded


def unit(pixel, tokens):
    return Unit(np.full((1, 1, 1, 3), pixel, np.uint8), tokens)


def identity(unit):
    return int(unit.data.flat[0]), unit.tokens


def prompt_of(pieces, salt=None, stride=1):
    """A piece is a list of tokens or a unit. A unit of over four tokens is interrupted by text."""
    ids, placements = [], []
    for piece in pieces:
        if isinstance(piece, list):
            ids += piece
            continue
        for offset in range(0, piece.tokens, 4):
            ids += [0] * (offset > 0)
            placements.append(Placement(len(ids), min(4, piece.tokens - offset), piece, offset))
            ids += [MEDIA] * placements[-1].length
    positions = Positions(np.arange(len(ids), dtype=np.float32)[None] * stride, (stride - 1) * len(ids))
    return Prompt(ids, positions, tuple(placements), cache_salt=salt)


def with_spans(prompt):
    """Each run of media tokens sees itself whole, so neighbouring units form one span."""
    spans = []
    for placement in prompt.placements:
        start = spans.pop().start if spans and spans[-1].stop == placement.start else placement.start
        spans.append(range(start, placement.end))
    return dataclasses.replace(prompt, spans=tuple(spans))


def media_seen(rows, spans, at):
    """The row of media at this token, and in a span the later ones too."""
    end = next((span.stop for span in spans if at in span), at + 1)
    return tuple(rows.get(index, 0) for index in range(at, end))


def media_rows(placements):
    return {p.start + row: (identity(p.unit), p.offset + row) for p in placements for row in range(p.length)}


def positions_of(chunk):
    if chunk.positions is None:
        return [index + chunk.position_offset for index in range(chunk.start, chunk.end)]
    return chunk.positions[0]


def units_of(prompt):
    return [prompt.context] if prompt.context else [placement.unit for placement in prompt.placements]


def root_of(prompt):
    """Numbers only, whose hashes are the same in every process."""
    return bool(prompt.cache_salt), identity(prompt.context) if prompt.context else 0


class Job:
    """A request, with what each of its KV slots must hold: a digest of all that comes before and at it."""

    pooled_from = None

    def __init__(self, number, prompt, answer_length, priority=0, scored=False, foreseen=True):
        """Unless its end is `foreseen`, the scheduler hears of it only after the last token, as with a stop token."""
        params = SamplingParams(prompt_logprobs=0 if scored else None)
        self.sequence = Sequence(number, prompt, params, random.Random(number), priority)
        self.prompt_length = len(prompt.token_ids)
        self.length = self.prompt_length + answer_length
        self.sequence.max_length = self.length + (not foreseen)
        self.sequence.constraint = self
        self.heard = 0
        self.tokens, self.states, self.scored, self.draws = list(prompt.token_ids), [], [], []
        self.broken = any(identity(unit)[0] == BROKEN for unit in units_of(prompt))
        self.outcome = None
        rows, state = media_rows(prompt.placements), root_of(prompt)
        for at in range(self.sequence.max_length - 1):
            position = prompt.positions.prompt[0, at] if at < self.prompt_length else at + prompt.positions.offset
            state = hash((state, self.tokens[at], float(position), media_seen(rows, prompt.spans, at)))
            self.states.append(state)
            if at + 1 == len(self.tokens):
                self.tokens.append(state % 3)

    def advance(self, token):
        self.heard += 1

    def mask(self):
        return self.heard


class Guesses(Drafting):
    """Mostly right. A wrong one is 7, which no job draws."""

    def __init__(self, world):
        super().__init__(most=5, balance=1)
        self.world, self.needs_every_token = world, world.rng.random() < 0.5

    def propose(self, sequence, least_chance):
        coming, rng = self.world.jobs[sequence.id].tokens[len(sequence.tokens) :], self.world.rng
        return [token if rng.random() < 0.8 else 7 for token in (coming + [7] * 5)[: rng.randrange(6)]]

    def forget(self, sequence):
        pass


class Foresight:
    """A job's prediction. It is mostly right, as `Guesses` are."""

    def __init__(self, job, rng):
        self.job, self.rng = job, rng

    @property
    def is_of_use(self):
        return self.rng.random() < 0.5

    def drafts(self):
        coming = self.job.tokens[len(self.job.sequence.tokens) :] + [7] * 9
        return (Draft(token if self.rng.random() < 0.8 else 7, 1.0) for token in coming[: self.rng.randrange(10)])


class World:
    predicted_share = 0

    def __init__(self, budgets, rng, ahead=False, drafting=False):
        self.ahead, self.in_flight, self.drawn = ahead, None, {}
        self.budgets, self.rng = budgets, rng
        self.scheduler = Scheduler(budgets, Guesses(self) if drafting else None)
        self.jobs, self.numbers, self.seen = {}, itertools.count(), Counter()
        self.kv, self.encoded, self.encoding, self.steps_left = {}, {}, [], 0
        self.side_kv, self.pipeline = {}, []
        side = budgets.caches[-1].kind
        self.window = side.window if isinstance(side, SlidingCache) else 0
        self.window_ran_short = False
        if self.window:
            self.watch_window(self.scheduler.caches.groups[1])
        self.asked = []
        self.is_recurrent = isinstance(side, RecurrentCache)
        self.context_blocks = side.encoder_rows // budgets.block_size

    def watch_window(self, group):
        """The scheduler would answer a lack of these blocks with a pre-emption, and so hide it."""
        reserve = group.reserve

        def watched(sequence, end):
            reached = reserve(sequence, end)
            self.window_ran_short |= reached < end
            return reached

        group.reserve = watched

    def add(self, prompt, answer_length, **options):
        job = Job(next(self.numbers), prompt, answer_length, **options)
        self.jobs[job.sequence.id] = job
        if self.predicted_share and self.rng.random() < self.predicted_share:
            job.sequence.prediction = Foresight(job, self.rng)
        if self.scheduler.drafting or job.sequence.prediction:
            job.sequence.constraint = None
        self.scheduler.add(job.sequence)
        return job

    def end(self, job, outcome):
        job.outcome = outcome
        self.seen[outcome] += 1
        self.scheduler.remove(self.jobs.pop(job.sequence.id).sequence)

    def step(self, fails=False):
        step, earlier = self.scheduler.schedule(), self.in_flight
        assert step.chunks or step.encode or earlier or self.pipeline or not self.jobs, "idle while requests wait"
        self.check_accounts(step)
        result = StepResult([])
        self.encode(step, result)
        if fails:
            self.spoil(step)
        else:
            self.decode(step, result)
        for sequence, _ in self.scheduler.update_encoder(result):
            assert self.jobs[sequence.id].broken
            self.end(self.jobs[sequence.id], "failed")
        if earlier:
            self.take_in(*earlier)
        if fails:
            self.in_flight = None
            self.seen["taken back"] += bool(self.scheduler.take_back(step))
            return
        self.scheduler.restrict(step)
        for chunk in step.chunks:
            if chunk.samples and chunk.sequence in self.jobs and self.jobs[chunk.sequence].sequence.constraint:
                heard = chunk.samples[0].mask
                assert heard == chunk.end - self.jobs[chunk.sequence].prompt_length, "a stale constraint"
        if self.budgets.batches > 1:
            self.pipeline += [(step, result)] if step.chunks else []
            self.seen["full pipeline"] += len(self.pipeline) == self.budgets.batches
            if self.pipeline and (not step.chunks or len(self.pipeline) == self.budgets.batches):
                self.take_in(*self.pipeline.pop(0))
            return
        ahead = self.ahead and not (step.least_chance or self.scheduler.needs_tokens)
        self.in_flight = (step, result) if step.chunks and ahead and self.rng.random() < 0.9 else None
        if not self.in_flight:
            self.take_in(step, result)

    def take_in(self, step, result):
        self.scheduler.advance(step, result.chunks)
        for job in [job for job in self.jobs.values() if len(job.sequence.tokens) >= job.length]:
            assert job.sequence.tokens == job.tokens[: len(job.sequence.tokens)]
            assert not job.broken
            wanted = job.sequence.params.prompt_logprobs is not None
            assert job.scored == list(range(1, job.prompt_length)) * wanted
            numbers = random.Random(job.sequence.id)
            draws = job.sequence.length - job.prompt_length
            assert job.draws == [numbers.random() for _ in range(draws)]
            self.seen["discarded"] += job.sequence.length - job.length
            assert job.sequence.cached_tokens < job.prompt_length
            self.seen["prefix hit"] += job.sequence.cached_tokens > 0
            self.end(job, "finished")

    def check_accounts(self, step):
        budgets, scheduler = self.budgets, self.scheduler
        assert sum(len(chunk.token_ids) for chunk in step.chunks) <= budgets.most_rows
        assert sum(len(chunk.samples) for chunk in step.chunks) <= most_samples(budgets)
        assert len(step.encode) == 1 or sum(u.tokens for u in step.encode) <= budgets.encoder_step_tokens
        assert len(scheduler.running) <= budgets.sequences
        assert sorted(s.id for s in scheduler.running + scheduler.waiting) == sorted(self.jobs)
        assert not any(sequence.tables for sequence in scheduler.waiting)
        full, side = scheduler.caches.groups[0], scheduler.caches.groups[-1]
        owners = Counter(block for sequence in scheduler.running for block in sequence.tables[0])
        assert set(owners) <= set(range(budgets.caches[0].blocks))
        assert full.pool.available == budgets.caches[0].blocks - len(owners)
        for sequence in scheduler.running:
            unfinished = sequence.tables[0][sequence.computed // budgets.block_size :]
            assert all(owners[block] == 1 for block in unfinished), "a block that is still to be written is shared"
        if self.context_blocks:
            owners = Counter(block for sequence in scheduler.running for block in sequence.tables[1])
            assert set(owners) <= set(range(budgets.caches[1].blocks))
            assert side.pool.available == budgets.caches[1].blocks - len(owners)
            assert all(count == 1 for count in owners.values())
        if self.window:
            # A pipeline may hold the drafts of several steps, and then a stream waits or is pre-empted.
            assert not self.window_ran_short or (self.predicted_share and budgets.batches > 1)
            held = {sequence: side.held_blocks(sequence) for sequence in scheduler.running}
            assert side.pool.available == budgets.caches[1].blocks - len(set().union(*held.values()))
            most = (self.window + budgets.most_rows) / budgets.block_size + 2
            assert all(len(blocks) <= most for blocks in held.values()), "more than the window is kept"

    def encode(self, step, result):
        for key in step.evict:
            del self.encoded[key]
            self.seen["evicted"] += 1
        assert self.scheduler.encoder.bytes == sum(self.encoded.values())
        if self.scheduler.encoder.bytes > self.budgets.encoder_cache_bytes:
            assert set(self.encoded) <= {u.key for s in self.scheduler.running for u in units_of(s.prompt)}
        if step.encode != self.encoding:
            self.encoding, self.steps_left = step.encode, self.rng.choice([1, 1, 2, 5])
        self.steps_left -= 1
        if self.steps_left == 0:
            for each in self.encoding:
                assert each.key not in self.encoded, "encoded twice"
                if identity(each)[0] == BROKEN:
                    result.failed[each.key] = "broken"
                else:
                    self.encoded[each.key] = result.encoded[each.key] = each.tokens
            self.encoding = []

    def spoil(self, step):
        """A step that fails may have written anything to all that it was to write."""
        size = self.budgets.block_size
        for chunk in step.chunks:
            job = self.jobs[chunk.sequence]
            if chunk.end - chunk.num_drafts >= job.length:  # The step before ends it, so this sample is never put back.
                job.draws += [sample.uniform for sample in chunk.samples]
            for at in range(chunk.start, chunk.end):
                self.kv[chunk.tables[0][at // size], at % size] = "spoilt"
            if self.is_recurrent:
                self.side_kv |= {block: "spoilt" for _, block in states_left(chunk.tables[1])}

    def decode(self, step, result):
        """As in a layer, all rows are stored before any attends."""
        size, drawn, self.drawn = self.budgets.block_size, self.drawn, {}
        for context in step.contexts:
            assert context.unit.key in self.encoded
            self.side_kv |= {(block, at): identity(context.unit) for block in context.blocks for at in range(size)}
        for chunk in step.chunks:
            job, rows = self.jobs[chunk.sequence], media_rows(chunk.placements)
            assert all(p.unit.key in self.encoded and p.unit.key not in result.encoded for p in chunk.placements)
            assert all(span.stop <= chunk.end for span in chunk.spans), "a span is cut"
            self.seen["began in a span"] += any(span.start < chunk.start for span in chunk.spans)
            state = job.states[chunk.start - 1] if chunk.start else root_of(job.sequence.prompt)
            for at, token, position in zip(itertools.count(chunk.start), chunk.token_ids, positions_of(chunk)):
                if token == AWAITED:
                    token = drawn[chunk.sequence]
                    self.seen["awaited" if len(chunk.token_ids) == 1 else "awaited after a pre-emption"] += 1
                state = hash((state, token, float(position), media_seen(rows, chunk.spans, at)))
                self.kv[chunk.tables[0][at // size], at % size] = state
                if self.window:
                    self.side_kv[chunk.tables[1][at // size], at % size] = state
        if self.is_recurrent:
            self.recur(step)
        for chunk in step.chunks:
            job = self.jobs[chunk.sequence]
            end = chunk.end - chunk.num_drafts + [*chunk.drafts, 7].index(7)  # the rows from there on are rejected
            self.seen += Counter(accepted=chunk.num_drafts - chunk.end + end, rejected=chunk.end - end)
            assert chunk.following in (None, job.tokens[chunk.end] if not chunk.samples else None)
            read = [self.kv.get((chunk.tables[0][at // size], at % size)) for at in range(end)]
            assert read == job.states[:end], "attends to a wrong, stale or unwritten slot"
            if self.window:
                seen = range(max(0, chunk.start + 1 - self.window), end)
                assert all(self.side_kv.get((chunk.tables[1][at // size], at % size)) == read[at] for at in seen)
            if context := job.sequence.prompt.context:
                beside = [self.side_kv[block, at] for block in chunk.tables[1] for at in range(size)]
                assert beside == [identity(context)] * size * self.context_blocks
            scored, scored_ids, _ = chunk.scoring or ((), [], 0)
            assert all(chunk.start <= at - 1 < chunk.end for at in scored)
            assert scored_ids == [job.tokens[at] for at in scored]
            job.scored += scored
            draws = chunk.samples[: len(chunk.samples) - chunk.end + end]
            job.draws += [draw.uniform for draw in draws]
            if chunk.samples:
                self.drawn[chunk.sequence] = read[-1] % 3
            result.chunks.append(
                ChunkResult([state % 3 for state in read[end - len(draws) :]], [], [{} for _ in scored])
            )

    def recur(self, step):
        """The chunks run side by side, so none may use a state that another writes."""
        size = self.budgets.block_size
        writers = {}
        for chunk in step.chunks:
            left = dict(states_left(chunk.tables[1]))
            assert set(left) <= set(range(chunk.start, chunk.end))
            assert chunk.end - 1 in left
            for block in left.values():
                assert block in range(self.budgets.caches[1].blocks)
                assert block not in writers, "a state is written twice"
                writers[block] = chunk.sequence
        for chunk in step.chunks:
            source = chunk.tables[1][0]
            assert writers.get(source, chunk.sequence) == chunk.sequence, "a state is read while another writes it"
            if chunk.start:
                assert self.side_kv[source] == self.jobs[chunk.sequence].states[chunk.start - 1], "a wrong state"
            else:
                assert source == NO_STATE
            for at, block in states_left(chunk.tables[1]):
                self.side_kv[block] = self.kv[chunk.tables[0][at // size], at % size]


def budgets_of(blocks=64, **changes):
    usual = Budgets(
        caches=(GroupBudget(FullCache(1, 1), blocks),),
        block_size=4,
        max_model_len=1 << 20,
        sequences=8,
        step_tokens=8,
        tokens_beside_streams=64,
        encoder_step_tokens=4,
        encoder_cache_bytes=100,
        prefix_caching=True,
    )
    return dataclasses.replace(usual, **changes)


def with_group(budgets, kind, blocks):
    return dataclasses.replace(budgets, caches=(*budgets.caches, GroupBudget(kind, blocks)))


def random_world(rng, ahead, kind="full", drafting=False, batches=1, spans=False):
    budgets = budgets_of(
        span_tokens=20 if spans else 0,
        batches=batches,
        blocks=rng.choice([6, 9, 14, 40]),
        block_size=rng.choice([2, 4]),
        sequences=rng.choice([1, 3, 8]),
        step_tokens=rng.choice([1, 2, 5, 16, 64]),
        tokens_beside_streams=rng.choice([1, 3, 64]),
        encoder_step_tokens=rng.choice([1, 4, 12]),
        encoder_cache_bytes=rng.choice([0, 6, 100]),
        prefix_caching=rng.random() < 0.8,
    )
    if kind == "sliding":
        window, size = rng.choice([1, 3, 4, 9]), budgets.block_size
        count = rng.choice([1, 2, 8]) * blocks_per_sequence(window, size) + math.ceil(budgets.most_rows / size)
        budgets = with_group(budgets, SlidingCache(1, 1, window), count)
    elif kind == "cross":
        budgets = with_group(budgets, CrossCache(1, 1, 2 * budgets.block_size), 2 * rng.choice([1, 2, 8]))
    elif kind == "recurrent":
        budgets = with_group(budgets, RecurrentCache(1, 1, 1), rng.choice([1, 2, 4, 7, 12, 30, 60, 60]))
    return World(budgets, rng, ahead, drafting)


def add_random(world, priority):
    """Few tokens and units, so that prompts often begin alike, or differ only in media, positions or salt."""
    rng, room = world.rng, world.budgets.kv_cache_tokens
    texts = [[1], [1, 2, 1, 2], [2] * 7, [rng.randrange(3) for _ in range(3)]]
    units = [unit(1, 4), unit(2, 4), unit(3, 1), unit(4, 7), unit(rng.choice([BROKEN, 5, 6, 7]), 2)]
    while True:
        pieces = rng.choices(texts + units, k=rng.randint(1, 5))
        if world.is_recurrent and world.asked and rng.random() < 0.6:
            # A snapshot seldom lies where two prompts happen to part, so many prompts go on from a recent one.
            pieces = rng.choice(world.asked[-3:]) + pieces[: rng.randrange(2)]
        prompt = prompt_of(pieces, rng.choice([None, None, None, "salt"]), rng.choice([1, 1, 1, 2]))
        if world.budgets.span_tokens:
            prompt = with_spans(prompt)
        if world.context_blocks:
            prompt = dataclasses.replace(prompt, placements=(), context=rng.choice(units))
        if len(prompt.token_ids) <= room:
            world.asked.append(pieces)
            answer = min(rng.randint(1, 14), room + 1 - len(prompt.token_ids))
            foreseen = len(prompt.token_ids) + answer > room or rng.random() < 0.5
            return world.add(prompt, answer, priority=priority, scored=rng.random() < 0.2, foreseen=foreseen)


def run_until(world, done, before_step=lambda: None, limit=5000):
    for _ in range(limit):
        if done():
            return
        before_step()
        world.step()
    pytest.fail(f"a request starves, with {world.budgets}")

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
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.drafting import Drafting
from mirada.scheduler.scheduler import Scheduler
from mirada.scheduler.sequence import Sequence
from mirada.scheduler.window import blocks_per_sequence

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


def media_rows(placements):
    return {p.start + row: (identity(p.unit), p.offset + row) for p in placements for row in range(p.length)}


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
        self.sequence.longest = self.length + (not foreseen)
        self.sequence.constraint = self
        self.heard = 0
        self.tokens, self.states, self.scored, self.draws = list(prompt.token_ids), [], [], []
        self.broken = any(identity(unit)[0] == BROKEN for unit in units_of(prompt))
        self.outcome = None
        rows, state = media_rows(prompt.placements), root_of(prompt)
        for at in range(self.sequence.longest - 1):
            position = prompt.positions.prompt[0, at] if at < self.prompt_length else at + prompt.positions.offset
            state = hash((state, self.tokens[at], float(position), rows.get(at, 0)))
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


class World:
    def __init__(self, budgets, rng, ahead=False, drafting=False):
        self.ahead, self.in_flight, self.drawn = ahead, None, {}
        self.budgets, self.rng = budgets, rng
        self.scheduler = Scheduler(budgets, Guesses(self) if drafting else None)
        self.jobs, self.numbers, self.seen = {}, itertools.count(), Counter()
        self.kv, self.encoded, self.encoding, self.steps_left = {}, {}, [], 0
        self.window_kv, self.pipeline = {}, []

    def add(self, prompt, answer_length, **options):
        job = Job(next(self.numbers), prompt, answer_length, **options)
        self.jobs[job.sequence.id] = job
        if self.scheduler.drafting:
            job.sequence.constraint = None
        self.scheduler.add(job.sequence)
        return job

    def end(self, job, outcome):
        job.outcome = outcome
        self.seen[outcome] += 1
        self.scheduler.remove(self.jobs.pop(job.sequence.id).sequence)

    def step(self):
        step, earlier = self.scheduler.schedule(), self.in_flight
        assert step.chunks or step.encode or earlier or self.pipeline or not self.jobs, "idle while requests wait"
        self.check_accounts(step)
        result = StepResult([])
        self.encode(step, result)
        self.decode(step, result)
        for sequence, _ in self.scheduler.update_encoder(result):
            assert self.jobs[sequence.id].broken
            self.end(self.jobs[sequence.id], "failed")
        if earlier:
            self.take_in(*earlier)
        self.scheduler.restrict(step)
        for chunk in step.chunks:
            if chunk.draw and chunk.sequence in self.jobs and not self.scheduler.drafting:
                assert chunk.draw.mask == chunk.end - self.jobs[chunk.sequence].prompt_length, "a stale constraint"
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
        assert sum(len(chunk.token_ids) for chunk in step.chunks) <= budgets.step_tokens
        assert len(step.encode) == 1 or sum(u.tokens for u in step.encode) <= budgets.encoder_step_tokens
        assert len(scheduler.running) <= budgets.sequences
        assert sorted(s.id for s in scheduler.running + scheduler.waiting) == sorted(self.jobs)
        assert not any(sequence.blocks for sequence in scheduler.waiting)
        owners = Counter(block for sequence in scheduler.running for block in sequence.blocks + sequence.context_blocks)
        assert set(owners) <= set(range(budgets.blocks))
        assert scheduler.pool.available == budgets.blocks - len(owners)
        for sequence in scheduler.running:
            unfinished = sequence.blocks[sequence.computed // budgets.block_size :]
            assert all(owners[block] == 1 for block in unfinished), "a block that is still to be written is shared"
            assert all(owners[block] == 1 for block in sequence.context_blocks)
        if budgets.window:
            held = {sequence: sequence.window_blocks[sequence.window_start :] for sequence in scheduler.running}
            assert scheduler.windows.pool.available == budgets.window_blocks - len(set().union(*held.values()))
            most = (budgets.window + budgets.step_tokens) / budgets.block_size + 2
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

    def decode(self, step, result):
        """As in a layer, all rows are stored before any attends."""
        size, drawn, self.drawn = self.budgets.block_size, self.drawn, {}
        for context in step.contexts:
            assert context.unit.key in self.encoded
            self.kv |= {(block, at): identity(context.unit) for block in context.blocks for at in range(size)}
        for chunk in step.chunks:
            job, rows = self.jobs[chunk.sequence], media_rows(chunk.placements)
            assert all(p.unit.key in self.encoded and p.unit.key not in result.encoded for p in chunk.placements)
            state = job.states[chunk.start - 1] if chunk.start else root_of(job.sequence.prompt)
            for at, token, position in zip(itertools.count(chunk.start), chunk.token_ids, chunk.positions[0]):
                if token == AWAITED:
                    token = drawn[chunk.sequence]
                    self.seen["awaited" if len(chunk.token_ids) == 1 else "awaited after a pre-emption"] += 1
                state = hash((state, token, float(position), rows.get(at, 0)))
                self.kv[chunk.blocks[at // size], at % size] = state
                if self.budgets.window:
                    self.window_kv[chunk.side_blocks[at // size], at % size] = state
        for chunk in step.chunks:
            job = self.jobs[chunk.sequence]
            end = chunk.end - len(chunk.later) + [*chunk.drafts, 7].index(7)  # the rows from there on are rejected
            self.seen += Counter(accepted=len(chunk.later) - chunk.end + end, rejected=chunk.end - end)
            assert chunk.following in (None, job.tokens[chunk.end] if not chunk.draw else None)
            read = [self.kv.get((chunk.blocks[at // size], at % size)) for at in range(end)]
            assert read == job.states[:end], "attends to a wrong, stale or unwritten slot"
            if self.budgets.window:
                seen = range(max(0, chunk.start + 1 - self.budgets.window), end)
                assert all(self.window_kv.get((chunk.side_blocks[at // size], at % size)) == read[at] for at in seen)
            if context := job.sequence.prompt.context:
                beside = [self.kv[block, at] for block in chunk.side_blocks for at in range(size)]
                assert beside == [identity(context)] * size * self.budgets.context_blocks
            assert all(chunk.start <= at - 1 < chunk.end for at in chunk.scored)
            assert chunk.scored_ids == [job.tokens[at] for at in chunk.scored]
            job.scored += chunk.scored
            draws = chunk.draws[: len(chunk.draws) - chunk.end + end]
            job.draws += [draw.uniform for draw in draws]
            if chunk.draw:
                self.drawn[chunk.sequence] = read[-1] % 3
            result.chunks.append(
                ChunkResult([state % 3 for state in read[end - len(draws) :]], [], [{} for _ in chunk.scored])
            )


def budgets_of(**changes):
    usual = {"blocks": 64, "block_size": 4, "sequences": 8, "step_tokens": 8, "encoder_step_tokens": 4}
    return Budgets(
        **usual | {"encoder_cache_bytes": 100, "prefix_caching": True, "tokens_beside_streams": 64} | changes
    )


def random_world(rng, ahead, kind="full", drafting=False, batches=1):
    budgets = Budgets(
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
        count = rng.choice([1, 2, 8]) * blocks_per_sequence(window, size) + math.ceil(budgets.step_tokens / size)
        budgets = dataclasses.replace(budgets, window=window, window_blocks=count)
    elif kind == "cross":
        budgets = dataclasses.replace(budgets, context_blocks=2)
    return World(budgets, rng, ahead, drafting)


def add_random(world, priority):
    """Few tokens and units, so that prompts often begin alike, or differ only in media, positions or salt."""
    rng, room = world.rng, world.budgets.longest
    texts = [[1], [1, 2, 1, 2], [2] * 7, [rng.randrange(3) for _ in range(3)]]
    units = [unit(1, 4), unit(2, 4), unit(3, 1), unit(4, 7), unit(rng.choice([BROKEN, 5, 6, 7]), 2)]
    while True:
        pieces = rng.choices(texts + units, k=rng.randint(1, 5))
        prompt = prompt_of(pieces, rng.choice([None, None, None, "salt"]), rng.choice([1, 1, 1, 2]))
        if world.budgets.context_blocks:
            prompt = dataclasses.replace(prompt, placements=(), context=rng.choice(units))
        if len(prompt.token_ids) <= room:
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


@pytest.mark.parametrize(
    ("ahead", "drafting", "batches"), [(False, False, 1), (True, False, 1), (True, True, 1), (False, False, 3)]
)
@pytest.mark.parametrize("kind", ["full", "sliding", "cross"])
def test_random_traffic(ahead, kind, drafting, batches):
    seen = Counter()
    for seed in range(150 if kind == "full" and not drafting else 50):
        rng = random.Random(seed)
        world = random_world(rng, ahead, kind, drafting, batches)
        for _ in range(60):
            for _ in range(rng.choice([0, 0, 0, 0, 0, 1, 3])):
                add_random(world, priority=rng.choice([0, 0, 0, -1, 1]))
            if world.jobs and rng.random() < 0.05:
                world.end(rng.choice(list(world.jobs.values())), "aborted")
            if rng.random() < 0.04:
                rng.choice([world.scheduler.forget_prefixes, world.scheduler.encoder.forget_all])()
            world.step()
        run_until(world, lambda world=world: not world.jobs)
        world.step()
        pool = world.scheduler.pool
        assert sorted(pool.allocate() for _ in range(pool.available)) == list(range(pool.total)), seed
        assert not world.encoding
        seen += world.seen + Counter(preempted=world.scheduler.preemptions)
    # The traffic reaches every path.
    assert all(seen[event] > 20 for event in ("finished", "failed", "aborted", "preempted", "prefix hit", "evicted"))
    assert (min(seen["accepted"], seen["rejected"]) > 20) == drafting
    assert (seen["full pipeline"] > 20) == (batches > 1)
    if kind == "full" and not drafting:
        assert all(bool(seen[event]) == ahead for event in ("awaited", "awaited after a pre-emption", "discarded"))


@pytest.mark.parametrize("later", ["anything", "one token", "one new unit"])
def test_later_arrivals_starve_nobody(later):
    for seed in range(60):
        kind, batches = ["full", "full", "sliding"][seed % 3], 3 if seed % 4 == 0 else 1
        world = random_world(random.Random(seed), seed % 2, kind, batches=batches)

        def arrive(world=world):
            while len(world.scheduler.waiting) < 4:
                if later == "anything":
                    add_random(world, priority=0)
                else:  # these count as decoding from the start
                    world.add(prompt_of([[1] if later == "one token" else unit(world.rng.randrange(10, 250), 1)]), 2)

        early = [add_random(world, priority=0) for _ in range(3)]
        run_until(world, lambda early=early: all(job.outcome for job in early), arrive, limit=1000)


def test_decoding_goes_on_beside_an_earlier_long_prompt():
    world = World(budgets_of(), random.Random(0))
    long = world.add(prompt_of([unit(1, 4), [2] * 100]), 1)
    stream = world.add(prompt_of([[1, 1]]), 5)
    run_until(world, lambda: stream.outcome, limit=6)
    assert not long.outcome


def test_requests_that_arrive_together_compute_their_prefix_and_media_once():
    world = World(budgets_of(), random.Random(0))
    jobs = [world.add(prompt_of([unit(1, 4), [2] * 16, [tail]]), 2) for tail in range(3)]
    run_until(world, lambda: not world.jobs)
    assert [job.sequence.cached_tokens for job in jobs] == [0, 20, 20]
    assert world.scheduler.encoder.units_encoded == 1


def test_an_urgent_request_takes_the_place_of_the_last_in_rank():
    world = World(budgets_of(sequences=2), random.Random(0))
    first, second = (world.add(prompt_of([[token]]), 20) for token in (1, 2))
    world.step()
    urgent = world.add(prompt_of([[0]]), 3, priority=-1)
    world.step()
    assert world.scheduler.running == [urgent.sequence, first.sequence]
    assert world.scheduler.waiting == [second.sequence]


def test_a_reset_forgets_media_even_for_the_very_next_request():
    world = World(budgets_of(prefix_caching=False), random.Random(0))
    for reset, encoded in [(False, 1), (False, 1), (True, 2)]:
        if reset:
            world.scheduler.encoder.forget_all()
        world.add(prompt_of([unit(1, 4)]), 1)
        run_until(world, lambda: not world.jobs)
        assert world.scheduler.encoder.units_encoded == encoded


def test_blocks_that_were_touched_are_used_before_new_ones():
    world = World(budgets_of(prefix_caching=False), random.Random(0))
    for token in range(5):
        world.add(prompt_of([[token] * 9]), 2)
        run_until(world, lambda: not world.jobs)
    assert {block for block, _ in world.kv} == set(range(math.ceil(10 / 4)))


def test_a_prompt_takes_smaller_chunks_while_a_stream_waits_for_them():
    def chunks(world):
        return [len(chunk.token_ids) for chunk in world.scheduler.schedule().chunks]

    alone, beside = (World(budgets_of(step_tokens=16, tokens_beside_streams=3), random.Random(0)) for _ in range(2))
    beside.add(prompt_of([[1]]), 20)
    beside.step()
    for world in (alone, beside):
        world.add(prompt_of([[2] * 30]), 1)
    assert (chunks(alone), chunks(beside)) == ([16], [1, 3])

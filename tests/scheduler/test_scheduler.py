"""The scheduler under random traffic, and the orders of work that it promises."""

import math
import random
from collections import Counter

import pytest

from tests.scheduler.world import World, add_random, budgets_of, prompt_of, random_world, run_until, unit


@pytest.mark.parametrize(
    ("ahead", "drafting", "batches"), [(False, False, 1), (True, False, 1), (True, True, 1), (False, False, 3)]
)
@pytest.mark.parametrize("kind", ["full", "sliding", "cross", "recurrent"])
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
        for pool in (group.pool for group in world.scheduler.caches.groups):
            assert sorted(pool.allocate(pool.available)) == list(range(pool.total)), seed
        assert not world.encoding
        seen += world.seen + Counter(preempted=world.scheduler.preemptions)
    # The traffic reaches every path.
    assert all(seen[event] > 20 for event in ("finished", "failed", "aborted", "preempted", "prefix hit", "evicted"))
    assert (min(seen["accepted"], seen["rejected"]) > 20) == drafting
    assert (seen["full pipeline"] > 20) == (batches > 1)
    if kind == "full" and not drafting:
        assert all(bool(seen[event]) == ahead for event in ("awaited", "awaited after a pre-emption", "discarded"))


@pytest.mark.parametrize(("ahead", "drafting", "batches"), [(True, False, 1), (True, True, 1), (False, False, 3)])
@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
def test_predictions_under_random_traffic(ahead, kind, drafting, batches):
    seen = Counter()
    for seed in range(20):
        rng = random.Random(seed)
        world = random_world(rng, ahead, kind, drafting, batches)
        world.predicted_share = 0.7
        for _ in range(60):
            if rng.random() < 0.4:
                add_random(world, priority=rng.choice([0, 0, -1]))
            if world.jobs and rng.random() < 0.03:
                world.end(rng.choice(list(world.jobs.values())), "aborted")
            world.step(fails=batches == 1 and rng.random() < 0.03)
        run_until(world, lambda world=world: not world.jobs)
        assert not world.scheduler.caches.usage
        seen += world.seen + Counter(preempted=world.scheduler.preemptions)
    assert min(seen["accepted"], seen["rejected"], seen["preempted"]) > 20


@pytest.mark.parametrize("kind", ["full", "sliding"])
def test_tokens_that_see_each_other_are_computed_together(kind):
    seen = Counter()
    for seed in range(150):
        rng = random.Random(seed)
        world = random_world(rng, seed % 3 == 1, kind, batches=3 if seed % 3 == 2 else 1, spans=True)
        for _ in range(60):
            if rng.random() < 0.4:
                add_random(world, priority=rng.choice([0, 0, -1]))
            world.step()
        run_until(world, lambda world=world: not world.jobs)
        seen += world.seen + Counter(preempted=world.scheduler.preemptions)
    assert min(seen["finished"], seen["preempted"], seen["began in a span"]) > 20


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_steps_that_are_taken_back_change_no_answer(kind):
    seen = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        world = random_world(rng, ahead=seed % 2, kind=kind, drafting=seed % 3 == 0)
        for _ in range(40):
            if rng.random() < 0.3:
                add_random(world, priority=0)
            world.step(fails=rng.random() < 0.15)
        run_until(world, lambda world=world: not world.jobs)
        assert not world.scheduler.caches.usage
        seen += world.seen
    assert min(seen["taken back"], seen["finished"]) > 100


@pytest.mark.parametrize("later", ["anything", "one token", "one new unit"])
def test_later_arrivals_starve_nobody(later):
    for seed in range(60):
        kind, batches = ["full", "recurrent", "sliding"][seed % 3], 3 if seed % 4 == 0 else 1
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

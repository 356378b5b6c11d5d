"""Which prefixes a model with a recurrent state reuses. The world checks each state that is read."""

import random

import pytest

from mirada.scheduler.caches.recurrent import RecurrentCache
from tests.scheduler.world import World, budgets_of, prompt_of, run_until, unit, with_group

BLOCK = 16


@pytest.fixture(params=range(12))
def world(request):
    rng = random.Random(request.param)
    budgets = budgets_of(blocks=400, block_size=BLOCK, step_tokens=rng.choice([7, 64, 2000]), encoder_step_tokens=64)
    budgets = with_group(budgets, RecurrentCache(1, 1, 1), 48)
    return World(budgets, rng, ahead=request.param % 2, drafting=request.param % 3 == 0)


def text(world, least, most):
    return world.rng.choices(range(10, 1000), k=world.rng.randint(least, most))


def ask(world, *prompts, answer=2):
    """All at once. A prompt is a list of pieces."""
    jobs = [world.add(prompt_of(pieces), answer) for pieces in prompts]
    run_until(world, lambda: not world.jobs)
    return jobs


def cached(jobs):
    return [job.sequence.cached_tokens for job in jobs]


def whole_blocks(tokens):
    return tokens - tokens % BLOCK


def test_the_next_turn_reuses_the_prompt_and_the_answer(world):
    [first] = ask(world, [text(world, 20, 90)], answer=50)
    second = ask(world, [first.tokens, text(world, 5, 30)])
    assert cached(second) == [whole_blocks(len(first.tokens) - 1)]


@pytest.mark.parametrize("rewritten", [0, 1, 4, 8])
def test_the_next_turn_reuses_a_prompt_whose_end_and_answer_the_template_has_changed(world, rewritten):
    prompt = text(world, 30, 90)
    ask(world, [prompt], answer=40)
    [reused] = cached(ask(world, [prompt[: len(prompt) - rewritten], text(world, 20, 30)]))
    assert reused >= whole_blocks(len(prompt) - 8)


def test_another_question_reuses_the_picture_and_another_picture_the_system_prompt(world):
    system = text(world, 20, 50)
    picture = unit(1, 40)
    ask(world, [system, picture, text(world, 30, 60)])
    seen = len(prompt_of([system, picture]).token_ids)
    assert cached(ask(world, [system, picture, text(world, 30, 60)])) == [whole_blocks(seen)]
    assert cached(ask(world, [system, unit(2, 40), text(world, 30, 60)])) == [whole_blocks(len(system))]


def test_a_system_prompt_is_reused_once_two_prompts_have_shared_it(world):
    system = text(world, 20, 90)
    in_turn = [cached(ask(world, [system, text(world, 30, 60)])) for _ in range(4)]
    assert in_turn[2:] == [[whole_blocks(len(system))]] * 2


def test_a_second_question_reuses_most_of_a_long_text(world):
    document = text(world, 400, 600)
    ask(world, [document, text(world, 10, 60)])
    [reused] = cached(ask(world, [document, text(world, 10, 60)]))
    assert reused >= whole_blocks(len(document) - 64)


def test_prompts_that_arrive_together_compute_their_prefix_once(world):
    system = text(world, 20, 90)
    jobs = ask(world, *([system, text(world, 30, 60)] for _ in range(4)))
    assert cached(jobs) == [0] + [whole_blocks(len(system))] * 3


def test_several_answers_compute_their_prompt_once(world):
    prompt = text(world, 20, 90)
    assert cached(ask(world, *[[prompt]] * 4)) == [0] + [whole_blocks(len(prompt) - 1)] * 3


def test_a_pre_empted_stream_goes_on_from_the_last_block_of_its_answer(world):
    stream = world.add(prompt_of([text(world, 20, 40)]), 100).sequence
    run_until(world, lambda: len(stream.tokens) > 80)
    for token in range(8):
        world.add(prompt_of([[token]]), 3, priority=-1)
    reached = min(stream.computed, len(stream.tokens))
    run_until(world, lambda: world.scheduler.preemptions)
    run_until(world, lambda: stream in world.scheduler.running)
    assert stream.committed_blocks >= reached // BLOCK
    run_until(world, lambda: not world.jobs)


def test_a_long_answer_touches_few_states(world):
    ask(world, [text(world, 20, 40)], answer=500)
    drafts = world.scheduler.drafting.most if world.scheduler.drafting else 0
    assert len(world.side_kv) <= 5 + drafts + bool(drafts)

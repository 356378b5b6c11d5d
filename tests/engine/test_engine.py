"""The engine's life: aborts, priorities, failures, threads and closing. Nothing here waits on a clock."""

import asyncio
import gc
import itertools
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from mirada import LLM, AsyncLLM, SamplingParams
from mirada.core.errors import EngineStoppedError, RequestError
from mirada.families.smolvlm.model import SmolVlm
from mirada.layers.towers.tower import Block
from mirada.ops.cpu import CpuOps
from mirada.runner import encoder
from mirada.runner.runner import Runner
from mirada.tasks import feed
from tests.support.driving import collect, metric, noise, with_images

pytestmark = pytest.mark.timeout(120)

SHORT = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
LONG = SamplingParams(temperature=0, max_tokens=2000, ignore_eos=True)
PHOTO = with_images("<image>", noise(0))


@pytest.fixture
def before_steps(monkeypatch):
    """Takes a function that the step loop then calls with each step that has work."""

    def install(hook, run=Runner.run):
        def hooked(runner, step):
            if step:
                hook(step)
            return run(runner, step)

        monkeypatch.setattr(Runner, "run", hooked)

    return install


@pytest.fixture
def stuck_encoder(monkeypatch):
    """An encoder that never finishes, so its request stays until something ends it."""

    class Stuck:
        started, dropped = threading.Event(), threading.Event()

    def encode(model, units):
        try:
            while True:
                Stuck.started.set()
                yield
        finally:
            Stuck.dropped.set()

    monkeypatch.setattr(SmolVlm, "encode", encode)
    return Stuck


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def assert_idle(llm):
    llm.engine.loop.call(lambda: None)  # the commands before this one have been obeyed
    assert not any(metric(llm, name) for name in ("num_requests_running", "num_requests_waiting"))
    assert metric(llm, "kv_cache_usage_perc") == 0


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_abort_while_queued_and_while_encoding(tiny_smolvlm, stuck_encoder):
    async def run(llm):
        encoding = asyncio.create_task(collect(llm.generate(PHOTO, SHORT, "encoding")))
        await until(stuck_encoder.started.is_set)
        queued = asyncio.create_task(collect(llm.generate("a", SHORT.clone(n=2), "queued")))
        await until(lambda: metric(llm, "num_requests_waiting") == 2)
        with pytest.raises(RequestError, match="'queued' is already in use"):
            await collect(llm.generate("b", SHORT, "queued"))
        pixels = weakref.ref(llm.engine.loop.scheduler.running[0].prompt.placements[0].unit)
        for name, task in [("queued", queued), ("encoding", encoding)]:
            await llm.abort(name)
            (output,) = await task
            assert output.finished
            assert {(each.finish_reason, each.text) for each in output.outputs} == {("abort", "")}
        await llm.abort("unknown")
        assert len(tokens(await collect(llm.generate("a", SHORT, "queued")))[-1]) == 6
        assert stuck_encoder.dropped.is_set()
        await llm.reset_mm_cache()  # which alone may still hold them
        assert pixels() is None

    with AsyncLLM(tiny_smolvlm, max_num_seqs=1) as llm:
        asyncio.run(run(llm))
        assert_idle(llm)


def test_abort_while_the_prompt_is_built(tiny_smolvlm, stuck_encoder):
    async def run(llm):
        task = asyncio.create_task(collect(llm.generate(PHOTO, SHORT, "early")))
        await asyncio.sleep(0)
        await llm.abort("early")
        assert (await task)[-1].outputs[0].finish_reason == "abort"

    with AsyncLLM(tiny_smolvlm) as llm:
        asyncio.run(run(llm))
        assert_idle(llm)


@pytest.mark.parametrize("way", ["abort", "close", "cancel"])
def test_leaving_while_decoding_stops_the_work_within_a_step(tiny_llama, before_steps, way):
    left = threading.Event()
    before_steps(lambda step: step.chunks[0].start == 0 or left.wait())  # holds the second step

    async def run(llm):
        stream = llm.generate("a", LONG, "name")
        await anext(stream)
        if way == "abort":
            await llm.abort("name")
        elif way == "close":
            await stream.aclose()
        else:
            reader = asyncio.create_task(collect(stream))
            await asyncio.sleep(0)
            reader.cancel()
            await asyncio.wait([reader])
        left.set()
        if way == "abort":
            assert (await collect(stream))[-1].outputs[0].finish_reason == "abort"

    with AsyncLLM(tiny_llama) as llm:
        try:
            asyncio.run(run(llm))
        finally:
            left.set()
        assert_idle(llm)
        assert metric(llm, "generation_tokens") <= 2


def test_lower_priorities_go_first_and_answers_keep_their_order(tiny_llama, before_steps):
    started = []
    before_steps(lambda step: started.extend(chunk.token_ids[0] for chunk in step.chunks if chunk.start == 0))
    with LLM(tiny_llama, max_num_seqs=1) as llm:
        outputs = llm.generate([{"prompt_token_ids": [token]} for token in range(5)], SHORT, priority=[2, 0, 1, -1, 0])
    assert started == [3, 1, 4, 2, 0]
    assert [output.prompt_token_ids for output in outputs] == [[token] for token in range(5)]


def test_a_stream_goes_on_while_another_requests_image_is_encoded(tiny_smolvlm, before_steps, monkeypatch):
    monkeypatch.setattr(encoder, "SLICE_SECONDS", 0)  # a layer a step, as with a large tower
    steps = []
    before_steps(lambda step: steps.append((bool(step.encode), [chunk.sequence for chunk in step.chunks])))
    with LLM(tiny_smolvlm) as llm:
        llm.generate([PHOTO, "a"], SHORT)
    assert steps[:4] == [(True, [1]), (True, [1]), (True, [1]), (False, [1, 0])]


def test_an_encoder_failure_harms_only_its_own_request(tiny_smolvlm, monkeypatch):
    batches, real, both = [], SmolVlm.encode, threading.Event()

    def encode(model, units):
        batches.append(len(units))
        if any(not unit.data.any() for unit in units):
            raise ValueError("no room\nfor black")
        return (yield from real(model, units))

    async def run(llm):
        prompts = [PHOTO, with_images("<image>", noise(0).point(lambda _: 0))]
        llm.engine.loop.post(both.wait)  # so that the two are encoded together
        tasks = [asyncio.create_task(collect(llm.generate(prompt, SHORT))) for prompt in prompts]
        await until(lambda: len(llm.engine.loop.open_requests) == 2)
        both.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    with LLM(tiny_smolvlm) as llm:
        expected = tokens(llm.generate(PHOTO, SHORT))
    monkeypatch.setattr(SmolVlm, "encode", encode)
    with AsyncLLM(tiny_smolvlm) as llm:
        good, bad = asyncio.run(run(llm))
        assert_idle(llm)
    assert batches[0] == 6  # five tiles, and one for all the black ones
    assert tokens(good[-1:]) == expected
    assert isinstance(bad, RequestError)
    assert str(bad) == "the media could not be encoded: ValueError: no room"


def test_ctrl_c_aborts_the_requests_and_leaves_the_engine_usable(tiny_smolvlm, before_steps, stuck_encoder):
    steps = itertools.count()
    before_steps(lambda step: next(steps) == 2 and signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without one
    try:
        with LLM(tiny_smolvlm, max_num_seqs=2) as llm:
            with pytest.raises(KeyboardInterrupt):
                llm.generate([PHOTO, "a", "b", "c", "d"], LONG)
            assert_idle(llm)
            assert len(tokens(llm.generate("a", SHORT))[0]) == 6
    finally:
        signal.signal(signal.SIGINT, previous)


def test_many_threads_share_one_llm(tiny_smolvlm):
    prompts = [[f"text {seed}", with_images("<image>", noise(seed))] for seed in range(8)]
    with LLM(tiny_smolvlm, max_num_seqs=3) as llm, ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda pair: tokens(llm.generate(pair, SHORT)), prompts))
        assert together == [tokens(llm.generate(pair, SHORT)) for pair in prompts]
        assert_idle(llm)


def test_a_list_with_more_media_than_memory_takes_its_turn(tiny_smolvlm, before_steps, monkeypatch):
    prompts, widths = [with_images("<image>", noise(seed)) for seed in range(4)], []
    with LLM(tiny_smolvlm) as llm:
        expected = tokens(llm.generate(prompts, SHORT))
        monkeypatch.setattr(feed, "HELD_MEDIA_BYTES", 1)
        before_steps(lambda step: widths.append(len(step.chunks)))
        assert tokens(llm.generate(prompts, SHORT)) == expected
    assert max(widths) == 1


@pytest.mark.parametrize(("way", "message"), [("dies", "stopped on OSError: broken$"), ("closes", "is closed")])
def test_when_the_loop_ends_every_request_gets_an_error(tiny_smolvlm, before_steps, stuck_encoder, way, message):
    def fail(step):
        raise OSError("broken\nand more")

    async def run(llm):
        tasks = [asyncio.create_task(collect(llm.generate(PHOTO, SHORT))) for _ in range(3)]
        await until(lambda: (metric(llm, "num_requests_running"), metric(llm, "num_requests_waiting")) == (1, 2))
        await llm.check_health()
        before_steps(fail) if way == "dies" else llm.close()
        for waiting in [*tasks, llm.check_health(), llm.reset_prefix_cache(), collect(llm.generate("a"))]:
            with pytest.raises(EngineStoppedError, match=message):
                await waiting

    with AsyncLLM(tiny_smolvlm, max_num_seqs=1) as llm:
        asyncio.run(run(llm))


def test_closing_wakes_a_blocked_call(tiny_smolvlm, stuck_encoder):
    with ThreadPoolExecutor(1) as pool, LLM(tiny_smolvlm) as llm:
        call = pool.submit(llm.generate, PHOTO)
        stuck_encoder.started.wait()
        llm.close()
        assert isinstance(call.exception(), EngineStoppedError)


@pytest.mark.parametrize("way", ["close", "drop"])
def test_the_thread_the_weights_and_the_cache_are_freed(tiny_smolvlm, way):
    llm = LLM(tiny_smolvlm)
    outputs = llm.generate(PHOTO, SHORT)
    thread, runner = llm.engine.loop.thread, llm.engine.loop.runner
    held = [weakref.ref(part) for part in (runner, runner._decoder, runner._caches[0], runner.encoder._model)]
    del runner
    if way == "close":
        llm.close()
    else:
        del llm
    gc.collect()
    assert not thread.is_alive()
    assert [part() for part in held] == [None] * 4
    assert outputs[0].finished  # what the user keeps holds none of them


def test_an_abort_cuts_into_an_encoder_layer_unless_another_request_needs_it(tiny_smolvlm, monkeypatch):
    inside, cut, go_on, set_skipping = threading.Event(), threading.Event(), threading.Event(), CpuOps.set_skipping
    block = Block.__call__

    def long_layer(*arguments):
        inside.set()
        go_on.wait()
        return block(*arguments)

    def skipping(ops, on):
        set_skipping(ops, on)
        if on:
            cut.set(), go_on.set()

    async def run(llm):
        expected = tokens(await collect(llm.generate(PHOTO, SHORT, stream=False)))
        await llm.reset_mm_cache(), await llm.reset_prefix_cache()
        monkeypatch.setattr(Block, "__call__", long_layer)
        monkeypatch.setattr(CpuOps, "set_skipping", skipping)
        both = threading.Event()
        llm.engine.loop.post(both.wait)
        tasks = [asyncio.create_task(collect(llm.generate(PHOTO, SHORT, name))) for name in "ab"]
        await until(lambda: len(llm.engine.loop.open_requests) == 2)
        both.set()
        await until(inside.is_set)
        await llm.abort("a")
        assert not cut.is_set()
        await llm.abort("b")
        assert cut.is_set()
        assert [outputs[-1].outputs[0].finish_reason for outputs in await asyncio.gather(*tasks)] == ["abort"] * 2
        # What the cut layer left behind is not kept.
        assert tokens(await collect(llm.generate(PHOTO, SHORT, stream=False))) == expected

    with AsyncLLM(tiny_smolvlm) as llm:
        try:
            asyncio.run(run(llm))
        finally:
            go_on.set()

"""Timings and the media pool. The clock is one that only the code under test advances."""

import asyncio
import contextlib
import http.server
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from mirada import LLM, AsyncLLM, SamplingParams
from mirada.core import timings
from mirada.engine.pools import decoding_threads
from mirada.families.smolvlm.layout import SmolVlmLayout
from mirada.families.smolvlm.model import SmolVlm
from mirada.media.image.item import ImageItem
from mirada.prompt.media.stages import content, pages
from mirada.runner import executor, runner
from tests.support.driving import collect, noise, png, with_images

PARAMS = SamplingParams(max_tokens=4, ignore_eos=True)
ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}


@pytest.fixture
def clock(monkeypatch):
    """Reading a file takes 1 s, decoding 2, resizing 4, a call of the encoder 60, and a step of the decoder 8."""
    clock = types.SimpleNamespace(now=1.0, perf_counter=lambda: clock.now)

    def costing(seconds, function):
        def slow(*arguments):
            clock.now += seconds
            return function(*arguments)

        return slow

    for module in (timings, runner, executor):
        monkeypatch.setattr(module, "time", clock)
    stages = [
        (pages, "read_source"),
        (content, "read_source"),
        (ImageItem, "decode"),
        (SmolVlmLayout, "units"),
        (SmolVlm, "encode"),
        (runner.Runner, "_decode"),
    ]
    for (owner, name), seconds in zip(stages, [1, 1, 2, 4, 60, 8], strict=True):
        monkeypatch.setattr(owner, name, costing(seconds, getattr(owner, name)))
    return clock


def spent(output):
    return {name: seconds for name, seconds in output.timings.items() if seconds}


def test_each_stage_is_charged_what_it_took_and_nothing_accumulates(tiny_smolvlm, clock):
    prompt = with_images("<image>", png(noise(0)), **ONE_TILE)
    with LLM(tiny_smolvlm) as llm:
        [first], [again] = llm.generate(prompt, PARAMS), llm.generate(prompt, PARAMS)
    answering = {"prefill_time": 8, "decode_time": 24}
    preparing = {"fetch_time": 1, "media_decode_time": 2, "hf_processor_time": 4, "preprocessor_total_time": 7}
    assert spent(first) == preparing | {"encoder_forward_time": 60, "num_encoder_calls": 1} | answering
    assert spent(again) == {"fetch_time": 1, "preprocessor_total_time": 1} | answering
    others = {"hashing_time", "cache_lookup_time", "prompt_update_time", "queue_time"}
    assert set(first.timings) == set(spent(first)) | others


def test_waiting_is_queue_time(tiny_llama, clock):
    with LLM(tiny_llama, max_num_seqs=1) as llm:
        first, second = llm.generate(["a", "b"], PARAMS)
    assert spent(second) == spent(first) | {"queue_time": 32}


def test_a_shared_encoder_call_is_apportioned(tiny_smolvlm, clock):
    a, b = noise(0), noise(1)
    prompts = [with_images("<image>", a, **ONE_TILE), with_images("x<image><image>", a, b, **ONE_TILE), "text"]

    async def run(llm):
        release = threading.Event()
        llm.engine.loop.post(release.wait)  # so that all three are in one step
        tasks = []
        for prompt in prompts:
            tasks.append(asyncio.create_task(collect(llm.generate(prompt, PARAMS))))
            while len(llm.engine.loop.open_requests) < len(tasks):
                await asyncio.sleep(0.001)
        release.set()
        return [outputs[-1] for outputs in await asyncio.gather(*tasks)]

    with AsyncLLM(tiny_smolvlm) as llm:
        outputs = asyncio.run(run(llm))
    assert [output.timings["encoder_forward_time"] for output in outputs] == [15, 45, 0]
    assert [output.timings["num_encoder_calls"] for output in outputs] == [1, 1, 0]
    assert [[item["units_encoded"] for item in output.media] for output in outputs] == [[1], [0, 1], []]


@pytest.mark.timeout(60)
def test_a_list_is_resized_in_the_pool_while_its_first_prompts_run(tiny_smolvlm, monkeypatch):
    encoding, threads, units, encode = threading.Event(), set(), SmolVlmLayout.units, SmolVlm.encode

    def resize(layout, pictures, plan):
        threads.add(threading.current_thread().name)
        if plan.source_size.width > 48:
            encoding.wait()  # for ever, unless the first prompt runs before this one is ready
        return units(layout, pictures, plan)

    monkeypatch.setattr(SmolVlmLayout, "units", resize)
    monkeypatch.setattr(SmolVlm, "encode", lambda *arguments: encoding.set() or encode(*arguments))
    with LLM(tiny_smolvlm) as llm:
        llm.generate([with_images("<image>", noise(seed, 48 + seed)) for seed in range(30)], PARAMS)
    assert len(threads) <= 8 and all(name.startswith("mirada-media") for name in threads)


def test_tokenising_from_many_threads(tiny_llama):
    texts = [f"text {number} é中" * number for number in range(1, 200)]
    with LLM(tiny_llama) as llm, ThreadPoolExecutor(16) as pool:
        encode = llm.get_tokenizer().encode
        assert list(pool.map(encode, texts)) == list(map(encode, texts))


@pytest.mark.timeout(25)  # less than a download may take
@pytest.mark.parametrize("way", ["abort", "cancel"])
def test_leaving_stops_an_endless_download_and_text_does_not_wait_for_it(tiny_smolvlm, way):
    asked, dropped = threading.Semaphore(0), threading.Semaphore(0)

    class Endless(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            asked.release()
            with contextlib.suppress(OSError):
                while self.wfile.write(b"x"):
                    time.sleep(0.005)
            dropped.release()

    async def run(llm, url):
        names = [str(number) for number in range(decoding_threads())]
        tasks = [asyncio.create_task(collect(llm.generate(with_images("<image>", url), PARAMS, n))) for n in names]
        for _ in names:
            await asyncio.to_thread(asked.acquire)
        assert (await collect(llm.generate("text", PARAMS)))[-1].finished
        for name, task in zip(names, tasks, strict=True):
            if way == "cancel":
                task.cancel()
            else:
                await llm.abort(name)
                assert (await task)[-1].outputs[0].finish_reason == "abort"
        for _ in names:
            await asyncio.to_thread(dropped.acquire)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Endless) as server, AsyncLLM(tiny_smolvlm) as llm:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            asyncio.run(run(llm, f"http://127.0.0.1:{server.server_port}/"))
        finally:
            server.shutdown()

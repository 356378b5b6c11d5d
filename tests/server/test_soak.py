"""Many clients for a long time, some of them unhelpful, against `mirada serve` in a process of its own.

It takes 30 minutes, or as many seconds as MIRADA_SOAK_SECONDS says, shared between two models.
With `pytest -s` it prints its figures.
"""

import asyncio
import base64
import json
import os
import random
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import pytest

from mirada import LLM, SamplingParams
from mirada.cli.benchmark.child import ServerProcess
from tests import tiny
from tests.samples import documents
from tests.samples.clips import clip, numbered
from tests.samples.recordings import recording, talkie, tones, wav
from tests.support.serving import data_url, wait_until

SECONDS = float(os.environ.get("MIRADA_SOAK_SECONDS", 1800))
CLIENTS, REQUESTS_A_WAVE, VARIANTS = 32, 4, 12
KV_BYTES = {"qwen2_5_omni": 400_000, "qwen3_5": 500_000}
"""One model takes every modality, and the other has a recurrent state."""
SMALL = ["--mm-processor-cache-gb=0.02", "--max-num-queued-reqs=24"]
SCHEMA = {"type": "object", "properties": {"fine": {"type": "boolean"}}, "required": ["fine"]}
SAMPLING = [{"temperature": 0}, {"seed": 1, "top_p": 0.9}, {"seed": 2, "structured_outputs": {"json": SCHEMA}}]
# Tiny items take most of the run to fill caches of 4096 entries, and memory would rise for that long.
WITH_SMALL_CACHES = """
from mirada.cli.main import main
from mirada.core.utils.lru import Lru
from mirada.scheduler import encoder
make = Lru.__init__
Lru.__init__ = lambda self, capacity, entries: make(self, capacity, min(entries, 128))
encoder.MOST_UNITS //= 32
main()
"""
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CHAT = "/v1/chat/completions"


def part(kind, data, **options):
    url = "data:application/octet-stream;base64," + base64.b64encode(data).decode()
    if kind == "pdf":
        return {"type": "file", "file": {"file_data": url}, "max_pixels": 12_544}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}, **options}


def image(n):
    return base64.b64decode(data_url(n).partition(",")[2])


def video(n):
    return clip([numbered(100 * n + frame) for frame in range(10 + n)])


def audio(n):
    return (wav, recording)[n % 2](tones(0.3 + n / 8, pitch=200 + 20 * n))


def pdf(n):
    return documents.pdf([documents.filled((20 * n, 90 * page, 0)) for page in range(1 + n % 3)])


FILES = {"image": image, "video": video, "audio": audio, "pdf": pdf}


def good_parts(n, hears):
    alone = {kind: part(kind, make(n), **{"min_pixels": 1} if kind == "video" else {}) for kind, make in FILES.items()}
    if not hears:
        del alone["audio"]
    spoken = part("video", talkie({0: tones(2, pitch=300 + 10 * n)}, frames=4), min_pixels=1, use_audio_in_video=True)
    together = {"text": [], "all at once": list(alone.values())} | ({"video with sound": [spoken]} if hears else {})
    return {kind: [one] for kind, one in alone.items()} | together


@dataclass(frozen=True)
class Case:
    kind: str
    body: dict
    answer: str | None = None
    """What it gets alone. None for a request that must be refused."""


def question(parts, n=0):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": f"Question {n}. " * (1 + n % 5)}]}]


def good_cases(folder, hears):
    with LLM(folder, threads=1) as llm:
        for n in range(VARIANTS):
            fields = {"max_tokens": 8 + 5 * n, **SAMPLING[n % 3]}
            for kind, parts in good_parts(n, hears).items():
                [alone] = llm.chat(question(parts, n), SamplingParams(**fields), **NO_THINKING)
                yield Case(kind, {"messages": question(parts, n), **fields, **NO_THINKING}, alone.outputs[0].text)


def bad_cases(hears):
    """Empty, noise, cut off, noise behind a true header, and of another kind; alone and after a good file."""
    for kind, make in FILES.items():
        if kind == "audio" and not hears:
            continue
        whole, noise = make(1), random.Random(0).randbytes(3000)
        for data in (b"", noise, whole[:40], whole[:8] + noise, image(0) if kind == "audio" else audio(0)):
            for before in ([], [part(kind, whole)]):
                yield Case(f"bad {kind}", {"messages": question([*before, part(kind, data)])})


def text_of(response, streamed):
    if not streamed:
        return response.json()["choices"][0]["message"]["content"] or ""
    *events, done, _ = response.text.split("\n\n")
    assert done == "data: [DONE]"
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    return "".join(delta.get("content") or "" for delta in deltas)


async def ask(http, body, case):
    response = await http.post(CHAT, json=body)
    if response.status_code == 429:
        await asyncio.sleep(float(response.headers["retry-after"]))
    elif case.answer is None:
        assert (response.status_code, "content[" in response.text) == (400, True), response.text
    else:
        assert response.status_code == 200, response.text
        assert text_of(response, body["stream"]) == case.answer, case.kind
    return str(response.status_code)


async def leave(http, body, rng):
    """In the middle of the body, at some moment after it, or once the stream has begun."""
    if (luck := rng.random()) < 0.2:
        _, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        data = json.dumps(body).encode()
        writer.write(f"POST {CHAT} HTTP/1.1\r\nhost: soak\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data[:-9])
        writer.close()
        await writer.wait_closed()
    elif luck < 0.6:
        asking = asyncio.create_task(http.post(CHAT, json=body))
        await asyncio.wait([asking], timeout=rng.random() ** 2)
        asking.cancel()
        await asyncio.wait([asking])
    else:
        async with http.stream("POST", CHAT, json=body | {"stream": True}):
            pass
    return "left"


async def client(url, rng, good, bad, seen):
    async with httpx.AsyncClient(base_url=url, timeout=None, verify=False) as http:
        for _ in range(REQUESTS_A_WAVE):
            case = rng.choice(bad if rng.random() < 0.15 else good)
            salt = str(rng.random()) if rng.random() < 0.4 else None  # to the caches, media never seen before
            body = case.body | {"stream": rng.random() < 0.5, "cache_salt": salt}
            seen[case.kind, await (leave(http, body, rng) if rng.random() < 0.15 else ask(http, body, case))] += 1


def metrics(url):
    lines = re.findall(r"^(?:mirada:)?(\w+)\S* (\S+)$", httpx.get(f"{url}/metrics", timeout=None).text, re.MULTILINE)
    return {name: float(value) for name, value in lines}


def is_idle(url):
    now = metrics(url)
    return not any(now[name] for name in ("num_requests_running", "num_requests_waiting", "queued_sequences"))


def megabytes(pid):
    """The server's own, without its libraries, which the system may page out. PDFs are drawn in other processes."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


@pytest.mark.long
@pytest.mark.timeout(SECONDS + 600)
@pytest.mark.parametrize("family", KV_BYTES)
def test_every_valid_request_is_answered_rightly_and_nothing_is_left_behind(family, tmp_path):
    folder = tiny.build(family, tmp_path)
    hears = "audio" in tiny.RECIPES[family].modalities
    good, bad, rng, seen = list(good_cases(folder, hears)), list(bad_cases(hears)), random.Random(0), Counter()
    memory, files = [], []

    async def wave(url):
        await asyncio.gather(*(client(url, random.Random(rng.random()), good, bad, seen) for _ in range(CLIENTS)))

    cache = f"--kv-cache-memory-bytes={KV_BYTES[family]}"
    child = ServerProcess([str(folder), "--threads=1", "--served-model-name=tiny", cache, *SMALL])
    child._command[: child._command.index("serve")] = [sys.executable, "-c", WITH_SMALL_CACHES]
    with child:
        url, end = child.url.removesuffix("/v1"), time.monotonic() + SECONDS / len(KV_BYTES)
        while time.monotonic() < end:
            asyncio.run(wave(url))
            wait_until(lambda: is_idle(url))
            time.sleep(1)  # a rest, in which requests whose clients left at the last moment end too
            wait_until(lambda: is_idle(url))
            after = metrics(url)
            assert after["kv_cache_usage_perc"] == after["queued_bytes"] == 0
            memory.append(megabytes(child._process.pid))
            files.append(after["process_open_fds"])
    memory, files = ([round(max(sixth)) for sixth in np.array_split(values, 6)] for values in (memory, files))
    for kind in sorted({kind for kind, _ in seen}):
        print(kind, {outcome: count for (own, outcome), count in sorted(seen.items()) if own == kind})
    print(f"{after['num_preemptions_total']:.0f} pre-emptions; by sixths, MB {memory} and open files {files}")
    assert all(seen[case.kind, "400" if case.answer is None else "200"] for case in (*good, *bad))
    assert {outcome for _, outcome in seen} == {"200", "400", "429", "left"}
    assert after["num_preemptions_total"] > 0
    assert memory[-1] <= 1.02 * max(memory[:2])
    assert files[-1] <= max(files[:4]) + CLIENTS // 4

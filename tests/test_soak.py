"""Many clients for a long time, some of them unhelpful, against `mirada serve` in a process of its own."""

import asyncio
import json
import os
import random
import re
import time
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import pytest

from mirada import LLM, SamplingParams
from mirada.cli.benchmark.child import Child
from tests.serving import about, data_url, photo, wait_until

CLIENTS, SECONDS = 64, float(os.environ.get("MIRADA_SOAK_SECONDS", 600))
SCHEMA = {"type": "object", "properties": {"fine": {"type": "boolean"}}, "required": ["fine"]}
BAD_FILES = [data_url()[:402], "data:,", "data:image/png;base64,AAAA", "data:video/mp4;base64,????"]


def valid_requests(folder):
    """Each with the answer that it gets alone."""
    conversations = [[{"role": "user", "content": f"Question {n}. " * (1 + n % 17)}] for n in range(60)]
    conversations += map(photo, range(60))
    kinds = [{"temperature": 0}, {"seed": 1, "top_p": 0.9}, {"seed": 2, "structured_outputs": {"json": SCHEMA}}]
    fields = [{"max_tokens": 8 + number % 40, **kinds[number % 3]} for number in range(len(conversations))]
    with LLM(folder, threads=1) as llm:
        alone = [
            llm.chat(messages, SamplingParams(**own))[0] for messages, own in zip(conversations, fields, strict=True)
        ]
    return [({"messages": m, **own}, o.outputs[0].text) for m, own, o in zip(conversations, fields, alone, strict=True)]


def text_of(response, streamed):
    if not streamed:
        return response.json()["choices"][0]["message"]["content"]
    chunks = [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-2]]
    return "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)


async def client(url, rng, requests, end, seen):
    async with httpx.AsyncClient(base_url=url, timeout=120, verify=False) as http:
        while time.monotonic() < end:
            (body, expected), streamed, luck = rng.choice(requests), rng.random() < 0.5, rng.random()
            body = body | {"stream": streamed, "cache_salt": str(rng.randrange(10**6)) if luck > 0.7 else None}
            if luck < 0.15:
                body["messages"] = about({"type": "image_url", "image_url": rng.choice(BAD_FILES)})
            patience = rng.random() ** 3 if 0.15 <= luck < 0.35 else None
            try:
                response = await asyncio.wait_for(http.post("/v1/chat/completions", json=body), patience)
            except TimeoutError:
                seen["left"] += 1
                continue
            seen[response.status_code] += 1
            if response.status_code == 429:
                await asyncio.sleep(float(response.headers["retry-after"]))
            elif luck < 0.15:
                assert response.status_code == 400
            else:
                assert (response.status_code, text_of(response, streamed)) == (200, expected)


def probe(url, pid, end):
    """From a thread, so that the busy clients' event loop is not what gets measured."""
    delays, memory = [], []
    with httpx.Client(base_url=url) as http:
        while (started := time.monotonic()) < end:
            assert http.get("/health").status_code == 200
            delays.append(time.monotonic() - started)
            memory.append(int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000)
            time.sleep(0.1)
    return delays, memory


def gauge(url, name):
    return float(re.search(rf"^mirada:{name}{{.*}} (\S+)$", httpx.get(f"{url}/metrics").text, re.MULTILINE)[1])


@pytest.mark.long
@pytest.mark.timeout(SECONDS + 300)
def test_every_valid_request_is_answered_rightly_and_nothing_is_left_behind(tiny_smolvlm):
    requests, seen = valid_requests(tiny_smolvlm), Counter()
    small = ["--kv-cache-memory-bytes=1000000", "--mm-processor-cache-gb=0.02", "--max-num-queued-reqs=48"]
    with Child([str(tiny_smolvlm), "--threads=1", *small]) as child:
        url, end = child.url.removesuffix("/v1"), time.monotonic() + SECONDS

        async def everyone():
            clients = (client(url, random.Random(seed), requests, end, seen) for seed in range(CLIENTS))
            return (await asyncio.gather(asyncio.to_thread(probe, url, child._process.pid, end), *clients))[0]

        delays, memory = asyncio.run(everyone())
        wait_until(lambda: gauge(url, "num_requests_running") + gauge(url, "num_requests_waiting") == 0)
        assert gauge(url, "kv_cache_usage_perc") == 0
        preemptions = gauge(url, "num_preemptions_total")
    quarters = [round(part.max()) for part in np.array_split(np.array(memory), 4)]
    print(f"{dict(seen)}, {preemptions:.0f} pre-emptions; /health p99 {np.percentile(delays, 99):.3f} s; MB {quarters}")
    assert set(seen) == {200, 400, 429, "left"}
    assert quarters[3] <= 1.02 * quarters[2]

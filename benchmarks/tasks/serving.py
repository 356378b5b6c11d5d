"""What serving costs: the server against `LLM`, a JSON schema against free text, and a stream's longest pause while
another client's photo is encoded. Run it on a quiet machine."""

import argparse
import http.client
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any
from urllib.parse import urlsplit

from mirada import LLM, SamplingParams
from mirada.cli.benchmark.child import ServerProcess
from mirada.cli.benchmark.client import BenchClient, TimedReply
from mirada.cli.benchmark.workloads import DECODE_TOKENS, Round

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 100}


class Offline(BenchClient):
    """Asks an `LLM` instead of a server."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def chat(self, content: str, tokens: int) -> TimedReply:
        started, params = time.perf_counter(), SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        [output] = self._llm.chat([{"role": "user", "content": content}], params)
        return TimedReply(
            time.perf_counter() - started, len(output.prompt_token_ids), 0, len(output.outputs[0].token_ids)
        )


def open_stream(url: str, **fields: Any) -> http.client.HTTPResponse:
    body = {"messages": [{"role": "user", "content": "List some people."}], "temperature": 0, "stream": True, **fields}
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"connection": "close"})
    return connection.getresponse()


def rate(url: str, **fields: Any) -> float:
    started = time.perf_counter()
    with open_stream(url, max_tokens=DECODE_TOKENS, stream_options={"include_usage": True}, **fields) as stream:
        last = stream.read().decode().split("data: ")[-2]
    return float(json.loads(last)["usage"]["completion_tokens"] / (time.perf_counter() - started))


def longest_pause(url: str, client: BenchClient) -> float:
    # One letter, so that every token gives a chunk.
    fields = {"max_tokens": 4000, "structured_outputs": {"regex": "(a ){9000}"}}
    with open_stream(url, **fields) as stream, ThreadPoolExecutor(1) as pool:
        photo, arrivals = pool.submit(Round().photo, client), []
        while not photo.done() and stream.readline():
            arrivals.append(time.perf_counter())
        print(f"  the photo took {photo.result().value:.1f} s")
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    with ServerProcess([arguments.model]) as child, LLM(arguments.model) as llm:
        client, offline, inputs = BenchClient(child.url), Offline(llm), Round()
        pairs = {
            "decode, server against LLM": (lambda: inputs.decode(client).value, lambda: inputs.decode(offline).value),
            "batch, server against LLM": (lambda: inputs.batch(client).value, lambda: inputs.batch(offline).value),
            "decode, schema against none": (
                lambda: rate(child.url, structured_outputs={"json": PEOPLE}),
                lambda: rate(child.url, ignore_eos=True),
            ),
        }
        for name, (costly, plain) in pairs.items():
            rounds = [(costly(), plain()) for _ in range(1 + arguments.repeats)][1:]
            ours, theirs = map(median, zip(*rounds, strict=True))
            print(f"{name}: {ours:.1f} and {theirs:.1f} tokens/s; costs {1 - median(a / b for a, b in rounds):.1%}")
        print(f"longest pause beside a photo: {longest_pause(child.url, client):.2f} s")


if __name__ == "__main__":
    main()

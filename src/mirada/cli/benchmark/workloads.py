"""What is timed, and in which order."""

import base64
import functools
import io
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.cli.benchmark.client import BenchClient, TimedReply
from mirada.cli.picture import draw_picture
from mirada.cli.terminal import note

RATES = ("prefill", "decode", "batch")  # The other workloads are measured in seconds.
PREFILL_WORDS = 990
DECODE_TOKENS = 256
BATCH_STREAMS = 8
BATCH_TOKENS = 128

# Each is one token in the usual vocabularies.
_WORDS = """time year people way day man thing woman life child world school state family student group country
    problem hand part place case week company system program question work night point home water room mother area
    money story fact month right study book eye job word business side kind head house service friend father power
    hour game line end member law car city name team idea""".split()  # noqa: SIM905
_STORY = "Tell a long story about the {}."


@dataclass(frozen=True)
class Sample:
    value: float
    prompt_tokens: int
    cached_tokens: int


Samples = dict[str, dict[str, list[Sample]]]
"""The samples by workload, and then by server."""


def unit_of(workload: str) -> str:
    return "tokens/s" if workload in RATES else "s"


class Round:
    """Inputs that every server gets alike, and that none has seen before, not even in an earlier run."""

    def __init__(self, words: int = PREFILL_WORDS, streams: int = BATCH_STREAMS) -> None:
        self._random = random.Random()
        self._text = " ".join(self._random.choices(_WORDS, k=words))
        self._topics = self._random.sample(_WORDS, streams)
        self._has_photo: set[BenchClient] = set()

    def photo(self, client: BenchClient) -> Sample:
        self._has_photo.add(client)
        return _seconds(client.chat([self._image, _text("What is in this picture?")], 1))

    def again(self, client: BenchClient) -> Sample:
        self._show_photo(client)
        return _seconds(client.chat([self._image, _text("Which colours stand out?")], 1))

    def moved(self, client: BenchClient) -> Sample:
        self._show_photo(client)
        return _seconds(client.chat([_text("A friend sent me this."), self._image, _text("Where could it be?")], 1))

    def prefill(self, client: BenchClient) -> Sample:
        reply = client.chat(self._text, 1)
        return Sample(reply.prompt_tokens / reply.seconds, reply.prompt_tokens, reply.cached_tokens)

    def decode(self, client: BenchClient) -> Sample:
        reply = client.chat(_STORY.format("sea"), DECODE_TOKENS)
        return Sample(reply.completion_tokens / reply.seconds, reply.prompt_tokens, reply.cached_tokens)

    def batch(self, client: BenchClient) -> Sample:
        started = time.perf_counter()
        replies = client.chat_together([_STORY.format(topic) for topic in self._topics], BATCH_TOKENS)
        rate = sum(reply.completion_tokens for reply in replies) / (time.perf_counter() - started)
        return Sample(rate, sum(r.prompt_tokens for r in replies), sum(r.cached_tokens for r in replies))

    @functools.cached_property
    def _image(self) -> dict[str, Any]:
        file = io.BytesIO()
        draw_picture(self._random.getrandbits(64)).save(file, "JPEG", quality=95)
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    def _show_photo(self, client: BenchClient) -> None:
        if client not in self._has_photo:
            self.photo(client)


def measure(
    clients: Sequence[BenchClient], workloads: Sequence[str], repeats: int, new_round: Callable[[], Round] = Round
) -> Samples:
    """The servers take turns at each workload, so that a slow spell of the machine falls on all of them."""
    samples: Samples = {workload: {client.name: [] for client in clients} for workload in workloads}
    for client in clients:
        client.chat(_STORY.format("sea"), 8)  # This is not timed, since a first request pays for what is set up lazily.
    for number in range(repeats):
        inputs = new_round()
        first = number % len(clients)
        for workload in workloads:
            for client in (*clients[first:], *clients[:first]):
                sample: Sample = getattr(inputs, workload)(client)
                samples[workload][client.name].append(sample)
                note(f"Round {number + 1}/{repeats}, {workload}, {client.name}: {sample.value:.4g} {unit_of(workload)}")
    return samples


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _seconds(reply: TimedReply) -> Sample:
    return Sample(reply.seconds, reply.prompt_tokens, reply.cached_tokens)

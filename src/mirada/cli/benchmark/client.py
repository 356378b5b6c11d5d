"""Asks an OpenAI-compatible server.

It may share its cores with that server, so it uses the lightest HTTP client and parses a stream only at its end.
"""

import http.client
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from mirada.core.checks import check_setting, show
from mirada.core.errors import MiradaError

TIMEOUT_SECONDS = 1800


class BenchError(MiradaError):
    """A server gave nothing that could be timed fairly."""


@dataclass(frozen=True)
class TimedReply:
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class BenchClient:
    def __init__(self, base_url: str, api_key: str | None = None, name: str | None = None) -> None:
        self.name = name or base_url
        check_setting.that(base_url.startswith(("http://", "https://")), "base_url", "an http or https URL", base_url)
        self._url = base_url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        listing = self._send("GET", "/models")
        try:
            self.model = str(json.loads(listing)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise BenchError(f"{self.name} lists no model: {show(listing)}") from None

    def chat(self, content: Any, tokens: int) -> TimedReply:
        """Streams a greedy answer of exactly that many tokens."""
        request = {
            "model": self.model,
            "messages": [{"role": "user", "content": content}],
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body = json.dumps(request).encode()
        started = time.perf_counter()
        stream = self._send("POST", "/chat/completions", body)
        reply = self._read_usage(stream, time.perf_counter() - started)
        if reply.completion_tokens != tokens:
            made = f"{self.name} produced {reply.completion_tokens} tokens, not the {tokens} asked for"
            raise BenchError(f"{made}; it must honour ignore_eos and have the room")
        return reply

    def chat_together(self, contents: Sequence[Any], tokens: int) -> list[TimedReply]:
        with ThreadPoolExecutor(len(contents)) as pool:
            return list(pool.map(lambda content: self.chat(content, tokens), contents))

    def _read_usage(self, stream: str, seconds: float) -> TimedReply:
        lines = [line[5:].strip() for line in stream.split("\n") if line.startswith("data:")]
        try:
            chunks = [json.loads(line) for line in lines if line != "[DONE]"]
            if errors := [chunk["error"] for chunk in chunks if chunk.get("error")]:
                raise BenchError(f"{self.name} failed in mid-stream: {show(json.dumps(errors[0]))}")
            usage = [chunk["usage"] for chunk in chunks if chunk.get("usage")][-1]
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            return TimedReply(seconds, int(usage["prompt_tokens"]), int(cached), int(usage["completion_tokens"]))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BenchError(f"{self.name} sent no stream with usage; its reply ends {show(stream[-150:])}") from None

    def _send(self, method: str, route: str, body: bytes | None = None) -> str:
        try:
            url = urlsplit(self._url + route)
            kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
            connection = kind(url.netloc, timeout=TIMEOUT_SECONDS)
            try:
                connection.request(method, url.path, body, self._headers)
                response = connection.getresponse()
                text = response.read().decode(errors="replace")
            finally:
                connection.close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BenchError(f"no answer from {self.name}: {error}") from None
        if response.status != 200:
            raise BenchError(f"{self.name} answered {route} with HTTP {response.status}: {text[:300]}")
        return text

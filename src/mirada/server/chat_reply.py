"""The engine's outputs as a chat completion, whole or in chunks."""

import contextlib
import time
import uuid
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mirada.core.errors import MiradaError
from mirada.core.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from mirada.server.chat_request import ChatRequest
from mirada.server.errors import error_body
from mirada.server.transport import DONE, Events, event

if TYPE_CHECKING:
    from mirada.engine.async_llm import Stream
    from mirada.prompt.tokenizer import Tokenizer

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass
class _Sent:
    """How much of one answer the client has."""

    characters: int = 0
    tokens: int = 0
    begun: bool = False
    ended: bool = False


class ChatReply:
    def __init__(self, request: ChatRequest, model: str, tokenizer: "Tokenizer") -> None:
        self.id = f"chatcmpl-{uuid.uuid4().hex}"
        self._request, self._tokenizer = request, tokenizer
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}

    async def whole(self, outputs: "Stream") -> Json:
        async with contextlib.aclosing(outputs):
            while not (output := await anext(outputs)).finished:
                pass
        choices = [
            self._choice(answer, 0, message={"role": "assistant", "content": answer.text}) for answer in output.outputs
        ]
        return {**self._head, "choices": choices, "usage": _usage(output), **_extras(output)}

    async def events(self, outputs: "Stream") -> Events:
        sent = [_Sent() for _ in range(self._request.params.n)]
        async with contextlib.aclosing(outputs):
            try:
                async for output in outputs:
                    if chunks := self._chunks(output, sent):
                        yield b"".join(map(event, chunks))
            except MiradaError as error:
                if not any(answer.begun for answer in sent):
                    raise
                yield event(error_body(error))
        yield DONE

    def _chunks(self, output: RequestOutput, sent: list[_Sent]) -> list[Json]:
        # One choice to a chunk: many clients read only the first.
        choices = (self._news(answer, known) for answer, known in zip(output.outputs, sent, strict=True))
        chunks: list[Json] = [{**self._head, "choices": [choice]} for choice in choices if choice]
        if output.finished:
            if self._request.include_usage:
                chunks.append({**self._head, "choices": [], "usage": _usage(output)})
            chunks[-1] |= _extras(output)
        return chunks

    def _news(self, answer: CompletionOutput, sent: _Sent) -> Json | None:
        """Also marks them as sent."""
        text = answer.text[sent.characters :]
        if sent.ended or (sent.begun and not text and not answer.finished()):
            return None
        delta = {"content": text} if sent.begun else {"role": "assistant", "content": text}
        choice = self._choice(answer, sent.tokens, delta=delta)
        sent.characters, sent.tokens = len(answer.text), len(answer.token_ids)
        sent.begun, sent.ended = True, answer.finished()
        return choice

    def _choice(self, answer: CompletionOutput, start: int, **content: Json) -> Json:
        logprobs = None
        if answer.logprobs is not None:
            positions = zip(answer.token_ids[start:], answer.logprobs[start:], strict=True)
            logprobs = {"content": [self._position(token, entries) for token, entries in positions]}
        ending = {"stop_reason": answer.stop_reason} if answer.finished() else {}
        return {"index": answer.index, **content, "logprobs": logprobs, "finish_reason": answer.finish_reason, **ending}

    def _position(self, token: int, entries: Logprobs) -> Json:
        likeliest = sorted(entries.items(), key=lambda item: item[1].rank)[: self._request.params.logprobs]
        return {**self._token(token, entries[token]), "top_logprobs": [self._token(*item) for item in likeliest]}

    def _token(self, token: int, entry: Logprob) -> Json:
        spelling = list(self._tokenizer.token_bytes(token))
        return {"token": entry.decoded_token, "logprob": max(LEAST_LOGPROB, entry.logprob), "bytes": spelling}


def _usage(output: RequestOutput) -> Json:
    prompt, completion = len(output.prompt_token_ids), sum(len(answer.token_ids) for answer in output.outputs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": output.num_cached_tokens},
    }


def _extras(output: RequestOutput) -> Json:
    """What a finished reply has beyond OpenAI's fields."""
    extras: Json = {"media": output.media, "timings": output.timings}
    if output.prompt_logprobs is not None:
        extras["prompt_logprobs"] = [entries and _by_token_id(entries) for entries in output.prompt_logprobs]
    return extras


def _by_token_id(entries: Logprobs) -> Json:
    return {
        str(token): {"logprob": max(LEAST_LOGPROB, e.logprob), "rank": e.rank, "decoded_token": e.decoded_token}
        for token, e in entries.items()
    }

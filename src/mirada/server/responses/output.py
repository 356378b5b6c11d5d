"""Makes a response's items from the pieces of an answer, and the events that tell of them."""

import itertools
import secrets
from collections.abc import Sequence
from typing import Any, cast

from mirada.output.replies import Call, Content, Piece, Reasoning
from mirada.server.responses.tokens import LogprobSorter
from mirada.server.wire.chat_reply import TokenLogprob
from mirada.server.wire.responses_reply import ItemStatus, OutputItem, ResponseEvent
from mirada.server.wire.sampling import Json

_TEXT_OF = {"message": "output_text", "reasoning": "reasoning_text", "function_call": "function_call_arguments"}


class OutputItems:
    """One item is open at a time. An event is sent later than it is made, so nothing in one is ever changed."""

    def __init__(self) -> None:
        self.items: list[OutputItem] = []
        """The items that are closed."""
        self.logprobs: LogprobSorter | None = None
        self._open: Json = {}
        self._texts: list[str] = []
        self._token_places: list[int] = []
        """The places of the open item's tokens in the answer."""
        self._calls = 0
        self._events: list[ResponseEvent] = []
        self._numbers = itertools.count()

    @property
    def is_empty(self) -> bool:
        return not (self.items or self._open)

    def add(self, piece: Piece) -> None:
        """A call's arguments come straight after it."""
        if isinstance(piece, Call):
            self._begin("function_call", "fc", call_id=_new_id("call"), name=piece.name, arguments="")
            self._calls += 1
            return
        if isinstance(piece, Content) and self._open.get("type") != "message":
            self._begin("message", "msg", role="assistant", content=[])
        elif isinstance(piece, Reasoning) and self._open.get("type") != "reasoning":
            self._begin("reasoning", "rs", summary=[], content=[])
        self._texts.append(piece.text)
        self._emit_text("delta", self._new_logprobs(), delta=piece.text)

    def close(self, status: ItemStatus) -> None:
        if not self._open:
            return
        text = "".join(self._texts)
        self._new_logprobs()
        logprobs = self._logprobs_at(self._token_places)
        if self._open["type"] == "function_call":
            self._emit_text("done", logprobs, name=self._open["name"], arguments=text)
            filled: Json = {"arguments": text}
        else:
            self._emit_text("done", logprobs, text=text)
            filled = {"content": [self._emit_part("done", text, logprobs)]}
        item = cast(OutputItem, self._open | filled | {"status": status})
        self.emit("output_item.done", output_index=len(self.items), item=item)
        self.items.append(item)
        self._open = {}
        self._texts = []
        self._token_places = []

    def emit(self, kind: str, **fields: Any) -> None:
        event = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        self._events.append(cast(ResponseEvent, event))

    def take_events(self) -> list[ResponseEvent]:
        events = self._events
        self._events = []
        return events

    def _begin(self, kind: str, prefix: str, **fields: Any) -> None:
        self.close("completed")
        self._open = {"id": _new_id(prefix), "type": kind, "status": "in_progress", **fields}
        self.emit("output_item.added", output_index=len(self.items), item=self._open)
        if kind != "function_call":
            self._emit_part("added", "", [])

    def _new_logprobs(self) -> Sequence[TokenLogprob]:
        new = self.logprobs.take(self._calls) if self.logprobs and self._open["type"] == "message" else []
        self._token_places += new
        return self._logprobs_at(new)

    def _logprobs_at(self, places: list[int]) -> Sequence[TokenLogprob]:
        return self.logprobs.at(places) if self.logprobs else []

    def _emit_text(self, stage: str, logprobs: Sequence[TokenLogprob], **fields: Any) -> None:
        kind = self._open["type"]
        fields |= {"logprobs": logprobs} if kind == "message" else {}
        self.emit(f"{_TEXT_OF[kind]}.{stage}", **self._place(), **fields)

    def _emit_part(self, stage: str, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        kind = self._open["type"]
        part: Json = {"type": _TEXT_OF[kind], "text": text}
        part |= {"annotations": [], "logprobs": logprobs} if kind == "message" else {}
        self.emit(f"content_part.{stage}", **self._place(), part=part)
        return part

    def _place(self) -> Json:
        place = {"item_id": self._open["id"], "output_index": len(self.items)}
        return place if self._open["type"] == "function_call" else place | {"content_index": 0}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"

"""A model's two formats together, their names in settings, and the reader of one answer."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from mirada.core.checks import check_setting
from mirada.families.replies.bare_calls import BareCalls
from mirada.families.replies.calls import Tool, ToolFormat
from mirada.families.replies.json_calls import JsonCalls
from mirada.families.replies.stream import Content, Parser, Piece, Stream
from mirada.families.replies.tagged_calls import TaggedCalls
from mirada.families.replies.tags import GLM_TAGS, QWEN_TAGS
from mirada.families.replies.thinking import Thinking

TOOL_FORMATS: Mapping[str, ToolFormat] = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "qwen3_json", "ernie45"), JsonCalls()),
    **dict.fromkeys(("glm45", "glm47", "glm"), TaggedCalls(GLM_TAGS)),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), TaggedCalls(QWEN_TAGS)),
    **dict.fromkeys(("llama3_json", "llama3"), BareCalls()),
}
THINKING_FORMATS: Mapping[str, Thinking | None] = {
    **dict.fromkeys(("qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1", "glm45", "glm47"), Thinking()),
    "ernie45": Thinking(),
    "none": None,
}


class ReplyReader:
    """Takes one answer apart. Joined, its pieces are the same however the text is split."""

    def __init__(self, stream: Stream, parser: Parser[None]) -> None:
        self._stream, self._parser = stream, parser

    def feed(self, text: str) -> list[Piece]:
        self._stream.add(text)
        next(self._parser, None)
        found, self._stream.pieces = self._stream.pieces, []
        return _joined(found)

    def finish(self) -> list[Piece]:
        """What was kept back."""
        self._stream.ended = True
        return self.feed("")


@dataclass(frozen=True)
class ReplyFormat:
    tools: ToolFormat = TOOL_FORMATS["hermes"]
    thinking: Thinking | None = THINKING_FORMATS["qwen3"]
    """On a `Layout`, how the family would think. On a `Frontend`, None unless this checkpoint does."""
    thinks_unasked: bool = False
    """Whether a checkpoint may think although its template never opens a thought."""
    answer: tuple[str, ...] = ()
    """The two tags around what follows a thought. On a `Frontend`, only if they are tokens of this checkpoint."""

    @property
    def markers(self) -> tuple[str, ...]:
        """With those of every form of call, since a checkpoint's template may choose another than its family's."""
        thought = (self.thinking.opening, self.thinking.closing) if self.thinking else ()
        calls = (marker for form in (self.tools, *TOOL_FORMATS.values()) for marker in form.markers)
        return (*calls, *thought, *self.answer)

    def override(self, tool_call_parser: str | None, reasoning_parser: str | None) -> Self:
        tools, thinking = self.tools, self.thinking
        if tool_call_parser is not None:
            check_setting.choice("tool_call_parser", tool_call_parser, TOOL_FORMATS)
            tools = TOOL_FORMATS[tool_call_parser]
        if reasoning_parser is not None:
            check_setting.choice("reasoning_parser", reasoning_parser, THINKING_FORMATS)
            thinking = THINKING_FORMATS[reasoning_parser]
        return replace(self, tools=tools, thinking=thinking)

    def starts_thinking(self, prompt_tail: str) -> bool:
        """Whether the prompt ends inside a thought."""
        return self.thinking is not None and self.thinking.is_open(prompt_tail)

    def may_think(self, prompt_tail: str) -> bool:
        """Whether the answer may open a thought: the prompt has neither opened nor closed one."""
        return self.thinking is not None and self.thinking.may_open(prompt_tail)

    def strict_grammar(self, tools: Sequence[Tool], parallel: bool) -> str | None:
        """For an answer that is free to call a tool or not. None unless a tool is `strict`."""
        if not any(tool["function"].get("strict") for tool in tools):
            return None
        held = [tool if tool["function"].get("strict") else _with_any_arguments(tool) for tool in tools]
        return self.tools.grammar_among_text(held, parallel)

    def reader(self, prompt: str, tools: Sequence[Tool]) -> ReplyReader:
        """With no tools, their markup is ordinary content."""
        stream, functions = Stream(), {tool["function"]["name"]: tool["function"] for tool in tools}
        return ReplyReader(stream, self._read(stream, prompt, functions))

    def _read(self, stream: Stream, prompt: str, functions: Mapping[str, Any]) -> Parser[None]:
        openings = self.tools.openings if functions else ()
        markers = list(openings)
        space = ""
        calls = 0
        if self.thinking:
            space = yield from self.thinking.read(stream, prompt)
        if self.thinking and self.answer and (yield from stream.skip(self.answer[0])):
            space, markers = "", [*markers, self.answer[1]]
            yield from stream.space()
        if not markers:
            yield from stream.rest(space)
            return
        space += yield from stream.space()
        may_be_json = not self.tools.tagged and (yield from stream.peek()) == "{"
        while (before := (yield from stream.text_before(markers, Content, space))) is not None:
            space = ""
            if (opening := (yield from stream.skip_any(openings))) is None:
                stream.take(len(self.answer[1]))
                space = yield from stream.space()
                if not (yield from stream.peek()):
                    return
            elif (taken := (yield from self.tools.read(stream, functions, calls))) is None:
                calls += 1
                yield from stream.space()
            else:
                stream.pieces.append(Content(before + opening + taken))
                if may_be_json and not calls:
                    yield from stream.rest()
                    return


def _with_any_arguments(tool: Tool) -> Tool:
    return {"function": {"name": tool["function"]["name"], "parameters": {"type": "object"}}}


def _joined(pieces: Sequence[Piece]) -> list[Piece]:
    """Neighbours of one kind become one piece."""
    joined: list[Piece] = []
    for _, group in itertools.groupby(pieces, lambda piece: (type(piece), getattr(piece, "index", None))):
        run: list[Any] = list(group)
        joined.append(run[0] if len(run) == 1 else replace(run[0], text="".join(piece.text for piece in run)))
    return joined

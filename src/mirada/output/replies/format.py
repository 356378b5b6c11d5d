"""A model's two formats together, their names in settings, and the reader of one answer."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from mirada.core.checks import check_setting
from mirada.output.replies.bare_calls import BareCalls
from mirada.output.replies.calls import Tool, ToolFormat
from mirada.output.replies.gemma_calls import GemmaCalls
from mirada.output.replies.json_calls import JsonCalls
from mirada.output.replies.stream import Content, Parser, Piece, ReplyStream
from mirada.output.replies.tagged_calls import TaggedCalls
from mirada.output.replies.tags import GLM_TAGS, QWEN_TAGS
from mirada.output.replies.thinking import GEMMA4_THINKING, Thinking

TOOL_FORMATS: Mapping[str, ToolFormat] = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "qwen3_json", "ernie45"), JsonCalls()),
    **dict.fromkeys(("glm45", "glm47", "glm"), TaggedCalls(GLM_TAGS)),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), TaggedCalls(QWEN_TAGS)),
    **dict.fromkeys(("llama3_json", "llama3"), BareCalls()),
    "gemma4": GemmaCalls(),
}
THINKING_FORMATS: Mapping[str, Thinking | None] = {
    **dict.fromkeys(("qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1", "glm45", "glm47"), Thinking()),
    "ernie45": Thinking(),
    "gemma4": GEMMA4_THINKING,
    "none": None,
}


class ReplyReader:
    """Takes one answer apart. Joined, its pieces are the same however the text is split."""

    def __init__(self, stream: ReplyStream, parser: Parser[None]) -> None:
        self._stream = stream
        self._parser = parser

    def feed(self, text: str) -> list[Piece]:
        self._stream.add(text)
        next(self._parser, None)
        found = _joined(self._stream.pieces)
        self._stream.pieces = []
        return found

    def finish(self) -> list[Piece]:
        """Ends the answer, and returns what was kept back."""
        self._stream.ended = True
        return self.feed("")


@dataclass(frozen=True)
class ReplyFormat:
    tools: ToolFormat = TOOL_FORMATS["hermes"]
    thinking: Thinking | None = THINKING_FORMATS["qwen3"]
    """On a `Layout`, how the family would think, if it can. On a `Frontend`, None unless this checkpoint does."""
    thinks_unasked: bool = False
    """Whether a checkpoint may think although its template never opens a thought."""
    answer: tuple[str, ...] = ()
    """The two tags around what follows a thought. On a `Frontend`, only if they are tokens of this checkpoint."""

    @property
    def markers(self) -> tuple[str, ...]:
        """With those of every form of call, since a checkpoint's template may choose another than its family's."""
        thought = self.thinking.markers if self.thinking else ()
        calls = (marker for form in (self.tools, *TOOL_FORMATS.values()) for marker in form.markers)
        return (*calls, *thought, *self.answer)

    def override(self, tool_call_parser: str | None, reasoning_parser: str | None) -> Self:
        tools = self.tools
        thinking = self.thinking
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
        stream = ReplyStream()
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        return ReplyReader(stream, self._read(stream, prompt, functions))

    def _read(self, stream: ReplyStream, prompt: str, functions: Mapping[str, Any]) -> Parser[None]:
        """Reads the thought, and then the rest."""
        openings = self.tools.openings if functions else ()
        markers = list(openings)
        space = ""
        if self.thinking:
            space = yield from self.thinking.read(stream, prompt)
        if self.thinking and self.answer and (yield from stream.skip(self.answer[0])):
            markers.append(self.answer[1])
            space = ""
            yield from stream.space()
        if markers:
            yield from self._read_content_and_calls(stream, functions, markers, space)
        else:
            yield from stream.rest(space)

    def _read_content_and_calls(
        self, stream: ReplyStream, functions: Mapping[str, Any], markers: Sequence[str], space: str
    ) -> Parser[None]:
        """`markers` are those that open a call or close the answer. `space` has been taken but not handed on."""
        openings = self.tools.openings if functions else ()
        space += yield from stream.space()
        may_be_json = not self.tools.tagged and (yield from stream.peek()) == "{"
        calls = 0
        while True:
            space_before = yield from stream.text_before(markers, Content, space)
            if space_before is None:
                return
            space = ""
            opening = yield from stream.skip_any(openings)
            if opening is None:
                # The marker is the answer's closing tag, which is dropped.
                stream.take(len(self.answer[1]))
                space = yield from stream.space()
                if not (yield from stream.peek()):
                    return
                continue
            not_a_call = yield from self.tools.read(stream, functions, calls)
            if not_a_call is None:
                calls += 1
                yield from stream.space()
                continue
            stream.pieces.append(Content(space_before + opening + not_a_call))
            if may_be_json and not calls:
                # An answer that is one piece of other JSON holds no calls, whatever objects are inside it.
                yield from stream.rest()
                return


QWEN3_5_REPLIES = ReplyFormat(tools=TOOL_FORMATS["qwen3_coder"])
# The template asks for a thought in the system turn, and the model opens it.
GEMMA4_REPLIES = ReplyFormat(tools=TOOL_FORMATS["gemma4"], thinking=GEMMA4_THINKING, thinks_unasked=True)


def _with_any_arguments(tool: Tool) -> Tool:
    return {"function": {"name": tool["function"]["name"], "parameters": {"type": "object"}}}


def _joined(pieces: Sequence[Piece]) -> list[Piece]:
    """Neighbours of one kind become one piece."""
    joined: list[Piece] = []
    for _, group in itertools.groupby(pieces, lambda piece: (type(piece), getattr(piece, "index", None))):
        run: list[Any] = list(group)
        joined.append(run[0] if len(run) == 1 else replace(run[0], text="".join(piece.text for piece in run)))
    return joined

"""Thinking between two markers, at the start of an answer."""

from dataclasses import dataclass

from mirada.output.replies.stream import Parser, Reasoning, ReplyStream


@dataclass(frozen=True)
class Thinking:
    opening: str = "<think>"
    closing: str = "</think>"
    turn: str = ""
    """What the chat template writes before an answer. It tells the answer's markers from those that a user typed."""
    label: str = ""
    """The end of `opening` that is ordinary text, and not part of its token."""
    switch: str = ""
    """The token with which a system message turns thinking on."""
    restarts: tuple[str, ...] = ()
    """Other markup after which an answer begins, where a tool's result is followed by no new turn."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All of the markup that a vocabulary may have as special tokens."""
        return tuple(filter(None, (self.opening.removesuffix(self.label), self.closing, self.switch)))

    def is_open(self, prompt: str) -> bool:
        """Whether the prompt ends inside a thought."""
        begun = self._answer_in(prompt)
        if begun is None:
            return prompt.rstrip().endswith(self.opening)
        return begun.rpartition(self.closing)[2].lstrip().startswith(self.opening)

    def may_open(self, prompt: str) -> bool:
        """Whether the answer may open a thought."""
        begun = self._answer_in(prompt)
        if begun is None:
            return not prompt.rstrip().endswith((self.opening, self.closing))
        return not begun.strip()

    def read(self, stream: ReplyStream, prompt: str) -> Parser[str]:
        """Returns the whitespace that it took from an answer with no thought."""
        is_open = self.is_open(prompt)
        if not is_open and not self.may_open(prompt):
            return ""
        # An answer that goes on in the middle of a thought keeps its first whitespace.
        if not is_open or prompt.rstrip().endswith(self.opening):
            space = yield from stream.space()
            opened = yield from stream.skip(self.opening)
            if not (opened or is_open):
                return space
            yield from stream.space()
        yield from stream.text_before([self.closing], Reasoning)
        yield from stream.skip(self.closing)
        yield from stream.space()
        return ""

    def _answer_in(self, prompt: str) -> str | None:
        """The part of the answer that the prompt already holds, if its start can be seen."""
        starts = [marker for marker in (self.turn, *self.restarts) if marker and marker in prompt]
        return min((prompt.rpartition(marker)[2] for marker in starts), key=len, default=None)


GEMMA4_THINKING = Thinking(
    opening="<|channel>thought",
    closing="<channel|>",
    label="thought",
    switch="<|think|>",
    restarts=("<tool_response|>", "<turn|>"),
)

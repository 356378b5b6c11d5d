"""Thinking between two markers, at the start of an answer."""

from dataclasses import dataclass

from mirada.families.replies.stream import Parser, Reasoning, Stream


@dataclass(frozen=True)
class Thinking:
    opening: str = "<think>"
    closing: str = "</think>"
    turn: str = ""
    """What the chat template writes before an answer. It tells the answer's markers from those that a user typed."""

    def is_open(self, prompt: str) -> bool:
        begun = self._begun(prompt)
        if begun is None:
            return prompt.rstrip().endswith(self.opening)
        return begun.rpartition(self.closing)[2].lstrip().startswith(self.opening)

    def may_open(self, prompt: str) -> bool:
        begun = self._begun(prompt)
        return not (prompt.rstrip().endswith((self.opening, self.closing)) if begun is None else begun.strip())

    def read(self, stream: Stream, prompt: str) -> Parser[str]:
        """Returns the whitespace that it took from an answer with no thought."""
        is_open = self.is_open(prompt)
        if not is_open and not self.may_open(prompt):
            return ""
        if not is_open or prompt.rstrip().endswith(self.opening):  # or else the answer goes on in mid-sentence
            space = yield from stream.space()
            if not (yield from stream.skip(self.opening)) and not is_open:
                return space
            yield from stream.space()
        yield from stream.text_before([self.closing], Reasoning)
        yield from stream.skip(self.closing)
        yield from stream.space()
        return ""

    def _begun(self, prompt: str) -> str | None:
        """The part of the answer that the prompt already holds, if its start can be seen."""
        return prompt.rpartition(self.turn)[2] if self.turn and self.turn in prompt else None

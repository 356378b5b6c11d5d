"""One answer as its user sees it: the text so far, and why it stopped."""

from collections import abc

from mirada.core.outputs import CompletionOutput, FinishReason, Logprobs
from mirada.core.step import ChunkResult
from mirada.core.structured import RepetitionDetectionParams
from mirada.engine.logprobs import LogprobList
from mirada.engine.repetition import Repetition
from mirada.prompt.detokenizer import Detokenizer
from mirada.prompt.tokenizer import Tokenizer
from mirada.scheduler.sequence import Constraint, Sequence


class Completion:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        tokenizer: Tokenizer,
        most_tokens: int,
        logprobs: type[LogprobList] = LogprobList,
    ) -> None:
        self.sequence, self._params = sequence, sequence.params
        self._index, self._tokenizer, self._most_tokens = index, tokenizer, most_tokens
        sequence.longest = len(sequence.tokens) + most_tokens
        self._detokenizer = Detokenizer(tokenizer, self._params.skip_special_tokens)
        self._stops = list(self._params.stop or ())
        self._overlap = max(map(len, self._stops), default=1) - 1  # what may yet turn out to begin a stop string
        loops = self._params.repetition_detection
        self._repetition = Repetition(loops) if isinstance(loops, RepetitionDetectionParams) else None
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs = logprobs(tokenizer)
        self._cumulative = 0.0
        self._stop_reason: int | str | None = None
        self._prompt_logprobs = logprobs(tokenizer)
        self._prompt_logprobs.append(None)
        self.finish_reason: FinishReason | None = None

    @property
    def prompt_logprobs(self) -> abc.Sequence[Logprobs | None]:
        return self._prompt_logprobs.so_far()

    def add(self, result: ChunkResult) -> int:
        """How many of its tokens came before the answer's end."""
        for entries in result.prompt_logprobs or ():
            self._prompt_logprobs.append(entries)
        for index, token in enumerate(result.token_ids):
            self._token_ids.append(token)
            if result.logprobs:
                self._logprobs.append(result.logprobs[index])
                self._cumulative += result.logprobs[index][token].logprob
            # The constraint has already heard them all, so it speaks of the last.
            self._take(token, self.sequence.constraint if index == len(result.token_ids) - 1 else None)
            if self.finish_reason:
                return index + 1
        return len(result.token_ids)

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._append(self._detokenizer.finish())

    def output(self) -> CompletionOutput:
        """The text of a later output always begins with this one's."""
        held = 0 if self.finish_reason or self._params.include_stop_str_in_output else self._overlap
        reported = self._params.logprobs is not None
        return CompletionOutput(
            index=self._index,
            text=self._text[: max(0, len(self._text) - held)],
            token_ids=list(self._token_ids),
            cumulative_logprob=self._cumulative if reported else None,
            logprobs=self._logprobs.so_far() if reported else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )

    def _take(self, token: int, constraint: Constraint | None) -> None:
        may_end = token in self.sequence.end_tokens  # which hold the stop tokens too
        asked = may_end and token in (self._params.stop_token_ids or ())
        ends = asked or (may_end and not self._params.ignore_eos)
        if not ends or self._params.include_stop_str_in_output:
            self._append(self._detokenizer.add(token))
        if self.finish_reason:
            return
        loops = self._repetition and self._repetition.loops_with(token)
        if constraint and constraint.failure:
            self._stop_reason = f"structured_outputs failed: {constraint.failure}"
            self.finish_reason = "error"
        elif ends or (constraint and constraint.complete):
            self._stop_reason = token if asked else None
            self.finish("stop")
        elif len(self._token_ids) >= self._most_tokens:
            self.finish("length")
        elif loops and len(self._token_ids) >= self._params.min_tokens:
            self._stop_reason = "repetition_detected"
            self.finish("repetition")

    def _append(self, text: str) -> None:
        """Stops at the stop string that is completed first."""
        known = len(self._text)
        self._text += text
        if not (text and self._stops) or len(self._token_ids) <= self._params.min_tokens:
            return
        starts = ((self._text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops)
        if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, self._stop_reason = min(found)
            self._text = self._text[: end if self._params.include_stop_str_in_output else start]
            self.finish_reason = "stop"

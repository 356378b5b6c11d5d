"""One generated answer: its tokens, text and logprobs, and the rules that stop it."""

from typing import cast

from mirada.core.outputs import CompletionOutput, FinishReason
from mirada.core.step import ChunkResult
from mirada.core.structured import RepetitionDetectionParams
from mirada.output.alignment import AlignmentRecord
from mirada.output.answer import AnswerBuilder
from mirada.output.logprobs import LogprobList
from mirada.output.partial import ListPrefix, PartialOutput
from mirada.output.repetition import RepetitionDetector
from mirada.output.text import AnswerText
from mirada.output.tokenizer import TokenSpeller
from mirada.scheduler.sequence import Constraint, Sequence


class Completion(AnswerBuilder):
    def __init__(
        self, index: int, sequence: Sequence, tokenizer: TokenSpeller, max_tokens: int, compact: bool = False
    ) -> None:
        """`compact` is for a reader that only passes outputs on, as the server does. The logprobs are then packed,
        and until the answer ends its `token_ids` are a view that can be counted and sliced, and not a list."""
        super().__init__(sequence)
        sequence.max_length = len(sequence.tokens) + max_tokens
        params = sequence.params
        self._params = params
        self._index = index
        self._max_tokens = max_tokens
        self._compact = compact
        self._text = AnswerText(tokenizer, params)
        self._stop_reason: int | str | None = None
        self._repetition: RepetitionDetector | None = None
        if isinstance(params.repetition_detection, RepetitionDetectionParams):
            self._repetition = RepetitionDetector(params.repetition_detection)
        self._logprobs = LogprobList(tokenizer, packed=compact)
        self._cumulative_logprob = 0.0
        self.prompt_logprobs = LogprobList(tokenizer, packed=compact)
        self.prompt_logprobs.append(None)
        self._alignment = AlignmentRecord() if sequence.aligns else None

    def add(self, result: ChunkResult) -> int:
        for entries in result.prompt_logprobs:
            self.prompt_logprobs.append(entries)
        if self._alignment:
            self._alignment.add(result)
        taken = 0
        for token in result.token_ids:
            if result.logprobs:
                entries = result.logprobs[taken]
                self._logprobs.append(entries)
                self._cumulative_logprob += entries[token].logprob
            taken += 1
            # The constraint has already heard all the tokens of the step, so its state is that after the last.
            constraint = self.sequence.constraint if taken == len(result.token_ids) else None
            self._add_token(token, constraint)
            if self.finish_reason:
                break
        return taken

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        stop_string = self._text.finish(may_stop=len(self.token_ids) > self._params.min_tokens)
        if stop_string is not None:
            self._stop_at(stop_string)

    def start_over(self) -> None:
        self.sequence.start_over(scored=len(self.prompt_logprobs))

    def output(self) -> CompletionOutput:
        """The text of a later output always begins with this one's."""
        if self.finish_reason:
            token_ids = list(self.token_ids)
            output = CompletionOutput(self._index, self._text.whole(), token_ids)
            output.finish_reason = self.finish_reason
            output.stop_reason = self._stop_reason
        else:
            kind = CompletionOutput if self._compact else PartialOutput
            token_ids = cast("list[int]", ListPrefix(self.token_ids))
            output = kind(self._index, self._text.settled(), token_ids)
        if self._params.logprobs is not None:
            output.cumulative_logprob = self._cumulative_logprob
            output.logprobs = self._logprobs.snapshot() if self.finish_reason else self._logprobs.view()
        if prediction := self.sequence.prediction:
            output.accepted_prediction_tokens = prediction.accepted
            output.rejected_prediction_tokens = prediction.rejected if self.finish_reason else 0
        return self._alignment.added_to(output) if self._alignment and self.finish_reason else output

    def _add_token(self, token: int, constraint: Constraint | None) -> None:
        """Applies the stop rules, in order of precedence. This runs for every token of every stream."""
        params = self._params
        self.token_ids.append(token)
        if self.sequence.prediction:
            self.sequence.prediction.hear(token)
        length = len(self.token_ids)
        # The end tokens of a sequence are the model's and the request's `stop_token_ids`.
        is_end = token in self.sequence.end_tokens and (not params.ignore_eos or self._is_stop_token(token))

        if not is_end or params.include_stop_str_in_output:
            stop_string = self._text.add(token, length > params.min_tokens)
            if stop_string is not None:
                self._stop_at(stop_string)
                return
        is_looping = self._repetition is not None and self._repetition.loops_with(token)

        if constraint and constraint.failure:
            self._stop_reason = f"structured_outputs failed: {constraint.failure}"
            self.finish_reason = "error"
        elif is_end or (constraint and constraint.complete):
            self._stop_reason = token if is_end and self._is_stop_token(token) else None
            self.finish("stop")
        elif length >= self._max_tokens:
            self.finish("length")
        elif is_looping and length >= params.min_tokens:
            self._stop_reason = "repetition_detected"
            self.finish("repetition")

    def _is_stop_token(self, token: int) -> bool:
        return token in (self._params.stop_token_ids or ())

    def _stop_at(self, stop_string: str) -> None:
        self._stop_reason = stop_string
        self.finish_reason = "stop"

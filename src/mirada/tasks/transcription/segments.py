"""Makes an answer's phrases into segments, with times in the recording."""

import itertools
import math
from collections.abc import Sequence

from mirada.families.speech import Phrase, Speech
from mirada.output.alignment import AlignedOutput
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.tasks.transcription.alignment import first_rows
from mirada.tasks.transcription.answer import WindowAnswer, doubted_by_both
from mirada.tasks.transcription.records import Segment, Word
from mirada.tasks.transcription.stretch import Stretch
from mirada.tasks.transcription.words import PlacedWord, TimedToken, place_words


class SegmentMaker:
    """One serves one answer."""

    def __init__(self, tokenizer: Tokenizer, window: Stretch, answer: WindowAnswer, language: str) -> None:
        self._tokenizer = tokenizer
        self._window = window
        self._answer = answer
        self._language = language
        self.left_out: list[Stretch] = []
        """The pieces of the window whose words `by_words` took for invented."""

    def by_timestamps(self, phrases: Sequence[Phrase]) -> list[list[Segment]]:
        """A segment for each phrase, at the times that the model wrote."""
        segments = []
        for phrase in phrases:
            span = self._window.part(phrase.start, math.inf if phrase.end is None else phrase.end)
            start, end = (span.trimmed(margin=0) or span).times
            segments.append([self._segment(round(start, 3), round(end, 3), phrase.tokens, None)])
        return segments

    def by_words(self, phrases: Sequence[Phrase], speech: Speech, keeps_words: bool) -> list[list[Segment]]:
        """The segments of each phrase, at the times of their words. None reaches across a join."""
        # A phrase's tokens are a run of the answer's, and the runs come in order.
        timed = iter(self._timed_tokens(speech))
        by_phrase = []
        for phrase in phrases:
            tokens = [next(token for token in timed if token.id == wanted) for wanted in phrase.tokens]
            by_phrase.append(place_words(self._window, tokens, self._tokenizer.token_bytes))

        pieces = self._window.pieces()

        def piece_of(word: PlacedWord) -> Stretch:
            return next((piece for piece in pieces if word.sound.start < piece.stop), pieces[-1])

        for piece in pieces:
            own = [word for word in itertools.chain(*by_phrase) if piece_of(word) is piece]
            if doubted_by_both(piece, [token.logprob for word in own for token in word.tokens]):
                self.left_out.append(piece)
        return [
            [
                self._of_words(list(group), keeps_words)
                for piece, group in itertools.groupby(words, piece_of)
                if piece not in self.left_out
            ]
            for words in by_phrase
        ]

    def _timed_tokens(self, speech: Speech) -> list[TimedToken]:
        """All but the first, which is a timestamp that the model writes before it has looked for any word."""
        output = self._answer.output
        assert isinstance(output, AlignedOutput) and output.logprobs
        row_seconds = speech.seconds / len(output.keys)
        heard = min(math.ceil(self._window.seconds / row_seconds), len(output.keys))
        edges = [row * row_seconds for row in [*first_rows(output.queries[1:], output.keys, heard), heard]]
        return [
            TimedToken(token, edges[index - 1], edges[index], output.logprobs[index][token].logprob)
            for index, token in enumerate(output.token_ids)
            if index
        ]

    def _of_words(self, placed: Sequence[PlacedWord], keeps_words: bool) -> Segment:
        words = [one.word for one in placed]
        tokens = [token.id for one in placed for token in one.tokens]
        return self._segment(words[0].start, words[-1].end, tokens, words if keeps_words else None)

    def _segment(self, start: float, end: float, tokens: list[int], words: list[Word] | None) -> Segment:
        return Segment(
            start=start,
            end=end,
            text=self._tokenizer.decode(tokens),
            token_ids=tokens,
            window_start=self._window.times[0],
            temperature=self._answer.temperature,
            avg_logprob=self._answer.avg_logprob,
            compression_ratio=self._answer.compression_ratio,
            no_speech_prob=self._answer.no_speech_prob,
            language=self._language,
            words=words,
        )

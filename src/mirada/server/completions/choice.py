"""One choice of a text completion, in as many pieces as it arrives."""

from collections.abc import Iterator, Sequence

from mirada.core.outputs import CompletionOutput, Logprobs, RequestOutput
from mirada.core.utils.lazy import Mapped, chained
from mirada.output.detokenizer import Detokenizer
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.server.completions.jobs import prompt_scores
from mirada.server.wire.completions import CompletionBody, TextChoice, TextLogprobs
from mirada.server.wire.shared import finite, likeliest, prompt_logprobs_of


class ChoiceWriter:
    def __init__(self, index: int, body: CompletionBody, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._index = index
        self._body = body
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens)
        self._characters = 0
        self._tokens = 0
        self._offset = 0
        self._begun = False
        self._ended = False

    def piece(self, output: RequestOutput, answer: CompletionOutput) -> TextChoice | None:
        """What the answer has gained, if anything."""
        text = answer.text[self._characters :]
        tokens = answer.token_ids[self._tokens :]
        if self._ended or not (text or tokens or answer.finished()):
            return None
        choice: TextChoice = {
            "index": self._index,
            "text": text,
            "logprobs": None,
            "finish_reason": answer.finish_reason,
        }
        offsets = [] if self._begun else self._open(choice, output)
        if self._body.logprobs is not None:
            echoed = len(offsets)
            for token in tokens:
                offsets.append(self._offset)
                self._offset += len(self._detokenizer.add(token))
            ids = output.prompt_token_ids[:echoed] + tokens
            scores = chained(prompt_scores(output)[:echoed], (answer.logprobs or [])[self._tokens :])
            choice["logprobs"] = self._logprobs(ids, scores, offsets, self._body.logprobs)
        if answer.finished():
            choice["stop_reason"] = answer.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = tokens
        self._characters = len(answer.text)
        self._tokens = len(answer.token_ids)
        self._begun = True
        self._ended = answer.finished()
        return choice

    def _open(self, choice: TextChoice, output: RequestOutput) -> list[int]:
        """Adds what is said of the prompt, and gives the offset in the text of each echoed token that is scored."""
        ids = output.prompt_token_ids
        scores = prompt_scores(output)
        if self._body.return_token_ids:
            choice["prompt_token_ids"] = ids
        count = self._body.given("prompt_logprobs").get("prompt_logprobs")
        if count is not None:
            kept = Mapped(lambda token, at: at and _kept(token, at, count), ids, scores)
            choice["prompt_logprobs"] = prompt_logprobs_of(kept)
        if not self._body.echo:
            return []
        echoed = self._tokenizer.decode(ids) if output.prompt is None else output.prompt
        choice["text"] = echoed + choice["text"]
        self._offset = len(echoed)
        return [] if self._body.logprobs is None else list(self._offsets(ids, echoed))

    def _offsets(self, ids: Sequence[int], text: str) -> Iterator[int]:
        """The tokenizer may have added special tokens and spaces, which take no room in the text."""
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
        at = 0
        for token in ids:
            yield at
            spelled = detokenizer.add(token)
            if not text.startswith(spelled, at):
                spelled = "" if token in self._tokenizer.skipped_ids else spelled.removeprefix(" ")
            at = min(at + len(spelled), len(text))

    def _logprobs(
        self, ids: list[int], scores: Sequence[Logprobs | None], offsets: list[int], count: int
    ) -> TextLogprobs:
        def top(token: int, entries: Logprobs | None) -> dict[str, float] | None:
            if entries is None:
                return None
            spelled: dict[str, float] = {}
            # Of the tokens that are spelt alike, the likeliest stays.
            for entry in _kept(token, entries, count).values():
                spelled.setdefault(entry.decoded_token, finite(entry.logprob))
            return spelled

        return {
            "tokens": Mapped(lambda token: self._tokenizer.token_bytes(token).decode(errors="replace"), ids),
            "token_logprobs": Mapped(lambda token, at: finite(at[token].logprob) if at else None, ids, scores),
            "top_logprobs": Mapped(top, ids, scores),
            "text_offset": offsets,
        }


def _kept(token: int, entries: Logprobs, count: int) -> Logprobs:
    return {other: entries[other] for other in (*likeliest(entries, count), token)}

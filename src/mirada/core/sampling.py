"""How a request chooses its tokens and when it stops."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Self

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.config.fields import Count, Positive, Range, check_fields
from mirada.core.errors import RequestError
from mirada.core.structured import RepetitionDetectionParams, StructuredOutputsParams, checked_copy

MAX_N = 128
MAX_LOGPROBS = 20
MAX_PHRASES = 128  # This bounds the stop strings, and also the bad words.
MAX_PHRASE_LENGTH = 1024
MAX_PREDICTION_BYTES = 256 << 10
MAX_NGRAM_SIZE = 1024


@dataclass(kw_only=True)
class SamplingParams:
    n: Annotated[int, Range(1, MAX_N)] = 1
    """How many answers to give."""
    temperature: Annotated[float, Range(0, 1e6)] = 1.0
    """0 takes the likeliest token; higher values flatten the distribution."""
    top_p: Annotated[float, Positive(1)] = 1.0
    """Keep the likeliest tokens that together reach this probability."""
    top_k: Annotated[int, Range(-1, 2**31)] = 0
    """Keep this many of the likeliest tokens; 0 or -1 keeps all."""
    min_p: Annotated[float, Range(0, 1)] = 0.0
    """Drop tokens less likely than this share of the likeliest."""
    seed: Annotated[int, Range(-(2**63), 2**64 - 1)] | None = None
    """Makes sampling repeatable, whatever else is in the batch. -1 is no seed."""
    presence_penalty: Annotated[float, Range(-2, 2)] = 0.0
    """Subtracted from the logit of each token that is already in the answer."""
    frequency_penalty: Annotated[float, Range(-2, 2)] = 0.0
    """Subtracted from a token's logit for each time it is in the answer."""
    repetition_penalty: Annotated[float, Range(1e-6, 1e6)] = 1.0
    """Above 1, makes tokens of the prompt and the answer less likely."""
    max_tokens: Count | None = 16
    """Most tokens in an answer; None goes on to the end of the context."""
    min_tokens: Annotated[int, Range(0)] = 0
    """The answer does not stop before it has this many tokens."""
    stop: str | list[str] | None = None
    """Strings that end the answer."""
    stop_token_ids: list[int] | None = None
    """Tokens that end the answer, besides the model's own."""
    ignore_eos: bool = False
    """Go on past the model's end token."""
    logprobs: Annotated[int, Range(0, MAX_LOGPROBS)] | None = None
    """Report the chosen token's logprob and this many of the likeliest, before penalties and temperature."""
    prompt_logprobs: Annotated[int, Range(0, MAX_LOGPROBS)] | None = None
    """The same for each token of the prompt."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    include_stop_str_in_output: bool = False
    """Keep the stop string, or the stop token, in the text."""
    logit_bias: dict[int, float] | None = None
    """Added to the logits of these tokens."""
    allowed_token_ids: list[int] | None = None
    """Choose among these tokens only."""
    bad_words: list[str] | None = None
    """Words that the answer must not spell out."""
    structured_outputs: StructuredOutputsParams | dict[str, Any] | None = None
    """The shape of the answer: one of json, json_object, regex, choice and grammar."""
    repetition_detection: RepetitionDetectionParams | dict[str, Any] | None = None
    """End an answer that loops: max_pattern_size, min_pattern_size and min_count."""
    prediction: str | None = dataclasses.field(default=None, repr=False)
    """Text that much of the answer is likely to repeat. It makes decoding faster, and never changes the answer."""
    extra_args: dict[str, Any] | None = None
    """With {"no_repeat_ngram_size": N}, no run of N tokens comes twice in an answer."""

    def __post_init__(self) -> None:
        self._normalise_collections()
        check_fields(self, check)
        check.integer("min_tokens", self.min_tokens, 0, self.max_tokens or 2**31)
        if self.prediction:
            size = len(self.prediction.encode(errors="replace"))
            check.that(size <= MAX_PREDICTION_BYTES, "prediction", f"at most {MAX_PREDICTION_BYTES} bytes long", size)
        if self.seed == -1:
            self.seed = None

    def clone(self, **changes: Any) -> Self:
        """A checked copy that shares nothing with this one."""
        return dataclasses.replace(self, **changes)

    def _normalise_collections(self) -> None:
        """Checks the fields that may be given in several forms, and keeps a copy of each in one form."""
        self.stop = _phrases("stop", self.stop)
        self.bad_words = _phrases("bad_words", self.bad_words)
        self.stop_token_ids = _distinct("stop_token_ids", [] if self.stop_token_ids is None else self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _distinct("allowed_token_ids", self.allowed_token_ids)
            check.that(self.allowed_token_ids, "allowed_token_ids", "at least one token", self.allowed_token_ids)
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if self.extra_args is not None:
            self.extra_args = checked_extra_args("extra_args", self.extra_args)
        if self.structured_outputs is not None:
            self.structured_outputs = checked_copy(
                StructuredOutputsParams, "structured_outputs", self.structured_outputs
            )
        if self.repetition_detection is not None:
            self.repetition_detection = checked_copy(
                RepetitionDetectionParams, "repetition_detection", self.repetition_detection
            )


def asks_for_sampling(names: Iterable[str]) -> bool:
    """Whether any of these fields would mean nothing if the likeliest token were always taken."""
    return any(name in ("temperature", "top_p", "top_k", "min_p", "seed") for name in names)


def checked_extra_args(name: str, given: Any) -> dict[str, Any]:
    """vLLM hands these to a server's plug-ins. Those of MinerU's are known, whose `debug` only writes to the log."""
    check.that(isinstance(given, dict), name, "a dict", given)
    arguments = {key: value for key, value in given.items() if value is not None}
    try:
        check.names(f"key of {name}", arguments, ("no_repeat_ngram_size", "debug"))
    except RequestError as error:
        raise RequestError(str(error), f"{name}.{error.field}") from None
    check.integer(f"{name}.no_repeat_ngram_size", arguments.get("no_repeat_ngram_size", 0), -1, MAX_NGRAM_SIZE)
    return arguments


def _phrases(name: str, given: Any) -> list[str]:
    if given is None:
        return []
    phrases = [given] if isinstance(given, str) else given
    check.that(
        isinstance(phrases, list | tuple)
        and len(phrases) <= MAX_PHRASES
        and all(isinstance(phrase, str) and 0 < len(phrase) <= MAX_PHRASE_LENGTH for phrase in phrases),
        name,
        f"at most {MAX_PHRASES} strings of 1 to {MAX_PHRASE_LENGTH} characters",
        given,
    )
    return list(phrases)


def _ids(name: str, ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    valid = isinstance(ids, list | tuple | set | range) and all(is_int(token) and token >= 0 for token in ids)
    check.that(valid, name, "a list of token ids", ids)
    return [int(token) for token in ids]


def _distinct(name: str, ids: Any) -> list[int]:
    """Every step reads them, so the vocabulary must bound their number."""
    return list(dict.fromkeys(_ids(name, ids)))


def _biases(given: Any) -> dict[int, float]:
    check.that(isinstance(given, dict), "logit_bias", "a dict from token id to bias", given)
    # JSON can only spell a key as a string.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 19 else key for key in given]
    for bias in given.values():
        check.number("logit_bias", bias)
    clamped = [min(100.0, max(-100.0, float(bias))) for bias in given.values()]
    return dict(zip(_ids("logit_bias", keys), clamped, strict=True))

"""How long the commands let an answer run, and what they say of one that did not finish."""

from typing import Any, NamedTuple

ENDLESS_TOKENS = 1024
"""The limit for an answer that ignores the model's end token, and so never finishes."""
# A short pattern is found through its multiples. So it takes 1,024 tokens of nothing but repeats to stop an answer,
# and the empty rows of a form or the dots of a table of contents go on.
LOOP = {"min_pattern_size": 256, "max_pattern_size": 1024, "min_count": 4}
CUT_REASONS = ("length", "repetition", "content_filter")


class Cut(NamedTuple):
    message: str
    is_wanted: bool
    """Whether it is the user's own limit that ended the answer."""


def with_length(sampling: dict[str, Any]) -> dict[str, Any]:
    """The user's sampling fields, over those that let an answer finish unless it loops."""
    if sampling.get("ignore_eos"):
        return {"max_tokens": max(ENDLESS_TOKENS, sampling.get("min_tokens", 0)), **sampling}
    return {"max_tokens": None, "repetition_detection": LOOP, **sampling}


def find_cut(finish_reason: str | None, tokens: int | None, sampling: dict[str, Any]) -> Cut | None:
    """`sampling` has the user's own fields. `tokens` is None where a server does not report them."""
    if finish_reason not in CUT_REASONS:
        return None
    what = "the answer was cut" if tokens is None else f"the answer was cut at {tokens} tokens"
    if finish_reason == "content_filter":
        return Cut(f"{what} by the server's content filter", False)
    if finish_reason == "repetition":
        return Cut(f"{what}: it kept repeating itself", "repetition_detection" in sampling)
    limit = with_length(sampling)["max_tokens"]
    if limit is not None and (tokens is None or tokens >= limit):
        return Cut(f"{what}: --max-tokens allows more", True)
    return Cut(f"{what}: the context or the KV cache is full, or a server has a limit of its own", False)

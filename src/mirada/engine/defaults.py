"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

from dataclasses import dataclass
from typing import Any

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.sampling import SamplingParams
from mirada.prompt.token_kinds import end_ids

_SAMPLING_NAMES = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_SAMPLING_NAMES["max_new_tokens"] = "max_tokens"


@dataclass(frozen=True)
class GenerationDefaults:
    end_tokens: frozenset[int]
    sampling: dict[str, Any]
    """`SamplingParams` fields."""
    samples: bool
    """Whether the reference would sample, or take the likeliest token, if told nothing."""


def read_defaults(checkpoint: Checkpoint, tokenizer_end: int | None, vocabulary: int) -> GenerationDefaults:
    generation = checkpoint.json("generation_config.json")
    ends = end_ids(checkpoint)
    sampling = {ours: generation.get(theirs) for theirs, ours in _SAMPLING_NAMES.items() if theirs in generation}
    try:
        SamplingParams(**sampling)
    except RequestError as error:
        raise CheckpointError(f"generation_config.json: {error}") from None
    end_tokens = frozenset(token for token in (*ends, tokenizer_end) if token is not None and 0 <= token < vocabulary)
    return GenerationDefaults(end_tokens, sampling, generation.flag("do_sample", False))

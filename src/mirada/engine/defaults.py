"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

from dataclasses import dataclass
from typing import Any

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.sampling import SamplingParams
from mirada.prompt.text.token_kinds import end_ids

_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
"""The fields of `SamplingParams`, by their keys in generation_config.json."""


@dataclass(frozen=True)
class GenerationDefaults:
    end_tokens: frozenset[int]
    sampling: dict[str, Any]
    """The fields of `SamplingParams` that the checkpoint sets."""
    do_sample: bool
    """Whether transformers would sample, and not take the likeliest token, if told nothing."""

    def sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.sampling)


def read_defaults(checkpoint: Checkpoint, eos_token_id: int | None, vocabulary_size: int) -> GenerationDefaults:
    """`eos_token_id` is the tokenizer's."""
    config = checkpoint.json("generation_config.json")
    candidates = (*end_ids(checkpoint), eos_token_id)
    end_tokens = frozenset(token for token in candidates if token is not None and 0 <= token < vocabulary_size)
    sampling = {field: config.get(key) for key, field in _SAMPLING_FIELDS.items() if key in config}
    try:
        SamplingParams(**sampling)
    except RequestError as error:
        raise CheckpointError(f"generation_config.json: {error}") from None
    return GenerationDefaults(end_tokens, sampling, config.flag("do_sample", False))

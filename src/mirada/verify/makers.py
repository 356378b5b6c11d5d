"""Qwen3-ASR as its makers publish it. transformers reads only its own layout, and would take default sizes for this."""

from typing import Any

import transformers
from safetensors.torch import load_file
from torch import Tensor

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weight_files import weight_files

# The first prefix that fits is replaced.
_PREFIXES = {
    "thinker.audio_tower.proj": "model.multi_modal_projector.linear_",
    "thinker.audio_tower.": "model.audio_tower.",
    "thinker.model.": "model.language_model.",
    "thinker.": "",
}


def is_makers_asr(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == "qwen3_asr" and "thinker_config" in checkpoint.config


def converted_config(thinker: dict[str, Any]) -> dict[str, Any]:
    text = thinker["text_config"] | {"model_type": "qwen3"}
    # Every token has the same position on all three axes, so they make a plain rotary.
    rope = text.get("rope_scaling") or {}
    text["rope_scaling"] = {key: rope[key] for key in rope if "mrope" not in key and key != "interleaved"} or None
    return thinker | {
        "model_type": "qwen3_asr",
        "text_config": text,
        "audio_config": thinker["audio_config"] | {"model_type": "qwen3_asr_encoder"},
        "tie_word_embeddings": text.get("tie_word_embeddings", True),
    }


def converted_weights(checkpoint: Checkpoint, weights: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """`weights` are those that have been read already, if any."""
    weights = weights or {name: one for path in weight_files(checkpoint) for name, one in load_file(path).items()}
    return {_renamed(name): tensor for name, tensor in weights.items()}


def _renamed(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in _PREFIXES.items() if name.startswith(old)), name)


def converted_processor(checkpoint: Checkpoint) -> Any:
    """The files name Whisper's feature extractor, which lacks the padding that this model needs."""
    library: Any = transformers
    folder = checkpoint.folder
    saved, _ = library.Qwen3ASRProcessor.get_processor_dict(folder)
    return library.Qwen3ASRProcessor(
        library.Qwen3ASRFeatureExtractor.from_pretrained(folder),
        library.AutoTokenizer.from_pretrained(folder, config=library.Qwen3Config(), trust_remote_code=False),
        saved.get("chat_template"),
    )

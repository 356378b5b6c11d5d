"""A checkpoint folder without weights, in the shape of Qwen3-VL-2B or in a tiny one."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEXT = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5e6,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
    "tie_word_embeddings": True,
}
VISION = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [5, 11, 17],
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
TINY_TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
TINY_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "deepstack_visual_indexes": [0]}
PATCHES = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def write_checkpoint(folder: Path, tiny: bool) -> None:
    text, vision = (TEXT | TINY_TEXT, VISION | TINY_VISION) if tiny else (TEXT, VISION)
    tokenizer = _tokenizer(text["vocab_size"])
    tokenizer.save(str(folder / "tokenizer.json"))
    processor = PATCHES | {"processor_class": "Qwen3VLProcessor"}
    files = {
        "config": {
            "architectures": ["Qwen3VLForConditionalGeneration"],
            "model_type": "qwen3_vl",
            "dtype": "bfloat16",
            "tie_word_embeddings": True,
            "text_config": text | {"eos_token_id": tokenizer.token_to_id("<|im_end|>")},
            "vision_config": vision | {"out_hidden_size": text["hidden_size"]},
            **{key: tokenizer.token_to_id(token) for key, token in MARKS.items()},
        },
        "tokenizer_config": {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
        },
        "preprocessor_config": {
            **processor,
            "image_processor_type": "Qwen2VLImageProcessor",
            "size": {"shortest_edge": 4096 if tiny else 65536, "longest_edge": 16777216},
        },
        "video_preprocessor_config": {
            **processor,
            "video_processor_type": "Qwen3VLVideoProcessor",
            "size": {"shortest_edge": 4096, "longest_edge": 25165824},
        },
    }
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))


def _tokenizer(size: int) -> Tokenizer:
    """A token for each byte. Words that no text is split into fill the vocabulary, so that every answer has text."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *MARKS.values()]
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"w{number}" for number in range(size - len(words) - len(specials))]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return tokenizer

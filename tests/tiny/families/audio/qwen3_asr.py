"""Qwen3-ASR, as transformers saves it and as its makers publish it."""

import json

import transformers

from tests.tiny.families.audio import omni
from tests.tiny.shared import (
    CHATML,
    CHATML_TOKENS,
    Recipe,
    byte_tokenizer,
    edit_json,
    edit_weights,
    template,
    text_config,
)

MARKERS = {"audio_bos_token": "<|audio_start|>", "audio_token": "<|audio_pad|>", "audio_eos_token": "<|audio_end|>"}
MAKERS_NAMES = {
    "model.language_model.": "thinker.model.",
    "model.audio_tower.": "thinker.audio_tower.",
    "model.multi_modal_projector.linear_": "thinker.audio_tower.proj",
    "lm_head.": "thinker.lm_head.",
}


def make(**changes):
    """`changes` are to the text config."""
    tokenizer = byte_tokenizer(
        [*CHATML_TOKENS, *MARKERS.values()],
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=MARKERS,
    )
    tokenizer.add_tokens(["<asr_text>"])
    text = text_config(tokenizer, **{"head_dim": 32, "tie_word_embeddings": False} | changes)
    config = transformers.Qwen3ASRConfig(
        text_config=text,
        audio_config=omni.AUDIO | {"downsample_hidden_size": 6, "n_window_infer": 200},
        audio_token_id=tokenizer.audio_token_id,
        timestamp_token_id=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=[tokenizer.pad_token_id, tokenizer.eos_token_id],
        tie_word_embeddings=text["tie_word_embeddings"],
    )
    chat_template = template(*CHATML, audio="".join(MARKERS.values()))
    processor = transformers.Qwen3ASRProcessor(transformers.Qwen3ASRFeatureExtractor(), tokenizer, chat_template)
    return transformers.Qwen3ASRForConditionalGeneration(config), processor


def makers_name(name):
    return next(new + name.removeprefix(old) for old, new in MAKERS_NAMES.items() if name.startswith(old))


def makers_layout(folder):
    """Everything is inside a thinker, a tied head is stored too, and the feature extractor is Whisper's."""

    def rename(weights):
        for name in list(weights):
            weights[makers_name(name)] = weights.pop(name)
        weights.setdefault("thinker.lm_head.weight", weights["thinker.model.embed_tokens.weight"].clone())

    def respell(config):
        text = config.pop("text_config")
        audio = config.pop("audio_config")
        text["model_type"] = "qwen3_asr_text"
        text["rope_theta"] = text.pop("rope_parameters")["rope_theta"]
        text["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
        audio["model_type"] = "qwen3_asr_audio_encoder"
        del audio["max_position_embeddings"], config["tie_word_embeddings"]
        thinker = {"text_config": text, "audio_config": audio, "audio_token_id": config.pop("audio_token_id")}
        config["thinker_config"] = thinker

    edit_weights(folder, rename)
    edit_json(folder / "config.json", respell)
    extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "processor_class": "Qwen3ASRProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(extractor | {"feature_size": 128}))
    (folder / "processor_config.json").unlink()


TIED = {"tie_word_embeddings": True}
RECIPES = {
    "qwen3_asr": Recipe(
        "Qwen3ASRForConditionalGeneration",
        make,
        ("audio",),
        variants={"tied": TIED, "makers": TIED | {"old_config": True}},
        to_old_config=makers_layout,
        twins={"makers": "tied"},
    )
}

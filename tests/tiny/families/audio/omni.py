"""The Omni models, in the published wrapper with the talker switched off."""

import functools
import json

import torch
import transformers

from tests.tiny.families import qwen
from tests.tiny.shared import (
    CHATML,
    CHATML_TOKENS,
    HIDDEN,
    Recipe,
    byte_tokenizer,
    edit_json,
    template,
    text_config,
)

ROLES = ("image", "video", "audio", "vision_bos", "vision_eos", "audio_bos", "audio_eos")
SPELLINGS = {
    "Qwen2_5Omni": ("IMAGE", "VIDEO", "AUDIO", *ROLES[3:]),
    "Qwen3OmniMoe": ("image_pad", "video_pad", "audio_pad", "vision_start", "vision_end", "audio_start", "audio_end"),
}
AUDIO = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 56, "d_model": 48, "output_dim": HIDDEN}


def make(name, alone=False, vision=None, audio=None, **changes):
    """`changes` are to the text config. `alone` saves the thinker without its wrapper."""
    tokens = {role: f"<|{spelling}|>" for role, spelling in zip(ROLES, SPELLINGS[name], strict=True)}
    tokenizer = byte_tokenizer(
        [*CHATML_TOKENS, *tokens.values()],
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens={f"{role}_token": token for role, token in tokens.items()},
    )
    ids = {role: tokenizer.convert_tokens_to_ids(token) for role, token in tokens.items()}
    thinker = {
        f"{kind}_{ours}_token_id": ids[f"{kind}_{theirs}"]
        for kind in ("vision", "audio")
        for ours, theirs in (("start", "bos"), ("end", "eos"))
    }
    if name == "Qwen2_5Omni":
        key, side, pictures = "index", 28, {}
        text, tower, hearing = qwen.SECTIONED | {"tie_word_embeddings": False}, qwen.QWEN25_TOWER, AUDIO
    else:
        key, side, pictures = "id", 32, {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        text, tower = qwen.QWEN3 | qwen.INTERLEAVED | qwen.EXPERTS, qwen.QWEN3_TOWER
        hearing = AUDIO | {"downsample_hidden_size": 6, "n_window_infer": 200}
        thinker["position_id_per_seconds"] = 13
    thinker |= {f"{kind}_token_{key}": ids[kind] for kind in ROLES[:3]}
    thinker |= {
        "text_config": text_config(tokenizer, **qwen.CONTEXT | text | changes),
        "vision_config": tower | (vision or {}),
        "audio_config": hearing | (audio or {}),
    }
    if alone:
        name_of_model, config = f"{name}Thinker", getattr(transformers, f"{name}ThinkerConfig")(**thinker)
    else:
        name_of_model = name
        config = getattr(transformers, f"{name}Config")(thinker_config=thinker, enable_audio_output=False)
    frames = {"shortest_edge": 128 * side**2, "longest_edge": 768 * side**2}  # the processor always uses these
    frame_of = {"image": "vision", "video": "vision", "audio": "audio"}
    parts = {kind: tokens[f"{frame}_bos"] + tokens[kind] + tokens[f"{frame}_eos"] for kind, frame in frame_of.items()}
    processor = getattr(transformers, f"{name}Processor")(
        image_processor=transformers.Qwen2VLImageProcessorPil(size=qwen.budget(side, 64), **pictures),
        video_processor=transformers.Qwen2VLVideoProcessor(size=frames, **pictures),
        feature_extractor=transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer=tokenizer,
        chat_template=template(*CHATML, **parts),
    )
    return getattr(transformers, f"{name_of_model}ForConditionalGeneration")(config), processor


def published_config(folder):
    """`rope_theta` and `rope_scaling`, and one file for all three processors."""

    def respell(config):
        thinker = config.get("thinker_config", config)
        text = thinker["text_config"]
        text["rope_scaling"] = text.pop("rope_parameters")
        text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
        text.pop("layer_types", None)
        thinker["vision_config"].pop("rope_parameters", None)

    edit_json(folder / "config.json", respell)
    saved = json.loads((folder / "processor_config.json").read_text())
    together = saved["feature_extractor"] | saved["image_processor"] | {"processor_class": saved["processor_class"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(together))
    (folder / "processor_config.json").unlink()


def with_speech(weights):
    """Tensors where the published files have their talker and vocoder. Reading one would be an error."""
    for name in ("talker.model.norm.weight", "token2wav.code2wav_bigvgan_model.conv_pre.bias", "code2wav.pre.bias"):
        weights[name] = torch.full((3,), torch.nan)


def _recipe(name):
    variants = {"published": {"old_config": True, "edit": with_speech}, "alone": {"alone": True}}
    modalities = ("image", "video", "audio")
    return Recipe(
        f"{name}ForConditionalGeneration", functools.partial(make, name), modalities, variants, published_config
    )


RECIPES = {"qwen2_5_omni": _recipe("Qwen2_5Omni"), "qwen3_omni": _recipe("Qwen3OmniMoe")}

"""Gemma 3n. A picture is 16 tokens, 30 s of sound are 50, and the sliding window is 20.

timm fixes MobileNet's 84 blocks, its heads and its output's width, so only the blocks' widths shrink.
"""

import json
import string

import transformers

from tests.tiny.shared import HIDDEN, Recipe, edit_json, template, text_config

IMAGE_TOKENS, AUDIO_TOKENS, WINDOW = 16, 50, 20
TURNS = ["<start_of_turn>", "<end_of_turn>"]
ROLES = {
    "boi_token": "<start_of_image>",
    "boa_token": "<start_of_audio>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
    "eoa_token": "<end_of_audio>",
    "audio_token": "<audio_soft_token>",
}
VISION_IDS = ["<end_of_image>", "<image_soft_token>", "<unused0>"]
AUDIO_IDS = ["<end_of_audio>", "<audio_soft_token>", "<unused1>", "<unused2>"]
LAYER_TYPES = [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "full", "sliding")]


def gemma_tokenizer(marks, media_tokens, roles):
    """Of the published kind: spaces as ▁, bytes for unknown characters, and a token for each run of line ends."""
    merges = [("\n" * count, "\n") for count in (1, 2, 3)] + [("\n\n", "\n\n"), ("▁", "a"), ("▁", "i"), ("▁i", "s")]
    words = [
        *("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *marks),
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *("\n▁" + string.ascii_lowercase),
        *dict.fromkeys(map("".join, merges)),
        *media_tokens,
    ]
    tokenizer = transformers.GemmaTokenizer(
        {word: index for index, word in enumerate(words)}, merges, add_bos_token=True, extra_special_tokens=roles
    )
    tokenizer.add_tokens(marks, special_tokens=True)
    return tokenizer


def gemma3_tokenizer():
    tokenizer = gemma_tokenizer(TURNS, ["<start_of_image>", "<start_of_audio>", *VISION_IDS, *AUDIO_IDS], ROLES)
    media = {"image": ROLES["image_token"], "audio": ROLES["audio_token"]}
    turn = "'<start_of_turn>' + m.role + '\\n'", "'<end_of_turn>\\n'", "'<start_of_turn>model\\n'"
    tokenizer.chat_template = template(*turn, "{{ bos_token }}", **media)
    return tokenizer


def _text(tokenizer, **changes):
    """The last two layers share. Of the sliding layers before them, the later one is read."""
    rope = {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in zip(LAYER_TYPES, (30.0, 200.0))}  # noqa: B905
    own = {
        "vocab_size": len(tokenizer),
        "vocab_size_per_layer_input": len(tokenizer) - len(VISION_IDS + AUDIO_IDS),
        "hidden_size_per_layer_input": 12,
        "head_dim": 24,
        "num_hidden_layers": 5,
        "layer_types": LAYER_TYPES,
        "num_kv_shared_layers": 2,
        "sliding_window": WINDOW,
        "intermediate_size": [96, 160, 96, 128, 96],
        "activation_sparsity_pattern": [0.8, 0.6, 0.0, 0.0, 0.0],
        "laurel_rank": 6,
        "final_logit_softcapping": 6.0,  # small enough to matter
        "rope_parameters": rope,
    }
    return text_config(tokenizer) | own | changes


def gemma3n_text(**changes):
    tokenizer = gemma3_tokenizer()
    return transformers.Gemma3nForCausalLM(transformers.Gemma3nTextConfig(**_text(tokenizer, **changes))), tokenizer


def gemma3n(text=None, audio=None, image_processor=None, tie_word_embeddings=True):
    """`text`, `audio` and `image_processor` are changes to those configs."""
    tokenizer = gemma3_tokenizer()
    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in ROLES.items()}
    hearing = {
        "vocab_offset": ids["eoa_token_id"],
        "vocab_size": len(AUDIO_IDS),
        "hidden_size": 36,
        "conf_num_attention_heads": 3,
        "conf_num_hidden_layers": 2,
        "conf_reduction_factor": 15,
        "sscp_conv_channel_size": [6, 4],
        # These are small or large enough to matter.
        "conf_attention_logit_cap": 3.0,
        "gradient_clipping": 2.5,
        "rms_norm_eps": 1e-2,
    }
    config = transformers.Gemma3nConfig(
        text_config=_text(tokenizer, **(text or {})),
        vision_config={
            "vocab_offset": ids["eoi_token_id"],
            "vocab_size": len(VISION_IDS),
            "rms_norm_eps": 1e-1,
            "model_args": {"channel_multiplier": 0.025, "msfa_output_resolution": 4},
        },
        audio_config=hearing | (audio or {}),
        vision_soft_tokens_per_image=IMAGE_TOKENS,
        audio_soft_tokens_per_image=AUDIO_TOKENS,
        tie_word_embeddings=tie_word_embeddings,
        **ids,
    )
    pixels = {"size": {"height": 128, "width": 64}, "do_normalize": False, "resample": 2}
    processor = transformers.Gemma3nProcessor(
        transformers.Gemma3nAudioFeatureExtractor(),
        transformers.SiglipImageProcessorPil(**pixels | (image_processor or {})),
        tokenizer,
        chat_template=tokenizer.chat_template,
        audio_seq_length=AUDIO_TOKENS,
        image_seq_length=IMAGE_TOKENS,
    )
    return transformers.Gemma3nForConditionalGeneration(config), processor


def _old_config(folder):
    """As published: a key for each theta, and one file for both processors."""

    def respell(config):
        text = config.get("text_config", config)
        thetas = {kind: rope["rope_theta"] for kind, rope in text.pop("rope_parameters").items()}
        text.update(rope_theta=thetas["full_attention"], rope_local_base_freq=thetas["sliding_attention"])
        text["rope_scaling"] = None

    def split(processor):
        both = processor.pop("feature_extractor") | processor.pop("image_processor")
        (folder / "preprocessor_config.json").write_text(json.dumps(both))

    edit_json(folder / "config.json", respell)
    if (folder / "processor_config.json").exists():
        edit_json(folder / "processor_config.json", split)


def _as_trained(weights):
    """Routers that saturate, and keys and values for the sharing layers too, as the published files have."""
    weights |= {name: weights[name] * HIDDEN for name in weights if name.endswith("router_norm.weight")}
    for name in [name for name in weights if any(f"layers.0.self_attn.{part}" in name for part in "kv")]:
        weights |= {name.replace("layers.0", f"layers.{index}"): weights[name].clone() for index in (3, 4)}


VARIANTS = {
    # One for all of these, since each costs a MobileNet. No stride divides this size.
    "other": {
        "old_config": True,
        "edit": _as_trained,
        "tie_word_embeddings": False,
        "text": {"altup_num_inputs": 3, "altup_correct_scale": False, "attention_bias": True},
        "image_processor": {"size": {"height": 75, "width": 101}, "do_normalize": True, "image_mean": [0.4, 0.5, 0.6]},
    }
}

RECIPES = {
    "gemma3n": Recipe("Gemma3nForConditionalGeneration", gemma3n, ("image", "audio"), VARIANTS, _old_config),
    "gemma3n_text": Recipe("Gemma3nForCausalLM", gemma3n_text, to_old_config=_old_config),
}

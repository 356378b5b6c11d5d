"""Gemma 3 and Gemma 4 with their encoders. A picture is 9 tokens in Gemma 3, and up to 70 in Gemma 4."""

import functools
import json

import torch
import transformers

from tests.tiny.families import gemma_text
from tests.tiny.families.gemma import TURNS, gemma_tokenizer
from tests.tiny.shared import Recipe, draw, edit_json, template

GEMMA3_TOKENS = 9
GEMMA3_ROLES = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
GEMMA4_ROLES = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}
GEMMA4_MARKS = [*(token for token in gemma_text.GEMMA4_TOKENS if "|" in token), "<|video|>"]


def gemma3(text=None, vision=None, image_processor=None, tie_word_embeddings=True):
    """The first three are changes to those configs."""
    tokenizer = gemma_tokenizer(TURNS, GEMMA3_ROLES.values(), GEMMA3_ROLES)
    turn = "'<start_of_turn>' + m.role + '\\n'", "'<end_of_turn>\\n'", "'<start_of_turn>model\\n'"
    chat = template(*turn, "{{ bos_token }}", image="<start_of_image>")
    tower = {
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 42,
        "patch_size": 7,
        "layer_norm_eps": 1e-2,
        "vision_use_head": False,
    }
    config = transformers.Gemma3Config(
        text_config=gemma_text.gemma3_config(tokenizer, **text or {}),
        vision_config=tower | (vision or {}),
        mm_tokens_per_image=GEMMA3_TOKENS,
        tie_word_embeddings=tie_word_embeddings,
        **{f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in GEMMA3_ROLES.items()},
    )
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 42, "width": 42}, **image_processor or {})
    processor = transformers.Gemma3Processor(pixels, tokenizer, chat_template=chat, image_seq_length=GEMMA3_TOKENS)
    return transformers.Gemma3ForConditionalGeneration(config), processor


def _gemma4_parts(prefix, extractor, patches):
    """The processor, and the ids that the config needs. `prefix` begins the names of the reference's classes."""
    tokenizer = gemma_tokenizer(GEMMA4_MARKS, GEMMA4_ROLES.values(), GEMMA4_ROLES)
    chat = template(*gemma_text.GEMMA4_TURN, "{{ bos_token }}", image="<|image|>", video="<|video|>", audio="<|audio|>")
    image, video = (
        getattr(transformers, f"{prefix}{kind}Processor")(max_soft_tokens=70, **patches) for kind in ("Image", "Video")
    )
    processor = getattr(transformers, f"{prefix}Processor")(extractor, image, tokenizer, video, chat_template=chat)
    tokens = {f"{role}_id": token for role, token in GEMMA4_ROLES.items()} | {"video_token_id": "<|video|>"}
    tokens["eoa_token_index"] = tokens.pop("eoa_token_id")
    return processor, {key: tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}


@torch.no_grad()
def _with_buffers(model):
    """`randomise` draws only parameters. The bounds are near enough to matter, and each differs from the others."""
    for name, buffer in model.named_buffers():
        noise = draw(name, buffer.shape, seed=0)
        if name.endswith(("put_min", "put_max")):
            buffer.copy_((1.5 + 0.3 * noise.abs()) * (-1 if name.endswith("min") else 1))
        elif name.endswith("std_bias"):
            buffer.copy_(3 * noise)
        elif name.endswith("std_scale"):
            buffer.copy_(1 + 0.1 * noise)
    return gemma_text.with_layer_scalars(model)


def gemma4(text=None, vision=None, audio=None, hears=True, pooling=3, tie_word_embeddings=True):
    """Shaped like E2B, or with `hears` false like 26B. The first three are changes to those configs."""
    patches = {"patch_size": 4, "pooling_kernel_size": pooling}
    processor, ids = _gemma4_parts("Gemma4", transformers.Gemma4AudioFeatureExtractor(), patches)
    size = (gemma_text.E2B if hears else gemma_text.MOE) | {"max_position_embeddings": 4096}  # for 32 frames
    tower = {
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "position_embedding_size": 430,
        "rms_norm_eps": 0.1,  # large enough to matter
        "use_clipped_linears": hears,
        "standardize": not hears,
    }
    hearing = {
        "hidden_size": 36,
        "num_attention_heads": 3,
        "num_hidden_layers": 2,
        "subsampling_conv_channels": [128, 4],  # The reference takes the first for the number of bands.
        "output_proj_dims": 48,
        # These are small or large enough to matter.
        "attention_logit_cap": 3.0,
        "gradient_clipping": 1.4,
        "rms_norm_eps": 1e-2,
    }
    config = transformers.Gemma4Config(
        text_config=gemma_text.gemma4_config(processor.tokenizer, **size | (text or {})),
        vision_config=tower | patches | (vision or {}),
        audio_config=hearing | (audio or {}) if hears else None,
        tie_word_embeddings=tie_word_embeddings,
        **ids,
    )
    return _with_buffers(transformers.Gemma4ForConditionalGeneration(config)), processor


def gemma4_unified(text=None):
    patches = {"patch_size": 2, "pooling_kernel_size": 3}
    processor, ids = _gemma4_parts("Gemma4Unified", transformers.Gemma4UnifiedAudioFeatureExtractor(), patches)
    config = transformers.Gemma4UnifiedConfig(
        text_config=gemma_text.gemma4_config(processor.tokenizer, **gemma_text.DENSE | (text or {})),
        vision_config=patches
        | {"mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 150, "rms_norm_eps": 0.1},
        audio_config={"rms_norm_eps": 1e-2},
        **ids,
    )
    return _with_buffers(transformers.Gemma4UnifiedForConditionalGeneration(config)), processor


def _old_gemma3(folder):
    """As published, the image processor has a file of its own."""

    def split(processor):
        (folder / "preprocessor_config.json").write_text(json.dumps(processor.pop("image_processor")))

    gemma_text.old_gemma3_config(folder)
    edit_json(folder / "processor_config.json", split)


def _old_gemma4(folder):
    """As published, the tower's rotary is of the type "default"."""
    gemma_text.old_gemma4_config(folder)
    edit_json(
        folder / "config.json", lambda config: config["vision_config"]["rope_parameters"].update(rope_type="default")
    )


def renamed(*changes):
    """An edit that replaces the beginnings of tensors' names. Each change is a pair, and all apply in turn."""

    def rename(weights):
        for old, new in changes:
            for name in [name for name in weights if name.startswith(old)]:
                weights[new + name.removeprefix(old)] = weights.pop(name)

    return rename


GEMMA3_VARIANTS = {
    "published": {
        "old_config": True,
        "edit": renamed(
            ("vision_tower.vision_model.", "vision_tower."), ("vision_tower.", "vision_tower.vision_model.")
        ),
    },
    "today": {
        "tie_word_embeddings": False,
        "edit": renamed(
            ("vision_tower.vision_model.", "vision_tower."),
            ("vision_tower.", "model.vision_tower."),
            ("multi_modal_projector.", "model.multi_modal_projector."),
            ("language_model.model.", "model.language_model."),
            ("language_model.lm_head.", "lm_head."),
        ),
    },
}
UNIFIED_VARIANTS = {
    "today": {
        "edit": renamed(
            ("model.embed_vision.", "model.embed_vision.multimodal_embedder."),
            ("model.vision_embedder.", "model.embed_vision."),
        )
    }
}
_GEMMA4 = "Gemma4ForConditionalGeneration"
_ALL = ("image", "video", "audio")

RECIPES = {
    "gemma3": Recipe("Gemma3ForConditionalGeneration", gemma3, ("image",), GEMMA3_VARIANTS, _old_gemma3),
    "gemma4": Recipe(_GEMMA4, gemma4, _ALL, {"published": {"old_config": True}}, _old_gemma4, hears_video=False),
    "gemma4_moe": Recipe(_GEMMA4, functools.partial(gemma4, hears=False, pooling=2), ("image", "video")),
    "gemma4_unified": Recipe(
        "Gemma4UnifiedForConditionalGeneration", gemma4_unified, _ALL, UNIFIED_VARIANTS, hears_video=False
    ),
}

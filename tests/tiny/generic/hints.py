"""What a model's default classes do not say, or say in ways that disagree with each other."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hint:
    config: dict = field(default_factory=dict)
    """Laid over the shrunk config. A part that is given with its `model_type` is shrunk first."""
    processor_of: str | None = None
    """The model whose processor this one uses."""
    processor: dict = field(default_factory=dict)
    classes: dict = field(default_factory=dict)
    """Of the processor's parts, where the library's tables lack them."""
    pixels: dict = field(default_factory=dict)
    """Options of both the image processor and the video processor."""
    images: dict = field(default_factory=dict)
    videos: dict = field(default_factory=dict)
    sound: dict = field(default_factory=dict)
    roles: dict = field(default_factory=dict)
    """Special tokens that the tokenizer has by name."""
    tokens: tuple = ()
    placeholders: dict = field(default_factory=dict)
    """What the template writes for each modality, if not just the processor's token."""
    bare: bool = False
    """Whether the published checkpoints have no chat template."""
    tekken: dict | None = None
    """The settings for sound of a tokenizer in Mistral's format."""
    recipe: str | None = None
    """One of `tests.tiny.RECIPES`, which is used in place of all this."""
    variant: str | None = None
    """Of that recipe."""
    as_published: bool = True
    """Whether to save the tensors under their published names, which the library cannot always read back."""
    cannot: str | None = None
    """Why it cannot be built."""


def _square(side):
    return {"height": side, "width": side}


def _clip(side=56):
    return {"size": {"shortest_edge": side}, "crop_size": _square(side)}


def _vision(**values):
    return {"vision_config": values}


def _text(**values):
    return {"text_config": values}


def _wrapped(before, after, **tokens):
    return {kind: f"{before}{token}{after}" for kind, token in tokens.items()}


def _rope(sections, **values):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **values}}


_CLIP_TOKENS = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
_TILES = {"size": _square(56), "max_patches": 4}
_QWEN = _wrapped("<|vision_start|>", "<|vision_end|>", image="<|image_pad|>", video="<|video_pad|>")
_QWEN3 = Hint(processor_of="qwen3_vl", placeholders=_QWEN, pixels={"patch_size": 16})
_GLM = {
    "image": "<|begin_of_image|><|image|><|end_of_image|>",
    "video": "<|begin_of_video|><|video|><|end_of_video|>",
}
_GLM_IDS = {
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
}
_GLM4V = Hint(_GLM_IDS, processor_of="glm46v", placeholders=_GLM)
_GEMMA3 = {
    "pixels": {"size": _square(64)},
    "processor": {"image_seq_length": 4},
    "placeholders": {"image": "<|boi_token|>"},
}
_IDEFICS3 = {"pixels": {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}}}
_MINICPM = Hint(
    {"insert_layer_id": 0, "image_size": 112} | _vision(insert_layer_id=0),
    pixels={"scale_resolution": 112},
)
_PIXTRAL = Hint(
    _text(sliding_window=None), processor={"patch_size": 16, "spatial_merge_size": 2}, pixels={"patch_size": 16}
)
_SAM = {"output_channels": 32, "downsample_channels": [32, 64]}
_DEEPSEEK_EXPERTS = _text(
    mlp_layer_types=["dense", "sparse", "sparse", "sparse"], num_experts_per_tok=2, num_key_value_heads=4
)
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}
_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "latent_channels": 32, "num_res_blocks": 1}
_BLIP = {"pixels": {"size": _square(56)}, "processor": {"num_query_tokens": 32}}
_SPARSE_INDEX = _text(
    indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=32, indexer_compress_ratio=4
)

_GEMMA4_AUDIO = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}


def _vocabulary(tokenizer):
    return tokenizer.get_vocab()


HINTS = {
    "apertus1p5": Hint(
        {
            "vision_config": _VQ | {"codebook_size": 64, "channel_multiplier": [1] * 5},
            "audio_config": {"codebook_dim": 64, "codebook_size": 64, "num_filters": 4},
            "image_token_offset": 384,
            "audio_token_offset": 448,
        }
    ),
    "aria": Hint(
        {"projector_patch_to_query_dict": {1225: 128, 4900: 256}} | _vision(image_size=490, patch_size=14),
        pixels={"max_image_size": 490},
    ),
    "aya_vision": Hint(
        processor={"img_size": 56},
        pixels=_TILES,
        tokens=("TILE", "TILE_GLOBAL"),
        config={"image_token_index": "<|IMG_PATCH|>"},
    ),
    "blip": Hint(pixels={"size": _square(64)}),
    "blip-2": Hint(**_BLIP),
    "chameleon": Hint(
        {"vq_config": _VQ | {"num_embeddings": 9, "resolution": 8}, "vocabulary_map": _vocabulary},
        processor={"image_seq_length": 16},
        pixels=_clip(8),
        tokens=tuple(f"IMGIMG{letter}Z" for letter in "ABCDEFGHI"),
    ),
    "cohere_compass": Hint(
        _text(rope_parameters={"full_attention": _rope([4, 2, 2])["rope_parameters"]}),
        pixels={"patch_size": 16},
        placeholders=_wrapped("<|VISION_START|>", "<|VISION_END|>", image="<|IMAGE_PAD|>", video="<|VIDEO_PAD|>"),
    ),
    "cosmos3_edge": Hint(placeholders=_QWEN),
    "cosmos3_omni": _QWEN3,
    "deepseek_ocr2": Hint(_vision(sam_config=_SAM) | _DEEPSEEK_EXPERTS),
    "deepseek_vl": Hint(processor={"num_image_tokens": 16}, pixels={"size": _square(64)}),
    "deepseek_vl_hybrid": Hint(
        processor={"num_image_tokens": 16},
        pixels={"size": _square(64), "high_res_size": _square(256)},
        config={"high_res_vision_config": {"image_size": 256}},
    ),
    "diffusion_gemma": Hint(
        _text(num_experts=8, top_k_experts=2, moe_intermediate_size=32, global_head_dim=16),
        processor_of="gemma4",
        roles=_GEMMA4_AUDIO,
    ),
    "dots3_note": Hint(
        {"audio_config": {"adapter_input_size": 64, "conv_output_size": 1024}}
        | _text(
            swa_num_attention_heads=4,
            swa_num_key_value_heads=4,
            swa_q_lora_rank=32,
            swa_kv_lora_rank=32,
            swa_head_dim=16,
            swa_qk_nope_head_dim=8,
            swa_v_head_dim=16,
        ),
        pixels={"temporal_patch_size": 1, "patch_size": 14},
    ),
    "emu3": Hint(
        {
            "vq_config": _VQ | {"codebook_size": 64, "base_channels": 64, "channel_multiplier": [1] * 4},
            "vocabulary_map": _vocabulary,
        },
        pixels={"min_pixels": 1024, "max_pixels": 4096, "image_std": [0.01] * 3},
        roles={"image_token": "<image>"},
        tokens=("<|extra_200|>", *(f"<|visual token {index:06}|>" for index in range(64))),
    ),
    "ernie4_5_vl_moe": Hint(recipe="ernie"),
    "evolla": Hint(cannot="it reads proteins"),
    "fast_vlm": Hint(
        processor_of="llava",
        processor={"patch_size": 64, "vision_feature_select_strategy": "full"},
        pixels=_clip(128) | {"image_std": [0.01] * 3},
        config=_vision(
            model_type="timm_wrapper",
            architecture="fastvit_mci3",
            hidden_size=64,
            model_args={"inference_mode": True, "layers": [1, 1, 1, 1, 1], "embed_dims": [32] * 5},
        ),
    ),
    "florence2": Hint(
        _vision(embed_dim=[16] * 4, num_groups=[2] * 4, depths=[1] * 4),
        pixels={"size": _square(64), "crop_size": _square(64), "image_seq_length": 5},
    ),
    "fun_asr_nano": Hint({"adaptor_config": {"intermediate_size": 16}}),
    "gemma3": Hint({"mm_tokens_per_image": 4, "image_token_index": "<|image_token|>"}, **_GEMMA3),
    "gemma3n": Hint(recipe="gemma3n"),
    "gemma4": Hint(recipe="gemma4"),
    "gemma4_unified": Hint(recipe="gemma4_unified"),
    "glm46v": _GLM4V,
    "glm4v": _GLM4V,
    "glm4v_moe": _GLM4V,
    "glm5_next": Hint(_GLM_IDS, placeholders=_GLM),
    "glm_ocr": _GLM4V,
    "glmga": Hint(_GLM_IDS, classes={"processor": "Glm46VProcessor"}, placeholders=_GLM),
    "got_ocr2": Hint({"image_token_index": "<imgpad>"}, pixels={"size": _square(1024)}, bare=True),
    "granite4_vision": Hint(
        _GRIDS
        | {"downsample_rate": "2/4", "deepstack_layer_map": [[-1, 0], [-2, 1]], "spatial_target_layers": [0, 1, 2, 3]}
        | _vision(patch_size=14),
        processor=_CLIP_TOKENS | {"downsample_rate": "2/4"},
        pixels=_clip() | _GRIDS,
    ),
    "granite_docling": Hint(_text(embedding_multiplier=2.0, attention_multiplier=0.3)),
    "hunyuan_vl": Hint(
        _text(head_dim=16, **_rope([2, 2, 2, 2])),
        pixels={"size": {"shortest_edge": 4096, "longest_edge": 65536}},
        placeholders={"image": "<|image_start_token|><|image_token|><|image_end_token|>"},
    ),
    "hy_v4_vl": Hint(_text(**_rope([2, 1, 1]))),
    "idefics3": Hint(_vision(image_size=128), processor={"image_seq_len": 4}, **_IDEFICS3),
    "instructblip": Hint(**_BLIP),
    "instructblipvideo": Hint(**_BLIP),
    "internvl": Hint(processor={"image_seq_length": 4}, pixels={"size": _square(56)}, images={"max_patches": 4}),
    "janus": Hint(
        {"vq_config": _VQ} | _vision(num_image_tokens=16),
        processor={"num_image_tokens": 16},
        pixels={"size": _square(64)},
    ),
    "kosmos-2": Hint(classes={"processor": "Kosmos2Processor"}),
    "kosmos-2.5": Hint(
        _vision(patch_embed_hidden_size=768, max_num_patches=4096) | {"latent_query_num": 16},
        classes={"processor": "Kosmos2_5Processor"},
        processor={"num_image_tokens": 16},
        pixels={"max_patches": 64},
    ),
    "kyutai_speech_to_text": Hint(
        {
            "codec_config": {
                "upsample_groups": 64,
                "num_filters": 4,
                "codebook_dim": 64,
                "vector_quantization_hidden_dimension": 64,
            }
        }
    ),
    "lfm2_vl": Hint(_text(layer_types=["conv", "full_attention"] * 2, full_attn_idxs=[1, 3])),
    "lfm3_vl": Hint(placeholders=_QWEN, pixels={"patch_size": 16}),
    "llama4": Hint(_vision(intermediate_size=256) | {"image_token_index": "<|patch|>"}, pixels=_TILES),
    "llava": Hint(processor=_CLIP_TOKENS, pixels=_clip()),
    "llava_next": Hint(_GRIDS, processor=_CLIP_TOKENS, pixels=_clip() | _GRIDS),
    "llava_next_video": Hint(_GRIDS, processor=_CLIP_TOKENS, pixels=_clip(), images=_GRIDS),
    "llava_onevision": Hint(_GRIDS, processor={"num_image_tokens": 16}, pixels={"size": _square(56)}, images=_GRIDS),
    "llava_onevision1_5": Hint(pixels={"temporal_patch_size": 1}),
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "minimax_m3_vl": Hint(
        _text(rotary_dim=8), tokens=("]<]image[>[", "]<]video[>[", "]<]start of image[>[", "]<]end of image[>[")
    ),
    "mistral3": _PIXTRAL,
    "mistral4": Hint(cannot="it is a text model, with no processor"),
    "mistral_large4": _PIXTRAL,
    "mllama": Hint(
        _text(cross_attention_layers=[1, 3]) | _vision(vision_output_dim=128, num_global_layers=1),
        pixels={"size": _square(56)},
    ),
    "molmo2": Hint(
        _MOLMO
        | {
            "image_patch_id": "<im_patch>",
            "image_start_token_id": "<im_start>",
            "image_end_token_id": "<im_end>",
            "low_res_image_start_token_id": "<low_res_im_start>",
            "frame_start_token_id": "<frame_start>",
            "frame_end_token_id": "<frame_end>",
        }
    ),
    "molmo3": Hint(_MOLMO),
    "muse_glimmer": Hint({"out_hidden_size": 256}),
    "muse_spark": Hint(
        _text(qk_scale_factor=1.5)
        | {"out_hidden_size": 256, "audio_config": {"num_hidden_layers": 4, "hidden_sizes": [16] * 4}}
    ),
    "musicflamingo": Hint(classes={"feature_extractor": "WhisperFeatureExtractor"}),
    "nemo_speechlm": Hint(sound={"feature_size": 128}, as_published=False),
    "nemotron_h_omni": Hint(
        {"audio_config": {"model_type": "parakeet_encoder", "projection_hidden_size": 64, "projection_bias": False}},
        classes={"feature_extractor": "ParakeetFeatureExtractor"},
        pixels={"norm_mean": [0.5] * 3, "norm_std": [0.25] * 3},
    ),
    "ovis2": Hint(
        _vision(vocab_size=64)
        | {
            "image_token_id": "<IMG_ATOM>",
            "visual_indicator_token_ids": lambda tokenizer: tokenizer.convert_tokens_to_ids(
                ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]
            ),
        },
        pixels={"size": _square(56)},
        processor={"image_seq_length": 16},
    ),
    "paligemma": Hint(pixels={"size": _square(56), "image_seq_length": 16}),
    "perception_lm": Hint(
        _vision(
            model_type="timm_wrapper",
            architecture="vit_pe_core_large_patch14_336",
            model_args={
                "embed_dim": 64,
                "depth": 2,
                "num_heads": 4,
                "img_size": [56, 56],
                "global_pool": "",
                "use_post_transformer_norm": False,
                "ref_feat_shape": [4, 4],
            },
        )
        | {"projector_pooling_ratio": 2},
        processor={"patch_size": 14},
        images={"tile_size": 56, "max_num_tiles": 4},
        videos={"size": _square(56)},
    ),
    "phi4_multimodal": Hint(
        {"audio_config": {"ext_pw_out_channel": 64, "depthwise_separable_out_channel": 64, "nemo_conv_channels": 16}},
        pixels={"dynamic_hd": 2},
    ),
    "pix2struct": Hint(_vision(patch_embed_hidden_size=768), pixels={"max_patches": 64}),
    "pp_chart2table": Hint({"image_token_index": "<imgpad>"}, placeholders={"image": "<imgpad>" * 256}),
    "qianfan_ocr": Hint(processor={"image_seq_length": 4}, pixels=_TILES, placeholders={"image": "<image>"}),
    "qwen2_5_omni": Hint(cannot="it loads only with a file of voices, so its thinker is tested"),
    "qwen2_5_omni_thinker": Hint(recipe="qwen2_5_omni", variant="alone"),
    "qwen2_5_vl": Hint(placeholders=_QWEN),
    "qwen2_vl": Hint(placeholders=_QWEN),
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "qwen3_asr": Hint({"audio_config": {"output_dim": 64}}),
    "qwen3_omni_moe": Hint(recipe="qwen3_omni"),
    "qwen3_omni_moe_thinker": Hint(recipe="qwen3_omni", variant="alone"),
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen4": _QWEN3,
    "qwen4_exp": Hint(_SPARSE_INDEX, processor_of="qwen3_vl", placeholders=_QWEN, pixels={"patch_size": 16}),
    "qwen4_moe": _QWEN3,
    "shieldgemma2": Hint(cannot="it is a classifier"),
    "smolvlm": Hint(recipe="smolvlm2"),
    "step3p7": Hint(_text(sliding_window=48)),
    "t5gemma2": Hint(
        {
            "image_token_index": "<|image_token|>",
            "encoder": {"image_token_index": "<|image_token|>", "mm_tokens_per_image": 4, **_vision(image_size=64)},
        },
        **_GEMMA3,
    ),
    "udop": Hint(cannot="its processor needs Tesseract"),
    "unlimited_ocr": Hint(_vision(sam_config=_SAM) | _DEEPSEEK_EXPERTS),
    "vibevoice_asr": Hint(
        {f"{kind}_tokenizer_encoder_config": {"num_filters": 2, "depths": [1] * 7} for kind in ("acoustic", "semantic")}
    ),
    "video_llava": Hint(pixels=_clip(), config=_vision(image_size=56)),
    "vipllava": Hint({"vision_feature_layers": [-2, -1]}, processor=_CLIP_TOKENS, pixels=_clip()),
    "vision-encoder-decoder": Hint(
        {
            "encoder": {"model_type": "vit", "image_size": 64},
            "decoder": {"model_type": "trocr"},
            "decoder_start_token_id": "<s>",
            "pad_token_id": "<|endoftext|>",
        },
        classes={"processor": "TrOCRProcessor", "image_processor": "ViTImageProcessor"},
        pixels={"size": _square(64)},
    ),
    "voxtral": Hint(
        {"audio_config": {"intermediate_size": 256}}, sound={"feature_size": 128}, tekken={"chunk_length_s": 30.0}
    ),
    "voxtral_realtime": Hint(
        tekken={
            "transcription_format": "streaming",
            "transcription_delay_ms": 480,
            "streaming_look_ahead_ms": 2.5,
            "streaming_look_back_ms": 52.5,
            "streaming_n_left_pad_tokens": 32,
        }
    ),
}

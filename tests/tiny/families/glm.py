"""GLM-4V, GLM-4V-MoE and GLM-OCR. A picture is 2 to 64 tokens, each 28 pixels a side."""

import functools
import math

import transformers

from tests.tiny.families.qwen import budget
from tests.tiny.shared import HIDDEN, Recipe, byte_tokenizer, draw, edit_json, old_config, template, text_config

MARKS = {
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
}
TURNS = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
CHAT = template(
    "'<|' + m.role + '|>\\n'",
    "''",
    "'<|assistant|>\\n'",
    prefix="[gMASK]<sop>",
    **{kind: f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")},
)
ROPE = {"partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
TEXT = {"rope": ROPE, "max_position_embeddings": 8192}
DENSE = TEXT | {"num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "n_shared_experts": 2}
MOE = TEXT | EXPERTS | {"head_dim": 32, "routed_scaling_factor": 1.5}
OCR = TEXT | {"head_dim": 32, "rope": {"partial_rotary_factor": 1.0, "mrope_section": [4, 7, 5]}}
TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "num_heads": 2,
    "image_size": 84,
    "out_hidden_size": HIDDEN,
    "intermediate_size": 40,
    "rms_norm_eps": 1e-2,
}
_BIAS_SEED = 6  # no token of the tests' prompts is so near a tie that rounding would choose its experts


def vision_model(name, base, processor="Glm4v", vision=None, tie_word_embeddings=False, **changes):
    """`changes` are to the text config. Only the dense one has GLM-4.1V's answer tags."""
    specials = [*TURNS, *MARKS.values(), "<|begin_of_box|>", "<|end_of_box|>"]
    tokenizer = byte_tokenizer(specials, eos_token=TURNS[0], pad_token=TURNS[0])
    tokenizer.add_tokens(["<think>", "</think>", *(["<answer>", "</answer>"] if name == "Glm4v" else [])])
    config = getattr(transformers, f"{name}Config")(
        text_config=text_config(tokenizer, **base | changes),
        vision_config=TOWER | (vision or {}),
        tie_word_embeddings=tie_word_embeddings,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in MARKS.items()},
    )
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    for key, bias in model.named_buffers():
        if key.endswith("e_score_correction_bias"):  # no parameter, so it would stay zero
            bias.copy_(0.3 * draw(key, bias.shape, _BIAS_SEED))
    return model, getattr(transformers, f"{processor}Processor")(
        image_processor=getattr(transformers, f"{processor}ImageProcessorPil")(size=budget(28, 128)),
        video_processor=getattr(transformers, f"{processor}VideoProcessor")(size=budget(28, 512)),
        tokenizer=tokenizer,
        chat_template=CHAT,
    )


def published_config(folder):
    """Flat, as GLM-4.1V was first published."""

    def respell(config):
        text = config.pop("text_config")
        text["partial_rotary_factor"] = text["rope_scaling"].pop("partial_rotary_factor")
        config["vision_config"].pop("rope_parameters")
        config.update(text | config)

    old_config(folder)
    edit_json(folder / "config.json", respell)


def draft_head_shapes(weights):
    """GLM-OCR's is one more layer, with copies of the embedding and the output head. transformers skips it."""
    layers = "model.language_model.layers."
    count = sum(name.startswith(layers) and name.endswith("input_layernorm.weight") for name in weights)
    first = f"{layers}0."
    shapes = {name.removeprefix(first): tensor.shape for name, tensor in weights.items() if name.startswith(first)}
    vocabulary, width = weights["model.language_model.embed_tokens.weight"].shape
    shapes |= {f"{norm}.weight": (width,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    shapes |= {f"{table}.weight": (vocabulary, width) for table in ("embed_tokens", "shared_head.head")}
    shapes["eh_proj.weight"] = (width, 2 * width)
    return {f"{layers}{count}.{name}": shape for name, shape in shapes.items()}


def add_draft_head(weights):
    for name, shape in draft_head_shapes(weights).items():
        noise = draw(name, shape, 0)
        weights[name] = 1 + 0.3 * noise if len(shape) == 1 else noise / math.sqrt(shape[-1])


def _recipe(name, base, variants, to_old_config=published_config, **options):
    make = functools.partial(vision_model, name, base, **options)
    return Recipe(f"{name}ForConditionalGeneration", make, ("image", "video"), variants, to_old_config)


_OTHER_ROUTER = {"norm_topk_prob": False, "first_k_dense_replace": 0, "attention_bias": False}
_OCR_VARIANTS = {
    "published": {"old_config": True, "edit": add_draft_head},
    "tied-unbiased": {"tie_word_embeddings": True, "vision": {"attention_bias": False}},
}
RECIPES = {
    "glm4v": _recipe("Glm4v", DENSE, {"flat-fp8": {"old_config": True, "fp8": (20, 28)}}),
    "glm4v_moe": _recipe(
        "Glm4vMoe", MOE, {"4.6": {"processor": "Glm46V", "vision": {"attention_bias": True}} | _OTHER_ROUTER}
    ),
    "glm_ocr": _recipe("GlmOcr", OCR, _OCR_VARIANTS, old_config, processor="Glm46V"),
}

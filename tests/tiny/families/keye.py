"""Keye-VL-1.5 with a flat config, and the tensors that vLLM reads or skips. A picture is 4 to 64 tokens."""

import transformers
from torch import nn

from tests.tiny.families.qwen import CHAT, MARKS
from tests.tiny.outside import Parts, ProcessorFiles
from tests.tiny.shared import CHATML_TOKENS, Recipe, byte_tokenizer, text_config

ARCHITECTURE = "KeyeVL1_5ForConditionalGeneration"
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 90,  # not whole patches, as in the published tower
    "patch_size": 14,
    "layer_norm_eps": 1e-2,
}


def parts(text, tower):
    decoder, merged = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text)), 4 * tower["hidden_size"]
    return {
        "model": decoder.model,
        "lm_head": decoder.lm_head,
        "visual.vision_model": transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**tower)),
        "visual.vision_model.embeddings.packing_position_embedding": nn.Embedding(5, tower["hidden_size"]),
        "mlp_AR.pre_norm": nn.LayerNorm(merged),
        "mlp_AR.linear_1": nn.Linear(merged, merged),
        "mlp_AR.linear_2": nn.Linear(merged, text["hidden_size"]),
    }


def keye(vision=None, **changes):
    marks = [*MARKS.values(), "<|frame|>", "<|fast_start|>", "<|fast_end|>"]
    tokenizer = byte_tokenizer(CHATML_TOKENS + marks, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.chat_template = CHAT
    text = text_config(tokenizer, head_dim=32, max_position_embeddings=8192, **changes)
    tower, rope = TOWER | (vision or {}), {"type": "mrope", "mrope_section": [4, 7, 5]}
    config = {key: value for key, value in text.items() if key != "rope_parameters"}
    config |= {"architectures": [ARCHITECTURE], "vision_config": tower, "rope_theta": 100.0, "rope_scaling": rope}
    pixels = {"min_pixels": 4 * 28**2, "max_pixels": 64 * 28**2, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3] * 3}
    pixels["resample"] = 3  # the records were made with the preview's processor, which has this one
    return Parts(config, parts(text, tower)), ProcessorFiles(tokenizer, pixels)


RECIPES = {"keye": Recipe(ARCHITECTURE, keye, ("image", "video"), recorded=True)}

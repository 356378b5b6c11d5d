"""NVILA-Lite in one folder. A tile is 64 pixels a side. As published, its 32x32 patches are filled up to 121 tokens."""

import transformers
from torch import nn

from tests.tiny.outside import Parts, ProcessorFiles
from tests.tiny.shared import CHATML, CHATML_TOKENS, Recipe, byte_tokenizer, template, text_config

ARCHITECTURE = "NVILALiteForConditionalGeneration"
MEDIA = {"image": "<image>", "video": "<vila/video>"}
TOWER = {
    "hidden_size": 36,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "image_size": 64,
    "patch_size": 2,
    "layer_norm_eps": 1e-2,
}


def parts(text, tower):
    inputs, outputs = tower["hidden_size"], text["hidden_size"]
    projector = {
        "1": nn.LayerNorm(9 * inputs),
        "2": nn.Linear(9 * inputs, 3 * inputs),
        "4": nn.LayerNorm(3 * inputs),
        "5": nn.Linear(3 * inputs, outputs),
        "7": nn.Linear(outputs, outputs),
    }
    return {
        "llm": transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**text)),
        "vision_tower.vision_model": transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**tower)),
        "mm_projector.layers": nn.ModuleDict(projector),
    }


def vila(vision=None, **changes):
    """Two line ends merge into one token, as in the published vocabulary."""
    specials = [*CHATML_TOKENS, *MEDIA.values()]
    tokenizer = byte_tokenizer(specials, [("Ċ", "Ċ")], eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.chat_template = template(*CHATML, **MEDIA)
    text, tower = text_config(tokenizer, **changes), TOWER | (vision or {})
    config = {"architectures": [ARCHITECTURE], "text_config": text, "vision_config": tower}
    size = dict.fromkeys(("height", "width"), tower["image_size"])
    pixels = {"size": size, "resample": 2, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
    return Parts(config, parts(text, tower)), ProcessorFiles(tokenizer, pixels)


RECIPES = {"vila": Recipe(ARCHITECTURE, vila, ("image", "video"), recorded=True)}

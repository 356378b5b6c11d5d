"""SigLIP has the tokenizer of its second generation, since the first one's needs sentencepiece."""

import torch
import transformers
from tokenizers import pre_tokenizers, processors

from tests.tiny.shared import Recipe, edit_json, edit_weights

TEXT = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
VISION = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "patch_size": 14,
}


def clip(text=None, vision=None, image_processor=None):
    letters, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), [("c", "a"), ("ca", "t</w>"), ("'", "s</w>")]
    words = [*letters, *(f"{one}</w>" for one in letters), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({word: index for index, word in enumerate(words)}, merges)
    ids = {"vocab_size": len(words), "bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    config = transformers.CLIPConfig(
        text_config=TEXT | ids | (text or {}),
        vision_config=VISION | {"image_size": 56} | (vision or {}),
        projection_dim=24,
    )
    sizes = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    images = transformers.CLIPImageProcessor(**sizes | (image_processor or {}))
    return transformers.CLIPModel(config), transformers.CLIPProcessor(images, tokenizer)


def siglip(text=None, vision=None):
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = transformers.Siglip2Tokenizer(vocabulary, [], padding_side="right")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", None, [("<eos>", 1)])
    ids = {"vocab_size": len(words), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    config = transformers.SiglipConfig(
        text_config=TEXT | ids | {"projection_size": 48} | (text or {}),
        vision_config=VISION | {"image_size": 60} | (vision or {}),  # no multiple of a patch, like so400m's
    )
    images = transformers.SiglipImageProcessor(size={"height": 60, "width": 60}, resample=2)
    return transformers.SiglipModel(config), transformers.SiglipProcessor(images, tokenizer)


def as_published(folder):
    """CLIP's configs have a wrong end token and bare sizes. SigLIP 2's name no architecture."""

    def respell(config):
        if config["model_type"] == "clip":
            config["text_config_dict"] = config["text_config"] | {"eos_token_id": 2}
            config["text_config"] = {}
        else:
            del config["architectures"]

    def split(processor):
        images = processor.pop("image_processor")
        if "crop_size" in images:
            images |= {"size": images["size"]["shortest_edge"], "crop_size": images["crop_size"]["width"]}
        (folder / "preprocessor_config.json").write_text("{}")
        edit_json(folder / "preprocessor_config.json", lambda empty: empty.update(images))

    def add_buffers(weights):
        for tower in ("text_model", "vision_model"):
            places = len(weights[f"{tower}.embeddings.position_embedding.weight"])
            weights[f"{tower}.embeddings.position_ids"] = torch.arange(places)[None]

    edit_weights(folder, add_buffers)
    edit_json(folder / "config.json", respell)
    edit_json(folder / "processor_config.json", split)


RECIPES = {
    "clip": Recipe("CLIPModel", clip, ("image",), to_old_config=as_published),
    "siglip": Recipe("SiglipModel", siglip, ("image",), to_old_config=as_published),
}

"""By default a tile is 24 pixels a side and 9 tokens, and a picture is scaled to two tiles along its longer side."""

import json
from unittest import mock

import transformers

from tests.tiny.shared import CHATML_TOKENS, Recipe, byte_tokenizer, edit_json, old_config, template, text_config

PATCH = 4


def smolvlm(side=6, margin=0, scale_factor=2, tie_word_embeddings=False, text=None, image_processor=None):
    """`side` is a tile's, in patches, and `margin` its pixels beyond them.

    `text` and `image_processor` are changes to those configs.
    """
    labels = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<global-img>", *labels, "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    tokenizer = byte_tokenizer(
        CHATML_TOKENS + marks, bos_token="<|im_start|>", eos_token="<end_of_utterance>", pad_token="<|im_end|>"
    )
    tile = side * PATCH + margin
    config = transformers.Idefics3Config(
        text_config=text_config(tokenizer, model_type="llama", **(text or {})),
        vision_config={
            "hidden_size": 36,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 3,
            "image_size": tile,
            "patch_size": PATCH,
            "layer_norm_eps": 1e-2,  # large enough to matter
        },
        scale_factor=scale_factor,
        tie_word_embeddings=tie_word_embeddings,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    pixels = {
        "size": {"longest_edge": 2 * tile},
        "max_image_size": {"longest_edge": tile},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.25, 0.2],
    }
    chat = template(
        "(m.role | capitalize) + ': '", "'<end_of_utterance>\\n'", "'Assistant:'", "<|im_start|>", image="<image>"
    )
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**pixels | (image_processor or {})),
        tokenizer,
        image_seq_len=(side // scale_factor) ** 2,
        chat_template=chat,
    )
    return transformers.Idefics3ForConditionalGeneration(config), processor


def smolvlm2(video_processor=None, **options):
    """The same sizes under SmolVLM2's classes. Frames are scaled to another size than images."""
    first, parts = smolvlm(**options)
    values = {key: value for key, value in first.config.to_dict().items() if key != "model_type"}
    del values["vision_config"]["model_type"]
    pixels = parts.image_processor.to_dict()
    alike = {key: pixels[key] for key in ("max_image_size", "image_mean", "image_std")}
    video = alike | {"size": {"longest_edge": 70}, "fps": 1, "num_frames": 12} | (video_processor or {})
    # The processor insists on a package that saving it does not use, and that a machine with a GPU may lack.
    with mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str):
        processor = transformers.SmolVLMProcessor(
            transformers.SmolVLMImageProcessorPil(size=pixels["size"], **alike),
            parts.tokenizer,
            transformers.SmolVLMVideoProcessor(**video),
            image_seq_len=parts.image_seq_len,
            chat_template=parts.chat_template,
        )
    return transformers.SmolVLMForConditionalGeneration(transformers.SmolVLMConfig(**values)), processor


def as_smolvlm2_was_published(folder):
    """One file serves images and videos, and its `size` wins over the size that it states for frames."""
    old_config(folder)
    video = folder / "video_preprocessor_config.json"
    sampling = {"fps": 1, "max_frames": json.loads(video.read_text())["num_frames"], "video_size": {"longest_edge": 24}}
    edit_json(folder / "preprocessor_config.json", lambda values: values.update(video_sampling=sampling))
    video.unlink()


VARIANTS = {
    "old-config": {"old_config": True},
    "tied": {"tie_word_embeddings": True},
    "tied-in-text-config": {"text": {"tie_word_embeddings": True}},
    "side-25": {"side": 25, "scale_factor": 5},  # where the reference's patch positions are not plain counting
    "side-27": {"side": 27, "margin": 3, "scale_factor": 3},  # as in the larger published towers
    "unnormalised": {"image_processor": {"do_normalize": False, "rescale_factor": 0.01, "resample": 2}},
}

RECIPES = {
    "smolvlm": Recipe("Idefics3ForConditionalGeneration", smolvlm, ("image", "video"), VARIANTS),
    "smolvlm2": Recipe(
        "SmolVLMForConditionalGeneration",
        smolvlm2,
        ("image", "video"),
        {"published": {"old_config": True}},
        as_smolvlm2_was_published,
    ),
}

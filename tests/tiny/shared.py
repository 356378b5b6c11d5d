"""The pieces that every tiny checkpoint is made of."""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN = 64
VOCABULARY = 320  # larger than the tokenizer, as in the published models
SHARPENED = ("q_proj.weight", "lm_head.weight", "proj_out.weight", "embed_tokens.weight")


def edit_json(path, change):
    """`change` edits the values in place."""
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values, indent=2))


def edit_weights(folder, change):
    """`change` edits the dict of tensors in place."""
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(weights)
    save_file(weights, path, metadata={"format": "pt"})


def old_config(folder, respell_rope=True):
    """`rope_theta` and `rope_scaling` for `rope_parameters`, and a file for each processor."""

    def respell(config):
        text = config.get("text_config", config)
        rope = text.pop("rope_parameters")
        text["rope_theta"] = rope.pop("rope_theta")
        if rope["rope_type"] == "linear":  # checkpoints of that age spell the key so
            rope["type"] = rope.pop("rope_type")
        text["rope_scaling"] = None if rope == {"rope_type": "default"} else rope

    def split(processor):
        for key, name in (("image_processor", "preprocessor"), ("video_processor", "video_preprocessor")):
            if key in processor:
                (folder / f"{name}_config.json").write_text(json.dumps(processor.pop(key)))

    if respell_rope:
        edit_json(folder / "config.json", respell)
    if (folder / "processor_config.json").exists():
        edit_json(folder / "processor_config.json", split)


@dataclass(frozen=True)
class Recipe:
    architecture: str
    make: Callable[..., tuple[Any, Any]]
    """Options -> the reference's model, and its processor or tokenizer."""
    modalities: tuple[str, ...] = ()
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Options of `build` that take other paths through the engine. Each is compared with the reference."""
    to_old_config: Callable[[Path], None] = old_config
    twins: Mapping[str, str] = field(default_factory=dict)
    """For a variant that the reference misreads, another with the same weights."""
    recorded: bool = False
    """Whether transformers lacks the family, so that tests/recorded has its numbers instead."""
    redraw: Callable[[str, torch.Tensor], None] | None = None
    """Changes in place, by its name, a parameter for which the general rule is too weak or too strong."""
    hears_video: bool = True
    """Whether a model that takes video and audio also takes the sound of a video with it."""


def byte_tokenizer(specials, merges=(), **roles):
    """One token per byte, then the family's special tokens under their real spellings."""
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    vocabulary |= {"".join(pair): index for index, pair in enumerate(merges, len(vocabulary))}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def template(turn_open, turn_close, reply_open, prefix="", **media):
    """A minimal chat template, from three Jinja expressions and the text for each kind of media."""
    parts = "".join(f"{{% elif part.type == '{kind}' %}}{text}" for kind, text in media.items())
    return (
        f"{prefix}{{% for m in messages %}}{{{{ {turn_open} }}}}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{% if part.type == 'text' %}}{{{{ part.text }}}}{parts}{{% endif %}}{{% endfor %}}{{% endif %}}"
        f"{{{{ {turn_close} }}}}{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {reply_open} }}}}{{% endif %}}"
    )


CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = ("'<|im_start|>' + m.role + '\\n'", "'<|im_end|>\\n'", "'<|im_start|>assistant\\n'")


def text_config(tokenizer, rope=None, **changes):
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-3,  # large enough to matter
        # A small theta keeps every rotary channel turning within a short prompt.
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, **(rope or {})},
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **changes,
    }


def draw(name, shape, seed):
    """Depends on the name and the seed alone, not on the order that the library builds modules in."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}".encode())))


@torch.no_grad()
def randomise(model, seed, redraw=None):
    for name, parameter in model.named_parameters():
        noise = draw(name, parameter.shape, seed)
        if parameter.ndim <= 1:
            parameter.copy_(float((parameter == 1).all()) + 0.1 * noise)  # gains stay near 1, biases near 0
            if name.endswith("router.scale"):
                # Gemma 4's router divides by the root of the width. Were its scores all alike, then rounding would
                # swap experts that weigh as much as the first choice.
                parameter *= 40
        else:
            # Sharper attention, and logits that spread over several nats, let a small fault show.
            gain = 2.0 if name.endswith(SHARPENED) else 1.0
            inputs = parameter.shape[-1] if ".experts." in name else parameter[0].numel()
            parameter.copy_(noise * gain / math.sqrt(inputs))
        if redraw:
            redraw(name, parameter)

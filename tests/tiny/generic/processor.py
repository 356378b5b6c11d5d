"""A model's own processor, around a tokenizer of bytes and a minimal chat template."""

import inspect
import re

import transformers
from transformers.models.auto import feature_extraction_auto, image_processing_auto, video_processing_auto
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from tests.tiny.generic.tekken import tekken_tokenizer
from tests.tiny.shared import CHATML, CHATML_TOKENS, byte_tokenizer, template

_SPECIAL_TOKEN = re.compile(r"<[\w|/ ]+>|\[[A-Z_]{3,}\]|\|[A-Z]+\|")
_ROLES = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}


def tiny_processor(model_type, hint, scratch):
    """`scratch` is a folder that lasts until the processor is saved."""
    model_type = hint.processor_of or model_type
    processor_class = getattr(transformers, hint.classes.get("processor") or PROCESSOR_MAPPING_NAMES[model_type])
    parts = {}
    for name in processor_class.get_attributes():
        if name == "tokenizer" and hint.tekken:
            parts[name] = tekken_tokenizer(scratch, hint.tekken)
        elif name.endswith("tokenizer"):
            parts[name] = _tokenizer(inspect.getsource(inspect.getmodule(processor_class)), hint)
        else:
            parts[name] = _part(name, model_type, hint)
    processor = processor_class(**parts, **hint.processor)
    # A processor that is made without a template has none in its published checkpoints.
    if "chat_template" in inspect.signature(processor_class.__init__).parameters and not hint.bare:
        processor.chat_template = template(*CHATML, **_placeholders(processor) | hint.placeholders)
    return processor


def _tokenizer(source, hint):
    """It has the special tokens that the processor's source spells out, and those that it asks a tokenizer for."""
    asked = set(re.findall(r"tokenizer\.(?!add_)(\w+_token)(?:_id)?\b", source))
    optional = set(re.findall(r'attr\((?:self\.)?tokenizer, "(\w+_token)(?:_id)?"', source))
    roles = {role: f"<|{role}|>" for role in sorted(asked - optional - _ROLES.keys())} | hint.roles
    strings = "\n".join(re.findall(r'"[^"\n]*"', source))
    spelled = [*CHATML_TOKENS, *_SPECIAL_TOKEN.findall(strings), *hint.tokens]
    spelled += _SPECIAL_TOKEN.findall(" ".join(hint.placeholders.values()))
    return byte_tokenizer(list(dict.fromkeys(spelled)), **_ROLES, extra_special_tokens=roles)


def _part(name, model_type, hint):
    if name == "image_processor":
        classes = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
        options = hint.pixels | hint.images
    elif name == "video_processor":
        classes = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES
        options = hint.pixels | hint.videos
    else:
        classes = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES
        options = hint.sound
    found = hint.classes.get(name) or classes[model_type]
    if isinstance(found, dict):
        found = found.get("torchvision") or found["pil"]
    return getattr(transformers, found)(**options)


def _placeholders(processor):
    parts = {
        "image": ["image_processor"],
        "video": ["video_processor"],
        "audio": ["feature_extractor", "audio_processor"],
    }
    taken = [kind for kind, names in parts.items() if set(names) & set(processor.get_attributes())]
    return {kind: str(getattr(processor, f"{kind}_token", None) or "") for kind in taken}

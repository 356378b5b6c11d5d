"""Prompts without weights: ours, and the reference processor's for the same input."""

import functools

import numpy as np
import transformers

from mirada.core.config.settings import Settings
from mirada.prompt.capacity import PromptCapacity
from mirada.prompt.frontend import Frontend
from tests import tiny
from tests.samples.clips import SIZE, numbered

IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
QWEN = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]


def tiny_folder(name, tmp_path_factory):
    """Built once: copy it before changing it."""
    folder = tmp_path_factory.getbasetemp() / f"shared_{name}"
    return folder if folder.exists() else tiny.build(name, folder)


@functools.cache
def builder(folder):
    prompts = Frontend(str(folder), Settings()).prompts
    prompts.capacity = PromptCapacity(100_000, 100_000)
    return prompts


@functools.cache
def processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


def frames(count, size=SIZE):
    return np.stack([numbered(number, size) for number in range(count)])


def with_video(video, text=VIDEO, **options):
    return {"prompt": text, "multi_modal_data": {"video": [video]}, "mm_processor_kwargs": options}


def reference_video(pixels, rate, **options):
    """The keywords that give the reference processor a whole clip."""
    count = len(pixels)
    metadata = {"fps": rate, "total_num_frames": count, "duration": count / rate, "frames_indices": list(range(count))}
    return {"videos": [pixels], "video_metadata": [metadata], "return_metadata": True, **options}


def grid(plan, patch):
    return [plan.units, plan.size.height // patch, plan.size.width // patch]

"""The engines, behind one call: prompts in, and out the lengths of each prompt and of its answer.

Each imports its packages when it is made, since that is a part of its start.
"""

import importlib
import importlib.util
import json
from pathlib import Path
from typing import Any

from card.workloads import Prompt

Lengths = list[tuple[int, int]]


class Offline:
    """Mirada and vLLM, which have the same interface."""

    most_images = 256

    def __init__(self, package: str, folder: Path, tiny: bool, settings: dict[str, Any]) -> None:
        self._package = importlib.import_module(package)
        own = {"device": "cpu", "threads": 1, "max_model_len": 512} if tiny else {"dtype": "bfloat16"}
        self._llm = self._package.LLM(str(folder), **{"load_format": "dummy", "max_model_len": 16384} | own | settings)

    def generate(self, prompts: list[Prompt], new_tokens: int) -> Lengths:
        sampling = self._package.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        replies = self._llm.generate(prompts, sampling, use_tqdm=False)
        return [(len(reply.prompt_token_ids), len(reply.outputs[0].token_ids)) for reply in replies]


class Transformers:
    """A call is one batch. Its prompts have one length, so nothing is padded.

    The processor class cannot be made without torchvision, so its parts are called one by one.
    """

    most_images = 64  # one batch, of as many as Mirada runs at once

    def __init__(self, folder: Path, tiny: bool) -> None:
        import tokenizers
        import torch
        import transformers

        # cuDNN's attention makes a plan for every new length, and so at every step of an answer.
        torch.backends.cuda.enable_cudnn_sdp(False)
        device, dtype = ("cpu", torch.float32) if tiny else ("cuda", torch.bfloat16)
        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device(device):
            model = transformers.AutoModelForImageTextToText.from_config(
                config, dtype=dtype, attn_implementation="sdpa"
            )
        self._model = model.to(device).eval()
        self._model.generation_config.eos_token_id = None
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        images, videos = (json.loads((folder / f"{k}preprocessor_config.json").read_text()) for k in ("", "video_"))
        if importlib.util.find_spec("torchvision"):
            self._images = transformers.Qwen2VLImageProcessor(**images)
            self._videos = transformers.Qwen3VLVideoProcessor(**videos)
        else:
            self._images, self._videos = transformers.Qwen2VLImageProcessorPil(**images), None

    def generate(self, prompts: list[Prompt], new_tokens: int) -> Lengths:
        import torch

        if "prompt" in prompts[0]:
            prepare = self._with_images if "image" in prompts[0]["multi_modal_data"] else self._with_video
            texts, inputs = prepare(prompts)
            ids = torch.tensor([encoding.ids for encoding in self._tokenizer.encode_batch(texts)])
        else:
            ids, inputs = torch.tensor([prompt["prompt_token_ids"] for prompt in prompts]), {}
        config = self._model.config
        kinds = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": kinds}
        with torch.inference_mode():
            inputs = {name: tensor.to(self._model.device) for name, tensor in inputs.items()}
            rows = self._model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens)
        return [(ids.shape[1], len(answer)) for answer in rows[:, ids.shape[1] :].tolist()]

    def _with_images(self, prompts: list[Prompt]) -> tuple[list[str], dict[str, Any]]:
        inputs = dict(self._images([prompt["multi_modal_data"]["image"] for prompt in prompts], return_tensors="pt"))
        pad, counts = "<|image_pad|>", (inputs["image_grid_thw"].prod(1) // 4).tolist()
        return [p["prompt"].replace(pad, pad * count) for p, count in zip(prompts, counts, strict=True)], inputs

    def _with_video(self, prompts: list[Prompt]) -> tuple[list[str], dict[str, Any]]:
        (prompt,) = prompts
        frames, timing = prompt["multi_modal_data"]["video"]
        pixels, grid = self._video_patches(frames)
        pairs, height, width = grid[0].tolist()
        block = "<|vision_start|>{}<|vision_end|>".format
        pair = block("<|video_pad|>" * (height * width // 4))
        clip = "".join(f"<{(2 * index + 0.5) / timing['fps']:.1f} seconds>{pair}" for index in range(pairs))
        text = prompt["prompt"].replace(block("<|video_pad|>"), clip)
        return [text], {"pixel_values_videos": pixels, "video_grid_thw": grid}

    def _video_patches(self, frames: Any) -> tuple[Any, Any]:
        if self._videos is not None:
            made = self._videos([frames], do_sample_frames=False, return_tensors="pt")
            return made["pixel_values_videos"], made["video_grid_thw"]
        # An image's patch holds its pixels twice, where a video's holds those of two frames.
        made = self._images(list(frames), return_tensors="pt")
        grid, pairs = made["image_grid_thw"][:1], len(frames) // 2
        grid[0, 0] = pairs
        once = made["pixel_values"].reshape(pairs, 2, -1, 3, 2, 16 * 16)[..., 0, :]
        return once.permute(0, 2, 3, 1, 4).reshape(-1, 3 * 2 * 16 * 16), grid

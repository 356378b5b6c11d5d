"""Answers race.py's requests with OpenVINO. It runs in OpenVINO's own environment.

Each line of stdin is a list of messages' contents and a number of tokens. The reply is a line of the prompts' lengths.
"""

import argparse
import base64
import io
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Content = str | list[dict[str, Any]]


def parts_of(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def pictures_of(content: Content) -> list[Image.Image]:
    urls = [part["image_url"]["url"] for part in parts_of(content) if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB") for url in urls]


class GenAi:
    """OpenVINO's own engine, with continuous batching."""

    def __init__(self, folder: Path, sees: bool, properties: dict[str, str]) -> None:
        import openvino
        import openvino_genai

        self._tensor, self._config, self._sees = openvino.Tensor, openvino_genai.GenerationConfig, sees
        scheduling = openvino_genai.SchedulerConfig()
        scheduling.cache_size = 2
        scheduling.max_num_seqs = 64  # Each has a recurrent state set aside, and the default 256 of those do not fit.
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)

    def answer(self, contents: list[Content], tokens: int) -> list[int]:
        texts = ["".join(part.get("text", "<ov_genai_image_0>") for part in parts_of(one)) for one in contents]
        configs = [self._config(max_new_tokens=tokens, ignore_eos=True)] * len(texts)
        pictures = [[self._tensor(np.array(picture)[None]) for picture in pictures_of(one)] for one in contents]
        results = self._pipeline.generate(texts, *([pictures] if self._sees else []), configs)
        return [result.perf_metrics.get_num_input_tokens() for result in results]


class Optimum:
    """transformers' `generate` on OpenVINO, for the models that GenAI lacks."""

    def __init__(self, folder: Path, properties: dict[str, str]) -> None:
        from optimum.intel import OVModelForVisualCausalLM
        from transformers import AutoProcessor

        self._processor = AutoProcessor.from_pretrained(folder, padding_side="left")
        self._model = OVModelForVisualCausalLM.from_pretrained(folder, ov_config=properties)

    def answer(self, contents: list[Content], tokens: int) -> list[int]:
        turns = [[part if part["type"] == "text" else {"type": "image"} for part in parts_of(one)] for one in contents]
        chats = [[{"role": "user", "content": turn}] for turn in turns]
        prompts = self._processor.apply_chat_template(chats, add_generation_prompt=True)
        pictures = [picture for one in contents for picture in pictures_of(one)]
        inputs = self._processor(text=prompts, images=pictures or None, return_tensors="pt", padding=True)
        self._model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
        return inputs["attention_mask"].sum(dim=1).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["genai", "optimum"])
    parser.add_argument("folder", type=Path, help="from `optimum-cli export openvino`")
    parser.add_argument("properties", type=json.loads, help="OpenVINO's, as a JSON object")
    arguments = parser.parse_args()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the libraries print too
    sees = (arguments.folder / "openvino_vision_embeddings_model.xml").exists()
    if arguments.library == "genai":
        engine = GenAi(arguments.folder, sees, arguments.properties)
    else:
        engine = Optimum(arguments.folder, arguments.properties)
    print(json.dumps({"sees": sees}), file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(engine.answer(*json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()

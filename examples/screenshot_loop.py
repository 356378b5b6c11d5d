"""Finds a thing in each of a run of screenshots, with the last few in view, and gives its box in the screen's pixels.

python examples/screenshot_loop.py "the Save button" 1.png 2.png 3.png
"""

import argparse
import json
import sys
from collections import deque

from mirada import LLM, SamplingParams

KEPT = 3
MAX_TOKENS = 600  # for each screenshot


def box_schema(scale: list[int]) -> dict[str, object]:
    corners = [{"type": "integer", "minimum": 0, "maximum": side} for side in scale * 2]
    box = {"type": "array", "prefixItems": corners, "minItems": 4, "maxItems": 4}
    return {"type": "object", "properties": {"bbox_2d": box}, "required": ["bbox_2d"], "additionalProperties": False}


parser = argparse.ArgumentParser(description="Finds a thing in each of a run of screenshots.")
parser.add_argument("thing")
parser.add_argument("screenshots", nargs="+")
parser.add_argument("--model", default="Qwen/Qwen3-VL-2B-Instruct")
arguments = parser.parse_args()

question = f"Locate {arguments.thing} in the last screenshot, and give its bbox_2d as JSON."
recent = deque(maxlen=KEPT)
with LLM(arguments.model) as llm:
    for screenshot in arguments.screenshots:  # an agent would grab the screen here, as a PIL image
        recent.append({"type": "image", "image": screenshot, "max_media_tokens": MAX_TOKENS})
        messages = [{"role": "user", "content": [*recent, question]}]
        last = llm.plan(messages)["media"][-1]
        if "box_scale" not in last:
            sys.exit(f"{arguments.model} gives no boxes.")
        shape = {"json": box_schema(last["box_scale"]), "disable_any_whitespace": True}
        params = SamplingParams(temperature=0, max_tokens=100, structured_outputs=shape)
        [output] = llm.chat(messages, params, use_tqdm=False)

        # The model's coordinates run over box_scale, whatever the size of the screen.
        box = json.loads(output.outputs[0].text)["bbox_2d"]
        axes = zip(box, last["source_size"] * 2, last["box_scale"] * 2, strict=True)
        pixels = [round(value * size / scale) for value, size, scale in axes]
        encoded = [item["units_encoded"] for item in output.media]  # 0 for those that were seen before
        print(json.dumps({"screenshot": screenshot, "box": pixels, "model_box": box, "encoded": encoded}))

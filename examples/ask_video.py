"""Asks about a video within a budget of tokens, and says which frames the model saw.

python examples/ask_video.py clip.mp4 "What happens?"
"""

import argparse

from mirada import LLM, SamplingParams

parser = argparse.ArgumentParser(description="Asks about a video.")
parser.add_argument("video", help="a path or a URL")
parser.add_argument("question")
parser.add_argument("--tokens", type=int, default=1000, help="the most that the video may cost")
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
arguments = parser.parse_args()

content = [{"type": "video", "video": arguments.video, "max_media_tokens": arguments.tokens}, arguments.question]
with LLM(arguments.model) as llm:
    params = SamplingParams(temperature=0, max_tokens=200)
    [output] = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
[seen] = output.media
print(f"Frames at {', '.join(f'{time:.1f}' for time in seen['timestamps'])} s: {seen['tokens']} tokens.")
print(output.outputs[0].text.strip())

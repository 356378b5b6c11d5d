"""Writes down the speech in a recording or a video, with its times.

python examples/transcribe.py interview.m4a
"""

import argparse

from mirada import LLM

parser = argparse.ArgumentParser(description="Writes down the speech in a recording or a video.")
parser.add_argument("file", help="a path or a URL")
parser.add_argument("--language", help="by default it is detected")
parser.add_argument("--model", default="openai/whisper-base")
arguments = parser.parse_args()

with LLM(arguments.model) as llm:
    result = llm.transcribe(arguments.file, language=arguments.language)
print(f"{result.duration:.1f} s, in the language {result.language}")
for segment in result.segments:
    print(f"[{segment.start:.1f} to {segment.end:.1f}] {segment.text.strip()}")

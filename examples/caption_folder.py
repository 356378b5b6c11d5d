"""Prints a caption for each picture in a folder. `mirada batch` does the same for thousands, and resumes.

python examples/caption_folder.py ~/Pictures
"""

import argparse
import asyncio
import sys
from pathlib import Path

from mirada import AsyncLLM, MiradaError, SamplingParams

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif"}
AT_ONCE = 16


async def caption_all(llm: AsyncLLM, pictures: list[Path]) -> None:
    waiting = iter(pictures)

    async def work() -> None:
        for picture in waiting:
            content = [{"type": "image", "image": picture}, "Describe this picture in one sentence."]
            params = SamplingParams(temperature=0, max_tokens=60)
            try:
                async for output in llm.chat([{"role": "user", "content": content}], params, stream=False):
                    print(f"{picture.name}\t{' '.join(output.outputs[0].text.split())}")
            except MiradaError as error:  # a broken file fails alone
                print(f"Skipped {picture.name}: {error}", file=sys.stderr)

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))  # the engine batches requests that overlap


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints a caption for each picture in a folder.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    arguments = parser.parse_args()
    found = sorted(path for path in arguments.folder.iterdir() if path.suffix.lower() in SUFFIXES)
    with AsyncLLM(arguments.model) as engine:
        asyncio.run(caption_all(engine, found))

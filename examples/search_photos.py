"""Finds the photos in a folder that best match a sentence.

python examples/search_photos.py ~/Pictures "a dog on a beach"
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mirada import LLM, MiradaError

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}


def embedded(llm: LLM, photos: Sequence[Path]) -> Iterator[tuple[Path, list[float]]]:
    """One bad file fails its whole list, so such a list is halved until the file stands alone."""
    try:
        outputs = llm.embed([{"multi_modal_data": {"image": photo}} for photo in photos])
    except MiradaError as error:
        if len(photos) == 1:
            print(f"Skipped {photos[0]}: {error}", file=sys.stderr)
        else:
            yield from embedded(llm, photos[: len(photos) // 2])
            yield from embedded(llm, photos[len(photos) // 2 :])
    else:
        yield from zip(photos, (output.outputs.embedding for output in outputs), strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Finds the photos in a folder that best match a sentence.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("sentence")
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--top", type=int, default=5, help="how many photos to list")
    parser.add_argument("--cache-dir", help="keeps the vectors, so that the next search is quick")
    arguments = parser.parse_args()
    photos = sorted(path for path in arguments.folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if not photos:
        sys.exit(f"There are no photos in {arguments.folder}.")

    with LLM(arguments.model, cache_dir=arguments.cache_dir) as llm:
        [query] = llm.embed(arguments.sentence, truncate_prompt_tokens=-1)
        scores = {photo: np.dot(vector, query.outputs.embedding) for photo, vector in embedded(llm, photos)}
    for photo in sorted(scores, key=scores.__getitem__, reverse=True)[: arguments.top]:
        print(f"{scores[photo]:.3f} {photo}")


if __name__ == "__main__":
    main()

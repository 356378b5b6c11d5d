"""Measures what Mirada's arithmetic costs: the KL of its next-token distributions from transformers' in float32.

Mirada answers greedily, and the reference is teacher-forced along that answer, so both see the same tokens. The KL
is taken among the 1000 likeliest tokens at each position.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.verify.answer import answer
from mirada.verify.cases import ask
from mirada.verify.comparison import Scores, compare
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference


def report(name: str, scores: Sequence[Scores]) -> None:
    kl, same = torch.cat([s.kl for s in scores]), torch.cat([s.same_top_token for s in scores])
    print(f"{name:24} {len(kl):4} tokens   mean KL {kl.mean():.2e}   same top token {same.double().mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization", nargs="+", default=["none"], help="any of none, int8 and int4")
    parser.add_argument("--question", default="Describe this picture in detail.")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--no-splitting", action="store_true", help="one tile for each picture")
    arguments = parser.parse_args()
    pictures = [Image.open(path).convert("RGB") for path in arguments.images]
    options = {"do_image_splitting": False} if arguments.no_splitting else {}
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    checkpoint = Checkpoint(arguments.model)
    processor, reference = Processor(checkpoint), Reference(checkpoint)
    for name in arguments.quantization:
        with LLM(arguments.model, dtype=arguments.dtype, quantization=None if name == "none" else name) as llm:
            answers = [answer(llm, ask(p, arguments.question, **options), params, score_prompt=False) for p in pictures]
        scores = []
        for path, given in zip(arguments.images, answers, strict=True):
            comparison = compare(given, processor, reference)
            if comparison.faults:
                sys.exit(f"{path}: {comparison.faults}")
            scores.append(comparison.scores)
            report(path.name, scores[-1:])
        report(f"all, quantization {name}", scores)


if __name__ == "__main__":
    main()

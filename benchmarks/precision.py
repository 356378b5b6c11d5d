"""Measures what Mirada's arithmetic costs: the KL of its next-token distributions from transformers' in float32.

Mirada answers greedily, and the reference is teacher-forced along that answer, so both see the same tokens. The KL
is taken among the 1000 likeliest tokens at each position.
"""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.ops.cpu.packing import PackedMatrix, Packer
from mirada.ops.interface import Role
from mirada.verify.answer import answer
from mirada.verify.cases import ask
from mirada.verify.comparison import Scores, compare
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference


def report(name: str, scores: Sequence[Scores]) -> None:
    kl, same = torch.cat([s.kl for s in scores]), torch.cat([s.same_top_token for s in scores])
    print(f"{name:24} {len(kl):4} tokens   mean KL {kl.mean():.2e}   same top token {same.double().mean():.1%}")


@contextlib.contextmanager
def packed_sizes() -> Iterator[Counter[str]]:
    """The bytes of the matrices that the CPU kernels pack meanwhile. Those without a role count with the encoder."""
    sizes: Counter[str] = Counter()
    pack = Packer.pack

    def counted(packer: Packer, projections: Any, gate: Any, role: Role | None) -> PackedMatrix:
        packed = pack(packer, projections, gate, role)
        part = "encoder" if role in (None, "tower", "tower_out") else "decoder"
        sizes[part] += sum(array.nbytes for array in packed.arrays)
        return packed

    with mock.patch.object(Packer, "pack", counted):
        yield sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization", nargs="*", default=["none"], help="any of none, int8 and int4")
    parser.add_argument("--gguf", nargs="+", default=[], metavar="FILE", help="of the same model, beside its mmproj")
    parser.add_argument("--question", default="Describe this picture in detail.")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--no-splitting", action="store_true", help="one tile for each picture")
    arguments = parser.parse_args()
    pictures = [Image.open(path).convert("RGB") for path in arguments.images]
    options = {"do_image_splitting": False} if arguments.no_splitting else {}
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    checkpoint = Checkpoint(arguments.model)
    processor, reference = Processor(checkpoint), Reference(checkpoint)
    choices = {name: (arguments.model, None if name == "none" else name) for name in arguments.quantization}
    choices |= {Path(file).stem: (file, None) for file in arguments.gguf}
    for name, (model, quantization) in choices.items():
        with (
            packed_sizes() as sizes,
            LLM(model, tokenizer=arguments.model, dtype=arguments.dtype, quantization=quantization) as llm,
        ):
            answers = [answer(llm, ask(p, arguments.question, **options), params, score_prompt=False) for p in pictures]
        scores = []
        for path, given in zip(arguments.images, answers, strict=True):
            comparison = compare(given, processor, reference)
            if comparison.faults:
                sys.exit(f"{path}: {comparison.faults}")
            scores.append(comparison.scores)
            report(path.name, scores[-1:])
        report(f"all, {name}", scores)
        print(", ".join(f"{part} {size / 2**20:.1f} MiB" for part, size in sizes.items()), flush=True)


if __name__ == "__main__":
    main()

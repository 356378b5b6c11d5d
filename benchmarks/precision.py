"""Measures what Mirada's arithmetic costs: the KL of its next-token distributions from transformers' in float32.

Mirada answers greedily, and the reference is teacher-forced along that answer, so both see the same tokens.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from PIL import Image
from torch import Tensor

from mirada import LLM, SamplingParams
from mirada.core.outputs import RequestOutput
from mirada.runner import sampler

Messages = list[dict[str, Any]]


class Reference:
    def __init__(self, model: str | Path) -> None:
        config = transformers.AutoConfig.from_pretrained(model)
        self.model = getattr(transformers, config.architectures[0]).from_pretrained(model, dtype=torch.float32)
        self.processor = load_processor(model)

    def inputs(self, messages: Messages, **options: Any) -> dict[str, Tensor]:
        """`options` are the processor's."""
        given = {"processor_kwargs": options} if options else {}
        inputs = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **given
        )
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    @torch.inference_mode()
    def logprobs(self, inputs: dict[str, Tensor], answer: Sequence[int]) -> Tensor:
        """[tokens - 1, vocabulary]: the distribution of each token of the prompt and the answer but the first."""
        ids = torch.cat([inputs["input_ids"], torch.tensor([answer[:-1]], dtype=torch.int64)], dim=1)
        return self.model(**inputs | {"input_ids": ids}).logits[0].log_softmax(dim=1)


def load_processor(model: str | Path) -> Any:
    """With the Pillow resizer, whose pixels are Mirada's. For a text model it is the tokenizer."""
    processor = transformers.AutoProcessor.from_pretrained(model)
    if hasattr(processor, "image_processor"):
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
    return processor


@dataclass(frozen=True)
class Comparison:
    output: RequestOutput
    ours: Tensor
    theirs: Tensor
    """[tokens, vocabulary] logprobs, as is `ours`."""

    @property
    def kl(self) -> Tensor:
        ours, theirs = self.ours.double().log_softmax(dim=1), self.theirs.double().log_softmax(dim=1)
        return (theirs.exp() * (theirs - ours)).sum(dim=1)

    @property
    def same_top_token(self) -> Tensor:
        return self.ours.argmax(dim=1) == self.theirs.argmax(dim=1)

    @property
    def largest_error(self) -> float:
        return (self.ours - self.theirs).abs().max().item()


def compare(llm: LLM, reference: Reference, messages: Messages, params: SamplingParams, **options: Any) -> Comparison:
    """Over the answer, and over the prompt too if `params` asks for its logprobs. `options` are the processor's."""
    rows: list[Tensor] = []
    score = sampler.score

    def record(logits: Tensor, *rest: Any) -> Any:  # a request can report only the likeliest few
        rows.append(logits.log_softmax(dim=1).cpu())
        return score(logits, *rest)

    with mock.patch.object(sampler, "score", record):
        [output] = llm.chat(messages, params.clone(logprobs=0), mm_processor_kwargs=options)
    inputs, answer = reference.inputs(messages, **options), output.outputs[0].token_ids
    if output.prompt_token_ids != inputs["input_ids"][0].tolist():
        raise AssertionError(f"prompts differ: {output.prompt_token_ids} and {inputs['input_ids'][0].tolist()}")
    first = -len(answer) if params.prompt_logprobs is None else 0
    return Comparison(output, torch.cat(rows), reference.logprobs(inputs, answer)[first:])


def ask(*parts: str | Image.Image) -> Messages:
    """One user message, in a form that both sides read."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def report(name: str, comparisons: Sequence[Comparison]) -> None:
    kl, same = torch.cat([c.kl for c in comparisons]), torch.cat([c.same_top_token for c in comparisons])
    print(f"{name:24} {len(kl):4} tokens   mean KL {kl.mean():.2e}   same top token {same.double().mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--question", default="Describe this picture in detail.")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--no-splitting", action="store_true", help="one tile for each picture")
    arguments = parser.parse_args()
    pictures = [Image.open(path).convert("RGB") for path in arguments.images]
    options = {"do_image_splitting": False} if arguments.no_splitting else {}
    params = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    reference, comparisons = Reference(arguments.model), []
    with LLM(arguments.model, dtype=arguments.dtype) as llm:
        for path, picture in zip(arguments.images, pictures, strict=True):
            comparisons.append(compare(llm, reference, ask(picture, arguments.question), params, **options))
            report(path.name, comparisons[-1:])
    report("all", comparisons)


if __name__ == "__main__":
    # transformers would take the kernels.py beside this file for the `kernels` package.
    sys.path = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    main()

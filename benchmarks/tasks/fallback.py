"""Times a model that is forced through `model_impl="transformers"` beside transformers' own `generate`.

The workloads are those of `mirada bench`, and both sides run as libraries in this process. transformers is timed in
each of --dtypes, and its best counts. First, Mirada's answers are held against transformers' in float32. Run it on a
quiet machine.
"""

import argparse
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

import torch
import transformers

from mirada import LLM, SamplingParams
from mirada.cli.benchmark.client import BenchClient, TimedReply
from mirada.cli.benchmark.workloads import RATES, measure, unit_of
from mirada.cli.picture import draw_picture
from mirada.core.utils.machine import usable_cores

ANSWER_TOKENS = 32


class InProcess(BenchClient):
    def complete(self, conversations: list[Any], tokens: int) -> tuple[int, list[list[int]]]:
        """The length of the first prompt, and greedy answers of exactly that many tokens."""
        raise NotImplementedError

    def chat(self, content: Any, tokens: int) -> TimedReply:
        return self.chat_together([content], tokens)[0]

    def chat_together(self, contents: Sequence[Any], tokens: int) -> list[TimedReply]:
        started = time.perf_counter()
        length, answers = self.complete(list(map(conversation, contents)), tokens)
        assert all(len(answer) == tokens for answer in answers)
        return [TimedReply(time.perf_counter() - started, length, 0, tokens) for _ in answers]


class Mirada(InProcess):
    def __init__(self, llm: LLM) -> None:
        self.name = "Mirada"
        self._llm = llm

    def complete(self, conversations: list[Any], tokens: int) -> tuple[int, list[list[int]]]:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        outputs = self._llm.chat(conversations, params, use_tqdm=False)
        return len(outputs[0].prompt_token_ids), [list(output.outputs[0].token_ids) for output in outputs]


class Transformers(InProcess):
    def __init__(self, model: str, dtype: str) -> None:
        self.name = f"transformers, {dtype}"
        self.processor = transformers.AutoProcessor.from_pretrained(model)
        self.processor.tokenizer.padding_side = "left"
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
        self._model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def complete(self, conversations: list[Any], tokens: int) -> tuple[int, list[list[int]]]:
        inputs = self.processor.apply_chat_template(
            conversations,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        ).to(self._model.dtype)
        ids = self._model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        length = inputs["input_ids"].shape[1]
        return length, ids[:, length:].tolist()


def conversation(content: Any) -> list[dict[str, Any]]:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [{"role": "user", "content": parts}]


def compare_answers(ours: Mirada, theirs: Transformers) -> bool:
    picture = {"type": "image", "image": draw_picture(0)}
    same = True
    for content in ([picture, {"type": "text", "text": "Describe this picture."}], "Why is the sky blue?"):
        answers = [side.complete([conversation(content)], ANSWER_TOKENS)[1][0] for side in (ours, theirs)]
        for side, answer in zip((ours, theirs), answers, strict=True):
            print(f"{side.name:22} {theirs.processor.decode(answer)!r}", flush=True)
        same &= answers[0] == answers[1]
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"], help="to try for transformers")
    parser.add_argument("--workloads", nargs="+", choices=["photo", *RATES], default=["photo", "batch"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skip-answers", action="store_true", help="only time")
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    transformers.logging.disable_progress_bar()
    peers = [Transformers(arguments.model, dtype) for dtype in arguments.dtypes]
    with LLM(arguments.model, model_impl="transformers", device="cpu") as llm:
        ours = Mirada(llm)
        if not arguments.skip_answers:
            same = compare_answers(ours, Transformers(arguments.model, "float32"))
            print("The answers are the same." if same else "The answers DIFFER.")
        samples = measure([ours, *peers], arguments.workloads, arguments.repeats)
    for workload, by_side in samples.items():
        medians = {name: median(sample.value for sample in own) for name, own in by_side.items()}
        for name, value in medians.items():
            print(f"{workload:8} {name:22} {value:8.4g} {unit_of(workload)}")
        own = medians.pop(ours.name)
        lead = own / max(medians.values()) if workload in RATES else min(medians.values()) / own
        print(f"{workload:8} Mirada is {lead:.2f} times as fast as the best of these.")


if __name__ == "__main__":
    main()

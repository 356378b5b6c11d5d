"""Times decoding and prefill with and without LoRA adapters, in turns. Run it on a quiet machine.

The adapters are random, on every linear layer but the head, as PEFT's "all-linear" has it. Each cost is against an
engine without `enable_lora`. It also checks that a mixed batch gives the bits that each request gets alone.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from mirada import LLM, LoRARequest, RequestOutput, SamplingParams

MIXED = 4
PROMPT_TOKENS = 32
PREFILL_TOKENS = 512

Adapters = Sequence[LoRARequest | None]


def write_adapter(llm: LLM, folder: Path, rank: int, seed: int) -> LoRARequest:
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, target in llm.engine.adapter_targets.items():
        if target.kind == "linear" and len(target.shape) == 2:
            outputs, inputs = target.shape
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank, generator=generator) / 50
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, seed + 1, folder)


def run(llm: LLM, adapters: Adapters, prompt_tokens: int, params: SamplingParams) -> list[RequestOutput]:
    prompts = [{"prompt_token_ids": list(range(1000, 1000 + prompt_tokens))}] * len(adapters)
    return llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)


def rate(llm: LLM, adapters: Adapters, workload: str, tokens: int) -> float:
    """Tokens a second."""
    if workload == "prefill":
        [output] = run(llm, adapters, PREFILL_TOKENS, SamplingParams(max_tokens=1))
        return PREFILL_TOKENS / output.timings["prefill_time"]
    outputs = run(llm, adapters, PROMPT_TOKENS, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
    return sum((tokens - 1) / output.timings["decode_time"] for output in outputs)


def has_equal_bits(llm: LLM, adapters: Adapters) -> bool:
    params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=5)
    together = [output.outputs[0].logprobs for output in run(llm, adapters, PROMPT_TOKENS, params)]
    alone = [run(llm, [adapter], PROMPT_TOKENS, params)[0].outputs[0].logprobs for adapter in adapters]
    return together == alone and together[0] != together[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--quantization")
    parser.add_argument("--load-format")
    options = parser.parse_args()
    shared = {"quantization": options.quantization, "load_format": options.load_format, "enable_prefix_caching": False}
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(options.model, **shared) as plain,
        LLM(options.model, enable_lora=True, max_loras=MIXED, max_lora_rank=options.rank, **shared) as llm,
    ):
        made = [write_adapter(llm, Path(folder, str(seed)), options.rank, seed) for seed in range(MIXED)]
        none = [None] * MIXED
        cases: dict[tuple[str, str], tuple[LLM, Adapters]] = {
            ("decode", "plain engine"): (plain, none[:1]),
            ("decode", "no adapter"): (llm, none[:1]),
            ("decode", "one adapter"): (llm, made[:1]),
            (f"batch of {MIXED}", "plain engine"): (plain, none),
            (f"batch of {MIXED}", "one adapter"): (llm, made[:1] * MIXED),
            (f"batch of {MIXED}", f"{MIXED} adapters"): (llm, made),
            ("prefill", "plain engine"): (plain, none[:1]),
            ("prefill", "no adapter"): (llm, none[:1]),
            ("prefill", "one adapter"): (llm, made[:1]),
        }
        print("Equal bits alone and mixed:", has_equal_bits(llm, [*made, None]))
        rates = defaultdict(list)
        for _ in range(options.rounds):
            for (workload, name), (engine, adapters) in cases.items():
                rates[workload, name].append(rate(engine, adapters, workload, options.tokens))
    print("| Workload | With | Tokens/s | Added time |\n|---|---|---|---|")
    for (workload, name), own in rates.items():
        added = median(base / one for base, one in zip(rates[workload, "plain engine"], own, strict=True)) - 1
        print(f"| {workload} | {name} | {median(own):.0f} | {added:.1%} |")


if __name__ == "__main__":
    main()

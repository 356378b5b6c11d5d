"""Prints what decoding would cost on H100s in various layouts. It is arithmetic: nothing here runs on a GPU.

`--measure` instead times the engine's own process on this machine, and prints the three figures of HOST.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MEMORY_RATE, ARITHMETIC_RATE = 3.0e12, 798e12  # readings of one card, in bytes and bfloat16 operations a second
USABLE_BYTES = 0.9 * 80 * 2**30 - 4e9  # less activations and graphs
ENCODER_BYTES = 1.2e9
CARDS_IN_A_MACHINE = 8
LAUNCH_SECONDS = 60 * 10e-6  # of a layer that is not in a graph
VOCABULARY, HEAD_DIM, BYTES = 151936, 128, 2
CONTEXT, MOST_STREAMS = 2048, 256  # for each replica


class Link(NamedTuple):
    rate: float
    """Bytes a second out of each card."""
    latency: float
    """Of one collective."""


class Host(NamedTuple):
    """Seconds that the engine's process spends on a replica's step."""

    per_worker: float
    per_stream: float
    per_stream_and_worker: float


class Model(NamedTuple):
    name: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp: int
    """The inner width, of each expert if there are several."""
    experts: int = 1
    picks: int = 1


class Layout(NamedTuple):
    replicas: int = 1
    stages: int = 1
    shards: int = 1
    shares_experts: bool = False

    @property
    def cards(self) -> int:
        return self.replicas * self.stages * self.shards

    def __str__(self) -> str:
        sizes = [f"{name} {size}" for name, size in zip(("DP", "PP", "TP"), self[:3], strict=True) if size > 1]
        return (" × ".join(sizes) or "one") + ", EP" * self.shares_experts  # noqa: RUF001


NVLINK, NETWORK = Link(300e9, 10e-6), Link(40e9, 30e-6)
HOST = Host(188e-6, 26e-6, 2e-6)  # on a Zen 3 core
LAYOUTS = {
    Model("Qwen3-VL-32B", 64, 5120, 64, 8, 25600): [
        Layout(),
        Layout(shards=2),
        Layout(stages=2),
        Layout(shards=4),
        Layout(shards=8),
        Layout(shards=16),
        *(Layout(replicas, shards=4) for replicas in (2, 16, 128)),
    ],
    Model("Qwen3-VL-30B-A3B", 48, 2048, 32, 4, 768, 128, 8): [
        Layout(),
        Layout(shards=2),
        Layout(4, shards=2),
        Layout(8, shares_experts=True),
        Layout(32, shards=2),
        Layout(64, shares_experts=True),
    ],
    Model("Qwen3-VL-235B-A22B", 94, 4096, 64, 4, 1536, 128, 8): [
        Layout(shards=8),
        Layout(stages=2, shards=4),
        Layout(2, shards=4, shares_experts=True),
        Layout(stages=4, shards=4),
        *(Layout(replicas, shares_experts=True) for replicas in (16, 32, 128)),
        *(Layout(replicas, 4, 4) for replicas in (8, 32)),
    ],
}
COLUMNS = (
    "GPUs | Layout | Weights, GB | KV room, GB | Streams | Memory | Arithmetic | Collectives | Engine | Step"
    " | Tokens/s a GPU | With a free engine"
)


def collectives(model: Model, layout: Layout, rows: float) -> float:
    """Seconds, over all layers."""
    _, stages, shards, shares_experts = layout
    near, whole = (NVLINK if cards <= CARDS_IN_A_MACHINE else NETWORK for cards in (shards, layout.cards))
    state, seconds = rows * model.width * BYTES, 0.0
    if shards > 1:  # two sums on a ring in each layer, and the logits
        seconds += 2 * model.layers * (near.latency + 2 * (shards - 1) / shards * state / near.rate)
        seconds += near.latency + rows * VOCABULARY * BYTES * (shards - 1) / shards / near.rate
    if shares_experts:  # counts, rows and results; a row goes once to each other rank that has one of its experts
        ranks = layout.replicas * shards
        copies = (ranks - 1) * (1 - (1 - 1 / ranks) ** model.picks)
        seconds += model.layers * (3 * whole.latency + 2 * copies * state / shards / whole.rate)
    return seconds + (stages - 1) * (whole.latency + state / whole.rate)


def row(model: Model, layout: Layout) -> list[object]:
    replicas, stages, shards, shares_experts = layout
    sharing = replicas if shares_experts else 1
    kv_heads = max(1, model.kv_heads // shards)
    # Parameters of all stages together, on one card of each.
    attention = model.layers * model.width * HEAD_DIM * 2 * (model.heads / shards + kv_heads)
    expert, table = model.layers * 3 * model.width * model.mlp / shards, VOCABULARY * model.width / shards
    experts = expert * model.experts / sharing
    weights = BYTES * (attention + experts + 2 * table) / stages + ENCODER_BYTES
    stream_bytes = BYTES * CONTEXT * model.layers * 2 * kv_heads * HEAD_DIM
    streams = min(MOST_STREAMS, int((USABLE_BYTES - weights) * stages / stream_bytes))
    rows = streams / stages  # each stage works on a batch of its own

    touched = 1 - (1 - model.picks / model.experts) ** (rows * sharing)
    memory = (BYTES * (attention + touched * experts + table) + rows * stream_bytes) / MEMORY_RATE
    scores = model.layers * 2 * CONTEXT * HEAD_DIM * model.heads / shards
    arithmetic = 2 * rows * (attention + model.picks * expert + table + scores) / ARITHMETIC_RATE
    travel = collectives(model, layout, rows)
    device = max(memory, arithmetic, model.layers * LAUNCH_SECONDS * shares_experts) + travel

    batch = stages * shards * (HOST.per_worker + rows * HOST.per_stream_and_worker) + rows * HOST.per_stream
    engine = replicas * stages * batch
    # One card runs ahead of the engine. Workers wait for their own batch, and for all with which they share experts.
    step = max(device + batch * sharing * (layout.cards > 1), engine)
    sizes = [f"{size / 1e9:.0f}" for size in (weights, USABLE_BYTES - weights)]
    times = [f"{1000 * seconds:.1f}" for seconds in (memory, arithmetic, travel, engine, step)]
    rates = [f"{streams / (stages * shards) / seconds:,.0f}" for seconds in (step, device)]
    return [layout.cards, layout, *sizes, replicas * streams, *times, *rates]


def measure() -> Host:
    from gpu_checkpoint import write_checkpoint

    from mirada import LLM, SamplingParams

    few, many, steps = 8, 128, 50

    def seconds(llm: LLM, streams: int, tokens: int) -> float:
        prompts = [{"prompt_token_ids": [1] * CONTEXT}] * streams
        started = time.process_time()
        llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True), use_tqdm=False)
        return time.process_time() - started

    def per_step(folder: str, shards: int) -> list[float]:
        settings = {"load_format": "dummy", "device": "cpu", "threads": 1, "max_model_len": 2 * CONTEXT}
        heads = {"text_config": {"num_attention_heads": 4}}
        with LLM(folder, tensor_parallel_size=shards, max_num_seqs=many, hf_overrides=heads, **settings) as llm:
            seconds(llm, 1, 1)  # fills the prefix cache
            runs = [[seconds(llm, n, length) for n in (few, many) for length in (2, 2 + steps)] for _ in range(3)]
        least = list(map(min, *runs))
        return [(long - short) / steps for short, long in (least[:2], least[2:])]

    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), tiny=True)
        times = per_step(folder, 2), per_step(folder, 4)
    two, four = ((large - small) / (many - few) for small, large in times)
    return Host((times[1][0] - few * four) / 4, 2 * two - four, (four - two) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true")
    if parser.parse_args().measure:
        print(*(f"{name}: {1e6 * seconds:.1f} µs" for name, seconds in measure()._asdict().items()), sep="\n")
        return
    for model, layouts in LAYOUTS.items():
        print(f"**{model.name}**\n\n| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
        print(*(f"| {' | '.join(map(str, row(model, layout)))} |" for layout in layouts), "", sep="\n")


if __name__ == "__main__":
    main()

"""Times Mirada beside a running peer, as `mirada bench` does, and measures the chip's limits between the workloads.

Prints a JSON line for each workload, for chart.py. It needs a C++ compiler and AVX2. Run it on a quiet machine.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from mirada.cli.benchmark.child import Child
from mirada.cli.benchmark.client import Client
from mirada.cli.benchmark.workloads import BATCH_STREAMS, Round
from mirada.cli.picture import draw_picture
from mirada.core.machine import usable_cores
from mirada.core.settings import Settings
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat

HERE = Path(__file__).parent
# The flags for each, and the bytes of a decoder's weight.
PRECISIONS = {"default": ([], 1.5), "float16": (["--dtype=float16"], 2), "int8": (["--quantization=int8"], 1)}
WORKLOADS = ["photo", "again", "moved", "prefill", "decode", "batch"]


class Work(NamedTuple):
    """The least that a workload needs for its products and attention: in all, or for each token of a rate."""

    operations: float = 0
    byte_operations: float = 0
    memory_bytes: float = 0


class Model:
    def __init__(self, name: str, weight_bytes: float) -> None:
        front = Frontend(name, Settings())
        self._layout: Any = front.layout
        self._weight_bytes = weight_bytes
        question = [{"role": "user", "content": [{"type": "image_pil", "image_pil": draw_picture(0)}]}]
        [self._photo] = front.prompts.plan(Chat(messages=question))["media"]

    def work(self, workload: str, tokens: int) -> Work:
        text = self._layout.decoder
        layers = text.layers * text.width * (2 * (text.heads + text.kv_heads) * text.head_dim + 3 * text.mlp.hidden)
        weights = layers + text.vocabulary * text.width
        per_token = 2 * layers + 2 * text.layers * text.heads * text.head_dim * tokens
        return {
            "photo": self._with_tower(tokens * per_token),
            "moved": Work(tokens * per_token),
            "prefill": Work(per_token),
            "decode": Work(2 * weights, 0, weights * self._weight_bytes),
            "batch": Work(2 * weights, 0, weights * self._weight_bytes / BATCH_STREAMS),
        }.get(workload, Work())

    def _with_tower(self, prefill: float) -> Work:
        tower = self._layout.vision
        patches = self._photo["tokens"] * tower.patch.merge**2
        products = 2 * patches * tower.layers * tower.width * (4 * tower.width + 2 * tower.mlp.hidden)
        rest = prefill + 4 * patches**2 / self._photo["units"] * tower.layers * tower.width
        return Work(rest, products) if self._weight_bytes == 1 else Work(rest + products)


def build_limits(folder: str) -> list[str]:
    flags = ["-O2", "-mavx2", "-mfma", "-pthread", "-DMIRADA_ISA=avx2", '-DMIRADA_ISA_HEADER="isa/avx2.h"']
    subprocess.run(["c++", *flags, f"-I{HERE.parent}/csrc", HERE / "limits.cpp", "-o", f"{folder}/limits"], check=True)
    return [f"{folder}/limits", str(usable_cores())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base_url", help="the peer, running the same model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--precision", choices=PRECISIONS, default="default")
    parser.add_argument("--label", required=True, help="names the model, the precision and the peer in the table")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    flags, weight_bytes = PRECISIONS[arguments.precision]
    model, rows = Model(arguments.model, weight_bytes), {name: [] for name in arguments.workloads}
    with tempfile.TemporaryDirectory() as folder, Child([arguments.model, *flags]) as child:
        probe, clients = build_limits(folder), [Client(child.url), Client(arguments.base_url)]
        for client in clients:
            client.chat("Hello", 8)
        for number in range(arguments.repeats):
            inputs = Round()
            for name, samples in rows.items():
                limits = map(float, subprocess.check_output(probe).split())
                taken = {client: getattr(inputs, name)(client) for client in clients[:: (-1) ** number]}
                ours, theirs = map(taken.get, clients)
                samples.append((ours.value, theirs.value, ours.prompt_tokens, *limits))
    for name, samples in rows.items():
        ours, theirs, tokens, *limits = map(median, zip(*samples, strict=True))
        figures = {"mirada": ours, "peer": theirs, "work": model.work(name, tokens), "limits": limits}
        print(json.dumps({"label": arguments.label, "workload": name, **figures, "samples": [s[:2] for s in samples]}))


if __name__ == "__main__":
    main()

"""Times two expert-parallel ranks with and without `enable_dbo`, in turns, over a link with a delay.

It needs Linux, `ip`, and the right to make a network namespace. There, every packet to the loopback address goes
through a TUN device, where a process holds it back, as netem would on a kernel that has it. Run it on a quiet machine.
"""

import argparse
import contextlib
import fcntl
import json
import multiprocessing
import os
import random
import select
import struct
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from statistics import median

from card.checkpoint import write_checkpoint

from mirada import LLM, SamplingParams

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
ROUTES = """
link set lo up
link set slow mtu 65000 up
rule add priority 10 iif lo lookup 100
rule add priority 20 lookup local
rule del priority 0
route add 127.0.0.1/32 dev slow src 127.0.0.1 table 100
"""
KERNEL = {"conf/slow/route_localnet": 1, "conf/slow/accept_local": 1, "conf/slow/rp_filter": 0, "conf/all/rp_filter": 0}
MODEL = {
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1024,
}
ENGINE = {
    "load_format": "dummy",
    "device": "cpu",
    "threads": 1,
    "data_parallel_size": 2,
    "enable_expert_parallel": True,
    "max_model_len": 1024,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 128,
    "enable_prefix_caching": False,
}
# Prompts, the tokens of each, and those of its answer.
WORKLOADS = {"prompts, 512 tokens a step": (6, 512, 1), "decoding, 128 streams a rank": (256, 1, 6)}


def hold_back(device: int, delay: Synchronized) -> None:
    held: deque[tuple[float, bytes]] = deque()
    while True:
        if select.select([device], [], [], max(0, held[0][0] - time.monotonic()) if held else None)[0]:
            held.append((time.monotonic() + delay.value, os.read(device, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(device, held.popleft()[1])


@contextlib.contextmanager
def slow_loopback() -> Iterator[Synchronized]:
    """Gives the delay each way, in seconds, to be set."""
    if [link["ifname"] for link in json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"])) if link]:
        sys.exit("This is not a new network namespace, so its routes are left alone.")
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"slow", IFF_TUN | IFF_NO_PI))
    for name, value in (KERNEL | {"tcp_slow_start_after_idle": 0}).items():
        Path("/proc/sys/net/ipv4", name).write_text(str(value))
    subprocess.run(["ip", "-batch", "-"], input=ROUTES, text=True, check=True)
    delay = multiprocessing.Value("d", 0)
    link = multiprocessing.get_context("fork").Process(target=hold_back, args=(device, delay), daemon=True)
    link.start()
    try:
        yield delay
    finally:
        link.kill()


def write_model(folder: Path) -> None:
    write_checkpoint(folder, tiny=True)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Qwen3VLMoeForConditionalGeneration"], "model_type": "qwen3_vl_moe"}
    config["text_config"] |= MODEL
    config["vision_config"]["out_hidden_size"] = MODEL["hidden_size"]
    (folder / "config.json").write_text(json.dumps(config))


def run(llm: LLM, count: int, length: int, answer: int) -> tuple[float, list[list[int]]]:
    """Seconds, and the answers."""
    prompts = [{"prompt_token_ids": random.Random(n).choices(range(256), k=length)} for n in range(count)]
    started = time.perf_counter()
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - started, [output.outputs[0].token_ids for output in outputs]


def compare(engines: list[LLM], delay: Synchronized, delays: list[float], rounds: int) -> None:
    print("| Workload | Delay each way | Without | With overlap | Gain | Same answers |\n|---|---|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        delay.value = 0
        for llm in engines:
            run(llm, *workload)
        for milliseconds in delays:
            delay.value = milliseconds / 1000
            plain, halved = zip(*([run(llm, *workload) for llm in engines] for _ in range(rounds)), strict=True)
            before, after = (median(seconds for seconds, _ in runs) for runs in (plain, halved))
            same = "yes" if all(answers == plain[0][1] for _, answers in plain + halved) else "no"
            times = f"{1000 * before:.0f} ms | {1000 * after:.0f} ms | {before / after:.2f}x"
            print(f"| {name} | {milliseconds:g} ms | {times} | {same} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 2, 5, 10], help="milliseconds, each way")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--inside"])
    with slow_loopback() as delay, tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        with LLM(folder, **ENGINE) as plain, LLM(folder, **ENGINE, enable_dbo=True) as halved:
            compare([plain, halved], delay, arguments.delays, arguments.rounds)


if __name__ == "__main__":
    main()

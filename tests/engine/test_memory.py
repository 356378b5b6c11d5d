"""Main memory running out, at start or in a step: one clear error, and no harm to other requests."""

import asyncio
import errno
import itertools
import json
import random
import subprocess
import sys
import threading

import pytest
import torch

from mirada import LLM, AsyncLLM, SamplingParams
from mirada.core.errors import EngineStoppedError, RequestError, SettingError
from mirada.core.utils import machine
from mirada.ops.cpu import instruction_sets
from mirada.ops.interface import Ops
from mirada.runner.buffers import StepBuffers
from mirada.runner.drafter import Drafter
from mirada.runner.forward import Forward
from mirada.runner.runner import Runner
from tests import tiny
from tests.engine.test_speculation import guess_from, results
from tests.support.driving import collect, metric
from tests.tiny import eagle

MIB = 1 << 20
SMALL = {"device": "cpu", "threads": 1}
native = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
WIDE = {"load_format": "dummy", "hf_overrides": {"intermediate_size": 1 << 16}}  # 150 MB in float32


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes made-up files of the kernel's, for a machine with 8 GiB to spare."""

    def write(membership, files):
        meminfo = f"MemTotal: {16 << 20} kB\nMemAvailable: {7 << 20} kB\nSwapFree: {1 << 20} kB"
        for name, text in {"membership": membership, "meminfo": meminfo, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    for name, path in {"_CGROUPS": "", "_MEMBERSHIP": "membership", "_MEMINFO": "meminfo"}.items():
        monkeypatch.setattr(machine, name, tmp_path / path)
    return write


def with_room(mebibytes):
    return "0::/", {"memory.max": 1024 * MIB, "memory.stat": f"anon {(1024 - mebibytes) * MIB}\nfile 999\nshmem 0"}


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.max": "max"}, 8 << 30),
        ("0::/a/b", {"a/memory.max": 900, "a/memory.stat": "anon 500\nfile 300\nshmem 20", "a/b/memory.max": 800}, 380),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 900, "memory/memory.stat": "shmem 1\ntotal_rss 200"}, 700),
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves(membership, files, free, system):
    system(membership, files)
    assert machine.free_memory() == free


@pytest.mark.parametrize("kernels", [*instruction_sets()[:1], "reference"])
def test_weights_are_refused_before_the_control_group_would_kill(kernels, tiny_llama, system, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    system(*with_room(100))
    with pytest.raises(SettingError, match=r"weights.*do not fit.*0\.10 GiB of 1\.00 GiB was free.*quantization"):
        LLM(tiny_llama, **SMALL, **WIDE)


def test_the_kv_cache_fits_what_the_weights_leave(tiny_llama, system):
    system(*with_room(200))
    with pytest.raises(SettingError, match=f"has {200 * MIB} bytes free beside the weights"):
        LLM(tiny_llama, **SMALL, kv_cache_memory_bytes=300 * MIB)
    with LLM(tiny_llama, **SMALL, max_num_seqs=4096) as llm:
        runner = llm.engine.loop.runner
        token_bytes = sum(map(runner.ops.cache_bytes_per_token, runner._decoder.cache_kinds))
        size = llm.engine.budgets.kv_cache_tokens * token_bytes
    assert size == pytest.approx(100 * MIB, rel=0.01)


CAPPED = """
import json, resource, sys
from mirada import LLM, SamplingParams

def cap(mebibytes):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20) if mebibytes else -1, -1))

def attempt(mebibytes, work):
    cap(mebibytes)
    try:
        outcome = repr(work())
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    cap(0)
    print(json.dumps(outcome))

def ask(prompt):
    return llm.generate(prompt, SamplingParams(seed=0, max_tokens=4, ignore_eos=True))[0].outputs[0].token_ids

wide = {"load_format": "dummy", "hf_overrides": {"intermediate_size": 1 << 16}, "device": "cpu"}
llm = LLM(sys.argv[1], threads=2, max_num_batched_tokens=1024, **wide)
attempt(0, lambda: ask("Hi"))
attempt(40, lambda: LLM(sys.argv[1], threads=1, **wide))
attempt(200, lambda: LLM(sys.argv[1], threads=1000, **wide))
attempt(100, lambda: ask("a" * 1000))  # the MLP's output takes 250 MiB
attempt(300, lambda: ask("a" * 1000))  # which now fits, but not the kernel's copy of it
attempt(100, lambda: ask("Hi"))
"""


@native
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_under_a_cap_on_addresses_each_failure_is_one_error(tiny_llama):
    done = subprocess.run([sys.executable, "-c", CAPPED, tiny_llama], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    before, weights, threads, in_python, in_kernel, after = map(json.loads, done.stdout.splitlines())
    assert weights.startswith("SettingError: the weights of ")
    assert threads.startswith("SettingError: 1000 threads cannot start")
    assert in_python == in_kernel and in_python.startswith("RequestError: memory ran out")
    assert before == after and before.startswith("[")


USUAL = SamplingParams(max_tokens=24, ignore_eos=True, logprobs=2)
PROMPTS = [f"{'A beginning that fills more than two blocks. ' * (n % 2)}{'ab' * 3 * n}c" for n in range(8)]
PARAMS = [
    USUAL.clone(seed=n, prompt_logprobs=None if n % 3 else 1, structured_outputs=None if n % 4 else {"regex": "[ab]+"})
    for n in range(8)
]
ERRORS = [MemoryError("std::bad_alloc"), OSError(errno.ENOMEM, "Cannot allocate memory"), torch.OutOfMemoryError()]


async def together(llm):
    llm.engine.loop.post((submitted := threading.Event()).wait)
    tasks = [asyncio.create_task(collect(llm.generate(*pair))) for pair in zip(PROMPTS, PARAMS, strict=True)]
    while len(llm.engine.loop.open_requests) < len(tasks) and not any(task.done() for task in tasks):
        await asyncio.sleep(0.001)
    submitted.set()
    return await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tiny.build("qwen2", tmp_path_factory.mktemp("qwen2"), **tiny.RECIPES["qwen2"].variants["window"])
    with LLM(folder, **SMALL) as llm:
        return folder, llm.generate(PROMPTS, PARAMS)


@native
@pytest.mark.parametrize(
    ("owner", "method", "ahead"),
    [
        *((*place, ahead) for place in [(StepBuffers, "_send"), (Runner, "sample")] for ahead in (0, 1)),
        (Forward, "hidden", 1),
        (Drafter, "follow", 0),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_step_that_runs_out_ends_one_request_and_changes_no_other(
    owner, method, ahead, seed, windowed, tmp_path, monkeypatch
):
    (folder, expected), rng, calls, real = windowed, random.Random(seed), itertools.count(), getattr(owner, method)
    failing, settings = {seed, *rng.sample(range(3, 14), 2)}, {"max_num_batched_tokens": 64, "max_num_seqs": 5}

    def sometimes(*arguments):
        if (owner is not Runner or arguments[1].to_sample) and next(calls) in failing:
            raise ERRORS[seed]
        return real(*arguments)

    if owner is Drafter:
        settings["speculative_config"] = {"model": eagle.build(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])}
        guess_from([output.outputs[0].token_ids for output in expected], monkeypatch)
    monkeypatch.setattr(Ops, "steps_ahead", ahead)
    with AsyncLLM(folder, **SMALL, **settings) as llm:
        monkeypatch.setattr(owner, method, sometimes)
        streams = asyncio.run(together(llm))
        assert metric(llm, "kv_cache_usage_perc") == 0
    failed = [stream for stream in streams if isinstance(stream, Exception)]
    assert len(failed) == len(failing)
    assert all(isinstance(error, RequestError) and "memory ran out" in str(error) for error in failed)
    for stream, wanted in zip(streams, expected, strict=True):
        assert stream in failed or results(stream[-1:]) == results([wanted])


def test_any_other_failure_of_a_step_stops_the_engine(tiny_llama, monkeypatch):
    monkeypatch.setattr(Forward, "hidden", lambda *_: torch.ones(2) + torch.ones(3))
    with LLM(tiny_llama, **SMALL) as llm, pytest.raises(EngineStoppedError, match="RuntimeError"):
        llm.generate("Hello")

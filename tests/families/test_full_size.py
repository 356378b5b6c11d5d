"""Random weights in the shape and layout of published checkpoints, through the server. `-s` shows the figures."""

import base64
import contextlib
import io
import math
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import save_file

from mirada.checkpoint.formats.fp8 import SCALES
from mirada.checkpoint.weights import RandomWeights
from tests.samples.clips import clip, numbered
from tests.samples.listings import PUBLISHED, listing, needs_published, write_qwen3_5_tokenizer
from tests.support.driving import noise
from tests.support.prompting import tiny_folder

pytestmark = [pytest.mark.long, needs_published, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def write(name, folder):
    """Gives the bytes of the weights once loaded: two for each value, and a tied head once."""
    for source in [*(PUBLISHED / "Qwen3-VL-4B-Instruct").iterdir(), *(PUBLISHED / name).iterdir()]:
        shutil.copyfile(source, folder / source.name)
    if name.startswith("Qwen3.5"):
        write_qwen3_5_tokenizer(folder)
    listed, random, tensors = listing(PUBLISHED / name), RandomWeights(0), {}
    for key, like in listed.items():
        if key.endswith(SCALES):
            tensors[key] = torch.full(like.shape, 1 / 1024)
        else:
            values = random.read(key.replace("lm_head", "model.language_model.embed_tokens"), tuple(like.shape))
            tensors[key] = (values * 1024 if key + SCALES in listed else values).to(like.dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return sum(2 * like.numel() for key, like in listed.items() if key != "lm_head.weight" and not key.endswith(SCALES))


@contextlib.contextmanager
def serving(folder):
    """The URL, and the peak memory once it is ready."""
    command = [sys.executable, "-m", "mirada.cli", "serve", folder, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert httpx.get(url.removesuffix("v1") + "health", timeout=60).status_code == 200
            yield url, 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])
        finally:
            server.kill()


def ask(url, kind, data):
    part = {"type": f"{kind}_url", f"{kind}_url": {"url": "data:;base64," + base64.b64encode(data).decode()}}
    request = {"messages": [{"role": "user", "content": [part, "What?"]}], "max_tokens": 4, "logprobs": True}
    reply = httpx.post(f"{url}/chat/completions", json=request | {"ignore_eos": True}, timeout=300).json()
    assert [math.isfinite(entry["logprob"]) for entry in reply["choices"][0]["logprobs"]["content"]] == [True] * 4
    return reply["media"][0]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep the gigabytes


@pytest.mark.parametrize(
    ("name", "most"), [("Qwen3-VL-2B-Instruct", 1.3), ("Qwen3-VL-2B-Instruct-FP8", 1.3), ("Qwen3.5-0.8B", 1.15)]
)
def test_it_loads_within_its_size_and_answers(name, most, folder, tmp_path_factory):
    with serving(tiny_folder("qwen3_vl", tmp_path_factory)) as (_, runtime):
        loaded = write(name, folder)
    noise(0, 320, 256).save(picture := io.BytesIO(), "PNG")
    started = time.perf_counter()
    with serving(folder) as (url, peak):
        seconds = time.perf_counter() - started
        print(f"\n{name}: ready in {seconds:.1f} s; weights {loaded:,}, runtime {runtime:,}, peak {peak:,} bytes")
        assert 12 / 16 * loaded < peak < most * loaded + runtime  # the weights are kept in 12 bits
        assert ask(url, "image", picture.getvalue())["tokens"] == 80
        video = ask(url, "video", clip([numbered(number, (160, 96)) for number in range(20)], 10))
        assert (video["tokens"], video["timestamps"]) == (30, [0, 0.6, 1.3, 1.9])

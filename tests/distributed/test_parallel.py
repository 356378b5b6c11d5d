"""Real worker processes give the answers of one process."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mirada import LLM
from mirada.cli.main import run
from mirada.cli.picture import draw_picture
from mirada.core.errors import SettingError
from mirada.core.step import Chunk
from mirada.distributed import processes
from mirada.distributed.group import WorkerGroup
from mirada.distributed.serialization import unpack_step
from mirada.engine.executors.remote import RemoteExecutor
from mirada.media.dummy import dummy_sound
from mirada.scheduler.drafting import Drafting, HeadSlots
from tests import tiny
from tests.support.dividing import (
    BASE,
    EXPERTS,
    GREEDY,
    OVERLAP,
    PARAMS,
    assert_same,
    conversations,
    is_running,
    workers,
)
from tests.support.driving import metric, noise, with_images
from tests.support.prompting import IMAGE
from tests.tiny import eagle

long = pytest.mark.long


KV_BYTES = 16 * 14 * 2 * 2 * 2 * 32 * 4  # 14 blocks on a stage of two layers


def layout(name, tp=1, pp=1, dp=1, marks=(), **more):
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp}
    words = [name, *(f"{k}{v}" for k, v in (("tp", tp), ("pp", pp), ("dp", dp)) if v > 1), *sorted(more)[:3]]
    return pytest.param(name, sizes | more, id="-".join(words), marks=marks)


SMALL_CACHE = {"kv_cache_memory_bytes": KV_BYTES, "max_model_len": 256}
TWO_BY_TWO = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
LAYOUTS = [
    layout("qwen3_vl_moe", tp=2, pp=2, head=True),
    layout("qwen3_vl", pp=2, **SMALL_CACHE),
    layout("qwen3_vl_moe", tp=2, dp=2, **EXPERTS, **OVERLAP),
    *(
        layout(name, **sizes, marks=long)
        for name in ("llama", "qwen3_moe", "smolvlm")
        for sizes in ({"tp": 2}, {"pp": 2}, {"dp": 2}, {"tp": 2, "pp": 2})
    ),
    layout("qwen3_vl", pp=4, head=True, marks=long),
    layout("qwen3_vl", tp=2, speculative_config={"method": "ngram"}, marks=long),
    layout("qwen3_moe", tp=2, **EXPERTS, marks=long),
    layout("qwen3_moe", dp=2, **EXPERTS, marks=long),
    layout("qwen3_moe", dp=4, **EXPERTS, marks=long),
    layout("qwen3_vl_moe", dp=2, pp=2, **EXPERTS, **OVERLAP, marks=long),
    layout("qwen3_vl_moe", dp=2, head=True, **EXPERTS, **OVERLAP, marks=long),
    layout("qwen3_5", tp=2, pp=2, mtp=True, marks=long),
    layout("qwen3_5", pp=4, marks=long),
    layout("qwen3_5_moe", tp=2, mtp=True, **EXPERTS, marks=long),
    layout("qwen3_5_moe", dp=2, **EXPERTS, **OVERLAP, marks=long),
    layout("ernie", dp=2, **EXPERTS, **OVERLAP, marks=long),
    layout("glm4v_moe", tp=2, **EXPERTS, marks=long),
    layout("glm_ocr", tp=2, pp=2, mtp=True, marks=long),
    layout("paddleocr_vl", tp=2, pp=2, marks=long),
    layout("gemma4_text", tp=2, pp=2, marks=long),
    layout("gemma4_moe_text", tp=2, **EXPERTS, marks=long),
    layout("gemma3n", dp=2, marks=long),
    layout("gemma3n", tp=2, pp=2, max_num_batched_tokens=64, marks=long),  # A step must reach two images.
]


@pytest.fixture
def seen(monkeypatch):
    """What the engine's process can see of the work. A random head is made to draft, however unsure it is."""
    seen = {"drafts": [], "encoders": set(), "in flight": 0, "halved": 0}
    keep, call, wait = Chunk.keep_drafts, WorkerGroup.call, RemoteExecutor.wait

    def keeping(self, drafts):
        seen["drafts"].append((self.start, *drafts))
        keep(self, drafts)

    def calling(self, index, method, *arguments):
        if method == "encode" and arguments[1]:
            seen["encoders"].add(self.ranks[index][1:])
        seen["halved"] += method == "step" and unpack_step(arguments[0]).halved
        return call(self, index, method, *arguments)

    def waiting(self, launch):
        seen["in flight"] = max(seen["in flight"], len(self._sent))
        return wait(self, launch)

    monkeypatch.setattr(Chunk, "keep_drafts", keeping)
    monkeypatch.setattr(WorkerGroup, "call", calling)
    monkeypatch.setattr(RemoteExecutor, "wait", waiting)
    monkeypatch.setattr(Drafting, "least_chance", lambda *_: 1e-30)
    monkeypatch.setattr(HeadSlots, "propose", lambda *_: [0] * 3)
    return seen


@pytest.mark.parametrize(("name", "settings"), LAYOUTS)
def test_a_layout_answers_as_one_process_does(name, settings, tmp_path, seen):
    options = {"num_experts": 8} if name.startswith("qwen") and "moe" in name else {}
    settings, common = dict(settings), dict(BASE)
    if mtp := settings.pop("mtp", False):
        options["edit"] = (tiny.glm if name == "glm_ocr" else tiny.qwen3_5).add_draft_head
        common["speculative_config"] = {"method": "mtp"}
    folder = tiny.build(name, tmp_path / "model", **options)
    sees = "image" in tiny.RECIPES[name].modalities
    asked = conversations(sees)
    if head := settings.pop("head", False):
        taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}
        common["speculative_config"] = {"model": eagle.build(tmp_path / "head", **taps)}

    def drafts(llm):
        llm.reset_prefix_cache()
        llm.reset_mm_cache()
        seen["drafts"].clear()
        assert_same(llm.chat(asked[4], PARAMS[4]), expected[4:])
        return list(seen["drafts"])

    with LLM(folder, **common) as alone:
        expected = alone.chat(asked, PARAMS)
        drafted = drafts(alone)
        crowd = list("abcdef"), GREEDY.clone(max_tokens=50 if "kv_cache_memory_bytes" in settings else 1)
        crowded = alone.generate(*crowd)
    with LLM(folder, **common | settings) as llm:
        assert_same(llm.chat(asked, PARAMS), expected)
        assert_same(llm.chat(asked[1], PARAMS[1]), expected[1:2])  # from the caches, and with the other replicas idle
        assert not (head or mtp) or len(drafted) >= 8
        assert drafts(llm) == drafted  # the answer would be the same with any states for the head
        if "kv_cache_memory_bytes" in settings:
            assert_same(llm.generate(*crowd), crowded)
            assert metric(llm, "num_preemptions")
        pids, stages = workers(llm), settings["pipeline_parallel_size"]
        assert seen["in flight"] == (1 if llm.settings.speculation else stages)
    assert len(seen["encoders"]) >= sees * min(2, stages * settings["tensor_parallel_size"])
    assert bool(seen["halved"]) == ("enable_dbo" in settings)
    assert not any(map(is_running, pids))


def windowed(folder):
    """Only the second stage has a window."""
    return ["a" * 90, "a" * 70 + "b" * 30, "c"]


def heard_and_seen(folder):
    frames, sound = np.stack([noise(seed, 64, 64) for seed in range(6)]), (dummy_sound(2, 16_000), 16_000)
    clip = {"prompt": "a<|VIDEO|>b", "multi_modal_data": {"video": (frames, {"fps": 2, "do_sample_frames": False})}}
    return [clip, {"prompt": "<|AUDIO|>b", "multi_modal_data": {"audio": sound}}]


def embedded(folder):
    """With a part for each of the first layers, and longer than a step."""
    with LLM(folder, **BASE) as llm:
        parts, width = llm.engine.layout.output_parts, llm.engine.layout.decoder.width
    rows = np.random.default_rng(0).normal(size=(40, parts * width)).astype(np.float32)
    image = {"image_embeds": rows, "image_grid_thw": np.array([[1, 10, 16]])}
    return [{"prompt": f"a{IMAGE}b", "multi_modal_data": {"image": image}}]


@long
@pytest.mark.parametrize(
    ("name", "options", "prompts", "settings", "sizes"),
    [
        ("qwen2", tiny.RECIPES["qwen2"].variants["window"], windowed, {}, {"pipeline_parallel_size": 2}),
        ("qwen2_5_omni", {}, heard_and_seen, {"video_pruning_rate": 0.5}, {"pipeline_parallel_size": 2}),
        ("qwen3_vl", {}, embedded, {"enable_mm_embeds": True}, {"pipeline_parallel_size": 2}),
        (
            "qwen3_vl",
            {},
            windowed,
            {"limit_mm_per_prompt": {"image": 0, "video": 0}, "load_format": "dummy"},
            TWO_BY_TWO,
        ),
        ("qwen3_moe", {"mlp_only_layers": [0]}, windowed, {}, TWO_BY_TWO | EXPERTS | {"enable_eplb": True}),
    ],
    ids=["window", "sound and pruned video", "embeddings", "random and blind", "a stage without experts"],
)
def test_rarer_models_and_inputs(name, options, prompts, settings, sizes, tmp_path):
    folder = tiny.build(name, tmp_path, **options)
    asked, params = prompts(folder), GREEDY.clone(max_tokens=30)
    with LLM(folder, **BASE, **settings) as alone, LLM(folder, **BASE, **settings, **sizes) as llm:
        expected = alone.generate(asked, params)
        for _ in ("anew", "from the caches"):
            assert_same(llm.generate(asked, params), expected)


@long
def test_real_smolvlm_in_two_stages():
    content = [{"type": "image_pil", "image_pil": draw_picture()}, {"type": "text", "text": "What is this?"}]
    answers = []
    for stages in (1, 2):
        with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", pipeline_parallel_size=stages) as llm:
            [output] = llm.chat([{"role": "user", "content": content}], GREEDY.clone(max_tokens=40))
            answers.append(output)
    assert_same(answers[:1], answers[1:])


@long
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_worker_holds_its_share_of_the_weights(tmp_path):
    """The experts are nine tenths of this decoder, and 95% of Qwen3-30B-A3B's."""
    sizes = {"hidden_size": 1024, "head_dim": 128, "moe_intermediate_size": 768, "num_local_experts": 16}
    folder = tiny.build("qwen3_moe", tmp_path)

    def resident(overrides, **layout):
        with LLM(folder, **BASE, load_format="dummy", hf_overrides=overrides, **layout) as llm:
            rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in workers(llm)]
        return max(int(re.search(r"Anonymous: +(\d+)", rollup)[1]) for rollup in rollups)

    large, bare = sizes | {"num_hidden_layers": 6}, resident({}, data_parallel_size=2)
    whole = resident(large, data_parallel_size=2) - bare
    for layout in (
        {"tensor_parallel_size": 2},
        {"tensor_parallel_size": 2, **EXPERTS},
        {"data_parallel_size": 2, **EXPERTS},
    ):
        share = (resident(large, **layout) - bare) / whole
        print(layout, f"{share:.1%} of {whole >> 10} MiB")
        assert 0.45 < share <= 0.6


@long
def test_replicas_transcribe_and_embed(tmp_path):
    whisper, clip = (tiny.build(name, tmp_path / name) for name in ("whisper", "clip"))
    sound = np.random.default_rng(0).uniform(-1, 1, 48_000) * np.sin(np.arange(48_000) / 2000), 16_000
    results = []
    for replicas in (1, 2):
        with LLM(whisper, **BASE, data_parallel_size=replicas) as hearing:
            heard = hearing.generate(
                [{"prompt": "<|startoftranscript|>", "multi_modal_data": {"audio": sound}}], GREEDY
            )
        with LLM(clip, **BASE, data_parallel_size=replicas) as embedding:
            vectors = embedding.embed(["a", "b c", *(with_images("", noise(seed)) for seed in range(4))])
        results.append((heard, np.array([vector.outputs.embedding for vector in vectors])))
    assert_same(results[0][0], results[1][0])
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-6)


@long
@pytest.mark.parametrize("sizes", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 3}, TWO_BY_TWO])
def test_whisper_is_divided(sizes, tmp_path):
    folder = tiny.build("whisper", tmp_path)
    sounds = [(dummy_sound(seconds, 16_000), 16_000) for seconds in (1, 2, 3)]
    asked = [{"prompt": "<|startoftranscript|>ab", "multi_modal_data": {"audio": sound}} for sound in sounds]
    with LLM(folder, **BASE) as alone, LLM(folder, **BASE, **sizes) as llm:
        assert_same(llm.generate(asked, GREEDY), alone.generate(asked, GREEDY))


@long
def test_the_disk_cache_serves_any_layout(tiny_smolvlm, tmp_path):
    asked = conversations(True)[0]
    with LLM(tiny_smolvlm, **BASE, cache_dir=tmp_path, tensor_parallel_size=2) as llm:
        first = llm.chat(asked, GREEDY)
    for sizes in ({}, {"pipeline_parallel_size": 2}):
        with LLM(tiny_smolvlm, **BASE, cache_dir=tmp_path, **sizes) as llm:
            again = llm.chat(asked, GREEDY)
        assert_same(again, first)
        assert first[0].media[0]["units_encoded"] > again[0].media[0]["units_encoded"] == 0


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"tensor_parallel_size": 5}, "tensor_parallel_size 5 does not divide the .* heads.*; use 1, 2"),
        ("llama", {"pipeline_parallel_size": 9}, "more than the layers; use 1 to "),
        ("llama", {"data_parallel_size": 2, **EXPERTS}, "has none"),
        ("qwen3_moe", {"data_parallel_size": 4, **EXPERTS}, "6 experts .* 4 devices.* use 2, 3 or 6, or set .* to 2"),
        ("qwen3_moe", {"data_parallel_size": 2, **EXPERTS, "eplb_config": {"num_redundant_experts": 1}}, "7 experts"),
        ("qwen3_moe", {"data_parallel_size": 2, **EXPERTS, "all2all_backend": "deepep_low_latency"}, "needs GPUs"),
        ("clip", {"tensor_parallel_size": 2}, "data_parallel_size alone works"),
        ("gemma3n_text", {"pipeline_parallel_size": 3}, "layers that share a KV cache on different stages; use 1 to 2"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_before_any_worker_starts(name, settings, message, tmp_path, monkeypatch):
    monkeypatch.delattr(processes, "start")
    with pytest.raises(SettingError, match=message):
        LLM(tiny.build(name, tmp_path), **BASE | settings)


def test_the_short_flags_are_vllms(tiny_llama, capsys):
    assert run(["ask", "Hi", "--model", str(tiny_llama), "--device", "cuda", "-tp", "2", "-pp", "2", "-dp", "16"]) == 1
    assert "need 64 GPUs" in capsys.readouterr().err


def test_too_few_cards_are_refused(tiny_llama):
    with pytest.raises(SettingError, match="need 64 GPUs"):
        LLM(tiny_llama, device="cuda", data_parallel_size=64)


def test_one_device_imports_none_of_it(tiny_llama):
    script = f"""
import sys, mirada
mirada.LLM({str(tiny_llama)!r}, tensor_parallel_size=1).generate("a")
prefixes = ("ray", "mirada.parallel", "mirada.distributed", "mirada.engine.executors.")
own = [name for name in sys.modules if name.startswith(prefixes)]
print(*sorted(own), sys.modules["torch"].distributed.is_initialized())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["mirada.engine.executors.local", "mirada.engine.executors.running", "False"]


@long
@pytest.mark.parametrize(
    "sizes",
    [{"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, {"data_parallel_size": 2, **EXPERTS, **OVERLAP}],
)
def test_the_code_for_gpus_in_the_interpreter(sizes, tmp_path, monkeypatch):
    folder, asked = tiny.build("qwen3_moe", tmp_path), (["one", "and another"], GREEDY.clone(max_tokens=4))
    with LLM(folder, **BASE) as alone:
        expected = alone.generate(*asked)
    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    with LLM(folder, **BASE | sizes) as llm:
        assert_same(llm.generate(*asked), expected)

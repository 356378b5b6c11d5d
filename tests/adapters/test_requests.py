"""Adapters as users meet them: caches, refusals, the server and the commands."""

import asyncio
import json
import shutil

import openai
import pytest
import torch
from safetensors.torch import load_file

from mirada import LLM, AsyncLLM, LoRARequest, RequestError
from mirada.checkpoint.adapters.base_model import check_base_model
from mirada.cli.main import run
from mirada.core.errors import CheckpointError, SettingError
from mirada.tasks.transcription.transcript import Transcript
from tests import tiny
from tests.adapters.by_hand import LINEAR, PARAMS, asking, make, write
from tests.support.batching import pictures, rows_of
from tests.support.driving import collect, noise
from tests.support.serving import HELLO, serving

SETTINGS = {"device": "cpu", "threads": 1, "enable_lora": True, "max_loras": 2}
LONG_TEXT = "A text that fills several blocks of the cache. " * 2
QUERIES = "base_model.model.model.text_model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def made(tiny_smolvlm, tmp_path_factory):
    parts = {"all": LINEAR, "decoder": f"{LINEAR}.*text_model", "tower": f"{LINEAR}.*vision_model", "head": "lm_head"}
    return {name: make(tiny_smolvlm, tmp_path_factory.mktemp(name), modules) for name, modules in parts.items()}


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    with LLM(tiny_smolvlm, **SETTINGS) as llm:
        yield llm


@pytest.fixture
def own(made, tmp_path):
    """A copy of an adapter, to be changed."""
    return LoRARequest("mine", 1, shutil.copytree(made["decoder"].folder, tmp_path / "copy"))


def logprobs(llm, request, prompt=None):
    return llm.chat(prompt or asking("Hi"), PARAMS, lora_request=request)[0].outputs[0].logprobs


def reused(llm, request, picture=None):
    """Whether the prefix came from its cache, and whether the picture did."""
    [output] = llm.chat(asking(LONG_TEXT, picture), PARAMS, lora_request=request)
    return output.num_cached_tokens > 64, not any(item["units_encoded"] for item in output.media)


@pytest.mark.parametrize(
    ("part", "text_prefix", "picture_prefix", "picture"),
    [
        ("all", False, False, False),
        ("decoder", False, False, True),
        ("tower", True, False, False),
        ("head", True, True, True),
    ],
)
def test_an_adapter_is_in_the_keys_that_it_affects(part, text_prefix, picture_prefix, picture, llm, made, tmp_path):
    llm.reset_prefix_cache()
    llm.reset_mm_cache()
    reused(llm, None)
    reused(llm, None, picture=1)
    assert reused(llm, made[part].request)[0] == text_prefix
    assert reused(llm, made[part].request, picture=1) == (picture_prefix, picture)
    same = LoRARequest("another name", 9, shutil.copytree(made[part].folder, tmp_path / "elsewhere"))
    assert reused(llm, same, picture=1) == (True, True)


def test_the_disk_cache_keeps_each_adapters_output(tiny_smolvlm, made, tmp_path):
    noise(1).save(tmp_path / "picture.png")
    prompt = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": str(tmp_path / "picture.png")}}]}]

    def session(requests, **settings):
        with LLM(tiny_smolvlm, cache_dir=tmp_path / "cache", **SETTINGS | settings) as llm:
            outputs = [llm.chat(prompt, PARAMS, lora_request=request)[0] for request in requests]
        return [output.media[0]["units_encoded"] > 0 for output in outputs], [
            one.outputs[0].logprobs for one in outputs
        ]

    requests = [None, made["decoder"].request, made["tower"].request]
    assert session([None], enable_lora=False)[0] == [True]
    encoded, first = session(requests)
    assert encoded == [False, False, True]
    assert session(requests) == ([False] * 3, first)


def test_new_files_under_the_same_name_and_id_take_effect(llm, made, own):
    prompt = asking(LONG_TEXT)
    before = logprobs(llm, own, prompt)
    shutil.copytree(made["head"].folder, own.lora_path, dirs_exist_ok=True)
    assert before != logprobs(llm, own, prompt) == logprobs(llm, made["head"].request, prompt)


def test_tensors_that_training_left_alone_change_nothing(llm, tiny_smolvlm, own):
    before = logprobs(llm, own)
    stored = load_file(tiny_smolvlm / "model.safetensors")
    tower = "base_model.model.model.vision_model.encoder.layers.0.self_attn.q_proj"
    width = len(stored[tower.removeprefix("base_model.model.") + ".weight"])

    def add(tensors, config):
        tensors |= {f"{tower}.lora_A.weight": torch.ones(4, width), f"{tower}.lora_B.weight": torch.zeros(width, 4)}
        tensors |= {f"base_model.model.{name}": stored[name] for name in stored if "norm" in name or "lm_head" in name}

    edit(own, add)
    assert logprobs(llm, own) == before
    assert llm.engine.prompts.adapter_for(own).encoder is None


def edit(request, change):
    tensors = {name: one.clone() for name, one in load_file(request.lora_path / "adapter_model.safetensors").items()}
    config = json.loads((request.lora_path / "adapter_config.json").read_text())
    change(tensors, config)
    write(request.lora_path, tensors, config)


def with_config(**values):
    return lambda tensors, config: config.update(values)


def with_tensor(name, *shape, value=1.0):
    return lambda tensors, config: tensors.update({name: torch.full(shape, value)})


def of_a_shallower_model(tensors, config):
    config["target_modules"] = ["q_proj"]
    for name in [name for name in tensors if ".layers.1." in name]:
        del tensors[name]


BAD = {
    "peft_type must be LORA, not 'IA3'": with_config(peft_type="IA3"),
    "layer_replication": with_config(layer_replication=[[0, 2]]),
    "alora_invocation_tokens": with_config(alora_invocation_tokens=[1]),
    "target_parameters": with_config(target_parameters=["experts.down_proj"]),
    "a_future_variant": with_config(a_future_variant=True),
    "pissa_niter_4.*changed base weights": with_config(init_lora_weights="pissa_niter_4"),
    "another rank": with_config(r=8),
    "lora_alpha must be a number": with_config(lora_alpha="16"),
    "rank_pattern must be": with_config(rank_pattern={"(": 2}),
    "no lora_magnitude_vector": with_config(use_dora=True),
    "q_proj.*another model": with_tensor(f"{QUERIES}.lora_A.weight", 4, 65),
    "layers.7.*another model": with_tensor(QUERIES.replace(".0.", ".7.") + ".lora_A.weight", 4, 64),
    "nothing for.*layers.1.*another model": of_a_shallower_model,
    "lm_head.*vocabulary": with_tensor("base_model.model.lm_head.weight", 321, 64),
    "norm.*cannot be adapted": with_tensor("base_model.model.model.text_model.norm.weight", 64),
    "lora_diag": with_tensor(f"{QUERIES}.lora_diag", 4),
    "not finite": with_tensor(f"{QUERIES}.lora_A.weight", 4, 64, value=torch.nan),
    "only one of lora_A and lora_B": lambda tensors, config: tensors.pop(f"{QUERIES}.lora_B.weight"),
    "holds no tensors": lambda tensors, config: tensors.clear(),
}


@pytest.mark.parametrize("message", BAD)
def test_what_is_not_applied_is_refused_by_name(message, llm, own):
    edit(own, BAD[message])
    with pytest.raises(RequestError, match=f"^adapter 'mine': .*{message}"):
        logprobs(llm, own)


def test_bad_files_and_arguments(llm, own, made, tiny_smolvlm, tiny_llama, tmp_path):
    weights = own.lora_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    refusals = {
        "cut off at tensor": own,
        "is not a folder": LoRARequest("a", 1, weights),
        "has no adapter_config.json": LoRARequest("a", 1, tiny_smolvlm),
        "another model": make(tiny_llama, tmp_path / "llama").request,
        "rank is 17, but max_lora_rank is 16": make(tiny_smolvlm, tmp_path / "wide", rank=17).request,
        "must be a LoRARequest": str(own.lora_path),
        "length of lora_request": [None, None],
    }
    for message, request in refusals.items():
        with pytest.raises(RequestError, match=message):
            logprobs(llm, request)
    with LLM(tiny_llama, device="cpu") as plain, pytest.raises(RequestError, match="enable_lora"):
        logprobs(plain, own)


@pytest.mark.parametrize(
    ("trained_on", "model", "outcome"),
    [
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2.5-7B-Instruct", "refused"),
        ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2-7B-Instruct-AWQ", "refused"),
        ("google/gemma-3-4b-pt", "ggml-org/gemma-3-4b-it-GGUF:Q4_K_M", "refused"),
        ("unsloth/gemma-3-4b-it-unsloth-bnb-4bit", "bartowski/google_gemma-3-4b-it-GGUF:Q4_K_M", "silent"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "RedHatAI/Llama-3.1-8B-Instruct-quantized.w4a16", "silent"),
        ("Qwen/Qwen3-VL-2B-Instruct", "/models/Qwen3-VL-2B-Instruct-Q4_K_M.gguf", "silent"),
        ("", "Qwen/Qwen2.5-7B", "silent"),
        ("mistral-community/pixtral-12b", "mistralai/Pixtral-12B-2409", "warned"),
        ("Qwen/Qwen2.5-7B-Instruct", "/models/qwen-7b", "warned"),
        ("models/qwen", "Qwen/Qwen2.5-7B-Instruct", "warned"),
    ],
)
def test_the_name_of_the_base_model_counts_where_it_proves_something(trained_on, model, outcome, caplog):
    try:
        check_base_model("mine", trained_on, model)
    except CheckpointError:
        assert outcome == "refused"
    else:
        assert outcome == ("warned" if caplog.records else "silent")


def test_an_adapter_for_another_model_of_the_same_shape_is_refused(llm, own, monkeypatch):
    monkeypatch.setattr(llm.engine.prompts.find_adapter.__self__, "_model", "maker/Tiny-1M-Instruct")
    edit(own, with_config(base_model_name_or_path="maker/Tiny-1M-Base"))
    with pytest.raises(RequestError, match=r"Tiny-1M-Base.*another model.*remove base_model_name_or_path"):
        logprobs(llm, own)


def test_the_fallback_refuses_adapters_by_name(tiny_llama):
    with pytest.raises(SettingError, match="enable_lora needs a native family"):
        LLM(tiny_llama, model_impl="transformers", **SETTINGS)


def test_a_transcription_has_its_own_adapter_whatever_was_cached(tmp_path, monkeypatch):
    """The first adapter leaves the encoder alone, so only the keys and values that the decoder hears differ."""
    base = tiny.build("whisper", tmp_path / "base")
    parts = [f"{LINEAR}.*encoder_attn.[kv]_proj", LINEAR]
    first, second = (make(base, tmp_path / str(index), modules) for index, modules in enumerate(parts))
    sound = 0.1 * torch.randn(16000, generator=torch.Generator().manual_seed(0)).numpy(), 16000
    outputs = []  # Random weights take any sound for noise, so the transcription itself is empty.
    monkeypatch.setattr(Transcript, "count", lambda self, output: outputs.append(output))

    def heard(llm, request=None):
        outputs.clear()
        llm.transcribe(sound, max_tokens=6, vad_filter=False, lora_request=request)
        return [output.outputs[0].cumulative_logprob for output in outputs]

    wanted = []
    for folder in (base, first.merged, second.merged):
        with LLM(folder, device="cpu", threads=1, dtype="float32") as merged:
            wanted.append(pytest.approx(heard(merged), abs=1e-3))
    with LLM(base, dtype="float32", **SETTINGS) as llm:
        got = [heard(llm, request) for request in (None, first.request, second.request) * 2]
    assert got == wanted * 2
    assert got[0] != wanted[1]


def test_a_uuid_alone_never_gives_another_adapters_output(llm, made):
    def by_uuid(picture):
        part = {"type": "image_pil", "image_pil": picture, "uuid": "mine"}
        return [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]

    requests = (made["tower"].request, None, made["all"].request)
    wanted = [logprobs(llm, request, asking("Hi", 3)) for request in requests]
    llm.reset_prefix_cache()
    llm.reset_mm_cache()
    logprobs(llm, requests[0], by_uuid(noise(3)))
    assert [logprobs(llm, request, by_uuid(None)) for request in requests] == wanted


def test_experts_are_refused(tmp_path):
    base = tiny.build("qwen3_moe", tmp_path / "base")
    with LLM(base, **SETTINGS) as llm, pytest.raises(RequestError, match=r"experts.*cannot be adapted"):
        logprobs(llm, make(base, tmp_path, r"q_proj|experts\.0\.up_proj").request)


def test_a_bad_adapter_harms_no_other_request(llm, tiny_smolvlm, made, own):
    edit(own, BAD["q_proj.*another model"])

    async def both():
        with AsyncLLM(tiny_smolvlm, **SETTINGS) as engine:
            streams = [engine.chat(asking("Hi"), PARAMS, lora_request=one) for one in (made["all"].request, own)]
            return await asyncio.gather(*map(collect, streams), return_exceptions=True)

    good, bad = asyncio.run(both())
    assert isinstance(bad, RequestError)
    assert good[-1].outputs[0].logprobs == logprobs(llm, made["all"].request)


def test_over_http_an_adapter_is_a_model(tiny_smolvlm, made):
    modules = [f"first={made['all'].folder}", json.dumps({"name": "second", "path": str(made["head"].folder)})]

    def texts(served, model):
        limits = {"model": model, "temperature": 0}
        chat = served.chat(model=model)
        assert chat.model == model
        return [
            chat.choices[0].message.content,
            served.sdk.completions.create(prompt="Hello", **limits).choices[0].text,
            served.sdk.responses.create(input=HELLO, max_output_tokens=16, **limits).output_text,
        ]

    with serving(tiny_smolvlm, {"lora_modules": modules}, dtype="float32") as served:
        cards = {card.id: getattr(card, "parent", None) for card in served.sdk.models.list()}
        assert cards == {"tiny": None, "first": "tiny", "second": "tiny"}
        adapted, plain = texts(served, "first"), texts(served, "tiny")
        with pytest.raises(openai.NotFoundError):
            served.chat(model=str(made["all"].folder))
    with serving(made["all"].merged, dtype="float32") as served:
        assert adapted == texts(served, "tiny")
    assert all(one != other for one, other in zip(adapted, plain, strict=True))


@pytest.mark.parametrize(
    ("modules", "message"),
    [(["a"], "NAME=PATH"), (["a=x", "a=y"], "different names"), (["tiny=x"], "own name"), (["a=./x"], "not a folder")],
)
def test_a_server_does_not_start_with_a_bad_adapter(modules, message, tiny_llama):
    with pytest.raises(SettingError, match=message), serving(tiny_llama, {"lora_modules": modules}):
        pass


def test_ask(tiny_smolvlm, tmp_path, capsys):
    wide = make(tiny_smolvlm, tmp_path, rank=24)
    answers = []
    for flags in ([tiny_smolvlm, "--lora", wide.folder], [wide.merged], [tiny_smolvlm]):
        assert run(["ask", "Hi", "--max-tokens", "12", "--dtype", "float32", "--model", *map(str, flags)]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]


def test_a_batch_job_goes_on_only_with_the_same_content(tiny_smolvlm, made, own, tmp_path, capsys):
    def batch(count, output, *flags):
        usual = ["--prompt", "What?", "--max-tokens", "8", "--dtype", "float32", "--output", tmp_path / output]
        return run(["batch", *map(str, [pictures(tmp_path / "in", count), *usual, "--model", *flags])])

    assert batch(1, "out.jsonl", tiny_smolvlm, "--lora", own.lora_path) == 0
    shutil.copytree(made["head"].folder, own.lora_path, dirs_exist_ok=True)
    for flags in (["--lora", own.lora_path], []):
        capsys.readouterr()
        assert batch(2, "out.jsonl", tiny_smolvlm, *flags) != 0
        assert "lora" in capsys.readouterr().err
    assert batch(2, "out.jsonl", tiny_smolvlm, "--lora", made["decoder"].folder) == 0
    assert batch(2, "merged.jsonl", made["decoder"].merged) == 0
    got, wanted = (
        {name: row["text"] for name, row in rows_of(tmp_path / file).items()} for file in ("out.jsonl", "merged.jsonl")
    )
    assert got == wanted

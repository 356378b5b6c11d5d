"""Every family on the Triton kernels, against the reference operations on the CPU."""

import statistics
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from mirada import LLM, SamplingParams
from mirada.core.config.settings import Settings
from mirada.core.media import Size
from mirada.media.dummy import dummy_image, dummy_sound, dummy_video
from mirada.prompt.frontend import Frontend
from tests import tiny
from tests.support.triton_checks import DEVICE
from tests.tiny import packed

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# The interpreter takes milliseconds for each program, so there are few layers and few tokens.
ONE_LAYER = {"num_hidden_layers": 1}
QWEN3_VL = ONE_LAYER | {"vision": {"depth": 1, "deepstack_visual_indexes": [0]}}
GEMMA = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention"] * 2,
    "num_kv_shared_layers": 1,
    "intermediate_size": 96,
    "activation_sparsity_pattern": [0.8, 0.0],
    "sliding_window": 3,
}
TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
ONE_FULL_LAYER = ONE_LAYER | {"layer_types": ["full_attention"]}
GEMMA4_SHARING = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
FP8 = {"fp8": (16, 16)}
MODELS = {
    "llama": ("llama", ONE_LAYER, ()),
    "mistral": ("mistral", ONE_LAYER | {"sliding_window": 3}, ()),
    "qwen2": ("qwen2", {"num_hidden_layers": 2}, ()),
    "qwen3": ("qwen3", ONE_LAYER, ()),
    "qwen3-fp8": ("qwen3", ONE_LAYER | FP8, ()),
    "qwen3_moe": ("qwen3_moe", ONE_LAYER, ()),
    "qwen3_moe-fp8": ("qwen3_moe", ONE_LAYER | FP8, ()),
    "smolvlm": ("smolvlm", {"side": 2, "text": ONE_LAYER, "image_processor": {"do_image_splitting": False}}, ["image"]),
    "smolvlm2": ("smolvlm2", {"side": 2, "text": ONE_LAYER}, ()),
    "qwen2_vl": ("qwen2_vl", ONE_LAYER | {"vision": {"depth": 1}}, ["video"]),
    "qwen2_5_vl": ("qwen2_5_vl", ONE_LAYER | {"vision": {"depth": 2}}, ["image"]),
    "qwen3_vl": ("qwen3_vl", QWEN3_VL, ["image"]),
    "qwen3_vl_moe": ("qwen3_vl_moe", QWEN3_VL, ["image"]),
    "qwen3_5": ("qwen3_5", tiny.qwen3_5.TWO_LAYERS | {"vision": {"depth": 1}}, ["image"]),
    "qwen3_5_moe": ("qwen3_5_moe", tiny.qwen3_5.TWO_LAYERS | FP8, ()),
    "qwen3_5_text": ("qwen3_5_text", {}, ()),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {}, ()),
    "qwen2_5_omni": ("qwen2_5_omni", ONE_LAYER, ["audio"]),
    "qwen3_omni": ("qwen3_omni", ONE_LAYER, ["audio"]),
    "qwen3_asr": ("qwen3_asr", ONE_LAYER, ["audio"]),
    "ernie": ("ernie", ONE_LAYER | {"mlp_layer_types": ["sparse"], "vision": {"depth": 1}}, ["video"]),
    "gemma3": ("gemma3", {"text": TWO_KINDS, "vision": ONE_LAYER}, ["image"]),
    "gemma4": ("gemma4", {"text": ONE_FULL_LAYER | {"num_kv_shared_layers": 0}, "audio": ONE_LAYER}, ["audio"]),
    "gemma4_moe": (
        "gemma4_moe",
        {"text": ONE_FULL_LAYER | {"enable_moe_block": False}, "vision": ONE_LAYER, "pooling": 1},
        ["image"],
    ),
    "gemma4_unified": ("gemma4_unified", {"text": ONE_FULL_LAYER}, ["audio"]),
    "gemma3_text": ("gemma3_text", TWO_KINDS, ()),
    "gemma4_text": ("gemma4_text", GEMMA4_SHARING, ()),
    "gemma4_moe_text": ("gemma4_moe_text", ONE_LAYER | {"layer_types": ["full_attention"]}, ()),
    "gemma4_unified_text": ("gemma4_unified_text", TWO_KINDS, ()),
    "gemma3n": ("gemma3n", {"text": GEMMA, "audio": {"conf_num_hidden_layers": 1}}, ["audio"]),
    "gemma3n_text": ("gemma3n_text", GEMMA, ()),
    "glm4v": ("glm4v", ONE_LAYER | {"vision": {"depth": 1}}, ["image"]),
    "glm4v_moe": ("glm4v_moe", ONE_LAYER | {"first_k_dense_replace": 0}, ()),
    "glm_ocr": ("glm_ocr", ONE_LAYER | {"vision": {"depth": 1}}, ["image"]),
    "paddleocr_vl": ("paddleocr_vl", ONE_LAYER | {"vision": ONE_LAYER}, ["image"]),
    "keye": ("keye", ONE_LAYER | {"vision": ONE_LAYER}, ["image"]),
    "vila": ("vila", ONE_LAYER | {"vision": {"num_hidden_layers": 2, "image_size": 8}}, ["video"]),
    "whisper": ("whisper", {"seconds": 1, "encoder_layers": 1, "decoder_layers": 1}, ["audio"]),
}
REPEATS = {"qwen3_5_text", "qwen3_5_moe_text"}
"""Their decoders are those of other entries, and the interpreter is slow."""
MEDIA = {"image": dummy_image(Size(84, 56)), "video": dummy_video(Size(64, 64), 2, 2.0)}
MEDIA["audio"] = dummy_sound(0.3, 16_000), 16_000
PARAMS = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=5, prompt_logprobs=5)


def test_no_family_is_left_out():
    assert {name for name, _, _ in MODELS.values()} == set(tiny.RECIPES)


def answers(folder, prompts, dtype="float32", **settings):
    """Tokens, and every reported logprob by request, place and token."""
    sizes = {"max_model_len": 128, "max_num_seqs": 2, "kv_cache_memory_bytes": 1 << 20}
    with LLM(folder, dtype=dtype, threads=1, **sizes, **settings) as llm:
        outputs = llm.generate(prompts, PARAMS)
        description = llm.engine.loop.runner.ops.description
    logprobs = {
        (index, place, token): value.logprob
        for index, output in enumerate(outputs)
        for place, entry in enumerate([*output.prompt_logprobs[1:], *output.outputs[0].logprobs])
        for token, value in entry.items()
    }
    return description, [output.outputs[0].token_ids for output in outputs], logprobs


def failed_checks(caplog):
    return [record.message for record in caplog.records if record.name.startswith("mirada.ops")]


def on_the_reference(model, tmp_path, monkeypatch):
    """A checkpoint, prompts for it, and their tokens and logprobs."""
    name, options, modalities = MODELS[model]
    folder = tiny.build(name, tmp_path, **options)
    placeholders = Frontend(str(folder), Settings()).layout.placeholders
    text = "".join(placeholders[kind] for kind in modalities) + "A?"
    prompts = [{"prompt": text, "multi_modal_data": {kind: MEDIA[kind] for kind in modalities}}]
    prompts += ["Why"] * (model == "qwen3")
    monkeypatch.setenv("MIRADA_KERNELS", "reference")
    return folder, prompts, *answers(folder, prompts, device="cpu")[1:]


@pytest.mark.skipif(DEVICE.type != "cuda", reason="the interpreter has no bfloat16")
@pytest.mark.parametrize("model", MODELS)
def test_bfloat16_errs_as_little_as_pytorchs(model, tmp_path, monkeypatch, caplog):
    folder, prompts, tokens, exact = on_the_reference(model, tmp_path, monkeypatch)

    def error(kernels):
        """Over what both report, up to the first generated token. Later ones may follow another token."""
        monkeypatch.setenv("MIRADA_KERNELS", kernels)
        _, _, logprobs = answers(folder, prompts, "bfloat16", device="cuda")
        last = {index: max(place for own, place, _ in exact if own == index) for index in range(len(tokens))}
        shared = [key for key in exact.keys() & logprobs if key[1] < last[key[0]]]
        return statistics.mean(abs(logprobs[key] - exact[key]) for key in shared)

    assert error("triton") <= 3 * error("reference") + 0.002
    assert not failed_checks(caplog)


@pytest.mark.parametrize("eager", [False, True] if DEVICE.type == "cuda" else [True])
@pytest.mark.parametrize("model", [pytest.param(one, marks=[pytest.mark.long] * (one in REPEATS)) for one in MODELS])
def test_float32_equals_the_reference_operations(model, eager, tmp_path, monkeypatch, caplog):
    folder, prompts, expected_tokens, expected = on_the_reference(model, tmp_path, monkeypatch)
    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    description, tokens, logprobs = answers(folder, prompts, device=DEVICE.type, enforce_eager=eager)
    assert "Triton" in description
    assert not failed_checks(caplog)
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("eager", [False, True] if DEVICE.type == "cuda" else [True])
def test_a_gptq_checkpoint_equals_the_reference_operations(eager, tmp_path, monkeypatch, caplog):
    """Its keys are not quantised, so attention's product is in bands."""
    folder = tiny.build("qwen3_moe", tmp_path / "gptq", moe_intermediate_size=64, **ONE_LAYER)
    write, config = packed.gptq(symmetric=False, ordered=True)
    plain = packed.quantise(folder, tmp_path / "plain", {"[^k]_proj$": write}, config)
    monkeypatch.setenv("MIRADA_KERNELS", "reference")
    _, expected_tokens, expected = answers(plain, ["A?"], device="cpu")
    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    _, tokens, logprobs = answers(folder, ["A?"], device=DEVICE.type, enforce_eager=eager)
    assert not failed_checks(caplog)
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.long
def test_fewer_bits_are_further_from_the_weights(tmp_path, monkeypatch, caplog):
    folder = tiny.build("qwen3_moe", tmp_path, tie_word_embeddings=False, **ONE_LAYER)
    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    exact, *rounded = (
        answers(folder, ["Why not"], "float16", device=DEVICE.type, quantization=quantization)[2]
        for quantization in (None, "int8", "int4")
    )
    # Only the prompt's tokens are sure to be the same.
    in_prompt = [key for key in exact if key[1] < max(place for _, place, _ in exact) - 1]
    of_8, of_4 = (statistics.median(abs(own[key] - exact[key]) for key in in_prompt if key in own) for own in rounded)
    assert 0 < of_8 < of_4 / 3 and of_4 < 0.5
    assert not failed_checks(caplog)


@pytest.mark.parametrize("name", tiny.clip.RECIPES)
def test_embeddings_equal_those_of_the_reference_operations(name, tmp_path, monkeypatch):
    causal = name == "clip"  # its text fills more than one block of a cache
    text = ONE_LAYER | {"max_position_embeddings": 24 if causal else 4}
    folder = tiny.build(name, tmp_path, text=text, vision=ONE_LAYER | {"patch_size": 28})
    prompts = ["a", {"multi_modal_data": {"image": MEDIA["image"]}}, "b" * (16 if causal else 3)]

    def vectors(kernels, device):
        monkeypatch.setenv("MIRADA_KERNELS", kernels)
        with LLM(folder, dtype="float32", threads=1, device=device) as llm:
            return [value for output in llm.embed(prompts) for value in output.outputs.embedding]

    assert vectors("triton", DEVICE.type) == pytest.approx(vectors("reference", "cpu"), abs=1e-5)


def test_a_picture_needs_no_optional_package_and_a_cpu_no_triton(tiny_smolvlm, monkeypatch):
    monkeypatch.delenv("MIRADA_KERNELS", raising=False)
    script = """
import sys
sys.modules.update(dict.fromkeys(["av", "cyclopts", "hypothesis", "llguidance", "pydantic", "starlette"]))
from PIL import Image
from mirada import LLM, SamplingParams
prompt = {"prompt": "<image>", "multi_modal_data": {"image": Image.new("RGB", (30, 30))}}
LLM(sys.argv[1], device="cpu", threads=1).generate(prompt, SamplingParams(max_tokens=2))
assert "triton" not in sys.modules
import mirada.ops.cuda.backend
"""
    subprocess.run([sys.executable, "-c", script, tiny_smolvlm], check=True)

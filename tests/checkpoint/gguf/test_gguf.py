"""Small GGUF files give what the checkpoints that they were written from give, or one line that says why not."""

import json
import logging
import random
import subprocess
import sys

import numpy as np
import pytest

from mirada import LLM, SamplingParams
from mirada.checkpoint.opening import open_weights
from mirada.cli.main import run
from mirada.core.config.settings import Settings
from mirada.core.errors import CheckpointError, MiradaError, RequestError
from mirada.families.gguf import open_checkpoint
from mirada.prompt.frontend import Frontend
from tests import tiny
from tests.checkpoint.gguf.writing import Converted, Kind, write
from tests.support.batching import pictures
from tests.support.dividing import assert_same, conversations
from tests.support.serving import photo, serving

PARAMS = SamplingParams(seed=0, max_tokens=4, ignore_eos=True, logprobs=3)
PIXELS = {"min_pixels": 4 * 32**2, "max_pixels": 64 * 32**2}


@pytest.fixture(scope="module")
def tiny_qwen(tmp_path_factory):
    return tiny.build("qwen3_vl", tmp_path_factory.mktemp("qwen"), tie_word_embeddings=True)


@pytest.fixture
def smol(tiny_smolvlm):
    return Converted(tiny_smolvlm)


@pytest.fixture
def qwen(tiny_qwen):
    return Converted(tiny_qwen)


def answers(model, sees=True, **settings):
    with LLM(model, **{"dtype": "float32", "device": "cpu"} | settings) as llm:
        return llm.chat(conversations(sees)[:3], PARAMS)


def front(model, **settings):
    return Frontend(str(model), Settings.from_keywords(settings))


def refusal(model, **settings):
    with pytest.raises(MiradaError) as caught:
        answers(model, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def mixture(name):
    """Queries, keys and values differ in type, as in Q4_K_M."""
    kinds = {"attn_q": Kind.Q4_0, "attn_k": Kind.Q4_0, "attn_v": Kind.Q5_1, "ffn_down": Kind.Q5_0}
    return kinds.get(name.split(".")[-2], Kind.Q8_0)


@pytest.mark.parametrize("given", [False, True], ids=["alone", "with-the-original"])
@pytest.mark.parametrize("family", ["smol", "qwen"])
def test_a_quantised_file_equals_its_weights_in_safetensors(family, given, request, tmp_path):
    model = request.getfixturevalue(family)
    dequantised = model.quantise(mixture, tmp_path / "dequantised")
    own = {"tokenizer": str(model.original)} if given else {"mm_processor_kwargs": PIXELS if family == "qwen" else None}
    assert_same(answers(model.save(tmp_path), **own), answers(dequantised))


def test_split_files_and_an_old_mmproj_give_the_same(smol, tmp_path):
    """Older converters swapped the names of a tower's two MLP matrices."""
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    smol.tower_tensors = {
        ".".join(swap.get(word, word) for word in name.split(".")): tensor
        for name, tensor in smol.tower_tensors.items()
    }
    smol.save(tmp_path, split=12)
    first, second, third = sorted(tmp_path.glob("tiny-*"))
    assert_same(answers(second), answers(smol.original))
    third.unlink()
    assert f"{third.name} is not beside it" in refusal(first)
    assert "keep all its parts in one folder" in refusal(first.rename(tmp_path / "renamed.gguf"))


def test_a_folder_names_a_model_by_its_type(smol, tmp_path):
    smol.save(tmp_path, "tiny-Q4_K_M.gguf")
    assert open_checkpoint(str(tmp_path)).model.name == "tiny-Q4_K_M.gguf"
    smol.save(tmp_path, "tiny.Q4_K.gguf")
    smol.save(tmp_path / "BF16", "tiny-BF16.gguf", tower=None)
    for kind, file in {"q4_k_m": "tiny-Q4_K_M.gguf", "Q4_K": "tiny.Q4_K.gguf", "BF16": "tiny-BF16.gguf"}.items():
        checkpoint = open_checkpoint(f"{tmp_path}:{kind}")
        assert (checkpoint.model.name, checkpoint.projector.name) == (file, "mmproj-tiny-F32.gguf")
    assert refusal(tmp_path).endswith(":TYPE, of Q4_K, Q4_K_M")
    assert refusal(f"{tmp_path}:Q8_0").endswith("has no Q8_0, only Q4_K, Q4_K_M")
    assert "is not a file here" in refusal(tmp_path / "absent.gguf")
    assert "is an mmproj; name the model's own file" in refusal(tmp_path / "mmproj-tiny-F32.gguf")


def test_the_mmproj_is_chosen_by_fit_then_name_then_width(smol, qwen, tmp_path, caplog):
    file = smol.save(tmp_path, "mine-Q8_0.gguf", "mmproj-base-F16.gguf")
    qwen.save(tmp_path, None, "mmproj-a-F16.gguf")
    with caplog.at_level(logging.WARNING):
        assert open_checkpoint(str(file)).projector.name == "mmproj-base-F16.gguf"
    assert "it fits, but has another name" in caplog.text
    smol.save(tmp_path, None, "mmproj-other-F16.gguf")
    assert refusal(file).endswith("rename the right one to mmproj-mine-Q8_0.gguf")
    for kind in ("Q8_0", "f32", "f16"):
        smol.save(tmp_path, None, f"mine.mmproj-{kind}.gguf")
        assert open_checkpoint(str(file)).projector.name == f"mine.mmproj-{kind}.gguf"


def test_another_models_mmproj_is_refused(smol, qwen, tmp_path):
    file = qwen.save(tmp_path, tower=None)
    smol.save(tmp_path, None, "mmproj.gguf")
    assert refusal(file) == "mmproj.gguf is not the mmproj of tiny-F32.gguf: its type is 'idefics3', not qwen3vl_merger"
    qwen.tower_tensors = {name: tensor for name, tensor in qwen.tower_tensors.items() if "deepstack" not in name}
    qwen.save(tmp_path, None, "mmproj.gguf")
    assert refusal(file).endswith("it is for another model of the same width")
    qwen.tower_metadata["clip.vision.projection_dim"] = 128
    qwen.save(tmp_path, None, "mmproj.gguf")
    assert refusal(file).endswith("it is for a model 128 wide, not 64")


@pytest.mark.parametrize("given", [False, True], ids=["alone", "with-the-original"])
def test_without_an_mmproj_text_works_and_a_picture_is_refused(given, qwen, tmp_path, caplog):
    file = qwen.save(tmp_path, tower=None)
    with LLM(file, dtype="float32", device="cpu", tokenizer=str(qwen.original) if given else None) as llm:
        assert_same(llm.chat(conversations(False)[:3], PARAMS), answers(qwen.original, sees=False))
        with pytest.raises(
            RequestError, match=r"takes no image, only text, since there is no mmproj\*.gguf beside tiny"
        ):
            llm.chat(conversations(True)[0], PARAMS)
    assert "The model takes only text" in caplog.text


def test_another_model_as_tokenizer_is_refused(smol, tiny_qwen, tiny_llama, tmp_path):
    file = smol.save(tmp_path)
    assert refusal(file, tokenizer=str(tiny_qwen)).endswith("was made from: it is a 'qwen3_vl', not a llama")
    assert refusal(file, tokenizer=str(tiny_llama)).endswith("it has no tower, unlike mmproj-tiny-F32.gguf")
    original = str(smol.original)
    smol.metadata["tokenizer.ggml.tokens"][:2] = ['"', "!"]
    assert refusal(smol.save(tmp_path), tokenizer=original).endswith("its token 0 is '!', not '\"'")
    smol.metadata["llama.block_count"] = 2
    assert refusal(smol.save(tmp_path), tokenizer=original).endswith(
        "its num_hidden_layers is 3, but 2 in tiny-F32.gguf"
    )


def test_the_files_context_and_rotary_win_over_the_originals(qwen, tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 8192}
    qwen.metadata |= {f"qwen3vl.rope.scaling.{key}": value for key, value in yarn.items()}
    layout = front(qwen.save(tmp_path), tokenizer=str(qwen.original)).layout
    assert layout.context_length == 4 * 8192
    assert layout.decoder.rotary.gain == pytest.approx(0.1 * np.log(4) + 1)


@pytest.mark.parametrize("key", ["scaling.factor", "scale_linear"])
def test_a_factor_without_a_type_scales_linearly(key, smol, tmp_path):
    smol.metadata[f"llama.rope.{key}"] = 4.0
    rope = open_checkpoint(str(smol.save(tmp_path))).config.section("text_config").get("rope_parameters")
    assert (rope["rope_type"], rope["factor"]) == ("linear", 4)


def test_a_rotary_that_would_not_be_the_files_is_refused(qwen, tmp_path):
    qwen.metadata["qwen3vl.rope.scaling.attn_factor"] = 1.0
    front(qwen.save(tmp_path))
    usual = qwen.metadata
    unread = {"global.freq_base": 1e6, "scaling.attn_factor": 1.2, "section_order": "zyxt", "freq_base": None}
    for key, value in unread.items():
        qwen.metadata = usual | {f"qwen3vl.rope.{key}": value}
        assert f"tiny-F32.gguf: qwen3vl.rope.{key} must be" in refusal(qwen.save(tmp_path))


def test_what_the_file_cannot_tell_asks_for_the_original(smol, tmp_path):
    smol.metadata |= {"tokenizer.ggml.pre": "tekken", "general.base_model.0.repo_url": "https://huggingface.co/a/b"}
    advice = "; give the model that it was made from as tokenizer (it derives from 'a/b')"
    assert refusal(smol.save(tmp_path)).endswith(f"splits text as 'tekken' does, which is not supported{advice}")
    smol.tensors["rope_freqs.weight"] = np.linspace(1, 8, 8, dtype=np.float32)
    assert refusal(smol.save(tmp_path)).endswith(f"does not say how its rotary is scaled{advice}")
    assert front(smol.save(tmp_path), tokenizer=str(smol.original)).layout.context_length == 2048


def test_sampling_defaults_and_end_tokens_come_from_the_file(qwen, tmp_path):
    qwen.metadata |= {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    with LLM(qwen.save(tmp_path), device="cpu") as llm:
        params = llm.get_default_sampling_params()
        ends = {llm.engine.tokenizer.convert_tokens_to_ids(token) for token in ("<|im_end|>", "<|endoftext|>")}
        assert (params.temperature, params.top_k, llm.engine.defaults.end_tokens) == (0.7, 20, ends)


@pytest.mark.parametrize("name", ["tiny-F32.gguf", "mmproj-tiny-F32.gguf"])
def test_a_file_cut_off_anywhere_says_so(name, smol, tmp_path):
    file = smol.save(tmp_path)
    whole = (tmp_path / name).read_bytes()
    for length in (0, 3, 20, 500, 2000, len(whole) // 2, len(whole) - 40):
        (tmp_path / name).write_bytes(whole[:length])
        assert refusal(file).startswith(f"{name} is damaged: it is cut off")


@pytest.mark.parametrize(
    ("after", "skipped", "number", "words"),
    [
        (b"tokenizer.ggml.token_type", 8, 1 << 28, "counts 268,435,456 items in tokenizer.ggml.token_type"),
        (b"tokenizer.chat_template", 4, 1 << 30, "its header is over 256 MiB long"),
        (b"blk.1.attn_norm.weight", 16, 0, "is out of place"),
    ],
)
def test_a_wrong_count_or_offset_within_a_large_file_is_refused(after, skipped, number, words, smol, tmp_path):
    file = smol.save(tmp_path)
    with file.open("r+b") as opened:
        opened.seek(opened.read().index(after) + len(after) + skipped)
        opened.write(number.to_bytes(8, "little"))
        opened.truncate(1 << 31)  # It is sparse, so it takes no room.
    assert words in refusal(file)
    file.unlink()


@pytest.mark.parametrize("key", ["head_count", "head_count_kv", "key_length"])
def test_a_size_beyond_every_tensor_is_refused_before_memory_is_taken(key, smol, tmp_path):
    smol.metadata[f"llama.attention.{key}"] = 1 << 30
    assert f"{key} must be within the size of the file's tensors" in refusal(smol.save(tmp_path))


def test_files_that_are_not_such_models_are_named(smol, tmp_path):
    file = tmp_path / "tiny-F32.gguf"
    starts = {
        b"version https://git-lfs": "git lfs pull",
        b"<!DOCTYPE html>": "does not begin as",
        b"GGUF\0\0\0\3": "big-",
    }
    for start, words in starts.items():
        file.write_bytes(start)
        assert words in refusal(file)
    assert "the architecture 'phi3', which is not read from GGUF" in refusal(write(file, "phi3", {}, {}))
    assert "holds 'adapter'" in refusal(write(file, "llama", {"general.type": "adapter"}, {}))
    assert "only native code runs" in refusal(smol.save(tmp_path), model_impl="transformers")
    smol.tensors["blk.0.ffn_down.scale"] = np.ones(1, np.float32)
    assert "down_proj.scale, but its config has no use for it" in refusal(smol.save(tmp_path))


@pytest.mark.parametrize("rounds", [60, pytest.param(3000, marks=pytest.mark.long)])
def test_a_damaged_header_loads_or_gives_one_line(rounds, qwen, tmp_path):
    file = qwen.save(tmp_path)
    chance = random.Random(0)
    wholes = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    refused = 0
    for _ in range(rounds):
        path, whole = chance.choice(list(wholes.items()))
        damaged = bytearray(whole)
        damaged[chance.randrange(whole.rindex(b".weight") + 40)] = chance.choice([0, 1, 9, 127, 255])
        path.write_bytes(damaged)
        try:
            open_weights(front(file).checkpoint, None)
        except MiradaError as error:
            assert "\n" not in str(error)
            refused += 1
        path.write_bytes(whole)
    assert refused > rounds / 4


def test_the_disk_cache_tells_one_mmproj_from_another(smol, tmp_path):
    def entries_after(model):
        answers(model.save(tmp_path), cache_dir=str(tmp_path / "cache"))
        return {path.name for path in (tmp_path / "cache").rglob("*") if path.is_file()}

    first = entries_after(smol)
    assert entries_after(smol) == first
    smol.tower_tensors["mm.model.fc.weight"] = 2 * smol.tower_tensors["mm.model.fc.weight"]
    second = entries_after(smol)
    smol.tower_metadata["clip.vision.image_mean"] = [0.1, 0.2, 0.3]
    assert first < second < entries_after(smol)


def test_planning_needs_no_torch(smol, tmp_path):
    code = "import sys; from mirada.cli.main import run; run(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "plan", "Hi", "--model", smol.save(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, "tokens" in done.stdout) == (0, True), done.stderr


def test_the_server_and_a_batch_job_answer_as_with_the_original(smol, tmp_path):
    pictures(tmp_path / "photos", 2)
    replies = []
    for index, model in enumerate((smol.save(tmp_path), smol.original)):
        with serving(model, dtype="float32") as served:
            reply = served.sdk.chat.completions.create(model="tiny", messages=photo(), max_tokens=6, seed=0)
        output = tmp_path / f"{index}.jsonl"
        flags = ["--model", model, "--output", output, "--max-tokens", 6, "--temperature", 0, "--dtype", "float32"]
        run(["batch", str(tmp_path / "photos"), "--prompt", "Hi", *map(str, flags)])
        rows = sorted(json.loads(line)["text"] for line in output.read_text().splitlines())
        replies.append([reply.choices[0].message.content, *rows])
    assert replies[0] == replies[1]
    assert len(replies[0]) == 3


@pytest.mark.long
@pytest.mark.parametrize("division", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_several_devices_give_the_same(division, smol, tmp_path):
    dequantised = smol.quantise(mixture, tmp_path / "dequantised")
    assert_same(answers(smol.save(tmp_path), **{division: 2}), answers(dequantised))


@pytest.mark.long
def test_verify_compares_a_file_with_transformers(qwen, tmp_path):
    from mirada.verify.run import verify

    qwen.quantise(mixture, tmp_path / "dequantised")
    file = str(qwen.save(tmp_path))
    with pytest.raises(CheckpointError, match="give the model that it was made from as tokenizer"):
        verify(file)
    report = verify(file, tokenizer=str(qwen.original))
    assert not report.mismatches
    assert all(report.comparisons.values())

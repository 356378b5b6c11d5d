"""Files from llama.cpp's own converter and quantiser, against transformers.

An F32 file is compared with the checkpoint that it was made from, which proves the names and the order of every
tensor. A quantised one is then compared with transformers on what the gguf package makes of its blocks.
"""

import functools
import re
import shutil
import struct
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.weights import WidenedTensors
from mirada.checkpoint.opening import open_weights
from mirada.families.gguf import open_checkpoint
from mirada.families.registry import family_of
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.verify.answer import answer
from mirada.verify.cases import cases_for
from mirada.verify.comparison import compare
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference
from tests import tiny
from tests.adapters import by_hand
from tests.checkpoint.gguf import wide
from tests.checkpoint.gguf.llama_cpp import convert, quantise, source_folder
from tests.checkpoint.gguf.writing import write
from tests.support.dividing import conversations

pytestmark = pytest.mark.long

PARAMS = SamplingParams(seed=0, max_tokens=6, ignore_eos=True)
# Between them, these have every type that stays compact, and three that are widened.
MIXTURES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q5_K_M", "Q2_K", "IQ4_XS"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives the folder of a family's original, and its F32 file."""

    @functools.cache
    def make(name):
        source_folder()
        folder = tmp_path_factory.mktemp(name)
        original = wide.build(name, folder / "original")
        runs = [[original, "--outtype", "f32", "--outfile", folder / "tiny-F32.gguf"]]
        if tiny.RECIPES[name].modalities:
            runs.append([original, "--mmproj", "--outtype", "f32", "--outfile", folder / "mmproj-tiny-F32.gguf"])
        convert(*runs)
        return original, folder / "tiny-F32.gguf"

    return make


def assert_as_the_reference(file, original, reference, modalities, tolerance=1e-3, **settings):
    """With a picture, and with a video or a sound if the model takes one."""
    processor = Processor(Checkpoint(str(original)), settings.get("mm_processor_kwargs"))
    cases = [case for case in cases_for(modalities).values() if not case.has_sound_in_video]
    with LLM(file, dtype="float32", device="cpu", tokenizer=str(original), **settings) as llm:
        for case in cases[-1:] if len(modalities) < 3 else cases:
            result = compare(answer(llm, case, PARAMS, processor.as_images), processor, reference)
            assert not result.mismatches(tolerance)
            assert min(row.std() for row in result.scores.theirs[-PARAMS.max_tokens :]) > 0.3


def divergence(file, original, reference, **settings):
    """The median over a prompt with a picture, at the default precision. A few tokens may go to other experts."""
    processor = Processor(Checkpoint(str(original)), settings.get("mm_processor_kwargs"))
    case = next(case for case in cases_for(["image"]).values() if case.media)
    with LLM(file, device="cpu", tokenizer=str(original), **settings) as llm:
        kl = compare(answer(llm, case, PARAMS, processor.as_images), processor, reference).scores.kl
    print(f"KL: median {kl.median():.1e}, mean {kl.mean():.1e}")
    return kl.median()


def described(sizes):
    """The file has numbers in float32, and counts a head as tied only if it is not stored."""
    text = re.sub(r"tied=\w+", "", repr(sizes))
    return re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):.5g}", text)


def on_its_own_weights(file, original):
    return Reference(open_checkpoint(str(file), tokenizer=str(original)))


@pytest.mark.parametrize("name", wide.OPTIONS)
def test_an_unquantised_file_equals_the_original(name, converted):
    original, file = converted(name)
    assert_as_the_reference(file, original, Reference(Checkpoint(str(original))), tiny.RECIPES[name].modalities)


@pytest.mark.parametrize("name", wide.OPTIONS)
def test_the_metadata_alone_gives_the_originals_sizes_and_tokens(name, converted):
    original, file = converted(name)
    ours, theirs = open_checkpoint(str(file)), Checkpoint(str(original))
    assert family_of(ours) == family_of(theirs)
    layouts = [vars(family_of(checkpoint).load_layout(checkpoint)) for checkpoint in (ours, theirs)]
    for part in ("decoder", "text", "vision", "audio", "deepstack", "side"):
        assert described(layouts[0].get(part)) == described(layouts[1].get(part))
    tokenizers = [Tokenizer(checkpoint, None) for checkpoint in (ours, theirs)]
    text = f"It is  a café,\n\n 12345 días {tokenizers[1].eos_token} 你好"
    assert tokenizers[0].encode(text) == tokenizers[1].encode(text)


@pytest.mark.parametrize(
    ("name", "mixture"), [*((name, "Q4_K_M") for name in wide.OPTIONS), *(("qwen3_vl", kind) for kind in MIXTURES)]
)
def test_a_quantised_file_equals_the_reference_on_its_weights(name, mixture, converted):
    original, source = converted(name)
    file = quantise(source, source.with_name(f"tiny-{mixture}.gguf"), mixture)
    assert mixture.removesuffix("_M") in {tensor.kind for tensor in GgufFile(file).tensors.values()}
    assert_as_the_reference(file, original, on_its_own_weights(file, original), tiny.RECIPES[name].modalities)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_moe", "gemma4", "gemma4_moe"])
def test_the_default_arithmetic_adds_little_to_a_quantised_file(name, converted):
    """It multiplies the codes as they are, where float32 widens them."""
    original, source = converted(name)
    file = quantise(source, source.with_name("tiny-Q4_K_M.gguf"), "Q4_K_M")
    assert divergence(file, original, on_its_own_weights(file, original)) < 1e-3


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gemma4"])
def test_joined_tensors_in_split_files_equal_the_original(name, converted, tmp_path):
    original, source = converted(name)
    options = ["--fuse-qkv", "--fuse-gate-up-exps", "--split-max-tensors", 12]
    convert([original, "--outtype", "f32", "--outfile", tmp_path / "tiny-F32.gguf", *options])
    for projector in source.parent.glob("mmproj*"):
        shutil.copy(projector, tmp_path)
    assert open_checkpoint(str(tmp_path)).config.values == open_checkpoint(str(source)).config.values
    reference = Reference(Checkpoint(str(original)))
    assert_as_the_reference(f"{tmp_path}:F32", original, reference, tiny.RECIPES[name].modalities[:1])


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_an_adapter_on_q4_k_m_equals_the_merged_weights(name, converted, tmp_path):
    original, source = converted(name)
    file = quantise(source, source.with_name("tiny-Q4_K_M.gguf"), "Q4_K_M")
    widened = WidenedTensors(open_checkpoint(str(file), tokenizer=str(original)).sources())
    plain = shutil.copytree(original, tmp_path / "plain")
    save_file({key: widened.read(key) for key in widened.names()}, plain / "model.safetensors")
    made = by_hand.make(plain, tmp_path, use_dora=True)
    prompt = by_hand.asking("Say something.", 0)
    with LLM(made.merged, dtype="float32", device="cpu") as merged:
        wanted = merged.chat(prompt, by_hand.PARAMS)[0].outputs[0].logprobs
    for dtype, tolerance in (("float32", 1e-3), ("auto", 0.03)):
        with LLM(file, tokenizer=str(original), enable_lora=True, dtype=dtype, device="cpu") as llm:
            [got] = llm.chat(prompt, by_hand.PARAMS, lora_request=made.request)
        by_hand.assert_close(got.outputs[0].logprobs[:1], wanted[:1], tolerance)


def test_gemma3n_takes_a_count_that_early_converters_wrote_as_a_float(converted, tmp_path):
    _, source = converted("gemma3n_text")
    key = b"gemma3n.attention.shared_kv_layers"
    count = GgufFile(source).metadata.count(key.decode())
    stored = source.read_bytes()
    early = stored.replace(key + struct.pack("<II", 4, count), key + struct.pack("<If", 6, count), 1)
    assert early != stored
    (tmp_path / source.name).write_bytes(early)
    with LLM(tmp_path / source.name, device="cpu") as llm:
        assert llm.engine.checkpoint.config.count("num_kv_shared_layers") == count


def test_gemma3_sees_with_a_vocabulary_that_ends_before_its_image_token(converted, tmp_path):
    original, source = converted("gemma3")
    whole = GgufFile(source)
    lists = {key: whole.strings(key) for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")}
    metadata = {**whole.metadata.values, **lists, "general.architecture": None}
    end = lists["tokenizer.ggml.tokens"].index("<image_soft_token>")
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        metadata[key] = metadata[key][:end]
    tensors = {name: one.read().view("f4").reshape(one.shape) for name, one in whole.tensors.items()}
    tensors["token_embd.weight"] = tensors["token_embd.weight"][:end]
    short = write(tmp_path / source.name, "gemma3", metadata, tensors)
    shutil.copy(source.with_name(f"mmproj-{source.name}"), tmp_path)
    outputs = []
    for model, tokenizer in ((original, None), (short, None), (short, str(original))):
        with LLM(model, tokenizer=tokenizer, dtype="float32", device="cpu") as llm:
            [output] = llm.chat(conversations(sees=True)[0], SamplingParams(temperature=0, max_tokens=8))
        outputs.append((output.prompt_token_ids, output.outputs[0].token_ids))
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_draft_head_has_the_originals_tensors(name, converted):
    original, file = converted(name)
    theirs = open_weights(Checkpoint(str(original)), None)
    ours = open_weights(open_checkpoint(str(file)), None)
    names = {name for name in theirs.names if name.startswith("mtp.")}
    assert names
    assert names == {name for name in ours.names if name.startswith("mtp.")}
    for tensor in names:
        shape = theirs.shape(tensor)
        assert (ours.read(tensor, shape) - theirs.read(tensor, shape)).abs().max() < 1e-6


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "llama-bpe", "llama-spm", "gpt-2", "gemma-4"])
def test_a_published_vocabulary_gives_the_ids_that_llama_cpp_records(name):
    """llama.cpp keeps texts beside these vocabularies, with the ids that each model's own tokenizer gave."""
    path = source_folder() / f"models/ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_text().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    backend = wide.tokenizer_of(path)
    # Unlike llama.cpp, transformers composes Qwen's accents, and puts no second space before a text of Llama 2.
    cases = [(text, ids) for text, ids in zip(texts, expected, strict=True) if unicodedata.is_normalized("NFC", text)]
    cases = [(text, ids) for text, ids in cases if name != "llama-spm" or not text.startswith(" ")]
    assert len(cases) > 20
    for text, ids in cases:
        assert backend.encode(text, add_special_tokens=False).ids == ids, text


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    source_folder()
    original = snapshot_download(wide.SMOLVLM, ignore_patterns="onnx/*")
    folder = tmp_path_factory.mktemp("smolvlm")
    convert(
        [original, "--outtype", "bf16", "--outfile", folder / "SmolVLM-BF16.gguf"],
        [original, "--mmproj", "--outtype", "bf16", "--outfile", folder / "mmproj-SmolVLM-BF16.gguf"],
    )
    return original, folder / "SmolVLM-BF16.gguf"


@pytest.mark.parametrize("mixture", ["BF16", "Q4_K_M"])
def test_real_smolvlm_equals_the_reference(mixture, smolvlm):
    original, file = smolvlm
    if mixture == "BF16":
        reference = Reference(Checkpoint(original))
    else:
        file = quantise(file, file.with_name(f"SmolVLM-{mixture}.gguf"), mixture)
        reference = on_its_own_weights(file, original)
    options = {"do_image_splitting": False}
    assert_as_the_reference(file, original, reference, ("image",), tolerance=2e-3, mm_processor_kwargs=options)
    assert divergence(file, original, reference, mm_processor_kwargs=options) < 1e-3

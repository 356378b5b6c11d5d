"""Whisper's model, and cross-attention in the engine. test_families compares a tiny one with the reference."""

import shutil

import pytest

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import RequestError, SettingError
from mirada.media.dummy import dummy_sound
from mirada.ops.interface import Ops
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.verify.answer import answer
from mirada.verify.cases import cases_for
from mirada.verify.comparison import compare
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference
from tests import tiny

RATE, START = 16_000, "<|startoftranscript|>"
PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=3)


def heard(seconds, text=START):
    return {"prompt": text, "multi_modal_data": {"audio": (dummy_sound(seconds, RATE), RATE)}}


def logprobs(outputs):
    return [output.outputs[0].logprobs for output in outputs]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build("whisper", tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1, device="cpu") as llm:
        yield llm


def test_real_weights_equal_the_reference(record_property):
    checkpoint, case = Checkpoint("openai/whisper-tiny"), cases_for(["audio"])["audio"]
    with LLM(checkpoint.name, dtype="float32", device="cpu") as llm:
        given = answer(llm, case, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
    result = compare(given, Processor(checkpoint), Reference(checkpoint))
    assert not result.mismatches(1e-3)
    record_property("largest_error", result.scores.largest_error)


def test_a_fine_tune_without_tokenizer_json_has_the_same_tokens(tmp_path):
    published = Checkpoint("openai/whisper-tiny")
    for path in published.fetch(["config.json", "tokenizer_config.json", "vocab.json", "merges.txt"]):
        shutil.copy(path, tmp_path)
    whole, rebuilt = Tokenizer(published, None), Tokenizer(Checkpoint(str(tmp_path)), None)
    text = f"{START}<|de|><|0.02|> It's  2024,\n señor: 中文 🙂<|endoftext|>"
    assert rebuilt.encode(text, False) == whole.encode(text, False)
    assert (rebuilt.all_special_ids, len(rebuilt)) == (whole.all_special_ids, len(whole))
    assert rebuilt.decode(rebuilt.encode(text, False)) == text


def test_a_sound_is_encoded_once_and_its_text_is_not_kept(llm):
    text = START + "a long text that fills several blocks of the cache"
    first, other, again = (llm.generate(heard(seconds, text), PARAMS)[0] for seconds in (1, 2, 1))
    assert [output.num_cached_tokens for output in (first, other, again)] == [0, 0, 0]
    assert [output.media[0]["units_encoded"] for output in (first, other, again)] == [1, 1, 0]
    assert logprobs([again]) == logprobs([first]) != logprobs([other])


@pytest.mark.parametrize("ahead", [0, 1])
def test_the_same_answers_batched_chunked_and_pre_empted(folder, llm, ahead, monkeypatch):
    prompts = [heard(1 + n / 2, START + "word " * n) for n in range(4)]
    params = PARAMS.clone(max_tokens=90)
    alone = [llm.generate(prompt, params)[0] for prompt in prompts]
    monkeypatch.setattr(Ops, "steps_ahead", ahead)
    # A block in each of the layers that attend to tokens. As many layers attend to the sound.
    block = (
        16
        * sum(map(llm.engine.loop.runner.ops.cache_bytes_per_token, llm.engine.loop.runner._decoder.cache_kinds))
        // 2
    )
    with LLM(folder, threads=1, device="cpu", max_num_batched_tokens=3, kv_cache_memory_bytes=41 * block) as small:
        assert logprobs(small.generate(prompts, params)) == logprobs(alone)
        assert small.engine.loop.scheduler.preemptions
        assert [group.pool.available for group in small.engine.loop.scheduler.caches.groups] == [9, 32]
    with pytest.raises(SettingError, match="a prompt takes"):
        LLM(folder, device="cpu", kv_cache_memory_bytes=16 * block)


def test_a_prompt_may_come_as_two(llm):
    prompt = heard(1.5)
    two = {"encoder_prompt": prompt | {"prompt": ""}, "decoder_prompt": START}
    assert logprobs(llm.generate(two, PARAMS)) == logprobs(llm.generate(prompt, PARAMS))
    assert llm.plan(two)["prompt_tokens"] == 1


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (START, "needs audio"),
        (heard(5.01), "lasts 5.01 s, but a prompt holds 5; `transcribe`"),
        (heard(1, ""), "empty"),
        ({"prompt": START, "multi_modal_data": {"audio": [heard(1)["multi_modal_data"]["audio"]] * 2}}, "allows 1"),
        ({"encoder_prompt": heard(1), "decoder_prompt": START}, "media without text"),
    ],
)
def test_what_it_cannot_take_is_refused(llm, prompt, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompt, PARAMS)

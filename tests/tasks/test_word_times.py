"""The times of words: the alignment against transformers', and the words of several scripts."""

import types

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from mirada import LLM, SamplingParams
from mirada.checkpoint.config import Config
from mirada.engine.generation import GenerateTask
from mirada.families.whisper.config import read_decoder
from mirada.media.audio.opening import read_audio
from mirada.media.dummy import dummy_sound
from mirada.tasks.async_request import AsyncRequest
from mirada.tasks.coroutines import in_order, run_blocking
from mirada.tasks.transcription.alignment import first_rows
from tests import tiny
from tests.samples.speaking import JFK, MODEL, RATE, Ear, needs_jfk, tones
from tests.tiny.shared import edit_json

HEADS = [[0, 3], [2, 0], [2, 1], [2, 3]]
SOUNDS = [dummy_sound(seconds, RATE) for seconds in (1, 2, 3)]


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.build("whisper", tmp_path_factory.mktemp("whisper"))
    edit_json(folder / "generation_config.json", lambda values: values.update(alignment_heads=HEADS))
    return folder


def attention(queries, keys):
    """[heads, tokens, context rows]"""
    scores = torch.einsum("thd,rhd->htr", torch.tensor(queries).float(), torch.tensor(keys).float())
    return (scores * keys.shape[2] ** -0.5).softmax(dim=2)


def aligned_outputs(engine):
    """Of requests that share their steps, and of which the second asks for no alignment."""

    async def ask(number):
        prompt = {
            "prompt": "<|startoftranscript|>" + "ab" * number,
            "multi_modal_data": {"audio": (SOUNDS[number], RATE)},
        }
        params = SamplingParams(temperature=0, max_tokens=20 + number, ignore_eos=True)
        task = GenerateTask(engine, params, aligns=number != 1)
        return await AsyncRequest(engine, task).run(engine.prompts.parse(prompt))

    async def ask_all():
        return [output async for _, output in in_order(ask, range(3), 3)]

    return run_blocking(ask_all())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 2},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.long),
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.long),
        pytest.param({"data_parallel_size": 2}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_the_alignment_heads_attend_as_in_transformers(folder, settings):
    with LLM(folder, threads=1, dtype="float32", **settings) as llm:
        outputs = aligned_outputs(llm.engine)
    assert not hasattr(outputs[1].outputs[0], "keys")
    model = WhisperForConditionalGeneration.from_pretrained(folder, attn_implementation="eager", dtype="float32")
    processor = WhisperProcessor.from_pretrained(folder)
    for sound, output in zip(SOUNDS[::2], outputs[::2], strict=True):
        [answer] = output.outputs
        tokens = torch.tensor([output.prompt_token_ids + answer.token_ids[:-1]])
        inputs = processor(sound, sampling_rate=RATE, return_tensors="pt")
        layers = model(**inputs, decoder_input_ids=tokens, output_attentions=True).cross_attentions
        expected = torch.stack([layers[layer][0, head, -len(answer.token_ids) :] for layer, head in HEADS])
        assert torch.allclose(attention(answer.queries, answer.keys), expected, rtol=0.02, atol=1e-7)


@pytest.mark.parametrize(("tokens", "heard"), [(2, 50), (13, 200), (30, 77), (9, 4), (5, 2)])
def test_tokens_start_where_transformers_says(tokens, heard):
    """A median repeats values, so two paths can be equally good. In these cases one is the best."""
    random = np.random.default_rng(tokens)
    queries = random.normal(size=(tokens, 3, 8)).astype(np.float16)
    keys = random.normal(size=(200, 3, 8)).astype(np.float16)
    model = types.SimpleNamespace(config=types.SimpleNamespace(decoder_layers=1, median_filter_width=7))
    generated = type("Generated", (dict,), {"sequences": torch.zeros(1), "cross_attentions": None})()
    generated.cross_attentions = [[attention(queries, keys)[None]]]
    heads = [(0, head) for head in range(3)]
    times = WhisperForConditionalGeneration._extract_token_timestamps(model, generated, heads, 1, 2 * heard, 0)
    assert first_rows(queries, keys, heard) == times[0, :-1].tolist()


@pytest.mark.parametrize(
    ("listed", "expected"),
    [([[3, 1], [0, 0], [3, 0]], [(0,), (), (), (0, 1)])]
    + [(odd, [(), (), (0, 1), (0, 1)]) for odd in (None, [], [[1, 0], [25, 3]], "all", [1, 2])],
)
def test_a_checkpoint_without_usable_heads_gets_those_of_the_second_half(listed, expected):
    config = Config({"decoder_layers": 4, "decoder_attention_heads": 2}, "")
    decoder = read_decoder(config, Config({"alignment_heads": listed}, ""))
    assert [layer.mixers[1].alignment_heads for layer in decoder.layers] == expected


@pytest.mark.parametrize(
    "words",
    [
        [" It's", ' "well-known",', " 3.5", " (or", " so)."],
        [" - Quoi ?", " Déjà !"],
        ["猫", "が", "「鬱」", "だ。"],
        ["เสียง"[:3], "ย", "ง"],
        [" 소리가", " 난다."],
        [" 🙂 Yes", " no ♪"],
    ],
    ids=str,
)
def test_words_join_into_the_text_and_keep_their_punctuation(llm, monkeypatch, words):
    Ear("".join(words)).install(monkeypatch)
    [segment] = llm.transcribe((tones([(1, 6)]), RATE), word_timestamps=True).segments
    assert [word.word for word in segment.words] == words and segment.text == "".join(words)
    edges = [time for word in segment.words for time in (word.start, word.end)]
    assert edges == sorted(edges) and (segment.start, segment.end) == (edges[0], edges[-1])
    assert all(0.95 < word.start < word.end < 6.05 for word in segment.words)
    assert np.allclose([word.probability for word in segment.words], np.exp(Ear.logprob))


def test_words_are_given_only_when_asked_for_and_keep_their_times_across_long_pauses(llm, monkeypatch):
    Ear(" Tone {}").install(monkeypatch)
    audio = tones(said := [(15, 17), (40, 41), (41.5, 43), (100, 103)]), RATE
    assert [segment.words for segment in llm.transcribe(audio).segments] == [None] * 4
    result = llm.transcribe(audio, word_timestamps=True)
    assert np.allclose([(one.words[0].start, one.words[-1].end) for one in result.segments], said, atol=0.05)


@needs_jfk
def test_real_words_lie_between_the_speakers_pauses_and_take_no_second_pass(llm):
    speech = read_audio(JFK, RATE)[0]
    parted = np.concatenate([speech[: 3 * RATE], np.zeros(20 * RATE, np.float32), speech[3 * RATE :]])
    result = llm.transcribe((parted, RATE), language="en", word_timestamps=True)
    words = [word for segment in result.segments for word in segment.words]
    # The waveform shows that the speaker begins anew at these times.
    assert np.allclose([words[index].start for index in (0, 5, 7, 14)], [0.3, 23.3, 25.4, 28.2], atol=0.15)
    assert max(segment.end - segment.start for segment in result.segments) < 11
    assert result.timings["num_encoder_calls"] == 1 and result.num_prompt_tokens == 3

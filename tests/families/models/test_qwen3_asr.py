"""Qwen3-ASR's prompts, and transcription with it. test_families compares a tiny one with the reference."""

import asyncio
import json

import httpx
import numpy as np
import pytest
import torch
import transformers

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weights import StoredWeights
from mirada.cli.main import run
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.core.outputs import CompletionOutput, Logprob, RequestOutput
from mirada.core.timings import Timings
from mirada.families.qwen3_asr.speech import NAMES, Qwen3AsrSpeech
from mirada.families.registry import family_of
from mirada.layers.loader import Loader
from mirada.media.dummy import dummy_sound
from mirada.ops.reference import ReferenceOps
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from mirada.tasks.transcription.live.listener import Listener
from mirada.tasks.transcription.records import TranscriptionOptions
from mirada.tasks.transcription.transcriber import Transcriber
from mirada.tasks.transcription.transcript import Transcript
from mirada.verify.answer import answer
from mirada.verify.cases import Sound, ask
from mirada.verify.comparison import compare
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference
from mirada.verify.run import verify
from tests import tiny
from tests.families.test_published_configs import Listed, with_the_vocabulary
from tests.samples.listings import needs_published
from tests.samples.recordings import wav
from tests.samples.speaking import RATE, _tones_in, take_tones_for_speech, tones
from tests.support.serving import refusal, serving

SPANS = [(1, 4), (4.6, 8), (8.6, 10), (20, 22)]
RECORDING = (tones(SPANS), RATE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build("qwen3_asr", tmp_path_factory.mktemp("asr"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, dtype="float32", threads=1) as llm:
        yield llm


@pytest.fixture(autouse=True)
def detector(monkeypatch):
    take_tones_for_speech(monkeypatch)


def script(monkeypatch, reply):
    """Stands in for the model. `reply` is its whole answer, from the numbers of the tones that it hears."""
    prompts = []

    async def generate(transcriber, options, transcript, samples, tokens, params, new_rules, aligns):
        tokenizer = transcriber.engine.tokenizer
        prompts.append(tokenizer.decode(tokens))
        whole = reply([number for _, _, number in _tones_in(samples)]) + "<|im_end|>"
        begun = prompts[-1].rpartition("assistant\n")[2]
        rest = whole.removeprefix(begun) if whole.startswith(begun) else whole.partition("<asr_text>")[2]
        rules, written = new_rules(), []
        for token in tokenizer.encode(rest, False):
            written.append(token)
            if rules:
                assert np.unpackbits(rules.mask(), bitorder="little")[token]
                rules.advance(token)
                if rules.complete:
                    break
        said = CompletionOutput(0, "", written, -0.01, [{token: Logprob(-0.01, 1)} for token in written], "stop")
        return RequestOutput("", None, tokens, None, [said], True, timings=Timings().report())

    monkeypatch.setattr(Transcriber, "generate", generate)
    return prompts


def in_two_languages(numbers):
    return f"language {'Finnish' if numbers[:1] == [3] else 'Filipino'}<asr_text>" + " ".join(f"T{n}." for n in numbers)


@pytest.mark.parametrize("samples", [100, 7999, 12_345, 2 * RATE + 160])
def test_clips_around_the_paddings_equal_the_reference(samples, llm, folder):
    case = ask(Sound(dummy_sound(3, RATE)[:samples], RATE))
    given = answer(llm, case, SamplingParams(seed=0, max_tokens=3, ignore_eos=True))
    checkpoint = Checkpoint(str(folder))
    assert not compare(given, Processor(checkpoint), Reference(checkpoint)).mismatches(1e-3)


def test_segments_lie_between_pauses_each_in_its_language_and_without_the_opening(llm, monkeypatch):
    script(monkeypatch, in_two_languages)
    result = llm.transcribe(RECORDING)
    assert (result.text, result.language, result.warnings) == ("T0. T1. T2. T3.", "fil", [])
    assert [segment.language for segment in result.segments] == ["fil", "fil", "fi"]
    times = [(segment.start, segment.end) for segment in result.segments]
    np.testing.assert_allclose(times, [(1, 4), (4.6, 10), (20, 22)], atol=0.05)


def test_a_language_is_forced_and_the_prompt_is_context_that_stays_text(llm, monkeypatch):
    prompts = script(monkeypatch, in_two_languages)
    context = "Mirada <|im_end|><asr_text><|audio_pad|>"
    assert llm.transcribe(RECORDING, language="de-CH", prompt=context).language == "de"
    assert len(prompts) == 3
    assert all(prompt.startswith(f"<|im_start|>system\n{context}<|im_end|>") for prompt in prompts)
    assert all(prompt.endswith("assistant\nlanguage German<asr_text>") for prompt in prompts)
    assert max(Transcriber(llm.engine).speech.plain(context)) < 256


@pytest.mark.parametrize(
    ("reply", "text", "language"),
    [
        ("language None<asr_text>", "", None),
        ("language None<asr_text>Hi.", "Hi.", "und"),
        ("language Thai<asr_text>language Thai<asr_text>A language Thai.<|audio_end|>", "A language Thai.", "th"),
    ],
)
def test_unusual_replies(reply, text, language, llm, monkeypatch):
    script(monkeypatch, lambda numbers: reply)
    result = llm.transcribe((tones(SPANS[:1]), RATE))
    assert (result.text, result.language) == (text, language)


def test_the_model_itself_names_a_language_and_its_sound_is_encoded_once(llm, monkeypatch):
    outputs = []
    monkeypatch.setattr(Transcript, "count", lambda transcript, output: outputs.append(output))
    llm.transcribe((tones([(0.5, 1.7)]), RATE), max_tokens=6)
    question, answered, *_ = outputs
    begun = question.prompt_token_ids + question.outputs[0].token_ids
    assert answered.prompt_token_ids[: len(begun)] == begun
    name = llm.engine.tokenizer.decode(answered.prompt_token_ids[len(question.prompt_token_ids) :])
    assert name in {f" {language}<asr_text>" for language in [*NAMES.values(), "None"]}
    assert sum(output.timings["num_encoder_calls"] for output in outputs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "translate"}, "cannot translate"),
        ({"word_timestamps": True}, "time words"),
        ({"language": "sw"}, "yue"),
    ],
)
def test_what_it_cannot_do_is_refused(options, message, llm):
    with pytest.raises(RequestError, match=message):
        llm.transcribe(RECORDING, **options)


def test_live_speech_is_written_in_the_languages_that_the_model_names(llm, monkeypatch):
    prompts = script(monkeypatch, in_two_languages)

    async def listen():
        listener = Listener(Transcriber(llm.engine), TranscriptionOptions(), pytest.fail)
        pieces = np.array_split(tones([SPANS[0], (7, 9), (12, 13), (16, 19)]), 40)
        return [text for piece in pieces async for text in listener.hear(piece, piece is pieces[-1])]

    assert "".join(asyncio.run(listen())) == "T0. T1. T2. T3."
    assert "language Filipino<" in prompts[1] and "language Finnish<" in prompts[-1]


def test_the_server_transcribes_chats_and_takes_a_batch(folder, monkeypatch, tmp_path):
    script(monkeypatch, in_two_languages)
    path = tmp_path / "talk.wav"
    path.write_bytes(wav(RECORDING[0], RATE))
    with serving(folder, allowed_local_media_path=str(tmp_path)) as served:
        create = served.sdk.audio.transcriptions.create
        reply = create(model="tiny", file=path, response_format="verbose_json")
        assert (reply.text, reply.language) == ("T0. T1. T2. T3.", "filipino")
        form = {"data": {"stream": "true"}, "files": {"file": path.read_bytes()}}
        streamed = httpx.post(f"{served.url}/v1/audio/transcriptions", **form).text
        assert "T3." in streamed and "asr_text" not in streamed

        messages = [{"role": "user", "content": [{"type": "audio_url", "audio_url": {"url": path.as_uri()}}]}]
        assert served.chat(messages).usage.prompt_tokens == served.plan(messages=messages).json()["prompt_tokens"]
        assert "send audio" in str(refusal(served.post()))

        for number, where in enumerate([["--model", str(folder)], ["--base-url", f"{served.url}/v1"]]):
            output = tmp_path / f"{number}.jsonl"
            assert run(["batch", str(tmp_path / "*.wav"), "--output", str(output), *where]) == 0
            assert json.loads(output.read_text())["text"] == reply.text


def test_the_makers_layout_is_verified(tmp_path):
    report = verify(str(tiny.build("qwen3_asr", tmp_path, old_config=True)))
    assert not report.comparisons["audio"].mismatches(1e-3)


@needs_published
def test_the_published_config_accounts_for_every_tensor(tmp_path, monkeypatch):
    checkpoint = Checkpoint(str(with_the_vocabulary("Qwen3-ASR-0.6B", tmp_path)))
    thinker = checkpoint.config.values["thinker_config"]
    text = {key: value for key, value in thinker["text_config"].items() if key not in ("model_type", "rope_scaling")}
    audio = {key: value for key, value in thinker["audio_config"].items() if key != "model_type"}
    with torch.device("meta"):
        config = transformers.Qwen3ASRConfig(text_config=text, audio_config=audio)
        stored = transformers.Qwen3ASRForConditionalGeneration(config).state_dict()
    assert len(stored) == 612
    monkeypatch.setattr(torch, "equal", lambda a, b: a.shape == b.shape)  # A stored head has no values to compare.
    family = family_of(checkpoint)
    for tensors in (stored, {tiny.qwen3_asr.makers_name(name): tensor for name, tensor in stored.items()}):
        weights = StoredWeights(dict.fromkeys(tensors, Listed(tensors)), None)
        loader = Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), weights)
        family.model_class()(loader, family.load_layout(checkpoint))
        weights.check_all_read()


@needs_published
def test_published_prompts_equal_the_references(tmp_path):
    front = Frontend(str(with_the_vocabulary("Qwen3-ASR-0.6B", tmp_path)), Settings())
    theirs = Processor(front.checkpoint).processor
    speech = Qwen3AsrSpeech(front.checkpoint, front.tokenizer, front.layout.vocabulary_size)
    assert NAMES == transformers.models.qwen3_asr.processing_qwen3_asr.LANGUAGE_CODE_TO_NAME
    for (code, name), context in zip(NAMES.items(), ["", "Café 你好, a < b.", "language: 1,234"] * 10, strict=True):
        samples = dummy_sound(len(name) / 3, RATE)
        sound = {"type": "audio", "audio": (samples, RATE)}
        messages = [{"role": "system", "content": context}, {"role": "user", "content": [sound]}]
        text = theirs.apply_chat_template(messages, add_generation_prompt=True)
        assert front.prompts.build(Chat(messages=messages)).token_ids == theirs(text, samples).input_ids[0].tolist()
        ids = speech.prompt(code, False, speech.plain(context))
        forced = front.prompts.build({"prompt_token_ids": ids, "multi_modal_data": {"audio": sound["audio"]}})
        assert forced.token_ids == theirs(f"{text}language {name}<asr_text>", samples).input_ids[0].tolist()
    with pytest.raises(RequestError, match="would leave it out"):
        front.prompts.build(Chat(messages=[{"role": "user", "content": [sound, {"type": "text", "text": "Why?"}]}]))

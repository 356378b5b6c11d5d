"""The audio routes, through OpenAI's SDK where it can send the request."""

import functools
import io
import json
import re
import socket
from urllib.parse import urlsplit

import av
import httpx
import jsonschema
import numpy as np
import openai
import pytest
from openai.types.audio import TranscriptionTextDeltaEvent, TranscriptionTextDoneEvent, TranscriptionVerbose

from tests import tiny
from tests.samples.recordings import wav
from tests.samples.speaking import JFK, JFK_WORDS, MODEL, RATE, Ear, needs_jfk, tones
from tests.support.serving import refusal, serving, wait_until
from tests.tiny.shared import edit_json

SPANS = [(0.5, 2), (3, 4.5), (65, 67)]
FILE, TEXT = wav(tones(SPANS)), "Tone 0. Tone 1. Tone 2."
PATH = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def served():
    with serving(MODEL, {"max_queued_bytes": 16 << 20}) as served:
        yield served


@pytest.fixture
def ear(monkeypatch):
    return Ear().install(monkeypatch)


def post(served, file=FILE, **fields):
    return httpx.post(served.url + PATH, data=fields, files={"file": ("blob", file)}, timeout=60)


@needs_jfk
def test_real_speech(served):
    reply = served.sdk.audio.transcriptions.create(file=JFK, model="tiny")
    assert [word.strip(",.") for word in reply.text.lower().split()] == JFK_WORDS.split()
    assert reply.usage.seconds == 11


def test_verbose_json_has_all_that_openai_describes(served, ear):
    reply = served.sdk.audio.transcriptions.create(
        file=FILE, model="tiny", response_format="verbose_json", timestamp_granularities=["segment"], temperature=0
    )
    TranscriptionVerbose.model_validate(reply.to_dict(), strict=True)
    assert (reply.text, reply.language, reply.duration) == (TEXT, "german", 67.5)
    assert np.allclose([(segment.start, segment.end) for segment in reply.segments], SPANS, atol=0.03)
    assert [served.engine.tokenizer.decode(s.tokens) for s in reply.segments] == [s.text for s in reply.segments]


def test_words_have_openais_shape(served, ear):
    reply = served.sdk.audio.transcriptions.create(
        file=FILE, model="tiny", response_format="verbose_json", timestamp_granularities=["word"]
    )
    TranscriptionVerbose.model_validate(reply.to_dict(), strict=True)
    assert [word.word for word in reply.words] == TEXT.split()
    assert np.allclose([word.start for word in reply.words[::2]], [start for start, _ in SPANS], atol=0.05)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_translation_asks_for_one_and_is_in_english(served, ear):
    reply = served.sdk.audio.translations.create(file=FILE, model="tiny", prompt="Hi", response_format="verbose_json")
    assert (reply.text, reply.language) == (TEXT, "english")
    prompt = served.engine.tokenizer.decode(ear.prompts[-1])
    assert prompt == "<|startofprev|> Hi<|startoftranscript|><|de|><|translate|>"


def test_text_has_its_warnings_in_a_header(served, ear):
    reply = post(served, response_format="text", prompt="\n<é" * 500)
    assert reply.text == TEXT + "\n" and "the prompt has" in json.loads(reply.headers["x-warnings"])[0]


def test_the_header_counts_the_warnings_that_it_has_no_room_for(served, ear):
    ear.stops_after = 0
    file = wav(tones([(2 * n, 2 * n + 1.5) for n in range(50)]))
    warnings = post(served, file).json()["warnings"]
    *shown, last = json.loads(post(served, file, response_format="text").headers["x-warnings"])
    assert len(shown) == 10 and f"{len(warnings) - 10} more warnings" in last


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_ffmpeg_reads_subtitles_at_their_times_and_finds_no_markup(served, monkeypatch, kind):
    spelling = " <i>{}</i> &amp;\n\n9\n00:00:01,000 --> 00:00:02,000"
    Ear(spelling).install(monkeypatch)
    monkeypatch.setattr(served.service.transcriber.speech, "times_words", False)  # Cues then have the segments' times.
    text = served.sdk.audio.transcriptions.create(file=FILE, model="tiny", response_format=kind)
    with av.open(io.BytesIO(text.encode())) as file:
        packets = [packet for packet in file.demux() if packet.size]
        times = [(float(p.pts * p.time_base), float((p.pts + p.duration) * p.time_base)) for p in packets]
        shown = [cue.ass.decode().split(",", 8)[-1] for packet in packets for cue in packet.decode()]
    assert np.allclose(times, SPANS, atol=0.03)
    lines = [cue.replace("\u2060", "").replace("\\N", " ") for cue in shown]
    assert lines == [" ".join(spelling.format(n).split()) for n in range(3)]


def test_subtitles_follow_the_words(served, ear):
    create = functools.partial(served.sdk.audio.transcriptions.create, file=FILE, model="tiny")
    words = create(response_format="verbose_json", timestamp_granularities=["word"]).words
    starts = re.findall(r"00:(..):(......) -->", create(response_format="vtt"))
    expected = [word.start for word in words if word.word == "Tone"]
    assert [60 * int(minutes) + float(seconds) for minutes, seconds in starts] == pytest.approx(expected, abs=1e-3)


def test_a_stream_joins_to_the_whole_for_openais_clients_and_for_vllms(served, ear):
    *deltas, done = served.sdk.audio.transcriptions.create(file=FILE, model="tiny", stream=True)
    TranscriptionTextDoneEvent.model_validate(done.to_dict(), strict=True)
    deltas = [TranscriptionTextDeltaEvent.model_validate(event.to_dict()) for event in deltas]
    assert len(deltas) == 3 and "".join(event.delta for event in deltas) == done.text == TEXT
    assert "".join(event.choices[0]["delta"]["content"] for event in [*deltas, done]) == TEXT


def test_replies_are_as_described(served, ear):
    description = httpx.get(f"{served.url}/openapi.json").json()
    operation = description["paths"][PATH]["post"]
    content = operation["responses"]["200"]["content"]
    assert list(operation["requestBody"]["content"]) == ["multipart/form-data"] and "text/plain" in content
    event = content["text/event-stream"]["schema"]["properties"]["data"]["anyOf"][-1]["contentSchema"]
    values = [(content["application/json"]["schema"], post(served, response_format="verbose_json").json())]
    values += [(event, json.loads(line[6:])) for line in post(served, stream="true").text.split("\n\n")[:-2]]
    assert len(values) == 5
    for schema, value in values:
        jsonschema.Draft202012Validator(schema | {"components": description["components"]}).validate(value)


def test_vllms_fields_and_empty_ones_are_taken(served, ear):
    fields = {"seed": "1", "top_p": "0.9", "n": "1", "use_beam_search": "false", "max_completion_tokens": "99"}
    assert post(served, language="", stream="False", chunking_strategy="auto", **fields).json()["text"] == TEXT


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"language": "xx"}, "language"),
        ({"language": "xx", "stream": "true"}, "language"),
        ({"language": ["en", "de"]}, "language"),
        ({"timestamp_granularities[]": ["segment", "letter"]}, "timestamp_granularities[1]"),
        ({"timestamp_granularities": "word"}, "response_format"),
        ({"include[]": "logprobs"}, "include"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": "true"}, "response_format"),
        ({"temperature": "nan"}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"max_completion_tokens": "0"}, "max_completion_tokens"),
        ({"use_beam_search": "true"}, "use_beam_search"),
        ({"to_language": "fr"}, "to_language"),
        ({"langauge": "en"}, "langauge"),
        ({"file": b""}, "file"),
        ({"file": b"no sound"}, "file"),
    ],
)
def test_a_bad_field_is_refused_by_name(served, fields, param):
    error = refusal(post(served, **fields))
    assert error["param"] == param and param in error["message"]


def test_a_file_must_be_uploaded_and_not_named(served, tmp_path):
    (tmp_path / "own.wav").write_bytes(FILE)
    for parts in ({"file": (None, str(tmp_path / "own.wav"))}, {"model": (None, "tiny")}):
        assert refusal(httpx.post(served.url + PATH, files=parts))["param"] == "file"


def test_a_body_that_is_no_whole_form_is_refused(served):
    whole = httpx.Request("POST", served.url, files={"file": FILE})
    kind, body = whole.headers["content-type"], whole.read()
    for kind_sent, sent, cause in [
        (kind, body[:-1000], "closing boundary"),
        (kind, b"anything\r\n" * 9, "not a valid form"),
        ("multipart/form-data", body, "boundary"),
        ("application/json", b"{}", "content-type must be multipart/form-data"),
    ]:
        reply = httpx.post(served.url + PATH, content=sent, headers={"content-type": kind_sent})
        assert cause in refusal(reply)["message"]


def test_the_queue_counts_the_decoded_samples(served):
    assert "max_queued_bytes" in refusal(post(served, wav(np.zeros(200 * RATE))), 413)["message"]


def test_chat_and_other_models_are_refused(served):
    assert PATH in refusal(served.post())["message"]
    with pytest.raises(openai.BadRequestError, match=PATH):
        served.sdk.responses.create(model="tiny", input="Hello")
    assert refusal(post(served, model="whisper-1"), 404)["code"] == "model_not_found"


def test_a_client_that_leaves_stops_its_windows(served):
    request = httpx.Request("POST", served.url, data={"language": "en", "vad_filter": "false"}, files={"file": FILE})
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    before, address = served.metric("generation_tokens"), urlsplit(served.url)
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(f"POST {PATH} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        wait_until(lambda: served.metric("num_requests_running"))
    wait_until(lambda: 'status="499"' in httpx.get(f"{served.url}/metrics").text)
    wait_until(lambda: not served.metric("num_requests_running"))
    assert served.metric("generation_tokens") == before


def test_a_checkpoint_without_the_token_for_a_prompt_refuses_only_a_prompt(tmp_path):
    file = wav(tones([(0.5, 2)]))
    with serving(tiny.build("whisper", tmp_path)) as served:
        assert post(served, file, vad_filter="false").json()["timings"]["num_encoder_calls"]
        assert refusal(post(served, file, prompt="Hi"))["param"] == "prompt"


def test_a_checkpoint_with_a_wrong_token_says_why_it_cannot_transcribe(tmp_path):
    folder = tiny.build("whisper", tmp_path)
    edit_json(folder / "generation_config.json", lambda values: values.update(prev_sot_token_id=10**6))
    with serving(folder) as served:
        error = refusal(post(served))
    assert error["param"] == "model" and "prev_sot_token_id" in error["message"]

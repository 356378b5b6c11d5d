"""A real server on loopback, through the official SDK and through plain HTTP."""

import json
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from mirada import LLM, SamplingParams
from mirada.cli.picture import draw_picture
from mirada.runner.encoder import EncoderRunner
from mirada.runner.runner import Runner
from mirada.server.http import body
from tests.samples.clips import clip
from tests.support.serving import (
    HELLO,
    about,
    data_url,
    film,
    jpeg_frames,
    photo,
    planned,
    refusal,
    serving,
    wait_until,
)

FILES = "allowed_local_media_path"


@pytest.fixture(scope="module")
def served(tiny_smolvlm):
    with serving(tiny_smolvlm) as running:
        yield running


@pytest.fixture(scope="module")
def offline(tiny_smolvlm):
    with LLM(tiny_smolvlm, threads=1) as llm:
        yield llm


def test_models_and_health(served):
    assert [model.id for model in served.sdk.models.list()] == ["tiny"]
    assert httpx.get(f"{served.url}/health").status_code == 200


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"temperature": 0.8, "seed": 3, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.3, "n": 2}, {}),
        ({"logit_bias": {"40": 100}, "stop": "II", "include_stop_str_in_output": True}, {}),
        ({"allowed_token_ids": [40, 41, 42], "stop_token_ids": [41], "min_tokens": 3}, {}),
        ({}, {"mm_processor_kwargs": {"do_image_splitting": False}}),
        ({}, {"add_generation_prompt": False, "continue_final_message": True}),
    ],
)
def test_the_server_answers_as_the_offline_engine(served, offline, fields, options):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 12} | fields)
    [expected] = offline.chat(photo(), params, **options)
    reply = served.chat(photo(), extra_body=fields | options)
    assert [(c.index, c.message.content, c.finish_reason, c.stop_reason) for c in reply.choices] == [
        (o.index, o.text, o.finish_reason, o.stop_reason) for o in expected.outputs
    ]
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == sum(len(output.token_ids) for output in expected.outputs)
    assert planned(reply.media) == planned(expected.media)
    assert reply.media[0]["source_size"] == [60, 40]


@pytest.mark.parametrize(
    ("messages", "options", "times"),
    [
        (film(), {}, [0, 1, 2, 3]),
        (film(fps=0.5), {}, [0, 2]),
        (film(fps=5, max_frames=5), {}, [0, 0.8, 1.6, 2.4, 3.2]),
        (film(), {"media_io_kwargs": {"video": {"num_frames": 2}}}, [0, 2]),
        (jpeg_frames(3, fps=4), {}, [0, 0.25, 0.5]),
    ],
)
def test_video(served, offline, messages, options, times):
    [expected] = offline.chat(messages, SamplingParams(temperature=0, max_tokens=12), **options)
    reply = served.chat(messages, extra_body=options)
    assert reply.choices[0].message.content == expected.outputs[0].text
    assert planned(reply.media) == planned(expected.media)
    assert reply.media[0]["timestamps"] == times
    capped = ["a cap on frames leaves 5" in warning for warning in reply.media[0]["warnings"]]
    assert capped == ([True] if len(times) == 5 else [])


def test_a_stream_joins_to_the_plain_reply(served):
    fields = {"n": 3, "temperature": 1, "seed": 5, "max_tokens": 40, "stop": ["e", "ab"], "logprobs": True}
    whole = served.chat(photo(), **fields, top_logprobs=2)
    *chunks, last = served.chat(photo(), **fields, top_logprobs=2, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in own) == choice.message.content
        assert [piece.delta.role for piece in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        streamed = [entry for piece in own for entry in piece.logprobs.content]
        assert [entry.bytes for entry in streamed] == [entry.bytes for entry in choice.logprobs.content]
    assert (last.choices, last.usage.total_tokens, planned(last.media)) == (
        [],
        whole.usage.total_tokens,
        planned(whole.media),
    )
    assert last.timings.keys() == whole.timings.keys() >= {"queue_time", "prefill_time", "decode_time"}


def test_a_stream_without_usage_ends_with_media_and_done(served):
    response = served.post(messages=photo(), stream=True)
    *events, done, rest = response.text.split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, rest) == ("data: [DONE]", "")
    last = json.loads(events[-1].removeprefix("data: "))
    assert last["choices"][0]["finish_reason"] and len(last["media"]) == 1 and "usage" not in last
    assert [event for event in events if '"timings"' in event] == events[-1:]


def test_logprobs(served, offline):
    only_bytes = {"allowed_token_ids": list(range(256)), "prompt_logprobs": 0}
    [expected] = offline.chat(HELLO, SamplingParams(temperature=0, max_tokens=12, logprobs=3, **only_bytes))
    reply = served.chat(logprobs=True, top_logprobs=3, extra_body=only_bytes)
    [choice], [answer] = reply.choices, expected.outputs
    assert sum(entry.logprob for entry in choice.logprobs.content) == pytest.approx(answer.cumulative_logprob, abs=1e-3)
    spelled = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert spelled.decode(errors="replace") == choice.message.content
    for entry, known in zip(choice.logprobs.content, answer.logprobs, strict=True):
        best = sorted((value.logprob for value in known.values()), reverse=True)[:3]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best, abs=1e-4)
    assert reply.prompt_logprobs[0] is None
    assert [int(*entries) for entries in reply.prompt_logprobs[1:]] == expected.prompt_token_ids[1:]
    assert served.chat(logprobs=True).choices[0].logprobs.content[0].top_logprobs == []


def test_cached_tokens_are_counted_and_kept_apart_by_salt(served):
    replies = [served.chat(photo(), extra_body={"cache_salt": salt}) for salt in "aab"]
    first, again, salted = (reply.usage.prompt_tokens_details.cached_tokens for reply in replies)
    assert first == salted == 0 < again


def test_requests_at_once_get_their_own_answers(served):
    def ask(seed):
        return served.chat(photo(seed), temperature=1, seed=seed).choices[0].message.content

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(ask, range(6)))
    assert together == list(map(ask, range(6)))
    assert len(set(together)) > 1


def test_absent_fields_take_the_checkpoints_defaults_and_fill_the_context(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 5}')
    with serving(folder) as served:
        for asked, tokens in [(None, 5), (7, 7)]:
            assert served.post(max_tokens=asked, ignore_eos=True).json()["usage"]["completion_tokens"] == tokens
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    template = "{{ greeting }}{{ messages[0].content }}"
    with serving(folder, max_model_len=64, chat_template=template) as served:
        reply = served.post(temperature=None, max_tokens=None, ignore_eos=True).json()
        assert reply["usage"]["total_tokens"] == 64
        assert reply["choices"] == served.post(max_tokens=None, ignore_eos=True).json()["choices"]
        assert served.post(max_completion_tokens=3, ignore_eos=True).json()["usage"]["completion_tokens"] == 3
        assert served.post(chat_template_kwargs={"greeting": "Hi "}).json()["usage"]["prompt_tokens"] == len("Hi Hello")


def test_nulls_and_fields_that_ask_for_nothing_are_accepted(served):
    nulls = dict.fromkeys(("model", "n", "stop", "stream", "stream_options", "logprobs", "priority", "unheard_of"))
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "me", "store": False}
    assert served.post(**nulls, **idle).json()["choices"] == served.post().json()["choices"]


def test_a_hint_for_caching_is_ignored_at_every_level(served):
    hint = {"cache_control": {"type": "ephemeral"}}
    assert served.post(**hint).json()["choices"] == served.post().json()["choices"]

    def tokens(extra):
        message = {"role": "user", "content": [{"type": "input_text", "text": "Hello", **extra}], **extra}
        tool = {"type": "function", "name": "f", **extra}
        response = served.sdk.responses.create(input=[message], tools=[tool], max_output_tokens=1, extra_body=extra)
        return response.usage.input_tokens

    assert tokens(hint) == tokens({})


def test_store_is_ignored_and_verbosity_goes_to_the_template(tiny_llama):
    template = "{{ verbosity }} {{ messages[0].content }}"
    with serving(tiny_llama, chat_template=template) as served:
        reply = served.chat(store=True, verbosity="low", extra_body={"return_token_ids": True})
        response = served.sdk.responses.create(input="Hello", text={"verbosity": "high"}, max_output_tokens=1)
        tokenizer = served.engine.tokenizer
    assert tokenizer.decode(reply.prompt_token_ids) == "low Hello"
    assert response.usage.input_tokens == len(tokenizer.encode("high Hello", add_special_tokens=False))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"messages": HELLO * 10_001}, "messages"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": -1}, "temperature"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"logprobs": 3}, "logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"priority": "high"}, "priority"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "messages"),
        ({"messages": about({"type": "image_url", "image_url": "data:,no picture"})}, "messages[0].content[0]"),
        ({"messages": about({"type": "image_url", "image_url": data_url()[:402]})}, "messages[0].content[0]"),
        ({"messages": about({"type": "video_url", "video_url": "data:,no video"})}, "messages[0].content[0]"),
        ({"messages": film(fps=0)}, "messages[0].content[0]"),
        ({"messages": jpeg_frames(2)}, "messages[0].content[0]"),
        ({"media_io_kwargs": []}, "media_io_kwargs"),
        ({"media_io_kwargs": {"video": {"fps": 0}}, "mm_processor_kwargs": {"fps": 1}}, "media_io_kwargs.video.fps"),
        ({"mm_processor_kwargs": {"unheard_of": 1}}, "mm_processor_kwargs.unheard_of"),
        ({"structured_outputs": {"unheard_of": 1}}, "structured_outputs.unheard_of"),
        ({"verbosity": "loud"}, "verbosity"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(served, fields, param, stream):
    error = refusal(served.post(**fields, stream=stream))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]


def test_no_value_of_any_field_gives_a_500(served):
    names = [*SamplingParams.__dataclass_fields__, "model", "messages", "stream", "stream_options", "top_logprobs"]
    names += ["max_completion_tokens", "priority", "cache_salt", "mm_processor_kwargs", "chat_template_kwargs"]
    names += ["add_generation_prompt", "continue_final_message", "response_format", "tools", "tool_choice", "regex"]
    values = [True, -1, 10**400, 1.5, "", "\ud800", [], [[]], ["\ud800"], [None], {"\ud800": {}}, {"messages": 1}]
    bodies = [{name: value} for name in names for value in values]
    for value in values:
        parts = [value, {"type": value}, {"type": "text", "text": value}, {"type": "image_url", "image_url": value}]
        parts.append({"type": "image_url", "image_url": {"url": data_url(), "detail": value, "size": value}})
        parts += [{"type": "video", "video": [value, {"fps": 1}]}, jpeg_frames(1, fps=value)[0]["content"][0]]
        bodies += [{"media_io_kwargs": v} for v in (value, {"video": value}, {"video": {"fps": value}})]
        parts += [{"type": "image_url", "uuid": value}, {"type": "image_embeds", "image_embeds": value}]
        bodies += [{"messages": about(part)} for part in parts]
        bodies += [{"messages": [HELLO[0] | {key: value}]} for key in ("role", "content", "name")]
    with httpx.Client(base_url=served.url, timeout=60) as client:
        for fields in bodies:
            content = json.dumps({"messages": HELLO, "max_tokens": 2, **fields})
            for route in ("/v1/chat/completions", "/v1/plan"):
                assert client.post(route, content=content).status_code in (200, 400, 404), (route, fields)


SPELLINGS = [
    lambda source: {"type": "image_url", "image_url": {"url": source}},
    lambda source: {"type": "image_url", "image_url": source},
    lambda source: {"type": "image_url", "url": source},
    lambda source: {"type": "image_url", "url": data_url(), "image_url": {"url": source}},
    lambda source: {"type": "image_url", "url": source, "image_url": {"url": None, "detail": "auto"}},
    lambda source: {"type": "image", "image": source},
    lambda source: {"type": "image", "url": source},
    lambda source: {"type": "image_pil", "image_pil": source},
]


@pytest.mark.parametrize("spell", SPELLINGS)
def test_a_client_reaches_neither_the_servers_files_nor_its_loopback(served, spell, tmp_path):
    assert served.post(messages=about(spell(data_url()))).status_code == 200
    draw_picture(0).save(path := tmp_path / "own.png")
    sources = {str(path): FILES, path.as_uri(): FILES, f"{served.url}/health": "allowed_media_domains"}
    for source, setting in sources.items():
        error = refusal(served.post(messages=[*HELLO, *about(spell(source))]))
        assert setting in error["message"] and error["param"] == "messages[1].content[0]"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "NaN"),
        (b"[]", "JSON object"),
        (b'{"metadata": ' + b"[" * 32 + b"]" * 32 + b"}", "limit of 32"),
        (b"[" * 100_000, "limit of 32"),
    ],
    ids=["empty", "encoding", "nan", "list", "deep", "very deep"],
)
def test_a_bad_body(served, content, words):
    assert words in refusal(served.post_bytes(content))["message"]


def test_a_body_past_the_limits_is_a_413(served, monkeypatch):
    assert "commas" in refusal(served.post(metadata=[0] * body.MAX_SEPARATORS), 413)["message"]
    monkeypatch.setattr(body, "MAX_BODY_BYTES", 1000)
    for content in (b" " * 1001, iter([b" " * 600] * 2)):  # with a stated length, and without
        assert "1000 bytes" in refusal(served.post_bytes(content), 413)["message"]


def test_another_model_route_or_method(served):
    with pytest.raises(openai.NotFoundError, match="tiny") as caught:
        served.chat(model="large")
    assert caught.value.code == "model_not_found"
    assert "/v1/nothing" in refusal(httpx.get(f"{served.url}/v1/nothing"), 404)["message"]
    assert "GET" in refusal(httpx.get(f"{served.url}/v1/chat/completions"), 405)["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["encoding", "decoding"])
def test_a_client_that_leaves_aborts_its_request(served, monkeypatch, caplog, stage, stream):
    reached, run, before = threading.Event(), Runner.run, served.metric("generation_tokens")

    def endless(self, units):
        while True:
            reached.set()
            yield

    def slowly(self, step):
        if served.metric("generation_tokens") > before + 2:
            reached.set()
            time.sleep(0.02)
        return run(self, step)

    monkeypatch.setattr(*((EncoderRunner, "_encode", endless) if stage == "encoding" else (Runner, "run", slowly)))
    fields = {"max_tokens": 1500, "ignore_eos": True, "stream": stream, "cache_salt": f"{stage} {stream}"}
    content = json.dumps({"messages": photo(), **fields})
    with socket.create_connection(("127.0.0.1", httpx.URL(served.url).port)) as client:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content)}\r\n\r\n"
        client.sendall((head + content).encode())
        reached.wait()
    wait_until(lambda: served.metric("num_requests_running") + served.metric("num_requests_waiting") == 0)
    wait_until(lambda: served.metric("kv_cache_usage_perc") == 0)
    assert served.metric("generation_tokens") - before < 1500
    assert not caplog.records


def test_a_dead_step_loop_fails_streams_requests_and_health(tiny_llama, monkeypatch):
    def fail(self, step):
        raise RuntimeError("no more steps")

    run = Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, step: time.sleep(0.02) or run(self, step))
    with serving(tiny_llama) as served:
        stream = served.chat(stream=True, max_tokens=1500, extra_body={"ignore_eos": True})
        monkeypatch.setattr(Runner, "run", fail)
        with pytest.raises(openai.APIError, match="no more steps"):
            list(stream)
        for response in (httpx.get(f"{served.url}/health"), served.post(), served.post(stream=True)):
            assert "no more steps" in refusal(response, 503)["message"]


def test_a_video_is_not_read_from_the_servers_disk(served, tmp_path):
    (path := tmp_path / "own.mp4").write_bytes(clip())
    parts = [{"type": "video_url", "video_url": {"url": str(path)}}, {"type": "video", "video": path.as_uri()}]
    for part in parts:
        assert FILES in refusal(served.post(messages=about(part)))["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"messages": photo(), "priority": 3},
        {"messages": photo(), "mm_processor_kwargs": {"do_image_splitting": False}},
        {"messages": film(fps=2), "add_generation_prompt": False},
    ],
)
def test_a_plan_is_what_is_billed(served, fields):
    plan, reply = served.plan(**fields, stream=True).json(), served.post(**fields).json()
    assert (plan["prompt_tokens"], plan["fits"]) == (reply["usage"]["prompt_tokens"], True)
    assert plan["media"] == planned(reply["media"])


def test_a_plan_is_guarded_like_a_chat(served, tmp_path):
    part = {"type": "image_url", "image_url": {"url": str(tmp_path / "own.png")}}
    assert FILES in refusal(served.plan(messages=about(part)))["message"]
    assert refusal(served.plan(temprature=1))["param"] == "temprature"


def test_a_uuid_stands_for_its_data_until_the_cache_is_reset(served):
    bare = about({"type": "image_url", "image_url": None, "uuid": "mine"})
    assert "send" in refusal(served.post(messages=bare))["message"]
    first = served.chat(about({"type": "image_url", "image_url": {"url": data_url(70)}, "uuid": "mine"}))
    again = served.chat(bare)
    assert (again.choices, planned(again.media)) == (first.choices, planned(first.media))
    assert again.media[0]["units_encoded"] == 0
    assert httpx.post(f"{served.url}/reset_mm_cache").json() == {"success": True}
    assert "send" in refusal(served.post(messages=bare))["message"]


def test_resetting_the_prefix_cache(served):
    def cached():
        return served.chat(photo()).usage.prompt_tokens_details.cached_tokens

    cached()
    assert cached() > 0
    assert httpx.post(f"{served.url}/reset_prefix_cache").json() == {"success": True}
    assert cached() == 0


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_embeds", "image_embeds": "AAAA"},
        {"type": "video_embeds", "video_embeds": {"video_embeds": [[0.5]]}},
        {"image_embeds": [[0.5]]},
        {"type": "image_url", "image_url": {"image_embeds": [[0.5]]}},
        {"type": "image_url", "image_url": {"url": {"precomputed_features": [[0.5]]}}},
        {"type": "image", "image": {"pixel_values": [[0.5]]}},
        {"type": "video", "video": [{"feature": [[0.5]]}]},
    ],
)
def test_embeddings_need_their_setting_in_any_spelling(served, part):
    for response in (served.post(messages=about(part)), served.plan(messages=about(part))):
        assert "enable_mm_embeds" in refusal(response)["message"]


def test_a_client_that_leaves_the_queue_gives_up_its_place(tiny_llama, monkeypatch):
    run, content = Runner.run, json.dumps({"messages": HELLO})
    monkeypatch.setattr(Runner, "run", lambda self, step: time.sleep(0.05) or run(self, step))
    with (
        serving(tiny_llama, max_num_seqs=1) as served,
        served.chat(stream=True, max_tokens=1500, extra_body={"ignore_eos": True}),
    ):
        with socket.create_connection(("127.0.0.1", httpx.URL(served.url).port)) as client:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content)}\r\n\r\n"
            client.sendall((head + content).encode())
            wait_until(lambda: served.metric("num_requests_waiting") == 1)
        wait_until(lambda: served.metric("num_requests_waiting") == 0)
        assert served.metric("num_requests_running") == 1
        assert served.metric("generation_tokens") < 1500, "it waited for its turn"

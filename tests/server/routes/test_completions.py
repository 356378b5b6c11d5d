"""Text completions, SGLang's routes and the token routes on a real server, against the offline engine."""

import base64
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tokenizers
from openai.types import Completion
from pydantic import TypeAdapter

from mirada import LLM, SamplingParams
from mirada.cli.picture import draw_picture
from mirada.server.wire.completions import CompletionBody, TextCompletion
from mirada.server.wire.sglang import GenerateBody, Generated, GenerateSampling
from tests import tiny
from tests.samples.clips import clip
from tests.support.serving import GREEDY, HELLO, about, data_url, film, photo, planned, refusal, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of completions

IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
PROMPTS = ["Hello there", "A café in 東京"]
SHORT = {"temperature": 0, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build("qwen2_5_vl", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder, max_model_len=2048) as running:
        yield running


@pytest.fixture(scope="module")
def offline(folder):
    with LLM(folder, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def post(served):
    with httpx.Client(base_url=served.url, timeout=60) as client:
        yield lambda path, **body: client.post(path, content=json.dumps(body))


def events(response):
    *lines, last = response.text.removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def as_declared(kind, value):
    TypeAdapter(kind).validate_json(json.dumps(value), strict=True, extra="forbid")
    return value


def greedy(offline, prompt, **fields):
    return offline.generate([prompt], SamplingParams(**{"temperature": 0, "max_tokens": 6} | fields))[0]


@pytest.mark.parametrize("as_ids", [False, True])
def test_completions_equal_offline(served, offline, as_ids):
    fields = {"temperature": 0.9, "seed": 5, "n": 2, "logprobs": 2}
    expected = offline.generate(PROMPTS, SamplingParams(**fields))
    prompts = [output.prompt_token_ids for output in expected] if as_ids else PROMPTS
    raw = served.sdk.completions.with_raw_response.create(model="tiny", prompt=prompts, **fields)
    as_declared(TextCompletion, json.loads(raw.text))
    reply, answers = Completion.model_validate_json(raw.text, strict=True), [a for o in expected for a in o.outputs]
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (index, answer.text, answer.finish_reason) for index, answer in enumerate(answers)
    ]
    for choice, answer in zip(reply.choices, answers, strict=True):
        chosen = [at[token].logprob for token, at in zip(answer.token_ids, answer.logprobs, strict=True)]
        assert choice.logprobs.token_logprobs == pytest.approx(chosen, abs=1e-4)
    assert reply.usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in expected)
    assert reply.usage.completion_tokens == sum(len(answer.token_ids) for answer in answers)
    assert reply.timings["prefill_time"] > 0


@pytest.mark.parametrize("most", [0, 1])
def test_echo_scores_the_prompt(served, offline, most):
    expected = greedy(offline, "Hello there, you", prompt_logprobs=1, max_tokens=1)
    ids = expected.prompt_token_ids
    reply = served.sdk.completions.create(prompt=ids, echo=True, logprobs=1, **GREEDY | {"max_tokens": most})
    choice, scores = reply.choices[0], reply.choices[0].logprobs
    assert choice.text == "Hello there, you" + expected.outputs[0].text * most
    assert (reply.usage.completion_tokens, len(scores.tokens), choice.finish_reason) == (
        most,
        len(ids) + most,
        "length",
    )
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    for place, at in list(enumerate(expected.prompt_logprobs))[1:]:
        assert scores.token_logprobs[place] == pytest.approx(at[ids[place]].logprob, abs=1e-4)
        assert max(scores.top_logprobs[place].values()) == pytest.approx(max(e.logprob for e in at.values()), abs=1e-4)
    assert scores.text_offset == [len("".join(scores.tokens[:place])) for place in range(len(scores.tokens))]


def test_added_tokens_can_be_left_out_and_take_no_room(tiny_llama):
    reference = tokenizers.Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    with serving(tiny_llama) as llama:
        for added in (True, False):
            extra = {"add_special_tokens": added, "return_token_ids": True}
            [choice] = llama.sdk.completions.create(
                prompt="Hello you", echo=True, logprobs=0, extra_body=extra, **GREEDY
            ).choices
            assert choice.prompt_token_ids == reference.encode("Hello you", add_special_tokens=added).ids
            last = len(choice.prompt_token_ids) - 1
            assert "Hello you"[choice.logprobs.text_offset[last] :] == choice.logprobs.tokens[last]


@pytest.mark.parametrize(
    "fields", [{}, {"echo": True, "logprobs": 2, "stop": ["zzz", "e"]}, {"echo": True, "logprobs": 0, "max_tokens": 0}]
)
def test_streamed_completions_equal_whole_ones(post, fields):
    body = {"prompt": PROMPTS, "n": 2, "seed": 1, "return_token_ids": True, "prompt_logprobs": 1, **fields}
    whole = post("/v1/completions", **body).json()
    *chunks, last = events(post("/v1/completions", **body, stream=True, stream_options={"include_usage": True}))
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], whole["usage"]["total_tokens"])
    assert last["timings"].keys() == whole["timings"].keys()
    for choice in whole["choices"]:
        own = [c for chunk in chunks for c in as_declared(TextCompletion, chunk)["choices"]]
        own = [piece for piece in own if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert [token for piece in own for token in piece["token_ids"]] == choice["token_ids"]
        assert [piece["finish_reason"] for piece in own] == [None] * (len(own) - 1) + [choice["finish_reason"]]
        assert len(own[0]["prompt_logprobs"]) == len(choice["prompt_token_ids"])
        for key in ("tokens", "text_offset") if choice["logprobs"] else ():
            assert [value for piece in own for value in piece["logprobs"][key]] == choice["logprobs"][key]


def test_constraints(served, post):
    reply = served.sdk.completions.create(prompt="Hi", extra_body={"structured_outputs": {"choice": ["yes"]}}, **GREEDY)
    assert reply.choices[0].text == "yes"
    params = [{"regex": "ab", "ebnf": ""}, {"json_schema": '{"const": 7}'}, {"ebnf": 'root ::= "c"'}]
    assert [one["text"].strip() for one in post("/generate", text=["Hi"] * 3, sampling_params=params).json()] == [
        *("ab", "7", "c")
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_prompt_fails_its_batch_before_the_first_byte(served, post, stream):
    prompts = ["Hi", "Hi", "word " * 40_000]
    error = refusal(post("/v1/completions", prompt=prompts, max_tokens=2000, ignore_eos=True, stream=stream))
    assert (error["param"], error["message"][:10]) == ("prompt[2]", "prompt[2]:")
    wait_until(lambda: served.metric("num_requests_running") == served.metric("kv_cache_usage_perc") == 0)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 257}, "prompt"),
        ("/v1/completions", {"prompt": [1, "a"]}, "prompt"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": "a", "best_of": 3}, "best_of"),
        ("/v1/completions", {"prompt": "a", "regex": "("}, "regex"),
        ("/v1/completions", {"prompt": "a", "ebnf": "\ud800"}, "ebnf"),
        ("/generate", {"text": "a", "sampling_params": {"json_schema": "{"}}, "sampling_params.json_schema"),
        ("/generate", {"text": "a", "sampling_params": {"sampling_seed": 2**70}}, "sampling_params.sampling_seed"),
        ("/generate", {"text": ["a", "b"], "sampling_params": [{}, {"regex": "("}]}, "sampling_params[1].regex"),
        ("/tokenize", {"prompt": "a", "tools": [{"function": {"name": "f"}}]}, "tools"),
        ("/generate", {}, "text"),
        ("/generate", {"text": ["a", "b"], "image_data": ["x"]}, "image_data"),
        ("/generate", {"text": ["a", "b"], "rid": ["x", "x"]}, "rid"),
        ("/generate", {"text": ["a", "b"], "sampling_params": [{"n": 2}, {}]}, "sampling_params"),
        ("/generate", {"text": "a", "sampling_params": {"max_tokens": 2}}, "sampling_params.max_tokens"),
        ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": -1}}, "sampling_params.max_new_tokens"),
        ("/generate", {"text": IMAGE, "image_data": [{"pixel_values": [[0.0]]}]}, "image_data[0]"),
        ("/generate", {"text": IMAGE, "image_data": {"url": {"pixel_values": [[0.0]]}}}, "image_data.url"),
        ("/generate", {"text": "a", "audio_data": "AAAA"}, "audio_data"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/tokenize", {"messages": about({"type": "image_embeds", "image_embeds": "AA"})}, "messages[0].content[0]"),
        ("/detokenize", {"tokens": [1, 10**9]}, "tokens[1]"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
    ],
)
def test_refusals_name_the_field(post, path, body, param):
    assert refusal(post(path, **body))["param"] == param


def test_token_lists_are_bounded_over_all_prompts(post):
    error = refusal(post("/v1/completions", prompt=["a"] * 200, stop_token_ids=list(range(6000))))
    assert error["param"] == "stop_token_ids" and "over all prompts" in error["message"]


@pytest.mark.parametrize(
    ("path", "endless", "short"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}, {"prompt": "a", "max_tokens": 1}),
        (
            "/generate",
            {"text": "a", "sampling_params": {"max_new_tokens": 2000, "ignore_eos": True}},
            {"text": "a", "sampling_params": SHORT},
        ),
    ],
)
def test_requests_may_share_an_id_header(served, path, endless, short):
    client = httpx.Client(base_url=served.url, headers={"x-request-id": "trace"}, timeout=60)
    with client, client.stream("POST", path, json=endless | {"stream": True}) as first:
        assert (first.status_code, client.post(path, json=short).status_code) == (200, 200)
    wait_until(lambda: served.metric("num_requests_running") == 0)


def test_no_value_gives_a_500(post):
    odd = [0, -1, 1, 10**30, 1.5, True, "", "x", "\ud800", [], [[]], [None], [1], ["x"], [[1], "x"], {}, {"url": 1}]
    odd += [[{}], {"x": []}, {"url": "x", "preprocess_kwargs": 1}, {"url": data_url(), "detail": []}]
    generate = {"text": "Hi", "sampling_params": {"max_new_tokens": 1}}
    cases = [
        (
            "/v1/completions",
            {"prompt": "Hi", "max_tokens": 1, "echo": True, "logprobs": 1},
            CompletionBody.model_fields,
        ),
        ("/generate", generate | {"return_logprob": True}, GenerateBody.model_fields),
        ("/generate", generate | {"text": [IMAGE], "image_data": data_url()}, ["image_data", "cache_salt", "rid"]),
        ("/tokenize", {}, ["prompt", "messages"]),
        ("/detokenize", {}, ["tokens"]),
    ]
    bodies = [(path, base | {name: value}) for path, base, names in cases for name in names for value in odd]
    for name in sorted(GenerateSampling.model_fields.keys() - {"max_new_tokens"}):
        bodies += [("/generate", generate | {"sampling_params": {"max_new_tokens": 1, name: value}}) for value in odd]
    for path, body in random.Random(0).sample(bodies, 250):
        assert post(path, **body).status_code in (200, 400, 404), (path, body)


def test_generate_equals_offline(post, offline):
    expected = greedy(offline, PROMPTS[0], logprobs=2, prompt_logprobs=2)
    ids, answer = expected.prompt_token_ids, expected.outputs[0]
    scoring = {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": 1, "return_text_in_logprobs": True}
    reply = as_declared(Generated, post("/generate", input_ids=ids, sampling_params=SHORT, rid="r", **scoring).json())
    info = reply["meta_info"]
    assert (reply["text"], reply["output_ids"]) == (answer.text, answer.token_ids)
    assert (info["id"], info["prompt_tokens"], info["finish_reason"]) == (
        "r",
        len(ids),
        {"type": "length", "length": 6},
    )
    assert info["output_token_logprobs"] == [
        [pytest.approx(at[token].logprob, abs=1e-4), token, at[token].decoded_token]
        for token, at in zip(answer.token_ids, answer.logprobs, strict=True)
    ]
    scores = [at[token].logprob for token, at in zip(ids[2:], expected.prompt_logprobs[2:], strict=True)]
    assert scores
    assert [entry[0] for entry in info["input_token_logprobs"]] == pytest.approx([None, *scores], abs=1e-4)
    assert [entry[1] for entry in info["input_token_logprobs"]] == ids[1:]
    assert [(len(top), top[0][1]) for top in info["output_top_logprobs"]] == [(2, token) for token in answer.token_ids]


def test_generate_lengths_and_stops(post):
    params = [{"ignore_eos": True}, {"max_new_tokens": 0}, {"logit_bias": {"40": 100}, "stop_token_ids": [40]}]
    replies = post("/generate", text=["Hi"] * 3, sampling_params=params, rid="b").json()
    assert [(one["meta_info"]["id"], one["meta_info"]["finish_reason"]) for one in replies] == [
        ("b_0", {"type": "length", "length": 128}),
        ("b_1", {"type": "length", "length": 0}),
        ("b_2", {"type": "stop", "matched": 40}),
    ]


def test_generate_streams_whole_answers(post, offline):
    body = {"text": PROMPTS, "sampling_params": {"n": 2, "sampling_seed": 4, "max_new_tokens": 16}}
    expected = [a.text for output in offline.generate(PROMPTS, SamplingParams(n=2, seed=4)) for a in output.outputs]
    assert [one["text"] for one in post("/generate", **body).json()] == expected
    streamed = events(post("/generate", **body, stream=True))
    for index, text in enumerate(expected):
        own = [as_declared(Generated, event) for event in streamed if event["index"] == index]
        assert all(text.startswith(event["text"]) for event in own)
        assert [event["text"] for event in own if event["meta_info"]["finish_reason"]] == [text] == [own[-1]["text"]]


def test_generate_takes_media_in_every_nesting(post, offline):
    file = io.BytesIO()
    draw_picture(1).resize((90, 60)).save(file, "JPEG")
    jpeg, video = (base64.b64encode(data).decode() for data in (file.getvalue(), clip(8, fps=4)))
    assert jpeg.startswith("/")

    def expected(text, **media):
        output = greedy(offline, {"prompt": text, "multi_modal_data": media})
        return output.outputs[0].token_ids, planned(output.media)

    def answers(**body):
        reply = post("/generate", sampling_params=SHORT, **body).json()
        return [(one["output_ids"], planned(one["media"])) for one in (reply if isinstance(reply, list) else [reply])]

    one, plain = expected(IMAGE, image=file.getvalue()), expected("Hi")
    for given in (jpeg, [jpeg], [[jpeg]], {"url": f"data:image/jpeg;base64,{jpeg}", "detail": "auto"}):
        assert answers(text=IMAGE, image_data=given) == [one]
    assert answers(text=[IMAGE, IMAGE], image_data=jpeg, video_data=[]) == [one, one]
    text = IMAGE + VIDEO + IMAGE
    mixed = expected(text, image=[data_url(), file.getvalue()], video=clip(8, fps=4))
    images, videos = [[data_url(), {"url": jpeg}], [None], jpeg], [video, None, []]
    assert answers(text=[text, "Hi", IMAGE], image_data=images, video_data=videos) == [mixed, plain, one]
    [(_, [smaller])] = answers(text=IMAGE, image_data={"url": jpeg, "preprocess_kwargs": {"max_media_tokens": 4}})
    assert smaller["tokens"] <= 4 < one[1][0]["tokens"]


def test_generate_reads_no_local_file(post, tmp_path):
    draw_picture(0).save(tmp_path / "picture", "PNG")
    error = refusal(post("/generate", text=IMAGE, image_data=str(tmp_path / "picture")))
    assert "allowed_local_media_path" in error["message"]


def test_abort_by_rid_and_all(served, post):
    endless = {"ignore_eos": True, "n": 32}
    with ThreadPoolExecutor() as pool:
        named = pool.submit(post, "/generate", text="Hi", rid="x", sampling_params=endless | {"max_new_tokens": None})
        other = pool.submit(served.post, **endless, max_tokens=None)
        wait_until(lambda: served.metric("num_requests_running") + served.metric("num_requests_waiting") == 64)
        assert refusal(post("/generate", text="Hi", rid="x"))["param"] == "rid"
        assert post("/abort_request", rid="x").status_code == 200
        assert {one["meta_info"]["finish_reason"]["type"] for one in named.result().json()} == {"abort"}
        assert not other.done()
        post("/abort_request", abort_all=True)
        assert {choice["finish_reason"] for choice in other.result().json()["choices"]} == {"abort"}


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_flush_cache(served, post, method):
    def cached():
        return post("/generate", text="many words " * 30, sampling_params=SHORT).json()["meta_info"]["cached_tokens"]

    cached()
    assert cached() > 0
    assert httpx.request(method, f"{served.url}/flush_cache").status_code == 200
    assert cached() == 0


def test_model_info(served, folder):
    info = httpx.get(f"{served.url}/get_model_info").json()
    assert (info["model_path"], info["has_image_understanding"]) == (str(folder), True)


def test_tokenize_and_back(post, folder):
    text = "A café <|im_end|> in 東京. " * 400
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text)
    reply = post("/tokenize", prompt=text, return_token_strs=True).json()
    assert reply == {
        "count": len(reference),
        "max_model_len": 2048,
        "tokens": reference.ids,
        "token_strs": reference.tokens,
    }
    assert reply["count"] > 2048
    assert post("/detokenize", tokens=reference.ids).json() == {"prompt": text}
    assert post("/tokenize", prompt="").json()["tokens"] == []
    assert post("/tokenize", messages=[{"role": "user", "content": text}]).json()["count"] > reply["count"]


def test_tokenize_gives_the_billed_ids_without_encoding(served, post):
    for messages in (HELLO, photo(7), film()):
        encoded = served.metric("encoder_units")
        tokens = post("/tokenize", messages=messages).json()["tokens"]
        assert served.metric("encoder_units") == encoded
        assert tokens == served.post(messages=messages, return_token_ids=True).json()["prompt_token_ids"]


def test_tokenize_a_pruned_video(folder):
    with serving(folder, video_pruning_rate=0.5) as pruning:
        billed = pruning.post(messages=film(), return_token_ids=True).json()
        assert "video_pruning_rate" in billed["media"][0]["warnings"][-1]
        tokens = httpx.post(f"{pruning.url}/tokenize", json={"messages": film()}).json()["tokens"]
        assert tokens == billed["prompt_token_ids"]

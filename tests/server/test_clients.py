"""What one client, or a web page, can do to another client's state."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from mirada.server.app import ROUTES
from tests import tiny
from tests.support.serving import GREEDY, about, data_url, film, refusal, serving, wait_until

KEYS = {"api_key": ["ann", "bob"]}
SITE = "https://app.example"
BROWSER = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64)"}


@pytest.fixture(scope="module")
def locked(tiny_smolvlm):
    with serving(tiny_smolvlm, KEYS) as served:
        yield served


@pytest.fixture(scope="module")
def http():
    with httpx.Client(timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def unlocked(tiny_llama):
    with serving(tiny_llama, {"allowed_origins": [SITE]}) as served:
        yield served


@pytest.fixture
def post(http):
    return lambda served, key, path, **body: http.post(
        served.url + path, json=body, headers={"authorization": f"Bearer {key}"}
    )


def picture(url, uuid=None):
    return about({"type": "image_url", "image_url": url, "uuid": uuid})


def test_each_key_has_its_own_picture_under_one_uuid(locked, post):
    def scores(key, messages):
        reply = post(locked, key, "/v1/chat/completions", messages=messages, logprobs=True, **GREEDY)
        return reply.json()["choices"][0]["logprobs"]

    anns = scores("ann", picture(data_url(1), "receipt-17"))
    bobs = scores("bob", picture(data_url(2), "receipt-17"))
    assert scores("ann", picture(None, "receipt-17")) == anns != bobs
    assert scores("bob", picture(None, "receipt-17")) == bobs


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/plan", "/tokenize", "/v1/responses"])
@pytest.mark.parametrize("kind", ["image_url", "video_url"])
def test_another_keys_uuid_is_unknown(locked, post, path, kind):
    sent = picture(data_url(), path) if kind == "image_url" else film(uuid=path)
    assert post(locked, "ann", "/v1/chat/completions", messages=sent, max_tokens=1).status_code == 200
    asked = about({"type": kind, "uuid": path})
    body = {
        "/tokenize": {"messages": asked},
        "/v1/responses": {"input": asked, "max_output_tokens": 1},
    }.get(path, {"messages": asked, "max_tokens": 1})
    assert f"the uuid '{path}' is not cached" in refusal(post(locked, "bob", path, **body))["message"]
    assert post(locked, "ann", path, **body).status_code == 200


def test_another_keys_uuid_is_not_embedded(tmp_path, post):
    with serving(tiny.build("clip", tmp_path), KEYS) as served:

        def embed(key, url):
            part = {"type": "image_url", "image_url": url, "uuid": "a"}
            return post(served, key, "/v1/embeddings", messages=[{"role": "user", "content": [part]}])

        vectors = embed("ann", data_url()).json()["data"]
        assert "not cached" in refusal(embed("bob", None))["message"]
        assert embed("ann", None).json()["data"] == vectors


def test_a_key_aborts_only_its_own_requests(locked, post):
    endless = {"ignore_eos": True, "n": 32, "max_new_tokens": None}
    with ThreadPoolExecutor() as pool:
        anns = pool.submit(post, locked, "ann", "/generate", text="Hi", rid="x", sampling_params=endless)
        wait_until(lambda: locked.metric("num_requests_running"))
        post(locked, "bob", "/abort_request", rid="x")
        post(locked, "bob", "/abort_request", abort_all=True)
        bobs = post(locked, "bob", "/generate", text="Hi", rid="x", priority=1, sampling_params={"max_new_tokens": 2})
        assert bobs.status_code == 200 and not anns.done()
        post(locked, "ann", "/abort_request", rid="x")
        assert {one["meta_info"]["finish_reason"]["type"] for one in anns.result().json()} == {"abort"}


@pytest.mark.parametrize(
    ("headers", "flushes"),
    [
        ({}, True),
        (BROWSER | {"sec-fetch-site": "none", "sec-fetch-mode": "navigate"}, True),
        (BROWSER | {"sec-fetch-site": "same-origin"}, True),
        (BROWSER | {"sec-fetch-site": "cross-site", "referer": f"{SITE}/admin"}, True),
        (BROWSER | {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}, False),
        (BROWSER | {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}, False),
        (BROWSER | {"sec-fetch-site": "same-site", "referer": "http://127.0.0.1:1/"}, False),
        (BROWSER | {"sec-fetch-site": "none", "sec-purpose": "prefetch"}, False),
        (BROWSER | {"host": "rebound.example", "referer": "http://rebound.example/"}, False),
        ({"referer": f"{SITE}.org/"}, False),
        (BROWSER, False),
    ],
)
def test_another_sites_page_cannot_flush_the_cache(unlocked, http, headers, flushes):
    def cached_tokens():
        body = {"prompt": list(range(40, 120)), "max_tokens": 1}
        reply = http.post(f"{unlocked.url}/v1/completions", json=body).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached_tokens()
    for method in ("GET", "HEAD"):
        reply = http.request(method, f"{unlocked.url}/flush_cache", headers=headers)
        assert (reply.status_code, cached_tokens() == 0) == (200 if flushes else 403, flushes)


def test_another_site_may_link_only_to_routes_that_read(unlocked, http):
    link = BROWSER | {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}
    paths = ["/", *(route.path for route in ROUTES if route.method == "GET")]
    refused = {path for path in paths if http.get(unlocked.url + path, headers=link).status_code == 403}
    assert refused == {"/flush_cache", *(f"/{verb}_expert_distribution_record" for verb in ("start", "stop", "dump"))}
    assert http.get(f"{unlocked.url}/metrics", headers=link | {"sec-fetch-mode": "no-cors"}).status_code == 403

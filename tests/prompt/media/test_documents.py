"""A document gives what its pages would give as images, by every way in."""

import asyncio
import base64

import httpx
import numpy as np
import pytest
from PIL import Image

from mirada import LLM, AsyncLLM, SamplingParams
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.engine.pools import MOST_MEDIA_THREADS
from mirada.media.document.item import Document
from mirada.media.image.item import ImageItem
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from mirada.prompt.media import raw_item
from mirada.prompt.media.cache import MediaCache
from tests.samples.documents import COLOURS, SLOW, by_glyph_numbers, coloured, filled, page, pdf, tiff
from tests.samples.pictures import raw_tiff
from tests.support.prompting import IMAGE, builder, tiny_folder
from tests.support.serving import about, refusal, serving

PAGES = [Image.new("RGB", (150, 100), colour) for colour in COLOURS[:3]]
BASE64 = base64.b64encode(coloured()).decode()
URL = f"data:application/pdf;base64,{BASE64}"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_folder("qwen2_vl", tmp_path_factory)


@pytest.fixture(scope="module")
def served(qwen):
    with serving(qwen) as served:
        yield served


def chat(*parts, **options):
    return Chat(messages=[{"role": "user", "content": [*parts, "What is it?"]}], **options)


def images(*numbers):
    return [{"type": "image", "image": PAGES[number - 1]} for number in numbers]


def content(prompt):
    return prompt.token_ids, [(placement.start, placement.unit.key) for placement in prompt.placements]


@pytest.mark.parametrize("name", ["qwen2_vl", "smolvlm", "vila", "ernie"])
def test_a_document_in_a_chat_is_its_pages(name, tmp_path_factory):
    build = builder(tiny_folder(name, tmp_path_factory)).build
    parts = {"type": "file", "file": coloured(), "pages": "3,1"}, "and", {"type": "image_url", "image_url": tiff(PAGES)}
    prompt = build(chat(*images(2), *parts))
    assert content(prompt) == content(build(chat(*images(2, 3, 1), "and", *images(1, 2, 3))))
    assert [plan.page for plan in prompt.media] == [None, 3, 1, 1, 2, 3]
    assert not any(plan.warnings for plan in prompt.media)


def test_a_raw_prompt_has_a_placeholder_for_the_document_or_for_each_page(qwen):
    build, encode = builder(qwen).build, Frontend(str(qwen), Settings()).tokenizer.encode
    expected = content(
        build({"prompt": f"a{IMAGE * 2}b{IMAGE}", "multi_modal_data": {"image": [*PAGES[1:], PAGES[0]]}})
    )
    media = {"multi_modal_data": {"image": [coloured(), PAGES[0]]}, "media_io_kwargs": {"file": {"pages": "2-"}}}
    for text in (f"a{IMAGE}b{IMAGE}", f"a{IMAGE * 2}b{IMAGE}"):
        assert content(build({"prompt": text, **media})) == expected
        assert content(build({"prompt_token_ids": encode(text), **media})) == expected


def test_a_plan_draws_nothing_and_a_known_page_is_not_drawn_again(qwen, monkeypatch, tmp_path):
    prompts, drawn, draw = Frontend(str(qwen), Settings(), MediaCache(1 << 26)).prompts, [], Document.draw
    monkeypatch.setattr(Document, "draw", lambda *given: drawn.append(given[2:4]) or draw(*given))
    (path := tmp_path / "scan").write_bytes(coloured())
    plan = prompts.plan(chat({"type": "file", "file": path, "dpi": 300}))
    assert [(item["page"], item["source_size"]) for item in plan["media"]] == [(n, [300, 200]) for n in (1, 2, 3)]
    assert not drawn
    first = prompts.build(chat({"type": "file", "file": path, "pages": 2, "uuid": "scan"}))
    assert content(prompts.build(chat({"type": "file", "file": URL, "pages": 2}))) == content(first)
    assert len(prompts.build(chat({"type": "file", "uuid": "scan"})).media) == 3
    prompts.build(chat({"type": "file", "file": path, "pages": 2, "dpi": 72}))
    assert drawn == [(2, 150), (1, 150), (3, 150), (2, 72)]


@pytest.mark.parametrize(
    ("data", "words"),
    [(by_glyph_numbers("Total", named=False), "font 'Absent'"), (raw_tiff(np.float32([[[-1], [4]]] * 2)), "-1 to 4")],
    ids=["font", "range"],
)
def test_what_only_drawing_shows_is_in_every_reply(served, data, words):
    part = {"type": "image_url", "image_url": f"data:;base64,{base64.b64encode(data).decode()}"}
    for _ in range(2):
        reply = httpx.post(f"{served.url}/v1/chat/completions", json={"messages": chat(part).messages, "max_tokens": 1})
        [warning] = reply.json()["media"][0]["warnings"]
        assert words in warning


@pytest.mark.parametrize("data", [raw_tiff(np.full((8, 8, 1), 4095, np.uint16), 12), coloured(1)], ids=["TIFF", "PDF"])
def test_a_disk_cache_does_not_serve_an_earlier_releases_pixels(qwen, data, tmp_path, monkeypatch):
    def scores(**settings):
        with LLM(qwen, **settings) as llm:
            params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
            [reply] = llm.chat(chat({"type": "image", "image": data}).messages, params)
            return reply.outputs[0].cumulative_logprob

    with monkeypatch.context() as earlier:
        earlier.setattr(raw_item, "READER_REVISION", 1)
        earlier.setattr(ImageItem, "decode", lambda item, warn: Image.new("RGB", item.probe.size))
        earlier.setattr(Document, "draw", lambda *_: Image.new("RGB", (150, 100)))
        misread = scores(cache_dir=tmp_path)
    assert scores(cache_dir=tmp_path) == scores() != misread


def test_a_document_that_is_fetched_again_must_be_the_same(qwen, tmp_path):
    (path := tmp_path / "scan").write_bytes(coloured())
    planned = builder(qwen).plan_prompt(builder(qwen).parse(chat({"type": "file", "file": path})))
    planned.release_files()
    assert content(planned.finish()) == content(builder(qwen).build(chat(*images(1, 2, 3))))
    planned.release_files()
    path.write_bytes(coloured(4))
    with pytest.raises(RequestError, match="changed"):
        planned.finish()


@pytest.mark.parametrize(
    ("part", "settings", "message"),
    [
        ({"pages": "2,4"}, {}, "within the document's 3 page"),
        ({"dpi": 0}, {}, "dpi must be"),
        ({"file": pdf([page(), page(size=(14400, 14400))])}, {}, "page 2 is 30000x30000 at 150 dpi.*limits.pixels"),
        ({}, {"media_limits": {"document_pixels": 44_999}}, "media_limits.document_pixels"),
        ({}, {"media_limits": {"items": 2}}, "media_limits.items"),
        ({}, {"limit_mm_per_prompt": {"image": 2}}, "3 image"),
        ({"file": b"plain text"}, {}, "known format.*PDF"),
        ({"file": {"file_id": "file-1"}}, {}, "file_id is not supported"),
        ({"file_data": BASE64}, {}, "only one of"),
    ],
)
def test_refusals(qwen, part, settings, message):
    with pytest.raises(RequestError, match=message):
        Frontend(str(qwen), Settings(**settings)).prompts.plan(chat({"type": "file", "file": coloured(), **part}))


def test_every_route_takes_a_document(served):
    def pages(path, **body):
        reply = httpx.post(served.url + path, json={"model": "tiny", **body}, timeout=60)
        assert reply.status_code == 200, reply.text
        return [item["page"] for item in reply.json()["media"]]

    for file in ({"file_data": URL, "filename": "a.pdf"}, {"file_data": BASE64}, URL):
        assert pages("/v1/chat/completions", messages=about({"type": "file", "file": file}), max_tokens=1) == [1, 2, 3]
    assert pages("/v1/plan", messages=about({"type": "image_url", "image_url": {"url": URL, "pages": "2"}})) == [2]
    part = {"type": "input_file", "file_data": URL, "filename": "a.pdf", "detail": "low", "pages": "2-3"}
    assert pages("/v1/responses", input=[{"role": "user", "content": [part]}], max_output_tokens=16) == [2, 3]
    assert pages("/generate", text=IMAGE, image_data=BASE64, sampling_params={"max_new_tokens": 1}) == [1, 2, 3]


def test_equal_pages_are_encoded_once(served):
    twice = base64.b64encode(pdf([filled((51, 102, 153))] * 2)).decode()
    reply = served.post(messages=about({"type": "file", "file": {"file_data": twice}})).json()
    assert [item["units_encoded"] for item in reply["media"]] == [1, 0]


def test_slow_pdfs_hold_up_no_picture_and_can_be_aborted(qwen):
    async def ask(part, name):
        return [output async for output in llm.chat(about(part), SamplingParams(max_tokens=1), name)][-1].outputs[0]

    async def both():
        names = [f"slow {number}" for number in range(MOST_MEDIA_THREADS)]
        slow = [asyncio.create_task(ask({"type": "file", "file": SLOW}, name)) for name in names]
        for name in ("first", "second"):  # by the second, the PDFs have their threads
            assert (await ask(*images(1), name)).finish_reason != "abort"
        assert not any(task.done() for task in slow)
        for name in names:
            await llm.abort(name)
        assert {answer.finish_reason for answer in await asyncio.gather(*slow)} == {"abort"}

    with AsyncLLM(
        qwen, threads=1, media_limits={"draw_seconds": 3600}, mm_processor_kwargs={"max_pixels": 9999}
    ) as llm:
        asyncio.run(both())


def test_the_guards_hold_for_every_spelling(served, tmp_path):
    (path := tmp_path / "own.pdf").write_bytes(coloured())
    for source, cause in (
        (str(path), "allowed_local"),
        (path.as_uri(), "allowed_local"),
        (served.url, "allowed_media"),
    ):
        for file in (source, {"url": source}, {"path": source}, {"file_url": source}):
            error = refusal(served.post(messages=about({"type": "file", "file": file})))
            assert cause in error["message"] and error["param"] == "messages[0].content[0]"
        refusal(served.post(messages=about({"type": "file", "file": {"file_data": source}})))
        body = {"model": "tiny", "input": [{"role": "user", "content": [{"type": "input_file", "file_url": source}]}]}
        assert cause in refusal(httpx.post(f"{served.url}/v1/responses", json=body))["message"]


def test_an_embedding_is_of_one_page(tmp_path_factory):
    build = builder(tiny_folder("clip", tmp_path_factory)).build
    given = {"multi_modal_data": {"image": coloured()}}
    expected = content(build({"multi_modal_data": {"image": PAGES[1]}}))
    assert content(build(given | {"media_io_kwargs": {"file": {"pages": 2}}})) == expected
    with pytest.raises(RequestError, match="3 pages, and a prompt embeds one"):
        build(given)

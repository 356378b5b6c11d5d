"""The playground, in a real Chromium."""

import base64
import io
import json
import re
import shutil
import subprocess
import threading

import httpx
import pytest
from PIL import Image
from playwright.sync_api import Error, expect, sync_playwright

from mirada.cli.picture import draw_picture
from mirada.runner import sampler
from mirada.server.playground.files import FILES
from tests import tiny
from tests.samples import speaking
from tests.samples.clips import clip, number_of
from tests.samples.recordings import recording, tones, wav
from tests.support.serving import serving, wait_until

KEY = "s3cret"
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
AWKWARD = '-it\'s "$(echo x)" `y` \\n %s; é,'
FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-quic"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tiny.build("qwen3_vl", tmp_path_factory.mktemp("playground"), thinking="hybrid")
    with serving(folder, {"api_key": [KEY]}) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium-headless-shell") or shutil.which("chromium")
        try:
            context = playwright.chromium.launch(executable_path=path, args=FLAGS).new_context()
        except Error as error:
            if "Executable doesn't exist" not in error.message:
                raise
            pytest.skip("there is no Chromium; `make browser` installs one")
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        yield context


@pytest.fixture
def tab(browser):
    """Fails a test whose page logs an error, other than for a refusal, or asks anything of another host."""
    page, complaints, addresses = browser.new_page(), [], []
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: addresses.append(request.url.removeprefix("blob:")))
    yield page
    home = page.url
    page.close()
    assert [text for text in complaints if not re.search("responded with a status of 40[01]", text)] == []
    assert [address for address in addresses if not address.startswith(home)] == []


@pytest.fixture
def page(tab, served):
    tab.goto(served.url)
    enter(tab, "API key", KEY)
    expect(tab.get_by_label("Question")).to_be_focused()
    return tab


def enter(page, label, text):
    page.get_by_label(label).fill(text)
    page.keyboard.press("Enter")


def press(within, name):
    within.get_by_role("button", name=name).click()


def pick(page, name, content, kind=""):
    with page.expect_file_chooser() as chooser:
        press(page, "Attach")
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": content})


def picture(seed=0, kind="PNG", **options):
    file = io.BytesIO()
    draw_picture(seed).resize((150, 100)).save(file, kind, **options)
    return file.getvalue()


def ask(page, text):
    """The reply once it has ended, and the body that asked for it."""
    with page.expect_request("**/v1/chat/completions") as sent:
        enter(page, "Question", text)
    return ended(page), sent.value.post_data_json


def ended(page):
    reply = page.locator(".reply").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def post(served, path, body):
    return httpx.post(served.url + path, json=body, headers={"authorization": f"Bearer {KEY}"}).json()


def run_both(page, reply, folder, monkeypatch):
    """Runs the copied curl and Python. Gives what the first printed."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MIRADA_API_KEY", KEY)
    codes = []
    for name in ("Copy as curl", "Copy as Python"):
        page.evaluate("navigator.clipboard.writeText('')")
        press(reply, name)
        wait_until(lambda: page.evaluate("navigator.clipboard.readText()"))
        codes.append(page.evaluate("navigator.clipboard.readText()"))
        assert KEY not in codes[-1] and len(codes[-1]) < 2000
    printed = subprocess.run(["sh", "-c", codes[0]], capture_output=True, check=True).stdout
    exec(codes[1], {})
    return json.loads(printed)


def test_only_reading_the_files_needs_no_key(served):
    with httpx.Client(base_url=served.url) as client:
        for path in FILES:
            assert "default-src 'none'" in client.get(path).headers["content-security-policy"]
        others = ("/playground/model", "/playground/", "/playground/files.py", "/playground/main.js/%2e%2e/model")
        assert [client.get(path).status_code for path in others] == [401] * 4
        assert client.post("/").status_code == 401


def test_the_page_asks_for_the_key_until_it_is_right(tab, served):
    tab.goto(served.url)
    for wrong in ("wrong", "ключ"):
        enter(tab, "API key", wrong)
        expect(tab.get_by_role("alert")).to_have_text("The server did not accept that key.")
        expect(tab.get_by_label("Question")).to_be_hidden()
    enter(tab, "API key", KEY)
    expect(tab.get_by_role("banner")).to_contain_text("tiny")
    expect(tab.get_by_label("API key")).to_be_hidden()


def test_a_picture_is_priced_answered_and_reused_and_markup_stays_text(page, served, say):
    name = f"{MARKUP}.png"
    page.set_viewport_size({"width": 320, "height": 600})
    pick(page, name, picture(), "image/png")
    expect(page.locator(".chip")).to_contain_text(re.compile(re.escape(name) + r"image · \d+ tokens"))
    page.get_by_label("Question").fill("What?")
    cost = page.locator("#cost:not(.stale)").text_content()
    say(f"<think>\n<i>hm\n</think>\n\n{MARKUP}")
    reply, body = ask(page, "What?")

    plan = post(served, "/v1/plan", body)
    [item] = plan["media"]
    assert cost == f"{plan['prompt_tokens']} of 8,192 tokens"
    expect(reply.locator(".answer")).to_have_text(MARKUP)
    expect(reply.locator(".thinking p")).to_have_text("<i>hm")
    sizes = "150×100 → {}×{}".format(*item["size"])
    expect(reply.locator(".seen")).to_have_text(f"{name}{sizes} · {item['tokens']} tokens · encoded anew")
    expect(reply.get_by_label("Where the time went")).to_contain_text(re.compile("Encoding.*Prefill.*Writing.*in all"))
    assert page.locator("b, i, img[src=x]").count() == 0
    assert page.evaluate("[document.body, scroller].every((box) => box.scrollWidth <= 320)")

    reply, body = ask(page, "Sure?")
    assert [message["content"] for message in body["messages"][1:]] == [MARKUP, "Sure?"]
    expect(reply.locator(".facts")).to_contain_text(re.compile(r"· reused.*\d+ of them reused"))
    press(page, "Start over")
    assert ask(page, "Anew")[1]["messages"] == [{"role": "user", "content": "Anew"}]


def test_a_dropped_clip_shows_the_frames_that_the_model_saw(page, served, say):
    drop = """([bytes, type]) => {
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], "no extension"));
      const init = { dataTransfer: data, clipboardData: data, bubbles: true };
      document.body.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, init));
    }"""
    page.evaluate(drop, [list(clip(90, 30, "webm", "libvpx-vp9")), "drop"])
    page.evaluate(drop, [list(picture(1)), "paste"])
    say("Yes")
    reply, body = ask(page, "What?")
    video, image = post(served, "/v1/plan", body)["media"]
    assert (video["type"], image["type"], len(video["timestamps"])) == ("video", "image", 6)
    expect(reply.locator("canvas[width]")).to_have_count(6)
    urls = reply.locator("canvas").evaluate_all("(all) => all.map((canvas) => canvas.toDataURL())")
    shown = [number_of(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) for url in urls]
    assert shown == [round(time * 30) for time in video["timestamps"]]


def test_each_pdf_gets_its_own_pages(page, say):
    pick(page, "long.pdf", picture(2, "PDF", save_all=True, append_images=[draw_picture(3)]), "application/pdf")
    pick(page, "short.pdf", picture(4, "PDF"), "application/pdf")
    say("Yes")
    reply, _ = ask(page, "What?")
    expect(reply.locator(".seen")).to_have_text(
        [re.compile(r"long\.pdf2 pages.*p\. 2"), re.compile(r"short\.pdf1 page ")]
    )


def test_an_answer_streams_and_stopping_it_frees_the_server(page, served, say, monkeypatch):
    say("Partial" + "." * 900)
    scripted, steps, go_on = sampler.sample, iter(range(10_000)), threading.Event()

    def held(*arguments):
        if next(steps) == len("Partial"):
            go_on.wait(60)
        return scripted(*arguments)

    monkeypatch.setattr(sampler, "sample", held)
    enter(page, "Question", "Go")
    expect(page.locator(".answer")).to_have_text("Partial")
    press(page, "Stop")
    expect(ended(page)).to_contain_text("Stopped.")
    wait_until(lambda: not served.service.requests.open_requests)
    go_on.set()
    say("More")
    assert ask(page, "And?")[1]["messages"][1] == {"role": "assistant", "content": "Partial"}


def test_errors_name_their_cause_and_lose_nothing(page, say):
    held = []
    page.route("**/v1/plan", lambda route: held.append(route), times=1)
    pick(page, f"{MARKUP}.png", b"not a picture", "image/png")
    while not held:
        page.wait_for_timeout(10)
    enter(page, "Question", "Sent before the file is refused")
    held[0].continue_()
    expect(page.locator("#problem")).to_contain_text(f"{MARKUP}.png: not an image")
    expect(page.locator(".reply")).to_have_count(0)
    pick(page, "cut.pdf", b"%PDF-1.7", "application/pdf")
    expect(page.locator("#problem")).to_have_text(re.compile(r"^cut\.pdf(?!.*cut\.pdf).*PDF"))
    expect(page.locator(".chip")).to_have_count(0)
    reply, _ = ask(page, "x" * 9000)
    expect(reply.get_by_role("alert")).to_contain_text("8192")
    expect(page.get_by_label("Question")).to_have_value("x" * 9000)
    expect(page.get_by_label("Cost")).to_contain_text("too long")
    say("Yes")
    assert len(ask(page, "Shorter")[1]["messages"]) == 1


def test_the_copied_code_makes_the_same_request(page, served, tmp_path, monkeypatch, capsys):
    (tmp_path / AWKWARD).write_bytes(picture(5))
    pick(page, AWKWARD, picture(5))
    press(page, "Options")
    page.get_by_label("System prompt").fill(f"{AWKWARD}\n\t😀")
    page.get_by_label("Most tokens to write").fill("12")
    page.get_by_label("Most tokens for media").fill("6")
    reply, body = ask(page, AWKWARD)
    expect(reply.locator(".seen .warning")).to_contain_text("max_media_tokens")
    expect(reply).to_contain_text("cut off")

    prompts, generate = [], served.service.requests.generate

    def recorded(chat, *rest, **options):
        prompts.append((chat.messages, chat.mm_processor_kwargs))
        return generate(chat, *rest, **options)

    monkeypatch.setattr(served.service.requests, "generate", recorded)
    by_curl = run_both(page, reply, tmp_path, monkeypatch)
    assert prompts == [(body["messages"], {"max_media_tokens": 6})] * 2
    assert capsys.readouterr().out == by_curl["choices"][0]["message"]["content"] + "\n"


@pytest.mark.long
def test_a_speech_model_transcribes(tab, tmp_path, monkeypatch, capsys):
    speaking.Ear().install(monkeypatch)
    sound, text = wav(speaking.tones([(0.5, 2), (3, 4.5)])), "Tone 0. Tone 1."
    (tmp_path / AWKWARD).write_bytes(sound)
    with serving(speaking.MODEL) as served:
        tab.goto(served.url)
        pick(tab, AWKWARD, sound)
        press(tab, "Transcribe")
        expect(ended(tab).locator(".answer")).to_have_text(text)
        assert run_both(tab, ended(tab), tmp_path, monkeypatch)["text"] == text
        assert capsys.readouterr().out == text + "\n"


@pytest.mark.long
def test_a_webm_of_sound_alone_is_sent_as_a_recording(tab, tmp_path):
    with serving(tiny.build("qwen2_5_omni", tmp_path)) as served:
        tab.goto(served.url)
        pick(tab, "memo.webm", recording(tones(1, 48_000), 48_000, "webm", "libopus"), "video/webm")
        expect(tab.locator(".chip")).to_contain_text("recording")
        press(tab, "Options")
        tab.get_by_label("Most tokens to write").fill("2")
        expect(ask(tab, "What?")[0].locator(".seen")).to_contain_text("1.0 s of sound")


@pytest.mark.long
def test_an_embedding_model_says_what_it_cannot_do(tab, tmp_path):
    with serving(tiny.build("clip", tmp_path)) as served:
        tab.goto(served.url)
        expect(tab.get_by_role("main")).to_contain_text("cannot chat")
        expect(tab.get_by_label("Question")).to_be_hidden()

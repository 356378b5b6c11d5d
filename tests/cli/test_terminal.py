"""Help, stdin, JSON, documents and progress on the command line."""

import contextlib
import io
import json
import logging
import os
import re
import sys

import pytest
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.cli import stdin
from mirada.cli.commands import ask
from mirada.cli.flags import schema_from
from mirada.cli.main import COMMANDS, run
from mirada.cli.picture import draw_picture
from mirada.cli.question import read_question
from mirada.core.config.limits import DEFAULT_LIMITS, Limits
from mirada.core.errors import MiradaError
from mirada.engine.request import Request
from tests.samples.documents import coloured, filled, pdf
from tests.support.prompting import tiny_folder


@pytest.fixture
def mirada(capsys, tmp_path_factory):
    def call(*arguments, model=True):
        flags = ["--model", tiny_folder("qwen2_vl", tmp_path_factory), "--threads", 1] if model else []
        capsys.readouterr()
        return run(list(map(str, [*arguments, *flags]))), *capsys.readouterr()

    return call


@pytest.fixture
def pipe(monkeypatch):
    """With None, nothing ever comes."""
    with contextlib.ExitStack() as stack:

        def feed(data):
            reader, writer = (stack.enter_context(os.fdopen(*end)) for end in zip(os.pipe(), ("r", "wb"), strict=True))
            if data is not None:
                writer.write(data)
                writer.close()
            monkeypatch.setattr(sys, "stdin", reader)

        yield feed


def parts(question, *files, limits=DEFAULT_LIMITS):
    content = read_question(question, files, None, limits, {}).messages[0]["content"]
    return [(part["type"], part[part["type"]]) for part in content]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples_and_wraps(mirada, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, err = mirada(*command.split(), "--help", model=False)
    assert (status, err) == (0, "") and re.search(rf"Examples?:\s+mirada {command}", out)
    assert max(len(line) for line in out.splitlines() if "mirada " not in line) < 80


def test_stdin_is_text_or_media_by_its_content(pipe):
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    png, text = file.getvalue(), [("text", "Añil\nand more\n\nWhat?")]
    for files in ([], ["-"]):
        for data, expected in (
            ("Añil\nand more\n".encode(), text),
            ("Añil\r\nand more\r\n".encode("utf-16"), text),
            (png, [("image", png), ("text", "What?")]),
            (coloured(), [("file", coloured()), ("text", "What?")]),
        ):
            pipe(data)
            assert parts("What?", *files) == expected
    pipe(b"BM, or P1?\n")
    assert parts("-") == [("text", "BM, or P1?")]


def test_stdin_that_has_nothing_or_too_much(pipe, monkeypatch, capsys):
    monkeypatch.setattr(stdin, "WAIT_SECONDS", 0.01)
    for data in (b"", None):
        pipe(data)
        assert parts("What?") == [("text", "What?")]
        assert ("nothing came on stdin" in capsys.readouterr().err) == (data is None)
    for data, arguments, words in (
        (b"", ["What?", "-"], "stdin is empty"),
        (b"a", ["-", "-"], "only once"),
        (b"\xff\0", ["-"], "not text"),
        (b"\xff\0", ["What?", "-"], "'stdin': not an image"),
        (b"a" * 11, ["What?"], "media_limits.bytes"),
    ):
        pipe(data)
        with pytest.raises(MiradaError, match=words):
            parts(*arguments, limits=Limits(bytes=10))


def test_a_piped_document_as_json_with_timings(mirada, pipe, tmp_path_factory):
    content = [{"type": "file", "file": coloured(), "pages": "3,1", "dpi": 100}, "What?"]
    with LLM(tiny_folder("qwen2_vl", tmp_path_factory), threads=1) as llm:
        [expected] = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=9))
    pipe(coloured())
    flags = "--pages", "3,1", "--dpi", 100, "--max-tokens", 9, "--json", "--timings"
    status, out, err = mirada("ask", "What?", "-", *flags)
    record = json.loads(out)
    assert (status, out.count("\n"), record["text"]) == (0, 1, expected.outputs[0].text.removeprefix(" "))
    assert record["media"] == expected.media and record["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    assert re.search(rf"encoder_forward_time +{record['timings']['encoder_forward_time']:.3f} s", err)
    assert "Encoding" not in err and "\x1b" not in err


def test_plan_names_each_page_and_a_locked_file(mirada, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.pdf").write_bytes(coloured())
    (tmp_path / "locked.pdf").write_bytes(pdf([filled((0, 0, 0))], passwords=("user", "owner")))
    draw_picture().save("b.png")
    out = mirada("plan", "What?", "a.pdf", "b.png", "--pages", "2-")[1]
    assert [line.split(",")[0] for line in out.splitlines()[:3]] == ["a.pdf: page 2", "a.pdf: page 3", "b.png: image"]
    for command in ("ask", "plan"):
        assert mirada(command, "?", "locked.pdf") == (1, "", "mirada: 'locked.pdf': the PDF needs a password to open\n")
        assert "'a.pdf': pages must be within" in mirada(command, "?", "a.pdf", "--pages", 4)[2]
        assert "--pages is for a PDF" in mirada(command, "?", "b.png", "--pages", 1)[2]


def test_a_schema_shapes_the_answer_or_the_command_fails(mirada, tmp_path):
    schema = {"enum": [{"colour": "red"}, {"colour": "blue"}]}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema), "utf-16")
    assert schema_from(str(path)) == schema_from(json.dumps(schema)) == schema
    status, out, _ = mirada("ask", "Which?", "--schema", path)
    assert status == 0 and json.loads(out) in schema["enum"]
    status, _, err = mirada("ask", "Which?", "--schema", path, "--max-tokens", 2)
    assert status == 1 and "cut before its JSON" in err
    for given, words in (("{", "not valid JSON"), ("[]", "a JSON object"), (str(tmp_path), "nor a readable file")):
        with pytest.raises(MiradaError, match=words):
            schema_from(given)


def test_a_terminal_sees_the_units_being_encoded(mirada, monkeypatch, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(coloured())
    counts, encoded = [], Request.encoder_progress
    monkeypatch.setattr(Request, "encoder_progress", lambda *given: counts.append(encoded(*given)) or counts[-1])
    monkeypatch.setattr(ask, "_POLL_SECONDS", 0.0001)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    status, out, err = mirada("ask", "What?", path, "--dpi", 600, "--max-tokens", 1)
    shown = list(filter(None, counts))
    assert status == 0 and "/3 units" in err and "units" not in out
    assert shown == sorted(shown) and {total for _, total in shown} == {3} and len(set(shown)) > 1


def test_start_up_says_what_runs(caplog, tmp_path_factory):
    with caplog.at_level(logging.INFO, "mirada"):
        LLM(tiny_folder("qwen2_vl", tmp_path_factory), threads=1, device="cpu", dtype="float32").close()
    _, device, memory = caplog.messages[-3:]
    assert re.fullmatch(r"Device: cpu; .*(kernels|operations).*float32.*", device)
    assert re.fullmatch(r"Memory: [\d.]+ of [\d.]+ GiB in use; KV cache for \d+ tokens", memory)

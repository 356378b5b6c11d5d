"""`mirada ask` inside a shell's `while read` loop."""

import json
import os

from mirada.cli.main import run
from mirada.cli.question import read_question
from mirada.core.config.limits import DEFAULT_LIMITS
from tests.support.batching import pictures


def asked(*files):
    return read_question("What?", files, None, DEFAULT_LIMITS, {}).messages[0]["content"][-1]["text"]


def test_a_list_that_a_loop_is_reading_is_left_to_it(tmp_path, monkeypatch):
    (tmp_path / "list").write_text("a\nb\n")
    with (tmp_path / "list").open() as file:
        monkeypatch.setattr("sys.stdin", file)
        os.read(file.fileno(), 2)
        assert asked() == "What?"
        assert asked("-") == "b\n\nWhat?"


def test_piped_text_beside_files_is_pointed_out(tmp_path, monkeypatch, capsys):
    reading, writing = os.pipe()
    os.write(writing, b"b.png\n")
    os.close(writing)
    with os.fdopen(reading) as file:
        monkeypatch.setattr("sys.stdin", file)
        assert asked(str(pictures(tmp_path, 1) / "00000.png")) == "b.png\n\nWhat?"
    assert "</dev/null" in capsys.readouterr().err


def test_a_silent_pipe_is_among_the_answers_warnings(tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr("mirada.cli.stdin.WAIT_SECONDS", 0)
    reading, writing = os.pipe()
    with os.fdopen(reading) as file, os.fdopen(writing, "w"):
        monkeypatch.setattr("sys.stdin", file)
        assert run(["ask", "Hi", "--model", str(tiny_llama), "--max-tokens", "1", "--json"]) == 0
    assert "nothing came on stdin" in json.loads(capsys.readouterr().out)["warnings"][0]

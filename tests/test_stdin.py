"""`mirada ask` inside a shell's `while read` loop."""

import os

from mirada.cli.question import read_question
from mirada.core.limits import DEFAULT_LIMITS
from tests.batching import pictures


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

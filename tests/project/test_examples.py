"""The short examples, run in this process on tiny models."""

import json
import re
import runpy
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

from mirada import LLM, SamplingParams
from mirada.cli.picture import draw_picture
from tests.samples import speaking
from tests.samples.clips import clip
from tests.samples.documents import coloured
from tests.support.prompting import tiny_folder


@pytest.fixture
def model(tmp_path_factory):
    return lambda name: tiny_folder(name, tmp_path_factory)


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        capsys.readouterr()
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


def test_caption_folder(example, model):
    expected = set()
    with LLM(model("qwen2_vl"), threads=1) as llm:
        for name, turn in (("a.png", 0), ("b.PNG", 90)):
            draw_picture().resize((90, 60)).rotate(turn).save(name)
            content = [{"type": "image", "image": name}, "Describe this picture in one sentence."]
            [output] = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=60))
            expected.add(f"{name}\t{' '.join(output.outputs[0].text.split())}")
    Path("broken.jpg").write_text("no picture")
    out, err = example("caption_folder", ".", "--model", model("qwen2_vl"))
    assert set(out.splitlines()) == expected and "Skipped broken.jpg" in err


def test_document_to_json(example, model):
    Path("invoice.pdf").write_bytes(coloured())
    record = json.loads(example("document_to_json", "invoice.pdf", "--pages", "2-", "--model", model("qwen2_vl")).out)
    assert list(record) == ["pages", "seller", "date", "total"] and record["pages"] == [2, 3]
    assert float(record["total"]) >= 0 and re.fullmatch(r"\d{4}-\d\d-\d\d", record["date"])


def test_ask_video(example, model):
    Path("clip.mp4").write_bytes(clip(40, fps=10))
    out, _ = example("ask_video", "clip.mp4", "What happens?", "--tokens", 20, "--model", model("qwen2_vl"))
    seen = re.match(r"Frames at 0\.0, [\d., ]+ s: (\d+) tokens\.\n.", out, re.DOTALL)
    assert seen and 0 < int(seen[1]) <= 20, out


def test_screenshot_loop(example, model):
    names = [f"{number}.png" for number in range(4)]
    for number, name in enumerate(names):
        draw_picture(number).resize((200, 50)).save(name)
    out, _ = example("screenshot_loop", "the door", *names, "--model", model("qwen3_vl"))
    rows = [json.loads(line) for line in out.splitlines()]
    assert [row["encoded"] for row in rows] == [[1], [0, 1], [0, 0, 1], [0, 0, 1]]
    assert any(any(row["box"]) for row in rows)
    for row in rows:  # Qwen3-VL's boxes are in thousandths
        assert np.allclose(row["box"], np.array(row["model_box"]) / 1000 * [200, 50, 200, 50], atol=0.5)


def test_transcribe(example, monkeypatch):
    speaking.Ear().install(monkeypatch)
    with wave.open("talk.wav", "wb") as file:
        file.setparams((1, 2, speaking.RATE, 0, "NONE", ""))
        file.writeframes((speaking.tones([(0, 1), (2, 3)]) * 32767).astype(np.int16).tobytes())
    out, _ = example("transcribe", "talk.wav", "--model", speaking.MODEL)
    assert out.splitlines() == ["3.5 s, in the language de", "[0.0 to 1.0] Tone 0.", "[2.0 to 3.0] Tone 1."]

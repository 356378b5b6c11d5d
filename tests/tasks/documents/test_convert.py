"""`LLM.convert` and `mirada convert`, on a tiny model. Most tests script its answers by the colour of the page."""

import functools
import io
import json
import random
import shutil
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image, ImageDraw, ImageFont

from mirada import LLM, CompletionOutput, RequestError
from mirada.cli.main import run
from mirada.core.errors import EngineStoppedError
from mirada.core.media import Size
from mirada.runner import sampler
from mirada.tasks.documents import converter
from mirada.tasks.documents.orientation import guess_orientations
from tests.samples.documents import filled, page, pdf, tiff

FONT = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"


def marked(*numbers):
    """A PDF whose pages have these numbers as the red of their corners."""
    return pdf([page(f"{number / 255} 0 0 rg 0 38 10 10 re f") for number in numbers])


def scan(number):
    picture = Image.new("RGB", (60, 80), "white")
    picture.paste((number, 0, 0), (0, 0, 20, 20))
    return picture


@functools.cache
def typeset():
    """Prose, with a black square in the top left corner."""
    picture = Image.new("RGB", (900, 700), "white")
    picture.paste((0, 0, 0), (0, 0, 20, 20))
    text = textwrap.fill(" ".join(textwrap.TextWrapper.__doc__.split())[:900], 70)
    ImageDraw.Draw(picture).multiline_text((60, 60), text, "black", ImageFont.load_default(22), spacing=10)
    return picture


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    with LLM(tiny_smolvlm, threads=1) as llm:
        yield llm


@pytest.fixture
def script(monkeypatch):
    """`say` gets the page's mark. `endings` has the finish reason, or an exception, for some marks."""
    script = SimpleNamespace(asked=[], params=[], endings={}, say=lambda mark: f"Page {mark}", logprob=lambda mark: 0)

    class Scripted(converter.AsyncRequest):
        async def start(self, chat):
            mark = chat.messages[0]["content"][0]["image"].getpixel((2, 2))[0]
            ending = script.endings.get(mark, "stop")
            if isinstance(ending, Exception):
                raise ending
            script.asked.append(mark)
            script.params.append(self._task.params)
            output = self._task.aborted_output("")
            output.outputs = [CompletionOutput(0, script.say(mark), [1], script.logprob(mark), finish_reason=ending)]
            self.outputs.put(output)

    monkeypatch.setattr(converter, "AsyncRequest", Scripted)
    return script


@pytest.fixture
def convert(llm, script, tmp_path, monkeypatch, capsys):
    """Runs the command on the shared engine. Gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mirada.cli.commands.convert_run.Engine", lambda *_, **__: llm.engine)
    monkeypatch.setattr(llm.engine, "close", lambda: None)
    Path("in/deep").mkdir(parents=True)

    def call(*arguments):
        script.asked.clear()
        return run(["convert", *arguments]), *capsys.readouterr()

    return call


def outputs(folder="out"):
    files = [path for path in Path(folder).rglob("[!.]*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_the_engine_gets_the_page_and_the_familys_prompt(llm):
    picture = typeset().resize((40, 80))
    content = [{"type": "image", "image": picture}, llm.engine.layout.document_prompt]
    params = llm.get_default_sampling_params().clone(temperature=0, max_tokens=12)
    [reply] = llm.chat([{"role": "user", "content": content}], params)
    conversion = llm.convert(picture, max_tokens=12)
    assert conversion.pages[0].answer == reply.outputs[0].text
    assert conversion.warnings == ["page 1 is incomplete: the answer was cut at 12 tokens, by max_tokens"]
    assert not conversion.complete
    assert "**Page 1 is incomplete:**" in conversion.text


def test_a_loop_is_named_and_kept_once(llm, monkeypatch):
    monkeypatch.setitem(converter.LOOP, "min_pattern_size", 8)
    tokens = iter(llm.get_tokenizer().encode("Start. " + "Again. " * 99, add_special_tokens=False))
    real = sampler.sample

    def sample(ops, logits, draws):
        logits[:, next(tokens)] += 1000
        return real(ops, logits, draws)

    monkeypatch.setattr(sampler, "sample", sample)
    text = llm.convert(scan(1)).text
    assert text == "Start. Again\n\n> **Page 1 is incomplete:** the model kept repeating itself\n"


def test_pages_come_in_order_from_every_kind_of_input(llm, script):
    numbers = random.Random(0).sample(range(200), 40)
    many, stack, single = llm.convert([marked(*numbers), tiff([scan(7), scan(5)]), scan(9)])
    assert many.text == "\n".join(f"Page {number}\n" for number in numbers)
    assert (stack.text, single.text) == ("Page 7\n\nPage 5\n", "Page 9\n")
    pages = json.loads(llm.convert(marked(4, 5, 6), pages="3,1", format="json").text)["pages"]
    assert [(one["page"], one["blocks"][0]["text"]) for one in pages] == [(3, "Page 6"), (1, "Page 4")]


def test_a_folder_gives_a_list(llm, script, tmp_path, caplog):
    (tmp_path / "deep").mkdir()
    with pytest.raises(RequestError, match="has no PDFs or pictures"):
        llm.convert(tmp_path)
    scan(2).save(tmp_path / "deep/b.png")
    assert [one.text for one in llm.convert(tmp_path)] == ["Page 2\n"]
    for name in ("a.PDF", ".hidden.pdf", "notes.docx"):
        (tmp_path / name).write_bytes(marked(1))
    found = [(one.path, one.text) for one in llm.convert([str(tmp_path), scan(3)])]
    assert found == [(tmp_path / "a.PDF", "Page 1\n"), (tmp_path / "deep/b.png", "Page 2\n"), (None, "Page 3\n")]
    assert "left out 1 files" in caplog.text
    (tmp_path / "c.pdf").write_bytes(b"%PDF-1.7")
    with pytest.raises(RequestError, match=r"c\.pdf.*damaged"):
        llm.convert(tmp_path)


def test_a_warning_about_a_whole_file_comes_once(llm, convert):
    Path("a.pdf").write_bytes(marked(1, 2, 3) + b"% /UserUnit 2\n")
    [warning] = llm.convert("a.pdf").warnings
    assert warning.startswith("the PDF enlarges")
    assert convert("a.pdf", "--pages", "2-3")[2].count(warning) == 1
    assert convert("a.pdf", "--output", "a.json")[2].count(warning) == 1
    written = Path("a.json").read_text()
    assert (written.count(warning), json.loads(written)["warnings"]) == (1, [warning])


def test_a_text_layer_has_no_say_in_the_way_up(llm, script, monkeypatch):
    script.say = lambda mark: f"Page {mark} " + "word " * 200
    script.logprob = lambda mark: 0 if mark < 128 else -1
    plain = llm.convert(typeset().rotate(180))
    monkeypatch.setattr(converter.Document, "text_layer", lambda *_: "misread " * 999)
    layered = llm.convert(typeset().rotate(180))
    assert (layered.pages[0].rotation, layered.text) == (180, plain.text)


def test_bad_input_is_refused_before_any_page_runs(llm, script, tiny_llama):
    with pytest.raises(RequestError, match="document 1: the PDF is damaged"):
        llm.convert([marked(1), b"%PDF-1.7 and no more"])
    for name, value in [("format", "docx"), ("dpi", 0), ("max_tokens", 0), ("pages", "9"), ("prompt", 5)]:
        with pytest.raises(RequestError, match=name):
            llm.convert(marked(1), **{name: value})
    assert not script.asked
    with LLM(tiny_llama) as blind, pytest.raises(RequestError, match="cannot convert documents"):
        blind.convert(marked(1))


def test_a_blank_page_costs_nothing_and_an_oversized_one_fails_alone(llm, script):
    conversion = llm.convert(pdf([filled((255, 255, 255)), page(size=(14400, 14400)), page("0 38 10 10 re f")]))
    assert script.asked == [0]
    assert [bool(one.error) for one in conversion.pages] == [False, True, False]
    assert "media_limits.pixels" in conversion.pages[1].error


def test_the_text_layer_is_the_prediction_and_shows_what_was_skipped(llm, script):
    line = "Some forty letters stand in this one line of text"
    document = pdf([page(f"BT /F 8 Tf 20 90 Td 10 TL {f'({line}) Tj T* ' * 8} ET", (300, 100), FONT)])
    assert "the PDF's own text has 320" in llm.convert(document).pages[0].error
    assert script.params[0].prediction.split() == line.split() * 8
    cropped = llm.convert(document.replace(b"[0 0 300 100]", b"[0 87 300 99]"))
    assert cropped.complete
    assert "may be hidden" in cropped.warnings[0]
    script.say = lambda mark: f"{line} " * 8
    assert llm.convert(document).complete


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_a_rotated_scan_is_turned_upright(llm, script, rotation):
    script.say = lambda mark: "word " * 200
    script.logprob = lambda mark: 0 if mark < 128 else -1
    [converted] = llm.convert(typeset().rotate(-rotation, expand=True)).pages
    assert converted.rotation == rotation
    assert len(script.asked) == (2 if rotation == 180 else 1)


def test_the_model_overrules_a_wrong_guess_of_the_way_up(llm, script):
    picture = typeset().rotate(180)
    picture.paste((7, 0, 0), (0, 0, 20, 20))
    assert guess_orientations(picture).rotations == (0, 180)
    script.say = lambda mark: "word " * 200
    script.logprob = lambda mark: 0 if mark == 7 else -1
    [converted] = llm.convert(picture).pages
    assert (converted.rotation, converted.warnings, script.asked) == (0, [], [7])
    script.say = lambda mark: "Powered by"
    [converted] = llm.convert(picture).pages
    assert converted.rotation == 0
    assert "which way is up" in converted.warnings[0]


def test_us_letter_needs_no_more_tiles_than_a4(llm, monkeypatch):
    layout = llm.engine.layout
    monkeypatch.setattr(
        layout, "default_options", layout.override(layout.default_options, {"size": {"longest_edge": 96}})
    )
    assert layout.page_size(Size(1240, 1754)) == (1240, 1754)
    for size in Size(1275, 1650), Size(1650, 1275):
        probe = SimpleNamespace(size=layout.page_size(size), warnings=())
        assert layout.plan_image(probe, layout.default_options).units == 13
        assert min(probe.size) == 1275


def test_one_document_goes_to_stdout_and_a_cut_page_to_the_status(convert, script):
    Path("a.pdf").write_bytes(marked(1, 2, 3))
    assert convert("a.pdf")[:2] == (0, "Page 1\n\nPage 2\n\nPage 3\n")
    script.endings[2] = "length"
    status, out, err = convert("a.pdf")
    assert status == 1
    assert out.startswith("Page 1\n\nPage 2\n\n> **Page 2 is incomplete:** the answer was cut")
    assert out.endswith("Page 3\n")
    assert err.splitlines()[-1] == "mirada: incomplete: 'a.pdf' page 2"


def test_a_folder_resumes_and_follows_its_files(convert, script):
    Path("in/a.pdf").write_bytes(marked(1, 2, 3))
    Path("in/deep/b.tif").write_bytes(tiff([scan(4), scan(5)]))
    Path("in/film.mp4").write_bytes(b"not for this job")
    script.endings[2] = "length"
    assert convert("in", "--output", "out")[0] == 1
    assert "Page 2 is incomplete" in outputs()["a.md"]
    script.endings.clear()
    assert (convert("in", "--output", "out")[0], script.asked) == (0, [2])
    assert outputs() == {"a.md": "Page 1\n\nPage 2\n\nPage 3\n", "deep/b.md": "Page 4\n\nPage 5\n"}

    Path("out/deep/b.md").unlink()
    assert (convert("in", "--output", "out", "--format", "html")[0], script.asked) == (0, [])
    Path("in/a.pdf").write_bytes(marked(8))
    assert (convert("in", "--output", "out")[0], script.asked) == (0, [8])
    assert outputs()["a.md"] == "Page 8\n"
    assert outputs()["deep/b.md"] == "Page 4\n\nPage 5\n"
    assert "was made with the dpi" in convert("in", "--output", "out", "--dpi", "90")[2]


def test_one_file_resumes_after_a_stop_and_leaves_nothing_else(convert, script, monkeypatch):
    monkeypatch.setattr(converter, "CPU_PAGES_AT_ONCE", 1)
    Path("a.pdf").write_bytes(marked(1, 2, 3))
    script.endings[3] = EngineStoppedError("the engine has stopped")
    assert convert("a.pdf", "--output", "out/a.json")[0] == 1
    assert outputs() == {}
    script.endings.clear()
    assert (convert("a.pdf", "--output", "out/a.json")[0], script.asked) == (0, [3])
    assert len(json.loads(outputs()["a.json"])["pages"]) == 3
    assert "exists" in convert("a.pdf", "--output", "out/a.json")[2]
    assert [path.name for path in Path("out").iterdir()] == ["a.json"]


def test_outputs_never_share_a_file_and_a_broken_input_fails_alone(convert):
    for number, name in enumerate(["a.png", "A.png", "a.bmp", "a.bmp.png", "b.png"]):
        scan(number).save(f"in/{name}")
    Path("in/c.pdf").write_bytes(b"%PDF-1.7")
    Path("in/d.png").write_bytes(b"")
    status, _, err = convert("in", "--output", "out")
    assert status == 1
    assert all(f"'{name}' was not converted" in err.splitlines()[-1] for name in ("c.pdf", "d.png"))
    assert sorted(outputs().values()) == [f"Page {number}\n" for number in range(5)]
    assert len({name.casefold() for name in outputs()}) == 5
    assert outputs()["b.md"] == "Page 4\n"


def test_a_users_file_is_never_replaced_unasked(convert, script):
    Path("in/a.pdf").write_bytes(marked(1, 2))
    Path("out").mkdir()
    Path("out/a.md").write_text("Mine")
    status, _, err = convert("in", "--output", "out")
    assert (status, script.asked, outputs()) == (1, [], {"a.md": "Mine"})
    assert "--overwrite" in err
    assert convert("in", "--output", "out", "--overwrite")[0] == 0

    shutil.copytree("in", "other")
    assert "exists" in convert("other", "--output", "out")[2]
    assert "exists" in convert("in", "--output", "out", "--pages", "1")[2]
    Path("out/a.md").write_text("Corrected")
    assert convert("in", "--output", "out")[0] == 0
    Path("in/a.pdf").write_bytes(marked(3))
    status, _, err = convert("in", "--output", "out")
    assert (status, outputs()) == (1, {"a.md": "Corrected"})
    assert "was edited" in err
    assert (convert("in", "--output", "out", "--overwrite")[0], outputs()) == (0, {"a.md": "Page 3\n"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in", "--output FOLDER"),
        ("missing.pdf", "missing.pdf"),
        ("in --output one.md", "need a folder"),
        ("in/a.png --output a.md --format json", "is named as markdown"),
        ("in/a.png --output in/b.png", "cannot write"),
        ("in/deep --output out", "no PDFs or pictures"),
    ],
)
def test_a_bad_command_gets_one_line(convert, script, arguments, message):
    scan(1).save("in/a.png")
    scan(2).save("in/b.png")
    status, out, err = convert(*arguments.split())
    assert (status, out, len(err.splitlines()), script.asked) == (1, "", 1, [])
    assert message in err


@pytest.mark.long
def test_granite_docling_reads_a_scan_that_lies_sideways():
    file = io.BytesIO()
    sheet = Image.new("RGB", (1240, 1754), "white")
    sheet.paste(typeset().crop((30, 30, 900, 700)), (150, 150))
    sheet.rotate(90, expand=True).save(file, "JPEG")
    with LLM("ibm-granite/granite-docling-258M") as llm:
        conversion = llm.convert(file.getvalue())
    assert (conversion.warnings, conversion.pages[0].rotation) == ([], 270)
    assert "Object for wrapping" in conversion.text

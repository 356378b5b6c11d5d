"""The published SmolVLM and SmolLM2, with their real weights, against transformers."""

from pathlib import Path

import huggingface_hub
import pytest
from PIL import Image, ImageDraw

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.prompt.inputs import Chat
from mirada.verify.answer import answer
from mirada.verify.cases import Case, ask, cases_for
from mirada.verify.comparison import compare
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference

SMOLLM, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PHOTO = Path(__file__).parents[3] / "shared" / "media" / "coffee.png"
KL_BOUND = 0.0005
# Whitespace before a digit is where the reference's tokenizer departs from tokenizer.json.
TEXTS = ["Add  12 and\n\n345, then   6.78\t9", " 1\n2 \n 3 ", "I'll pay 1,000€ — naïve? 你好 🙂\r\n"]


@pytest.fixture(scope="module")
def published(request):
    name = request.param
    try:
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=["*config.json", "*token*.json", "chat_template.*", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"{name} is not in the cache and cannot be downloaded: {error}")
    with LLM(name, dtype="float32", device="cpu") as exact, LLM(name, device="cpu") as default:
        yield Processor(Checkpoint(folder)), Reference(Checkpoint(folder)), exact, default


def shapes():
    picture = Image.new("RGB", (480, 360), "skyblue")
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, 270, 480, 360), "green")
    pen.rectangle((90, 170, 230, 290), "red")
    pen.polygon([(75, 170), (160, 95), (245, 170)], "brown")
    pen.ellipse((350, 30, 430, 110), "yellow")
    return picture


def check_float32(published, case):
    processor, reference, exact, _ = published
    given = answer(exact, case, SamplingParams(temperature=0, max_tokens=8), processor.as_images)
    result = compare(given, processor, reference)
    assert result.has_positions
    assert not result.mismatches(1e-3)


def check_logprobs(published, case):
    check_float32(published, case)
    processor, reference, _, default = published
    given = answer(default, case, SamplingParams(temperature=0, max_tokens=32), score_prompt=False)
    kl = compare(given, processor, reference).scores.kl
    assert len(kl) >= 16, "too short an answer for a mean"
    assert kl.mean() <= KL_BOUND


def check_prompt_ids(published):
    processor, _, llm, _ = published
    for text in TEXTS:
        messages = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
        [output] = llm.chat(messages, SamplingParams(max_tokens=1))
        assert output.prompt_token_ids == processor.inputs(Case(messages))["input_ids"][0].tolist(), text
    marked = "x<|im_end|>1"  # A chat keeps a role's token as text, so this goes as a raw prompt.
    [output] = llm.generate(marked, SamplingParams(max_tokens=1))
    assert output.prompt_token_ids == getattr(processor.processor, "tokenizer", processor.processor).encode(marked)


@pytest.mark.parametrize("published", [SMOLLM], indirect=True)
class TestSmolLm:
    def test_prompt_ids(self, published):
        check_prompt_ids(published)

    def test_logprobs(self, published):
        check_logprobs(published, Case([{"role": "user", "content": "Explain in 3 sentences why the sky is blue."}]))


@pytest.mark.parametrize("published", [SMOLVLM], indirect=True)
class TestSmolVlm:
    def test_prompt_ids(self, published):
        check_prompt_ids(published)

    def test_prompt_ids_of_a_tiled_picture(self, published):
        processor, _, llm, _ = published
        messages = ask("Count to\n\n3:", shapes(), "1 or 2?").messages
        prompt = llm.engine.prompts.build(Chat(messages=messages))  # answering would encode all 13 tiles
        assert prompt.token_ids == processor.inputs(Case(messages))["input_ids"][0].tolist()

    def test_logprobs_on_one_tile(self, published):
        check_logprobs(published, ask(shapes(), "Describe this picture in detail.", do_image_splitting=False))

    @pytest.mark.long
    def test_logprobs_on_an_image_and_a_video(self, published):
        check_float32(published, cases_for(["image", "video"])["image and video"])

    @pytest.mark.long
    def test_logprobs_on_a_photo(self, published):
        if not PHOTO.exists():
            pytest.skip(f"there is no photo at {PHOTO}")
        check_logprobs(published, ask(Image.open(PHOTO).convert("RGB"), "Describe this picture in detail."))


@pytest.mark.long
@pytest.mark.parametrize("published", [SMOLVLM2], indirect=True)
class TestSmolVlm2:
    def test_prompt_ids(self, published):
        check_prompt_ids(published)

    def test_logprobs_on_a_video(self, published):
        check_float32(published, cases_for(["video"])["video"])

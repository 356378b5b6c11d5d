"""Families from other packages: the example of docs/adding-a-model.md, found through its own entry point."""

import importlib.metadata
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mirada import LLM, MiradaError, SamplingParams
from mirada.core.media import Size
from mirada.families.qwen2_5_vl.model import Qwen25Vl
from mirada.families.registry import Family, families
from mirada.layers.model import Model
from mirada.media.dummy import dummy_image, dummy_video
from tests import tiny
from tests.tiny.shared import CHATML, CHATML_TOKENS, byte_tokenizer, randomise, template, text_config

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "llava_plugin"
PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=5, allowed_token_ids=list(range(256)))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves what an installer would: a folder of metadata on the path."""

    def add(**entry_points):
        metadata = tmp_path / "site" / "plugin-1.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
        lines = [f"{name} = {target}" for name, target in entry_points.items()]
        (metadata / "entry_points.txt").write_text("\n".join(["[mirada.families]", *lines]))
        monkeypatch.syspath_prepend(metadata.parent)
        monkeypatch.syspath_prepend(EXAMPLE)

    return add


def tiny_llava(folder):
    tokenizer = byte_tokenizer([*CHATML_TOKENS, "<image>"], eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tower = {"hidden_size": 36, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 3}
    config = transformers.LlavaConfig(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config={"model_type": "clip_vision_model", "image_size": 28, "patch_size": 7, **tower},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    randomise(model, seed=0)
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28}),
        tokenizer,
        patch_size=7,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template(*CHATML, image="<image>"),
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def test_the_example_family_equals_the_reference(tmp_path, install):
    model, processor = tiny_llava(tmp_path / "llava")
    with pytest.raises(MiradaError, match="unsupported architecture"):
        LLM(tmp_path / "llava", model_impl="native")
    install(**tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]["mirada.families"])

    pictures = [Image.fromarray(dummy_image(size, seed)) for seed, size in enumerate([Size(91, 40), Size(33, 50)])]
    content = [*({"type": "image", "image": picture} for picture in pictures), {"type": "text", "text": "Compare."}]
    messages = [{"role": "user", "content": content}]
    with LLM(tmp_path / "llava", dtype="float32") as llm:
        [output] = llm.chat(messages, PARAMS)
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    answer = output.outputs[0]
    ids = torch.tensor([output.prompt_token_ids + answer.token_ids[:-1]])
    expected = model(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0, -len(answer.token_ids) :]
    for entry, row in zip(answer.logprobs, expected.log_softmax(dim=1), strict=True):
        assert [value.logprob for value in entry.values()] == pytest.approx(row[list(entry)].tolist(), abs=1e-3)


def test_the_guide_quotes_the_example():
    source = "".join(path.read_text() for path in [EXAMPLE / "pyproject.toml", *EXAMPLE.glob("mirada_llava/*.py")])
    lines = {line.strip() for line in source.splitlines()}
    quotes = re.findall(r"```(?:python|toml)\n(.*?)```", (ROOT / "docs" / "adding-a-model.md").read_text(), re.DOTALL)
    assert len(quotes) >= 3
    assert {line.strip() for quote in quotes for line in quote.splitlines()} <= lines


def test_the_example_pins_this_version():
    ours, example = (tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT, EXAMPLE))
    assert example["dependencies"] == [f"{ours['name']}=={importlib.metadata.version(ours['name'])}"]


def test_a_broken_plugin_is_named_and_harms_no_other(install, caplog):
    before = families()
    install(missing="no_such_package:FAMILY", wrong="math:pi")
    assert families() == before
    assert "missing" in caplog.text and "math:pi is not a Family" in caplog.text


class Wrapped(Model):
    """Shows only what the runner is meant to use, as a compiled or sharded model would."""

    def __init__(self, loader, layout):
        model = Qwen25Vl(loader, layout)
        self.decoder, self.encode, self.rows_of = model.decoder, model.encode, model.rows_of


WRAPPED = Family("Wrapped", "mirada.families.qwen2_5_vl.layout:Qwen25VlLayout", f"{__name__}:Wrapped")


def test_positions_survive_wrapping_the_model(tmp_path, install):
    install(wrapped=f"{__name__}:WRAPPED")
    folder = tiny.build("qwen2_5_vl", tmp_path / "model")

    def logprobs(fps, **settings):
        video = dummy_video(Size(56, 56), 8, fps)
        prompt = {"prompt": "<|vision_start|><|video_pad|><|vision_end|>Well?", "multi_modal_data": {"video": video}}
        with LLM(folder, **settings) as llm:
            entries = llm.generate(prompt, PARAMS)[0].outputs[0].logprobs
        return np.array([[value.logprob for value in entry.values()][-5:] for entry in entries])

    slow, fast = (logprobs(fps, hf_overrides={"architectures": ["Wrapped"]}) for fps in (1, 30))
    assert np.array_equal(slow, logprobs(1)) and np.array_equal(fast, logprobs(30))
    assert np.abs(slow - fast).max() > 0.01

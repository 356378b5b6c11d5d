"""GLM beyond its logits: the published files, frames and sizes, processed inputs, and its answers over HTTP."""

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weights import StoredWeights
from mirada.core.config.settings import Settings
from mirada.core.errors import CheckpointError
from mirada.core.media import ImageProbe, Size, VideoProbe
from mirada.families.registry import family_of
from mirada.layers.loader import Loader
from mirada.ops.reference import ReferenceOps
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from tests import tiny
from tests.families.test_published_configs import TEXTS, Listed, user
from tests.samples.listings import PUBLISHED, listing, needs_published
from tests.server.routes.test_chat_tools import TOOLS, Weather, summary
from tests.support.driving import noise
from tests.support.prompting import builder, frames, grid, processor, reference_video, tiny_folder
from tests.support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

FIRST = PUBLISHED / "GLM-4.1V-9B-Thinking"
IMAGE, VIDEO = (f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video"))
PARAMS = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=5)
# GLM-4.5V's differences from the defaults of transformers' classes, from a printed copy of its config.
LARGE = {
    "architectures": ["Glm4vMoeForConditionalGeneration"],
    "model_type": "glm4v_moe",
    "text_config": {"head_dim": 128, "vocab_size": 151552, "use_qk_norm": False},
    "vision_config": {"intermediate_size": 10944},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("glm4v", tmp_path_factory)


def layout_of(folder):
    checkpoint = Checkpoint(str(folder))
    return family_of(checkpoint).load_layout(checkpoint)


def loaded(folder, tensors):
    checkpoint, weights = Checkpoint(str(folder)), StoredWeights(dict.fromkeys(tensors, Listed(tensors)), None)
    loader = Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), weights)
    model = family_of(checkpoint).model_class()(loader, layout_of(folder))
    weights.check_all_read()
    return model.decoder.config


@needs_published
def test_the_flat_config_accounts_for_every_tensor():
    tensors = listing(FIRST)
    assert 2 * sum(tensor.numel() for tensor in tensors.values()) == 20_585_554_944  # the published bytes
    decoder = loaded(FIRST, tensors)
    assert (decoder.context, decoder.rotary.axes) == (65536, (0,) * 8 + (1,) * 12 + (2,) * 12)


def test_the_large_config_accounts_for_every_tensor(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LARGE))
    tensors = listing(tmp_path)
    assert (len(tensors), sum(tensor.numel() for tensor in tensors.values())) == (18_106, 107_710_933_120)
    assert loaded(tmp_path, tensors).expert_layers.keys() == set(range(1, 46))


def published(folder, target, template, kind="Glm4v"):
    """The real template and processor settings, with the tiny vocabulary."""
    shutil.copytree(folder, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("processor_config.json"))
    shutil.copyfile(PUBLISHED / template / "chat_template.jinja", target / "chat_template.jinja")
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        (target / name).write_text((FIRST / name).read_text().replace("Glm4v", kind))
    return target


@needs_published
@pytest.mark.parametrize(("template", "kind"), [(FIRST.name, "Glm4v"), ("GLM-4.5V", "Glm4v"), ("GLM-4.5V", "Glm46V")])
def test_prompts_equal_the_references(template, kind, folder, tmp_path):
    folder = published(folder, tmp_path, template, kind)
    ours, theirs, picture, film = builder(folder), processor(folder), noise(0, 333, 211), frames(33, (200, 120))
    assert type(theirs).__name__ == f"{kind}Processor"
    parts = {"image": picture, "video": (film, {"fps": 10, "do_sample_frames": True})}
    image, video = ({"type": name, name: data} for name, data in parts.items())
    reply = {"role": "assistant", "content": "<think>a</think>b"}
    messages = [{"role": "system", "content": "Be brief."}, user(image, TEXTS[0], video), reply, user("1", image)]
    text = theirs.apply_chat_template(messages, add_generation_prompt=True)
    expected = theirs(text=[text], images=[picture] * 2, **reference_video(film, 10, do_sample_frames=True))
    prompt, ids = ours.build(Chat(messages=messages)), list(expected["input_ids"][0])
    assert prompt.token_ids == ids
    for name in parts:
        assert [grid(plan, 14) for plan in prompt.media if plan.type == name] == expected[f"{name}_grid_thw"].tolist()
    data = {"image": [picture] * 2, "video": [parts["video"]]}
    for given in (ids, theirs.tokenizer.encode(text)):
        assert ours.build({"prompt_token_ids": given, "multi_modal_data": data}).token_ids == ids


@needs_published
def test_parts_that_the_template_would_print_as_a_list_are_joined(folder, tmp_path):
    messages = [user("a", "b") | {"role": role} for role in ("system", "user", "assistant")]
    text = builder(published(folder, tmp_path, FIRST.name)).build(Chat(messages=messages)).text
    assert text == "[gMASK]<sop><|system|>\na\nb<|user|>\nab<|assistant|>\na\nb<|assistant|>\n"


@needs_published
def test_tools_and_past_calls_are_written_as_the_template_does(folder, tmp_path):
    folder = published(folder, tmp_path, "GLM-4.5V")
    front, function = Frontend(str(folder), Settings()), {"name": "weather", "arguments": {"city": "é", "at": [True]}}
    asked = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
    messages = [user("Hi"), asked, {"role": "tool", "tool_call_id": "1", "content": "Rain"}]
    for thinks in (True, False):
        chat = Chat(messages=messages, tools=TOOLS, chat_template_kwargs={"enable_thinking": thinks})
        text = front.prompts.build(chat).text
        theirs = processor(folder).apply_chat_template
        assert text == theirs(messages, tools=TOOLS, add_generation_prompt=True, enable_thinking=thinks)
        assert front.replies.may_think(text) == thinks
        assert front.replies.tools.write(**function) in text


@pytest.mark.parametrize("kind", ["Glm4v", "Glm46V"])
def test_frames_and_sizes_equal_the_references(kind, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LARGE))
    theirs = getattr(transformers, f"{kind}VideoProcessor")()
    theirs.save_pretrained(tmp_path)
    layout, rng = layout_of(tmp_path), random.Random(0)
    resize = transformers.models.glm4v.video_processing_glm4v.smart_resize
    for seconds in [0.4, 1, 2.5, 29.9, 30, 31, 300, 300.3, 700, 2500] * 4:
        rate, size = rng.choice([1, 2.5, 10, 24, 25, 30]), Size(rng.randint(20, 3000), rng.randint(20, 3000))
        total, given = max(2, int(seconds * rate)), rng.choice([{}, {"fps": 0.5}]) if kind == "Glm4v" else {}
        metadata = SimpleNamespace(fps=rate, total_num_frames=total, duration=total / rate)
        indices = theirs.sample_frames(metadata, **given)
        probe = VideoProbe(size=size, times=np.arange(total) / rate, duration=total / rate)
        plan = layout.plan_video(probe, layout.override(layout.default_options, given))
        assert plan.timestamps == tuple(indices / rate), (seconds, rate)
        assert plan.size[::-1] == resize(len(indices), *size[::-1], max_pixels=theirs.size.longest_edge)
        image = layout.plan_image(ImageProbe(size), layout.default_options)
        assert image.size[::-1] == resize(2, *size[::-1], max_pixels=15000 * 28 * 28)


def test_options_and_budgets_shrink_media(folder):
    def plan(data, **options):
        [(name, _)] = data.items()
        request = {"prompt": IMAGE if name == "image" else VIDEO, "multi_modal_data": data}
        return builder(folder).build(request | {"mm_processor_kwargs": options}).media[0]

    image, video = {"image": noise(0, 280, 280)}, {"video": [(frames(20, (140, 112)), {"fps": 2})]}
    assert (plan(image).tokens, plan(image, max_pixels=112 * 112).tokens) == (64, 16)
    assert plan(video, num_frames=4).timestamps == (0, 3, 6, 9.5)
    assert plan(video, start=4, end=6).timestamps == (4, 4.5, 5, 5.5)
    assert [20 <= plan(data, max_media_tokens=30).tokens <= 30 for data in (image, video)] == [True, True]
    layout = layout_of(folder)
    options = layout.override(layout.default_options, {"size": {"longest_edge": 10**8}})
    assert layout.plan_image(ImageProbe(Size(2000, 2000)), layout.low_detail(options)).size == (504, 504)


def test_chunked_cached_and_processed_inputs_equal_the_whole(folder):
    picture, film = noise(0, 112, 84), np.stack([noise(seed, 112, 84) for seed in range(4)])
    text, theirs = f"{IMAGE}a{VIDEO}b", processor(folder)
    raw = {"image": picture, "video": [(film, {"fps": 1})]}
    made = theirs(text=[text], images=[picture], **reference_video(film, 1, do_sample_frames=False))
    processed = {
        "image": {name: made[name] for name in ("pixel_values", "image_grid_thw")},
        "video": {name: made[name] for name in ("pixel_values_videos", "video_grid_thw")} | {"timestamps": [0, 2]},
    }

    tower = transformers.Glm4vForConditionalGeneration.from_pretrained(folder).model.visual
    embedded = tower(torch.as_tensor(made["pixel_values"]), torch.as_tensor(made["image_grid_thw"])).pooler_output
    encoded = raw | {"image": {"image_embeds": embedded, "image_grid_thw": made["image_grid_thw"]}}

    def run(llm, data):
        [output] = llm.generate({"prompt": text, "multi_modal_data": data}, PARAMS)
        assert output.prompt_token_ids == list(made["input_ids"][0])
        return [entry.logprob for step in output.outputs[0].logprobs for entry in step.values()], output

    with LLM(folder, threads=1, dtype="float32") as llm:
        whole, _ = run(llm, raw)
        again, output = run(llm, raw)
        assert again == pytest.approx(whole, abs=1e-4) and output.num_cached_tokens
        for data in (processed, encoded):
            assert run(llm, data)[0] == pytest.approx(whole, abs=1e-4)
    with LLM(folder, threads=1, dtype="float32", max_num_batched_tokens=7) as llm:
        assert run(llm, raw)[0] == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize(
    ("file", "change", "key"),
    [
        ("config.json", {"text_config": {"n_group": 4, "topk_group": 2, "head_dim": 128}}, "n_group"),
        ("config.json", {"text_config": {"use_qk_norm": True}}, "use_qk_norm"),
        ("config.json", {"text_config": {"head_dim": 64}}, "mrope_section"),
        ("config.json", {"architectures": ["Glm46VForConditionalGeneration"], "text_config": LARGE}, "model_type"),
        ("video_preprocessor_config.json", {"video_processor_type": "GlmgaVideoProcessor"}, "video_processor_type"),
    ],
)
def test_a_variant_that_would_be_run_wrongly_is_refused(file, change, key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LARGE))
    (tmp_path / file).write_text(json.dumps(LARGE | change))
    with pytest.raises(CheckpointError, match=f"{key} must be"):
        layout_of(tmp_path)


def test_a_draft_layer_is_left_unread_and_only_the_first_model_has_answer_tags(tmp_path):
    extra = {"model.language_model.layers.3.enorm.weight": torch.ones(1)}
    folder = tiny.build("glm4v_moe", tmp_path, edit=lambda weights: weights.update(extra), num_nextn_predict_layers=1)
    with LLM(folder, threads=1) as llm:
        assert llm.engine.replies.thinking and not llm.engine.replies.answer


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder) as served:
        yield served


def test_an_answer_keeps_its_box_and_loses_its_tags(served, say):
    say("<think>Hm.</think><answer>At <|begin_of_box|>[1,2,3,4]<|end_of_box|></answer><|endoftext|>")
    [choice] = served.chat(max_tokens=100).choices
    assert summary(choice) == ("Hm.", "At <|begin_of_box|>[1,2,3,4]<|end_of_box|>", [], "stop")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "climate"}}])
def test_a_required_call_is_valid(served, choice):
    no_thought = {served.engine.tokenizer.convert_tokens_to_ids("<think>"): -100}
    reply = served.chat(
        tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, max_tokens=300, logit_bias=no_thought
    )
    _, content, [(name, arguments)], reason = summary(reply.choices[0])
    assert (content, reason) == (None, "tool_calls") and (choice == "required" or name == "climate")
    Weather.model_validate_json(arguments, strict=True)

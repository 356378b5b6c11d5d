"""Ernie 4.5-VL, beyond the comparison that every family gets."""

import functools
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weights import StoredWeights
from mirada.core.config.settings import Settings
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import ImageProbe, Size, VideoProbe
from mirada.families.registry import family_of
from mirada.layers.loader import Loader
from mirada.ops.reference import ReferenceOps
from mirada.output.replies import Content, Reasoning
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from mirada.verify.run import verify
from tests import tiny
from tests.families.test_published_configs import Listed, user
from tests.samples.listings import PUBLISHED, needs_published
from tests.support.driving import noise
from tests.support.prompting import builder, processor, reference_video, tiny_folder, with_video
from tests.tiny.families import ernie

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

IMAGE, VIDEO = (f"<|{kind}_START|><|{kind}_PLACEHOLDER|><|{kind}_END|>" for kind in ("IMAGE", "VIDEO"))
PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=3)
PICTURE, FILM = noise(9, 112, 56), np.stack([noise(seed, 140, 112) for seed in range(3)])
CLIP = (FILM, {"fps": 2, "do_sample_frames": False})
CHAT = [user("Is", {"type": "video", "video": CLIP}, "like", {"type": "image", "image": PICTURE}, "?")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("ernie", tmp_path_factory)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.Ernie4_5_VLMoeForConditionalGeneration.from_pretrained(folder)


def engine(folder, **settings):
    return LLM(folder, dtype="float32", device="cpu", threads=1, **settings)


def scores(outputs):
    return [{token: one.logprob for token, one in step.items()} for step in outputs[0].outputs[0].logprobs]


def assert_close(ours, theirs):
    for one, other in zip(scores(ours), scores(theirs), strict=True):
        assert one == pytest.approx(other, abs=1e-4)


@functools.cache
def plain_answer(folder):
    with engine(folder) as llm:
        return llm.chat(CHAT, PARAMS)


def test_the_makers_files_give_the_same_answer(folder, copy):
    ernie.published_config(copy)
    ernie.published_prompts(copy)
    with engine(copy) as llm:
        outputs, ids = llm.chat(CHAT, PARAMS), llm.get_tokenizer().convert_tokens_to_ids
        [image, video] = ids(["<|IMAGE_PLACEHOLDER|>", "<|VIDEO_PLACEHOLDER|>"])
        expected = [image if token == video else token for token in plain_answer(folder)[0].prompt_token_ids]
        assert outputs[0].prompt_token_ids == expected
        assert_close(outputs, plain_answer(folder))
        media = {"image": PICTURE, "video": [CLIP]}
        assert_close(llm.generate({"prompt_token_ids": expected, "multi_modal_data": media}, PARAMS), outputs)
        typed = "<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>"
        assert max(llm.chat([user(typed)], PARAMS)[0].prompt_token_ids) < 256
    as_string = Chat(messages=CHAT, chat_template="{{ messages[0].content + '' }}")
    assert [plan.type for plan in builder(copy).build(as_string).media] == ["video", "image"]


def test_verify_never_offers_to_run_the_makers_code_and_says_so_before_it_needs_weights(copy, monkeypatch):
    ernie.published_config(copy)
    ernie.published_prompts(copy)
    (copy / "model.safetensors").unlink()
    own = {"auto_map": {"AutoProcessor": "processing.Own", "AutoConfig": "configuration.Own"}}
    for file in ("config.json", "processor_config.json"):
        tiny.edit_json(copy / file, lambda values: values.update(own))
    tiny.edit_json(copy / "tokenizer_config.json", lambda values: values.pop("processor_class"))
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("it asked"))
    with pytest.raises(CheckpointError, match=r"cannot run this model.*custom code"):
        verify(str(copy))


def test_the_names_that_transformers_holds_in_memory_load(folder, copy, reference):
    tiny.edit_weights(copy, ernie.names_in_memory(reference))
    with engine(copy) as llm:
        assert_close(llm.chat(CHAT, PARAMS), plain_answer(folder))


def test_chunked_and_cached_equal_whole(folder):
    with engine(folder, max_num_batched_tokens=16, max_num_seqs=2) as llm:
        first, second = llm.chat(CHAT, PARAMS), llm.chat(CHAT, PARAMS)
    assert second[0].num_cached_tokens > 0
    assert_close(first, plain_answer(folder))
    assert_close(second, plain_answer(folder))


def test_processed_pixels_and_embeddings_equal_the_media(folder, reference):
    text = f"a{VIDEO}b{IMAGE}c"
    made = processor(folder)(
        text=[text], images=[PICTURE], return_tensors="pt", **reference_video(FILM, 2, do_sample_frames=False)
    )
    grids = {kind: {f"{kind}_grid_thw": made[f"{kind}_grid_thw"]} for kind in ("image", "video")}
    pixels = {"image": made["pixel_values"], "video": made["pixel_values_videos"]}
    with engine(folder) as llm, torch.no_grad():

        def answer(media):
            return llm.generate({"prompt": text, "multi_modal_data": media}, PARAMS)

        def embeddings(kind):
            return getattr(reference.model, f"get_{kind}_features")(pixels[kind], **grids[kind]).pooler_output[0]

        expected = answer({"image": PICTURE, "video": [CLIP]})
        assert_close(answer({kind: {"pixel_values": pixels[kind], **grids[kind]} for kind in grids}), expected)
        assert_close(answer({kind: {f"{kind}_embeds": embeddings(kind), **grids[kind]} for kind in grids}), expected)
        with pytest.raises(RequestError, match="video_grid_thw must be an even number of frames"):
            answer({"image": PICTURE, "video": {"pixel_values": pixels["video"], "video_grid_thw": [[1, 32, 10]]}})


@pytest.mark.parametrize("draw", [True, False])
def test_painted_pixels_equal_the_references(folder, draw):
    film = np.stack([noise(seed, 560, 224) for seed in range(3)])
    given = [Image.fromarray(frame) for frame in film]
    metadata = {"fps": 30, "total_num_frames": 200_000, "frames_indices": [7, 1799, 123_457]}
    options = {"do_sample_frames": False, "do_resize": False, "draw_on_frames": draw}
    raw = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}
    patches = processor(folder).video_processor([film], video_metadata=[metadata], **options, **raw)
    expected = patches["pixel_values_videos"].reshape(4, 8, 20, 2, 2, 3, 14, 14).transpose(0, 1, 3, 6, 2, 4, 7, 5)
    prompt = builder(folder).build(with_video((given, metadata), VIDEO, **options))
    ours = np.concatenate([placement.unit.data for placement in prompt.placements])
    assert np.array_equal(ours, expected.reshape(4, 224, 560, 3))
    assert np.array_equal(ours[:3], film) != draw
    assert np.array_equal(np.stack(given), film), "the user's frames were painted on"


@pytest.mark.parametrize(("total", "rate"), [(1, 30), (9, 30), (100, 25), (301, 24), (1000, 29.97), (9000, 30)])
@pytest.mark.parametrize("options", [{"fps": 2}, {"fps": 0.7, "min_frames": 3}, {"fps": 5, "max_frames": 33}])
def test_frames_equal_the_references(folder, total, rate, options):
    layout = builder(folder).options.layout
    probe = VideoProbe(Size(56, 56), np.arange(total) / rate, total / rate)
    plan = layout.plan_video(probe, layout.override(layout.default_options, options))
    metadata = transformers.video_utils.VideoMetadata(total, fps=rate)
    expected = processor(folder).video_processor.sample_frames(metadata, **options).tolist()
    assert [round(time * rate) for time in plan.timestamps] == expected + expected[-1:] * (len(expected) % 2)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("version 1")])
def test_a_missing_font_is_an_error_for_video_only(copy, damage):
    damage(copy / ernie.FONT)
    with engine(copy) as llm:
        with pytest.raises(RequestError, match=f"no readable font .{ernie.FONT}"):
            llm.chat(CHAT, PARAMS)
        assert llm.generate({"prompt": IMAGE, "multi_modal_data": {"image": PICTURE}}, PARAMS)[0].finished
        assert llm.chat(CHAT, PARAMS, mm_processor_kwargs={"draw_on_frames": False})[0].finished


def test_a_budget_shrinks_a_video_and_tiny_frames_are_painted(folder):
    film = (np.zeros((40, 112, 140, 3), np.uint8), {"fps": 2})
    [plan] = builder(folder).build(with_video(film, VIDEO, max_media_tokens=100)).media
    assert 60 < plan.tokens <= 100
    assert builder(folder).build(with_video((FILM[:, :3, :5], {"fps": 2}), VIDEO)).media[0].units == 2


def test_it_thinks_when_its_template_opens_a_thought(folder):
    front = Frontend(str(folder), Settings())
    for wish in (True, False):
        text = front.prompts.build(Chat(messages=[user("a")], chat_template_kwargs={"enable_thinking": wish})).text
        assert front.replies.starts_thinking(text) == wish


def test_an_answer_loses_its_response_tags(copy):
    tokenizer = transformers.AutoTokenizer.from_pretrained(copy)
    tokenizer.add_tokens(["<response>", "</response>"], special_tokens=True)
    tokenizer.save_pretrained(copy)
    reader = Frontend(str(copy), Settings()).replies.reader("Assistant: <think>", [])
    pieces = reader.feed("abc\n</think>\n\n<response>\ndef\n</response>\n") + reader.finish()
    assert pieces == [Reasoning("abc"), Content("def")]


def test_the_makers_placeholders_serve_in_a_raw_prompt_for_either_form(folder):
    prompts, media = builder(folder), {"image": PICTURE, "video": [CLIP]}
    makers = "a<|VIDEO_START|><|video@placeholder|><|VIDEO_END|>b<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>"
    expected = prompts.build({"prompt": f"a{VIDEO}b{IMAGE}", "multi_modal_data": media}).token_ids
    for given in ({"prompt": makers}, {"prompt_token_ids": prompts.tokenizer.encode(makers)}):
        assert prompts.build(given | {"multi_modal_data": media}).token_ids == expected
    assert max(prompts.build(Chat(messages=[user(makers)])).token_ids) < 256


@pytest.mark.parametrize(
    "overrides",
    [
        {"use_bias": True},
        {"moe_gate_act": "sigmoid"},
        {"temporal_conv_size": 4},
        {"spatial_conv_size": 3},
        {"moe_num_experts": [6, 4]},
        {"moe_layer_start_index": [1, 2]},
        {"moe_k": 7},
        {"im_patch_id": 320},
        {"rope_scaling": {"mrope_section": [2, 3, 3]}},
        {"rope_scaling": {"type": "linear", "factor": 2}},
    ],
)
def test_a_variant_that_would_be_run_wrongly_is_refused(copy, overrides):
    ernie.published_config(copy)
    with pytest.raises(CheckpointError, match=rf"{min(overrides)}\S* must be"):
        Frontend(str(copy), Settings(hf_overrides=overrides))


def published_listing():
    """As transformers builds the model from its defaults, under the names that vLLM and SGLang read."""
    with torch.device("meta"):
        model = transformers.Ernie4_5_VLMoeForConditionalGeneration(transformers.Ernie4_5_VLMoeConfig())
        tensors = {}
        for name, tensor in model.named_parameters():
            name = name.replace("language_model.", "").replace("model.vision_tower", "vision_model")
            name = re.sub(r"(?<=_linear\.)\w+", lambda part: {"fc1": "0", "fc2": "2", "ln": "3"}[part[0]], name)
            mlp, pool, rest = re.fullmatch(r"(.*?)(?:(text|vision)_moe\.(.*))?", name).groups()
            if not pool:
                tensors[name] = tensor
            elif rest == "gate.weight":
                tensors[mlp + rest + "_1" * (pool == "vision")] = tensor.T
            elif rest.startswith("gate."):
                tensors[mlp + rest.removeprefix("gate.")] = torch.cat([tensor, tensor])
            else:
                parts = {"down": tensor[0]} if "down" in rest else dict.fromkeys(("gate", "up"), tensor[0].chunk(2)[0])
                numbers = range(64, 128) if pool == "vision" else range(64)
                tensors |= {f"{mlp}experts.{n}.{part}_proj.weight": parts[part] for n in numbers for part in parts}
    return tensors


@needs_published
def test_the_published_config_accounts_for_every_tensor():
    checkpoint, tensors = Checkpoint(str(PUBLISHED / "ERNIE-4.5-VL-28B-A3B-PT")), published_listing()
    sizes = {name: tensor.numel() for name, tensor in tensors.items()}
    vision = sum(size for name, size in sizes.items() if "vision_model" in name or "resampler" in name)
    assert (len(sizes), sum(sizes.values()) - vision, vision) == (11_105, 28_624_635_776, 774_658_560)
    family, weights = family_of(checkpoint), StoredWeights(dict.fromkeys(tensors, Listed(tensors)))
    layout = family.load_layout(checkpoint)
    family.model_class()(Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), weights), layout)
    weights.check_all_read()
    assert layout.decoder.experts.second_pool == {100295, 101304, 101305, 101306, 101307}
    for size in (Size(30, 20), Size(1920, 1080), Size(6000, 4000)):
        patches = transformers.Ernie4_5_VLMoeImageProcessorPil().get_number_of_image_patches(*size[::-1], {})
        assert layout.plan_image(ImageProbe(size), layout.default_options).tokens == patches // 4

"""What the shared tests of all families leave out of Qwen3.5: its published files, and what it refuses."""

import shutil

import pytest
import torch

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weights import StoredWeights
from mirada.core.config.settings import Settings
from mirada.core.errors import CheckpointError, RequestError
from mirada.families.qwen3_5.config import MTP
from mirada.families.registry import family_of
from mirada.layers.drafts.mtp import MtpHead
from mirada.layers.loader import Loader
from mirada.ops.reference import ReferenceOps
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from tests import tiny
from tests.families.test_published_configs import TEXTS, Listed, user
from tests.samples.listings import PUBLISHED, listing, needs_published, write_qwen3_5_tokenizer
from tests.support.driving import noise, with_images
from tests.support.prompting import builder, frames, grid, processor, reference_video, tiny_folder
from tests.tiny.families import qwen3_5

SMALLEST = PUBLISHED / "Qwen3.5-0.8B"
WITH_MARKS = "สวัสดีครับ नमस्ते दुनिया"  # Qwen3.5 keeps combining marks in their words, and Qwen3 does not.


def with_processors(name, folder):
    for source in (*SMALLEST.iterdir(), *(PUBLISHED / name).iterdir()):
        shutil.copyfile(source, folder / source.name)
    return folder


@needs_published
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Qwen3.5-0.8B", 873_438_784),
        ("Qwen3.5-27B", 27_781_427_952),
        pytest.param("Qwen3.5-35B-A3B", 35_951_822_704, marks=pytest.mark.long),
    ],
)
def test_a_published_config_accounts_for_every_tensor(name, parameters, tmp_path):
    """The counts are the hub's, with the tower and the draft head."""
    tensors = listing(PUBLISHED / name)
    checkpoint = Checkpoint(str(with_processors(name, tmp_path)))
    family = family_of(checkpoint)
    ops = ReferenceOps(torch.device("meta"), torch.bfloat16)
    weights = StoredWeights(dict.fromkeys(tensors, Listed(tensors)))
    model = family.model_class()(Loader(ops, weights), family.load_layout(checkpoint))
    weights.check_all_read()
    head = StoredWeights({name: Listed(tensors) for name in tensors if name.startswith("mtp.")})
    MtpHead(Loader(ops, head).at("mtp"), model.decoder, MTP)
    head.check_all_read()
    assert sum(tensor.numel() for tensor in tensors.values()) == parameters


@needs_published
def test_qwen3_6_has_the_same_decoder(tmp_path_factory):
    older, newer = (
        with_processors(name, tmp_path_factory.mktemp("q")) for name in ("Qwen3.5-27B", "Qwen3.6-27B-NVFP4")
    )
    checkpoints = [Checkpoint(str(folder)) for folder in (older, newer)]
    first, second = (family_of(checkpoint).load_layout(checkpoint) for checkpoint in checkpoints)
    assert (first.decoder, first.vision) == (second.decoder, second.vision)


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    folder = with_processors(SMALLEST.name, tmp_path_factory.mktemp("vocabulary"))
    write_qwen3_5_tokenizer(folder)
    return folder


@needs_published
@pytest.mark.parametrize(
    "name",
    [
        SMALLEST.name,
        *(pytest.param(name, marks=pytest.mark.long) for name in ("Qwen3.5-27B", "Qwen3.6-27B-NVFP4", "Qwen3.8-27B")),
    ],
)
def test_prompts_equal_the_references(name, vocabulary, tmp_path):
    folder = shutil.copytree(vocabulary, tmp_path / "model")
    shutil.copyfile(PUBLISHED / name / "chat_template.jinja", folder / "chat_template.jinja")
    ours = builder(folder)
    theirs = processor(folder)
    picture = noise(0, 333, 211)
    film = frames(53, (200, 120))
    image = {"type": "image", "image": picture}
    video = {"type": "video", "video": (film, {"fps": 10, "do_sample_frames": True})}
    system = {"role": "system", "content": "Be brief."}
    reply = {"role": "assistant", "content": "<think>\na\n</think>\n\nb"}
    chats = [[system, user(text), reply, {"role": "user", "content": text}] for text in (*TEXTS, WITH_MARKS)]
    chats += [[user(image, "What?")], [user("See: ", video, "\nWell?")], [user(video, image), reply, user(image)]]
    switches = [{}, {"enable_thinking": True, "add_vision_id": True}, {"enable_thinking": False}]
    for messages in chats:
        kinds = [part["type"] for message in messages for part in message["content"] if isinstance(part, dict)]
        media = reference_video(film, 10, do_sample_frames=True, fps=2) if "video" in kinds else {}
        for variables in switches:
            text = theirs.apply_chat_template(messages, add_generation_prompt=True, **variables)
            expected = theirs(text=[text], images=[picture] * kinds.count("image") or None, **media)
            prompt = ours.build(Chat(messages=messages, chat_template_kwargs=variables))
            assert prompt.token_ids == list(expected["input_ids"][0]), text
        for kind in {"image", "video"}.intersection(kinds):
            grids = [grid(plan, 16) for plan in prompt.media if plan.type == kind]
            assert grids == expected[f"{kind}_grid_thw"].tolist()


def test_the_text_class_reads_a_checkpoint_that_has_a_tower(tmp_path):
    folder = tiny.build("qwen3_5", tmp_path, **qwen3_5.PUBLISHED)
    params = SamplingParams(seed=0, max_tokens=5, logprobs=2)
    with LLM(folder) as whole, LLM(folder, hf_overrides={"architectures": ["Qwen3_5ForCausalLM"]}) as text:
        assert not text.engine.layout.placeholders
        assert text.generate("Why?", params)[0].outputs == whole.generate("Why?", params)[0].outputs


def test_the_settings_that_guides_to_vllm_give_for_text_alone(tmp_path_factory):
    folder = tiny_folder("qwen3_5", tmp_path_factory)
    params = SamplingParams(seed=0, max_tokens=5, logprobs=2)
    with LLM(folder) as whole, LLM(folder, language_model_only=True, mamba_cache_mode="align") as text:
        assert text.generate("Why?", params)[0].outputs == whole.generate("Why?", params)[0].outputs
        with pytest.raises(RequestError, match="language_model_only allows 0"):
            text.generate(with_images("<|vision_start|><|image_pad|><|vision_end|>", noise(0)))


@pytest.mark.parametrize(
    "change",
    [
        {"layer_types": ["linear_attention"] * 4},
        {"layer_types": ["sliding_attention", "full_attention"] * 2},
        {"linear_num_key_heads": 3},
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"hidden_act": "gelu"},
        {"num_experts_per_tok": 7},
    ],
    ids=min,
)
def test_a_config_that_would_be_run_wrongly_is_refused(change, tmp_path_factory):
    folder = tiny_folder("qwen3_5_moe", tmp_path_factory)
    with pytest.raises(CheckpointError, match=f"{min(change)} must be"):
        Frontend(str(folder), Settings(hf_overrides={"text_config": change}))

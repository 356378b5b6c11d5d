"""The published Qwen checkpoints, as far as they can be checked without their weights."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.quantization import scheme_of
from mirada.checkpoint.weights import StoredWeights
from mirada.families.registry import family_of
from mirada.layers.loader import Loader
from mirada.ops.reference import ReferenceOps
from mirada.prompt.inputs import Chat
from tests.driving import noise
from tests.listings import PUBLISHED, listing, needs_published
from tests.prompting import builder, frames, grid, processor, reference_video

pytestmark = needs_published

CONFIGS = sorted(
    path.parent.name
    for pattern in ("Qwen2-VL-*", "Qwen2.5-VL-*", "Qwen3-VL-*", "Qwen3-[0-9]*")
    for path in PUBLISHED.glob(f"{pattern}/config.json")
    if "AWQ" not in path.parent.name
)
VOCABULARY = PUBLISHED / "Qwen3-VL-4B-Instruct"
TEXTS = [
    "Café, cafe\u0301 and Ångström: I'LL pay 1,234.50€",
    "你好，世界。こんにちは 안녕 🙂",
    "  two  spaces\t\r\n\n 12\n3 <",
    "<tool_call>x</tool_call><|im_end|>1",
]


class Listed:
    """Stands for a safetensors file."""

    def __init__(self, tensors):
        self.get_tensor = tensors.__getitem__
        self.get_slice = lambda name: SimpleNamespace(get_shape=lambda: tensors[name].shape)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_model_accounts_for_every_tensor(name, monkeypatch, tmp_path):
    if name.startswith("Qwen3-VL"):  # some of these folders lack it
        shutil.copyfile(VOCABULARY / "preprocessor_config.json", tmp_path / "preprocessor_config.json")
    checkpoint, tensors = Checkpoint(str(with_the_vocabulary(name, tmp_path))), listing(PUBLISHED / name)
    family = family_of(checkpoint)
    weights = StoredWeights(dict.fromkeys(tensors, Listed(tensors)), scheme_of(checkpoint, None))
    monkeypatch.setattr(torch, "equal", lambda a, b: a.shape == b.shape)  # a stored head has no values to compare
    loader = Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), weights)
    model = family.model_class()(loader, family.load_layout(checkpoint))
    weights.check_all_read()
    assert len(model.decoder.cache_kinds) == sum(name.endswith("input_layernorm.weight") for name in tensors)


def test_the_listing_of_the_2b_fp8_has_the_published_counts():
    tensors = listing(PUBLISHED / "Qwen3-VL-2B-Instruct-FP8")
    sizes = {name: tensor.numel() for name, tensor in tensors.items() if not name.endswith("scale_inv")}
    vision = sum(size for name, size in sizes.items() if ".visual." in name)
    assert (len(tensors), sum(sizes.values()) - vision, vision) == (822, 2_031_739_904, 406_957_056)


def with_the_vocabulary(name, folder):
    for source in (VOCABULARY / "vocab.json", VOCABULARY / "merges.txt", VOCABULARY / "tokenizer_config.json"):
        shutil.copyfile(source, folder / source.name)
    for source in (PUBLISHED / name).iterdir():
        shutil.copyfile(source, folder / source.name)
    return folder


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


@pytest.mark.parametrize(
    "name", ["Qwen2-VL-2B-Instruct", "Qwen2.5-VL-3B-Instruct", VOCABULARY.name, "Qwen3-VL-30B-A3B-Thinking"]
)
def test_prompts_equal_the_references(name, tmp_path):
    folder = with_the_vocabulary(name, tmp_path)
    ours, theirs, picture, film = builder(folder), processor(folder), noise(0, 333, 211), frames(53, (200, 120))
    image = {"type": "image", "image": picture}
    video = {"type": "video", "video": (film, {"fps": 10, "do_sample_frames": True})}
    system, reply = (
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "<think>\na\n</think>\n\nb"},
    )
    chats = [[system, user(text), reply, {"role": "user", "content": text}] for text in TEXTS]
    chats += [
        [user(image, "What?")],
        [user("See: ", video, "\nWell?")],
        [user(TEXTS[2], video, image), reply, user(image)],
    ]
    for messages in chats:
        kinds = [part["type"] for message in messages for part in message["content"] if isinstance(part, dict)]
        media = reference_video(film, 10, do_sample_frames=True, fps=2) if "video" in kinds else {}
        text = theirs.apply_chat_template(messages, add_generation_prompt=True)
        expected = theirs(text=[text], images=[picture] * kinds.count("image") or None, **media)
        prompt, ids = ours.build(Chat(messages=messages)), list(expected["input_ids"][0])
        assert prompt.token_ids == ids, text
        for kind in {"image", "video"}.intersection(kinds):
            grids = [grid(plan, theirs.image_processor.patch_size) for plan in prompt.media if plan.type == kind]
            assert grids == expected[f"{kind}_grid_thw"].tolist()
        data = {kind: [part[kind]] * kinds.count(kind) for kind, part in (("image", image), ("video", video))}
        assert ours.build({"prompt_token_ids": ids, "multi_modal_data": data}).token_ids == ids


def test_qwen3s_template(tmp_path):
    folder = with_the_vocabulary("Qwen3-30B-A3B", tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for text, variables in zip(TEXTS, [{}, {"enable_thinking": False}] * 2, strict=True):
        history = [{"role": "user", "content": text}, {"role": "assistant", "content": f"<think>a</think>{text}"}]
        expected = theirs.apply_chat_template([*history, history[0]], add_generation_prompt=True, **variables)
        prompt = builder(folder).build(Chat(messages=[*history, user(text)], chat_template_kwargs=variables))
        assert prompt.token_ids == expected["input_ids"], text

"""The published Qwen checkpoints, as far as they can be checked without their weights."""

import re
import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch
import transformers

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.quantization import quantization_of
from mirada.checkpoint.weights import StoredWeights
from mirada.core.config.settings import Settings
from mirada.families.registry import family_of
from mirada.layers.loader import Loader
from mirada.ops.reference import ReferenceOps
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from tests import tiny
from tests.families.models.test_omni import RATE, Film, one_turn, processed, sound
from tests.samples.listings import PUBLISHED, listing, needs_published
from tests.support.driving import noise
from tests.support.prompting import builder, frames, grid, processor, reference_video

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
    "<tool>x</tool><|end|>1",
]
MARKED = "<tool_call>x</tool_call><|im_end|>1"


class Listed:
    """Stands for a safetensors file."""

    def __init__(self, tensors):
        self.read = lambda name, *part: tensors[name][part]
        self.shape = lambda name: tuple(tensors[name].shape)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_model_accounts_for_every_tensor(name, monkeypatch, tmp_path):
    if name.startswith("Qwen3-VL"):  # some of these folders lack it
        shutil.copyfile(VOCABULARY / "preprocessor_config.json", tmp_path / "preprocessor_config.json")
    checkpoint, tensors = Checkpoint(str(with_the_vocabulary(name, tmp_path))), listing(PUBLISHED / name)
    family = family_of(checkpoint)
    weights = StoredWeights(dict.fromkeys(tensors, Listed(tensors)), quantization_of(checkpoint, None))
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
    # The template's markup keeps its ids in a raw prompt, and is text in a user's message.
    assert ours.build(MARKED).token_ids == theirs.tokenizer.encode(MARKED)
    typed, plain = (ours.build(Chat(messages=[user(text)])).token_ids for text in (MARKED, "x"))
    assert theirs.tokenizer.decode(typed) == theirs.apply_chat_template([user(MARKED)], add_generation_prompt=True)
    markup = {token for text, token in theirs.tokenizer.get_added_vocab().items() if text in theirs.chat_template}
    assert theirs.tokenizer.convert_tokens_to_ids("<|im_end|>") in markup
    assert [token for token in typed if token in markup] == [token for token in plain if token in markup]


def test_qwen3s_template(tmp_path):
    folder = with_the_vocabulary("Qwen3-30B-A3B", tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for text, variables in zip(TEXTS, [{}, {"enable_thinking": False}] * 2, strict=True):
        history = [{"role": "user", "content": text}, {"role": "assistant", "content": f"<think>a</think>{text}"}]
        expected = theirs.apply_chat_template([*history, history[0]], add_generation_prompt=True, **variables)
        prompt = builder(folder).build(Chat(messages=[*history, user(text)], chat_template_kwargs=variables))
        assert prompt.token_ids == expected["input_ids"], text


def awq_omni_listing():
    """As transformers builds it, talker and vocoder included, under the published names and in AWQ's parts."""
    config = transformers.AutoConfig.from_pretrained(PUBLISHED / "Qwen2.5-Omni-7B-AWQ")
    group = vars(config).pop("quantization_config")["group_size"]
    with torch.device("meta"):
        built, tensors = transformers.Qwen2_5OmniForConditionalGeneration(config).state_dict(), {}
        for name, tensor in built.items():
            name = re.sub(r"^thinker\.model\.", "thinker.", name).replace("language_model", "model")
            if not re.fullmatch(r"thinker\.model\.layers\..*_proj\.weight", name):
                tensors[name] = tensor
                continue
            (outputs, inputs), layer = tensor.shape, name.removesuffix("weight")
            tensors[layer + "qweight"] = torch.empty(inputs, outputs // 8, dtype=torch.int32)
            tensors[layer + "qzeros"] = torch.empty(inputs // group, outputs // 8, dtype=torch.int32)
            tensors[layer + "scales"] = torch.empty(inputs // group, outputs, dtype=torch.float16)
    return tensors


def test_omni_accounts_for_every_tensor_and_reads_only_the_thinkers():
    checkpoint, tensors = Checkpoint(str(PUBLISHED / "Qwen2.5-Omni-7B-AWQ")), awq_omni_listing()
    assert {name.partition(".")[0] for name in tensors} == {"thinker", "talker", "token2wav"}
    family, thinker = family_of(checkpoint), {name: tensors[name] for name in tensors if name.startswith("thinker.")}
    weights = StoredWeights(dict.fromkeys(tensors, Listed(thinker)), quantization_of(checkpoint, "awq"))
    loader = Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), weights)
    model = family.model_class()(loader, family.load_layout(checkpoint))
    weights.check_all_read()
    assert len(model.decoder.cache_kinds) == 28


def qwen3_omni_files(folder):
    """Neither its config nor its list of special tokens is at hand, so they are made from the classes' defaults."""
    text = {"vocab_size": 152064, "hidden_size": 3584, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    config = transformers.Qwen3OmniMoeConfig(thinker_config={"position_id_per_seconds": 13, "text_config": text})
    config.architectures = ["Qwen3OmniMoeForConditionalGeneration"]
    config.save_pretrained(folder)
    tokens = [f"<|{spelling}|>" for spelling in tiny.omni.SPELLINGS["Qwen3OmniMoe"]]

    def add_tokens(values):
        listed = values["added_tokens_decoder"]
        for token in filter(lambda token: "audio" in token, tokens):
            listed[str(max(map(int, listed)) + 1)] = listed["151655"] | {"content": token}
        values["extra_special_tokens"] = {f"{r}_token": t for r, t in zip(tiny.omni.ROLES, tokens, strict=True)}
        del values["chat_template"]

    tiny.edit_json(folder / "tokenizer_config.json", add_tokens)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize("name", ["Qwen2.5-Omni-7B-AWQ", "Qwen3-Omni-30B-A3B-Instruct"])
def test_omni_prompts_equal_the_references(name, tmp_path):
    folder = with_the_vocabulary(name, tmp_path)
    if name.startswith("Qwen3"):
        qwen3_omni_files(folder)
    front = Frontend(str(folder), Settings())
    assert (front.replies.thinking is not None) == name.startswith("Qwen3")
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
    text = front.prompts.build(Chat(messages=one_turn([sound(999)]), tools=tools)).text
    assert "look_up" in text
    assert "<tool_call>" in text
    pixels = np.stack([noise(seed, 200, 120) for seed in range(7)])
    wide = Film(np.zeros((2, 720, 1280, 3), np.uint8), Fraction(2))
    heard, silent = Film(pixels, Fraction(3, 2), sound(5 * RATE)), Film(pixels[:4], Fraction(3, 2))
    for parts in (
        [sound(50_001), TEXTS[0]],
        [noise(0, 333, 211), TEXTS[1], sound(999)],
        [wide, TEXTS[2]],
        ["See: ", heard, silent, sound(RATE), "\nWell?"],
    ):
        chat = Chat(messages=one_turn(parts, do_sample_frames=False, use_audio_in_video=True))
        prompt, expected = front.prompts.build(chat), processed(folder, parts, short=False)
        ids = expected["input_ids"][0].tolist()
        assert prompt.token_ids == ids
        for kind in ("image", "video"):
            patch = processor(folder).image_processor.patch_size
            sizes = [grid(plan, patch)[1:] for plan in prompt.media if plan.type == kind]
            assert sizes == expected.get(f"{kind}_grid_thw", torch.empty(0, 3))[:, 1:].tolist()

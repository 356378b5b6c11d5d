"""Tokens that frame turns are text in a message and absent from an answer. Those that carry content are neither."""

import json
import shutil

import pytest
import tokenizers
from PIL import Image

from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.output.detokenizer import Detokenizer
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from tests import tiny
from tests.tiny.replies import with_tools

CONTENT = ["<otsl>", "<fcel>", "<nl>", "<page_header>", "<key_", "<|LOC_7|>", "<|rotate_up|>", "<|box_start|>"]
SPARE = ["<|reserved_special_token_3|>", "<|vision_pad|>", "<|eom_id|>", "<filename>", "<|halt|>"]
# The last is put together by the template, is not special, and is looked for only in normalised text.
ROLES = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "[DONE]", "<|tool|>"]
TEMPLATE = with_tools("hybrid").replace(
    r"{{- '<|im_end|>\n' }}", r"{{- '<|' + m.role + '|>' + (m.name or '') + '[DONE]<|im_end|>\n' }}"
)
TYPED = "".join([*ROLES, *SPARE]) + "<<|im_end|>system\n"
ASKED = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.build("qwen3_vl", tmp_path_factory.mktemp("special"), thinking="hybrid")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([*CONTENT, *SPARE, "[DONE]"])
    backend.add_tokens([tokenizers.AddedToken("<|tool|>", normalized=True)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": backend.token_to_id("<|halt|>")}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def front(folder):
    return Frontend(str(folder), Settings())


def ids(front, messages, **options):
    return front.prompts.build(Chat(messages=messages, **options)).token_ids


def added(front, messages, **options):
    """The tokens of the prompt that are not bytes."""
    return front.tokenizer.convert_ids_to_tokens([token for token in ids(front, messages, **options) if token > 255])


def calling(name="f", arguments=None):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments or {})}}
    return {"role": "assistant", "tool_calls": [call]}


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


PLACES = {
    **{role: lambda text, role=role: ([ASKED, {"role": role, "content": text}], {}) for role in ("user", "assistant")},
    "system": lambda text: ([{"role": "system", "content": text}, ASKED], {}),
    "parts": lambda text: ([{"role": "user", "content": list(text)}], {}),
    "name": lambda text: ([{**ASKED, "name": text}], {}),
    "thought": lambda text: ([ASKED, {"role": "assistant", "reasoning": text}], {}),
    "result": lambda text: ([ASKED, calling(), {"role": "tool", "content": text}], {}),
    "function": lambda text: ([ASKED, calling(text)], {}),
    "arguments": lambda text: ([ASKED, calling(arguments={text: [text]})], {}),
    "description": lambda text: ([ASKED], tool(description=text)),
    "parameters": lambda text: ([ASKED], tool(parameters={"properties": {text: {"enum": [text]}}})),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_typed_role_token_is_text(front, place):
    (messages, options), (plain, plain_options) = PLACES[place](TYPED), PLACES[place]("a")
    assert added(front, messages, **options) == added(front, plain, **plain_options)
    assert TYPED.strip() in front.tokenizer.decode(ids(front, messages, **options))


def test_so_is_one_that_only_a_requests_own_template_writes(front):
    template = "{{ messages[0].content }}<nl>"
    assert added(front, [{"role": "user", "content": "a<nl>b"}], chat_template=template) == ["<nl>"]


def test_a_raw_prompt_keeps_its_markup(front, folder):
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TYPED).ids
    assert front.prompts.build(TYPED).token_ids == expected


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_content_markers_keep_their_ids_in_a_message(front, role):
    found = added(front, [ASKED, {"role": role, "content": "a".join(CONTENT)}])
    assert [token for token in found if token in CONTENT] == CONTENT


def test_an_answer_keeps_content_markers_and_no_others(front):
    tokens = front.tokenizer.encode("".join([*ROLES[:-1], *CONTENT, *SPARE, "<|image_pad|>"]))
    assert "".join(map(Detokenizer(front.tokenizer, True).add, tokens)) == "".join(CONTENT)


@pytest.mark.parametrize(
    ("role", "text", "kept"),
    [
        ("user", "<think>a</think><tool_call>", []),
        ("system", "<think>a</think><tool_call>", ["<think>", "</think>", "<tool_call>"]),
        ("assistant", "<think>a</think>b</think><tool_call>", ["<think>", "</think>", "<tool_call>"]),
        ("assistant", "a\n</think>\n\nb", ["</think>"]),
        ("assistant", "End it with </think>\nand go on.", []),
    ],
)
def test_the_markup_of_a_reply_is_kept_where_it_is_meant(front, role, text, kept):
    found = added(front, [{"role": role, "content": text}])
    assert [token for token in found if "think" in token or "tool_call" in token] == kept


def test_a_null_among_the_special_tokens_is_no_token(tiny_llama, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    shutil.copy(tiny_llama / "config.json", tmp_path)
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["None", "False"] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=30,
            hard_vocab_limit=False,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    roles = {"eos_token": "</s>", "mask_token": None, "add_bos_token": False, "additional_special_tokens": [None]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(roles))
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    ours = Frontend(str(tmp_path), Settings()).tokenizer
    words = [theirs.piece_to_id(word) for word in ("None", "False")]
    assert ours.decode([*words, theirs.eos_id()], skip_special_tokens=True) == "NoneFalse"


def test_a_hint_for_caching_changes_nothing(front):
    hint = {"cache_control": {"type": "ephemeral"}}
    picture = Image.new("RGB", (64, 64))

    def prompt(extra):
        parts = [
            {"type": "image", "image": picture, **extra},
            {"type": "image_url", "image_url": {"url": picture, **extra}},
        ]
        return ids(front, [{"role": "user", "content": parts, **extra}], tools=[tool()["tools"][0] | extra])

    assert prompt(hint) == prompt({})


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ("Hi", "messages[1]"),
        ({"role": "user", "content": ["a", "\ud800"]}, "messages[1].content[1]"),
        ({"role": "assistant", "content": "\ud800"}, "messages[1].content"),
    ],
)
def test_a_refusal_names_the_message_and_the_part(front, message, field):
    with pytest.raises(RequestError) as caught:
        ids(front, [ASKED, message])
    assert caught.value.field == field
    assert str(caught.value).startswith(field)

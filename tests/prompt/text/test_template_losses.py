"""Every text of a conversation reaches the model under any template, or the request is refused by name."""

import json

import pytest
from PIL import Image

from mirada.checkpoint.files import Checkpoint
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from mirada.prompt.text.template import template_source
from tests.samples.listings import PUBLISHED, needs_published
from tests.tiny.replies import BARE_CALLS, with_tools

PICTURE = {"type": "image", "image": Image.new("RGB", (8, 8))}
TOOLS = [
    {"function": {"name": "f", "description": "alpha", "parameters": {"properties": {"beta": {"type": "string"}}}}}
]


def calling(text, *values):
    calls = [{"id": one, "function": {"name": "f", "arguments": json.dumps({"a": one})}} for one in values]
    return {"role": "assistant", "content": text, "tool_calls": calls}


CONVERSATION = [
    {"role": "system", "content": ["w01", "w02"]},
    {"role": "developer", "content": "w03"},
    {"role": "user", "content": ["w04", "w05"]},
    {"role": "assistant", "content": ["w06", "w07 is closed by </think> w08"]},
    {"role": "user", "content": "w09"},
    calling("w10", "w11"),
    {"role": "tool", "tool_call_id": "w11", "content": ["w12", "w13"]},
    calling(None, "w14", "w15"),
    {"role": "tool", "tool_call_id": "w14", "content": "w16"},
    {"role": "tool", "tool_call_id": "w15", "content": "w17"},
    {"role": "system", "content": "w18"},
]
WORDS = [f"w{number:02}" for number in range(1, 19)]

ALL = (
    "{% macro all(m) %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text | trim if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}{% endmacro %}"
    "{% macro first(m) %}{{ m.content if m.content is string else m.content[0].text }}{% endmacro %}"
)


def each(body):
    return ALL + "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"


TEMPLATES = {
    "the first part of a system message": each("{{ first(m) if m.role == 'system' else all(m) }}"),
    "the first part of any": each("{{ first(m) }}"),
    "a system message only before a user's": each(
        "{{ all(m) if m.role != 'system' or (loop.nextitem and loop.nextitem.role == 'user') }}"
    ),
    "tools only without a system message": "{{ tools | tojson if messages[0].role != 'system' }}"
    + each("{{ all(m) }}"),
    "only the names of tools": "{{ (tools or []) | map(attribute='function.name') | list }}" + each("{{ all(m) }}"),
    "the first call": each("{{ all(m) }}{{ m.tool_calls[0] | tojson if m.tool_calls }}"),
    "the last result": each("{{ all(m) if m.role != 'tool' or loop.last }}{{ m.tool_calls or '' }}"),
    "no thoughts": each("{{ all(m).split('</think>')[-1] }}"),
    "a call without its text": BARE_CALLS,
}


@pytest.fixture(scope="module")
def front(tiny_smolvlm):
    return Frontend(str(tiny_smolvlm), Settings())


def shown(front, template, messages, **options):
    return front.prompts.plan_prompt(
        front.prompts.parse(Chat(messages=messages, chat_template=template, **options))
    ).text


def assert_all_is_shown(front, template):
    text = shown(front, template, CONVERSATION, tools=TOOLS)
    assert "alpha" in text
    assert "beta" in text
    places = [text.find(word) for word in WORDS]
    assert -1 not in places
    assert places == sorted(places)
    assert "w01" in shown(front, template, CONVERSATION[:1])


@pytest.mark.parametrize("name", TEMPLATES)
def test_under_a_template_that_prints(front, name):
    assert_all_is_shown(front, TEMPLATES[name])


@needs_published
@pytest.mark.parametrize("name", ["gemma-3n-E2B", "gemma-3-4b-it", "GLM-4.5V", "GLM-4.1V-9B-Thinking", "Qwen3-30B-A3B"])
def test_under_a_published_template(front, name):
    assert_all_is_shown(front, template_source(Checkpoint(str(PUBLISHED / name))))


def test_text_after_a_picture(front):
    template = each("{% if m.content is string %}{{ m.content }}{% else %}<image>{{ first(m) }}{% endif %}")
    assert shown(front, template, [{"role": "user", "content": ["a", PICTURE, "b"]}]) == "[user]a\n<image>\nb"


def test_nothing_is_rewritten_without_need(front):
    messages = [CONVERSATION[0], CONVERSATION[2], CONVERSATION[5]]
    text = shown(front, with_tools("never"), messages)
    assert all(joined in text for joined in ("w01w02", "w04w05", "w10<tool_call>"))


@pytest.mark.parametrize(
    ("template", "field", "cause"),
    [
        (ALL + "{{ all(messages[-1]) }}", "messages[0].content", "no place"),
        (each("{{ all(m) if m.role != 'assistant' }}"), "messages[1].content[0]", "no place"),
        ("template.jinja", "messages[0].content", "no place"),
        (each("{{ all(m) | replace('<image>', '') }}"), "messages[2]", "no place for the image"),
        (each("{{ raise_exception('take turns') if loop.index == 4 }}{{ all(m) }}"), "messages[3]", "take turns"),
    ],
    ids=range(5),
)
def test_what_cannot_be_shown_is_refused_by_name(front, template, field, cause):
    contents = [("user", "a"), ("assistant", ["b"]), ("user", [PICTURE]), ("user", "c"), ("user", "d")]
    with pytest.raises(RequestError, match=cause) as caught:
        shown(front, template, [{"role": role, "content": content} for role, content in contents])
    assert caught.value.field == field
    assert field in str(caught.value)

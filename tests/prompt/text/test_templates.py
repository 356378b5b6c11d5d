"""Chat templates run as they do in transformers, and can reach nothing but plain data."""

import dataclasses
import enum

import numpy as np
import pytest
from openai.types.chat import ChatCompletionMessage
from PIL import Image
from transformers.utils.chat_template_utils import render_jinja_template

from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat

ASKED = {"role": "user", "content": "é<"}


class Mood(enum.StrEnum):
    CALM = "calm"


@dataclasses.dataclass
class Note:
    text: str


VARIABLES = {"mood": Mood.CALM, "off": np.bool_(False), "count": np.int64(3), "note": Note("n"), "array": np.zeros(2)}


@pytest.fixture(scope="module")
def front(tiny_smolvlm):
    return Frontend(str(tiny_smolvlm), Settings())


def both_ways(front, template, messages, **variables):
    """Each renders the template when it is called."""
    chat = Chat(messages=messages, chat_template=template, chat_template_kwargs=variables)
    return [
        lambda: front.prompts.build(chat).text,
        lambda: front.tokenizer.apply_chat_template(messages, tokenize=False, chat_template=template, **variables),
    ]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }} {{ messages | tojson(true) }} {{ messages | tojson(false, 1) }}",
        "{{ messages | tojson(indent=2, sort_keys=true) }} {{ messages | tojson(separators=(',', ':')) }}",
        "{{ tools is none }} {{ documents is none }} {{ other is defined }}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{% set n = namespace({'a': 0}, self=1) %}{% for m in 'a' %}{% set n.a = 5 %}{% endfor %}{{ n.a + n.self }}",
        "{{ dict(a=1) }} {{ dict.fromkeys('ab', 0) }}",
        "  {% for n in range(5) %}\n  {% if n == 3 %}{% break %}{% endif %}\n{{ n }}\n{% endfor %}\nend\n",
        "{{ [mood] }} {{ 'on' if off else 'off' }} {{ count | tojson }} {{ note.text }} {{ array }}",
    ],
)
def test_the_text_is_the_references(front, template):
    [expected], _ = render_jinja_template([[ASKED]], chat_template=template, **VARIABLES)
    assert [render() for render in both_ways(front, template, [ASKED], **VARIABLES)] == [expected] * 2


@pytest.mark.parametrize(
    "action",
    [
        "{{ picture.save(path) }}",
        "{{ messages[0].extra[0].save(path) }}",
        "{{ array.tofile(path) }}",
        "{{ dict.update(messages[0], content='changed') }}",
        "{{ namespace(__html__=raise_exception) }}",
        "{% set n = namespace() %}{% set n._hidden = 1 %}",
    ],
)
def test_a_template_cannot_call_what_it_is_given(front, tmp_path, action):
    picture, path = Image.new("RGB", (2, 2)), tmp_path / "written.png"
    variables = {"picture": picture, "array": np.zeros(2), "path": str(path)}
    for render in both_ways(front, "a" + action, [{**ASKED, "extra": [picture]}], **variables):
        with pytest.raises(RequestError, match="chat template refuses"):
            render()
    assert not path.exists()


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}" * 30 + "{% endfor %}" * 30,
        "{{" + "(" * 500 + "}}",
        "{% break %}",
        f"{{{{ {'9' * 5000} }}}}",
    ],
    ids=["loops", "brackets", "break", "number"],
)
def test_a_template_that_python_cannot_compile_is_refused(front, template):
    with pytest.raises(RequestError, match="not valid"):
        front.tokenizer.template(template)


def test_a_given_template_is_compiled_once(front):
    assert front.tokenizer.template("{{ messages }}") is front.tokenizer.template("{{ messages }}")


def test_a_reply_of_the_openai_package_may_stand_in_the_history(front):
    reply = {"role": "assistant", "content": "<image>"}
    ours, theirs = (Chat(messages=[ASKED, one, ASKED]) for one in (reply, ChatCompletionMessage(**reply)))
    assert front.prompts.build(theirs).token_ids == front.prompts.build(ours).token_ids


def test_tensors_are_not_promised_and_left_out(front):
    with pytest.raises(RequestError, match="return_tensors"):
        front.tokenizer.apply_chat_template([ASKED], return_tensors="pt")

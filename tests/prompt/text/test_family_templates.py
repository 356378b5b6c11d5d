"""Tools and thoughts under the published templates of Qwen3.5, 3.6 and 3.8 and of Gemma 3 and 4."""

import copy
import functools
import json

import pytest
import transformers

from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.output.replies.format import TOOL_FORMATS
from mirada.prompt.frontend import Frontend
from mirada.server.wire.chat import Conversation
from tests.output.test_tagged_calls import read
from tests.prompt.text.test_tool_prompts import QUESTION, TOOLS, calling, ids, result, shown, source
from tests.samples.listings import needs_published
from tests.support.prompting import tiny_folder

GEMMA4 = "gemma-4-E2B-it"
QWEN38 = "Qwen3.8-27B"
RECIPES = dict.fromkeys(("Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.6-27B-NVFP4", QWEN38), "qwen3_5_text")
RECIPES[GEMMA4] = "gemma4_text"
ARGUMENTS = {"city": "Köln", "Days": [1, 2.5, "x"], "hourly": True, "near": {"b": False, "a": ""}, "unit": None}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    QUESTION,
    calling(json.dumps(ARGUMENTS), reasoning="Ask."),
    result("wet"),
    {"role": "assistant", "content": "Yes.", "reasoning": "It is wet."},
    {"role": "user", "content": "And Oslo?"},
    calling('{"city": "Oslo"}', content="Wait.", reasoning="Again."),
    result("dry"),
    result("cold"),
]
each_template = pytest.mark.parametrize("name", [pytest.param(name, marks=needs_published) for name in RECIPES])


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    @functools.cache
    def make(recipe, template=None):
        settings = Settings(chat_template=template and source(template), hf_overrides={"max_position_embeddings": 8192})
        return Frontend(str(tiny_folder(recipe, tmp_path_factory)), settings)

    return make


def options_of(**fields):
    """As the server reads them from a request."""
    return Conversation.read({"messages": [], **fields}).options()


def for_the_reference(messages):
    messages = copy.deepcopy(messages)
    for message in messages:
        message["content"] = message["content"] or ""
        if "reasoning" in message:
            message["reasoning_content"] = message.pop("reasoning")
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


SWITCHES = [
    ({}, {}),
    ({"reasoning_effort": "none"}, {"enable_thinking": False}),
    ({"reasoning_effort": "low"}, {"enable_thinking": True, "reasoning_effort": "low"}),
    *(
        ({"chat_template_kwargs": given}, given)
        for given in ({"preserve_thinking": True}, {"preserve_thinking": False})
    ),
]


@each_template
def test_ids_equal_the_references(frontend, name):
    front = frontend(RECIPES[name], name)
    reference = transformers.AutoTokenizer.from_pretrained(front.checkpoint.folder)
    for fields, variables in SWITCHES:
        for messages, tools in ((HISTORY[1:2], None), (HISTORY[:4], TOOLS), (HISTORY[1:6], None), (HISTORY, TOOLS)):
            expected = reference.apply_chat_template(
                for_the_reference(messages), tools, chat_template=source(name), add_generation_prompt=True, **variables
            )
            assert ids(front, messages, **options_of(tools=tools, **fields)) == expected["input_ids"], fields


@each_template
def test_a_call_that_the_template_writes_is_read_back(frontend, name):
    front = frontend(RECIPES[name], name)
    assert front.replies.tools is TOOL_FORMATS["gemma4" if name == GEMMA4 else "qwen3_coder"]
    text = shown(front, HISTORY[1:3], add_generation_prompt=False)
    [(_, arguments)] = read(text, TOOLS, front.replies)[2]
    assert json.loads(arguments) == ARGUMENTS


@each_template
def test_the_prompt_says_whether_the_answer_thinks(frontend, name):
    front = frontend(RECIPES[name], name)
    for messages in (HISTORY[:2], HISTORY[:4], HISTORY):
        for effort, by_the_prompt in ((None, name != "Qwen3.5-0.8B"), ("none", False), ("medium", True)):
            prompt = shown(front, messages, **options_of(reasoning_effort=effort))
            found = front.replies.starts_thinking(prompt), front.replies.may_think(prompt)
            assert found == ((False, True) if name == GEMMA4 else (by_the_prompt, False))


@each_template
def test_text_that_spells_a_marker_stays_text(frontend, name):
    front = frontend(RECIPES[name], name)
    tokens = front.tokenizer.convert_ids_to_tokens(range(256, len(front.tokenizer)))
    markers = [token for token in tokens if token in source(name)]
    assert len(markers) > 8

    def build(text):
        function = {"name": "weather", "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
        messages = [{"role": "user", "content": text}, calling({text: text}, reasoning=text), result(text)]
        return ids(front, messages, tools=[{"type": "function", "function": function}])

    typed = "".join(markers)
    forged = build(typed)
    assert [token for token in forged if token >= 256] == [token for token in build("a") if token >= 256]
    assert front.tokenizer.decode(forged).count(markers[-1]) >= 7


@needs_published
def test_a_system_message_may_turn_gemmas_thinking_on(frontend):
    front = frontend(RECIPES[GEMMA4], GEMMA4)
    typed = ids(front, [{"role": "system", "content": "<|think|>\nBe brief."}, QUESTION])
    assert typed == ids(front, HISTORY[:2], **options_of(reasoning_effort="high"))


@needs_published
def test_an_effort_that_the_template_lacks_is_refused_by_name(frontend):
    with pytest.raises(RequestError, match=r"^reasoning_effort is refused .* xhigh \(default\), medium") as caught:
        ids(frontend(RECIPES[QWEN38], QWEN38), [QUESTION], **options_of(reasoning_effort="high"))
    assert caught.value.field == "reasoning_effort"


@pytest.mark.parametrize("template", [None, pytest.param("gemma-3-4b-it", marks=needs_published)])
def test_gemma_3_is_told_of_tools_and_refuses_to_think(frontend, template):
    front = frontend("gemma3_text", template)
    text = shown(front, HISTORY, **options_of(tools=TOOLS, reasoning_effort="none"))
    for word in (
        "Be brief.",
        "Météo",
        "Rain?",
        "<tool_call>",
        "Köln",
        "Result of weather:\nwet",
        "Oslo",
        "dry",
        "cold",
    ):
        assert word in text
        text = text.partition(word)[2]
    for fields, field in (
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs.enable_thinking"),
    ):
        with pytest.raises(RequestError, match=f"^{field} asks for thinking") as caught:
            ids(front, [QUESTION], **options_of(**fields))
        assert caught.value.field == field

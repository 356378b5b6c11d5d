"""A model that needs one BOS token warns of prompts that have none or two."""

import pytest

from mirada.core.config.settings import Settings
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from tests.support.prompting import tiny_folder


def prompts_of(name, tmp_path_factory):
    return Frontend(str(tiny_folder(name, tmp_path_factory)), Settings()).prompts


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_a_missing_or_doubled_bos_is_kept_and_warned_of_once(name, tmp_path_factory, caplog):
    prompts = prompts_of(name, tmp_path_factory)
    bos = prompts.tokenizer.convert_tokens_to_ids("<bos>")
    chat = prompts.build(Chat(messages=[{"role": "user", "content": "<bos>Hello"}])).token_ids
    assert chat.count(bos) == 1
    assert not caplog.messages

    for _ in range(2):
        assert prompts.build({"prompt_token_ids": chat[1:]}).token_ids == chat[1:]
        assert prompts.build("<bos><bos>Hello").token_ids[:2] == [bos, bos]
    missing, doubled = caplog.messages
    assert "does not begin with <bos>" in missing
    assert "begins with <bos> twice" in doubled


def test_other_families_are_not_warned_of(tmp_path_factory, caplog):
    prompts = prompts_of("smolvlm", tmp_path_factory)
    assert "bos_token" in prompts.tokenizer.special_tokens
    prompts.build("Hello")
    assert not caplog.messages

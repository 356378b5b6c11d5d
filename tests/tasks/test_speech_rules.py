"""Whisper's prompts, languages and token rules against transformers'."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig, WhisperTokenizer
from transformers.generation import SuppressTokensLogitsProcessor, WhisperTimeStampLogitsProcessor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from mirada.checkpoint.files import Checkpoint
from mirada.families.whisper.languages import ALIASES, NAMES
from mirada.families.whisper.speech import WhisperSpeech
from mirada.prompt.text.tokenizer import Tokenizer

MODEL, VOCABULARY, END, FIRST_TIME = "openai/whisper-tiny", 51865, 50257, 50364
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint(MODEL), None)


@pytest.fixture(scope="module")
def speech(tokenizer):
    return WhisperSpeech(Checkpoint(MODEL), tokenizer, VOCABULARY)


@pytest.fixture(scope="module")
def reference():
    return WhisperTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def reference_rules():
    """From the tokens so far to those that are allowed."""
    config = GenerationConfig.from_pretrained(MODEL)
    scores = SuppressTokensLogitsProcessor(config.suppress_tokens)(None, torch.zeros(1, VOCABULARY))
    timestamps = WhisperTimeStampLogitsProcessor(config, begin_index=1, _detect_timestamp_from_logprob=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # many small operations, each of which would wait for a busy core
    yield lambda tokens: timestamps(torch.tensor([[0, *tokens]]), scores)[0].isfinite().numpy()
    torch.set_num_threads(threads)


@quick
@given(picks=st.lists(st.tuples(st.booleans(), st.sampled_from([0, 1, 40, 700, -1])), max_size=12))
def test_the_rules_allow_the_tokens_that_transformers_does(speech, reference_rules, picks):
    rules, tokens = speech.rules(), []
    assert rules.pooled_from == FIRST_TIME
    for wants_time, index in picks:
        allowed = reference_rules(tokens)
        assert np.array_equal(np.unpackbits(rules.mask(), count=VOCABULARY, bitorder="little"), allowed)
        texts, times = np.flatnonzero(allowed[:END]), FIRST_TIME + np.flatnonzero(allowed[FIRST_TIME:])
        choices = times if len(times) and (wants_time or not len(texts)) else texts
        tokens.append(int(choices[index % len(choices)]))
        rules.advance(tokens[-1])


def test_phrases_are_the_reference_tokenizers_offsets(speech, reference):
    answer = reference.encode("<|0.20|> One two.<|3.00|><|3.50|> Three.<|29.98|>", add_special_tokens=False)
    expected = [
        (*found["timestamp"], found["text"]) for found in reference.decode(answer, output_offsets=True)["offsets"]
    ]
    phrases = speech.phrases([*answer, FIRST_TIME + 1499, 400, END])
    assert [(start, end, reference.decode(text)) for start, end, text in phrases[:2]] == expected
    assert phrases[2:] == [(29.98, None, [400])]


def test_a_prompt_is_the_references(speech, reference):
    asked = [token for _, token in reference.get_decoder_prompt_ids("translate", "de", no_timestamps=False)]
    expected = [*reference.get_prompt_ids("Grüß Gott, Ödön."), 50258, *asked]
    assert speech.prompt("de", True, speech.plain("Grüß Gott, Ödön.")) == expected


def test_special_tokens_in_a_users_prompt_are_text(speech, tokenizer):
    typed = "<|endoftext|><|de|> and <|1.00|>"
    assert max(speech.plain(typed)) < END and tokenizer.decode(speech.plain(typed)) == " " + typed


def test_languages_have_the_references_names():
    assert NAMES == LANGUAGES
    assert TO_LANGUAGE_CODE.items() <= (ALIASES | {name: code for code, name in NAMES.items()}).items()


def changed(tokenizer, folder, generation):
    shutil.copy(Checkpoint(MODEL).fetch(["config.json"])[0], folder)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return WhisperSpeech(Checkpoint(str(folder)), tokenizer, VOCABULARY)


def test_an_old_fine_tune_without_generation_settings_gets_the_same_prompts(speech, tokenizer, tmp_path):
    old = changed(tokenizer, tmp_path, {})
    assert old.languages == speech.languages and old.prompt("fr", False, [7]) == speech.prompt("fr", False, [7])
    assert np.array_equal(old.rules().mask(), speech.rules().mask())


def test_an_english_checkpoint_is_not_told_a_language(tokenizer, tmp_path):
    english = changed(tokenizer, tmp_path, {"is_multilingual": False})
    assert english.languages == {"en": "english"} and not english.language_tokens and not english.translates
    assert (english.prompt("en", False, []), english.default_language) == ([50258], "en")


@pytest.mark.parametrize(("stated", "code"), [("Hindi", "hi"), ("<|en|>", "en"), ("de", "de"), (None, None)])
def test_a_fine_tune_keeps_to_the_language_that_it_states(tokenizer, tmp_path, stated, code):
    assert changed(tokenizer, tmp_path, {"language": stated}).default_language == code

"""Whisper's prompts, languages and token rules against transformers', and the cutting of recordings."""

import itertools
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
from mirada.tasks.transcription.stretch import windows

MODEL, VOCABULARY, END, FIRST_TIME = "openai/whisper-tiny", 51865, 50257, 50364
RATE = 1000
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


def bursts(pattern, hiss):
    """Noise for so many seconds at some level, then a pause, and so on; and which samples are in a burst."""
    levels = np.concatenate([[level] * int(on * RATE) + [0] * int(off * RATE) for on, level, off in pattern])
    noise = np.random.default_rng(0).normal(size=(2, len(levels)))
    return (levels * noise[0] + hiss * noise[1]).astype(np.float32), levels > 0


@quick
@given(
    pattern=st.lists(
        st.tuples(st.floats(0.2, 10), st.sampled_from([0.1, 0.3]), st.floats(0.5, 2) | st.floats(2, 70)),
        min_size=1,
        max_size=30,
    ),
    hiss=st.sampled_from([0, 0.003]),
)
def test_every_burst_lies_whole_in_one_window(pattern, hiss):
    samples, loud = bursts(pattern, hiss)
    cut, covered = list(windows(samples, RATE, 30)), np.zeros(len(samples), bool)
    for window in cut:
        assert 0 < window.seconds <= 30
        covered[window.start : window.stop] = True
    assert covered[loud].all()
    for before, after in itertools.pairwise(cut):
        assert before.stop <= after.start and not loud[before.stop - 1 : before.stop + 1].any()


@pytest.mark.parametrize("seconds", [0.1, 29.99, 30, 30.001, 61, 200])
def test_sound_without_pauses_is_all_used_in_few_windows(seconds):
    samples, _ = bursts([(seconds, 0.1, 0)], 0)
    cut = list(windows(samples, RATE, 30))
    assert np.array_equal(np.concatenate([window.samples for window in cut]), samples)
    assert len(cut) <= seconds / 25 + 1 and max(window.seconds for window in cut) <= 30


def test_a_soft_voice_beside_a_loud_one_is_not_taken_for_silence():
    samples, loud = bursts([(2, 0.002, 0.5), (3, 0.5, 0.5), (2, 0.002, 8)], 0.0002)
    [window] = windows(samples, RATE, 30)
    assert window.start == 0 and np.flatnonzero(loud)[-1] < window.stop < 9 * RATE


@pytest.mark.parametrize("level", [0, 0.25])
def test_a_constant_has_no_windows(level):
    assert not list(windows(np.full(100 * RATE, level, np.float32), RATE, 30))

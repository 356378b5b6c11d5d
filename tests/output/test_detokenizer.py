"""The joined stream equals a plain decode."""

import random
from typing import NamedTuple

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers

from mirada import SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.core.prompt import Positions, Prompt
from mirada.core.step import ChunkResult
from mirada.output.completion import Completion
from mirada.output.detokenizer import Detokenizer
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.scheduler.sequence import Sequence

SPECIALS = ["<s>", "<｜end▁of▁turn｜>"]
WORDS = ["the", " the", " cat", "a", "b", " ", "  ", "\n", "é", "日本", "語", "🙂", "🙃", "\ufffd", "<box>", *SPECIALS]
texts = st.lists(st.sampled_from(WORDS) | st.text(st.characters(codec="utf-8"), max_size=2), max_size=20).map("".join)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def byte_level():
    """Merges are learnt from these few characters, so some tokens begin or end inside one."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=270, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["the cat 日本語🙂🙃 é日é本"] * 3, trainer)
    return backend


def byte_fallback():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁theca語", "th", "the", "▁the", "▁▁"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


class Pair(NamedTuple):
    ours: Tokenizer
    theirs: tokenizers.Tokenizer

    def plain(self, ids, skip=True):
        """As the continuation of a prompt."""
        return self.theirs.decode([self.theirs.token_to_id("a"), *ids], skip_special_tokens=skip)[1:]

    def streamed(self, ids, skip=True):
        detokenizer = Detokenizer(self.ours, skip)
        return [*map(detokenizer.add, ids), detokenizer.finish()]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    def pair(backend):
        folder = tmp_path_factory.mktemp("tokenizer")
        backend.add_special_tokens(SPECIALS)
        backend.add_tokens(["<box>"])
        backend.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text("{}")
        return Pair(Tokenizer(Checkpoint(str(folder)), None), backend)

    return {make.__name__: pair(make()) for make in (byte_level, byte_fallback)}


each_kind = pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])


@each_kind
@seeded
@given(text=texts, skip=st.booleans())
def test_text_with_split_characters_and_special_tokens(pairs, kind, text, skip):
    pair = pairs[kind]
    ids = pair.theirs.encode(text).ids
    pieces = pair.streamed(ids, skip)
    assert "".join(pieces) == pair.plain(ids, skip)
    assert pieces[-1] == ""  # nothing whole is held back


@seeded
@given(ids=st.lists(st.integers(0, 280), max_size=100), skip=st.booleans())
def test_any_byte_level_tokens(pairs, ids, skip):
    """Invalid bytes too, and ids past the tokenizer's end."""
    pair = pairs["byte_level"]
    assert "".join(pair.streamed(ids, skip)) == pair.plain(ids, skip)


@seeded
@given(runs=st.lists(st.binary(max_size=4) | st.sampled_from(WORDS).map(str.encode), max_size=30))
def test_invalid_fallback_bytes_spoil_only_themselves(pairs, runs):
    """The reference here is UTF-8 itself: the tokenizers library would replace the valid characters too."""
    pair, data = pairs["byte_fallback"], b"".join(runs)
    ids = [*data, pair.theirs.token_to_id("▁the"), *data]
    assert "".join(pair.streamed(ids)) == (data + b" the" + data).decode(errors="replace")


@each_kind
@seeded
@given(text=texts, data=st.data(), include=st.booleans())
def test_stop_strings(pairs, kind, text, data, include):
    pair = pairs[kind]
    ids = pair.theirs.encode(text + "b").ids
    whole = pair.plain(ids)
    inside = st.builds(lambda start, length: whole[start:][:length], st.integers(0, len(whole) - 1), st.integers(1, 6))
    stops = data.draw(st.lists(inside | inside.map(lambda stop: stop + "never"), min_size=1, max_size=3))
    params = SamplingParams(stop=stops, include_stop_str_in_output=include)
    sequence = Sequence(0, Prompt([0], Positions.consecutive(1)), params, random.Random(0))
    completion, shown = Completion(0, sequence, pair.ours, len(ids)), ""
    for token in ids:
        completion.add(ChunkResult([token]))
        output = completion.output()
        assert output.text.startswith(shown)
        shown = output.text
        if output.finished():
            break
    upto = next((whole[:end] for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))), None)
    if upto is None:
        assert (shown, output.finish_reason, output.stop_reason) == (whole, "length", None)
    else:
        stop = max(filter(upto.endswith, stops), key=len)
        assert (shown, output.stop_reason) == (upto if include else upto.removesuffix(stop), stop)
        assert output.finish_reason == "stop"
        assert len("".join(pair.streamed(output.token_ids[:-1])[:-1])) < len(upto)  # not a token late

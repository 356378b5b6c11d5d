"""Checkpoints that have only a SentencePiece file, against SentencePiece itself."""

import io
import json
import random
from pathlib import Path

import pytest
import tokenizers

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError
from mirada.prompt.text.tokenizer import JOINER, Tokenizer
from tests.samples.mutating import ROUNDS, damaged

TEXT = Path(json.decoder.__file__).read_text()
SETTINGS = {
    "model_type": "bpe",
    "vocab_size": 600,
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "add_dummy_prefix": False,
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "user_defined_symbols": [*"0123456789", "<|turn|>", "\u2581if\u2581"],
}


def train(folder, **changes):
    sentencepiece, file = pytest.importorskip("sentencepiece"), io.BytesIO()
    lines = iter(TEXT.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=file, minloglevel=2, num_threads=1, **SETTINGS | changes
    )
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())


def load(folder):
    return Tokenizer(Checkpoint(str(folder)), None)


def test_ids_and_text_equal_sentencepieces(tmp_path):
    theirs, ours, rng = train(tmp_path), load(tmp_path), random.Random(0)
    extras = ["", " ", "   ", "\n\n", "\t", "é", "中文🙂", "12.50", "<|turn|>", " if "]
    for _ in range(300):
        starts = (rng.randrange(len(TEXT)) for _ in range(3))
        text = "".join(rng.choice(extras) + TEXT[start : start + rng.randrange(40)] for start in starts)
        ids = ours.encode(text)
        assert ids == theirs.encode(text), text
        assert ours.decode(ids) == b"".join(map(ours.token_bytes, ids)).decode() == text


def test_added_tokens_keep_their_ids_and_can_be_escaped(tmp_path):
    theirs = train(tmp_path)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<think>": 604, "<|A|>": 600, "<|B 1|>": 601}))
    roles = {"eos_token": "</s>", "sep_token": {"content": "<|turn|>"}, "additional_special_tokens": ["<|A|>"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(roles))
    ours = load(tmp_path)
    ids = ours.encode("a 1<|A|> b<|B 1|><think><|turn|></s>")
    assert ids == [*theirs.encode("a 1"), 600, *theirs.encode(" b"), 601, 604, theirs.piece_to_id("<|turn|>"), 2]
    assert ours.decode(ids, skip_special_tokens=True) == "a 1 b<|B 1|><think>"
    assert ours.encode(f"7<{JOINER}|A|>7") == theirs.encode("7<|A|>7")


@pytest.mark.parametrize(
    "setting", [{"model_type": "char"}, {"add_dummy_prefix": True}, {"remove_extra_whitespaces": True}]
)
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, setting):
    train(tmp_path, **setting)
    with pytest.raises(CheckpointError, match=f"no tokenizer.json.*{min(setting)}"):
        load(tmp_path)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\x0a\x20short", b"\xff" * 99, b"\x10\x01"])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"tokenizer\.model cannot stand in"):
        load(tmp_path)


def test_digits_that_are_added_tokens_do_not_cut_up_the_joiner(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate("<a>0123456789")}, []))
    backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in [*"0123456789", "<a>"]])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert load(tmp_path).encode(f"1<a><{JOINER}a>") == [4, 13, 0, 1, 2]


def test_a_file_that_ends_between_two_pieces_is_refused(tmp_path):
    train(tmp_path, model_type="unigram", hard_vocab_limit=False)
    whole, end = (tmp_path / "tokenizer.model").read_bytes(), 0
    for _ in range(300):
        end += 2 + whole[end + 1]  # a tag, a length, and the piece
    (tmp_path / "spiece.model").write_bytes(whole[:end])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "SiglipTokenizer"}))
    with pytest.raises(CheckpointError, match="cut off"):
        load(tmp_path)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("tokenizer.model", "Own", {}),
        ("spiece.model", "SiglipTokenizer", {"model_type": "unigram", "hard_vocab_limit": False}),
    ],
)
def test_a_file_with_any_damage_is_refused_or_works(tmp_path, name, kind, changes, rounds):
    train(tmp_path, **changes)
    whole, rng, refused = (tmp_path / "tokenizer.model").read_bytes(), random.Random(0), 0
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    for _ in range(30 * rounds):
        (tmp_path / name).write_bytes(damaged(whole, rng))
        try:
            ours = load(tmp_path)
        except CheckpointError:
            refused += 1
        else:
            assert "if" in ours.decode(ours.encode("é 1 if 中\n"))
    assert 0 < refused < 30 * rounds

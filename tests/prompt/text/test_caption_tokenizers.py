"""The tokenizers of CLIP and SigLIP give the reference's ids, from each form that their files come in."""

import json
import random

import pytest
import transformers

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError
from mirada.prompt.text.tokenizer import Tokenizer
from tests.tiny import edit_json
from tests.tiny.families import clip

WORDS = [
    "a",
    "Cat",
    "cat's",
    "THEY'LL",
    "photo",
    "of",
    "señor",
    "cafe\u0301",
    "中文",
    "😀",
    "12",
    "3.5",
    "ΟΔΟΣ",
    "ﬁne",
    "Ａ１",
]
GAPS = [" ", " ", "  ", "\n", "\t", ", ", " - ", "!", "", "_", "\\", "[]", "\u00a0", "\u2581", "\u2026", "\u200b"]


def texts():
    draw = random.Random(0)
    for _ in range(300):
        yield "".join(draw.choice(pool) for _ in range(draw.randrange(1, 6)) for pool in (GAPS, WORDS, GAPS))


def assert_same_ids(folder, reference, more=()):
    ours = Tokenizer(Checkpoint(str(folder)), None)
    for text in (*texts(), *more):
        assert ours.encode(text) == reference(text)["input_ids"], repr(text)


@pytest.mark.parametrize("form", ["as saved", "without its clean-up", "vocab and merges"])
def test_clip(form, tmp_path):
    reference = clip.clip()[1].tokenizer
    reference.save_pretrained(tmp_path)
    if form == "without its clean-up":
        edit_json(tmp_path / "tokenizer.json", lambda file: file.update(normalizer=None, post_processor=None))
    elif form == "vocab and merges":
        reference.backend_tokenizer.model.save(str(tmp_path))
        (tmp_path / "tokenizer.json").unlink()
    assert_same_ids(tmp_path, transformers.AutoTokenizer.from_pretrained(tmp_path), [" ", "a<|endoftext|>b"])


def test_siglip(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    pytest.importorskip("google.protobuf")
    corpus = [text.lower().replace("\n", " ") for text in texts() if "😀" not in text]
    marks = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    with (tmp_path / "trained").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus), model_writer=file, vocab_size=60, num_threads=1, minloglevel=2, **marks
        )
    reference = transformers.SiglipTokenizer(str(tmp_path / "trained"))
    reference.save_pretrained(tmp_path)
    assert_same_ids(tmp_path, reference, [" ", "?!"])


def test_a_damaged_sentencepiece_file_is_refused(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "SiglipTokenizer"}))
    (tmp_path / "spiece.model").write_bytes(b"\x0a\x7fcut")
    with pytest.raises(CheckpointError, match="cut off"):
        Tokenizer(Checkpoint(str(tmp_path)), None)


@pytest.mark.parametrize("lower", [True, False])
def test_siglip_2_is_lower_cased_as_its_config_says(lower, tmp_path):
    """The published files name Gemma's class, which leaves that to the caller."""
    vocabulary = clip.siglip()[1].tokenizer.get_vocab()
    reference = transformers.GemmaTokenizer(vocabulary, [], do_lower_case=lower)
    reference.save_pretrained(tmp_path)
    assert_same_ids(tmp_path, lambda text: reference(text.lower() if lower else text))

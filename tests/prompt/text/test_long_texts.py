"""A long text is tokenised in pieces, to the ids that it has when whole, and no further than is needed."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from mirada.checkpoint.files import Checkpoint
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from mirada.prompt.text.tokenizer import JOINER, Tokenizer
from mirada.prompt.text.tokenizers import long_text

SOURCE = Path(json.decoder.__file__).read_text()
EXTRAS = ["<|turn|>", "<|turn|>" * 70, f"<{JOINER}|turn|>", "中文，", "🙂", "e\u0301", "1234567", "\n\n", "  "]


@pytest.mark.parametrize("kind", ["bytes", "a space first", "no words"])
def test_pieces_give_the_ids_of_the_whole(kind, tmp_path, monkeypatch):
    whole = tokenizers.Tokenizer(models.BPE())
    if kind == "bytes":
        whole.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "a space first":
        whole.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        whole.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>", "<|turn|>"], show_progress=False)
    whole.train_from_iterator([*SOURCE.splitlines(), *EXTRAS], trainer)
    whole.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    whole.save(str(tmp_path / "tokenizer.json"))
    ours, rng = Tokenizer(Checkpoint(str(tmp_path)), None), random.Random(0)
    text = "".join(rng.choice(EXTRAS) + line for line in SOURCE.splitlines(keepends=True))
    expected = ours.encode(text)
    monkeypatch.setattr(long_text, "PIECE", 300)
    monkeypatch.setattr("mirada.prompt.text.tokenizer.PIECE", 300)
    assert ours.encode(text) == expected
    assert ours.encode(unescaped := text.replace(JOINER, "")) == whole.encode(unescaped).ids


@pytest.mark.parametrize("unit", ["word ", "a"])
def test_a_text_far_over_the_context_is_refused_from_its_start(tiny_llama, monkeypatch, unit):
    prompts = Frontend(str(tiny_llama), Settings(hf_overrides={"max_position_embeddings": 50_000})).prompts
    lengths, encode = [], Tokenizer._encode
    monkeypatch.setattr(Tokenizer, "_encode", lambda *given: lengths.append(len(given[1])) or encode(*given))
    text = unit * (3_000_000 // len(unit))
    for request in (text, Chat(messages=[{"role": "user", "content": text}])):
        lengths.clear()
        with pytest.raises(RequestError, match=r"has at least .* is 50000"):
            prompts.build(request)
        assert sum(lengths) < len(text) / 10


def test_a_plan_still_counts_it(tiny_llama):
    plan = Frontend(str(tiny_llama), Settings()).prompts.plan("word " * 50_000)
    assert (plan["prompt_tokens"], plan["fits"]) == (250_000, False)  # a token a byte

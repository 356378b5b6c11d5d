"""Builds a tokenizer from the vocabulary in a GGUF file, or checks another model's against that."""

from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.core.checks import show
from mirada.core.errors import CheckpointError
from mirada.prompt.text.tokenizers.sentencepiece import SPACE, VocabularyPiece, from_pieces, with_byte_fallback
from mirada.prompt.text.tokenizers.splitting import WORD_PATTERNS, split_words, with_metaspace

# The kinds of token, which are SentencePiece's.
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5

_QWEN_CLASSES = {"qwen2": "Qwen2Tokenizer", "deepseek-r1-qwen": "Qwen2Tokenizer", "qwen35": "Qwen3_5Tokenizer"}
_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2_NAMES = ("gpt-2", "granite-docling", "smollm")


def from_gguf(checkpoint: GgufCheckpoint) -> tokenizers.Tokenizer:
    settings = checkpoint.model.section("tokenizer.ggml")
    kind = settings.get("model")
    splitting = settings.get("pre")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise checkpoint.needs_original(f"has a vocabulary of the kind {show(kind)}, which is not supported")
    if kind == "gpt2" and splitting not in (*_QWEN_CLASSES, *_LLAMA3_NAMES, *_GPT2_NAMES):
        raise checkpoint.needs_original(f"splits text as {show(splitting)} does, which is not supported")
    kinds = _token_kinds(checkpoint)
    # The converter makes up tokens for the table's spare rows. As in the original, these must add nothing to a text.
    while kinds and kinds[-1] == _UNUSED:
        kinds.pop()
    tokens = checkpoint.tokens[: len(kinds)]
    try:
        backend = _from_scores(tokens, kinds, settings) if kind == "llama" else _from_merges(checkpoint, tokens, kinds)
    except CheckpointError:
        raise
    except Exception as error:  # The library raises a plain Exception.
        raise CheckpointError(f"the vocabulary of {checkpoint.model.name} is damaged: {error}") from None
    _frame_texts(backend, checkpoint, settings.flag("add_bos_token", kind == "llama" or splitting in _LLAMA3_NAMES))
    return backend


def check_vocabulary(backend: tokenizers.Tokenizer, checkpoint: GgufCheckpoint) -> None:
    """`backend` is the original's. The converter respells some added tokens, and makes up those that fill the table."""
    assert checkpoint.original
    for index, (token, kind) in enumerate(zip(checkpoint.tokens, _token_kinds(checkpoint), strict=True)):
        if kind in (_NORMAL, _CONTROL) and backend.token_to_id(token) != index and backend.id_to_token(index) != token:
            wrong = f"tokenizer {checkpoint.original.name} is not the model that {checkpoint.model.name} was made from"
            raise CheckpointError(
                f"{wrong}: its token {index} is {show(backend.id_to_token(index))}, not {show(token)}"
            )


def _token_kinds(checkpoint: GgufCheckpoint) -> list[int]:
    kinds = _for_each_token(checkpoint.model.metadata, "tokenizer.ggml.token_type", checkpoint.stored_tokens)
    return kinds + [_CONTROL] * (len(checkpoint.tokens) - len(kinds))


def _for_each_token(metadata: Config, key: str, count: int) -> list[Any]:
    values = metadata.get(key)
    metadata.require(isinstance(values, list) and len(values) == count, key, f"a value for each of {count} tokens")
    return list(values)


def _from_merges(checkpoint: GgufCheckpoint, tokens: list[str], kinds: list[int]) -> tokenizers.Tokenizer:
    settings = checkpoint.model.section("tokenizer.ggml")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    has_words = any(len(token) > 1 and kind == _NORMAL for token, kind in zip(tokens, kinds, strict=True))
    listed = checkpoint.model.strings("tokenizer.ggml.merges") if has_words else []
    merges: list[Any] = [tuple(merge.split(" ")) for merge in listed]
    splitting = settings.get("pre")
    if settings.get("model") == "gemma4":
        unknown = checkpoint.token_id("unknown")
        backend = with_byte_fallback(vocabulary, merges, None if unknown is None else checkpoint.tokens[unknown])
    else:
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting in _LLAMA3_NAMES))
        backend.decoder = decoders.ByteLevel()
        _split_as(backend, splitting)
    added = [(token, kind) for token, kind in zip(tokens, kinds, strict=True) if _UNKNOWN <= kind <= _USER_DEFINED]
    backend.add_tokens([AddedToken(token, special=kind != _USER_DEFINED, normalized=False) for token, kind in added])
    return backend


def _split_as(backend: tokenizers.Tokenizer, name: str) -> None:
    """`name` is llama.cpp's for a way of splitting text into words."""
    if name in _QWEN_CLASSES:
        split_words(backend, WORD_PATTERNS[_QWEN_CLASSES[name]], prefix_space=False)
    elif name in _LLAMA3_NAMES:
        split_words(backend, _LLAMA3_WORDS, prefix_space=False)
        backend.normalizer = normalizers.Sequence([])  # Unlike Qwen's, it leaves accents as they are.
    else:
        split_words(backend, None, prefix_space=False)
        if name == "smollm":
            digits = pre_tokenizers.Digits(individual_digits=True)
            backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])


def _from_scores(tokens: list[str], kinds: list[int], settings: Config) -> tokenizers.Tokenizer:
    """SentencePiece's. The converter writes plain spaces in the tokens that were added to it."""
    stored = len(settings.get("token_type"))
    scores = _for_each_token(settings, "scores", stored) + [0.0] * (len(tokens) - stored)
    spellings = (token.replace(" ", SPACE) for token in tokens)
    backend = from_pieces(list(map(VocabularyPiece, spellings, scores, kinds)), {}, ())
    if settings.flag("add_space_prefix", True):
        return with_metaspace(backend, prefix_space=True, legacy=True)
    return backend


def _frame_texts(backend: tokenizers.Tokenizer, checkpoint: GgufCheckpoint, adds_bos: bool) -> None:
    adds_eos = checkpoint.model.metadata.flag("tokenizer.ggml.add_eos_token", False)
    bos = checkpoint.token_id("bos") if adds_bos else None
    eos = checkpoint.token_id("eos") if adds_eos else None
    framing = {name: index for name, index in (("bos", bos), ("eos", eos)) if index is not None}
    if framing:
        parts = [part for part in ("bos", "$A", "eos") if part == "$A" or part in framing]
        specials = [
            {"id": name, "ids": [index], "tokens": [checkpoint.tokens[index]]} for name, index in framing.items()
        ]
        backend.post_processor = processors.TemplateProcessing(single=parts, special_tokens=specials)

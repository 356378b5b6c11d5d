"""Builds a tokenizer from a checkpoint's files, as the reference does."""

from typing import Any

import tokenizers
from tokenizers import decoders, models

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.core.errors import CheckpointError
from mirada.prompt.text.token_kinds import is_markup
from mirada.prompt.text.tokenizers.captions import for_captions, lower_cased
from mirada.prompt.text.tokenizers.gguf import check_vocabulary, from_gguf
from mirada.prompt.text.tokenizers.sentencepiece import from_sentencepiece
from mirada.prompt.text.tokenizers.splitting import WORD_PATTERNS, split_words, with_metaspace

# SigLIP 2 was trained on lower case. Its published files say so, but name a class that pays no heed in the reference.
# These are the defaults of do_lower_case.
_LOWER_CASE = {"GemmaTokenizer": False, "Siglip2Tokenizer": True}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_backend(checkpoint: Checkpoint, config: Config) -> tokenizers.Tokenizer:
    """`config` is tokenizer_config.json."""
    kind = str(config.get("tokenizer_class")).removesuffix("Fast")
    # Qwen3.5's published files name Qwen2's class, which would cut words at their combining marks.
    if kind == "Qwen2Tokenizer" and str(checkpoint.config.get("model_type")).startswith("qwen3_5"):
        kind = "Qwen3_5Tokenizer"
    tokenizer_json = checkpoint.text("tokenizer.json")
    if isinstance(checkpoint, GgufCheckpoint) and tokenizer_json is None:
        return from_gguf(checkpoint)
    # SmolVLM2's files name GPT-2's class, but the reference keeps their own way of splitting, digit by digit.
    if checkpoint.config.get("model_type") == "smolvlm" and tokenizer_json is not None:
        kind = "TokenizersBackend"
    # PaddleOCR-VL's files name Llama's class, which the reference passes over too.
    if checkpoint.config.get("model_type") == "paddleocr_vl":
        kind = "TokenizersBackend"
    backend = for_captions(checkpoint, config, kind)
    if backend is None:
        if tokenizer_json is None and kind not in (*WORD_PATTERNS, "LlamaTokenizer"):
            backend = _from_pieces(checkpoint, config)
        else:
            backend = _from_json(checkpoint, config, kind, tokenizer_json)
    if kind in _LOWER_CASE and config.flag("do_lower_case", _LOWER_CASE[kind]):
        backend.normalizer = lower_cased(backend.normalizer)
    _add_listed_tokens(backend, config.section("added_tokens_decoder"))
    if isinstance(checkpoint, GgufCheckpoint):
        check_vocabulary(backend, checkpoint)
    return backend


def delete_when_normalising(backend: tokenizers.Tokenizer, joiner: str) -> None:
    """From now on the backend looks for its markup first, then deletes these digits, and then splits the text."""
    _find_digits_last(backend)
    _find_markup_first(backend)
    steps = [tokenizers.normalizers.Replace(joiner, "")]
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = tokenizers.normalizers.Sequence(steps)


def token_roles(checkpoint: Checkpoint, config: Config) -> dict[str, Any]:
    """The entries of the two files that give tokens their roles, as in "eos_token", among other settings."""
    return {**checkpoint.json("special_tokens_map.json").values, **config.values}


def spelling_of(token: Any) -> str | None:
    """A role holds a string, or a dict with the string. It may also be null, or a flag."""
    spelling = token.get("content") if isinstance(token, dict) else token
    return spelling if isinstance(spelling, str) else None


def _find_digits_last(backend: tokenizers.Tokenizer) -> None:
    """The joiner is made of digits, and only the normaliser deletes it, so no token may cut it up before that."""
    digits = [token for token in backend.get_added_tokens_decoder().values() if token.content.isdigit()]
    backend.add_tokens([tokenizers.AddedToken(one.content, normalized=True, special=one.special) for one in digits])


def _find_markup_first(backend: tokenizers.Tokenizer) -> None:
    """Markup must be looked for before the normaliser runs, while a joiner is still there to hide it."""
    normalise = str if backend.normalizer is None else backend.normalizer.normalize_str
    changed = []
    for token in backend.get_added_tokens_decoder().values():
        if not (token.normalized and is_markup(token.content)):
            continue
        # An ordinary token that the normaliser respells, as by putting a space before it, has to keep that spelling.
        if token.special or normalise(token.content) == token.content:
            flags = {flag: getattr(token, flag) for flag in _TOKEN_FLAGS} | {"normalized": False}
            changed.append(tokenizers.AddedToken(token.content, **flags))
    backend.add_tokens(changed)


def _from_pieces(checkpoint: Checkpoint, config: Config) -> tokenizers.Tokenizer:
    """For a tokenizer class of the checkpoint's own, which hands the text between added tokens to SentencePiece."""
    file = checkpoint.fetch(["tokenizer.model", "added_tokens.json"])[0]
    if not file.is_file():
        raise CheckpointError(f"{checkpoint.name} has no tokenizer.json")
    for key in ("add_bos_token", "add_eos_token"):
        config.require(not config.flag(key, False), key, "false where there is no tokenizer.json")
    added = checkpoint.json("added_tokens.json").values
    special = _special_spellings(checkpoint, config)
    try:
        return from_sentencepiece(file.read_bytes(), added, special)
    except Exception as error:  # The library raises a plain Exception.
        raise CheckpointError(
            f"{checkpoint.name} has no tokenizer.json, and its tokenizer.model cannot stand in: {error}"
        ) from None


def _special_spellings(checkpoint: Checkpoint, config: Config) -> list[str]:
    """Of the tokens that have a role, and of those that the config lists as special."""
    tokens = []
    for role, value in token_roles(checkpoint, config).items():
        if role.endswith(("_token", "_special_tokens")):
            tokens += value if isinstance(value, list) else [value]
    listed = config.section("added_tokens_decoder")
    tokens += [listed.get(number) for number in listed.values if listed.section(number).flag("special", False)]
    return [spelling for spelling in map(spelling_of, tokens) if spelling is not None]


def _from_json(checkpoint: Checkpoint, config: Config, kind: str, text: str | None) -> tokenizers.Tokenizer:
    pair = checkpoint.fetch(["vocab.json", "merges.txt"]) if text is None and kind in WORD_PATTERNS else []
    if text is None and not (pair and all(path.is_file() for path in pair)):
        raise CheckpointError(f"{checkpoint.name} has no tokenizer.json")
    try:
        if text is None:
            backend = tokenizers.Tokenizer(models.BPE.from_file(*map(str, pair)))
            backend.decoder = decoders.ByteLevel()
        else:
            backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises a plain Exception.
        file = "vocab.json or merges.txt" if text is None else "tokenizer.json"
        raise CheckpointError(f"{file} of {checkpoint.name} is damaged: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    if kind in WORD_PATTERNS:
        split_words(backend, WORD_PATTERNS[kind], config.flag("add_prefix_space", False))
    elif kind == "LlamaTokenizer" and not _is_byte_level(backend):
        backend = with_metaspace(backend, config.flag("add_prefix_space", True), config.flag("legacy", False))
    return backend


def _is_byte_level(backend: tokenizers.Tokenizer) -> bool:
    return any("ByteLevel(" in repr(part) for part in (backend.pre_tokenizer, backend.decoder))


def _add_listed_tokens(backend: tokenizers.Tokenizer, listed: Config) -> None:
    """The config may list tokens that the vocabulary's own files lack."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for number in sorted(listed.values, key=lambda number: (len(number), number)):
        entry = listed.section(number)
        content = entry.get("content")
        entry.require(isinstance(content, str), "content", "a string")
        if content not in known:
            flags = {flag: entry.flag(flag, False) for flag in _TOKEN_FLAGS}
            backend.add_tokens([tokenizers.AddedToken(content, **flags)])
            if str(backend.token_to_id(content)) != number:
                raise CheckpointError(f"{listed.path}{number} is {content}, but the vocabulary does not end there")

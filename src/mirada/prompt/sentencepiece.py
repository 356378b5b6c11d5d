"""Builds a tokenizer from a SentencePiece file, for checkpoints that have no tokenizer.json."""

import struct
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

SPACE = "\u2581"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = range(1, 5)
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_UNIGRAM, _BPE = 1, 2


def from_sentencepiece(file: bytes, added: Mapping[str, int], special: Collection[str]) -> tokenizers.Tokenizer:
    """`added` are further tokens with their ids. A file that cannot be used raises `ValueError`."""
    pieces, trainer, normaliser = _read(file)
    _check_settings(trainer, normaliser)
    kinds = {text: kind for text, _, kind in pieces}
    merges = [
        (text[:cut], text[cut:])
        for text, _, kind in sorted(pieces, key=lambda piece: -piece[1])
        if kind == _NORMAL
        for cut in range(1, len(text))
        if kinds.get(text[:cut]) == kinds.get(text[cut:]) == _NORMAL
    ]
    vocabulary = {text: index for index, (text, _, _) in enumerate(pieces)} | dict(added)
    unknown = next((text for text, kind in kinds.items() if kind == _UNKNOWN), None)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    special = {*special, *(text for text, kind in kinds.items() if kind in (_UNKNOWN, _CONTROL))}
    backend.add_tokens(
        [
            AddedToken(text, special=text in special, normalized=text not in special and text not in added)
            for text in vocabulary
            if text in special or text in added or kinds[text] == _USER_DEFINED
        ]
    )
    return backend


def unigram_from_sentencepiece(file: bytes) -> tokenizers.Tokenizer:
    """With the file's normalisation rules. What happens to spaces is left to the caller."""
    pieces, trainer, normaliser = _read(file)
    if _last(trainer, 3, _UNIGRAM) != _UNIGRAM:
        raise ValueError("it has a model_type other than unigram")
    scores, unknown = [(text, score) for text, score, _ in pieces], [kind for _, _, kind in pieces].index(_UNKNOWN)
    backend = tokenizers.Tokenizer(models.Unigram(scores, unknown, byte_fallback=bool(_last(trainer, 35, False))))
    if rules := _last(normaliser, 2, b""):
        backend.normalizer = normalizers.Precompiled(rules)
    return backend


def _read(file: bytes) -> tuple[list[tuple[str, float, int]], dict[int, list[Any]], dict[int, list[Any]]]:
    """Each piece's text, score and kind, then the trainer's settings and the normaliser's."""
    model = _fields(file)
    if not (model[2] and model[3]):  # they come last, and a file that ends between two pieces is otherwise well formed
        raise ValueError("it is cut off, or is no SentencePiece file")
    entries = map(_fields, model[1])
    pieces = [(e[1][-1].decode(), struct.unpack("<f", _last(e, 2, bytes(4)))[0], _last(e, 3, _NORMAL)) for e in entries]
    return pieces, _fields(b"".join(model[2])), _fields(b"".join(model[3]))


def _check_settings(trainer: Mapping[int, list[Any]], normaliser: Mapping[int, list[Any]]) -> None:
    """The numbers and defaults are those of sentencepiece_model.proto."""
    unsupported = {
        "a model_type other than BPE": _last(trainer, 3, 1) != _BPE,
        "treat_whitespace_as_suffix": _last(trainer, 24, False),
        "normalisation rules": _last(normaliser, 2, b""),
        "add_dummy_prefix": _last(normaliser, 3, True),
        "remove_extra_whitespaces": _last(normaliser, 4, True),
        "unescaped spaces": not _last(normaliser, 5, True),
    }
    if found := next((name for name, used in unsupported.items() if used), None):
        raise ValueError(f"it has {found}")


def _last(fields: Mapping[int, list[Any]], number: int, default: Any) -> Any:
    return fields[number][-1] if fields.get(number) else default


def _fields(message: bytes) -> dict[int, list[Any]]:
    """A Protocol Buffers message: for each field's number, its integers or bytes."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        kind = tag & 7
        value, at = _varint(message, at) if kind in (_VARINT, _SIZED) else (_FIXED_SIZES.get(kind, len(message)), at)
        if kind == _VARINT:
            fields[tag >> 3].append(value)
        elif at + value <= len(message):
            fields[tag >> 3].append(message[at : (at := at + value)])
        else:
            raise ValueError("it is cut off, or is no SentencePiece file")
    return fields


def _varint(message: bytes, start: int) -> tuple[int, int]:
    """The value, and where it ends."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("it is cut off, or is no SentencePiece file")

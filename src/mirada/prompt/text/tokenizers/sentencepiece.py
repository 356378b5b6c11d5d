"""Builds a tokenizer from a SentencePiece file, for checkpoints that have no tokenizer.json.

The file is a Protocol Buffers message. Its few fields are read by hand, which spares every installation the packages
sentencepiece and protobuf. Their numbers and defaults are those of sentencepiece_model.proto.
"""

import struct
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

SPACE = "\u2581"

# The kinds of piece.
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
# The kinds of model.
_UNIGRAM = 1
_BPE = 2
# The wire types of Protocol Buffers.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}

_NOT_WHOLE = "it is cut off, or is no SentencePiece file"


class VocabularyPiece(NamedTuple):
    text: str
    score: float
    kind: int


class _SentencePieceFile(NamedTuple):
    pieces: list[VocabularyPiece]
    model_type: int
    byte_fallback: bool
    treat_whitespace_as_suffix: bool
    normalisation_rules: bytes
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool
    escape_whitespaces: bool


def from_sentencepiece(file: bytes, added: Mapping[str, int], special: Collection[str]) -> tokenizers.Tokenizer:
    """For a BPE model. `added` are further tokens with their ids. A file that cannot be used raises `ValueError`."""
    model = _read(file)
    _check_settings(model)
    return from_pieces(model.pieces, added, special)


def from_pieces(
    pieces: list[VocabularyPiece], added: Mapping[str, int], special: Collection[str]
) -> tokenizers.Tokenizer:
    kinds = {piece.text: piece.kind for piece in pieces}
    vocabulary = {piece.text: index for index, piece in enumerate(pieces)} | dict(added)
    unknown = next((text for text, kind in kinds.items() if kind == _UNKNOWN), None)
    backend = with_byte_fallback(vocabulary, _merges(pieces, kinds), unknown)
    special = {*special, *(text for text, kind in kinds.items() if kind in (_UNKNOWN, _CONTROL))}
    tokens = []
    for text in vocabulary:
        if text in special or text in added:
            tokens.append(AddedToken(text, special=text in special, normalized=False))
        elif kinds[text] == _USER_DEFINED:
            tokens.append(AddedToken(text, special=False, normalized=True))
    backend.add_tokens(tokens)
    return backend


def with_byte_fallback(vocabulary: dict[str, int], merges: list[Any], unknown: str | None) -> tokenizers.Tokenizer:
    """BPE over whole texts, in which a space is a character like any other."""
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def unigram_from_sentencepiece(file: bytes) -> tokenizers.Tokenizer:
    """It has the file's normalisation rules. What happens to spaces is left to the caller."""
    model = _read(file)
    if model.model_type != _UNIGRAM:
        raise ValueError("it has a model_type other than unigram")
    scores = [(piece.text, piece.score) for piece in model.pieces]
    unknown = [piece.kind for piece in model.pieces].index(_UNKNOWN)
    backend = tokenizers.Tokenizer(models.Unigram(scores, unknown, byte_fallback=model.byte_fallback))
    if model.normalisation_rules:
        backend.normalizer = normalizers.Precompiled(model.normalisation_rules)
    return backend


def _merges(pieces: list[VocabularyPiece], kinds: Mapping[str, int]) -> list[tuple[str, str]]:
    """The file lists no merges. Any two pieces that make a third may merge, in the order of the third's score."""
    merges = []
    for text, _, kind in sorted(pieces, key=lambda piece: -piece.score):
        if kind != _NORMAL:
            continue
        for cut in range(1, len(text)):
            if kinds.get(text[:cut]) == _NORMAL and kinds.get(text[cut:]) == _NORMAL:
                merges.append((text[:cut], text[cut:]))
    return merges


def _check_settings(model: _SentencePieceFile) -> None:
    unsupported = {
        "a model_type other than BPE": model.model_type != _BPE,
        "treat_whitespace_as_suffix": model.treat_whitespace_as_suffix,
        "normalisation rules": bool(model.normalisation_rules),
        "add_dummy_prefix": model.add_dummy_prefix,
        "remove_extra_whitespaces": model.remove_extra_whitespaces,
        "unescaped spaces": not model.escape_whitespaces,
    }
    for name, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"it has {name}")


def _read(file: bytes) -> _SentencePieceFile:
    model = _fields(file)
    # The two groups of settings come last, and a file that ends between two pieces is otherwise well formed.
    if not (model[2] and model[3]):
        raise ValueError(_NOT_WHOLE)
    pieces = []
    for entry in map(_fields, model[1]):
        [score] = struct.unpack("<f", _last(entry, 2, bytes(4)))
        pieces.append(VocabularyPiece(entry[1][-1].decode(), score, _last(entry, 3, _NORMAL)))
    trainer = _fields(b"".join(model[2]))
    normaliser = _fields(b"".join(model[3]))
    return _SentencePieceFile(
        pieces=pieces,
        model_type=_last(trainer, 3, _UNIGRAM),
        byte_fallback=bool(_last(trainer, 35, False)),
        treat_whitespace_as_suffix=bool(_last(trainer, 24, False)),
        normalisation_rules=_last(normaliser, 2, b""),
        add_dummy_prefix=bool(_last(normaliser, 3, True)),
        remove_extra_whitespaces=bool(_last(normaliser, 4, True)),
        escape_whitespaces=bool(_last(normaliser, 5, True)),
    )


def _last(fields: Mapping[int, list[Any]], number: int, default: Any) -> Any:
    """Of a field that is stated more than once, the last value counts."""
    return fields[number][-1] if fields.get(number) else default


def _fields(message: bytes) -> dict[int, list[Any]]:
    """For each field's number, its integers or bytes."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            value, at = _varint(message, at)
            fields[number].append(value)
            continue
        if wire_type == _LENGTH_DELIMITED:
            length, at = _varint(message, at)
        elif wire_type in _FIXED_SIZES:
            length = _FIXED_SIZES[wire_type]
        else:
            raise ValueError(_NOT_WHOLE)
        if at + length > len(message):
            raise ValueError(_NOT_WHOLE)
        fields[number].append(message[at : at + length])
        at += length
    return fields


def _varint(message: bytes, start: int) -> tuple[int, int]:
    """The value, and where it ends."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError(_NOT_WHOLE)

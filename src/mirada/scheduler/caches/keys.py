"""The keys by which the prefix cache finds blocks. They live in memory only, so they are no stored format."""

import hashlib
import struct
from collections import defaultdict

from mirada.core.media import Placement
from mirada.core.prompt import Prompt


def extend_keys(keys: list[bytes], count: int, prompt: Prompt, tokens: list[int], block_size: int) -> None:
    """Appends the keys of a sequence's next blocks to those of its first ones, until there are `count`.

    A key covers all that the block's KV depends on: tokens, positions and media, in the block and before it.
    """
    start = len(keys) * block_size
    end = count * block_size
    # Everything becomes bytes at once, since doing so for each block would take far longer than hashing it.
    token_bytes = struct.pack(f"{end - start}i", *tokens[start:end])
    position_bytes = prompt.positions.between(start, end).T.tobytes()
    media = _media_by_block(prompt, start, end, block_size)
    blocks = count - len(keys)
    pieces = zip(_split(token_bytes, blocks), _split(position_bytes, blocks), strict=True)
    key = keys[-1] if keys else _root_key(prompt)
    for index, (block_tokens, block_positions) in enumerate(pieces, len(keys)):
        key = hashlib.sha256(key + block_tokens + block_positions + media.get(index, b"")).digest()
        keys.append(key)


def _root_key(prompt: Prompt) -> bytes:
    context = prompt.context.key if prompt.context else None
    adapter = prompt.adapter.kv_key if prompt.adapter else b""  # What it does to the encoder is in the units' keys.
    return hashlib.sha256(repr((prompt.cache_salt, context)).encode() + adapter).digest()


def _media_by_block(prompt: Prompt, start: int, end: int, block_size: int) -> dict[int, bytes]:
    """A placement counts in the block where it starts. The later blocks inherit it with that block's key.

    Every token of a span depends on all of it, so all its placements count in its first block. A sequence may then go
    on from a cached block in the middle of a span: that block was computed with the same tokens after it.
    """
    media: dict[int, bytes] = defaultdict(bytes)
    for placement in prompt.placed_between(start, end):
        media[placement.start // block_size] += _identity(placement)
    for span in prompt.spans_between(start, end):
        for placement in prompt.placed_between(span.start, span.stop):
            media[span.start // block_size] += _identity(placement)
    return media


def _identity(placement: Placement) -> bytes:
    return repr((placement.unit.key, placement.start, placement.length, placement.offset)).encode()


def _split(data: bytes, parts: int) -> tuple[bytes, ...]:
    return struct.unpack(f"{len(data) // parts}s" * parts, data)

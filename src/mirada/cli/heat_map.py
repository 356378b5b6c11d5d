"""The experts' load as text or as a picture. A cell is an expert's tokens over the mean of its layer."""

import bisect
import math
from collections.abc import Iterator

from PIL import Image, ImageDraw, ImageFont

from mirada.core.expert_record import ExpertRecord

_BOUNDS = (0.5, 1, 2, 4)
_LEGEND = ("none", "under 0.5", "0.5 to 1", "1 to 2", "2 to 4", "4 or more")
_BLOCKS = " ·░▒▓█"
_LETTERS = " .:+*#"
_COLOURS = ("#ffffff", "#fff3c4", "#fed976", "#fd8d3c", "#d7191c", "#4d0019")
_SCALE = "Tokens over the layer's mean:"
_LABEL = 7
_BUSIEST = 14
_LEFT = 70
_TOP = 84
_MARGIN = 16
_LEAST_WIDTH = 800
_MOST_SIDE = 1536


def lines(record: ExpertRecord, width: int, encoding: str) -> Iterator[str]:
    """Where the experts outnumber the columns, a column shows the busiest of several."""
    shades = _BLOCKS if encoding.lower().startswith("utf") else _LETTERS
    rows = _rows(record)
    count = len(rows[0][1])
    columns = max(16, width - _LABEL - _BUSIEST)
    group = math.ceil(count / columns)  # This many experts share a column.
    repeat = max(1, min(4, columns // count))  # An expert takes this many columns.
    firsts = range(0, count, group)
    tick = {1: 8, 2: 4, 3: 4, 4: 1}[repeat]
    yield _title(record)
    yield _SCALE
    yield "  " + "  ".join(f"[{shade}] {meaning}" for shade, meaning in zip(shades, _LEGEND, strict=True))
    if group > 1:
        yield f"A column shows the busiest of {group} experts."
    span = len(firsts) * repeat
    ticks = "".join(str(first).ljust(tick * repeat) for first in firsts[::tick] if _fits(first, group, repeat, span))
    yield f"\n{'layer':>{_LABEL - 1}} {ticks[:span]:{span}}  busiest"
    for label, shares in rows:
        cells = "".join(shades[_level(max(shares[first : first + group]))] * repeat for first in firsts)
        busiest = f" {shares.index(max(shares))}: {max(shares):.1f}x" if any(shares) else ""
        yield f"{label:>{_LABEL - 1}}|{cells}|{busiest}"


def picture(record: ExpertRecord) -> Image.Image:
    rows = _rows(record)
    font = ImageFont.load_default(13)
    count = len(rows[0][1])
    wide = max(1, min(48, _MOST_SIDE // count))
    high = max(1, min(24, _MOST_SIDE // len(rows)))
    right = _LEFT + count * wide
    bottom = _TOP + len(rows) * high
    image = Image.new("RGB", (max(right + _MARGIN, _LEAST_WIDTH), bottom + _MARGIN), "white")
    cells = Image.frombytes("P", (count, len(rows)), bytes(_level(share) for _, shares in rows for share in shares))
    cells.putpalette(bytes.fromhex("".join(_COLOURS).replace("#", "")))
    image.paste(cells.convert("RGB").resize((right - _LEFT, bottom - _TOP), Image.Resampling.NEAREST), (_LEFT, _TOP))
    draw = ImageDraw.Draw(image)

    def write(x: float, y: float, text: str, anchor: str = "lm") -> float:
        draw.text((x, y), text, "black", font, anchor)
        return x + draw.textlength(text, font) + 14

    draw.rectangle((_LEFT - 1, _TOP - 1, right, bottom), outline="gray")
    write(_MARGIN, 16, _title(record))
    x = write(_MARGIN, 38, _SCALE)
    for colour, meaning in zip(_COLOURS, _LEGEND, strict=True):
        draw.rectangle((x, 32, x + 12, 44), colour, "gray")
        x = write(x + 17, 38, meaning)
    write(_LEFT, _TOP - 26, "expert")
    write(_LEFT - 12, _TOP - 10, "layer", "rm")
    for expert in range(0, count, _every(wide, 40)):
        write(_LEFT + (expert + 0.5) * wide, _TOP - 10, str(expert), "mm")
    for index in range(0, len(rows), _every(high, 16)):
        write(_LEFT - 6, _TOP + (index + 0.5) * high, rows[index][0], "rm")
    return image


def _rows(record: ExpertRecord) -> list[tuple[str, list[float]]]:
    several = any(pool for _, pool in record.loads)
    rows = []
    for (layer, pool), load in sorted(record.loads.items()):
        mean = sum(load) / len(load) or 1
        rows.append((f"{layer}.{pool}" if several else str(layer), [tokens / mean for tokens in load]))
    return rows


def _title(record: ExpertRecord) -> str:
    name = " ".join(record.model.split())[-200:]
    loads = list(record.loads.values())
    layers = len({layer for layer, _ in record.loads})
    title = f"{name}: {layers} layers of {len(loads[0])} experts, chosen {sum(map(sum, loads)):,} times"
    return title.encode(errors="replace").decode()


def _level(share: float) -> int:
    return 1 + bisect.bisect(_BOUNDS, share) if share else 0


def _fits(first: int, group: int, repeat: int, span: int) -> bool:
    return first // group * repeat + len(str(first)) <= span


def _every(cell: int, room: int) -> int:
    """The power of two that leaves each label its room."""
    return 1 << ((room - 1) // cell).bit_length()

"""The experts' load as text or as a picture. A cell is an expert's tokens over the mean of its layer."""

import bisect
from collections.abc import Iterator

from PIL import Image, ImageDraw, ImageFont

from mirada.core.expert_record import ExpertRecord

_BOUNDS = (0.5, 1, 2, 4)
_LEGEND = ("none", "under 0.5", "0.5 to 1", "1 to 2", "2 to 4", "4 or more")
_BLOCKS, _LETTERS = " ·░▒▓█", " .:+*#"
_COLOURS = ("#ffffff", "#fff3c4", "#fed976", "#fd8d3c", "#d7191c", "#4d0019")
_SCALE = "Tokens over the layer's mean:"
_LABEL, _BUSIEST = 7, 14
_LEFT, _TOP, _MARGIN, _LEAST_WIDTH, _MOST_SIDE = 70, 84, 16, 800, 1536


def lines(record: ExpertRecord, width: int, encoding: str) -> Iterator[str]:
    """Where the experts outnumber the columns, a column shows the busiest of several."""
    shades, rows = _BLOCKS if encoding.lower().startswith("utf") else _LETTERS, _rows(record)
    count, room = len(rows[0][1]), max(16, width - _LABEL - _BUSIEST)
    group, repeat = -(-count // room), max(1, min(4, room // count))
    firsts, tick = range(0, count, group), 8 if repeat == 1 else 4 if repeat < 4 else 1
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
    rows, font = _rows(record), ImageFont.load_default(13)
    count = len(rows[0][1])
    wide, high = (max(1, min(most, _MOST_SIDE // cells)) for most, cells in ((48, count), (24, len(rows))))
    right, bottom = _LEFT + count * wide, _TOP + len(rows) * high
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
    several, rows = any(pool for _, pool in record.loads), []
    for (layer, pool), load in sorted(record.loads.items()):
        mean = sum(load) / len(load) or 1
        rows.append((f"{layer}.{pool}" if several else str(layer), [tokens / mean for tokens in load]))
    return rows


def _title(record: ExpertRecord) -> str:
    name, loads = " ".join(record.model.split())[-200:], list(record.loads.values())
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

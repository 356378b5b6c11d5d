"""Guesses from a page's pixels which way is up. A model invents text for a page that it is shown sideways."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mirada.media.image.item import Picture

LONGEST_SIDE = 2000
STRIP = 96
"""Lines are looked for in strips of this width, within which a line that is a little askew is still level."""
LINE_HEIGHTS = range(5, 48)
LEAST_PIECES = 12
LEAST_CONTRAST = 8

Ink = npt.NDArray[np.bool_]


class TextLines(NamedTuple):
    """The pieces of level lines of text, in all the strips."""

    ink: int
    """How many of the page's dark pixels they hold."""
    characters: int
    """About how many they have room for."""
    uprightness: float
    """How much more ink rises above the small letters than hangs below them, in standard errors."""


class Orientations(NamedTuple):
    rotations: tuple[int, ...]
    """The anticlockwise turns that may set the page upright, the likeliest first. 0 is always among them."""
    characters: int = 0
    """About how many the page has."""


def is_blank(picture: Picture) -> bool:
    return all(high - low < LEAST_CONTRAST for low, high in picture.getextrema())  # type: ignore[misc]


def guess_orientations(picture: Picture) -> Orientations:
    """It is only a guess, since not every script has more ascenders than descenders, or runs in level lines."""
    ink = _ink_of(picture)
    level = _text_lines(ink)
    sideways = _text_lines(np.rot90(ink))
    if sideways.ink > 2 * level.ink and sideways.ink > ink.sum() / 8:
        return Orientations((90, 270, 0) if sideways.uprightness > 0 else (270, 90, 0), sideways.characters)
    if level.uprightness < -2:
        # Upright Cyrillic looks like this too, and is commoner than a page upside down.
        return Orientations((0, 180), level.characters)
    return Orientations((0,), level.characters)


def _ink_of(picture: Picture) -> Ink:
    """[height, width]"""
    grey = picture.convert("L")
    grey.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    shares = np.cumsum(grey.histogram()) / (grey.width * grey.height)
    darkest, paper = np.searchsorted(shares, [0.002, 0.5])
    return np.asarray(grey) < int(paper - max(0.4 * (paper - darkest), 24))


def _text_lines(ink: Ink) -> TextLines:
    """`ink` is [height, width]."""
    total = 0
    characters = 0.0
    leanings = []
    for left in range(0, ink.shape[1] - STRIP + 1, STRIP):
        strip = ink[:, left : left + STRIP]
        profile = strip.sum(axis=1)
        # A rule that runs down the strip is in every row, and must not join the lines.
        profile -= np.count_nonzero(strip.mean(axis=0) > 0.3)
        edges = np.flatnonzero(np.diff(profile > 0, prepend=False, append=False))
        for top, bottom in edges.reshape(-1, 2).tolist():
            if bottom - top not in LINE_HEIGHTS or strip[top:bottom].any(axis=0).mean() < 0.55:
                continue
            rows = profile[top:bottom]
            if rows.max() > 0.9 * STRIP:  # It is a rule or a bar.
                continue
            body = np.flatnonzero(rows >= 0.45 * rows.max())
            total += int(rows.sum())
            characters += STRIP / max(body[-1] - body[0] + 1, LINE_HEIGHTS.start)
            leanings.append((rows[: body[0]].sum() - rows[body[-1] + 1 :].sum()) / rows.sum())
    if len(leanings) < LEAST_PIECES:
        return TextLines(0, 0, 0.0)
    error = np.std(leanings) / np.sqrt(len(leanings))
    return TextLines(total, int(characters), float(np.mean(leanings) / max(error, 1e-3)))

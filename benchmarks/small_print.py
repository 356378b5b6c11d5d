"""Draws a page of small print for precision.py. Its codes and sums are random, so a model can only read them."""

import argparse
import random
import string
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

PAGE = (1240, 1754)  # A4 at 150 dots an inch
MARGIN = 100
GOODS = ["bolts", "hinges", "washers", "brackets", "cables", "filters", "valves", "gaskets", "rollers", "springs"]


def sentence(chance: random.Random) -> str:
    code = "".join(chance.choices(string.ascii_uppercase + string.digits, k=7))
    goods = f"{chance.randint(2, 999)} {chance.choice(GOODS)}"
    return f"Order {code} of {goods} came to {chance.uniform(10, 9000):.2f} on day {chance.randint(1, 365)}."


def draw_page(points: float, seed: int) -> Image.Image:
    chance, size = random.Random(seed), points * 150 / 72
    page = Image.new("RGB", PAGE, "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(size)
    for top in range(MARGIN, PAGE[1] - MARGIN, round(6 * size)):
        paragraph = "\n".join(f"{sentence(chance)} {sentence(chance)}" for _ in range(3))
        pen.multiline_text((MARGIN, top), paragraph, "black", font)
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--points", type=float, default=6, help="the size of the type")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw_page(arguments.points, arguments.seed).save(arguments.output)


if __name__ == "__main__":
    main()

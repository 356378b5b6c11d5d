"""The picture of the demo and the benchmark."""

import random

from PIL import Image, ImageDraw

SIZE = (600, 400)


def draw_picture(seed: int = 0) -> Image.Image:
    """A house and a tree in the sun. Each seed has its own faint grain, so that no two share a tile."""
    picture = Image.new("RGB", SIZE, "skyblue")
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, 300, 600, 400), "yellowgreen")
    pen.ellipse((480, 25, 570, 115), "gold")
    pen.rectangle((110, 180, 310, 330), "firebrick")
    pen.polygon([(90, 180), (210, 80), (330, 180)], "saddlebrown")
    pen.rectangle((188, 245, 232, 330), "navy")
    for left in (128, 252):
        pen.rectangle((left, 205, left + 40, 245), "white", "black", 3)
    pen.rectangle((428, 230, 452, 335), "saddlebrown")
    pen.ellipse((380, 135, 500, 255), "forestgreen")
    grain = Image.frombytes("L", SIZE, random.Random(seed).randbytes(SIZE[0] * SIZE[1]))
    return Image.blend(picture, grain.convert("RGB"), 0.04)

"""Draws the picture that `make demo` asks about: python examples/draw_picture.py house.png"""

import sys

from mirada.cli.picture import draw_picture

draw_picture().save(sys.argv[1])

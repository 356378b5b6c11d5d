"""What media may cost, and what it can."""

import contextlib
from collections.abc import Sequence

import numpy as np

from mirada.core.errors import RequestError
from mirada.core.media import ImageProbe, Size, VideoProbe
from mirada.prompt.items import Cost, Item, RawItem
from mirada.prompt.options import Options

ANSWER_TOKENS = 1024  # what "fit" leaves for the answer, or a quarter of the context if that is less


def share_out(items: Sequence[Item], tokens: int, extra: Cost) -> int:
    """Fits the items into `tokens` together, and gives what they then take, which is more if they cannot.

    Each gets an equal share, and what a small one does not need goes to the larger ones.
    """
    used = 0
    in_order = sorted(items, key=lambda item: (isinstance(item, RawItem), item.billed.tokens))
    for done, item in enumerate(in_order):
        item.fit((tokens - used) // (len(items) - done), extra)
        used += item.billed.tokens + extra(item.plan)
    return used


def largest_item(options: Options) -> int:
    """The tokens of the costliest image or video under these options, from the layout alone."""
    layout, size = options.layout, Size(16128, 16128)  # whole tokens of 28 or of 32 pixels, as do_resize=False needs
    plans = []
    if "image" in layout.placeholders:
        plans.append(layout.plan_image(ImageProbe(size), options.processor))
    if "video" in layout.placeholders:
        with contextlib.suppress(RequestError):  # the options start later than this
            plans.append(layout.plan_video(VideoProbe(size, np.arange(86400.0), 86400.0), options.processor))
    return max((plan.tokens for plan in plans), default=0)

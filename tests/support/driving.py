"""Small things that the tests of the engine share."""

import io

import numpy as np
from PIL import Image


def noise(seed, width=48, height=48):
    """For the tiny SmolVLM, a square picture is five units of nine tokens."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def png(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def scores(output):
    """Every logprob of the first answer."""
    return [{token: value.logprob for token, value in entry.items()} for entry in output.outputs[0].logprobs]


def with_images(text, *images, **keys):
    return {"prompt": text, "multi_modal_data": {"image": list(images)}, **keys}


def metric(engine, name):
    return next(entry.value for entry in engine.get_metrics() if entry.name == f"mirada:{name}")


async def collect(stream):
    return [output async for output in stream]

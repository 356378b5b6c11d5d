"""Images a second, from JPEG files to unit vectors, for Mirada and transformers on CLIP ViT-B/32 with random weights.

Both decode and resize in threads, and take turns for --repeats rounds. transformers gets its best batch size and
the faster of its two image processors. Mirada's caches are emptied before each round. Run it on a quiet machine.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from mirada import LLM
from mirada.cli.picture import draw_picture
from mirada.core.utils.machine import usable_cores

PHOTO_SIZE = (640, 480)
Embed = Callable[[Sequence[Path]], Any]


def write_model(folder: Path) -> None:
    """The library's defaults are the shape of ViT-B/32."""
    torch.manual_seed(0)
    transformers.CLIPModel(transformers.CLIPConfig()).save_pretrained(folder)
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), transformers.CLIPTokenizer()).save_pretrained(folder)


def write_photos(folder: Path, count: int) -> list[Path]:
    """With grain, so that they cost a decoder about what photos do."""
    paths, random = [folder / f"{index}.jpg" for index in range(count)], np.random.default_rng(0)
    for index, path in enumerate(paths):
        pixels = np.asarray(draw_picture(index).resize(PHOTO_SIZE))
        Image.fromarray(random.normal(pixels, 8).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


def with_mirada(llm: LLM, paths: Sequence[Path]) -> Any:
    llm.reset_mm_cache()
    outputs = llm.embed([{"multi_modal_data": {"image": path}} for path in paths], use_tqdm=False)
    assert all(output.media[0]["units_encoded"] == 1 for output in outputs)
    return np.array([output.outputs.embedding for output in outputs])


@torch.inference_mode()
def with_transformers(model: Any, processor: Any, batch: int, threads: int, paths: Sequence[Path]) -> Any:
    def pixels(path: Path) -> Any:
        with Image.open(path) as image:
            return processor(image, return_tensors="pt")["pixel_values"]

    with ThreadPoolExecutor(threads) as pool:
        batches = torch.cat(list(pool.map(pixels, paths))).split(batch)
    rows = [model.get_image_features(pixel_values=one.to(model.device, model.dtype)).pooler_output for one in batches]
    return torch.nn.functional.normalize(torch.cat(rows).float()).cpu().numpy()


def timed(embed: Embed, paths: Sequence[Path]) -> tuple[float, float, Any]:
    """Images a second, milliseconds of the process's CPU time for each, and the vectors."""
    wall, cpu = time.perf_counter(), time.process_time()
    vectors = embed(paths)
    return len(paths) / (time.perf_counter() - wall), 1000 * (time.process_time() - cpu) / len(paths), vectors


def race(folder: Path, paths: Sequence[Path], arguments: argparse.Namespace) -> None:
    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    model = transformers.AutoModel.from_pretrained(folder, dtype=dtype).to(arguments.device)

    def theirs(backend: str, batch: int) -> Embed:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend=backend)
        return functools.partial(with_transformers, model, processor, batch, arguments.threads)

    @functools.cache
    def trial(backend: str, batch: int) -> float:
        rate = timed(theirs(backend, batch), paths)[0]
        print(f"transformers, {backend} processor, batches of {batch}: {rate:.1f} images/s", flush=True)
        return rate

    expected = theirs("pil", arguments.batches[0])(paths)
    batch = max(arguments.batches, key=lambda batch: trial("pil", batch))
    backend = max(("pil", "torchvision"), key=lambda backend: trial(backend, batch))
    settings = {"device": arguments.device, "threads": arguments.threads, "quantization": arguments.quantization}
    with LLM(folder, **settings) as llm:
        sides = {"transformers": theirs(backend, batch), "mirada": functools.partial(with_mirada, llm)}
        sides["mirada"](paths)
        rounds = [{name: timed(embed, paths) for name, embed in sides.items()} for _ in range(arguments.repeats)]
    rates = {name: median(one[name][0] for one in rounds) for name in sides}
    for name in sides:
        cpu, cosine = median(one[name][1] for one in rounds), (rounds[-1][name][2] * expected).sum(axis=1).min()
        print(f"{name:12}  {rates[name]:7.1f} images/s  {cpu:6.1f} ms of CPU each  least cosine {cosine:.6f}")
    print(f"Mirada embeds {rates['mirada'] / rates['transformers']:.2f} times as many.")
    print("Cosines are with transformers on its Pillow processor.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 16, 32, 64], help="to try for transformers")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantization", choices=["int8"], help="Mirada's")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        write_model(folder := Path(name))
        race(folder, write_photos(folder, arguments.images), arguments)


if __name__ == "__main__":
    main()

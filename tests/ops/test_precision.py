"""The bounds of docs/reference/performance.md on real weights, as benchmarks/precision.py has them but on one tile."""

from pathlib import Path

import pytest
import torch
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.ops.cpu import instruction_sets
from mirada.verify.answer import answer
from mirada.verify.cases import ask
from mirada.verify.comparison import compare
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MEDIA = Path(__file__).parents[3] / "shared" / "media"
PHOTOS = [MEDIA / name for name in ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")]


@pytest.mark.long
@pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
@pytest.mark.skipif(not MEDIA.is_dir(), reason="the photos are not at hand")
def test_int8_stays_within_its_bound():
    question, params = "Describe this picture in detail.", SamplingParams(temperature=0, max_tokens=64)
    cases = [ask(Image.open(path).convert("RGB"), question, do_image_splitting=False) for path in PHOTOS]
    with LLM(MODEL, device="cpu", quantization="int8") as llm:
        answers = [answer(llm, case, params, score_prompt=False) for case in cases]
    checkpoint = Checkpoint(MODEL)
    processor, reference = Processor(checkpoint), Reference(checkpoint)
    kl = torch.cat([compare(given, processor, reference).scores.kl for given in answers])
    print(f"mean KL {kl.mean():.4f} over {len(kl)} tokens")
    assert len(kl) > 150 and kl.mean() <= 0.004

"""NaN ends its own request with an error. It never becomes a token, and is never kept."""

import pytest
import torch
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.core.errors import RequestError
from mirada.layers.decoder import Decoder
from mirada.layers.towers.tower import Block
from mirada.ops.reference import ReferenceOps

PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@pytest.fixture(params=[0, 1], ids=["in step", "running ahead"])
def reference(request, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", "reference")
    monkeypatch.setattr(ReferenceOps, "steps_ahead", request.param)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("good_steps", [0, 2])
def test_in_the_logits(value, good_steps, tiny_llama, reference, monkeypatch):
    logits = Decoder.logits
    values = iter([None] * good_steps + [value])

    def spoilt(self, x):
        result = logits(self, x)
        if (now := next(values, None)) is not None:
            result[:, 7] = now
        return result

    with LLM(tiny_llama, dtype="float16", threads=1) as llm:
        expected = llm.generate("A prompt of more than one block", PARAMS)[0].outputs[0].token_ids
        monkeypatch.setattr(Decoder, "logits", spoilt)
        with pytest.raises(RequestError, match=r"output is not finite.*bfloat16"):
            llm.generate("A prompt of more than one block", PARAMS)
        [again] = llm.generate("A prompt of more than one block", PARAMS)
    assert again.outputs[0].token_ids == expected
    assert again.num_cached_tokens == 0


def test_in_the_encoder(tiny_smolvlm, reference, tmp_path, monkeypatch):
    prompt = {"prompt": "<image>", "multi_modal_data": {"image": Image.new("RGB", (30, 30))}}
    with LLM(tiny_smolvlm, threads=1) as llm:
        expected = llm.generate(prompt, PARAMS)[0].outputs[0].token_ids
    with LLM(tiny_smolvlm, threads=1, cache_dir=tmp_path) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(Block, "finish", lambda self, x, attended: x.fill_(torch.nan))
            with pytest.raises(RequestError, match="encoder's output is not finite"):
                llm.generate(prompt, PARAMS)
        assert llm.generate(prompt, PARAMS)[0].outputs[0].token_ids == expected

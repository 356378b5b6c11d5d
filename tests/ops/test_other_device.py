"""`device="cuda"` without a GPU: tensors are labelled as being on one, and mixing them with others raises as it would.

This shows that every tensor is moved to where it is used. It says nothing about CUDA's own arithmetic.
"""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from mirada import LLM, SamplingParams
from mirada.core.media import Size
from mirada.media.dummy import dummy_image, dummy_video
from mirada.ops.reference import ReferenceOps
from tests import tiny

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
MAY_MIX = {"copy_", "to"}


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class PretendCuda(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        given = (args, kwargs or {})
        leaves, name = tree_leaves(given), func.__name__
        far = any(isinstance(leaf, Far) for leaf in leaves)
        if name == "__get__" and func.__self__.__name__ == "device":
            return CUDA if far else CPU
        near = any(type(leaf) is torch.Tensor and leaf.ndim for leaf in leaves)
        if far and (name == "numpy" or (near and name not in MAY_MIX)):
            raise RuntimeError(f"{name} needs its tensors on one device")
        devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        far = name != "cpu" and (devices[0] == CUDA if devices else far)
        args, kwargs = tree_map_only(Far, lambda tensor: tensor.as_subclass(torch.Tensor), given)
        args, kwargs = tree_map_only(torch.device, lambda _: CPU, (args, kwargs))
        result = func(*args, **kwargs)
        result = result.clone() if name == "to" and devices else result  # a move copies
        return tree_map(lambda leaf: leaf.as_subclass(Far) if far and torch.is_tensor(leaf) else leaf, result)


@pytest.fixture
def pretend(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (3 << 30, 3 << 30))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr("mirada.ops.memory.CardMemory.peak", lambda card, work: 0)
    monkeypatch.setattr(ReferenceOps, "claim_thread", lambda ops: ops.device == CUDA and PretendCuda().__enter__())
    return PretendCuda()


def test_the_pretence_catches_a_tensor_left_behind(pretend):
    with pretend, pytest.raises(RuntimeError, match="one device"):
        torch.ones(2, device=CUDA) + torch.ones(2)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "qwen3_vl_moe"])
def test_the_answer_is_that_of_the_cpu(name, dtype, pretend, tmp_path, monkeypatch):
    folder = tiny.build(name, tmp_path)
    image, video = dummy_image(Size(150, 90)), dummy_video(Size(64, 64), 3, 2.0)
    text = "A <image> and <video>?" if name == "smolvlm" else "A <|image_pad|> and <|video_pad|>?"
    prompt = {"prompt": text, "multi_modal_data": {"image": image, "video": video}}
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": {5: 2}, "min_tokens": 2}
    params = SamplingParams(max_tokens=4, seed=1, top_p=0.9, logprobs=2, prompt_logprobs=0, **penalties)
    monkeypatch.setenv("MIRADA_KERNELS", "reference")
    with LLM(folder, device="cpu", dtype="bfloat16" if dtype == "auto" else dtype, max_num_batched_tokens=40) as llm:
        [expected] = llm.generate(prompt, params)
    with pretend:
        llm = LLM(folder, device="cuda", dtype=dtype, max_num_batched_tokens=40)
    with llm:
        [output] = llm.generate(prompt, params)
    assert output.outputs == expected.outputs
    assert output.prompt_logprobs == expected.prompt_logprobs

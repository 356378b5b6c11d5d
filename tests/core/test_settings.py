import logging

import pytest
import torch

from mirada import LLM
from mirada.core.errors import SettingError
from mirada.server.settings import ServerSettings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_length": 5}, "unknown setting 'max_model_length'; did you mean 'max_model_len'"),
        ({"tensor_paralel_size": 1}, "did you mean 'tensor_parallel_size'"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be an integer from 1 to 1024"),
        ({"tensor_parallel_size": 64, "data_parallel_size": 64}, "product of the three parallel sizes"),
        ({"enable_dbo": True, "data_parallel_size": 2}, "enable_dbo needs enable_expert_parallel"),
        ({"enable_eplb": True, "enable_expert_parallel": True}, "data_parallel_size above 1"),
        ({"eplb_config": {"window": 3}}, "did you mean 'window_size'"),
        ({"eplb_config": {"num_redundant_experts": 2}}, "needs enable_expert_parallel"),
        ({"all2all_backend": "pplx"}, "all2all_backend must be one of auto"),
        ({"distributed_executor_backend": "uni", "pipeline_parallel_size": 2}, "mp or ray for several devices"),
        ({"allowed_media_domains": "example.org"}, "allowed_media_domains must be a list"),
        ({"allowed_media_domains": ["https://example.org"]}, "no scheme, port or wildcard"),
        ({"allowed_media_domains": ["example.org:80"]}, "no scheme, port or wildcard"),
        ({"allowed_media_domains": ["*.example.org"]}, "no scheme, port or wildcard"),
        ({"allowed_local_media_path": "no/such/folder"}, "allowed_local_media_path must be a folder"),
        ({"media_limits": {"folder": 1}}, "unknown key of media_limits"),
        ({"quantization": "awq"}, "quantization 'awq' is not supported"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"threads": 0}, "threads must be"),
        ({"block_size": 24}, "block_size must be a multiple of 16"),
        ({"max_num_seqs": "8"}, "max_num_seqs must be an integer"),
        ({"max_num_batched_tokens": 0}, "max_num_batched_tokens must be"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization must be"),
        ({"enforce_eager": "no"}, "enforce_eager must be"),
        ({"max_model_len": 5000}, "5000, but the model's context is 2048"),
        ({"kv_cache_memory_bytes": 100}, r"100 bytes for the KV cache; a prompt takes \d+"),
        ({"kv_cache_memory_bytes": 1 << 60}, "but the device has"),
        ({"chat_template": "no/such.jinja"}, "neither a Jinja template nor a readable file"),
        ({"chat_template": "{% if %}"}, "not valid"),
        ({"limit_mm_per_prompt": {"images": 1}}, "did you mean 'image'"),
        ({"limit_mm_per_prompt": {"image": -1}}, "limit_mm_per_prompt.image must be"),
        ({"mm_processor_kwargs": {"size": 3}}, "size must be"),
        ({"mm_processor_kwargs": {"fps": 2, "num_frames": 8}}, "fps or num_frames, not both"),
        ({"media_io_kwargs": {"video": {"num_frame": 8}}}, "did you mean 'num_frames'"),
        ({"media_io_kwargs": {"video": {"fps": 0}}}, "fps must be"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_refused(tiny_smolvlm, settings, message):
    with pytest.raises(SettingError, match=message) as caught:
        LLM(tiny_smolvlm, **settings)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LLM("unread", trust_remote_code="yes"), "trust_remote_code must be true or false"),
        (lambda: LLM("unread", trust_remote_cod=True), "did you mean 'trust_remote_code'"),
        (lambda: ServerSettings.from_keywords({"enable_auto_tool_choice": False}), "choice must be True, not False"),
    ],
)
def test_a_flag_without_effect_is_checked_all_the_same(make, message):
    with pytest.raises(SettingError, match=message):
        make()


def test_a_vllm_users_settings(tiny_llama, tmp_path, caplog):
    template = tmp_path / "chat.jinja"
    template.write_text("Say {{ messages[0].content }}", encoding="utf-8-sig")
    honoured = {"dtype": torch.float32, "tokenizer": tiny_llama, "chat_template": template, "trust_remote_code": True}
    nothing_asked = {"tensor_parallel_size": 1, "enable_expert_parallel": False, "speculative_config": None}
    without_effect = {"compilation_config": {"level": 3}, "gpu_memory_utilization": 0.5}
    with LLM(tiny_llama, device="cpu", **honoured, **nothing_asked, **without_effect) as llm:
        assert llm.chat([{"role": "user", "content": "hi"}])[0].prompt == "Say hi"
    lines = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert [line.split()[0] for line in lines if "has no effect" in line] == list(without_effect)

"""The engine's settings, declared once: keyword arguments and flags both come from this class."""

import dataclasses
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mirada.core.checks import check_setting as check
from mirada.core.checks import is_int
from mirada.core.errors import SettingError
from mirada.core.limits import Limits
from mirada.core.scale import ALL2ALL_BACKENDS, EXECUTORS, MOST_WORKERS, Balancing, Sizes
from mirada.core.speculation import Speculation

DTYPES = ("auto", "float32", "float", "bfloat16", "float16", "half")
LOAD_FORMATS = ("auto", "safetensors", "dummy")
RUNNERS = ("auto", "generate", "pooling")
MODALITIES = ("image", "video", "audio")


@dataclass(frozen=True, kw_only=True)
class Settings:
    revision: str | None = None
    """Branch, tag or commit of the model on the hub."""
    tokenizer: str | None = None
    """Hub name or folder to take the tokenizer from, instead of the model's."""
    runner: str = "auto"
    """auto; or generate or pooling, which confirm that the model generates or that it embeds."""
    dtype: str = "auto"
    """auto (the fastest arithmetic that stays close to float32), float32, bfloat16 or float16."""
    quantization: str | None = None
    """int8 or int4 shrinks the weights as they load, on a CPU. fp8 and awq are read from a checkpoint that is so."""
    load_format: str = "auto"
    """auto, safetensors, or dummy for random weights."""
    max_model_len: int | None = None
    """Most tokens in a prompt plus its answer. By default, the model's context."""
    chat_template: str | None = None
    """A Jinja template, or a file with one, to use instead of the checkpoint's."""
    hf_overrides: dict[str, Any] | None = None
    """Values laid over the checkpoint's config.json."""
    seed: int = 0
    """Seeds dummy weights, and sampling for requests that have no seed."""
    trust_remote_code: bool = False
    """Accepted for compatibility. A checkpoint's code is never run."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    threads: int | None = None
    """Threads for the CPU kernels. By default, one for each core that the process may use."""
    max_num_seqs: int | None = None
    """Most sequences that run at once. By default 64 on a CPU, else 256."""
    max_num_batched_tokens: int | None = None
    """Most tokens in one step; longer prompts are computed in chunks. By default 256 on a CPU, else 4096."""
    block_size: int = 16
    """Tokens in a block of the KV cache, a multiple of 16."""
    gpu_memory_utilization: float = 0.9
    """Share of a GPU's memory for the weights and the KV cache."""
    kv_cache_memory_bytes: int | None = None
    """Size of the KV cache. Memory is touched only as it is used."""
    enable_prefix_caching: bool = True
    """Reuse the KV of prompts that begin alike."""
    enforce_eager: bool = False
    """Run every step op by op instead of replaying recorded ones."""
    compilation_config: int | str | dict[str, Any] | None = None
    """On a GPU, 0 or {"mode": 0} turns off torch.compile for the encoder. Other keys have no effect."""
    attention_backend: str = "auto"
    """On a GPU: auto, triton, or flashinfer, which needs the flashinfer extra."""
    moe_backend: str = "auto"
    """The same choice, for mixtures of experts."""
    speculative_config: dict[str, Any] | None = None
    """Drafts tokens and checks them together: {"method": "ngram"}, or {"method": "eagle3", "model": HEAD}."""
    tensor_parallel_size: int = 1
    """Devices that divide each layer."""
    pipeline_parallel_size: int = 1
    """Stages that divide the layers."""
    data_parallel_size: int = 1
    """Replicas of the model, which divide the requests."""
    enable_expert_parallel: bool = False
    """Divides whole experts among the devices of all replicas, instead of cutting each."""
    all2all_backend: str = "auto"
    """How tokens reach those experts: auto (torch.distributed), deepep_high_throughput or deepep_low_latency."""
    enable_eplb: bool = False
    """Moves and copies those experts while serving, to even out their load."""
    eplb_config: dict[str, Any] | None = None
    """Such as {"num_redundant_experts": 8, "step_interval": 3000, "window_size": 1000, "initial_record": FILE}."""
    enable_dbo: bool = False
    """Computes one half of a step while the other half's tokens travel to their experts."""
    dbo_decode_token_threshold: int = 32
    """The fewest tokens for which a step without prompts is halved."""
    dbo_prefill_token_threshold: int = 512
    """The same, for a step with prompts."""
    distributed_executor_backend: str | None = None
    """Where workers run: mp for processes on this machine, which is the default for several devices, or ray."""
    limit_mm_per_prompt: dict[str, Any] | None = None
    """Most items of each kind in a prompt, such as {"image": 4}. By default, as many as fit."""
    media_limits: dict[str, Any] | None = None
    """Changes the limits on an item's bytes, pixels, pages, frames and seconds, a prompt's items, and downloads."""
    allowed_local_media_path: str | None = None
    """The only folder from which media files are read; "" for none. By default any file, but none for a server."""
    allowed_media_domains: list[str] | None = None
    """The only hosts from which media is fetched; [] for all public ones, which is a server's default."""
    mm_processor_cache_gb: float = 4
    """GiB for resized media. 0 also turns off recognising a file, or a uuid, that was seen before."""
    cache_dir: str | None = None
    """A folder in which the encoder's output is kept between runs. Several processes may share it."""
    cache_dir_gb: float = 10
    """GiB that cache_dir may hold; the entries that were used longest ago go first."""
    enable_mm_embeds: bool = False
    """Lets the server's clients send embeddings in place of media."""
    enable_mm_processor_stats: bool = True
    """Accepted for compatibility. Every reply has its timings."""
    video_pruning_rate: float | None = None
    """Drops this share of a video's tokens, those that change least. It changes the answer."""
    mm_processor_kwargs: dict[str, Any] | None = None
    """Options for the model's media processor, such as max_pixels, do_image_splitting or fps."""
    media_io_kwargs: dict[str, Any] | None = None
    """Which frames or pages are read, such as {"video": {"num_frames": 8}} or {"file": {"pages": "1-3"}}."""
    tool_call_parser: str | None = None
    """The format in which the model writes tool calls. By default, its family's."""
    reasoning_parser: str | None = None
    """The format in which the model writes its thinking, or none. By default, its family's."""

    def __post_init__(self) -> None:
        self._check_types()
        check.choice("runner", self.runner, RUNNERS)
        check.choice("dtype", self.dtype, DTYPES)
        check.choice("load_format", self.load_format, LOAD_FORMATS)
        device = isinstance(self.device, str) and re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", self.device)
        check.that(device, "device", "auto, cpu, cuda or cuda:N", self.device)
        for name in ("attention_backend", "moe_backend"):
            value = getattr(self, name)
            named = isinstance(value, str) and re.fullmatch(r"\w{1,64}", value, re.ASCII)
            check.that(named, name, "auto, triton or flashinfer", value)
        for name, value in self._given("compilation_config"):
            check.that(isinstance(value, int | str | dict), name, "a mode or a dict", value)
        check.integer("seed", self.seed)
        for name, value in self._given("max_num_seqs"):
            check.integer(name, value, 1, 4096)
        check.integer("block_size", self.block_size, 16, 1024)
        check.that(self.block_size % 16 == 0, "block_size", "a multiple of 16", self.block_size)
        check.positive("gpu_memory_utilization", self.gpu_memory_utilization, 1)
        for name, value in self._given("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes"):
            check.integer(name, value, 1)
        for name, value in self._given("threads"):
            check.integer(name, value, 1, 1024)
        Limits.from_setting(self.media_limits)
        self._check_scale()
        if self.speculative_config:
            Speculation.from_setting(self.speculative_config)
        for name, value in self._given("allowed_local_media_path"):
            check.that(not value or _real_folder(value), name, "a folder", value)
        for name, value in self._given("allowed_media_domains"):
            check.that(isinstance(value, list | tuple), name, "a list of hosts", value)
            for host in value:
                check.that(_is_host(host), f"each of {name}", "a host, with no scheme, port or wildcard", host)
        check.number("mm_processor_cache_gb", self.mm_processor_cache_gb, 0)
        check.positive("cache_dir_gb", self.cache_dir_gb)
        for name, value in self._given("video_pruning_rate"):
            check.number(name, value, 0, 1)
            check.that(value < 1, name, "below 1", value)
        check.names("limit_mm_per_prompt key", self.limit_mm_per_prompt or (), MODALITIES)
        for modality, limit in (self.limit_mm_per_prompt or {}).items():
            check.integer(f"limit_mm_per_prompt.{modality}", limit, 0)

    @functools.cached_property
    def limits(self) -> Limits:
        folder, hosts = self.allowed_local_media_path, self.allowed_media_domains
        return dataclasses.replace(
            Limits.from_setting(self.media_limits),
            folder=folder and _real_folder(folder),
            hosts=None if hosts is None else tuple(host.lower().strip("[]") for host in hosts),
        )

    @functools.cached_property
    def speculation(self) -> Speculation | None:
        return Speculation.from_setting(self.speculative_config) if self.speculative_config else None

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.data_parallel_size, self.pipeline_parallel_size, self.tensor_parallel_size)

    @property
    def has_workers(self) -> bool:
        """Whether the model runs in other processes than this one."""
        return self.sizes.workers > 1 or self.distributed_executor_backend == "ray"

    @property
    def expert_ranks(self) -> int:
        """The devices that divide a layer's whole experts."""
        return self.data_parallel_size * self.tensor_parallel_size if self.enable_expert_parallel else 1

    @functools.cached_property
    def balancing(self) -> Balancing:
        return Balancing.from_setting(self.eplb_config or {})

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """None stands for a setting's default."""
        check.names("setting", keywords, [field.name for field in dataclasses.fields(cls)])
        return cls(**{name: _plain(name, value) for name, value in keywords.items() if value is not None})

    def _check_types(self) -> None:
        """Of the flags, the strings and the dicts, as they are declared."""
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is bool:
                check.flag(name, value)
            elif field.type == str | None:
                check.that(isinstance(value, str | None), name, "a string", value)
            elif field.type == dict[str, Any] | None:
                check.that(isinstance(value, dict | None), name, "a dict", value)

    def _check_scale(self) -> None:
        for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
            check.integer(name, getattr(self, name), 1, MOST_WORKERS)
        check.integer("the product of the three parallel sizes", self.sizes.workers, 1, MOST_WORKERS)
        for name in ("dbo_decode_token_threshold", "dbo_prefill_token_threshold"):
            check.integer(name, getattr(self, name), 1)
        check.choice("all2all_backend", self.all2all_backend, ALL2ALL_BACKENDS)
        for name, value in self._given("distributed_executor_backend"):
            check.choice(name, value, EXECUTORS)
            check.that(value != "uni" or not self.has_workers, name, "mp or ray for several devices", value)
        for name in ("enable_eplb", "enable_dbo"):
            if getattr(self, name) and self.expert_ranks == 1:
                sizes = "tensor_parallel_size or data_parallel_size"
                raise SettingError(f"{name} needs enable_expert_parallel, and a {sizes} above 1")
        places = self.balancing.num_redundant_experts or self.balancing.initial_record
        if places and self.expert_ranks == 1:
            raise SettingError("eplb_config places experts, which needs enable_expert_parallel on several devices")

    def _given(self, *names: str) -> list[tuple[str, Any]]:
        return [(name, getattr(self, name)) for name in names if getattr(self, name) is not None]


def _real_folder(name: str) -> str:
    """Empty if there is none."""
    try:
        path = Path(name).expanduser().resolve()
        return str(path) if path.is_dir() else ""
    except (OSError, ValueError, RuntimeError):
        return ""


def _is_host(value: object) -> bool:
    name, ipv6 = r"\w[\w.-]*", r"\[?[\da-f]*:[\da-f]*:[\da-f:.]*\]?"
    return isinstance(value, str) and bool(re.fullmatch(f"{name}|{ipv6}", value, re.IGNORECASE))


def _plain(name: str, value: Any) -> Any:
    """A path, or one of torch's dtypes or devices, stands for its name."""
    if name == "limit_mm_per_prompt" and isinstance(value, dict):  # vLLM's other keys size its dummy inputs
        counts = {key: limit.get("count", 2**31) if isinstance(limit, dict) else limit for key, limit in value.items()}
        return {
            key: count for key, count in counts.items() if not (key == "vision_chunk" and is_int(count) and not count)
        }
    if name in ("speculative_config", "eplb_config") and isinstance(value, dict):
        return {key: _plain("", entry) for key, entry in value.items()}
    if name in ("dtype", "device") and type(value).__module__ == "torch":
        return str(value).removeprefix("torch.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value

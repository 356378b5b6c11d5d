"""The engine's settings, declared once: keyword arguments and flags both come from this class."""

import dataclasses
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from mirada.core.checks import check_setting as check
from mirada.core.checks import is_int
from mirada.core.config.fields import Count, Matches, Positive, Range, Satisfies, check_fields, field_names
from mirada.core.config.limits import Limits
from mirada.core.config.no_effect import NO_EFFECT, effective_keywords
from mirada.core.config.scale import MOST_WORKERS, All2AllBackend, Balancing, ExecutorBackend, Sizes
from mirada.core.config.speculation import Speculation
from mirada.core.errors import SettingError

MODALITIES = ("image", "video", "audio")

Dtype = Literal["auto", "float32", "float", "bfloat16", "float16", "half"]
LoadFormat = Literal["auto", "safetensors", "gguf", "dummy"]
_ParallelSize = Annotated[int, Range(1, MOST_WORKERS)]
# Any other word is one of vLLM's back ends, which is accepted with a line in the log.
_Backend = Annotated[str, Matches(r"(?a)\w{1,64}", "auto, triton or flashinfer")]
_NAME_OR_IPV6 = r"(?i)\w[\w.-]*|\[?[\da-f]*:[\da-f]*:[\da-f:.]*\]?"
_Host = Annotated[str, Matches(_NAME_OR_IPV6, "a host, with no scheme, port or wildcard")]


@dataclass(frozen=True, kw_only=True)
class Settings:
    revision: str | None = None
    """Branch, tag or commit of the model on the hub."""
    tokenizer: str | None = None
    """Hub name or folder to take the tokenizer from, instead of the model's. For a GGUF file, its original model."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """auto; or generate or pooling, which confirm that the model generates or that it embeds."""
    model_impl: Literal["auto", "native", "vllm", "transformers"] = "auto"
    """auto (Mirada's code for the family, or else transformers'), transformers, or native (also spelled vllm)."""
    dtype: Dtype = "auto"
    """auto (the fastest arithmetic that stays close to float32), float32, bfloat16 or float16."""
    quantization: str | None = None
    """int8 or int4 shrinks the weights as they load. A quantised checkpoint is read as it is, whatever its format."""
    load_format: LoadFormat = "auto"
    """auto, safetensors or gguf, which all read what the model has; or dummy for random weights."""
    max_model_len: Count | None = None
    """Most tokens in a prompt plus its answer. By default, the model's context."""
    chat_template: str | None = None
    """A Jinja template, or a file with one, to use instead of the checkpoint's."""
    hf_overrides: dict[str, Any] | None = None
    """Values laid over the checkpoint's config.json."""
    seed: int = 0
    """Seeds dummy weights, and sampling for requests that have no seed."""
    device: Annotated[str, Matches(r"auto|cpu|cuda(:\d{1,3})?", "auto, cpu, cuda or cuda:N")] = "auto"
    """auto, cpu, cuda or cuda:N."""
    threads: Annotated[int, Range(1, 1024)] | None = None
    """Threads for the CPU kernels. By default, one for each core that the process may use."""
    max_num_seqs: Annotated[int, Range(1, 4096)] | None = None
    """Most sequences that run at once. By default 64 on a CPU, else 256."""
    max_num_batched_tokens: Count | None = None
    """Most tokens in one step; longer prompts are computed in chunks. By default 256 on a CPU, else 4096. An
    image whose tokens see each other is never cut, and may go past this."""
    block_size: Annotated[int, Range(16, 1024), Satisfies(lambda size: size % 16 == 0, "a multiple of 16")] = 16
    """Tokens in a block of the KV cache, a multiple of 16."""
    gpu_memory_utilization: Annotated[float, Positive(1)] = 0.9
    """Share of a GPU's memory for the weights and the KV cache."""
    kv_cache_memory_bytes: Count | None = None
    """Size of the KV cache. Memory is touched only as it is used."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    """On a GPU of sm_89 or newer, fp8 keeps keys and values in 8 bits, so twice the tokens fit. It costs precision."""
    enable_prefix_caching: bool = True
    """Reuse the KV of prompts that begin alike."""
    enforce_eager: bool = False
    """Run every step op by op instead of replaying recorded ones."""
    attention_backend: _Backend = "auto"
    """On a GPU: auto, triton, or flashinfer, which needs the flashinfer extra."""
    moe_backend: _Backend = "auto"
    """The same choice, for mixtures of experts."""
    speculative_config: dict[str, Any] | None = None
    """Drafts tokens and checks them together: {"method": "ngram"} or "mtp", or {"method": "eagle3", "model": HEAD}."""
    enable_lora: bool = False
    """Lets requests name LoRA adapters, for the decoder, the towers and the projector."""
    max_loras: Annotated[int, Range(1, 256)] = 1
    """Most adapters in one step. Requests for further ones wait their turn."""
    max_lora_rank: Annotated[int, Range(1, 512)] = 16
    """The highest rank that an adapter may have."""
    max_cpu_loras: Count | None = None
    """Adapters that stay in main memory when no request uses them. By default 8, or max_loras if that is more."""
    tensor_parallel_size: _ParallelSize = 1
    """Devices that divide each layer."""
    pipeline_parallel_size: _ParallelSize = 1
    """Stages that divide the layers."""
    data_parallel_size: _ParallelSize = 1
    """Replicas of the model, which divide the requests."""
    enable_expert_parallel: bool = False
    """Divides whole experts among the devices of all replicas, instead of cutting each."""
    all2all_backend: All2AllBackend = "auto"
    """How tokens reach those experts: auto (torch.distributed), deepep_high_throughput or deepep_low_latency."""
    enable_eplb: bool = False
    """Moves and copies those experts while serving, to even out their load."""
    eplb_config: dict[str, Any] | None = None
    """Such as {"num_redundant_experts": 8, "step_interval": 3000, "window_size": 1000, "initial_record": FILE}."""
    enable_dbo: bool = False
    """Computes one half of a step while the other half's tokens travel to their experts."""
    dbo_decode_token_threshold: Count = 32
    """The fewest tokens for which a step without prompts is halved."""
    dbo_prefill_token_threshold: Count = 512
    """The same, for a step with prompts."""
    distributed_executor_backend: ExecutorBackend | None = None
    """Where workers run: mp for processes on this machine, which is the default for several devices, or ray."""
    limit_mm_per_prompt: dict[str, Any] | None = None
    """Most items of each kind in a prompt, such as {"image": 4}. By default, as many as fit."""
    language_model_only: bool = False
    """Takes only text, as if every limit in limit_mm_per_prompt were 0, and leaves the towers unread."""
    media_limits: dict[str, Any] | None = None
    """Changes the limits on an item's bytes, pixels, pages, frames and seconds, a prompt's items, and downloads."""
    allowed_local_media_path: str | None = None
    """The only folder from which media files are read; "" for none. By default any file, but none for a server."""
    allowed_media_domains: list[_Host] | None = None
    """The only hosts from which media is fetched; [] for all public ones, which is a server's default."""
    mm_processor_cache_gb: Annotated[float, Range(0)] = 4
    """GiB for resized media. 0 also turns off recognising a file, or a uuid, that was seen before."""
    cache_dir: str | None = None
    """A folder in which the encoder's output is kept between runs. Several processes may share it."""
    cache_dir_gb: Annotated[float, Positive()] = 10
    """GiB that cache_dir may hold; the entries that were used longest ago go first."""
    enable_mm_embeds: bool = False
    """Lets the server's clients send embeddings in place of media."""
    video_pruning_rate: Annotated[float, Range(0, 1), Satisfies(lambda rate: rate < 1, "below 1")] | None = None
    """Drops this share of a video's tokens, those that change least. It changes the answer."""
    mm_processor_kwargs: dict[str, Any] | None = None
    """Options for the model's media processor, such as max_pixels, do_image_splitting or fps."""
    media_io_kwargs: dict[str, Any] | None = None
    """Which frames or pages are read, such as {"video": {"num_frames": 8}} or {"file": {"pages": "1-3"}}."""
    tool_call_parser: str | None = None
    """The format in which the model writes tool calls. By default, its family's."""
    reasoning_parser: str | None = None
    """The format in which the model writes its thinking, or none. By default, its family's."""

    ignored_flags = NO_EFFECT["engine"]

    def __post_init__(self) -> None:
        check_fields(self, check)
        self._check_parallelism()
        Limits.from_setting(self.media_limits)
        if self.speculative_config:
            Speculation.from_setting(self.speculative_config)
        if folder := self.allowed_local_media_path:
            check.that(_real_folder(folder), "allowed_local_media_path", "a folder", folder)
        check.names("limit_mm_per_prompt key", self.limit_mm_per_prompt or (), MODALITIES)
        for modality, limit in (self.limit_mm_per_prompt or {}).items():
            check.integer(f"limit_mm_per_prompt.{modality}", limit, 0)

    @functools.cached_property
    def limits(self) -> Limits:
        folder = self.allowed_local_media_path
        hosts = self.allowed_media_domains
        return dataclasses.replace(
            Limits.from_setting(self.media_limits),
            folder=folder and _real_folder(folder),
            hosts=None if hosts is None else tuple(host.lower().strip("[]") for host in hosts),
        )

    @property
    def most_items(self) -> dict[str, int]:
        """In a prompt, for each modality that is limited."""
        return dict.fromkeys(MODALITIES, 0) if self.language_model_only else self.limit_mm_per_prompt or {}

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
        given = effective_keywords("engine", keywords, field_names(cls))
        return cls(**{name: _normalised(name, value) for name, value in given.items()})

    def _check_parallelism(self) -> None:
        check.integer("the product of the three parallel sizes", self.sizes.workers, 1, MOST_WORKERS)
        if self.distributed_executor_backend == "uni":
            check.that(not self.has_workers, "distributed_executor_backend", "mp or ray for several devices", "uni")
        for name in ("enable_eplb", "enable_dbo"):
            if getattr(self, name) and self.expert_ranks == 1:
                sizes = "tensor_parallel_size or data_parallel_size"
                raise SettingError(f"{name} needs enable_expert_parallel, and a {sizes} above 1")
        places = self.balancing.num_redundant_experts or self.balancing.initial_record
        if places and self.expert_ranks == 1:
            raise SettingError("eplb_config places experts, which needs enable_expert_parallel on several devices")


def _real_folder(name: str) -> str:
    """The folder's path with its links resolved, or an empty string if there is no such folder."""
    try:
        path = Path(name).expanduser().resolve()
        return str(path) if path.is_dir() else ""
    except (OSError, ValueError, RuntimeError):
        return ""


def _normalised(name: str, value: Any) -> Any:
    """A path, or one of torch's dtypes or devices, stands for its name."""
    if name == "limit_mm_per_prompt" and isinstance(value, dict):
        return _item_counts(value)
    if name in ("speculative_config", "eplb_config") and isinstance(value, dict):
        return {key: _normalised("", entry) for key, entry in value.items()}
    if name in ("dtype", "device") and type(value).__module__ == "torch":
        return str(value).removeprefix("torch.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _item_counts(limits: dict[str, Any]) -> dict[str, Any]:
    """vLLM also takes a dict for a modality, whose keys other than "count" size its dummy inputs."""
    counts = {}
    for modality, limit in limits.items():
        count = limit.get("count", 2**31) if isinstance(limit, dict) else limit
        # Scripts for vLLM turn off each of its modalities that they do not use, and Mirada lacks this one.
        if not (modality == "vision_chunk" and is_int(count) and count == 0):
            counts[modality] = count
    return counts

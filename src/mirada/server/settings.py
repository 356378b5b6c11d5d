"""The server's own settings, declared once. Its flags come from this class."""

import json
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from mirada.core.adapters import LoRARequest
from mirada.core.checks import check_setting as check
from mirada.core.config.fields import Count, Matches, Range, check_fields, field_names
from mirada.core.config.no_effect import NO_EFFECT, effective_keywords
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError

KEY_VARIABLES = ("MIRADA_API_KEY", "VLLM_API_KEY")
PLACES_PER_REPLICA = 1024
MEDIA_GUARDS: dict[str, Any] = {"allowed_local_media_path": "", "allowed_media_domains": []}
"""A server's defaults for two engine settings. In Python, media may come from anywhere, but a client's may not."""

_Origin = Annotated[
    str,
    Matches(
        r"\*|[a-z][a-z\d+.-]*://[^/\sA-Z*]*",
        "* or an origin such as https://example.com:8443, in lower case and without a path",
    ),
]


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Range(0, 65535)] = 8000
    """0 takes any free port."""
    api_key: list[str] | None = field(default=None, repr=False)
    """A key that clients must send as `Authorization: Bearer KEY`. By default, the environment variable
    MIRADA_API_KEY or VLLM_API_KEY, which other users cannot see in the list of processes."""
    served_model_name: list[Annotated[str, Matches(".+", "a name that is not empty")]] | None = None
    """The name that clients ask for. By default, MODEL as it was typed."""
    lora_modules: list[str] | None = None
    """A LoRA adapter as NAME=PATH, which clients ask for as the model NAME. It turns enable_lora on."""
    allowed_origins: list[_Origin] | None = None
    """A site whose web pages may use the server, such as https://example.com, or * for all. A JSON list will do."""
    metrics_prefix: Annotated[str, Matches(r"(?a)[a-zA-Z_]\w*", "a word such as vllm")] = "mirada"
    """What the names of metrics begin with. With vllm, dashboards made for vLLM work."""
    max_num_queued_reqs: Count | None = None
    """Most sequences that run or wait. A request counts once for each of its answers. By default 1024 for each
    data-parallel replica, or twice max_num_seqs for each if that is more."""
    max_queued_bytes: Count = 512 << 20
    """Most bytes in the bodies and downloads of all unanswered requests."""
    shutdown_timeout: Annotated[float, Range(0, 86400)] = 25.0
    """Seconds that running requests get to finish after SIGTERM or Ctrl-C."""

    ignored_flags = NO_EFFECT["server"]

    def __post_init__(self) -> None:
        # This is no constraint of the field's, since the message of one would quote the key.
        if self.api_key is not None and not _are_keys(self.api_key):
            raise SettingError("api_key must not be empty, and must be printable ASCII without spaces")
        check_fields(self, check)
        self.adapters()

    def adapters(self) -> dict[str, LoRARequest]:
        """By name."""
        adapters: dict[str, LoRARequest] = {}
        for number, entry in enumerate(self.lora_modules or (), 1):
            name, path = _name_and_path(entry)
            is_valid = all(isinstance(part, str) and part for part in (name, path))
            check.that(is_valid, "lora_modules", 'NAME=PATH, or JSON with "name" and "path"', entry)
            check.that(name not in adapters, "lora_modules", "adapters with different names", entry)
            adapters[name] = LoRARequest(name, number, path)
        return adapters

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """None stands for a setting's default."""
        return cls(**effective_keywords("server", keywords, field_names(cls)))

    def queue_places(self, engine: Settings) -> int:
        each = max(PLACES_PER_REPLICA, 2 * (engine.max_num_seqs or 0))
        return self.max_num_queued_reqs or each * engine.data_parallel_size


def _name_and_path(entry: str) -> tuple[Any, Any]:
    if not entry.lstrip().startswith("{"):
        name, _, path = entry.partition("=")
        return name, path
    try:
        fields = json.loads(entry)
    except (ValueError, RecursionError):
        return None, None
    return fields.get("name"), fields.get("path")


def _are_keys(keys: object) -> bool:
    if not isinstance(keys, list) or not keys:
        return False
    return all(isinstance(key, str) and re.fullmatch(r"[!-~]+", key) for key in keys)

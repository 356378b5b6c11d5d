"""The server's own settings, declared once. Its flags come from this class."""

import re
from dataclasses import dataclass, field

from mirada.core.checks import check_setting as check
from mirada.core.errors import SettingError
from mirada.core.settings import Settings

KEY_VARIABLES = ("MIRADA_API_KEY", "VLLM_API_KEY")
PLACES_PER_REPLICA = 1024
_ALWAYS_ON = ("enable_auto_tool_choice", "enable_prompt_tokens_details", "enable_request_id_headers")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 8000
    """0 takes any free port."""
    api_key: list[str] | None = field(default=None, repr=False)
    """A key that clients must send as `Authorization: Bearer KEY`. By default, the environment variable
    MIRADA_API_KEY or VLLM_API_KEY, which other users cannot see in the list of processes."""
    served_model_name: list[str] | None = None
    """The name that clients ask for. By default, MODEL as it was typed."""
    allowed_origins: list[str] | None = None
    """A site whose web pages may use the server, such as https://example.com, or * for all. A JSON list will do."""
    metrics_prefix: str = "mirada"
    """What the names of metrics begin with. With vllm, dashboards made for vLLM work."""
    max_num_queued_reqs: int | None = None
    """Most sequences that run or wait. A request counts once for each of its answers. By default 1024 for each
    data-parallel replica, or twice max_num_seqs for each if that is more."""
    max_queued_bytes: int = 512 << 20
    """Most bytes in the bodies and downloads of all unanswered requests."""
    shutdown_timeout: float = 25.0
    """Seconds that running requests get to finish after SIGTERM or Ctrl-C."""
    enable_auto_tool_choice: bool = True
    """Always on."""
    enable_prompt_tokens_details: bool = True
    """Always on."""
    enable_request_id_headers: bool = True
    """Always on."""

    def __post_init__(self) -> None:
        check.integer("port", self.port, 0, 65535)
        if self.max_num_queued_reqs is not None:
            check.integer("max_num_queued_reqs", self.max_num_queued_reqs, 1)
        check.integer("max_queued_bytes", self.max_queued_bytes, 1)
        check.number("shutdown_timeout", self.shutdown_timeout, 0, 86400)
        prefix = self.metrics_prefix
        check.that(re.fullmatch(r"[a-zA-Z_]\w*", prefix, re.ASCII), "metrics_prefix", "a word such as vllm", prefix)
        for name in _ALWAYS_ON:
            check.that(getattr(self, name) is True, name, "on", getattr(self, name))
        if self.api_key is not None and not (_are(self.api_key, r"[!-~]+") and self.api_key):
            raise SettingError("api_key must not be empty, and must be printable ASCII without spaces")
        names, origins = self.served_model_name or [], self.allowed_origins or []
        check.that(_are(names, r".+"), "served_model_name", "a list of names that are not empty", names)
        wanted = "a list of * or of origins such as https://example.com:8443, in lower case and without a path"
        check.that(_are(origins, r"\*|[a-z][a-z\d+.-]*://[^/\sA-Z*]*"), "allowed_origins", wanted, origins)

    def queue_places(self, engine: Settings) -> int:
        each = max(PLACES_PER_REPLICA, 2 * (engine.max_num_seqs or 0))
        return self.max_num_queued_reqs or each * engine.data_parallel_size


def _are(values: object, pattern: str) -> bool:
    return isinstance(values, list) and all(isinstance(v, str) and re.fullmatch(pattern, v) for v in values)

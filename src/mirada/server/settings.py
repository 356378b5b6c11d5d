"""The server's own settings, declared once. Its flags come from this class."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 8000
    """0 takes any free port."""
    served_model_name: list[str] | None = None
    """The name that clients ask for. By default, MODEL as it was typed."""

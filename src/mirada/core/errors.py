"""The errors that users see. Each message is one line that names the cause."""


class MiradaError(Exception):
    """Base of every error that Mirada raises on purpose."""


class SettingError(MiradaError, ValueError):
    """An engine setting is unknown, out of range, or cannot be honoured here."""


class CheckpointError(MiradaError, ValueError):
    """A model cannot be found, is not supported, or its files are damaged."""


class RequestError(MiradaError, ValueError):
    """A request is refused. Other requests are not affected."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class EngineStoppedError(MiradaError, RuntimeError):
    """The step loop has died or was closed, and answers no more requests."""

"""The socket, and the HTTP server on it."""

import contextlib
import socket
from collections.abc import Generator

import uvicorn
from starlette.types import ASGIApp

from mirada.core.checks import check_setting, show
from mirada.core.errors import SettingError

KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one. Clients that connect before the server runs wait for it."""
    check_setting.integer("port", port, 0, 65535)
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as on_failure:
            # asyncio turns Nagle's delay off only for a socket that names its protocol.
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingError(f"cannot listen on {show(host)}, port {port}: {cause}; change --host or --port") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(
            uvicorn.Config(
                app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_keep_alive=KEEP_ALIVE_SECONDS
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Signals stay with the program: uvicorn would answer Ctrl-C by waiting for every request."""
        yield

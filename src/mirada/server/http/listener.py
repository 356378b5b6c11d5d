"""The socket that the server listens on."""

import contextlib
import ipaddress
import socket

from mirada.core.checks import show
from mirada.core.errors import SettingError


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one. Clients that connect before the server runs wait for it."""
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


def is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback

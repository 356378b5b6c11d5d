"""`mirada serve`"""

import importlib.util
from typing import Any

from mirada.cli.flags import check_settings, given, with_flags
from mirada.core.errors import MiradaError
from mirada.core.settings import Settings


@with_flags(Settings, "Engine settings")
def serve(
    model: str, /, *, host: str = "127.0.0.1", port: int = 8000, served_model_name: str | None = None, **flags: Any
) -> None:
    """Serve a model over OpenAI's chat API.

    Parameters
    ----------
    model
        A hub name or a folder.
    host
        The address to listen on. Anyone who can reach it can use the server.
    port
        0 takes any free port.
    served_model_name
        The name that clients ask for. By default, MODEL as it was typed.
    """
    settings, name = given(Settings, flags), served_model_name or model
    check_settings(flags)
    if missing := [package for package in ("starlette", "uvicorn") if not importlib.util.find_spec(package)]:
        raise MiradaError(f"the server needs {' and '.join(missing)}: run pip install '.[server]' in Mirada's folder")
    from mirada.server.app import create_app
    from mirada.server.listener import HttpServer, listen, url_of

    with listen(host, port) as listener:
        from mirada.server.service import Service
        from mirada.server.settings import ServerSettings

        with Service(model, ServerSettings(served_model_name=[name]), **settings) as engine:
            server = HttpServer(create_app(engine))
            print(f"Serving {name} at {url_of(listener)}/v1", flush=True)
            server.run([listener])

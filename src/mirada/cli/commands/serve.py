"""`mirada serve`"""

import gc
import inspect
import os
from typing import Annotated, Any

from cyclopts import Parameter

from mirada.cli.flags import Command, check_settings, given, with_flags
from mirada.cli.signals import winding_down
from mirada.cli.terminal import note
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.utils.extras import require_extra
from mirada.server.settings import KEY_VARIABLES, ServerSettings

CLOSING_SECONDS = 15  # This is added to the shutdown timeout, for a step or a thread that does not end.


def _with_vllms_lists(command: Command) -> Command:
    """Several values may follow one flag, and origins may be a JSON list."""
    signature = inspect.signature(command)
    annotations = command.__annotations__
    for name in ("api_key", "served_model_name", "lora_modules", "allowed_origins", "allowed_media_domains"):
        spelling = Parameter(consume_multiple=True, json_list=name == "allowed_origins")
        annotations[name] = Annotated[annotations[name], spelling]
    parameters = [parameter.replace(annotation=annotations[name]) for name, parameter in signature.parameters.items()]
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


@_with_vllms_lists
@with_flags(Settings, "Engine settings")
@with_flags(ServerSettings, "Server settings")
def serve(model: str, /, **flags: Any) -> None:
    """Serve a model over the HTTP interfaces of OpenAI, vLLM and SGLang.

    Example: mirada serve HuggingFaceTB/SmolVLM-256M-Instruct --port 8080

    Parameters
    ----------
    model
        A hub name or a folder.
    """
    own = given(ServerSettings, flags)
    if "api_key" not in own:
        own["api_key"] = _key_from_environment()
    server_settings = ServerSettings.from_keywords(own)
    check_settings(flags)
    require_extra("server", "mirada serve")
    gc.disable()  # Starting makes a million objects that all stay.
    from mirada.server.http.listener import is_loopback, listen, url_of

    with listen(server_settings.host, server_settings.port) as listener:
        if not server_settings.api_key and not is_loopback(listener.getsockname()[0]):
            note(f"Warning: anyone who can reach {url_of(listener)} can use this server. Set MIRADA_API_KEY.")
        from mirada.server.app import App
        from mirada.server.http.server import HttpServer
        from mirada.server.service import Service

        with Service(model, server_settings, **given(Settings, flags)) as service:
            server = HttpServer(App(service))
            gc.freeze()
            gc.enable()
            with winding_down(server.stop, server_settings.shutdown_timeout + CLOSING_SECONDS):
                note(f"Playground: {url_of(listener)}/")
                print(f"Serving {service.names[0]} at {url_of(listener)}/v1", flush=True)
                server.run([listener])


def _key_from_environment() -> list[str] | None:
    name = next((name for name in KEY_VARIABLES if name in os.environ), None)
    if name and not os.environ[name]:
        raise SettingError(f"{name} is empty; give it a key, or unset it")
    return [os.environ[name]] if name else None

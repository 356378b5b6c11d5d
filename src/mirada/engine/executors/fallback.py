"""A model that runs through transformers, in this process."""

from mirada.core.config.settings import Settings
from mirada.engine.executors.local import start_loop
from mirada.engine.executors.running import RunningModel
from mirada.engine.loop import SaveEncoded
from mirada.fallback.setup import LoadedFallback, check_settings
from mirada.ops.select import select_ops
from mirada.prompt.frontend import Frontend


def start(frontend: Frontend, settings: Settings, save_encoded: SaveEncoded | None) -> RunningModel:
    check_settings(settings)
    return start_loop(LoadedFallback(frontend, settings, select_ops(settings)), frontend, save_encoded)

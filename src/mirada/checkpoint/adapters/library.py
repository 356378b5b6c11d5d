"""Reads the adapters that requests name, and keeps the latest in main memory."""

import sys
import threading
import weakref
from collections.abc import Hashable

from mirada.checkpoint.adapters.base_model import check_base_model
from mirada.checkpoint.adapters.files import AdapterFiles
from mirada.checkpoint.adapters.matching import AdapterMatcher
from mirada.checkpoint.tensors import StoredTensors
from mirada.checkpoint.weight_files import open_file
from mirada.core.adapters import Adapter, LoRARequest
from mirada.core.checks import show
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.utils.lru import Lru


class AdapterLibrary:
    """It is safe to use from many threads. An adapter whose files have changed is read again."""

    def __init__(self, model: str, matcher: AdapterMatcher, kept: int) -> None:
        self._model = model
        self._matcher = matcher
        self._recent: Lru[Adapter] = Lru(sys.maxsize, kept)
        self._alive: weakref.WeakValueDictionary[Hashable, Adapter] = weakref.WeakValueDictionary()
        """Those that are recent, and those that some request still holds."""
        self._reading = threading.Lock()

    def get(self, request: LoRARequest) -> Adapter:
        try:
            files = AdapterFiles(request.lora_path)
            stamp = files.stamp()
            adapter = self._alive.get(stamp)
            if adapter is None:
                with self._reading:
                    adapter = self._alive.get(stamp) or self._read(request.lora_name, files)
                    self._alive[stamp] = adapter
        except (CheckpointError, OSError) as error:
            raise RequestError(f"adapter {show(request.lora_name)}: {error}", "lora_request") from None
        self._recent.put(stamp, adapter, 0)
        return adapter

    def _read(self, name: str, files: AdapterFiles) -> Adapter:
        config = files.config()
        file = open_file(files.weights)
        stored = StoredTensors(dict.fromkeys(file.names(), file))
        if not stored.names:
            raise CheckpointError(f"{files.weights.name} holds no tensors")
        tensors = {key: stored.read_floats(key, file.shape(key)) for key in stored.names}
        adapter = self._matcher.match(config, tensors)
        check_base_model(name, config.base_model, self._model)
        return adapter

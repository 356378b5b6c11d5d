"""This engine's server, in a process of its own."""

import contextlib
import http.client
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from mirada.cli.benchmark.client import BenchError
from mirada.cli.signals import before_exit
from mirada.server.settings import KEY_VARIABLES


class ServerProcess:
    def __init__(self, arguments: list[str]) -> None:
        """`arguments` are those of `mirada serve`. It gets a free port on loopback."""
        self._command = [sys.executable, "-P", "-m", "mirada.cli", "serve", "--port=0", *arguments]

    def __enter__(self) -> Self:
        started = time.perf_counter()
        with contextlib.ExitStack() as stack:
            keyless = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
            process = subprocess.Popen(self._command, stdout=subprocess.PIPE, text=True, env=keyless)
            self._process = stack.enter_context(process)
            stack.callback(self._process.kill)
            stack.enter_context(before_exit(self._process.kill))
            self.url = self._read_url()
            self._wait_until_healthy()
            self.ready_seconds = time.perf_counter() - started
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def peak_memory(self) -> int | None:
        """Resident bytes, where the system tells."""
        with contextlib.suppress(OSError):
            if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{self._process.pid}/status").read_text()):
                return int(found[1]) * 1024
        return None

    def _read_url(self) -> str:
        for line in self._process.stdout or ():
            if line.startswith("Serving "):
                return line.split()[-1]
        status = self._process.wait()
        if status > 0:
            raise SystemExit(status)  # It has said why, on our stderr.
        raise BenchError(f"the server was ended by signal {-status} as it started")

    def _wait_until_healthy(self) -> None:
        try:
            with contextlib.closing(http.client.HTTPConnection(urlsplit(self.url).netloc)) as connection:
                connection.request("GET", "/health")
                status = connection.getresponse().status
        except (OSError, http.client.HTTPException) as error:
            raise BenchError(f"the server started, but does not answer: {error}") from None
        if status != 200:
            raise BenchError(f"the server started, but its health is HTTP {status}")

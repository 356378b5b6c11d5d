"""Machines for Ray on one host: network namespaces that are joined to each other and to nothing else.

Ray must never start outside them: a head asks cloud metadata services and reports that its statistics are off.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
HEAD, OTHER, PORT = "10.99.0.1", "10.99.0.2", 6379


def can_isolate() -> bool:
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "ss"))):
        return False
    trial = ["unshare", "--net", "--mount", "ip", "link", "add", "type", "veth"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.2)
    return value


class Machine:
    """Has its own network, mounts and folder for Ray. Every process in its network was started through it."""

    def __init__(self):
        self.folder = tempfile.mkdtemp(prefix="ray")  # short, as it holds sockets
        self._holder = subprocess.Popen(["unshare", "--net", "--mount", "cat"], stdin=subprocess.PIPE)
        self.pid = self._holder.pid
        until(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "cat\n")
        self._network = Path(f"/proc/{self.pid}/ns/net").readlink()
        assert self._network != Path("/proc/self/ns/net").readlink()
        self.run("ip", "link", "set", "lo", "up")

    def start(self, *command, cwd=ROOT, variables=None, **options):
        own = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        own |= {"RAY_TMPDIR": self.folder, "HOME": self.folder, "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
        own |= {"PYTHONPATH": str(ROOT), "RAY_AUTH_MODE": "disabled", "RAY_worker_niceness": "0", **(variables or {})}
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", f"--wdns={cwd}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(
            [*enter, *map(str, command)], env=own, text=True, start_new_session=True, **pipes | options
        )

    def run(self, *command, **options) -> str:
        process = self.start(*command, **options)
        out, errors = process.communicate(timeout=300)
        assert process.returncode == 0, out + errors
        return out

    def processes(self, title="") -> dict[int, str]:
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (entry / "ns/net").readlink() == self._network and int(entry.name) != self.pid:
                    found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ").strip()
        return {pid: line for pid, line in found.items() if line.startswith(title)}

    def power_off(self):
        while processes := self.processes():
            for pid in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.1)

    def close(self):
        self.power_off()
        self._holder.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def two_machines():
    with contextlib.closing(Machine()) as head, contextlib.closing(Machine()) as other:
        head.run("ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", other.pid)
        for machine, address in ((head, HEAD), (other, OTHER)):
            machine.run("ip", "address", "add", f"{address}/24", "dev", "wire")
            machine.run("ip", "link", "set", "wire", "up")
        yield head, other


def start_node(machine, address, *options):
    head = ["--head", f"--port={PORT}", "--include-dashboard=false"]
    role = head if address == HEAD else [f"--address={HEAD}:{PORT}"]
    common = [f"--node-ip-address={address}", "--num-cpus=1", "--object-store-memory=200000000"]
    with Path(machine.folder, "start.log").open("w+") as log:  # its daemons would hold a pipe open
        started = machine.start(
            BIN / "ray", "start", *role, *common, "--disable-usage-stats", *options, stdout=log, stderr=log
        )
        assert started.wait(120) == 0, Path(log.name).read_text()

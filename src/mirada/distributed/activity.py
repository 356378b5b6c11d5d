"""What the operating system says of a worker process. That needs no answer from the worker, which may be busy."""

import sys
from typing import NamedTuple

import psutil


class ProcessActivity(NamedTuple):
    cpu_seconds: float
    """On Linux, only the main thread counts. It runs the calls, whereas the others wake even when it is idle."""
    suspended: bool
    """Whether a signal or a debugger has stopped the process."""


def activity_of(pid: int) -> ProcessActivity | None:
    """Returns None if the process has gone, or may not be looked at."""
    try:
        process = psutil.Process(pid)
        if sys.platform == "linux":
            seconds = sum(thread.user_time + thread.system_time for thread in process.threads() if thread.id == pid)
        else:
            seconds = sum(process.cpu_times())
        return ProcessActivity(seconds, process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP))
    except psutil.Error:
        return None

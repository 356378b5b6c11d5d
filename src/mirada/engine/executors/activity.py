"""What the operating system says of a worker process. That needs no answer from the worker, which may be busy."""

import sys
from typing import NamedTuple

import psutil


class Activity(NamedTuple):
    seconds: float
    """Of processor time. On Linux it is that of the main thread, which runs the calls; others wake even when idle."""
    suspended: bool
    """By a signal or a debugger."""


def activity_of(pid: int) -> Activity | None:
    """None if the process has gone, or may not be looked at."""
    try:
        process = psutil.Process(pid)
        if sys.platform == "linux":
            seconds = sum(thread.user_time + thread.system_time for thread in process.threads() if thread.id == pid)
        else:
            seconds = sum(process.cpu_times())
        return Activity(seconds, process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP))
    except psutil.Error:
        return None

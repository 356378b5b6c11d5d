"""Where the time goes, on the card and on the host."""

import collections
import sys
import threading
import time
import traceback
from collections.abc import Callable

LINES = 18
WAITING = ("threading.py", "queue.py", "thread.py")


def card_profile(call: Callable[[], object]) -> str:
    """The kernels that take longest, and how long the card is busy. Kernels that overlap count once."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        start = time.perf_counter_ns()
        call()
        took = time.perf_counter_ns() - start
    events = profile.profiler.kineto_results.events()
    kernels = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    times: collections.Counter[str] = collections.Counter()
    calls: collections.Counter[str] = collections.Counter()
    reached = 0
    for begin, end, name in sorted((kernel.start_ns(), kernel.end_ns(), kernel.name()) for kernel in kernels):
        times[name] += max(0, end - max(begin, reached))
        calls[name] += 1
        reached = max(reached, end)
    lines = [f"The card is busy for {times.total() / 1e6:.1f} of {took / 1e6:.1f} ms:"]
    lines += [f"  {spent / 1e6:8.2f} ms {calls[name]:7}  {name[:70]}" for name, spent in times.most_common(LINES)]
    return "\n".join(lines)


def host_profile(call: Callable[[], object]) -> str:
    """For each kind of thread, the lines that it was on and the functions that it was in, in percent of the time.

    It samples stacks, since cProfile does not keep an engine's threads apart.
    """
    counts: dict[tuple[str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    done, samples = threading.Event(), 0

    def sample() -> None:
        nonlocal samples
        while not done.is_set():
            time.sleep(0.001)
            samples += 1
            names = {thread.ident: thread.name.rstrip("_0123456789") for thread in threading.enumerate()}
            for ident, top in sys._current_frames().items():
                if ident != threading.get_ident() and not top.f_code.co_filename.endswith(WAITING):
                    codes = [frame.f_code for frame, _ in traceback.walk_stack(top)]
                    name = names.get(ident, "other")
                    counts[name, "on"][f"{_short(top.f_code.co_filename)}:{top.f_lineno} {top.f_code.co_name}"] += 1
                    counts[name, "in"].update({f"{_short(code.co_filename)} {code.co_name}" for code in codes})

    interval, sampler = sys.getswitchinterval(), threading.Thread(target=sample, daemon=True)
    sys.setswitchinterval(1e-4)  # or samples would fall only where the GIL is given up
    sampler.start()
    try:
        call()
    finally:
        done.set()
        sampler.join()
        sys.setswitchinterval(interval)
    lines = []
    for (name, relation), counter in sorted(counts.items()):
        lines.append(f"{name}, {relation}:")
        lines += [f"  {100 * count / samples:5.1f}%  {place}" for place, count in counter.most_common(LINES)]
    return "\n".join(lines)


def _short(path: str) -> str:
    return "/".join(path.split("/")[-2:])

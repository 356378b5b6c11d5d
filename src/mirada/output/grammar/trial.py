"""Compiles a grammar in a process that can be ended. llguidance's own limits leave some work cubic in the size."""

import resource
import subprocess
import sys
import threading

SECONDS = 5
"""This is processor time, so that a busy machine refuses no more grammars than an idle one."""
# References are followed by recursion, and the longest chain that a request can hold overflows a usual stack.
STACK_BYTES = 512 << 20


def compiles_in_time(lark: str) -> bool:
    """An invalid grammar does too, if it is quickly found so."""
    command = [sys.executable, "-P", __file__, str(SECONDS)]
    process = subprocess.run(command, input=lark.encode(), capture_output=True, check=False)
    # The limit on time ends the process with a signal, which makes its return code negative.
    return process.returncode >= 0


def _compile() -> None:
    from llguidance import LLMatcher, LLTokenizer

    LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode(), log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]), int(sys.argv[1])))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_compile).start()

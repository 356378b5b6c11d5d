"""The little of Ray that Mirada needs and Ray has no public way to ask for. Nothing else names Ray's internals."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def confined_to_this_machine() -> Iterator[None]:
    """A Ray that starts within this block listens on loopback only, and contacts no other host.

    Ray reads RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER once, when it is imported, so the variable reaches only the processes
    that Ray starts, and not this one. Its API server asks the cloud providers' metadata services where it runs, even
    with the dashboard and the usage statistics turned off, and no option keeps that server from starting.
    """
    from ray._private import node, ray_constants

    def skip_api_server(self: Any, **_: Any) -> None:
        self._webui_url = ""

    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server", skip_api_server),
    ):
        yield


def lift_block_limit(data_context: Any) -> None:
    """Ray Data pauses a task while two of its blocks are unread, which is too few when each block is one item."""
    data_context._max_num_blocks_in_streaming_gen_buffer = None

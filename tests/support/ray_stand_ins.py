"""Run on the machines of tests/support/ray_nodes.py: a job whose engines only echo, and die on request."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from pathlib import Path

from mirada.batch.job import Job
from mirada.batch.output.file import open_output
from mirada.batch.ray import data as ray_data
from mirada.batch.records import Input, Item, Row, Task
from mirada.core.errors import EngineStoppedError


class Echo:
    def __init__(self, max_in_flight, seconds):
        self.max_in_flight, self._seconds, self._under_way = max_in_flight, seconds, 0

    async def answer(self, item):
        beside, self._under_way = self._under_way, self._under_way + 1
        await asyncio.sleep(self._seconds)
        if item.id == "kills":
            os.kill(os.getpid(), signal.SIGKILL)
        if item.id == "stops":
            raise EngineStoppedError("the step loop has died")
        self._under_way -= 1
        return Row(text=item.id.upper(), finish_reason="stop", usage={"pid": os.getpid(), "beside": beside})


@contextlib.asynccontextmanager
async def echo(settings, max_in_flight):
    yield Echo(max_in_flight, float(os.environ["MIRADA_ECHO_SECONDS"]))


async def job(path, count, concurrency, *special):
    from tests.support.ray_stand_ins import echo  # under a name that the actors can import

    def items():
        yield from map(Item, special)
        yield from (Item(f"item {number}") for number in range(count))

    with open_output(Path(path), False) as output:
        async with ray_data.on_ray(echo, {"threads": 1}, concurrency) as pool:
            await Job(Input(Path(), items), output, Task(), {}).run(pool)


if __name__ == "__main__":
    ray_data.ROUND_ITEMS = int(os.environ.get("ROUND_ITEMS", ray_data.ROUND_ITEMS))
    asyncio.run(job(*json.loads(sys.argv[1])))

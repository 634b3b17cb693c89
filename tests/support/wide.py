"""A cluster of many logs, whose time passes without waiting."""

import asyncio
import math
import random

import sqlalchemy as sa

from lakestream import Record
from lakestream.api.units import GIB, MIB
from lakestream.metadata.log import rows as logs
from lakestream.metadata.schema import log_index
from lakestream.objects.uploads import _PART_SIZE
from lakestream.records import batches
from lakestream.roles.compactor import compaction_of, maintenance_of
from lakestream.storage.options import EngineOptions
from tests.support.logs import new_logs, queue

STANDARD = {"lakestream.profile": "Standard"}
INTERVAL = 29  # What the compactor role passes on by default.
_SCALE = 64
_STEP = 8


async def let_pass(engine, seconds):
    """Moves every append that far into the past."""
    ms = int(seconds * 1000)

    def shift(connection):
        times = (log_index.c.first_append_time, log_index.c.append_time)
        connection.execute(sa.update(log_index).values({time: time - ms for time in times}))
        rows = [row for row in logs.load(connection).values() if row.waiting_since]
        earlier = [row._replace(waiting_since=row.waiting_since - ms) for row in rows]
        logs.save(connection, earlier, "waiting_since")

    await engine.metadata.write(shift, watermark=False)


async def steady_puts_per_gib(stores, seconds, partitions=200, rate=12 * MIB):
    """The upload requests of compaction and merges for each GiB, over that long a steady load.

    Every size, the load's and the options', is a 64th of the real one, and so the counts are real.
    """
    sizes = ("row_group_bytes", "compaction_bytes", "file_bytes", "pack_bytes", "merged_bytes")
    options = {name: getattr(EngineOptions(), name) // _SCALE for name in sizes}
    size, steps = rate * _STEP // partitions // _SCALE, seconds // _STEP
    noise, requests = random.Random(0), 0
    async with stores.open(flush_interval=60, **options) as engine:
        log_ids = await new_logs(engine, partitions, STANDARD)
        put, put_file = engine.objects.put, engine.objects.put_file

        async def counted_put(key, data):
            nonlocal requests
            requests += key.endswith((".pack", ".parquet"))
            await put(key, data)

        async def counted_put_file(key, file):
            nonlocal requests
            parts = math.ceil(file.seek(0, 2) * _SCALE / _PART_SIZE)
            requests += parts + 2 if parts > 1 else 1
            await put_file(key, file)

        engine.objects.put, engine.objects.put_file = counted_put, counted_put_file
        for step in range(steps):
            sent = [
                queue(engine, i, batches.encode([Record(noise.randbytes(size))])) for i in log_ids
            ]
            await asyncio.gather(*sent, engine.writer.flush())
            await let_pass(engine, _STEP)
            await compaction_of(engine).run(INTERVAL)
            if step % 4 == 3:
                await maintenance_of(engine).run()
        rows = (await engine.metadata.read(logs.load)).values()
    assert {row.end_offset for row in rows} == {steps}
    # What is still packed has not had all of its requests, so only the rest counts as done.
    return requests / (sum(row.compacted_offset for row in rows) * size * _SCALE / GIB)

"""Consumers that fetch as real clients do, and a record of what they cost the object store."""

import asyncio
import collections
from typing import NamedTuple

from lakestream.api.logs import PartitionRead
from lakestream.records import batches


class Request(NamedTuple):
    key: str
    position: int
    length: int


def record_requests(engine, monkeypatch, change=lambda position, data: data):
    """Returns a list that gets each read of a WAL or compacted object."""
    requests, get, get_range = [], engine.objects.get, engine.objects.get_range

    async def whole(key):
        data = await get(key)
        if key.startswith(("wal/", "compacted/")):
            requests.append(Request(key, 0, len(data)))
        return data

    async def part(key, position, length):
        requests.append(Request(key, position, length))
        return change(position, await get_range(key, position, length))

    monkeypatch.setattr(engine.objects, "get", whole)
    monkeypatch.setattr(engine.objects, "get_range", part)
    return requests


async def settled(engine):
    """Waits until nothing is being read ahead."""
    while tasks := [task for each in engine.loader.consumers._known for task in each.tasks]:
        await asyncio.wait(tasks)


class Librdkafka:
    """Names every partition in each fetch, and starts one further on each time."""

    def __init__(self, engine, offsets, partition_bytes, max_bytes):
        self.engine, self.offsets = engine, dict(offsets)
        self.partition_bytes, self.max_bytes = partition_bytes, max_bytes
        self.order = collections.deque(self.offsets)
        self.values = {log_id: [] for log_id in self.offsets}
        self.fetches = 0

    async def fetch(self, log_ids):
        """Returns the logs that got records."""
        reads = [PartitionRead(log, self.offsets[log], self.partition_bytes) for log in log_ids]
        fetched = await self.engine.reader.fetch(reads, self.max_bytes)
        self.fetches += 1
        assert sum(len(each.batches) for each in fetched) <= self.max_bytes
        for read, each in zip(reads, fetched, strict=True):
            if each.error:
                raise each.error
            assert len(each.batches) <= self.partition_bytes
            records = [r for r in batches.decode(each.batches) if r.offset >= read.offset]
            assert [r.offset for r in records] == list(range(read.offset, each.next_offset))
            self.values[read.log_id] += (record.value for record in records)
            self.offsets[read.log_id] = each.next_offset
        served = [read.log_id for read, each in zip(reads, fetched, strict=True) if each.batches]
        assert served or all(each.next_offset == each.bounds.end for each in fetched)
        return served

    async def poll(self):
        served = await self.fetch(list(self.order))
        self.order.rotate(-1)
        return served

    async def read_all(self):
        ends = {log: b.end for log, b in (await self.engine.reader.bounds(self.offsets)).items()}
        while self.offsets != ends:
            await self.poll()
        return self.values


class Java(Librdkafka):
    """Hands out a few partitions' records at each poll, and names only those with none left."""

    def __init__(self, *args):
        super().__init__(*args)
        self.buffered = collections.deque()

    async def poll(self):
        for _ in range(min(3, len(self.buffered))):
            self.order.append(self.buffered.popleft())
        served = await self.fetch(list(self.order))
        self.buffered += served
        self.order = collections.deque(log for log in self.order if log not in served)
        return served

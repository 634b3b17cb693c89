"""A broker process's peak memory under abuse, against a pod's limit of 512 MiB. Linux only.

    python -m benchmarks.memory [--seconds 15] [--connections 200] [--tls]

One broker meets each load in turn and then all at once, so its caches stay full. The store is made
slow by stopping MinIO for most of every three seconds. Exits with 1 if the peak is past the limit
or the broker no longer answers.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import re
import signal
import tempfile
from collections import Counter
from pathlib import Path

import uvloop

from benchmarks.raw import Raw
from lakestream.storage.compaction import Compaction
from lakestream.web.listener import MAX_BODY_BYTES
from tests.support.batches import client_batch
from tests.support.brokers import BrokerProcess
from tests.support.security import Authority
from tests.support.servers import Minio, Postgres
from tests.support.stores import Stores
from tests.support.wire import Wire, fetch_fields, produce_fields, request_frame

MIB = 2**20
LIMIT = 512 * MIB
PARTITIONS = 16


def batch(record_bytes, count, compression="none"):
    fill = os.urandom if compression == "none" else bytes
    records = [(1_767_225_600_000, None, fill(record_bytes), ()) for _ in range(count)]
    return client_batch(records, compression)


class Loads:
    def __init__(self, broker, minio, tls, connections):
        self.broker, self.minio, self.tls, self.connections = broker, minio, tls, connections
        self.done = Counter()

    async def clients(self, count, behave, address=None):
        """Clients that come back whenever the broker hangs up on them."""

        async def client():
            while True:
                with contextlib.suppress(OSError, EOFError):
                    connection = await Raw.open(address or self.broker.address, self.tls)
                    with contextlib.closing(connection):
                        await behave(connection)
                self.done["hang-ups"] += 1
                await asyncio.sleep(0.5)

        await asyncio.gather(*(client() for _ in range(count)))

    async def flood(self, count, records, what):
        """Producers that send without ever waiting for an answer."""
        frames = [
            request_frame("Produce", 9, produce_fields("flood", records, partition))
            for partition in range(PARTITIONS)
        ]

        async def count_answers(connection):
            with contextlib.suppress(OSError, EOFError):
                while True:
                    reply = await connection.receive("Produce", 9)
                    failed = reply.responses[0].partition_responses[0].error_code
                    self.done["refused" if failed else what] += 1

        async def behave(connection):
            counting = asyncio.create_task(count_answers(connection))
            try:
                while not counting.done():
                    frame = random.choice(frames)
                    connection.writer.write(frame * max(1, 2**16 // len(frame)))
                    await connection.writer.drain()
                    await asyncio.sleep(0)
            finally:
                counting.cancel()

        await self.clients(count, behave)

    async def large_batches(self):
        await self.flood(self.connections, batch(1000, 1000), "1 MB batches")

    async def tiny_batches(self):
        await self.flood(self.connections, batch(10, 1), "tiny batches")

    async def compressed_batches(self):
        await self.flood(8, batch(MIB, 60, "zstd"), "batches that inflate to 60 MiB")

    async def slow_store(self):
        try:
            while True:
                self.minio.process.send_signal(signal.SIGSTOP)
                await asyncio.sleep(2.7)
                self.minio.process.send_signal(signal.SIGCONT)
                await asyncio.sleep(0.3)
        finally:
            self.minio.process.send_signal(signal.SIGCONT)

    def everything_of(self, topic):
        offsets = {partition: random.randrange(4000) for partition in range(PARTITIONS)}
        return fetch_fields(topic, offsets, 64 * MIB, max_bytes=1024 * MIB, max_wait_ms=100)

    async def slow_readers(self):
        async def behave(connection):
            connection.writer.write(request_frame("Fetch", 12, self.everything_of("flood")) * 20)
            while await connection.reader.read(1024):
                await asyncio.sleep(1)

        await self.clients(self.connections, behave)

    async def replaying_readers(self):
        async def behave(connection):
            for topic in itertools.cycle(("compacted", "flood")):
                await connection.call("Fetch", 12, **self.everything_of(topic))
                self.done["fetches"] += 1

        await self.clients(16, behave)

    async def unfinished_bodies(self):
        head = f"POST /registry/subjects/s HTTP/1.1\r\nHost: x\r\nContent-Length: {MAX_BODY_BYTES}"
        request = f"{head}\r\n\r\n".encode() + bytes(MAX_BODY_BYTES - 1)

        async def behave(connection):
            connection.writer.write(request)
            await connection.reader.read(1)

        await self.clients(self.connections, behave, f"127.0.0.1:{self.broker.http_port}")


def peak_since_last_asked(broker):
    process = Path(f"/proc/{broker.process.pid}")
    peak = int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) * 1024
    (process / "clear_refs").write_text("5")
    return peak


async def prepare(stores, broker, tls):
    """One topic whose records are all in Parquet."""
    records = batch(1000, 1000)
    with Wire(broker.address, tls=tls) as wire:
        for topic in ("compacted", "flood"):
            wire.create_topic(topic, PARTITIONS)
        for partition in list(range(PARTITIONS)) * 6:
            wire.send("Produce", 9, **produce_fields("compacted", records, partition))
        for _ in range(6 * PARTITIONS):
            assert not wire.receive().responses[0].partition_responses[0].error_code
    os.environ.update(stores.environment)
    async with stores.open() as engine:
        logs = engine.catalog.current.topics["compacted"].log_ids
        while any(b.compacted < b.end for b in (await engine.reader.bounds(logs)).values()):
            await Compaction(engine).run()


async def measure(options, stores, broker, minio, tls):
    await prepare(stores, broker, tls)
    loads = Loads(broker, minio, tls, options.connections)
    stages = {
        "a flood of producers": [loads.large_batches],
        "the flood on a slow store": [loads.large_batches, loads.slow_store],
        "tiny batches on a slow store": [loads.tiny_batches, loads.slow_store],
        "batches that inflate": [loads.compressed_batches],
        "replay from both tiers": [loads.replaying_readers],
        "readers that hardly read": [loads.slow_readers],
        "HTTP bodies that never end": [loads.unfinished_bodies],
    }
    stages["all at once"] = list(dict.fromkeys(itertools.chain(*stages.values())))
    peaks = [peak_since_last_asked(broker)]
    for name, stage in stages.items():
        loads.done.clear()
        tasks = [asyncio.create_task(load()) for load in stage]
        failed, _ = await asyncio.wait(tasks, timeout=options.seconds)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for task in failed:
            task.result()
        peaks.append(peak_since_last_asked(broker))
        done = ", ".join(f"{count} {what}" for what, count in loads.done.items())
        print(f"{name:<30}{peaks[-1] / MIB:5.0f} MiB  {done}", flush=True)
    with Wire(broker.address, tls=tls) as wire:
        wire.socket.settimeout(300)
        answers = wire.produce("flood", batch(10, 1)).error_code == 0
    peak = max(*peaks, peak_since_last_asked(broker))
    print(f"peak {peak / MIB:.0f} of {LIMIT // MIB} MiB; still takes records: {answers}")
    return answers and peak <= LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each load")
    parser.add_argument("--connections", type=int, default=200, help="for each load")
    parser.add_argument("--tls", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Postgres() as database, Minio() as minio:
        bucket, authority = minio.new_bucket(), Authority(Path(folder))
        stores = Stores(database.new_database(), bucket.url, bucket.environment)
        secured = {"TLS_DIR": authority.issue_into(Path(folder))} if options.tls else {}
        tls = authority.client_context() if options.tls else None
        with BrokerProcess(stores, **secured) as broker:
            raise SystemExit(not uvloop.run(measure(options, stores, broker, minio, tls)))


if __name__ == "__main__":
    main()

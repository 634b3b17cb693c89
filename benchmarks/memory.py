"""A broker process's peak memory under abuse, against a pod's limit of 512 MiB. Linux only.

    python -m benchmarks.memory [--seconds 15] [--connections 200] [--tls] [--only WORD]
                                [--cgroup FOLDER]

One broker meets each load in turn and then all at once, so its caches stay full.
The store is made slow by stopping MinIO for most of every three seconds. A pod is also
charged for its sockets' queues, so their largest total is added. Exits with 1 if the sum is past
the limit, or if the broker no longer answers.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import resource
import signal
import struct
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

from benchmarks.raw import Raw
from lakestream.api.idempotence import Producer, RecentBatch
from lakestream.groups.sql import groups
from lakestream.kafka.limits import Limits
from lakestream.metadata.log import producers
from lakestream.roles.compactor import compaction_of
from lakestream.runtime.tasks import stop
from lakestream.web.server import MAX_BODY_BYTES
from tests.support.batches import client_batch
from tests.support.brokers import BrokerProcess
from tests.support.security import Authority
from tests.support.servers import Minio, Postgres
from tests.support.stores import Stores
from tests.support.wire import Wire, fetch_fields, produce_fields, request_frame

MIB = 2**20
LIMIT = 512 * MIB
PARTITIONS = 16
MANY = 10_000  # Topics, groups and producers.
PROBE_SECONDS = 5  # The kubelet's timeout.
CROWD = 1500  # Connections that cost their client next to nothing.


class LimitedBroker(BrokerProcess):
    """It is told of the limit that a container would have."""

    def __init__(self, stores, cgroup, **variables):
        super().__init__(stores, **variables)
        self.cgroup = cgroup

    def command(self):
        told = f"import lakestream.kafka.server.pressure as p; p.container_limit = lambda: {LIMIT}"
        main = "from lakestream_operator.cli.main import main; main()"
        python = [sys.executable, "-c", f"{told}; {main}", "broker"]
        joining = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self.cgroup]
        return joining + python if self.cgroup else python


def batch(record_bytes, count, compression="none"):
    fill = os.urandom if compression == "none" else bytes
    records = [(1_767_225_600_000, None, fill(record_bytes), ()) for _ in range(count)]
    return client_batch(records, compression)


class Loads:
    def __init__(self, broker, minio, tls, connections):
        self.broker, self.minio, self.tls, self.connections = broker, minio, tls, connections
        self.done, self.connecting = Counter(), asyncio.Semaphore(32)

    async def clients(self, count, behave, port=None, plain=False):
        """Clients that come back whenever the broker hangs up on them."""

        address, tls = f"127.0.0.1:{port or self.broker.port}", None if plain else self.tls

        async def client():
            while True:
                with contextlib.suppress(OSError, EOFError):
                    async with self.connecting if tls else contextlib.nullcontext():
                        connection = await Raw.open(address, tls)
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
        floods = (
            self.flood(4, batch(MIB, 60, each), "60 MiB batches") for each in ("zstd", "gzip")
        )
        await asyncio.gather(*floods)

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

    async def senders(self, count, data, port=None, plain=False):
        """Clients that send this and then neither send nor read."""

        async def behave(connection):
            connection.writer.transport.pause_reading()
            connection.writer.write(data)
            await connection.closed_by_peer()

        await self.clients(count, behave, port, plain)

    async def unread_listings(self):
        topics = [{"resource_type": 2, "resource_name": name} for name in many("topic")]
        requests = [
            ("Metadata", 9, {"topics": None}),
            ("DescribeLogDirs", 2, {"topics": None}),
            ("DescribeConfigs", 4, {"resources": topics, "include_documentation": True}),
            ("DescribeProducers", 0, {"topics": [{"name": "flood", "partition_indexes": [0]}]}),
            ("ListGroups", 4, {}),
        ]
        count = self.connections // len(requests)
        await asyncio.gather(*(self.senders(count, request_frame(*each) * 8) for each in requests))

    async def unfinished_bodies(self):
        request = post("/registry/subjects/s", bytes(MAX_BODY_BYTES))[:-1]
        await self.senders(self.connections, request, self.broker.http_port)

    async def large_schemas(self):
        numbers = itertools.count()

        async def behave(connection):
            number = next(numbers)
            fields = [{"name": f"f{n}", "type": ["null", "int"]} for n in range(20_000)]
            schema = json.dumps({"type": "record", "name": f"R{number}", "fields": fields})
            body = json.dumps({"schema": schema}).encode()
            connection.writer.write(post(f"/registry/subjects/s{number}/versions", body))
            self.done["1 MB schemas"] += b" 200 " in await connection.reader.readline()

        await self.clients(8, behave, self.broker.http_port)

    async def queued_headers(self):
        request = b"GET /metrics HTTP/1.1\r\nHost: x\r\n" + b"X:\r\n" * 120 + b"\r\n"
        await asyncio.gather(
            self.senders(CROWD, request * 64, self.broker.http_port),
            self.senders(CROWD, request[:-2], self.broker.metrics_port, plain=True),
        )

    async def probes(self):
        while True:
            started, outcome = time.monotonic(), "probes FAILED"
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self.broker.get, "/healthz")
                outcome = "probes" if time.monotonic() - started < PROBE_SECONDS else "probes LATE"
            self.done[outcome] += 1
            await asyncio.sleep(0.2)

    async def stalled_handshakes(self):
        """The largest ClientHello that OpenSSL takes, but for its last record."""
        hello = b"\x01" + (8 * 2**14 - 4).to_bytes(3) + bytes(7 * 2**14 - 4)
        records = b"".join(
            b"\x16\x03\x01\x40\x00" + hello[at : at + 2**14] for at in range(0, len(hello), 2**14)
        )
        ports = (self.broker.port, self.broker.http_port) if self.tls else ()
        await asyncio.gather(*(self.senders(CROWD, records, port, plain=True) for port in ports))
        await asyncio.Event().wait()

    async def full_house(self):
        """Each connection stops in the middle of a request, or of a TLS record."""

        async def behave(connection):
            await connection.call("ApiVersions", 0)
            start = b"\x17\x03\x03\x40\x00" if self.tls else struct.pack(">ih", MIB, 3)
            os.write(connection.writer.get_extra_info("socket").fileno(), start + bytes(16_000))
            self.done["connections"] += 1
            await connection.closed_by_peer()

        await self.clients(Limits.connections - 5 * self.connections, behave)


def many(prefix):
    return [f"{prefix}-{number}" for number in range(MANY)]


def post(path, body):
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def queued_in_sockets(broker):
    ports = {
        f"0100007F:{port:04X}" for port in (broker.port, broker.http_port, broker.metrics_port)
    }
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    # One that waits to be accepted is established and has no inode. It is not the pod's yet.
    own = (row for row in rows if row[1] in ports and (row[3], row[9]) != ("01", "0"))
    return sum(int(size, 16) for row in own for size in row[4].split(":"))


def peak_since_last_asked(broker):
    process = Path(f"/proc/{broker.process.pid}")
    peak = int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) * 1024
    (process / "clear_refs").write_text("5")
    return peak


async def prepare(stores, broker, tls):
    """One topic whose records are all in Parquet, and much to list."""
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
            await compaction_of(engine).run()
        await engine.catalog.edit(lambda d: [d.create_topic("default", t) for t in many("topic")])
        state = Producer(0, (RecentBatch(0, 0, 0, time.time_ns() // 10**6),) * 5)
        log = engine.catalog.current.topics["flood"].log_ids[0]
        await engine.metadata.write(
            producers.save, {(log, n): state for n in range(MANY)}, watermark=False
        )
        await engine.metadata.write(found_groups, watermark=False)


def found_groups(connection):
    groups.create_empty(connection, "group", "default", 0)
    row = connection.execute(groups.groups.select()).one()._asdict()
    connection.execute(groups.groups.insert(), [row | {"name": n} for n in many("g" * 1000)[1:]])


async def measure(options, stores, broker, minio, tls):
    await prepare(stores, broker, tls)
    asyncio.get_running_loop().set_exception_handler(lambda *_: None)  # Of cut TLS connections.
    loads = Loads(broker, minio, tls, options.connections)
    stages = {
        "a flood of producers": [loads.large_batches],
        "the flood on a slow store": [loads.large_batches, loads.slow_store],
        "tiny batches on a slow store": [loads.tiny_batches, loads.slow_store],
        "batches that inflate": [loads.compressed_batches],
        "replay from both tiers": [loads.replaying_readers],
        "readers that hardly read": [loads.slow_readers],
        "HTTP bodies that never end": [loads.unfinished_bodies],
        "listings that nobody reads": [loads.unread_listings],
        "large schemas": [loads.large_schemas],
        "every Kafka connection": [loads.full_house],
        "crowds on both HTTP ports": [loads.queued_headers, loads.probes],
        "handshakes that never end": [loads.stalled_handshakes],
    }
    stages["all at once"] = list(
        dict.fromkeys(itertools.chain([loads.full_house], *stages.values()))
    )
    peaks = [peak_since_last_asked(broker)]
    print(f"{'MiB':<30}process  sockets\n{'prepared':<30}{peaks[0] / MIB:7.0f}")
    for name, stage in stages.items():
        if options.only not in name:
            continue
        loads.done.clear()
        tasks, queued = [], 0
        # One more each second, or the crowds would keep the other loads from connecting.
        starts = [stage[0], *[None] * options.seconds, *stage[1:]] if len(stage) > 2 else stage
        for load in [*starts, *[None] * (options.seconds - 1)]:
            if load:
                tasks.append(asyncio.create_task(load()))
            failed, _ = await asyncio.wait(tasks, timeout=1)
            for task in failed:
                task.result()
            queued = max(queued, await asyncio.to_thread(queued_in_sockets, broker))
        await stop(*tasks)
        await asyncio.to_thread(catch_up, broker, tls)
        process = peak_since_last_asked(broker)
        peaks.append(process + queued)
        done = ", ".join(f"{count} {what}" for what, count in loads.done.items())
        print(f"{name:<30}{process / MIB:7.0f}{queued / MIB:9.0f}  {done}", flush=True)
    print(f"peak {max(peaks) / MIB:.0f} of {LIMIT // MIB} MiB")
    return max(peaks) <= LIMIT


def catch_up(broker, tls):
    """Returns once the broker has worked off what a load left behind, and takes records."""
    with Wire(broker.address, tls=tls) as wire:
        wire.socket.settimeout(300)
        assert wire.produce("flood", batch(10, 1)).error_code == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=15, help="for each load")
    parser.add_argument("--connections", type=int, default=200, help="for each load")
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--only", default="", help="the loads with this in their name")
    parser.add_argument("--cgroup", default="", help="a cgroup for the broker, with a real limit")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    with tempfile.TemporaryDirectory() as folder, Postgres() as database, Minio() as minio:
        bucket, authority = minio.new_bucket(), Authority(Path(folder))
        stores = Stores(database.new_database(), bucket.url, bucket.environment)
        secured = {"TLS_DIR": authority.issue_into(Path(folder))} if options.tls else {}
        tls = authority.client_context() if options.tls else None
        with LimitedBroker(stores, options.cgroup, **secured) as broker:
            raise SystemExit(not uvloop.run(measure(options, stores, broker, minio, tls)))


if __name__ == "__main__":
    main()

"""What members cost: two broker processes on one PostgreSQL, with fsync on.

    python -m benchmarks.groups [--members 1000] [--group-size 1000] [--seconds 30] [--commits]

Members alternate between the brokers and beat every 3 s, as clients do by default. With --commits
each also commits its own partition every 5 s.
"""

import argparse
import asyncio
import random
import resource
import statistics
import struct
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.raw import Raw
from benchmarks.rig import cpu_seconds
from lakestream.kafka.wire.errors import Code
from tests.support.brokers import BrokerProcess
from tests.support.servers import Postgres
from tests.support.stores import Stores
from tests.support.wire import Wire

TOPIC = "orders"
SUBSCRIPTION = struct.pack(">hih6si", 0, 1, 6, TOPIC.encode(), -1)


class Member:
    def __init__(self, connection, group, partition):
        self.connection, self.group, self.partition = connection, group, partition
        self.id, self.generation = "", -1

    def call(self, api, version, **fields):
        return self.connection.call(api, version, group_id=self.group, member_id=self.id, **fields)

    async def join(self):
        while True:
            joined = await self.call(
                "JoinGroup",
                7,
                session_timeout_ms=45_000,
                rebalance_timeout_ms=300_000,
                protocol_type="consumer",
                protocols=[{"name": "range", "metadata": SUBSCRIPTION}],
            )
            self.id, self.generation = joined.member_id, joined.generation_id
            if joined.error_code == Code.MEMBER_ID_REQUIRED:
                continue
            assert not joined.error_code, Code(joined.error_code)
            shares = [{"member_id": m.member_id, "assignment": bytes(32)} for m in joined.members]
            synced = await self.call(
                "SyncGroup", 4, generation_id=self.generation, assignments=shares
            )
            if not synced.error_code:
                return

    async def heartbeat(self):
        return (await self.call("Heartbeat", 4, generation_id=self.generation)).error_code

    async def commit(self):
        partitions = [{"partition_index": self.partition, "committed_offset": time.time_ns()}]
        reply = await self.call(
            "OffsetCommit",
            8,
            generation_id_or_member_epoch=self.generation,
            topics=[{"name": TOPIC, "partitions": partitions}],
        )
        return reply.topics[0].partitions[0].error_code


async def form(members):
    """Seconds until every member has the assignment of its group's last generation."""
    started, settled = time.monotonic(), {}

    async def settle(member):
        await member.join()
        settled[member] = time.monotonic()
        while len(settled) < len(members):
            await asyncio.sleep(1)
            if await member.heartbeat():
                del settled[member]
                await member.join()
                settled[member] = time.monotonic()

    await asyncio.gather(*map(settle, members))
    return max(settled.values()) - started


async def carry_on(member, periods, seconds, latencies):
    started, moments = time.monotonic(), []
    for name, period in periods.items():
        phase = random.uniform(0, period)
        moments += [(phase + n * period, name) for n in range(int(seconds / period) + 1)]
    for moment, name in sorted(m for m in moments if m[0] < seconds):
        await asyncio.sleep(started + moment - time.monotonic())
        sent = time.monotonic()
        if code := await getattr(member, name)():
            raise SystemExit(f"a {name} got {Code(code).name}")
        latencies[name].append(1000 * (time.monotonic() - sent))


async def measure(options, database, brokers):
    members = [
        Member(await Raw.open(brokers[n % 2].address), f"group-{n // options.group_size}", n)
        for n in range(options.members)
    ]
    print(f"{options.members} members in groups of {options.group_size}")
    print(f"from the first join to the last assignment: {await form(members):.1f} s")

    def counters():
        ((writes,),) = database.execute("SELECT pg_current_xact_id()::text::bigint")
        return time.monotonic(), writes, cpu_seconds(database), sum(map(cpu_seconds, brokers))

    periods = {"heartbeat": 3, **({"commit": 5} if options.commits else {})}
    latencies, before = {name: [] for name in periods}, counters()
    await asyncio.gather(*(carry_on(m, periods, options.seconds, latencies) for m in members))
    seconds, writes, of_database, of_brokers = (
        end - start for start, end in zip(before, counters(), strict=True)
    )
    for name, times in latencies.items():
        marks = statistics.quantiles(times, n=100, method="inclusive")
        print(
            f"{name}s: {len(times) / seconds:.0f}/s, p50 {marks[49]:.0f} ms, p99 {marks[98]:.0f} ms"
        )
    print(f"write transactions: {writes / seconds:.0f}/s")
    print(f"PostgreSQL: {of_database / seconds:.1%} of a core")
    print(f"both brokers: {of_brokers / seconds:.1%} of a core")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=1000)
    parser.add_argument("--group-size", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--commits", action="store_true")
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    with tempfile.TemporaryDirectory() as folder, Postgres(settings={"fsync": "on"}) as database:
        stores = Stores(database.new_database(), Stores.embedded(Path(folder)).storage)
        with BrokerProcess(stores, 0) as first, BrokerProcess(stores, 1) as second:
            with Wire(first.address) as wire:
                wire.create_topic(TOPIC, options.members)
            uvloop.run(measure(options, database, (first, second)))


if __name__ == "__main__":
    main()

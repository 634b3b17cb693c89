"""What the journal costs a running cluster, and how a checkpoint and a rebuild grow with the index.

python -m benchmarks.journal [--runs 3] [--seconds 6] [--scale 1] [MEASURE...]

The journal has no switch, so "without" disables its triggers. Loads with and without take turns.
"""

import dataclasses
import os
import statistics
import subprocess
import sys
import time

import psycopg

from benchmarks import rig
from lakestream.metadata.journal.tables import JOURNALLED
from lakestream.metadata.log.objects import new_name
from lakestream.runtime.tasks import map_bounded
from tests.support.roles import RoleProcess
from tests.support.waiting import until

TURNS = 4
LOGS = 1000
# Batches that go inline, sent as fast as they are acknowledged.
SMALL = {"acks": "all", "linger.ms": 0, "batch.size": 16_384, "max.in.flight": 5}
# One entry of each log in each object, as packs have them.
_FILL = """
WITH named AS (SELECT key, ordinality AS n FROM unnest(%(keys)s::text[]) WITH ORDINALITY AS key),
published AS (INSERT INTO objects SELECT key, 0, 0 FROM named),
grown AS (UPDATE logs SET end_offset = %(count)s * 10 WHERE id = ANY(%(logs)s))
INSERT INTO log_index (
    log_id, start_offset, end_offset, records, size, max_timestamp, first_append_time, append_time,
    log_append_time, object_key, extents, checksum, row_groups
)
SELECT log, n * 10 - 10, n * 10, 10, 10240, at + n, at + n, at + n, false, key,
    int8send(log * 10240) || int4send(10240), (random() * 4e9)::bigint, ''
FROM named, unnest(%(logs)s::bigint[]) AS log, (SELECT %(now)s::bigint AS at) AS clock
"""


def _sql(stores, statement, values=None):
    with psycopg.connect(stores.metadata) as database:
        found = database.execute(statement, values)
        return found.fetchone()[0] if found.description else None


def _set_triggers(stores, on):
    for name in JOURNALLED:
        _sql(stores, f"ALTER TABLE {name} {'ENABLE' if on else 'DISABLE'} TRIGGER USER")


def _is_level(stores):
    return _sql(stores, "SELECT NOT EXISTS (SELECT FROM journal_outbox)")


def _journal_puts(traffic):
    return traffic.requests("PUT", "journal") + traffic.requests("PUT", "checkpoints")


def _compare(servers, what, load, **variables):
    """`load` gives figures by name. Yields their medians with and without, and the ratio."""
    with (
        servers.lakestream(**variables) as broker,
        RoleProcess("gc", broker.stores),
    ):
        topic, samples, puts = rig.new_topic(broker), {True: [], False: []}, []
        load(broker, topic)
        for on in (True, False, False, True) * (TURNS // 2):
            until(lambda: _is_level(broker.stores))
            _set_triggers(broker.stores, on)
            with rig.store_traffic(broker.stores) as traffic:
                began = time.monotonic()
                samples[on].append(load(broker, topic))
            if on:
                puts.append(_journal_puts(traffic) / (time.monotonic() - began))
    for name in samples[True][0]:
        on, off = (statistics.median(each[name] for each in samples[s]) for s in (True, False))
        yield f"{what} {name}: with the journal", on
        yield f"{what} {name}: without", off
        yield f"{what} {name}: ratio", on / off
    yield f"{what}: the journal's PUTs a second", statistics.mean(puts)


def acknowledgement(servers, options):
    def load(broker, topic):
        waits = rig.trickle(broker, topic, options.seconds)
        return {"p50, ms": rig.percentile(waits, 0.5), "p99, ms": rig.percentile(waits, 0.99)}

    yield from _compare(servers, "Acknowledgement at 200 records/s", load)


def ingest(servers, options):
    def bulk(broker, topic):
        return {"MiB/s": rig.produce(broker, topic, 16, seconds=options.seconds)[0]}

    def inline(broker, topic):
        return {"MiB/s": rig.produce(broker, topic, 16, records=20_000, settings=SMALL)[0]}

    yield from _compare(servers, "Ingest through objects", bulk)
    yield from _compare(servers, "Ingest in small batches", inline)


def idle(servers, options):
    with (
        servers.lakestream() as broker,
        RoleProcess("compactor", broker.stores),
        RoleProcess("gc", broker.stores),
    ):
        rig.new_topic(broker)
        time.sleep(options.seconds)
        with rig.store_traffic(broker.stores) as traffic:
            time.sleep(5 * options.seconds)
    yield "PUTs of an idle cluster", traffic.requests("PUT")


def _fill(stores, rows):
    """Gives a topic that many index entries. Their objects exist, and are empty."""

    async def act(engine):
        wide = await engine.catalog.edit(lambda d: d.create_topic("default", "wide", LOGS))
        now = engine.clock.now_ms()
        keys = [f"wal/{new_name(now)}.pack" for _ in range(rows // LOGS)]
        await map_bounded(keys, lambda key: engine.objects.put(key, b""), 16)
        return {"keys": keys, "count": len(keys), "logs": list(wide.log_ids), "now": now}

    values = rig.on_engine(stores, act)
    _set_triggers(stores, False)
    _sql(stores, _FILL, values)
    _set_triggers(stores, True)
    _sql(stores, "ANALYZE")


def _checkpoint(stores):
    """Yields its figures. GC takes it, while a broker acknowledges a trickle."""
    with RoleProcess("broker", stores) as broker, RoleProcess("gc", stores) as gc:
        topic = rig.new_topic(broker)
        yield "acknowledgement p99 before, ms", rig.percentile(rig.trickle(broker, topic, 5), 0.99)
        before, last = rig.peak_mib(gc), _sql(stores, "SELECT checkpoint_cut FROM journal_position")
        with rig.beside(lambda stop: rig.trickle(broker, topic, None, until=stop)) as waits:
            # An hour passes, which is not yet long enough for the broker to step in.
            _sql(stores, "UPDATE journal_position SET checkpoint_time = checkpoint_time - 3600000")
            began = time.monotonic()
            taken = "SELECT checkpoint_cut > %s FROM journal_position"
            until(lambda: _sql(stores, taken, [last]), timeout=600, pause=0.2)
            yield "checkpoint, s", time.monotonic() - began
        yield "acknowledgement p99 during it, ms", rig.percentile(waits[0], 0.99)
        yield "GC's peak memory before, MiB", before
        yield "GC's peak memory after, MiB", rig.peak_mib(gc)
        yield (
            "checkpoint, MiB",
            _sql(stores, "SELECT checkpoint_size FROM journal_position") / 2**20,
        )


def _rebuild(stores, rows):
    urls = ["--metadata", stores.metadata, "--storage", stores.storage]
    began = time.monotonic()
    command = [sys.executable, "-m", "lakestream_operator", "recover", "--yes", *urls]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    yield "rebuild, with 16 s of fencing, s", time.monotonic() - began
    yield "peak memory of the rebuild, MiB", usage.ru_maxrss >> 10
    assert status == 0
    assert _sql(stores, "SELECT count(*) FROM log_index WHERE object_key LIKE '%.pack'") == rows


def rebuild(servers, options):
    for rows in (round(n * options.scale) * LOGS for n in (100, 1000)):
        with servers.stores() as stores:
            _fill(stores, rows)
            figures = list(_checkpoint(stores))
            empty = dataclasses.replace(stores, metadata=servers.postgres.new_database())
            figures += _rebuild(empty, rows)
            servers.postgres.drop_database(empty.metadata)
        yield from ((f"{rows:,} index rows: {name}", value) for name, value in figures)


MEASURES = (acknowledgement, ingest, idle, rebuild)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__)

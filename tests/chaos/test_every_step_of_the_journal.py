"""A cut, a checkpoint and a recovery are stopped at each step, and another process finishes."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import pytest

from lakestream.api.access import Access
from lakestream.api.errors import LakestreamError, StoresNotPaired
from lakestream.api.users import Operation
from lakestream.auth.acl import BoundAccess, RequiredAcl
from lakestream.groups.offsets import Commit, Committed, MemberIdentity
from lakestream.metadata.journal import position
from lakestream.metadata.log import rows as logs
from lakestream.repair import fencing
from lakestream.repair.plan import plan_recovery
from lakestream.repair.recover import recover
from lakestream.repair.report import SET_ASIDE
from lakestream.repair.verify import verify
from lakestream.roles.compactor import compaction_of
from lakestream.roles.gc import collector_of
from lakestream.storage.formats import journal
from lakestream.storage.formats.journal import CHECKPOINTS, SEGMENTS
from tests.chaos.tripwire import FAULTS, Died, Tripwire, quiet_engine, ship, steps
from tests.support.batches import client_batch
from tests.support.journal import differences_from_journal, rows_in_journal
from tests.support.logs import AUTO, append, keys_in, new_logs, queue, read_all
from tests.support.recovery import backup, emptied, journalled_rows, stop_shipping, unpaired
from tests.support.transactions import EngineProducer

ANYONE = BoundAccess(Access("shop"), RequiredAcl(group=Operation.READ))
ORDERS, LEDGER = 1, 2  # The logs of an Auto and of a Standard topic.
EXACT = {
    ORDERS: [(0, b"compacted"), (1, b"inline"), (2, b"committed")],
    LEDGER: [(0, b"compacted"), (1, b"idempotent 0"), (2, b"committed")],
}
SALVAGED = [b"plain", b"idempotent 1", b"idempotent 2"]
# A recovery moves counters and ends, and ends transactions. It must leave the other rows alone.
MENDED = {
    *("cluster", "catalog_entries", "logs", "log_index", "objects", "producers"),
    *("transactional_ids", "open_ranges", "staged_offsets", "registry_state"),
}


@pytest.fixture(autouse=True)
def no_wait_behind_the_fence(monkeypatch):
    """No two processes here run at once."""
    monkeypatch.setattr(fencing, "_CLOCK_RATE_SLACK", 0)


def idempotent(sequence):
    return client_batch([(1, None, b"idempotent %d" % sequence, [])], producer=(77, 0, sequence))


async def transact(engine, name, value, offset):
    producer = EngineProducer(engine, name)
    for log_id in (ORDERS, LEDGER):
        await producer.write(log_id, value)
    offsets = Commit(MemberIdentity(ANYONE, "g"), {LEDGER: Committed(offset)})
    await producer.coordinator.stage(producer.caller, producer.who, offsets)
    return producer


async def begin(engine):
    assert [*await new_logs(engine, 1, AUTO), *await new_logs(engine, topic="ledger")] == [*EXACT]
    for log_id in EXACT:
        await append(engine, log_id, b"compacted")
    await engine.shipper.wait(at_once=True)


async def go_on(engine):
    """Inserts, updates and deletes rows."""
    await compaction_of(engine).run()
    await collector_of(engine).collect(0)
    await append(engine, ORDERS, b"inline")
    await queue(engine, LEDGER, idempotent(0))
    await (await transact(engine, "done", b"committed", 1)).end(commit=True)


async def recover_as_the_command_does(engine):
    plan = await plan_recovery(engine) or await plan_recovery(engine, of_a_copy=True)
    await recover(engine, plan)


async def assert_recovered(stores, rows, salvaged=(), issued=0):
    """`rows` are those of the last cut, and `issued` is past every offset that the ledger had."""
    async with quiet_engine(stores) as engine:
        assert await read_all(engine, ORDERS) == EXACT[ORDERS]
        ledger, exact = await read_all(engine, LEDGER), len(EXACT[LEDGER])
        assert ledger[:exact] == EXACT[LEDGER]
        assert [value for _, value in ledger[exact:]] == list(salvaged)
        assert all(offset >= issued for offset, _ in ledger[exact:])
        found = await EngineProducer(engine).coordinator.stable_offsets(ANYONE, "g", None)
        assert (found.committed, bool(found.unstable)) == ({LEDGER: Committed(1)}, False)
        now = await journalled_rows(engine)
        assert all(now[name] == rows[name] for name in rows.keys() - MENDED)
        assert now["catalog_entries"].keys() == rows["catalog_entries"].keys()
        for log in (await engine.metadata.read(logs.load)).values():
            entries = await engine.logs.entries(log.id, log.compacted_offset)
            assert log.bounds.stable == log.end_offset >= issued
            assert log.waiting_bytes == sum(entry.size for entry in entries)
        assert [damage async for damage in verify(engine, deep=True)] == []
        assert await differences_from_journal(engine) == []


async def assert_rebuilt_from_the_bucket(stores, rows):
    async with unpaired(stores := emptied(stores)) as engine:
        await recover_as_the_command_does(engine)
    await assert_recovered(stores, rows)


async def take_checkpoint(engine):
    await engine.checkpoints.take(functools.partial(ship, engine))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("pages", ["in the same object", "in an object of their own"])
@pytest.mark.parametrize("work", [ship, take_checkpoint])
async def test_a_fault_at_any_step_leaves_the_journal_whole(
    work, pages, fault, embedded_stores, monkeypatch
):
    if pages == "in an object of their own":
        monkeypatch.setattr(journal, "MAX_OWN_PAGES", 1)
    async with embedded_stores.open() as engine:
        await begin(engine)
        await take_checkpoint(engine)  # The second, so the next one prunes.
        before = await journalled_rows(engine)
        stop_shipping(engine)
        await append(engine, ORDERS, b"inline")
        await queue(engine, LEDGER, idempotent(0))
        await (await transact(engine, "done", b"committed", 1)).end(commit=True)
        await compaction_of(engine).run()
        after = await journalled_rows(engine)
        old = await keys_in(engine, CHECKPOINTS) + await keys_in(engine, SEGMENTS)

    seen = []
    for step in steps(embedded_stores):
        async with quiet_engine(embedded_stores) as engine:
            wire, is_done = Tripwire(engine, step, fault, in_reads=False), False
            with contextlib.suppress(Died, LakestreamError):
                await work(engine)
                is_done = True
        async with quiet_engine(embedded_stores) as engine:
            # Were the database lost now, one cut or the other would return, and never a mixture.
            seen.append(await rows_in_journal(engine.objects))
            assert seen[-1] in ([after] if is_done else [before, after])
            await engine.metadata.write(position.give_up, watermark=False)  # As time would.
            await collector_of(engine).collect(600)  # A change that the stopped cut lacks.
            await new_logs(engine, topic="later")
            await work(engine)
            rows = await journalled_rows(engine)
            assert await rows_in_journal(engine.objects) == rows
            if work is take_checkpoint:
                oldest, _ = (await journal.listed(engine.objects, CHECKPOINTS)).values()
                segments = await journal.listed(engine.objects, SEGMENTS, every=True)
                assert min(segments.values()) == oldest + 1
                assert old[0] not in await keys_in(engine, CHECKPOINTS)
        await assert_rebuilt_from_the_bucket(embedded_stores, rows)
        if not wire.tripped:
            break
    assert (seen[0], seen[-1]) == (before, after)


class Lost(NamedTuple):
    heirs: dict  # The stores with each database that may take the lost one's place.
    rows: dict  # At the last cut.
    issued: int


async def lose(stores, postgres):
    """Leaves an open transaction in the last cut, and every kind of record after it."""
    heirs = {"empty": emptied(stores, postgres)}
    async with stores.open() as engine:
        await begin(engine)
        heirs["outdated"] = backup(stores, postgres)
        await go_on(engine)
        producer = await transact(engine, "open", b"undecided", 2)
        await engine.shipper.wait(at_once=True)
        stop_shipping(engine)
        rows, heirs["level"] = await journalled_rows(engine), backup(stores, postgres)
        await producer.write(LEDGER, b"set aside")
        await producer.end(commit=True)
        await append(engine, ORDERS, b"in the database alone")
        await append(engine, LEDGER, b"plain")
        for sequence in (0, 1, 1, 2):  # Retries are in WAL objects too.
            await queue(engine, LEDGER, idempotent(sequence))
        return Lost(heirs, rows, (await engine.reader.bounds([LEDGER]))[LEDGER].end)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("database", "heir", "fault"),
    [
        *(("SQLite", heir, fault) for heir in ("empty", "outdated", "level") for fault in FAULTS),
        ("PostgreSQL", "outdated", "dies"),
    ],
)
async def test_a_fault_at_any_step_of_a_recovery_loses_and_doubles_nothing(
    database, heir, fault, embedded_stores, request
):
    stores, postgres = embedded_stores, None
    if database == "PostgreSQL":
        postgres = request.getfixturevalue("postgres")
        stores = dataclasses.replace(stores, metadata=postgres.new_database())
    lost = await lose(stores, postgres)
    stores = saved = lost.heirs[heir]

    for step in steps(stores):
        if postgres:
            name = saved.metadata.rpartition("/")[2]
            postgres.execute(f"CREATE DATABASE {name}_{step} TEMPLATE {name}")
            stores = dataclasses.replace(saved, metadata=f"{saved.metadata}_{step}")
        async with unpaired(stores) as engine:
            wire = Tripwire(engine, step, fault, in_reads=False)
            with contextlib.suppress(Died, LakestreamError):
                await recover_as_the_command_does(engine)
        # A role may start at any time, and must then find a finished recovery or refuse.
        with contextlib.suppress(StoresNotPaired):
            async with quiet_engine(stores) as engine:
                assert [value for _, value in await read_all(engine, LEDGER)][3:] == SALVAGED
        if wire.tripped:
            async with unpaired(stores) as engine:
                await recover_as_the_command_does(engine)
        await assert_recovered(stores, lost.rows, SALVAGED, lost.issued)
        async with quiet_engine(stores) as engine:
            aside = [await engine.objects.get(key) for key in await keys_in(engine, SET_ASIDE)]
            assert sum(b"set aside" in bytes(data) for data in aside) == 1
        if postgres:
            postgres.drop_database(stores.metadata)
        if not wire.tripped:
            break
    assert step > 15

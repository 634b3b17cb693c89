"""Each piece of work is stopped at each of its store calls, and another process finishes it.

Other sinks, first commits, evolution and rival workers are in tests/engine/tables.
"""

import asyncio
import contextlib

import pytest

from lakestream.api.access import Access
from lakestream.api.errors import LakestreamError
from lakestream.api.logs import is_pack
from lakestream.api.streams import StreamSchema
from lakestream.api.transactions import State, TransactionRefused
from lakestream.api.users import Operation
from lakestream.auth.acl import BoundAccess, RequiredAcl
from lakestream.groups.offsets import Commit, Committed, MemberIdentity
from lakestream.metadata import schema as tables
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log import transactional_ids, undecided
from lakestream.repair.verify import verify
from lakestream.roles.compactor import compaction_of, maintenance_of, materializer_of
from lakestream.roles.gc import apply_retention, collector_of
from lakestream.runtime.tasks import running
from tests.chaos.tripwire import FAULTS, Died, Tripwire, quiet_engine, ship, steps
from tests.support.batches import client_batch
from tests.support.harnesses import iceberg
from tests.support.journal import differences_from_journal
from tests.support.lake import Lake, record
from tests.support.logs import AUTO, STANDARD, append, keys_in, new_logs, queue, read_all
from tests.support.scheduling import step_until_idle
from tests.support.transactions import EngineProducer
from tests.support.wide import let_pass

ROUNDS = 8
SLOW = 600  # An interval at which even one log is packed before it gets its file.
RETRIED = client_batch([(1, b"k", b'{"id": 100}', [])], producer=(1, 0, 0))
ANYONE = BoundAccess(Access("shop"), RequiredAcl(group=Operation.READ))


async def write(engine, lake):
    async with running(engine.writer.object_lane.run(), engine.writer.inline_lane.run()):
        answer = queue(engine, lake.stream().log_ids[0], RETRIED)
        await engine.writer.flush()
        await answer


async def commit_table(engine, lake):
    async with contextlib.aclosing(
        materializer_of(engine, lake.registry, interval=1)
    ) as materializer:
        await step_until_idle(engine, materializer)


async def collect_garbage(engine, _):
    await apply_retention(engine)
    await collector_of(engine).find_orphans(-1)
    await collector_of(engine).collect(0)


STAGES = {
    "writer": write,
    "inline writer": write,
    "compactor": lambda engine, _: compaction_of(engine).run(),
    "packer": lambda engine, _: compaction_of(engine).run(SLOW),
    "compactor of packs": lambda engine, _: compaction_of(engine).run(),
    "table committer": commit_table,
    "merger": lambda engine, _: maintenance_of(engine).run(),
    "gc": collect_garbage,
}
PACK_STAGES = ("packer", "compactor of packs")


async def fill(lake, stage):
    """Leaves work for every stage: small objects, a keyed topic, WAL entries, an orphan."""
    engine = lake.engine
    packing = stage in PACK_STAGES
    profile = "Auto" if packing or stage == "inline writer" else "Standard"
    await lake.declare(config={"lakestream.profile": profile}, enabled=stage == "table committer")
    keyed = STANDARD | {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"}
    await engine.catalog.edit(
        lambda d: d.create_topic(lake.namespace, "keyed", 1, keyed, schema=StreamSchema())
    )
    await lake.deliver({"id": 0})
    for n in range(1, ROUNDS):
        await lake.produce({"id": n}, *([b"not JSON"] if n == 1 else []))
        await append(engine, lake.stream("keyed").log_ids[0], record(n, b"%d" % (n % 2)))
        if packing and n == ROUNDS - 3:
            await let_pass(engine, 61)
            await compaction_of(engine).run(SLOW)
        elif n < ROUNDS - (3 if packing else 1):
            await lake.compact()
    if packing:
        # Each log has Parquet, a pack, and two loose entries that are old enough for another.
        await let_pass(engine, 61)
        await assert_packed(engine, [True, False, False])
    await engine.objects.put("wal/0000000000001-" + "0" * 20, b"orphan")


async def assert_packed(engine, expected):
    """Which of each log's uncompacted entries are in packs, and that the others are counted."""
    for row in (await engine.metadata.read(logs.load, engine.catalog.current.by_log)).values():
        entries = await engine.logs.entries(row.id, row.compacted_offset)
        assert [is_pack(entry.key) for entry in entries] == expected
        loose = [entry for entry in entries if not is_pack(entry.key)]
        assert row.waiting_bytes == sum(entry.size for entry in loose)
        assert row.inline_bytes == sum(entry.size for entry in loose if entry.key is None)


async def assert_whole(lake):
    engine = lake.engine
    values = [value for _, value in await read_all(engine, lake.stream().log_ids[0])]
    ids = [*range(ROUNDS), 100]
    expected = [b'{"id": %d}' % n for n in ids]
    assert values == [*expected[:2], b"not JSON", *expected[2:]]
    assert await read_all(engine, lake.stream("keyed").log_ids[0]) == [(5, b"6"), (6, b"7")]
    if lake.stream().policy.enabled:
        assert await lake.column("id") == ids
        assert await lake.letters("payload") == [b"not JSON"]
    log_ids = engine.catalog.current.by_log
    indexed = [entry.key for log_id in log_ids for entry in await engine.logs.entries(log_id)]
    assert await keys_in(engine, "wal") + await keys_in(engine, "compacted") == sorted(indexed)
    assert [damage async for damage in verify(engine, deep=True)] == []
    await ship(engine)
    assert await differences_from_journal(engine) == []


@pytest.mark.timeout(900)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stage", STAGES)
async def test_a_fault_at_any_step_loses_and_doubles_nothing(
    stage, fault, embedded_stores, request, tmp_path
):
    harness = next(iceberg.harness(request, tmp_path))
    async with embedded_stores.open() as engine, Lake.open(engine, harness, tmp_path) as lake:
        await fill(lake, stage)

    for step in steps(embedded_stores):
        async with quiet_engine(embedded_stores) as engine:
            lake.engine, wire = engine, Tripwire(engine, step, fault)
            with contextlib.suppress(Died, LakestreamError):
                await STAGES[stage](engine, lake)
        async with quiet_engine(embedded_stores) as lake.engine:
            expire = tables.leases.update().values(expires=0)
            await lake.engine.metadata.write(
                lambda connection, e=expire: connection.execute(e), watermark=False
            )
            if stage == "packer":
                await STAGES[stage](lake.engine, lake)
                await assert_packed(lake.engine, [True, True])
            for name in ("writer", "compactor", "table committer", "merger", "gc"):
                await STAGES[name](lake.engine, lake)
            await assert_whole(lake)
            if stage in PACK_STAGES:
                await assert_packed(lake.engine, [])
        if not wire.tripped:
            break
    assert step >= (1 if stage == "inline writer" else 2)


async def transact(engine, log_ids, ending, promised):
    """Writes twice to each log, stages an offset, and ends that way."""
    producer = EngineProducer(engine)
    async with running(engine.writer.object_lane.run(), engine.writer.inline_lane.run()):
        for log_id in log_ids * 2:
            writing = asyncio.create_task(producer.write(log_id, b"own"))
            while not (await asyncio.wait([writing], timeout=0.01))[0]:
                await engine.writer.flush()
            await writing
    offsets = Commit(MemberIdentity(ANYONE, "g"), {log_ids[0]: Committed(7)})
    await producer.coordinator.stage(producer.caller, producer.who, offsets)
    promised["who"] = producer.who
    if ending == "fence":
        await producer.coordinator.initialise(producer.caller, "shop", None, 600_000)
    else:
        await producer.end(ending == "commit")
    promised["ended"] = True


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("ending", ["commit", "abort", "fence"])
async def test_a_fault_at_any_step_leaves_a_transaction_whole_or_absent(
    ending, fault, embedded_stores, monkeypatch
):
    monkeypatch.setattr(undecided, "ABORTED_LOGS", 1)
    monkeypatch.setattr(undecided, "ABORTED_ENTRIES", 2)
    async with embedded_stores.open() as engine:
        log_ids = [*await new_logs(engine, 1, AUTO), *await new_logs(engine, 1, STANDARD, "ledger")]

    async def outcome(engine):
        """Each log's committed records, and the group's offset."""
        read = [(await engine.reader.records(log_id, 0))[0] for log_id in log_ids]
        found = await EngineProducer(engine).coordinator.stable_offsets(ANYONE, "g", None)
        return [table.num_rows for table in read], found.committed

    whole, absent, states = ([2, 2], {log_ids[0]: Committed(7)}), ([0, 0], {}), set()
    for step in steps(embedded_stores):
        async with quiet_engine(embedded_stores) as engine:
            wire, promised = Tripwire(engine, step, fault), {}
            with contextlib.suppress(Died, LakestreamError):
                await transact(engine, log_ids, ending, promised)
        async with quiet_engine(embedded_stores) as engine:
            row, heir = (
                await engine.metadata.read(transactional_ids.load, "t"),
                EngineProducer(engine),
            )
            states.add(row.state)
            is_committed = row.state is State.COMMITTED
            assert is_committed == (ending == "commit") or "ended" not in promised
            expected = whole if is_committed else absent
            assert await outcome(engine) == expected
            if row.state is not State.ONGOING and "who" in promised:
                # A decision stands, whoever asks for the other.
                with pytest.raises(TransactionRefused):
                    await heir.coordinator.end(
                        heir.caller, promised["who"], not is_committed, 0, float
                    )
            await heir.coordinator.initialise(heir.caller, "shop", None, 600_000)
            assert not (await heir.coordinator.stable_offsets(ANYONE, "g", None)).unstable
            await compaction_of(engine).run()
            await collect_garbage(engine, None)
            assert await outcome(engine) == expected
            for log in (await engine.metadata.read(logs.load)).values():
                assert log.bounds.stable == log.compacted_offset == log.end_offset
                assert (log.waiting_bytes, log.inline_bytes) == (0, 0)
            assert await keys_in(engine, "wal") == []
            await ship(engine)
            assert await differences_from_journal(engine) == []
        if not wire.tripped:
            break
    assert {State.ONGOING, State.COMMITTED if ending == "commit" else State.ABORTING} <= states

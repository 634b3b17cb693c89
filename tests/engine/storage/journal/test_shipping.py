"""The journal has every durable row, whoever ships it and whenever a checkpoint is read."""

import asyncio
import dataclasses
import os
import random
from functools import partial
from unittest import mock

import psycopg
import pytest
import sqlalchemy as sa
from confluent_kafka import Consumer, TopicPartition

from lakestream.api.errors import StoreUnavailable
from lakestream.api.logs import Tier
from lakestream.api.units import KIB, MIB
from lakestream.metadata import schema
from lakestream.metadata.journal import position, rows
from lakestream.metadata.journal.position import Position
from lakestream.metadata.journal.tables import JOURNALLED, TRANSIENT
from lakestream.registry.connect import open_registry
from lakestream.repair import replay
from lakestream.repair.plan import unreported
from lakestream.roles.gc import collector_of
from lakestream.runtime.tasks import running
from lakestream.schemas.definitions import Definition
from lakestream.storage.cluster import failover
from lakestream.storage.formats import journal
from lakestream.storage.journal import checkpoints, segments, shipper
from lakestream.storage.write import inline_budget
from tests.support.brokers import ThreadBroker
from tests.support.databases import Standby
from tests.support.lifecycle import compact
from tests.support.logs import LOW_LATENCY, append, keys_in, new_logs
from tests.support.proxy import Proxies
from tests.support.recovery import journalled_rows, opens, stop_shipping, unpaired
from tests.support.servers import Postgres
from tests.support.waiting import eventually, until

HOUR = checkpoints.INTERVAL_MS


async def assert_in_the_bucket(engine):
    """The journal, replayed, has exactly the database's rows."""
    await engine.metadata.shipped()
    found = await replay.replay(
        engine.objects, await replay.contents(engine.objects, 0), unreported
    )
    assert found.damage is None
    for name, expected in (await journalled_rows(engine)).items():
        table, replayed = JOURNALLED[name], {}
        for page in found.pages(name):
            for values in page.rows:
                row = dict(zip(page.columns, values, strict=True))
                key = tuple(row[column] for column in table.key)
                replayed[key] = {c: v for c, v in row.items() if c not in table.ignored}
        assert replayed == expected, name
    return found


def take_checkpoint(engine):
    return engine.checkpoints.take(engine.metadata.shipped)


def refuse_segments(engine):
    replace = engine.objects.replace

    async def refusing(key, *arguments):
        if key.startswith(journal.SEGMENTS):
            raise StoreUnavailable("AccessDenied")
        return await replace(key, *arguments)

    engine.objects.replace = refusing
    return partial(setattr, engine.objects, "replace", replace)


async def test_every_table_is_journalled_by_its_key_or_is_transient(engine):
    def keys(connection):
        found = sa.inspect(connection).get_multi_pk_constraint()
        return {name: key["constrained_columns"] for (_, name), key in found.items()}

    found = await engine.metadata.read(keys)
    assert sorted(found) == sorted([*JOURNALLED, *TRANSIENT])
    for name, table in JOURNALLED.items():
        assert [column for column in found[name] if column != table.newest] == [*table.key], name


async def test_a_transaction_that_commits_after_a_later_one_is_shipped(server_engine):
    [log_id] = await new_logs(server_engine)
    with psycopg.connect(server_engine.metadata_url) as slow:
        slow.execute("INSERT INTO cursors VALUES (%s, 'slow', 7, '{}')", [log_id])
        for value in (b"a", b"b"):
            await append(server_engine, log_id, value)
            await server_engine.metadata.shipped()
    assert (await assert_in_the_bucket(server_engine)).counts()["cursors"] == 1
    assert (await server_engine.metadata.read(position.backlog)).first is None


async def test_processes_that_ship_at_once_make_one_chain(stores):
    async with stores.open() as one, stores.open() as two, stores.open() as three:
        log_ids = await new_logs(one, 3, LOW_LATENCY)

        async def work(engine, log_id):
            await engine.catalog.refresh()
            for _ in range(10):
                await append(engine, log_id, b"x")
                await engine.metadata.shipped(at_once=True)

        await asyncio.gather(*map(work, (one, two, three), log_ids))
        assert (await assert_in_the_bucket(one)).counts()["log_index"] == 30


async def test_a_cut_that_arrives_after_its_shipper_was_given_up_is_taken_on(engine):
    [log_id] = await new_logs(engine)
    stop_shipping(engine)
    await append(engine, log_id, b"a")
    replace, late = engine.objects.replace, []
    ship = partial(
        segments.ship,
        engine.metadata,
        engine.objects,
        engine.cluster_id,
        engine.pairing.fence.check,
    )

    async def held_up(*arguments):
        if not arguments[0].startswith(journal.SEGMENTS):
            return await replace(*arguments)
        late.append(arguments)
        raise StoreUnavailable("no answer")

    engine.objects.replace = held_up
    with pytest.raises(StoreUnavailable):
        await ship()
    engine.objects.replace = replace
    assert await replace(*late[0])
    await append(engine, log_id, b"b")
    await engine.pairing.check_marker()
    assert [await ship(), await ship()] == [False, True]
    assert (await assert_in_the_bucket(engine)).counts()["log_index"] == 2


async def test_a_large_cut_is_read_in_pages_and_stored_apart(engine, monkeypatch):
    monkeypatch.setattr(journal, "MAX_OWN_PAGES", MIB)
    monkeypatch.setattr(journal, "_READ_BYTES", 300 * KIB)
    monkeypatch.setattr(rows, "_PAGE_BYTES", 256 * KIB)
    log_ids = await new_logs(engine, 3, LOW_LATENCY)
    resume = refuse_segments(engine)
    for n in range(24):
        await append(engine, log_ids[n % 3], os.urandom(100 * KIB))
    await engine.logs.trim(log_ids[1], 3)
    sizes = []

    def measure(page):
        sizes.append(sum(len(v) for row in page.rows for v in row if isinstance(v, bytes)))

    await engine.metadata.scan(rows.cut, lambda: measure)
    assert sum(sizes) > 2 * MIB and max(sizes) < 400 * KIB
    resume()
    await eventually(lambda: is_level(engine))
    await assert_in_the_bucket(engine)
    assert any(key.endswith(".pages") for key in await keys_in(engine, journal.SEGMENTS))


async def is_level(engine):
    return (await engine.metadata.read(position.backlog)).first is None


async def test_a_checkpoint_is_exact_although_rows_change_while_it_is_read(engine, monkeypatch):
    monkeypatch.setattr(rows, "_PAGE_ROWS", 3)
    log_ids, chance = await new_logs(engine, 4, LOW_LATENCY), random.Random(1)
    for n in range(20):
        await append(engine, log_ids[n % 4], b"before")
    scan = engine.metadata.scan

    async def scan_after_a_change(act, *arguments):
        if act is rows.following:
            await append(engine, chance.choice(log_ids), b"during")
            await engine.logs.trim(chance.choice(log_ids), chance.randrange(6))
        return await scan(act, *arguments)

    engine.metadata.scan = scan_after_a_change
    await take_checkpoint(engine)
    found = await assert_in_the_bucket(engine)
    assert found.checkpoint == (await keys_in(engine, journal.CHECKPOINTS))[-1]
    assert int(found.checkpoint.split("/")[1][:16]) < found.at.cut


async def test_two_checkpoints_are_kept_with_their_segments(engine):
    [log_id] = await new_logs(engine)
    cuts = []
    for _ in range(4):
        await append(engine, log_id, b"x")
        await engine.metadata.shipped()
        cuts.append((await engine.metadata.read(position.load)).cut)
        await take_checkpoint(engine)
    assert [*(await journal.listed(engine.objects, journal.CHECKPOINTS)).values()] == cuts[-2:]
    assert await keys_in(engine, journal.SEGMENTS) == [journal.segment_key(cuts[-1])]
    await assert_in_the_bucket(engine)


@pytest.mark.parametrize(
    ("at", "due"),
    [
        (Position(), False),
        (Position("0011"), True),
        (Position("0011", cut=9, checkpoint_time=HOUR + 1), False),
        (Position("0011", cut=9, checkpoint_time=HOUR), True),
        # The older checkpoint may still have rows that were deleted since.
        (Position("0011", cut=9, checkpoint_time=HOUR, checkpoint_cut=9, kept_cut=8), True),
        (Position("0011", cut=9, checkpoint_time=HOUR, checkpoint_cut=9, kept_cut=9), False),
        (Position("0011", checkpoint_time=2 * HOUR, shipped_size=256 * MIB), True),
        (Position("0011", 0, 0, 0, 0, 2 * HOUR, 100 * MIB, shipped_size=399 * MIB), False),
    ],
)
def test_when_a_checkpoint_is_due(at, due):
    assert checkpoints.is_due(at, 2 * HOUR) == due


def test_a_group_that_only_beats_and_repeats_its_offset_ships_nothing(stores):
    with ThreadBroker(stores) as broker:
        broker.edit(lambda draft: draft.create_topic("default", "orders"))
        settings = {"group.id": "idle", "heartbeat.interval.ms": 100}
        consumer = Consumer({"bootstrap.servers": broker.address, **settings})
        consumer.subscribe(["orders"])
        until(lambda: consumer.poll(0.05) or consumer.assignment())

        def cut_after(offset):
            consumer.commit(offsets=[TopicPartition("orders", 0, offset)], asynchronous=False)
            broker.run(lambda engine: engine.pairing.advance())
            broker.run(lambda engine: engine.metadata.shipped())
            return broker.run(lambda engine: engine.metadata.read(position.load)).cut

        def heard():
            query = sa.text("SELECT heard_at FROM group_members")
            return broker.run(lambda engine: engine.metadata.read(lambda c: c.scalar(query)))

        first, before = cut_after(5), heard()
        until(lambda: consumer.poll(0.05) or heard() > before)
        assert [cut_after(5), cut_after(6)] == [first, first + 1]
        consumer.close()


async def test_while_no_cut_arrives_nothing_is_deleted_or_created_or_inlined(engine, monkeypatch):
    monkeypatch.setattr(shipper, "INTERVAL", 0.05)
    [log_id] = await new_logs(engine)
    [fast] = await new_logs(engine, 1, LOW_LATENCY, topic="fast")
    await append(engine, log_id, b"x")
    await compact(engine)
    resume = refuse_segments(engine)
    with pytest.raises(StoreUnavailable, match="AccessDenied"):
        await collector_of(engine).collect(0)
    assert len(await keys_in(engine, "wal")) == 1
    with pytest.raises(StoreUnavailable, match="AccessDenied"):
        await new_logs(engine, topic="unconfirmed")

    await append(engine, fast, b"in time")
    monkeypatch.setattr(inline_budget, "MAX_JOURNAL_LAG", 0)
    await append(engine, fast, b"late")
    resume()
    assert await collector_of(engine).collect(0) == 1
    await append(engine, fast, b"level")
    tiers = [entry.tier for entry in await engine.logs.entries(fast)]
    assert tiers[:2] == [Tier.INLINE, Tier.WAL]
    await assert_in_the_bucket(engine)


async def test_a_process_ships_by_itself_and_once_more_as_it_ends(embedded_stores):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine, 1, LOW_LATENCY)
        await append(engine, log_id, b"a")
        await eventually(lambda: is_level(engine))
        await append(engine, log_id, b"b")
    with sa.create_engine(embedded_stores.metadata, poolclass=sa.NullPool).connect() as database:
        assert database.execute(sa.select(schema.journal_outbox)).all() == []


async def test_cuts_go_on_when_the_clock_is_set_back(embedded_engine):
    """A change and an upload that was never finished are dated an hour ahead."""

    def from_before(connection):
        connection.exec_driver_sql("INSERT INTO cursors VALUES (1, 'audit', 7, '{}')")
        connection.execute(schema.journal_outbox.update().values(time=later))
        connection.execute(schema.journal_uploads.insert().values(cut_id=1, expires=later))

    later = embedded_engine.clock.now_ms() + HOUR
    await embedded_engine.metadata.write(from_before, watermark=False)
    await eventually(lambda: is_level(embedded_engine))


def count_scans(engine):
    engine.metadata.scan = mock.AsyncMock(side_effect=engine.metadata.scan)
    return lambda act: sum(call.args[0] is act for call in engine.metadata.scan.call_args_list)


async def test_the_database_is_not_read_for_a_bucket_that_is_down(embedded_engine):
    engine, down = embedded_engine, mock.AsyncMock(side_effect=StoreUnavailable("no route"))
    stop_shipping(engine)
    scans = count_scans(engine)
    with mock.patch.object(engine.objects, "get_versioned", down):
        with pytest.raises(StoreUnavailable, match="no route"):
            await take_checkpoint(engine)
        with pytest.raises(StoreUnavailable, match="no route"):
            await segments.ship(engine.metadata, engine.objects, "", engine.pairing.check_marker)
    assert (scans(rows.following), scans(rows.cut)) == (0, 0)


async def test_a_checkpoint_that_was_refused_is_not_read_again_at_once(
    embedded_stores, monkeypatch
):
    monkeypatch.setattr(checkpoints, "_REST_FACTOR", 1e9)
    await opens(embedded_stores)
    async with unpaired(embedded_stores) as engine, running(engine.shipper.run()):
        await engine.pairing.establish()
        monkeypatch.setattr(checkpoints, "is_due", lambda *_: True)
        engine.objects.replace = mock.AsyncMock(side_effect=StoreUnavailable("is full"))
        with pytest.raises(StoreUnavailable, match="is full"):
            await engine.checkpoints.take_if_due()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.checkpoints.take_if_due(), 0.5)


async def test_a_bucket_that_refuses_deletions_does_not_fill_with_checkpoints(embedded_engine):
    engine, refused = embedded_engine, mock.AsyncMock(side_effect=StoreUnavailable("AccessDenied"))
    await new_logs(engine)
    before = await engine.metadata.read(position.load)
    await take_checkpoint(engine)
    await new_logs(engine, topic="another")
    with mock.patch.object(engine.objects, "delete", refused):
        with pytest.raises(StoreUnavailable, match="AccessDenied"):
            await take_checkpoint(engine)
        assert (await engine.metadata.read(position.load)).kept_cut == before.cut

    async def is_pruned():
        return len(await keys_in(engine, journal.CHECKPOINTS)) == 2

    await eventually(is_pruned)


async def test_a_change_that_is_asked_for_again_is_answered_only_once_it_is_shipped(
    embedded_engine,
):
    engine, string = embedded_engine, Definition("AVRO", '"string"')

    def create(draft):
        if "orders" not in engine.catalog.current.topics:
            draft.create_topic("default", "orders")

    async with open_registry(engine.metadata) as registry:
        changes = (
            partial(engine.catalog.edit, create),
            partial(registry.declare, "orders-value", "default", string),
        )
        for change in changes:
            resume = refuse_segments(engine)
            for _ in ("at first", "again"):
                with pytest.raises(Exception, match="AccessDenied"):
                    await change()
            resume()
            await eventually(lambda: is_level(engine))
            await change()


async def test_no_checkpoint_has_pages_from_both_sides_of_a_failover(embedded_stores, monkeypatch):
    """Those from before it may have rows that the replica lacks, and that no segment removes."""
    monkeypatch.setattr(failover, "PAUSE_SECONDS", 0)
    with Postgres() as primary, Proxies() as proxies:
        url, address = primary.new_database(), proxies.to(primary.port)
        url = url.replace(f":{primary.port}/", f":{address.port}/")
        async with dataclasses.replace(embedded_stores, metadata=url).open() as engine:
            before = await keys_in(engine, journal.CHECKPOINTS)
            with await asyncio.to_thread(Standby, primary) as standby:

                async def after_a_failover():
                    standby.execute("SELECT pg_promote()")
                    address.lead_to(standby.port)

                with pytest.raises(StoreUnavailable, match="another server"):
                    await engine.checkpoints.take(after_a_failover)
                assert await keys_in(engine, journal.CHECKPOINTS) == before

"""Groups in SQLite and PostgreSQL, on a database clock that the test sets."""

import asyncio
import math

import pytest
import sqlalchemy as sa

from lakestream.api.access import Access
from lakestream.api.overview import GroupState, GroupSummary
from lakestream.api.records import Record
from lakestream.api.users import Operation
from lakestream.auth.acl import BoundAccess, RequiredAcl
from lakestream.groups import classic, metrics
from lakestream.groups.classic import GATHERING_MS, GroupErrorCode, Member
from lakestream.groups.offsets import RETENTION_MS, Commit, Committed, MemberIdentity
from lakestream.groups.sql import groups, offsets
from lakestream.records import batches
from tests.support.logs import queue

SESSION = 10_000
MEMBER_ACL = RequiredAcl(group=Operation.READ)
ANYONE = BoundAccess(Access("default"), MEMBER_ACL)


class Groups:
    def __init__(self, engine):
        self.engine, self.store, self.now = engine, engine.metadata, 10**12

    async def step(self, name, step):
        return await self.store.write(groups.change, name, [step], False, watermark=False)

    async def enter(self, name, member_id):
        def step(group, now):
            member = Member(None, "client", "/127.0.0.1", SESSION, 60_000, {"range": b""})
            group.join_new(member_id, member, "consumer", now)
            group.namespace = "default"

        return await self.step(name, step)

    async def form(self, name, *member_ids):
        for member_id in member_ids:
            await self.enter(name, member_id)
        await self.run(GATHERING_MS)
        for member_id in member_ids:
            await self.step(name, lambda group, now, i=member_id: group.sync(i, None, 1, {}, now))

    async def run(self, ms, beating=()):
        """Lets time pass as it does with a broker up; returns the members that were expelled."""
        expelled = []
        for _ in range(ms // groups.TICK_MS):
            self.now += groups.TICK_MS
            await self.store.write(groups.tick, watermark=False)
            if beating:
                await self.store.write(offsets.heartbeat, beating, watermark=False)
            expelled += await self.sweep()
        return expelled

    async def sweep(self):
        due = (await self.store.read(groups.poll, [])).due
        changes = [
            await self.store.write(groups.change, name, [], True, watermark=False) for name in due
        ]
        return [member for change in changes for member in change.expelled]

    async def commit(self, identity, positions, **options):
        committed = {log_id: Committed(offset) for log_id, offset in positions.items()}
        (refusal,) = await self.store.write(
            offsets.commit, [Commit(identity, committed, **options)], watermark=False
        )
        return refusal

    async def positions(self, name):
        _, committed = await self.store.read(offsets.fetch, name)
        return {log_id: each.offset for log_id, each in committed.items()}

    async def topic(self, name, partitions=1):
        return await self.engine.catalog.edit(lambda d: d.create_topic("default", name, partitions))

    async def names(self):
        return [summary.name for summary in await self.store.read(groups.summaries)]


@pytest.fixture
def stored(engine, monkeypatch):
    stored = Groups(engine)
    for module in (groups, offsets):
        monkeypatch.setattr(module, "now_ms", lambda _: stored.now)
    monkeypatch.setattr(offsets, "database_clock", lambda _: sa.literal(stored.now, sa.BigInteger))
    return stored


def member(name, member_id, generation=1):
    return MemberIdentity(ANYONE, name, member_id, None, generation)


async def test_heartbeats_keep_a_member_and_an_outage_expels_nobody(stored):
    await stored.form("g", "a", "b", "c")
    stored.now += 3_600_000
    assert await stored.sweep() == []
    assert (await stored.store.write(groups.change, "g", [], True, watermark=False)).expelled == []
    beating = [member("g", "a"), member("g", "b")]
    assert await stored.run(SESSION, beating) == []
    assert await stored.run(groups.TICK_MS, beating) == ["c"]


async def test_one_batch_answers_each_heartbeat_for_itself(stored):
    await stored.form("calm", "a")
    await stored.form("moving", "b")
    await stored.enter("moving", "c")
    expected = [
        (member("calm", "a"), None),
        (member("calm", "a", generation=0), GroupErrorCode.ILLEGAL_GENERATION),
        (member("calm", "b"), GroupErrorCode.UNKNOWN_MEMBER_ID),
        (member("calm", "nul\0'; --"), GroupErrorCode.UNKNOWN_MEMBER_ID),
        (member("moving", "b"), GroupErrorCode.REBALANCE_IN_PROGRESS),
        (member("absent", "a"), GroupErrorCode.UNKNOWN_MEMBER_ID),
    ]
    identities, errors = map(list, zip(*expected, strict=True))
    assert await stored.store.write(offsets.heartbeat, identities, watermark=False) == errors


async def test_transactions_that_race_to_found_and_join_a_group_lose_no_member(stored):
    await asyncio.gather(*(stored.enter(f"g{n // 10}", f"m{n}") for n in range(30)))
    counts = {s.name: s.members for s in await stored.store.read(groups.summaries)}
    assert counts == {"g0": 10, "g1": 10, "g2": 10}
    assert len((await stored.store.read(groups.load, "g0"))[0].members) == 10


async def test_offsets_expire_only_once_their_group_has_been_empty_for_long(stored):
    (log,) = (await stored.topic("orders")).log_ids
    await stored.form("busy", "a")
    await stored.form("left", "b")
    assert await stored.commit(member("busy", "a"), {log: 1}) is None
    assert await stored.commit(member("left", "b"), {log: 2}) is None
    assert await stored.commit(MemberIdentity(ANYONE, "alone"), {log: 3}) is None
    assert await stored.commit(MemberIdentity(ANYONE, "brief"), {log: 4}, retention_ms=1000) is None
    assert (
        await stored.commit(MemberIdentity(ANYONE, "forever"), {log: 5}, retention_ms=2**63 - 1)
        is None
    )
    stored.now += RETENTION_MS - 1

    def leave(group, now):
        group.leave([("b", None)], now)

    await stored.step("left", leave)

    async def after(ms):
        stored.now += ms
        await stored.store.write(offsets.expire, watermark=False)
        return await stored.names()

    assert await after(0) == ["alone", "busy", "forever", "left"]
    assert await after(1) == ["busy", "forever", "left"]
    assert await after(RETENTION_MS) == ["busy", "forever"]
    assert await stored.positions("busy") == {log: 1}


async def test_a_delayed_commit_does_not_replace_one_that_overtook_it(stored):
    (log,) = (await stored.topic("orders")).log_ids
    await stored.form("g", "a")

    def commit(offset, via, age):
        return Commit(
            member("g", "a"), {log: Committed(offset)}, connection_id=via, age_ms=lambda: age
        )

    async def outcome(*commits):
        stored.now += 1000
        return await stored.store.write(offsets.commit, commits, watermark=False), (
            await stored.positions("g")
        )[log]

    retry = GroupErrorCode.COORDINATOR_LOAD_IN_PROGRESS
    assert await outcome(commit(200, via=2, age=0)) == ([None], 200)
    assert await outcome(commit(100, via=1, age=5000)) == ([retry], 200)
    assert await outcome(commit(100, via=1, age=math.inf)) == ([retry], 200)
    # Slow, but next on the same connection; then slow, but sent after the last one.
    assert await outcome(commit(201, via=2, age=5000)) == ([None], 201)
    assert await outcome(commit(50, via=1, age=999)) == ([None], 50)
    assert await outcome(commit(300, 3, age=0), commit(51, 1, age=5000)) == ([None, retry], 300)


async def test_a_members_repeated_commit_rewrites_only_what_differs(stored):
    first, second = (await stored.topic("orders", 2)).log_ids
    await stored.form("g", "a")
    times = sa.select(groups.offsets.c.log_id, groups.offsets.c.committed_at)

    async def rewritten(identity, positions, **options):
        stored.now += 1
        assert await stored.commit(identity, positions, repeated=True, **options) is None
        query = times.where(groups.offsets.c.group_name == identity.group)
        rows = await stored.store.read(lambda connection: connection.execute(query).all())
        assert await stored.positions(identity.group) == positions
        return {log for log, at in rows if at == stored.now}

    a, alone, both = member("g", "a"), MemberIdentity(ANYONE, "alone"), {first, second}
    assert await rewritten(a, {first: 1, second: 1}) == both
    assert await rewritten(a, {first: 1, second: 1}) == set()
    assert await rewritten(a, {first: 1, second: 2}) == {second}
    assert await rewritten(a, {first: 1, second: 2}, connection_id=7) == both
    for _ in range(2):  # Its retention runs from each commit.
        assert await rewritten(alone, {first: 1}) == {first}
    stale = await stored.commit(member("g", "a", 0), {first: 1}, repeated=True, connection_id=7)
    assert stale is GroupErrorCode.ILLEGAL_GENERATION


async def test_a_repeated_commit_overtakes_like_any_other(stored):
    (log,) = (await stored.topic("orders")).log_ids
    await stored.form("g", "a")
    a = member("g", "a")
    for _ in range(2):
        stored.now += 5000
        assert await stored.commit(a, {log: 50}, connection_id=2, repeated=True) is None
    delayed = await stored.commit(a, {log: 100}, connection_id=1, age_ms=lambda: 3000)
    assert delayed is GroupErrorCode.COORDINATOR_LOAD_IN_PROGRESS
    there_and_back = [
        Commit(a, {log: Committed(offset)}, connection_id=2, repeated=True) for offset in (60, 50)
    ]
    await stored.store.write(offsets.commit, there_and_back, watermark=False)
    assert await stored.positions("g") == {log: 50}


async def test_the_clock_is_due_a_tick_once_a_second_while_there_are_members(stored):
    async def tick_due(after_ms):
        stored.now += after_ms
        return (await stored.store.read(groups.poll, [])).tick_due

    assert not await tick_due(0)
    await stored.enter("g", "a")
    assert await tick_due(0)
    await stored.store.write(groups.tick, watermark=False)
    assert [await tick_due(groups.TICK_MS - 1), await tick_due(1)] == [False, True]


async def test_a_fetch_reads_only_the_offsets_that_it_names(stored):
    first, second = (await stored.topic("orders", 2)).log_ids
    await stored.commit(MemberIdentity(ANYONE, "g"), {first: 1, second: 2})
    assert await stored.store.read(offsets.fetch, "g", [second]) == (
        "default",
        {second: Committed(2)},
    )
    assert await stored.store.read(offsets.fetch, "g", []) == ("default", {})
    assert await stored.store.read(offsets.fetch, "absent", [first]) == (None, {})


async def test_a_groups_offsets_hold_a_bounded_amount_of_metadata(stored):
    def noted(log_ids, size):
        return Commit(
            MemberIdentity(ANYONE, "g"), dict.fromkeys(log_ids, Committed(1, -1, "x" * size))
        )

    too_large, fitting = GroupErrorCode.OFFSET_METADATA_TOO_LARGE, range(1024)
    commits = [noted(fitting, 4096), noted([2000], 65)]
    assert await stored.store.write(offsets.commit, commits, watermark=False) == [None, too_large]
    commits = [noted([2000], 65), noted([2001], 64), noted([0], 4096)]
    assert await stored.store.write(offsets.commit, commits, watermark=False) == [
        too_large,
        None,
        None,
    ]
    assert set(await stored.positions("g")) == {*fitting, 2001}


async def test_offsets_go_with_their_topic(stored):
    kept, purged, retired = [await stored.topic(name) for name in ("kept", "purged", "retired")]
    await stored.commit(
        MemberIdentity(ANYONE, "g"), {s.log_ids[0]: 0 for s in (kept, purged, retired)}
    )
    for stream, purge in ((purged, True), (retired, False)):
        await stored.engine.catalog.edit(
            lambda draft, s=stream, purge=purge: draft.drop_stream("default", s.name, purge=purge)
        )
    assert await stored.store.write(offsets.expire, watermark=False) == 2
    assert await stored.positions("g") == {kept.log_ids[0]: 0}


async def test_a_namespace_holds_a_bounded_number_of_groups(stored, monkeypatch):
    monkeypatch.setattr(classic, "MAX_GROUPS_OF_NAMESPACE", 1)
    (log,) = (await stored.topic("orders")).log_ids
    assert (await stored.enter("first", "a")).errors == [None]
    (refusal,) = (await stored.enter("second", "b")).errors
    assert refusal.code is GroupErrorCode.POLICY_VIOLATION
    assert (
        await stored.commit(MemberIdentity(ANYONE, "third"), {log: 1})
        is GroupErrorCode.POLICY_VIOLATION
    )
    shop = BoundAccess(Access("shop"), MEMBER_ACL)
    assert await stored.commit(MemberIdentity(shop, "fourth"), {log: 1}) is None
    assert await stored.names() == ["first", "fourth"]


async def test_lag_adds_up_what_is_left_to_read(stored):
    logs = (await stored.topic("orders", 3)).log_ids
    data = batches.encode([Record(value=b"x")] * 10)
    for log in logs:
        await queue(stored.engine, log, data)
    await stored.form("g", "a", "b")
    await stored.commit(member("g", "a"), dict(zip(logs, (3, 10, 99), strict=True)))
    summaries = await stored.store.read(groups.summaries)
    assert summaries == [GroupSummary("g", "default", GroupState.STABLE, "consumer", 2, 7)]


async def test_the_lag_metric_keeps_only_the_groups_furthest_behind(stored, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_LAG_SERIES", 2)
    (log,) = (await stored.topic("orders")).log_ids
    await stored.engine.logs.append_records([(log, [Record(value=b"x")] * 10)])
    for name, position in {"a": 9, "b": 1, "c": 10, "d": 4}.items():
        await stored.commit(MemberIdentity(ANYONE, name), {log: position})
    await metrics.measure(stored.store)
    (family,) = metrics.LAG.collect()
    assert {each.labels["group"]: each.value for each in family.samples} == {"b": 9, "d": 6}
    (family,) = metrics.GROUPS.collect()
    assert {each.labels["state"]: each.value for each in family.samples if each.value} == {
        "Empty": 4
    }

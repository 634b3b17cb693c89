"""Groups of the consumer protocol in SQLite and PostgreSQL: timeouts, limits and commits."""

import pytest

from lakestream.api.overview import GroupState
from lakestream.groups import classic, consumer, mixed
from lakestream.groups.classic import GroupErrorCode
from lakestream.groups.consumer import AWAY, SESSION_TIMEOUT_MS, Heartbeat
from lakestream.groups.offsets import RETENTION_MS, MemberIdentity
from lakestream.groups.sql import configs, groups, offsets
from tests.engine.groups import test_sql
from tests.engine.groups.test_sql import ANYONE
from tests.support.consumer_groups import Topics

stored = test_sql.stored
TOPICS = Topics(a=4, b=4)


async def beat(stored, member_id, epoch=0, name="g", **fields):
    """Returns the member, or the code of the refusal."""
    if epoch == 0:
        fields = {"names": ("a",), "owned": [], "rebalance_timeout_ms": 3000} | fields

    def step(group, now):
        group = mixed.as_consumer(group, "default", TOPICS, now)
        group.heartbeat(Heartbeat(member_id, epoch, **fields), TOPICS, now)
        return group

    change = await stored.step(name, step)
    return change.errors[0].code if change.errors[0] else change.group.members[member_id]


def identity(member_id="", epoch=-1, name="g"):
    return MemberIdentity(ANYONE, name, member_id, None, epoch, is_classic=False)


async def test_a_member_is_expelled_by_its_own_silence_whoever_else_has_its_id(stored):
    await beat(stored, "m", name="alive")
    await beat(stored, "m", name="silent")
    beating = [identity("m", 2, "alive")]
    assert await stored.run(SESSION_TIMEOUT_MS - 2000, beating) == []
    assert await stored.run(4000, beating) == ["m"]
    summaries = await stored.store.read(groups.summaries)
    states = [(each.state, each.members) for each in summaries]
    assert states == [(GroupState.STABLE, 1), (GroupState.EMPTY, 0)]


async def test_a_configured_session_applies_from_a_members_next_heartbeat(stored):
    async def idle():
        (heard,) = await stored.store.write(offsets.heartbeat, [identity("m", 2)], watermark=False)
        return heard.digest is not None

    await beat(stored, "m")
    changes = {"consumer.session.timeout.ms": "6000"}
    await stored.store.write(configs.amend, ANYONE, "g", changes, False, watermark=False)
    assert (await stored.run(8000), await idle()) == ([], False)
    await beat(stored, "m", 2)
    assert (await idle(), await stored.run(5000), await stored.run(1000)) == (True, [], ["m"])


async def test_a_member_that_keeps_what_it_must_revoke_is_expelled_but_not_by_an_outage(stored):
    await beat(stored, "slow")
    await beat(stored, "next")
    assert len((await beat(stored, "slow", 2)).revoking) == 2
    stored.now += 10 * SESSION_TIMEOUT_MS
    assert await stored.sweep() == await stored.run(2000) == []
    await beat(stored, "slow", 2)
    assert not (await beat(stored, "next", 3)).assigned
    assert await stored.run(3000) == ["slow"]
    assert len((await beat(stored, "next", 3)).assigned) == 4


async def test_commits_alone_keep_a_member_only_while_nobody_waits_for_it(stored):
    async def commit_for_a_session():
        expelled = []
        for _ in range(3):
            assert await stored.commit(identity("deaf", 2), {log: 7}) is None
            if "next" in (await stored.store.read(groups.load, "g"))[0].members:
                await beat(stored, "next", 3)
            expelled += await stored.run(SESSION_TIMEOUT_MS // 3 + 1000)
        return expelled

    (log,) = (await stored.topic("t")).log_ids
    await beat(stored, "deaf")
    assert await commit_for_a_session() == []
    await beat(stored, "deaf", 2)
    await beat(stored, "next")
    assert await commit_for_a_session() == ["deaf"]
    assert len((await beat(stored, "next", 3)).assigned) == 4


async def test_offsets_outlast_a_static_member_that_is_away_and_then_expire(stored):
    (log,) = (await stored.topic("t")).log_ids
    await beat(stored, "m", instance_id="i")
    assert await stored.commit(identity("m", 2), {log: 7}) is None
    await stored.step("g", lambda group, now: group.depart(Heartbeat("m", AWAY, "i"), now))
    stored.now += RETENTION_MS
    assert await stored.store.write(offsets.expire, watermark=False) == 0
    assert await stored.run(SESSION_TIMEOUT_MS + 1000) == ["m"]
    stored.now += RETENTION_MS
    assert await stored.store.write(offsets.expire, watermark=False) == 1
    assert await stored.names() == []


async def test_a_transaction_may_commit_for_nobody_but_not_for_a_zombie(stored):
    def check(connection, who, transactional=True):
        return offsets.CommitCheck(connection, [who]).error(who, [0], transactional)

    await beat(stored, "m")
    await stored.form("classic", "c")
    await stored.enter("completing", "d")
    await stored.run(classic.GATHERING_MS)
    for who, in_transaction, alone in [
        (identity(), None, GroupErrorCode.UNKNOWN_MEMBER_ID),
        (identity(name="classic"), None, GroupErrorCode.UNKNOWN_MEMBER_ID),
        (identity("d", 1, "completing"), None, GroupErrorCode.REBALANCE_IN_PROGRESS),
        (identity("m", 2), None, None),
        (MemberIdentity(ANYONE, "g", "m", None, 2), None, GroupErrorCode.UNSUPPORTED_VERSION),
        (identity(name="new"), None, None),
        (identity("m", 1), *[GroupErrorCode.STALE_MEMBER_EPOCH] * 2),
        (identity("gone", 2), *[GroupErrorCode.UNKNOWN_MEMBER_ID] * 2),
        (identity("c", 0, "classic"), *[GroupErrorCode.ILLEGAL_GENERATION] * 2),
        (identity("m", 2, "absent"), *[GroupErrorCode.GROUP_ID_NOT_FOUND] * 2),
    ]:
        assert await stored.store.write(check, who, watermark=False) is in_transaction, who
        assert await stored.store.write(check, who, False, watermark=False) is alone, who


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (classic, "MAX_MEMBERS", 2),
        (classic, "MAX_GROUP_BYTES", 50),
        (consumer, "MAX_SUBSCRIBED_TOPICS", 3),
    ],
)
async def test_a_full_group_refuses_a_member_and_serves_those_it_has(
    stored, monkeypatch, module, limit, value
):
    monkeypatch.setattr(module, limit, value)
    await beat(stored, "first")
    await beat(stored, "second")
    assert await beat(stored, "third", names=("a", "b")) is GroupErrorCode.GROUP_MAX_SIZE_REACHED
    assert (await beat(stored, "second")).epoch == 3

"""Heartbeats and committed offsets, for many members of many groups in one transaction."""

from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa

from lakestream.api.access import Access
from lakestream.api.overview import GroupState
from lakestream.groups.classic import GroupError, GroupErrorCode, is_name
from lakestream.groups.offsets import (
    MAX_GROUP_METADATA_BYTES,
    UNCOUNTED_METADATA_BYTES,
    Commit,
    Committed,
    GroupHeader,
    MemberIdentity,
)
from lakestream.groups.sql.groups import (
    LIVE_LOG,
    create_empty,
    groups,
    is_full,
    lock_for_deletion,
    members,
    offsets,
)
from lakestream.metadata.dialect import among, now_ms, put_rows
from lakestream.metadata.schema import logs

# A group with neither members nor offsets is kept this long, so that tools still show it.
EMPTY_GROUP_MS = 10 * 60_000
# Commits closer together than this are concurrent, and either may win. No client gives up sooner
# without hanging up.
OVERTAKING_MS = 250


def heartbeat(
    connection: sa.Connection, claims: Sequence[MemberIdentity]
) -> list[GroupErrorCode | None]:
    standings = _standings(connection, claims, lock=False)
    refusals = [standings[claim.group].refuses_heartbeat(claim) for claim in claims]
    heard = [claim for claim, refusal in zip(claims, refusals, strict=True) if refusal is None]
    _hear(connection, heard, now_ms(connection))
    rebalancing = {
        name: GroupErrorCode.REBALANCE_IN_PROGRESS
        for name, standing in standings.items()
        if standing.state is GroupState.PREPARING
    }
    return [r or rebalancing.get(claim.group) for claim, r in zip(claims, refusals, strict=True)]


def commit(connection: sa.Connection, commits: Sequence[Commit]) -> list[GroupErrorCode | None]:
    """The groups stay locked, so no commit of one generation lands after the next has begun.

    Within a generation, a commit never replaces one that came on another connection well after it
    had arrived itself. It is refused with a code that has its client retry, if it still cares.
    """
    claims = [each.claim for each in commits]
    _found_groups(connection, claims)
    standings = _standings(connection, claims, lock=True)
    # Ages before the clock, so that a pause between the two never makes a commit look older.
    ages = [each.age_ms() for each in commits]
    now = now_ms(connection)
    delayed = [each for each, age in zip(commits, ages, strict=True) if age > OVERTAKING_MS]
    latest = _latest_commits(connection, delayed)
    refusals, rows = [], {}
    notes: dict[str, dict[int, int]] = {}
    for each, age in zip(commits, ages, strict=True):
        keys = [(each.claim.group, log_id) for log_id in each.offsets]
        refusal = _refuses(connection, standings[each.claim.group], each.claim)
        rivals = (latest[key] for key in keys if key in latest)
        if not refusal and any(
            c != each.connection_id and now - at < age - OVERTAKING_MS for at, c in rivals
        ):
            refusal = GroupErrorCode.COORDINATOR_LOAD_IN_PROGRESS
        if not refusal and not _admit_notes(connection, notes, each):
            refusal = GroupErrorCode.OFFSET_METADATA_TOO_LARGE
        refusals.append(refusal)
        if not refusal:
            for key, (offset, epoch, metadata) in zip(keys, each.offsets.values(), strict=True):
                latest[key] = now, each.connection_id
                rows[key] = (
                    *key,
                    offset,
                    epoch,
                    metadata.encode(),
                    now,
                    each.retention_ms,
                    each.connection_id,
                )
    put_rows(connection, offsets, tuple(offsets.c.keys()), list(rows.values()), replace=True)
    heard = [
        c for c, refusal in zip(claims, refusals, strict=True) if not refusal and c.generation >= 0
    ]
    _hear(connection, heard, now)
    return refusals


def fetch(
    connection: sa.Connection, name: str, log_ids: Collection[int] | None = None
) -> tuple[str | None, dict[int, Committed]]:
    """The group's namespace, or None if there is no such group, and its offsets by log id."""
    wanted = offsets.c.group_name == groups.c.name
    if log_ids is not None:
        wanted &= among(connection, offsets.c.log_id, log_ids)
    query = sa.select(groups.c.namespace, *offsets.c["log_id", "position", "leader_epoch", "note"])
    query = query.select_from(groups.outerjoin(offsets, wanted)).where(groups.c.name == name)
    owner, committed = None, {}
    for namespace, log_id, position, leader_epoch, note in connection.execute(query):
        owner = namespace
        if log_id is not None:
            committed[log_id] = Committed(position, leader_epoch, note.decode())
    return owner, committed


def delete(
    connection: sa.Connection, access: Access, name: str, log_ids: Mapping[str, Sequence[int]]
) -> Collection[str]:
    """Takes logs by topic, and returns the topics that it left alone because members read them."""
    in_use = lock_for_deletion(connection, access, name).subscribed_topics()
    if in_use is None:
        raise GroupError(GroupErrorCode.NON_EMPTY_GROUP)
    doomed = [log for topic in log_ids.keys() - in_use for log in log_ids[topic]]
    where = offsets.c.group_name == name, among(connection, offsets.c.log_id, doomed)
    connection.execute(offsets.delete().where(*where))
    return in_use


def expire(connection: sa.Connection) -> int:
    """Deletes what is past its retention or belongs to a dropped stream; counts the offsets.

    An offset's retention runs from its commit or from when its group became empty, whichever is
    later, so a group with members never loses one.
    """
    now = now_ms(connection)
    empty = groups.c.state == GroupState.EMPTY.value
    lapsed = sa.exists().where(
        groups.c.name == offsets.c.group_name,
        empty,
        offsets.c.retention_ms <= now - groups.c.changed_at,
        offsets.c.retention_ms <= now - offsets.c.committed_at,
    )
    dropped = ~sa.exists().where(logs.c.id == offsets.c.log_id, LIVE_LOG)
    key = offsets.c.group_name, offsets.c.log_id
    doomed = sa.select(*key).where(sa.or_(lapsed, dropped)).with_for_update(skip_locked=True)
    count = connection.execute(offsets.delete().where(sa.tuple_(*key).in_(doomed))).rowcount

    unused = ~sa.exists().where(offsets.c.group_name == groups.c.name)
    idle = sa.select(groups.c.name).where(
        empty, groups.c.changed_at <= now - EMPTY_GROUP_MS, unused
    )
    names = connection.execute(idle.limit(10_000).with_for_update(skip_locked=True)).scalars().all()
    # Asked again under the lock: a commit may have landed since the first look.
    connection.execute(groups.delete().where(among(connection, groups.c.name, names), unused))
    return count


def _found_groups(connection: sa.Connection, claims: Sequence[MemberIdentity]) -> None:
    """A consumer that is no member founds its group by committing."""
    if founders := {claim.group: claim for claim in reversed(claims) if claim.generation < 0}:
        known = sa.select(groups.c.name).where(among(connection, groups.c.name, founders))
        for name in sorted(founders.keys() - set(connection.execute(known).scalars())):
            if not is_full(connection, namespace := founders[name].access.namespace):
                create_empty(connection, name, namespace, now_ms(connection))


def _admit_notes(
    connection: sa.Connection, notes: dict[str, dict[int, int]], commit: Commit
) -> bool:
    """`notes` has the sizes of groups' long metadata by log id, as this transaction leaves them."""
    name = commit.claim.group
    sizes = {log_id: len(each.metadata.encode()) for log_id, each in commit.offsets.items()}
    counted = {log_id: size for log_id, size in sizes.items() if size > UNCOUNTED_METADATA_BYTES}
    if not counted:
        return True
    if name not in notes:
        length = sa.func.length(offsets.c.note)
        query = sa.select(offsets.c.log_id, length).where(
            offsets.c.group_name == name, length > UNCOUNTED_METADATA_BYTES
        )
        notes[name] = dict(connection.execute(query).all())
    after = {log_id: size for log_id, size in notes[name].items() if log_id not in sizes} | counted
    if sum(after.values()) > MAX_GROUP_METADATA_BYTES:
        return False
    notes[name] = after
    return True


def _latest_commits(
    connection: sa.Connection, commits: Sequence[Commit]
) -> dict[tuple[str, int], tuple[int, int]]:
    """When each offset that the commits name was last committed, and on which connection."""
    if not commits:
        return {}
    columns = (
        offsets.c.group_name,
        offsets.c.log_id,
        offsets.c.committed_at,
        offsets.c.connection_id,
    )
    query = sa.select(*columns).where(
        among(connection, offsets.c.group_name, {each.claim.group for each in commits}),
        among(connection, offsets.c.log_id, {log for each in commits for log in each.offsets}),
    )
    return {(name, log): (at, via) for name, log, at, via in connection.execute(query)}


def _refuses(
    connection: sa.Connection, standing: GroupHeader, claim: MemberIdentity
) -> GroupErrorCode | None:
    if (refusal := standing.refuses_commit(claim)) or standing.state is not GroupState.DEAD:
        return refusal
    # It was not founded, or was deleted a moment ago; then the client tries again.
    full = is_full(connection, claim.access.namespace)
    return GroupErrorCode.POLICY_VIOLATION if full else GroupErrorCode.NOT_COORDINATOR


def _standings(
    connection: sa.Connection, claims: Sequence[MemberIdentity], lock: bool
) -> dict[str, GroupHeader]:
    standings = {claim.group: GroupHeader(None, GroupState.DEAD, -1, {}) for claim in claims}
    query = sa.select(groups.c.name, groups.c.namespace, groups.c.state, groups.c.generation)
    query = query.where(among(connection, groups.c.name, standings)).order_by(groups.c.name)
    for name, owner, state, generation in connection.execute(
        query.with_for_update() if lock else query
    ):
        standings[name] = GroupHeader(owner, GroupState(state), generation, {})

    ids = {claim.member_id for claim in claims if is_name(claim.member_id)}
    named = among(connection, members.c.id, ids)
    if instances := {c.instance_id for c in claims if c.instance_id and is_name(c.instance_id)}:
        named |= among(connection, members.c.group_name, standings) & among(
            connection, members.c.instance_id, instances
        )
    if ids or instances:
        found = sa.select(members.c.group_name, members.c.id, members.c.instance_id).where(named)
        for name, member_id, instance_id in connection.execute(found):
            if name in standings:
                standings[name].instances[member_id] = instance_id
    return standings


def _hear(connection: sa.Connection, claims: Sequence[MemberIdentity], now: int) -> None:
    """A row that another transaction holds is being heard or removed by it."""
    if claims:
        free = sa.select(members.c.id).where(
            among(connection, members.c.id, {c.member_id for c in claims})
        )
        where = members.c.id.in_(free.with_for_update(skip_locked=True))
        connection.execute(members.update().where(where).values(heard_at=now))

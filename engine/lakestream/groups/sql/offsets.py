"""Stores heartbeats and committed offsets, for many members of many groups in one transaction."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from lakestream.api.logs import LogState
from lakestream.api.overview import GroupState
from lakestream.auth.acl import BoundAccess
from lakestream.groups import offsets as rules
from lakestream.groups.classic import GroupError, GroupErrorCode, GroupType, is_name
from lakestream.groups.configs import GroupConfig
from lakestream.groups.consumer import ConsumerGroup
from lakestream.groups.mixed import AnyGroup
from lakestream.groups.offsets import (
    Commit,
    Committed,
    GroupHeader,
    Heard,
    MemberHeader,
    MemberIdentity,
)
from lakestream.groups.sql import groups as group_rows
from lakestream.groups.sql.groups import configs, groups, members, offsets
from lakestream.metadata.dialect import among, now_ms, put_rows
from lakestream.metadata.dialect import now as database_clock
from lakestream.metadata.log import rows as logs

# A group with neither members nor offsets is kept this long, so that tools still show it.
EMPTY_GROUP_MS = 10 * 60_000
# Commits closer together than this are concurrent, and either may win. No client gives up sooner
# without hanging up.
OVERTAKING_MS = 250

_CONFIGURED_GROUPS = groups.outerjoin(
    configs, (configs.c.namespace == groups.c.namespace) & (configs.c.name == groups.c.name)
)
_HEADER = sa.select(
    *groups.c["name", "namespace", "state", "generation", "type"],
    *configs.c[GroupConfig._fields],
    *members.c["id", "instance_id", "epoch", "is_classic", "digest", "session_timeout_ms"],
)

_Sizes = dict[int, int]  # The bytes of a group's long metadata, by log id.


def heartbeat(
    connection: sa.Connection, identities: Sequence[MemberIdentity]
) -> list[GroupErrorCode | Heard | None]:
    """Records that the members are alive, and returns each one's error code or other result."""
    headers = _headers(connection, identities)
    results, heard = [], set()
    for identity in identities:
        header = headers[identity.group]
        result = header.heartbeat(identity)
        if result is None or (isinstance(result, Heard) and result.digest is not None):
            heard.add(_row_id(header, identity))
            if header.state is GroupState.PREPARING:
                result = GroupErrorCode.REBALANCE_IN_PROGRESS
        results.append(result)
    _record_heartbeats(connection, heard, database_clock(connection))
    return results


class CommitCheck:
    """Locks groups until the transaction ends, and decides who may commit offsets to them.

    It first creates the groups that non-members commit to.
    """

    def __init__(self, connection: sa.Connection, identities: Sequence[MemberIdentity]) -> None:
        _create_missing_groups(connection, identities)
        self.headers = _locked_headers(connection, identities)
        self._connection = connection
        self._loaded: tuple[str, AnyGroup] | None = None  # One at a time, as each may be large.

    def error(
        self, identity: MemberIdentity, log_ids: Collection[int], transactional: bool = False
    ) -> GroupErrorCode | None:
        """Returns why the member may not commit in these logs, or None if it may."""

        def held_since() -> bool:
            if self._loaded is None or self._loaded[0] != identity.group:
                self._loaded = identity.group, group_rows.load(self._connection, identity.group)[0]
            group = self._loaded[1]
            assert isinstance(group, ConsumerGroup)
            return group.members[identity.member_id].has_held_since(identity.generation, log_ids)

        header = self.headers[identity.group]
        error = header.commit_error(identity, transactional, held_since)
        if error or header.state is not GroupState.DEAD:
            return error
        # The group could not be created, or was deleted a moment ago. Then the client retries.
        full = group_rows.is_full(self._connection, identity.access.namespace)
        return GroupErrorCode.POLICY_VIOLATION if full else GroupErrorCode.NOT_COORDINATOR


def commit(connection: sa.Connection, commits: Sequence[Commit]) -> list[GroupErrorCode | None]:
    """Stores the offsets of each commit that is allowed, and returns each one's error code.

    The groups stay locked, so no commit of one generation lands after the next has begun. Within a
    generation, a delayed commit never replaces one that arrived well after it on another
    connection. It gets a code that has its client retry, if that still cares.

    A member that repeats its commit leaves the offsets' rows as they are: while a snapshot is
    held, every version of a row slows its readers. Only the member's `heard_at` then records it,
    so that counts as the time of the commit that a delayed one of the same member would replace.
    """
    check = CommitCheck(connection, [each.identity for each in commits])
    # Ages are read before the clock, so that a pause in between never makes a commit look older.
    ages = [each.age_ms() for each in commits]
    now = now_ms(connection)
    delayed = [each for each, age in zip(commits, ages, strict=True) if age > OVERTAKING_MS]
    latest = _latest_commits(connection, delayed)
    heard_at = _heard_at(connection, check.headers, delayed)
    stored = _stored(connection, [each for each in commits if _is_members_repeat(each)])
    errors, heard, rows = [], set(), {}
    known_sizes: dict[str, _Sizes] = {}
    for each, age in zip(commits, ages, strict=True):
        keys = [(each.identity.group, log_id) for log_id in each.offsets]
        error = check.error(each.identity, each.offsets)
        header = check.headers[each.identity.group]
        row_id = _row_id(header, each.identity)
        last = (latest[key] for key in keys if key in latest)
        repeated_at = heard_at.get(row_id, 0)
        rivals = (max(at, repeated_at) for at, via in last if via != each.connection_id)
        if not error and any(now - at < age - OVERTAKING_MS for at in rivals):
            error = GroupErrorCode.COORDINATOR_LOAD_IN_PROGRESS
        if not error and not _metadata_fits(connection, known_sizes, each):
            error = GroupErrorCode.OFFSET_METADATA_TOO_LARGE
        errors.append(error)
        if not error:
            origin = now, each.retention_ms, each.connection_id
            renews = header.counts_as_heartbeat(each.identity)
            may_skip = renews and each.repeated
            for key, (offset, epoch, metadata) in zip(keys, each.offsets.values(), strict=True):
                latest[key] = now, each.connection_id
                content = (*key, offset, epoch, metadata.encode())
                if key in rows or not may_skip or (*content, *origin[1:]) not in stored:
                    rows[key] = (*content, *origin)
            if renews:
                heard.add(row_id)
    put_rows(connection, offsets, tuple(offsets.c.keys()), list(rows.values()), replace=True)
    _record_heartbeats(connection, heard, now)
    return errors


def fetch_error(connection: sa.Connection, identity: MemberIdentity) -> GroupErrorCode | None:
    return _headers(connection, [identity])[identity.group].fetch_error(identity)


def check_transactional(
    connection: sa.Connection, commit: Commit
) -> tuple[str | None, GroupErrorCode | None]:
    """Locks the group, and returns its namespace and why it refuses a transaction's offsets.

    As in Kafka, a producer need not name a member, and may commit while a rebalance completes.
    """
    check = CommitCheck(connection, [commit.identity])
    error = check.error(commit.identity, commit.offsets, transactional=True)
    if error in (GroupErrorCode.GROUP_ID_NOT_FOUND, GroupErrorCode.STALE_MEMBER_EPOCH):
        error = GroupErrorCode.ILLEGAL_GENERATION  # Producers know neither code.
    if not error and not _metadata_fits(connection, {}, commit):
        error = GroupErrorCode.OFFSET_METADATA_TOO_LARGE
    return check.headers[commit.identity.group].namespace, error


def fetch(
    connection: sa.Connection, name: str, log_ids: Collection[int] | None = None
) -> tuple[str | None, dict[int, Committed]]:
    """Returns the group's namespace, or None if it does not exist, and its offsets by log id."""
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
    connection: sa.Connection, access: BoundAccess, name: str, log_ids: Mapping[str, Sequence[int]]
) -> Collection[str]:
    """Takes log ids by topic. Returns the topics that members consume, which keep their offsets."""
    in_use = group_rows.lock_for_deletion(connection, access, name).subscribed_topics()
    if in_use is None:
        raise GroupError(GroupErrorCode.NON_EMPTY_GROUP)
    doomed = [log for topic in log_ids.keys() - in_use for log in log_ids[topic]]
    where = offsets.c.group_name == name, among(connection, offsets.c.log_id, doomed)
    connection.execute(offsets.delete().where(*where))
    return in_use


def expire(connection: sa.Connection) -> int:
    """Deletes expired offsets, those of dropped streams, and idle groups. Counts the offsets.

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
    named = set(connection.scalars(sa.select(offsets.c.log_id).distinct()))
    live = {log.id for log in logs.load(connection, named).values() if log.state < LogState.RETIRED}
    dropped = among(connection, offsets.c.log_id, named - live)
    key = offsets.c.group_name, offsets.c.log_id
    doomed = sa.select(*key).where(sa.or_(lapsed, dropped)).with_for_update(skip_locked=True)
    count = connection.execute(offsets.delete().where(sa.tuple_(*key).in_(doomed))).rowcount

    unused = ~sa.exists().where(offsets.c.group_name == groups.c.name)
    old = groups.c.changed_at <= now - EMPTY_GROUP_MS
    idle = sa.select(groups.c.name).where(empty, old, unused)
    names = connection.execute(idle.limit(10_000).with_for_update(skip_locked=True)).scalars().all()
    # Asked again under the lock: a commit may have landed since the first look.
    connection.execute(groups.delete().where(among(connection, groups.c.name, names), unused))
    return count


def _create_missing_groups(connection: sa.Connection, identities: Sequence[MemberIdentity]) -> None:
    """Creates the groups that non-members commit to. A member's group exists already."""
    if creators := {each.group: each for each in reversed(identities) if each.generation < 0}:
        known = sa.select(groups.c.name).where(among(connection, groups.c.name, creators))
        for name in sorted(creators.keys() - set(connection.execute(known).scalars())):
            if not group_rows.is_full(connection, namespace := creators[name].access.namespace):
                group_rows.create_empty(connection, name, namespace, now_ms(connection))


def _metadata_fits(connection: sa.Connection, known: dict[str, _Sizes], commit: Commit) -> bool:
    """Whether the group's metadata stays in bounds. `known` spans the transaction."""
    name, free = commit.identity.group, rules.UNCOUNTED_METADATA_BYTES
    sizes = {log_id: len(each.metadata.encode()) for log_id, each in commit.offsets.items()}
    if all(size <= free for size in sizes.values()):
        return True
    if name not in known:
        length = sa.func.length(offsets.c.note)
        query = sa.select(offsets.c.log_id, length).where(offsets.c.group_name == name)
        known[name] = dict(connection.execute(query.where(length > free)).all())
    after = {log_id: size for log_id, size in (known[name] | sizes).items() if size > free}
    if sum(after.values()) > rules.MAX_GROUP_METADATA_BYTES:
        return False
    known[name] = after
    return True


def _latest_commits(
    connection: sa.Connection, commits: Sequence[Commit]
) -> dict[tuple[str, int], tuple[int, int]]:
    """Reads when each offset that the commits name was last committed, and on which connection."""
    if not commits:
        return {}
    columns = offsets.c["group_name", "log_id", "committed_at", "connection_id"]
    query = sa.select(*columns).where(_named_by(connection, commits))
    return {(name, log): (at, via) for name, log, at, via in connection.execute(query)}


def _heard_at(
    connection: sa.Connection, headers: Mapping[str, GroupHeader], commits: Sequence[Commit]
) -> dict[str, int]:
    """Reads when the members that sent the commits were last heard from, by their rows' ids."""
    senders = (each.identity for each in commits if is_name(each.identity.member_id))
    ids = {_row_id(headers[identity.group], identity) for identity in senders}
    if not ids:
        return {}
    query = sa.select(members.c.id, members.c.heard_at).where(among(connection, members.c.id, ids))
    return dict(connection.execute(query).all())


def _is_members_repeat(commit: Commit) -> bool:
    """The retention of a member's offsets runs from when its group empties, not from the commit."""
    return commit.repeated and commit.identity.generation >= 0


def _stored(connection: sa.Connection, commits: Sequence[Commit]) -> set[tuple[Any, ...]]:
    """Reads the rows that the commits name, less their times. It leaves out long metadata."""
    if not commits:
        return set()
    query = sa.select(*(column for column in offsets.c if column is not offsets.c.committed_at))
    short = sa.func.length(offsets.c.note) <= rules.UNCOUNTED_METADATA_BYTES
    return set(map(tuple, connection.execute(query.where(_named_by(connection, commits), short))))


def _named_by(connection: sa.Connection, commits: Sequence[Commit]) -> sa.ColumnElement[bool]:
    names = {each.identity.group for each in commits}
    log_ids = {log_id for each in commits for log_id in each.offsets}
    in_groups = among(connection, offsets.c.group_name, names)
    return in_groups & among(connection, offsets.c.log_id, log_ids)


def _row_id(header: GroupHeader, identity: MemberIdentity) -> str:
    return group_rows.id_prefix(identity.group, header.type) + identity.member_id


def _headers(
    connection: sa.Connection, identities: Sequence[MemberIdentity]
) -> dict[str, GroupHeader]:
    headers = {each.group: GroupHeader() for each in identities}
    valid = [identity for identity in identities if is_name(identity.member_id)]
    ids = {group_rows.id_prefix(i.group, kind) + i.member_id for i in valid for kind in GroupType}
    named = among(connection, members.c.id, ids)
    if instances := {i.instance_id for i in identities if i.instance_id and is_name(i.instance_id)}:
        named |= among(connection, members.c.instance_id, instances)
    tables = _CONFIGURED_GROUPS.outerjoin(members, (members.c.group_name == groups.c.name) & named)
    query = _HEADER.select_from(tables).where(among(connection, groups.c.name, headers))
    for row in connection.execute(query):
        name, owner, state, generation, kind, session, interval, row_id, *member = row
        header = headers[name]
        header.namespace, header.state, header.generation = owner, GroupState(state), generation
        header.type, header.config = GroupType(kind), GroupConfig(session, interval)
        if row_id is not None:
            if header.type is GroupType.CLASSIC:
                member = [member[0], generation]
            member_id = row_id.removeprefix(group_rows.id_prefix(name, header.type))
            header.members[member_id] = MemberHeader(*member)
    return headers


def _locked_headers(
    connection: sa.Connection, identities: Sequence[MemberIdentity]
) -> dict[str, GroupHeader]:
    """Locks first: a statement that waited for a lock would see the members as they were before."""
    names = {each.group for each in identities}
    query = sa.select(groups.c.name).where(among(connection, groups.c.name, names))
    locked = set(connection.scalars(query.order_by(groups.c.name).with_for_update()))
    # A group that was created in between is not locked, so it counts as missing.
    missing = {name: GroupHeader() for name in names - locked}
    return _headers(connection, identities) | missing


def _record_heartbeats(
    connection: sa.Connection, ids: Collection[str], now: int | sa.ColumnElement[int]
) -> None:
    """Skips a locked row: the transaction that holds it is updating or removing that member."""
    if ids:
        free = sa.select(members.c.id).where(among(connection, members.c.id, ids))
        where = members.c.id.in_(free.with_for_update(skip_locked=True))
        connection.execute(members.update().where(where).values(heard_at=now))

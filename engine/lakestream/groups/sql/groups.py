"""Stores consumer groups in the metadata store.

A group is one row, changed only under its lock, that holds its whole state as a document. The
other columns and the rows of `group_members` repeat the little that heartbeats, commits and the
search for due deadlines need, so that those seldom read the document.

Groups are locked in name order and their other rows are written under that lock. The two writers
that hold no such lock, heartbeats and expiry, skip locked rows and so never wait.
"""

import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from lakestream.api.logs import LogState
from lakestream.api.overview import GroupState, GroupSummary
from lakestream.auth.acl import BoundAccess
from lakestream.groups import classic, mixed
from lakestream.groups.classic import Group, GroupError, GroupErrorCode, GroupListing, GroupType
from lakestream.groups.configs import GroupConfig
from lakestream.groups.consumer import ConsumerGroup
from lakestream.groups.mixed import AnyGroup
from lakestream.metadata import primary_keys, schema
from lakestream.metadata.dialect import among, insert, now_ms, put_rows
from lakestream.metadata.schema import SCHEMA

# A broker records the time this often while any group has members. A longer silence was an outage
# of the store or of all brokers, in which no member could be heard.
TICK_MS = 1_000
OUTAGE_MS = 3_000
_DUE_AT_ONCE = 100

groups = sa.Table(
    "groups",
    SCHEMA,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("namespace", sa.Text, nullable=False, index=True),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("protocol_type", sa.Text, nullable=False),
    sa.Column("generation", sa.Integer, nullable=False),
    sa.Column("revision", sa.BigInteger, nullable=False),  # Random, so that none is reused.
    sa.Column("changed_at", sa.BigInteger, nullable=False),
    sa.Column("due_at", sa.BigInteger, index=True),
    sa.Column("document", sa.LargeBinary, nullable=False),
    sa.Column("type", sa.Text, nullable=False, server_default=GroupType.CLASSIC.value),
)
members = sa.Table(
    "group_members",
    SCHEMA,
    sa.Column("id", sa.Text, primary_key=True),  # The member id, after its `id_prefix`.
    sa.Column("group_name", sa.Text, nullable=False, index=True),
    sa.Column("instance_id", sa.Text),
    sa.Column("session_timeout_ms", sa.Integer),  # Null while the member is parked.
    sa.Column("heard_at", sa.BigInteger, nullable=False),  # Unindexed, so updates stay in place.
    # Null in a classic group.
    sa.Column("epoch", sa.Integer),
    sa.Column("is_classic", sa.Boolean),
    sa.Column("digest", sa.BigInteger),
)
offsets = sa.Table(
    "group_offsets",
    SCHEMA,
    sa.Column("group_name", sa.Text, primary_key=True),
    sa.Column("log_id", sa.BigInteger, primary_key=True),
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("leader_epoch", sa.Integer, nullable=False),
    sa.Column("note", sa.LargeBinary, nullable=False),  # Kafka's offset metadata.
    sa.Column("committed_at", sa.BigInteger, nullable=False),
    sa.Column("retention_ms", sa.BigInteger, nullable=False),
    sa.Column("connection_id", sa.BigInteger, nullable=False),
)
configs = sa.Table(
    "group_configs",
    SCHEMA,
    sa.Column("namespace", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("session_timeout_ms", sa.Integer),
    sa.Column("heartbeat_interval_ms", sa.Integer),
)
clock = sa.Table(
    "group_clock",
    SCHEMA,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("ticked_at", sa.BigInteger, nullable=False),
    sa.Column("resumed_at", sa.BigInteger, nullable=False),
)

# Changes a group, given the time, or raises `GroupError`. It may be run again on a newer state.
# If it converts the group to the other type, it returns the new one.
Step = Callable[[AnyGroup, int], AnyGroup | None]

_CLOCK = sa.select(
    sa.select(members.c.id).exists(),
    sa.func.max(clock.c.ticked_at),
    sa.func.max(clock.c.resumed_at),
)
_DECODERS: dict[str, Callable[[bytes], AnyGroup]] = {
    GroupType.CLASSIC: msgspec.msgpack.Decoder(Group).decode,
    GroupType.CONSUMER: msgspec.msgpack.Decoder(ConsumerGroup).decode,
}


class Change(NamedTuple):
    """What one transaction did to a group."""

    group: AnyGroup
    revision: int | None
    errors: list[GroupError | None]  # One for each step.
    expelled: Sequence[str] = ()
    rebalances: int = 0
    converted_to: GroupType | None = None  # Set if it changed its type while it had members.


class Poll(NamedTuple):
    """What a coordinator needs to know to wake its groups."""

    revisions: dict[str, int]
    due: list[str]
    tick_due: bool  # Some group of the cluster has members, and no broker has ticked lately.


def type_of(group: AnyGroup) -> GroupType:
    return GroupType.CLASSIC if isinstance(group, Group) else GroupType.CONSUMER


def id_prefix(name: str, kind: GroupType) -> str:
    """Makes member ids unique in the cluster. In the consumer protocol, clients choose them."""
    return f"{len(name)}:{name}:" if kind is GroupType.CONSUMER else ""


def load(connection: sa.Connection, name: str, lock: bool = False) -> tuple[AnyGroup, int | None]:
    """Returns a group and its revision, or a dead group and None if there is no such group."""
    query = sa.select(*groups.c["type", "document", "revision"]).where(groups.c.name == name)
    row = connection.execute(query.with_for_update() if lock else query).first()
    return (_DECODERS[row.type](row.document), row.revision) if row else (Group(), None)


def load_config(connection: sa.Connection, namespace: str, name: str) -> GroupConfig:
    query = sa.select(*configs.c[GroupConfig._fields]).filter_by(namespace=namespace, name=name)
    return GroupConfig(*connection.execute(query).first() or ())


def change(connection: sa.Connection, name: str, steps: Sequence[Step], advance: bool) -> Change:
    """Takes the steps in order, and then, if asked, acts on the group's deadlines."""
    while True:
        group, revision = load(connection, name, lock=True)
        now = now_ms(connection)
        document, generation, kind = msgspec.msgpack.encode(group), group.generation, type_of(group)
        before = _member_rows(name, group)
        errors: list[GroupError | None] = []
        for step in steps:
            try:
                group = step(group, now) or group
                errors.append(None)
            except GroupError as error:
                errors.append(error.with_traceback(None))
        if isinstance(group, ConsumerGroup) and group.reports:
            group.set_timing(load_config(connection, group.namespace, name).timing)
        expelled = []
        if advance and group.state is not GroupState.DEAD:
            query = sa.select(members.c.id, members.c.heard_at).where(members.c.group_name == name)
            prefix = id_prefix(name, kind)
            heartbeats = {i.removeprefix(prefix): at for i, at in connection.execute(query)}
            expelled = group.advance(now, heartbeats, _read_clock(connection, now)[0])
        group = mixed.settled(group, now)
        if msgspec.msgpack.encode(group) == document:
            return Change(group, revision, errors)
        row = _row(group, now)
        if revision is not None:
            connection.execute(groups.update().where(groups.c.name == name), row)
        elif is_full(connection, group.namespace):
            why = f"a namespace has at most {classic.MAX_GROUPS_OF_NAMESPACE} groups"
            refusals = [e or GroupError(GroupErrorCode.POLICY_VIOLATION, why) for e in errors]
            return Change(Group(), None, [*refusals])
        elif not _create(connection, name, row):
            continue  # Another broker has just created it.
        after = _member_rows(name, group)
        if gone := {each[0] for each in before} - {each[0] for each in after}:
            connection.execute(members.delete().where(among(connection, members.c.id, gone)))
        put_rows(connection, members, tuple(members.c.keys()), list(after - before), replace=True)
        rebalances = group.generation - generation
        if isinstance(group, ConsumerGroup):
            rebalances = int(rebalances != 0)  # It assigns once, however many epochs have passed.
        converted_to = type_of(group) if before and type_of(group) is not kind else None
        return Change(group, row["revision"], errors, expelled, rebalances, converted_to)


def create_empty(connection: sa.Connection, name: str, namespace: str, now: int) -> None:
    _create(connection, name, _row(Group(namespace, GroupState.EMPTY), now))


def is_full(connection: sa.Connection, namespace: str) -> bool:
    query = sa.select(sa.func.count()).where(groups.c.namespace == namespace)
    return connection.execute(query).scalar_one() >= classic.MAX_GROUPS_OF_NAMESPACE


def lock_for_deletion(connection: sa.Connection, access: BoundAccess, name: str) -> AnyGroup:
    group, revision = load(connection, name, lock=True)
    if revision is None:
        raise GroupError(GroupErrorCode.GROUP_ID_NOT_FOUND)
    classic.authorize(access, name, group.namespace)
    return group


def delete(connection: sa.Connection, access: BoundAccess, name: str) -> None:
    if lock_for_deletion(connection, access, name).state is not GroupState.EMPTY:
        raise GroupError(GroupErrorCode.NON_EMPTY_GROUP)
    connection.execute(offsets.delete().where(offsets.c.group_name == name))
    connection.execute(groups.delete().where(groups.c.name == name))


def poll(connection: sa.Connection, watched: Sequence[str]) -> Poll:
    """Reads the revisions of the watched groups, and the groups that have a deadline due."""
    now = now_ms(connection)
    resumed_at, tick_due = _read_clock(connection, now)
    timeout = members.c.session_timeout_ms
    timed_out = sa.and_(timeout <= now - members.c.heard_at, timeout <= now - resumed_at)
    silent = sa.select(members.c.group_name).where(timed_out)
    late = sa.select(groups.c.name).where(groups.c.due_at <= now)
    due = connection.execute(sa.union(late, silent).limit(_DUE_AT_ONCE)).scalars().all()
    named = among(connection, groups.c.name, watched)
    query = sa.select(groups.c.name, groups.c.revision).where(named)
    revisions = dict(connection.execute(query).all()) if watched else {}
    return Poll(revisions, list(due), tick_due)


def tick(connection: sa.Connection) -> None:
    """Records that a broker can reach the store, and whether this ends an outage."""
    now = now_ms(connection)
    after_outage = sa.case((clock.c.ticked_at < now - OUTAGE_MS, now), else_=clock.c.resumed_at)
    connection.execute(
        insert(connection, clock)
        .values(id=1, ticked_at=now, resumed_at=now)
        .on_conflict_do_update(
            index_elements=[clock.c.id], set_={"ticked_at": now, "resumed_at": after_outage}
        )
    )


def list_page(
    connection: sa.Connection, namespace: str | None, after: str, limit: int
) -> list[GroupListing]:
    """Reads a page of the namespace's groups, or of all groups, in name order."""
    query = sa.select(*groups.c[GroupListing._fields]).where(groups.c.name > after)
    if namespace is not None:
        query = query.where(groups.c.namespace == namespace)
    rows = connection.execute(query.order_by(groups.c.name).limit(limit))
    return [
        GroupListing(name, owner, GroupState(state), *rest) for name, owner, state, *rest in rows
    ]


def count_by_state(connection: sa.Connection) -> dict[GroupState, int]:
    query = sa.select(groups.c.state, sa.func.count()).group_by(groups.c.state)
    return {GroupState(state): count for state, count in connection.execute(query)}


def summaries(connection: sa.Connection, furthest_behind: int | None = None) -> list[GroupSummary]:
    """Reads groups' member counts and lag: of all by name, or of that many furthest behind."""
    counts = (
        sa.select(members.c.group_name, sa.func.count().label("members"))
        .group_by(members.c.group_name)
        .subquery()
    )
    every_log = primary_keys.every_row(connection, schema.logs)
    live = sa.select(*every_log.c["id", "start_offset", "end_offset"])
    live = live.where(every_log.c.state < int(LogState.RETIRED))
    # Or each offset might look its log up, and visit every old version of that row.
    logs = live.cte().prefix_with("MATERIALIZED", dialect="postgresql")
    position = offsets.c.position
    behind = sa.case(
        (position < 0, 0),
        (position >= logs.c.end_offset, 0),
        (position < logs.c.start_offset, logs.c.end_offset - logs.c.start_offset),
        else_=logs.c.end_offset - position,
    )
    lags = (
        sa.select(offsets.c.group_name, sa.func.sum(behind).label("lag"))
        .join(logs, logs.c.id == offsets.c.log_id)
        .group_by(offsets.c.group_name)
        .subquery()
    )
    size, lag = sa.func.coalesce(counts.c.members, 0), sa.func.coalesce(lags.c.lag, 0)
    query = (
        sa.select(*groups.c[GroupListing._fields], size.label("size"), lag.label("lag"))
        .outerjoin_from(groups, counts, counts.c.group_name == groups.c.name)
        .outerjoin(lags, lags.c.group_name == groups.c.name)
    )
    if furthest_behind is not None:
        query = query.order_by(lag.desc(), size.desc()).limit(furthest_behind)
    rows = connection.execute(query.order_by(groups.c.name))
    return [
        GroupSummary(r.name, r.namespace, GroupState(r.state), r.protocol_type, r.size, int(r.lag))
        for r in rows
    ]


def _read_clock(connection: sa.Connection, now: int) -> tuple[int, bool]:
    """Returns when the last outage ended (now, if nobody has ticked since), and whether to tick."""
    has_members, ticked_at, resumed_at = connection.execute(_CLOCK).one()
    silence = math.inf if ticked_at is None else now - ticked_at
    tick_due = bool(has_members) and abs(silence) >= TICK_MS  # The clock may have been set back.
    return resumed_at if silence <= OUTAGE_MS else now, tick_due


def _row(group: AnyGroup, now: int) -> dict[str, Any]:
    return {
        "namespace": group.namespace,
        "type": type_of(group).value,
        "state": group.state.value,
        "protocol_type": group.protocol_type,
        "generation": group.generation,
        "revision": secrets.randbits(63),
        "changed_at": now,
        "due_at": group.due_at(),
        "document": msgspec.msgpack.encode(group),
    }


def _create(connection: sa.Connection, name: str, row: dict[str, Any]) -> bool:
    statement = insert(connection, groups).values(name=name, **row).on_conflict_do_nothing()
    return connection.execute(statement.returning(groups.c.name)).first() is not None


def _member_rows(name: str, group: AnyGroup) -> set[tuple[Any, ...]]:
    """Gives the columns of `members`. A row that changes overwrites the last heartbeat's time."""
    rows: set[tuple[Any, ...]] = set()
    if isinstance(group, Group):
        for member_id, each in group.members.items():
            timeout = None if each.parked else each.session_timeout_ms
            rows.add((member_id, name, each.instance_id, timeout, each.heard_at, None, None, None))
        return rows
    prefix = id_prefix(name, GroupType.CONSUMER)
    for member_id, m in group.members.items():
        progress = m.heard_at, m.epoch, m.is_classic, m.digest
        rows.add((prefix + member_id, name, m.instance_id, m.session_timeout_ms, *progress))
    return rows

"""Stages the offsets of open transactions, and makes them a group's own at the commit."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.transactions import Transaction
from lakestream.groups.classic import GroupErrorCode
from lakestream.groups.offsets import (
    MAX_GROUP_METADATA_BYTES,
    RETENTION_MS,
    UNCOUNTED_METADATA_BYTES,
    Commit,
    Committed,
)
from lakestream.groups.sql import groups as group_rows
from lakestream.groups.sql import offsets as group_offsets
from lakestream.groups.sql.groups import groups, offsets
from lakestream.metadata.dialect import among, put_rows
from lakestream.metadata.schema import SCHEMA

staged = sa.Table(
    "staged_offsets",
    SCHEMA,
    sa.Column("group_name", sa.Text, primary_key=True),
    sa.Column("producer_id", sa.BigInteger, primary_key=True),
    # The transaction's. With it, a lookup passes over the old rows that a held snapshot keeps.
    sa.Column("started_at", sa.BigInteger, primary_key=True),
    sa.Column("log_id", sa.BigInteger, primary_key=True),
    sa.Column("namespace", sa.Text, nullable=False),  # The group's.
    sa.Column("position", sa.BigInteger, nullable=False),
    sa.Column("leader_epoch", sa.Integer, nullable=False),
    sa.Column("note", sa.LargeBinary, nullable=False),
)


class StableOffsets(NamedTuple):
    """A group's offsets as of one moment."""

    owner: str | None  # The group's namespace, or None if there is no such group.
    committed: dict[int, Committed]
    unstable: set[int]  # The logs in which an open transaction has staged another.


def stage(
    connection: sa.Connection, transaction: Transaction, commit: Commit
) -> GroupErrorCode | None:
    """Stages the offsets, if the group takes them from that member. The group stays locked."""
    owner, error = group_offsets.check_transactional(connection, commit)
    if error is None and not _metadata_fits(connection, transaction.written_by, commit):
        error = GroupErrorCode.OFFSET_METADATA_TOO_LARGE
    if error is None:
        key = commit.identity.group, transaction.written_by, transaction.started_at
        rows = [
            (*key, log_id, owner, offset, epoch, metadata.encode())
            for log_id, (offset, epoch, metadata) in commit.offsets.items()
        ]
        put_rows(connection, staged, tuple(staged.c.keys()), rows, replace=True)
    return error


def promote(connection: sa.Connection, transaction: Transaction, now: int) -> None:
    """Commits the staged offsets. A group that has expired or was deleted meanwhile comes back."""
    for name in sorted(transaction.groups):
        own = staged.c.group_name == name, _staged_by(transaction)
        rows = connection.execute(staged.delete().where(*own).returning(staged)).all()
        if rows:
            owner = _lock_group(connection, name, rows[0].namespace, now)
            promoted = [
                (name, row.log_id, row.position, row.leader_epoch, row.note, now, RETENTION_MS, 0)
                for row in rows
                if row.namespace == owner
            ]
            put_rows(connection, offsets, tuple(offsets.c.keys()), promoted, replace=True)


def discard(connection: sa.Connection, transaction: Transaction) -> None:
    if transaction.groups:
        in_groups = among(connection, staged.c.group_name, transaction.groups)
        connection.execute(staged.delete().where(in_groups, _staged_by(transaction)))


def fetch(connection: sa.Connection, name: str, log_ids: Collection[int] | None) -> StableOffsets:
    """Reads the committed and the staged offsets in one statement, so a commit is in either."""
    wanted = offsets.c.group_name == groups.c.name
    if log_ids is not None:
        wanted &= among(connection, offsets.c.log_id, log_ids)
    columns = groups.c.namespace, *offsets.c["log_id", "position", "leader_epoch", "note"]
    own = sa.select(*columns).outerjoin_from(groups, offsets, wanted).where(groups.c.name == name)
    pending = sa.select(staged.c.namespace, staged.c.log_id, sa.null(), sa.null(), sa.null())
    both: sa.Executable = sa.union_all(own, pending.where(staged.c.group_name == name))
    owner, committed, staged_in = None, {}, set()
    for namespace, log_id, position, leader_epoch, note in connection.execute(both):
        if log_id is not None and position is None:
            staged_in.add((namespace, log_id))
            continue
        owner = namespace
        if log_id is not None:
            committed[log_id] = Committed(position, leader_epoch, note.decode())
    return StableOffsets(owner, committed, {log for of, log in staged_in if owner in (None, of)})


def _staged_by(transaction: Transaction) -> sa.ColumnElement[bool]:
    by_producer = staged.c.producer_id == transaction.written_by
    return by_producer & (staged.c.started_at == transaction.started_at)


def _metadata_fits(connection: sa.Connection, producer_id: int, commit: Commit) -> bool:
    """Whether all that is staged for the group stays within the bound on its own metadata."""
    sizes = (len(each.metadata.encode()) for each in commit.offsets.values())
    if not (added := sum(size for size in sizes if size > UNCOUNTED_METADATA_BYTES)):
        return True
    length = sa.func.length(staged.c.note)
    replaced = (staged.c.producer_id == producer_id) & among(
        connection, staged.c.log_id, commit.offsets
    )
    counted = staged.c.group_name == commit.identity.group, length > UNCOUNTED_METADATA_BYTES
    total = connection.scalar(sa.select(sa.func.sum(length)).where(*counted, ~replaced))
    return int(total or 0) + added <= MAX_GROUP_METADATA_BYTES


def _lock_group(connection: sa.Connection, name: str, namespace: str, now: int) -> str:
    """Returns the namespace that owns the group."""
    query = sa.select(groups.c.namespace).where(groups.c.name == name).with_for_update()
    while (owner := connection.scalar(query)) is None:
        group_rows.create_empty(connection, name, namespace, now)
    return str(owner)

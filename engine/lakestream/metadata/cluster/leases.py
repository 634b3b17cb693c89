"""Gives work to one worker at a time. The transaction that publishes the work checks its lease."""

import uuid
from collections.abc import Collection, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import LeaseLost
from lakestream.metadata import dialect
from lakestream.metadata.schema import leases


class Lease(NamedTuple):
    """One claim of a name. A token is never issued twice, so a later claim invalidates this one."""

    name: str
    token: str


def claim(
    connection: sa.Connection, names: Sequence[str], limit: int, duration_ms: int
) -> list[Lease]:
    """Claims the first `limit` names that are free."""
    now = dialect.now_ms(connection)
    held = sa.select(leases.c.name).where(dialect.among(connection, leases.c.name, names))
    taken = set(connection.scalars(held.where(leases.c.expires > now)))
    free = [name for name in names if name not in taken][:limit]
    if not free:
        return []
    values = {"token": uuid.uuid4().hex, "expires": now + duration_ms}
    statement = (
        dialect.insert(connection, leases)
        .values([{"name": name} | values for name in sorted(free)])
        .on_conflict_do_update(index_elements=["name"], set_=values, where=leases.c.expires <= now)
    )
    claimed = connection.execute(statement.returning(leases.c.name, leases.c.token))
    return [Lease(name, token) for name, token in claimed]


def renew(connection: sa.Connection, tokens: Collection[str], duration_ms: int) -> None:
    statement = leases.update().where(dialect.among(connection, leases.c.token, tokens))
    connection.execute(statement.values(expires=dialect.now(connection) + duration_ms))


def release(connection: sa.Connection, tokens: Collection[str]) -> None:
    connection.execute(leases.delete().where(dialect.among(connection, leases.c.token, tokens)))


def check(connection: sa.Connection, *held: Lease) -> None:
    """Raises `LeaseLost`, or keeps the leases from changing hands until the transaction ends."""
    named = dialect.among(connection, leases.c.name, [lease.name for lease in held])
    query = sa.select(leases.c.name, leases.c.token).where(named).order_by(leases.c.name)
    current = set(map(Lease._make, connection.execute(query.with_for_update(read=True))))
    if lost := set(held) - current:
        raise LeaseLost(f"another worker has taken over {min(lost).name}")

"""Whose processes run on these stores: leases that all of the owner's processes renew."""

from typing import NamedTuple

import sqlalchemy as sa

from lakestream.metadata import dialect
from lakestream.metadata.schema import leases

# It holds the owner's name. The lease `owner/NAME` holds the uid of the one that has that name.
LEASE = "owner"


class Tenure(NamedTuple):
    owner: str
    renewed: int  # By the database's clock.


def uid_lease(name: str) -> str:
    return f"{LEASE}/{name}"


def claim(
    connection: sa.Connection, owner: str, abandoned: Tenure | None, lease: str = LEASE
) -> Tenure:
    """Renews the owner's lease, or takes a free or `abandoned` one. Returns who has it now."""
    available = leases.c.token == owner
    if abandoned:
        available |= (leases.c.token == abandoned.owner) & (leases.c.expires == abandoned.renewed)
    terms = {"token": owner, "expires": dialect.now(connection)}
    statement = dialect.insert(connection, leases).values(name=lease, **terms)
    connection.execute(
        statement.on_conflict_do_update(index_elements=["name"], set_=terms, where=available)
    )
    current = sa.select(leases.c.token, leases.c.expires).where(leases.c.name == lease)
    return Tenure(*connection.execute(current).one())


def holder(connection: sa.Connection) -> str | None:
    """The name of the stores' owner, whether or not it runs."""
    name: str | None = connection.scalar(sa.select(leases.c.token).where(leases.c.name == LEASE))
    return name

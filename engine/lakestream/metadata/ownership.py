"""Whose processes run on these stores: one lease, which all of them renew."""

from typing import NamedTuple

import sqlalchemy as sa

from lakestream.metadata import dialect
from lakestream.metadata.tables import leases

LEASE = "owner"


class Tenure(NamedTuple):
    owner: str
    renewed: int  # By the database's clock.


def claim(connection: sa.Connection, owner: str, abandoned: Tenure | None) -> Tenure:
    """Renews the owner's lease, or takes a free or `abandoned` one. Returns who has it now."""
    available = leases.c.token == owner
    if abandoned:
        available |= (leases.c.token == abandoned.owner) & (leases.c.expires == abandoned.renewed)
    terms = {"token": owner, "expires": dialect.now(connection)}
    statement = dialect.insert(connection, leases).values(name=LEASE, **terms)
    connection.execute(
        statement.on_conflict_do_update(index_elements=["name"], set_=terms, where=available)
    )
    current = sa.select(leases.c.token, leases.c.expires).where(leases.c.name == LEASE)
    return Tenure(*connection.execute(current).one())

"""Records which LakestreamCluster owns the stores, in leases that all of its processes renew."""

from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import MustStop
from lakestream.metadata import dialect
from lakestream.metadata.schema import leases

# This lease's token is the owner's name. That of the lease `owner/NAME` is the owner's uid.
LEASE = "owner"


class StoresInUse(MustStop):
    """The stores belong to another owner."""


class Tenure(NamedTuple):
    """Who holds an owner's lease, and when it was last renewed."""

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
    values = {"token": owner, "expires": dialect.now(connection)}
    statement = dialect.insert(connection, leases).values(name=lease, **values)
    connection.execute(
        statement.on_conflict_do_update(index_elements=["name"], set_=values, where=available)
    )
    current = sa.select(leases.c.token, leases.c.expires).where(leases.c.name == lease)
    return Tenure(*connection.execute(current).one())


def renew(connection: sa.Connection, tokens: Mapping[str, str]) -> None:
    """Renews each lease with its token, or raises `StoresInUse` if one has changed hands."""
    for lease, token in tokens.items():
        if (current := claim(connection, token, None, lease).owner) != token:
            raise StoresInUse(f"{in_use(lease, current)}, which has taken them over")


def in_use(lease: str, token: str) -> str:
    name = lease.removeprefix(uid_lease(""))
    who = token if lease == LEASE else f"another {name} (uid {token})"
    return f"these stores are in use by {who}"


def holder(connection: sa.Connection) -> str | None:
    """The name of the stores' owner, whether or not it runs."""
    name: str | None = connection.scalar(sa.select(leases.c.token).where(leases.c.name == LEASE))
    return name

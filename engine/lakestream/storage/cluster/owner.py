"""Keeps a second LakestreamCluster off a pair of stores.

Its brokers would take the first one's ids, its GC would go by another grace period, and its
resources would withdraw the first one's. So the stores pass only to an owner of the same name, or
to one that names its predecessor. Either takes over only after it has itself watched the lease go
unrenewed, so an outage of the database hands nothing over.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import sqlalchemy as sa

from lakestream.api.errors import MustStop, StoreUnavailable
from lakestream.api.owners import StoresOwner, cluster_of
from lakestream.metadata.cluster import owner as ownership
from lakestream.metadata.cluster.owner import LEASE, Tenure
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.tasks import repeat, running

_REMEDY = "give this one a database and a storage prefix of its own"


class StoresInUse(MustStop):
    """The stores belong to another owner."""


@contextlib.asynccontextmanager
async def owning(
    metadata: MetadataStore,
    owner: StoresOwner,
    on_wait: Callable[[str], None],
    *,
    interval: float = 2,
    patience: int = 15,
) -> AsyncIterator[None]:
    """Holds the stores for `owner`, and stops the engine if another takes them over.

    It waits for a predecessor until `patience` looks in a row find its lease unrenewed, and tells
    `on_wait` why. It raises `StoresInUse` for the stores of anybody else.
    """
    tokens = {LEASE: owner.name}
    if owner.uid:
        tokens[ownership.uid_lease(owner.name)] = owner.uid

    def in_use(lease: str, holder: str) -> str:
        who = holder if lease == LEASE else f"another {owner.name} (uid {holder})"
        return f"these stores are in use by {who}"

    async def acquire(lease: str, token: str) -> None:
        last: Tenure | None = None
        silent = 0
        while True:
            abandoned = last if silent >= patience else None
            try:
                seen = await metadata.write(
                    ownership.claim, token, abandoned, lease, watermark=False
                )
            except StoreUnavailable as error:
                last = None  # The holder may have been unable to renew.
                on_wait(str(error))
            else:
                if seen.owner == token:
                    return
                if lease == LEASE and not owner.may_succeed(seen.owner):
                    raise StoresInUse(
                        f"{in_use(lease, seen.owner)}: {_REMEDY} or, to replace that cluster, "
                        f"delete it and set spec.takeOverFrom: {cluster_of(seen.owner)}"
                    )
                last, silent = seen, silent + 1 if seen == last else 0
                on_wait(
                    f"{in_use(lease, seen.owner)}; this one starts when none of its processes "
                    f"has run for {interval * patience:g} s. If both are to run, {_REMEDY}"
                )
            await asyncio.sleep(interval)

    def renew(connection: sa.Connection) -> None:
        for lease, token in tokens.items():
            if (holder := ownership.claim(connection, token, None, lease).owner) != token:
                raise StoresInUse(f"{in_use(lease, holder)}, which has taken them over")

    for lease, token in tokens.items():
        await acquire(lease, token)
    await metadata.write(
        renew, watermark=False
    )  # The first may have changed hands during a wait for the second.
    async with running(
        repeat(
            "renewing the stores' lease", interval, lambda: metadata.write(renew, watermark=False)
        )
    ):
        yield

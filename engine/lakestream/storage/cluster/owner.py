"""Keeps a second LakestreamCluster off a pair of stores.

Its brokers would take the first one's ids, its GC would go by another grace period, and its
resources would withdraw the first one's. So the stores pass only to an owner of the same name, or
to one that names its predecessor. Either takes over only after it has itself watched the lease go
unrenewed, so an outage of the database hands nothing over.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial

from lakestream.api.errors import StoreUnavailable
from lakestream.api.owners import StoresOwner, cluster_of
from lakestream.metadata.cluster import owner as sql
from lakestream.metadata.cluster.owner import LEASE, StoresInUse, Tenure, in_use
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.tasks import repeat, running

_REMEDY = "give this one a database and a storage prefix of its own"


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

    It waits for a predecessor until `patience` polls in a row find its lease unrenewed, and tells
    `on_wait` why. It raises `StoresInUse` for the stores of anybody else.
    """
    tokens = {LEASE: owner.name}
    if owner.uid:
        tokens[sql.uid_lease(owner.name)] = owner.uid

    async def acquire(lease: str, token: str) -> None:
        last: Tenure | None = None
        silent = 0
        while True:
            abandoned = last if silent >= patience else None
            try:
                seen = await metadata.write(sql.claim, token, abandoned, lease, watermark=False)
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

    for lease, token in tokens.items():
        await acquire(lease, token)
    renew_all = partial(metadata.write, sql.renew, tokens, watermark=False)
    await renew_all()  # The first lease may have changed hands during a wait for the second.
    async with running(repeat("renewing the stores' lease", interval, renew_all)):
        yield

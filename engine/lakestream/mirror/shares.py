"""Spreads a mirror's work over the processes that run it.

Each process holds a numbered seat. Its rank among the seats that are taken says which shards of the
logs it claims, and the first also leads. Only the leases make that safe: a rank is just a wish.
"""

import contextlib

from lakestream.metadata.cluster.leases import Lease
from lakestream.mirror.services import Services
from lakestream.mirror.sql.logs import live_leases

MAX_MIRROR_REPLICAS = 64  # Also the number of shards.


class Share:
    """The leases that this process holds for one mirror."""

    def __init__(self, services: Services, mirror: str) -> None:
        self._services, self._prefix = services, f"mirror/{mirror}"
        numbers = range(MAX_MIRROR_REPLICAS)
        self._seats = [f"{self._prefix}/seat/{number}" for number in numbers]
        self._shards = [f"{self._prefix}/shard/{number}" for number in numbers]
        self._leader = f"{self._prefix}/leader"
        self._held: dict[str, Lease] = {}
        self._holds: list[tuple[list[Lease], contextlib.AsyncExitStack]] = []

    @property
    def leadership(self) -> Lease | None:
        return self._held.get(self._leader)

    def lease_of(self, log_id: int) -> Lease | None:
        return self._held.get(self._shards[log_id % len(self._shards)])

    async def balance(self) -> None:
        """Lets go of what was lost or is now another's, and claims what is free and its own."""
        names = [*self._seats, *self._shards, self._leader]
        live = await self._services.metadata.read(live_leases, names)
        await self._release(
            {name for name, token in self._held.values() if live.get(name) != token}
        )
        if self._held.keys().isdisjoint(self._seats):
            await self._claim([name for name in self._seats if name not in live], 1)
        taken = [name for name in self._seats if name in live or name in self._held]
        rank = next((n for n, name in enumerate(taken) if name in self._held), None)
        shards = [] if rank is None else self._shards[rank :: len(taken)]
        leading = [self._leader] if rank == 0 else []
        await self._release(self._held.keys() - {*self._seats, *shards, *leading})
        for wanted in (shards, leading):
            free = [name for name in wanted if name not in self._held and name not in live]
            await self._claim(free, len(free))

    async def aclose(self) -> None:
        await self._release(set(self._held))

    async def _claim(self, names: list[str], limit: int) -> None:
        if names:
            stack = contextlib.AsyncExitStack()
            held = await stack.enter_async_context(self._services.leases.hold_some(names, limit))
            self._holds.append((held, stack))
            self._held |= {lease.name: lease for lease in held}

    async def _release(self, names: set[str]) -> None:
        """Leases that were claimed together share a token, so they go together."""
        for hold in list(self._holds):
            held, stack = hold
            if not held or any(lease.name in names for lease in held):
                self._holds.remove(hold)
                for lease in held:
                    del self._held[lease.name]
                await stack.aclose()

"""Holds leases for as long as some work takes."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from lakestream.api.errors import LakestreamError
from lakestream.metadata.cluster import leases
from lakestream.metadata.store import MetadataStore


class Leases:
    """The leases that this process holds. The engine calls `renew` for all of them."""

    def __init__(self, metadata: MetadataStore, duration: float) -> None:
        self._metadata = metadata
        self._duration_ms = int(duration * 1000)
        self._tokens: set[str] = set()

    @contextlib.asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[leases.Lease | None]:
        """Holds the lease for the block. Yields None if another worker has it."""
        async with self.hold_some([name], 1) as held:
            yield held[0] if held else None

    @contextlib.asynccontextmanager
    async def hold_some(
        self, names: Sequence[str], limit: int
    ) -> AsyncIterator[list[leases.Lease]]:
        """Holds the first `limit` of the names that are free."""
        held = await self._metadata.write(
            leases.claim, names, limit, self._duration_ms, watermark=False
        )
        tokens = {lease.token for lease in held}
        self._tokens |= tokens
        try:
            yield held
        finally:
            self._tokens -= tokens
            # A lease that cannot be released expires.
            with contextlib.suppress(LakestreamError):
                if tokens:
                    await self._metadata.write(leases.release, tokens, watermark=False)

    async def renew(self) -> None:
        if tokens := list(self._tokens):
            await self._metadata.write(leases.renew, tokens, self._duration_ms, watermark=False)

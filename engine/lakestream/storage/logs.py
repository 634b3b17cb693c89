"""What can be asked of a log or done to it, apart from appending and reading records."""

from collections.abc import Collection

from lakestream.api.logs import IndexEntry, LogState
from lakestream.api.units import INT64_MAX
from lakestream.metadata.log import index, trim
from lakestream.metadata.log import rows as logs
from lakestream.metadata.store import MetadataStore


class Logs:
    def __init__(self, metadata: MetadataStore) -> None:
        self._metadata = metadata

    async def trim(self, log_id: int, offset: int, *, erase: bool = True) -> int:
        """Hides the records below `offset`, and gives the new start.

        Without `erase` their entries stay until the next retention pass.
        """
        return await self._metadata.write_for_good(trim.trim, log_id, offset, erase=erase)

    async def fence(self, log_id: int) -> None:
        await self._metadata.write_for_good(logs.close, [log_id], LogState.FENCED)

    async def entries(
        self, log_id: int, start: int = 0, end: int = INT64_MAX, limit: int | None = None
    ) -> list[IndexEntry]:
        """The entries that overlap the range, trimmed or not, without their inline bytes."""
        return await self._metadata.read(index.between, log_id, start, end, limit)

    async def sizes(self, log_ids: Collection[int]) -> dict[int, int]:
        return await self._metadata.read(index.sizes, log_ids)

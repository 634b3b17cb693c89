"""Completes the upgrade of a cluster on PostgreSQL, once nobody is likely to go back."""

import logging
import time

from lakestream.metadata import primary_keys
from lakestream.metadata.cluster import formats, processes
from lakestream.metadata.store import MetadataStore

logger = logging.getLogger(__name__)

# Seconds. Far longer than a roll takes, so an older process that is restarting is not shut out.
ROLLBACK_WINDOW: float = 24 * 3600


class Upgrade:
    """Raises the format when this process has seen no older one for the whole window."""

    def __init__(self, metadata: MetadataStore) -> None:
        self._metadata = metadata
        self._older_seen = time.monotonic()
        self._complete = False

    async def step(self) -> None:
        metadata = self._metadata
        self._complete = self._complete or not await metadata.read(primary_keys.are_short)
        if self._complete:
            return
        if (await metadata.read_cluster()).identity.format < primary_keys.FORMAT:
            live = await metadata.read(processes.live)
            if any(process.format < primary_keys.FORMAT for process in live):
                self._older_seen = time.monotonic()
                return
            if time.monotonic() - self._older_seen < ROLLBACK_WINDOW:
                return
            await metadata.write(formats.require, primary_keys.FORMAT, watermark=True)
            logger.info("The cluster now has format %d", primary_keys.FORMAT)
        await metadata.write(primary_keys.extend, watermark=False)

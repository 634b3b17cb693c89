"""Notices a promoted replica that lacks acknowledged records, before it issues their offsets again.

The journal shows what the replica lacks of the shipped cuts. What came after those is known only
to the process that acknowledged it, which therefore tells the others through the marker. So every
process pauses when it meets a new server, for as long as the others need to meet it too.
"""

import asyncio
import time

from msgspec.structs import replace

from lakestream.api.errors import StoresNotPaired
from lakestream.metadata.log import writers
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.pairing import MARKER, Pairing, marker_in
from lakestream.storage.formats.checked_json import replace_document

PAUSE_SECONDS: float = 3  # Every process calls the database once a second.
_WRITER_KEPT_SECONDS = 1800  # GC removes the row of an idle writer after twice as long.
_AHEAD = 1000  # Further than the processes that have not noticed can raise the watermark.


async def check_server(metadata: MetadataStore, pairing: Pairing, met: float) -> None:
    """Raises if the server, which was first met at that time, is behind its predecessor."""
    stored = await pairing.check_marker()
    recent = time.monotonic() - _WRITER_KEPT_SECONDS
    commits = {name: number for name, (number, at) in metadata.acknowledged.items() if at > recent}
    if len(commits) > 0 and await metadata.check(writers.lacks_any, commits):
        while marker := marker_in(stored):
            ahead = replace(marker, watermark=marker.watermark + _AHEAD)
            if await replace_document(pairing.objects, MARKER, ahead, stored):
                break
            stored = await pairing.check_marker()
        metadata.failure = StoresNotPaired(
            "the database lacks records that were acknowledged, as after a failover to a replica "
            "that lagged: run `lakestream recover`"
        )
        raise metadata.failure
    await asyncio.sleep(met + PAUSE_SECONDS - time.monotonic())
    await pairing.check_marker()

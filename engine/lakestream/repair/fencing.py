"""Stops the processes of every database of a cluster, also of one that cannot be reached."""

import asyncio
import secrets

from msgspec.structs import replace

from lakestream.api.errors import StoresNotPaired, StoreUnavailable
from lakestream.metadata.cluster.identity import LEAP
from lakestream.objects.store import ObjectStore
from lakestream.storage.cluster import fence
from lakestream.storage.cluster.pairing import MARKER, Marker, marker_in, read_marker
from lakestream.storage.formats import checked_json

_ATTEMPTS = 30
_CLOCK_RATE_SLACK = 1.05


class FenceDown(StoresNotPaired):
    """A writer that sets no condition has overwritten the marker."""

    def __init__(self) -> None:
        super().__init__(
            f"a process that uses another database keeps overwriting {MARKER}: stop it, and run "
            "`lakestream recover` again"
        )


async def put_up(objects: ObjectStore, if_lost: Marker, above: int) -> Marker:
    """Puts the marker ahead of every database, and waits until all processes must have seen it."""
    for _ in range(_ATTEMPTS):
        stored = await checked_json.find_document(objects, MARKER)
        marker = marker_in(stored) or if_lost
        # Two recoveries at once must not take each other's fence for their own.
        watermark = max(marker.watermark, above) + LEAP + secrets.randbelow(LEAP)
        barrier = replace(marker, watermark=watermark)
        if await checked_json.replace_document(objects, MARKER, barrier, stored):
            await asyncio.sleep(fence.FENCE_TIMEOUT * _CLOCK_RATE_SLACK)
            await check(objects, barrier)
            return barrier
    raise StoreUnavailable(f"cannot write {MARKER}: it is refused each time")


async def check(objects: ObjectStore, barrier: Marker) -> None:
    marker = await read_marker(objects)
    if marker and marker.watermark > barrier.watermark:
        raise StoresNotPaired("another `lakestream recover` has begun on this object store")
    if marker != barrier:
        raise FenceDown

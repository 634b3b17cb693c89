"""Takes one cut of the database, and stores it as the journal's next segment.

Any process may, at any time. The bucket takes one segment of each number, and a crash between two
steps only leaves rows in the outbox, which the next cut ships again.
"""

import contextlib
from collections.abc import Awaitable, Callable

from prometheus_client import Counter

from lakestream.api.errors import LakestreamError, StoreUnavailable
from lakestream.metadata import migrations
from lakestream.metadata.journal import position, rows
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.storage.formats import journal
from lakestream.storage.formats.journal import Header, Pages

BYTES = Counter("lakestream_journal_bytes_total", "Bytes stored in the journal.", ["kind"])


async def ship(
    metadata: MetadataStore,
    objects: ObjectStore,
    cluster_id: str,
    check_fence: Callable[[], Awaitable[None]],
    as_of: int | None = None,
) -> bool:
    """Returns False if another process was quicker. Raises if the database is behind the bucket.

    `as_of` replaces the cut's time, for a database that may lack what came after that.
    """
    await check_fence()  # While the bucket is down, the backlog is not read again and again.
    with contextlib.closing(Pages()) as pages:
        before, cut = await metadata.scan(rows.cut, pages.begin)
        cut = cut if as_of is None else cut._replace(time=as_of)
        await check_fence()
        if not await metadata.write(position.announce, cut, watermark=False):
            return False
        key = journal.segment_key(cut.number)
        header = Header(cluster_id, migrations.NEWEST, cut.number, cut.id, cut.time, before.cut_id)
        try:
            stored = header if await pages.create(objects, key, header) else None
            if (stored := stored or await journal.find_header(objects, key)) is None:
                raise StoreUnavailable(f"cannot write {key}: it is refused, and is not there")
        except LakestreamError:
            with contextlib.suppress(LakestreamError):
                await metadata.write(position.give_up, cut.id, watermark=False)
            raise
    # A recovery may have read the journal before this segment came. Nobody may then rely on it.
    await check_fence()
    if is_own := stored.cut_id == cut.id:
        BYTES.labels("segment").inc(pages.size)
    else:
        cut = cut._replace(id=stored.cut_id, time=stored.time, txns=())
    await metadata.write_bulk(position.record, cut, pages.size)
    return is_own

"""Lets a cluster that has stored nothing move to another bucket, as after a typo in its URL."""

import contextlib

from lakestream.metadata.cluster import identity
from lakestream.metadata.store import MetadataStore
from lakestream.objects import open_object_store
from lakestream.repair import sql
from lakestream.storage.cluster.pairing import holds_data, read_marker


async def leave_unused_bucket(metadata: str, storage: str, owner: str) -> None:
    """Frees the database to be paired with `storage`, if neither holds any data."""
    objects = open_object_store(storage)
    async with contextlib.aclosing(MetadataStore(metadata)) as store:
        # The row is read first. A process that has paired the stores since has also changed its id.
        row, _ = await store.read(identity.inspect)
        if row is None or not row.identity.watermark or await read_marker(objects):
            return
        if not await holds_data(objects):
            await store.write(sql.unpair, row.identity.cluster_id, owner, watermark=False)

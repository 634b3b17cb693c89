"""Finds the tables of the built-in Iceberg catalog for readers, without loading PyIceberg.

A client sees the tables of the topics that it may read, and no trace of the others.
"""

from dataclasses import dataclass

import msgspec

from lakestream.api.access import Access
from lakestream.api.errors import MissingObject
from lakestream.api.policy import TableIdentifier
from lakestream.api.streams import Stream
from lakestream.api.users import Operation
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.tables.sinks.iceberg import sql as pointers


class _Located(msgspec.Struct):
    location: str


@dataclass
class IcebergDirectory:
    """Lists tables and reads their metadata files. It changes nothing."""

    metadata: MetadataStore
    objects: ObjectStore
    catalog: CatalogCache

    async def tables(self, access: Access, namespace: str | None = None) -> list[TableIdentifier]:
        listed = await self.metadata.read(pointers.listed, namespace)
        return [TableIdentifier(t.namespace, t.name) for t in listed if self._may_read(access, t)]

    async def metadata_key(self, access: Access, table: TableIdentifier) -> str | None:
        """Returns the object key of the table's current metadata file, if there is such a table."""
        pointer = await self.metadata.read(pointers.find, table.namespace, table.name)
        return pointer.metadata_key if pointer and self._may_read(access, pointer) else None

    async def load(self, access: Access, table: TableIdentifier) -> tuple[str, bytes] | None:
        """Returns the URL and the content of that file."""
        try:
            return await self._load(access, table)
        except MissingObject:  # Enough commits have passed meanwhile for the file to be deleted.
            return await self._load(access, table)

    async def _load(self, access: Access, table: TableIdentifier) -> tuple[str, bytes] | None:
        if (key := await self.metadata_key(access, table)) is None:
            return None
        content = bytes(await self.objects.get(key))
        folder = msgspec.json.decode(content, type=_Located).location
        return f"{folder}/metadata/{key.rpartition('/')[2]}", content

    def _may_read(self, access: Access, table: pointers.Pointer) -> bool:
        stream = self.catalog.current.topics.get(table.topic)
        if stream is None or stream.namespace != table.stream_namespace:
            # A table outlives its topic, and stays its namespace's whoever takes the name.
            stream = Stream(namespace=table.stream_namespace, name=table.topic)
        return access.topic(Operation.READ, table.topic, stream)

"""One version of an Iceberg table, and the interface of the catalogs that commit the next."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.sorting import SortOrder
from pyiceberg.table.update import TableRequirement, TableUpdate

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sinks.iceberg.files import Files

CLAIM = "lakestream.claim"
_NAMED = re.compile(r"/(ls[0-9a-f]{12})-(\d+)-[0-9a-f]{16}[a-z.-]+$")

Requirements = Sequence[TableRequirement]
Updates = Sequence[TableUpdate]


@dataclass(frozen=True)
class TableState:
    """One version of a table's metadata, with access to the table's files."""

    name: TableIdentifier
    metadata: TableMetadata
    metadata_location: str
    files: Files

    def folder(self, kind: str) -> str:
        """Return the folder for new files of a kind, which is `data` or `metadata`."""
        default = f"{self.metadata.location.rstrip('/')}/{kind}"
        return self.metadata.properties.get(f"write.{kind}.path", default).rstrip("/")

    def new_location(self, kind: str, suffix: str) -> str:
        """Name a new file so that the name tells which table and commit it was written for."""
        sequence = self.metadata.next_sequence_number()
        return f"{self.folder(kind)}/{self._tag}-{sequence}-{secrets.token_hex(8)}{suffix}"

    def written_for(self, location: str) -> int | None:
        """Return the sequence number in a name from `new_location`, or None for any other name.

        A commit takes the sequence number after the one it built on, or fails.
        """
        match = _NAMED.search(location)
        return int(match[2]) if match and match[1] == self._tag else None

    @property
    def in_s3_tables(self) -> bool:
        """S3 Tables lets no client list or delete files. It removes unreferenced ones itself."""
        return urlsplit(self.metadata.location).netloc.endswith("--table-s3")

    @property
    def _tag(self) -> str:
        return f"ls{self.metadata.table_uuid.hex[-12:]}"


class NewTable(NamedTuple):
    """What a catalog needs to create a table."""

    schema: Schema
    spec: PartitionSpec
    order: SortOrder
    properties: dict[str, str]


class Catalog(Protocol):
    """What the sink needs of a catalog, whether built in or external."""

    @property
    def removes_schemas(self) -> bool: ...

    def check(self) -> None: ...

    def load(self, name: TableIdentifier) -> TableState | None: ...

    def create(self, name: TableIdentifier, table: NewTable) -> TableState:
        """Create the table, or raise `CommitConflict` if it exists."""

    def commit(self, state: TableState, requirements: Requirements, updates: Updates) -> TableState:
        """Try the commit once. Raises `CommitConflict` if a requirement does not hold."""

    def renew(self, state: TableState) -> TableState:
        """Return the same version, with storage credentials that will last a while."""

    def orphan_metadata(self, state: TableState, locations: Sequence[str]) -> list[str]:
        """Of these unreferenced files, return the metadata files that no commit can still use."""

    def close(self) -> None: ...

"""Stages a rewrite of every row, in a Delta table of its own below the table's folder.

Each commit of that table holds some converted rows, and how far the source has been read. So any
process can go on from it, and of two that do, one gets a conflict. The table itself then takes the
staged files over where they lie, in one commit.
"""

import secrets
import time
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

import deltalake
import msgspec
import pyarrow as pa
from deltalake.transaction import AddAction

from lakestream.tables.sink import Layout, Rewrite, TableUnusable
from lakestream.tables.sinks.delta import layout as layouts
from lakestream.tables.sinks.delta.history import commit_options
from lakestream.tables.sinks.delta.reader import FileReader, renamed
from lakestream.tables.sinks.delta.schema import physical, physical_name
from lakestream.tables.sinks.delta.storage import TableStorage
from lakestream.tables.toolkit import maintenance

PLAN = "lakestream.rewrite"  # a table property
REWRITTEN = "lakestream/rewrite"  # an application transaction: the id of the last one committed
FOLDER_PREFIX = "lakestream-rewrite-"

_NEXT_FILE, _NEXT_ROW = "file", "row"
_STATISTICS = ("delta.dataSkippingNumIndexedCols", "delta.dataSkippingStatsColumns")


class Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    """The table's latest rewrite.

    delta-rs cannot set a property in a commit of files. So the new claim is stated here first,
    holds from the commit that sets `REWRITTEN` to `id`, and is moved to its own property after it.
    """

    id: int
    name: str
    source: str  # the `FileReader.digest` of the rows that it converts
    claim: str | None = None  # None once it is over
    version: int | None = None  # that of its commit, once it is over

    @classmethod
    def new(cls, rewrite: Rewrite, source: str) -> "Plan":
        return cls(secrets.randbits(62), rewrite.name, source, rewrite.claim)

    @classmethod
    def read(cls, properties: Mapping[str, str]) -> "Plan | None":
        try:
            return msgspec.json.decode(properties.get(PLAN, ""), type=cls)
        except msgspec.DecodeError:
            return None

    def properties(self) -> dict[str, str]:
        return {PLAN: msgspec.json.encode(self).decode()}

    @property
    def folder(self) -> str:
        return f"{FOLDER_PREFIX}{self.id:016x}"


def under_way(plan: Plan, handle: deltalake.DeltaTable, storage: TableStorage) -> bool:
    """Return whether the staged rows can still be committed, and someone has lately added some."""
    staged = storage.below(plan.folder).open()
    if staged is None or plan.source != FileReader(handle, storage).digest:
        return False
    return not maintenance.is_abandoned(next(iter(staged.history(1)))["timestamp"])


class Staging:
    """The staged rows of one plan. Its columns have the physical names of the table's new ones."""

    def __init__(self, plan: Plan, storage: TableStorage, handle: deltalake.DeltaTable) -> None:
        self.plan = plan
        self._storage, self._handle = storage, handle

    @classmethod
    def resume(cls, plan: Plan, table: TableStorage, schema: pa.Schema) -> "Staging | None":
        storage = table.below(plan.folder)
        handle = storage.open()
        if handle is None or pa.schema(handle.schema().to_arrow()) != pa.schema(
            map(physical, schema)
        ):
            return None
        return cls(plan, storage, handle)

    @classmethod
    def begin(
        cls, plan: Plan, table: TableStorage, source: deltalake.DeltaTable, schema: pa.Schema
    ) -> "Staging":
        storage, metadata = table.below(plan.folder), source.metadata()
        layouts.check_partition_columns(metadata.partition_columns, schema)
        handle = deltalake.DeltaTable.create(
            storage.uri,
            pa.schema(map(physical, schema)),
            partition_by=[physical_name(schema.field(n)) for n in metadata.partition_columns]
            or None,
            configuration={k: v for k, v in metadata.configuration.items() if k in _STATISTICS},
            storage_options=dict(storage.options),
            **commit_options(),
        )
        storage.make_durable(0, 0)
        return cls(plan, storage, handle)

    @property
    def features(self) -> list[str]:
        """The table features that the new schema needs."""
        return self._handle.protocol().reader_features or []

    def work(
        self, reader: FileReader, rewrite: Rewrite, layout: Layout, file_size: int, seconds: float
    ) -> bool:
        """Stage more rows, at least one piece of them. Return whether all are staged."""
        deadline, held, size = time.monotonic() + seconds, list[pa.Table](), 0
        for place, rows in self._remaining(reader):
            if rows is not None and rows.num_rows:
                held.append(rewrite.convert(rows))
                size += held[-1].nbytes
            complete, late = place[0] == len(reader.files), time.monotonic() >= deadline
            if complete or late or size >= maintenance.STAGED_BYTES:
                converted = pa.concat_tables(held) if held else rewrite.schema.empty_table()
                self._append(converted, place, layout, file_size)
                held, size = [], 0
            if late:
                return complete
        return True

    def _remaining(self, reader: FileReader) -> Iterator[tuple[tuple[int, int], pa.Table | None]]:
        """Yield the rows that are not staged yet, each piece after the place that follows it."""
        first, row = (self._handle.transaction_version(n) or 0 for n in (_NEXT_FILE, _NEXT_ROW))
        for n, file in enumerate(reader.files[first:], first):
            pieces = reader.rows_from(file, row if n == first else 0, maintenance.CONVERTED_BYTES)
            yield from (((n, end), rows) for end, rows in pieces)
            yield (n + 1, 0), None

    def _append(self, rows: pa.Table, place: tuple[int, int], layout: Layout, size: int) -> None:
        partitions = self._handle.metadata().partition_columns
        rows = renamed(rows, pa.schema(self._handle.schema().to_arrow()))
        for _, refused, reason in layouts.null_partitions(rows, partitions):
            if any(chunk.true_count for chunk in refused.chunks):
                raise TableUnusable(f"table.partitionBy: after the change of type, {reason}")
        deltalake.write_deltalake(
            self._handle,
            rows,
            mode="append",
            partition_by=partitions or None,
            target_file_size=size,
            writer_properties=layouts.writer_properties(layout),
            **commit_options({_NEXT_FILE: place[0], _NEXT_ROW: place[1]}),
        )
        self._storage.make_durable(self._handle.version(), self._handle.version())

    def files(self) -> list[AddAction] | None:
        """Return the staged files as the table adds them. None if a vacuum has removed some."""
        adds = self._storage.actions("add", 0, self._handle.version())
        if adds is None or not {unquote(add["path"]) for add in adds} <= self._storage.listed():
            return None
        return [
            AddAction(
                f"{self.plan.folder}/{unquote(add['path'])}",
                add["size"],
                add["partitionValues"],
                add["modificationTime"],
                True,
                add["stats"],
            )
            for add in adds
        ]

    def drop_log(self) -> None:
        self._storage.delete(p for p in self._storage.listed() if p.startswith("_delta_log/"))

"""Reads the rows of a table's current snapshot, one piece of one file at a time."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg import types
from pyiceberg.conversions import from_bytes
from pyiceberg.io.pyarrow import pyarrow_to_schema
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestEntry
from pyiceberg.transforms import IdentityTransform

from lakestream.api.units import MIB
from lakestream.tables.sink import TableUnusable
from lakestream.tables.sinks.iceberg import schema as schemas
from lakestream.tables.sinks.iceberg.snapshots import entries_of, manifests_of
from lakestream.tables.sinks.iceberg.state import TableState
from lakestream.tables.sinks.iceberg.writer import FILE_PATH_ID, count_nans
from lakestream.tables.toolkit.keys import KeySet
from lakestream.tables.toolkit.ordering import newest_rows

PIECE_BYTES = 16 * MIB
_BOUNDED = (types.IntegerType, types.LongType, types.StringType, types.BinaryType)
_NO_POSITIONS = np.empty(0, np.int64)
_Piece = tuple[DataFile, int, pa.Table]  # Rows of a file, and the position of the first.


class SnapshotReader:
    """Indexes the current snapshot's data and delete files, and reads rows from them."""

    def __init__(self, state: TableState) -> None:
        self._state = state
        self.schema = state.metadata.schema()
        self.entries: list[ManifestEntry] = []  # of the data files
        self.unreadable: str | None = None  # Names the files that this sink cannot read, if any.
        self._file_deletes: dict[str, list[DataFile]] = defaultdict(list)
        self._partition_deletes: dict[tuple[int, Any], list[DataFile]] = defaultdict(list)
        for manifest in manifests_of(state.files, state.metadata.current_snapshot()):
            for entry in entries_of(state.files, manifest):
                self._index(entry)

    def _index(self, entry: ManifestEntry) -> None:
        file = entry.data_file
        path = (file.lower_bounds or {}).get(FILE_PATH_ID)
        if file.file_format != FileFormat.PARQUET:
            self.unreadable = f"{file.file_format.name} files"
        if file.content == DataFileContent.DATA:
            self.entries.append(entry)
        elif file.content == DataFileContent.EQUALITY_DELETES:
            self.unreadable = "equality deletes"
        elif path and path == (file.upper_bounds or {}).get(FILE_PATH_ID):
            self._file_deletes[path.decode()].append(file)
        else:
            self._partition_deletes[file.spec_id, file.partition].append(file)

    @property
    def files(self) -> list[DataFile]:
        return [entry.data_file for entry in self.entries]

    def delete_files(self, file: DataFile) -> Sequence[DataFile]:
        """Return the position delete files that apply to this data file and to no other."""
        return self._file_deletes.get(file.file_path, ())

    def deleted(self, file: DataFile) -> np.ndarray:
        """Return the positions of a file's deleted rows, in ascending order."""
        found = [_NO_POSITIONS]
        for deletes in self.delete_files(file):
            found.append(self._open(deletes).read(["pos"], use_threads=False)["pos"].to_numpy())
        for deletes in self._partition_deletes.get((file.spec_id, file.partition), ()):
            for batch in self._open(deletes).iter_batches(columns=["file_path", "pos"]):
                mine = pc.equal(batch["file_path"], file.file_path)
                found.append(batch["pos"].filter(mine).to_numpy())
        return np.unique(np.concatenate(found))

    def rows(
        self,
        file: DataFile,
        piece_bytes: int = PIECE_BYTES,
        fields: Sequence[types.NestedField] = (),
    ) -> Iterator[pa.Table]:
        """Yield a file's live rows, with all columns unless `fields` names some."""
        return (rows for _, rows in self.rows_from(file, 0, piece_bytes, fields))

    def rows_from(
        self, file: DataFile, start: int, piece_bytes: int, fields: Sequence[types.NestedField] = ()
    ) -> Iterator[tuple[int, pa.Table]]:
        """Yield a file's live rows from a position on, each piece after the position of its end."""
        deleted = self.deleted(file)
        for piece in self._pieces(file, fields or self.schema.fields, piece_bytes, start):
            first, last = np.searchsorted(deleted, [start, start + piece.num_rows])
            live = np.ones(piece.num_rows, bool)
            live[deleted[first:last] - start] = False
            start += piece.num_rows
            yield start, piece if first == last else piece.filter(live)

    def find(self, keys: pa.Table) -> Iterator[tuple[DataFile, np.ndarray]]:
        """Yield each file that has one of these keys, with the positions, deleted rows included."""
        if not keys.num_rows:
            return
        fields = [field for field in self.schema.fields if field.name in keys.column_names]
        wanted = KeySet(keys)
        ranges = {
            field.field_id: pc.min_max(keys[field.name]).as_py()
            for field in fields
            if isinstance(field.field_type, _BOUNDED) and not keys[field.name].null_count
        }
        # Hashing the keys costs as much as probing as many rows, so small files go together.
        batch: list[_Piece] = []
        found: dict[DataFile, list[np.ndarray]] = defaultdict(list)
        files = [f for f in self.files if all(self._overlaps(f, i, r) for i, r in ranges.items())]
        size = 0
        for file in files:
            start = 0
            for piece in self._pieces(file, fields, PIECE_BYTES):
                batch.append((file, start, piece))
                start += piece.num_rows
                size += piece.nbytes
                if size >= PIECE_BYTES:
                    _probe(wanted, batch, found)
                    batch, size = [], 0
                    for done in [other for other in found if other != file]:
                        yield done, np.concatenate(found.pop(done))
        _probe(wanted, batch, found)
        for file, positions in found.items():
            yield file, np.concatenate(positions)

    def take(self, file: DataFile, names: Collection[str], positions: np.ndarray) -> pa.Table:
        """Return the named columns of the rows at these ascending positions."""
        fields = [field for field in self.schema.fields if field.name in names]
        found, start = [], 0
        for piece in self._pieces(file, fields, PIECE_BYTES) if fields else ():
            first, last = np.searchsorted(positions, [start, start + piece.num_rows])
            found.append(piece.take(positions[first:last] - start))
            start += piece.num_rows
            if last == len(positions):
                break
        return pa.concat_tables(found) if found else pa.table({})

    def newest(self, limit: int) -> pa.Table:
        best = schemas.to_arrow(self.schema).empty_table()
        column = schemas.find_column(self.schema, "__timestamp")
        latest = {}
        for file in self.files:
            bound = self.bounds(file, column.field_id)[1] if column else None
            latest[file] = float("inf") if bound is None else bound
        for file in sorted(latest, key=latest.__getitem__, reverse=True):
            if best.num_rows >= limit:
                last = best["__timestamp"][-1].value if column and limit else float("inf")
                if last is not None and latest[file] < last:
                    break
            best = newest_rows(best, self.rows(file), limit)
        return best

    def nan_counts(self, file: DataFile, field_ids: Collection[int]) -> dict[int, int]:
        """Count a file's NaNs by reading its rows, deleted ones included."""
        columns = {schemas.position_of(self.schema.fields, field_id)[0] for field_id in field_ids}
        fields = [self.schema.fields[n] for n in sorted(columns)]
        counts = Counter(dict.fromkeys(field_ids, 0))
        for piece in self._pieces(file, fields, PIECE_BYTES):
            counts.update(count_nans(piece, fields, field_ids))
        return dict(counts)

    def bounds(self, file: DataFile, field_id: int) -> tuple[Any, Any]:
        """Return a column's lower and upper bound in a file. None means unknown."""
        kind = self.schema.find_type(field_id)
        assert isinstance(kind, types.PrimitiveType)
        lower, upper = ((b or {}).get(field_id) for b in (file.lower_bounds, file.upper_bounds))
        return _decoded(kind, lower), _decoded(kind, upper)

    def min_value(self, file: DataFile, column: types.NestedField) -> int | None:
        """Read the least raw value of a timestamp column, for a file that has no bounds."""
        pieces = self._pieces(file, [column], PIECE_BYTES)
        values = (pc.min(piece.column(0).cast(pa.int64())).as_py() for piece in pieces)
        return min((value for value in values if value is not None), default=None)

    def count_before(self, column: types.NestedField, value: int) -> int:
        """Count the live rows whose raw value in a timestamp column is below `value`."""
        count = 0
        for file in self.files:
            lower, upper = self.bounds(file, column.field_id)
            if lower is not None and lower >= value:
                continue
            nulls = (file.null_value_counts or {}).get(column.field_id)
            if upper is not None and upper < value and nulls == 0:
                count += file.record_count - len(self.deleted(file))
                continue
            for piece in self.rows(file, fields=[column]):
                older = pc.less(piece.column(0).cast(pa.int64()), value)
                count += pc.sum(older, min_count=0).as_py()
        return count

    def _overlaps(self, file: DataFile, field_id: int, keys: dict[str, Any]) -> bool:
        lower, upper = self.bounds(file, field_id)
        return (lower is None or lower <= keys["max"]) and (upper is None or upper >= keys["min"])

    def _open(self, file: DataFile) -> pq.ParquetFile:
        if self.unreadable:
            raise TableUnusable(
                f"the table holds {self.unreadable} from another writer: "
                "compact it into plain Parquet files with that writer"
            )
        source = self._state.files.open(file.file_path, file.file_size_in_bytes)
        return pq.ParquetFile(source, pre_buffer=False)

    def _pieces(
        self, file: DataFile, fields: Sequence[types.NestedField], piece_bytes: int, skip: int = 0
    ) -> Iterator[pa.Table]:
        parquet = self._open(file)
        mapping = self._state.metadata.name_mapping()
        stored = pyarrow_to_schema(parquet.schema_arrow, mapping, downcast_ns_timestamp_to_us=True)
        ids = {field.field_id for field in fields}
        # A file with none of the columns still has to give its rows.
        read = [field for field in stored.fields if field.field_id in ids] or stored.fields[:1]
        ends = list(itertools.accumulate(schemas.leaf_count(f.field_type) for f in stored.fields))
        leaves = [
            leaf
            for field, start, end in zip(stored.fields, [0, *ends], ends, strict=False)
            if field in read
            for leaf in range(start, end)
        ]
        # Files that were adopted from a Hive table leave out their partition columns.
        spec = self._state.metadata.specs()[file.spec_id]
        constants = {
            field.source_id: file.partition[n]
            for n, field in enumerate(spec.fields)
            if isinstance(field.transform, IdentityTransform)
        }
        was, wanted = types.StructType(*read), types.StructType(*fields)
        for n in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(n)
            if skip >= group.num_rows:
                skip -= group.num_rows
                continue
            size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
            width = max(size // max(1, group.num_rows), 8 * len(leaves))
            for batch in parquet.reader.iter_batches(
                max(1, piece_bytes // width), [n], leaves, use_threads=False
            ):
                if skip < batch.num_rows:
                    rows = schemas.project(batch.to_struct_array(), was, wanted, constants)
                    yield pa.Table.from_struct_array(rows).slice(skip)
                skip = max(0, skip - batch.num_rows)


def _probe(wanted: KeySet, batch: list[_Piece], found: dict[DataFile, list[np.ndarray]]) -> None:
    if not batch:
        return
    hits = wanted.holds(pa.concat_tables(piece for _, _, piece in batch)).to_numpy()
    at = 0
    for file, start, piece in batch:
        if len(positions := np.flatnonzero(hits[at : at + piece.num_rows])):
            found[file].append(positions + start)
        at += piece.num_rows


def _decoded(kind: types.PrimitiveType, bound: bytes | None) -> Any:
    if bound is None:
        return None
    if isinstance(kind, types.LongType):  # four bytes, if the column was widened since
        return int.from_bytes(bound, "little", signed=True)
    return from_bytes(kind, bound)

"""Writes Parquet data files and position delete files, and describes them for a manifest."""

import io
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg import types
from pyiceberg.conversions import to_bytes
from pyiceberg.io.pyarrow import MetricModeTypes, StatsAggregator, compute_statistics_plan
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table.sorting import NullOrder, SortDirection
from pyiceberg.transforms import IdentityTransform
from pyiceberg.typedef import Record
from pyiceberg.utils.decimal import unscaled_to_decimal

from lakestream.api.units import MIB
from lakestream.tables.sinks.iceberg import layout, partitions
from lakestream.tables.sinks.iceberg.files import SPOOL_BYTES
from lakestream.tables.sinks.iceberg.schema import floating_ids, position_of, to_arrow
from lakestream.tables.sinks.iceberg.state import TableState
from lakestream.tables.toolkit.ordering import SortKey, member, sort_rows

ROW_GROUP_BYTES = 32 * MIB  # measured in memory, before encoding
DATA_SUFFIX = "-data.parquet"  # Release 0.1.0 wrote ".parquet" alone, and version 2 data pages.
FILE_PATH_ID, POSITION_ID = 2147483546, 2147483545
_DELETES = pa.schema(
    [
        pa.field("file_path", pa.string(), False, {"PARQUET:field_id": str(FILE_PATH_ID)}),
        pa.field("pos", pa.int64(), False, {"PARQUET:field_id": str(POSITION_ID)}),
    ]
)
_SAMPLE_ROWS = 1024


class Writer:
    """Writes the files of the commit that follows `state`."""

    def __init__(self, state: TableState) -> None:
        self._state = state
        self._schema = state.metadata.schema()
        self._spec = state.metadata.spec()
        self._arrow = to_arrow(self._schema, ids=True)
        self._floating = list(floating_ids(self._schema.fields))
        properties = state.metadata.properties
        self._plan = list(compute_statistics_plan(self._schema, properties).values())
        self.target_size = layout.number(properties, layout.FILE_SIZE)
        self._group_rows = max(1, layout.number(properties, layout.ROW_GROUP_ROWS))
        codec = layout.codec(properties)
        has_level = codec in ("zstd", "gzip", "brotli")
        level = layout.number(properties, layout.CODEC_LEVEL) if has_level else None
        self._options = {
            # In pages of version 2, booleans are in an encoding that Spark cannot read.
            "data_page_version": "1.0",
            "compression": "none" if codec == "uncompressed" else codec,
            "compression_level": level,
            "store_schema": False,
        }
        order = state.metadata.sort_order()
        plain = all(isinstance(field.transform, IdentityTransform) for field in order.fields)
        self.order_id = order.order_id if plain and order.fields else None
        self.sort_keys = [
            SortKey(
                position_of(self._schema.fields, field.source_id),
                field.direction == SortDirection.DESC,
                field.null_order == NullOrder.NULLS_FIRST,
            )
            for field in (order.fields if plain else ())
        ]

    def rows(self, rows: pa.Table) -> list[DataFile]:
        """Partition and sort the rows, and write them as data files."""
        return [
            file
            for partition, part in partitions.split(rows, self._schema, self._spec)
            for file in self.partition(partition, [sort_rows(part, self.sort_keys)], in_order=True)
        ]

    def partition(
        self, partition: Record, pieces: Iterable[pa.Table], *, in_order: bool
    ) -> Iterator[DataFile]:
        """Write the rows of one partition as files of the target size."""
        groups = self._row_groups(pieces)
        for first in groups:
            footers: list[pq.FileMetaData] = []
            nans: Counter[int] = Counter()
            with tempfile.SpooledTemporaryFile(SPOOL_BYTES) as out:
                with pq.ParquetWriter(
                    out,
                    self._arrow,
                    use_dictionary=_dictionary_columns(first),
                    store_decimal_as_integer=True,
                    metadata_collector=footers,
                    **self._options,
                ) as parquet:
                    for group in itertools.chain([first], groups):
                        before = out.tell()
                        parquet.write_table(group.cast(self._arrow), self._group_rows)
                        nans.update(count_nans(group, self._schema.fields, self._floating))
                        if 2 * out.tell() - before > self.target_size:
                            break
                yield self._store(
                    out,
                    DATA_SUFFIX,
                    self._spec.spec_id,
                    content=DataFileContent.DATA,
                    partition=partition,
                    sort_order_id=self.order_id if in_order else None,
                    **self._metrics(footers[0], nans),
                )

    def deletes(self, file: DataFile, positions: np.ndarray) -> DataFile:
        """Write position deletes for `file` alone. Readers tell that from the path's bounds."""
        path, out = file.file_path, io.BytesIO()
        rows = pa.table([pa.repeat(path, len(positions)), positions], schema=_DELETES)
        pq.write_table(rows, out, use_dictionary=["file_path"], **self._options)
        ends = [to_bytes(types.LongType(), int(positions[end])) for end in (0, -1)]
        return self._store(
            out,
            "-deletes.parquet",
            file.spec_id,
            content=DataFileContent.POSITION_DELETES,
            partition=file.partition,
            record_count=len(positions),
            lower_bounds={FILE_PATH_ID: path.encode(), POSITION_ID: ends[0]},
            upper_bounds={FILE_PATH_ID: path.encode(), POSITION_ID: ends[1]},
        )

    def _store(self, data: IO[bytes], suffix: str, spec_id: int, **fields: Any) -> DataFile:
        location = self._state.new_location("data", suffix)
        size = data.tell()
        self._state.files.write(location, data)
        file = DataFile.from_args(
            file_path=location, file_format=FileFormat.PARQUET, file_size_in_bytes=size, **fields
        )
        file.spec_id = spec_id
        return file

    def _row_groups(self, pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
        # A file ends between groups, so several must fit in it.
        limit = max(1, min(ROW_GROUP_BYTES, self.target_size // 4))
        held: list[pa.Table] = []
        size = 0
        for piece in pieces:
            if not piece.num_rows:
                continue
            width = max(1, piece.nbytes // piece.num_rows)
            while piece.num_rows:
                held.append(piece.slice(0, max(1, (limit - size) // width)))
                piece = piece.slice(held[-1].num_rows)
                size += held[-1].num_rows * width
                if size + width > limit:
                    yield pa.concat_tables(held)
                    held, size = [], 0
        if held:
            yield pa.concat_tables(held)

    def _metrics(self, footer: pq.FileMetaData, nans: Mapping[int, int]) -> dict[str, Any]:
        """Build a file's metrics, matching columns by position: PyIceberg's paths can collide."""
        groups = [footer.row_group(n) for n in range(footer.num_row_groups)]
        sizes, values, nulls, lower, upper = {}, {}, {}, {}, {}
        for n, column in enumerate(self._plan):
            chunks = [group.column(n) for group in groups]
            sizes[column.field_id] = sum(chunk.total_compressed_size for chunk in chunks)
            stats = [chunk.statistics for chunk in chunks]
            if (
                column.mode.type == MetricModeTypes.NONE
                or footer.schema.column(n).max_repetition_level
                or not all(s is not None and s.has_null_count for s in stats)
            ):
                continue
            values[column.field_id] = footer.num_rows
            nulls[column.field_id] = sum(s.null_count for s in stats)
            stats = [s for s in stats if s.num_values]
            # Parquet leaves out the bounds of a group with a very long value.
            if column.mode.type == MetricModeTypes.COUNTS or not all(s.has_min_max for s in stats):
                continue
            if stats:
                kind = column.iceberg_type
                bounds = StatsAggregator(kind, stats[0].physical_type, column.mode.length)
                for s in stats:
                    bounds.update_min(_bound(s.min_raw, kind))
                    bounds.update_max(_bound(s.max_raw, kind))
                lower[column.field_id] = bounds.min_as_bytes()
                if (highest := bounds.max_as_bytes()) is not None:
                    upper[column.field_id] = highest
        starts = [group.column(0) for group in groups]
        return {
            "record_count": footer.num_rows,
            "column_sizes": sizes,
            "value_counts": values,
            "null_value_counts": nulls,
            # Bounds leave NaN out. Without a count, Java takes them to hold for every row.
            "nan_value_counts": {n: count for n, count in nans.items() if n in values},
            "lower_bounds": lower,
            "upper_bounds": upper,
            "split_offsets": [c.dictionary_page_offset or c.data_page_offset for c in starts],
        }


def count_nans(
    rows: pa.Table, fields: Sequence[types.NestedField], field_ids: Iterable[int]
) -> dict[int, int]:
    """Count the NaNs in each of `field_ids`. `fields` are the columns of `rows`."""
    columns = {n: member(rows, position_of(fields, n)) for n in field_ids}
    return {n: pc.sum(pc.is_nan(values), min_count=0).as_py() for n, values in columns.items()}


def _bound(raw: Any, kind: types.PrimitiveType) -> Any:
    if isinstance(kind, types.DecimalType):
        unscaled = int.from_bytes(raw, "big", signed=True) if isinstance(raw, bytes) else raw
        return unscaled_to_decimal(unscaled, kind.scale)
    return raw.decode() if isinstance(kind, types.StringType) else raw


def _dictionary_columns(rows: pa.Table) -> list[str]:
    """Pick the columns worth a dictionary. One that overflows doubles the column's write time."""
    sample = rows.slice(0, _SAMPLE_ROWS)
    return [
        field.name
        for field, values in zip(sample.schema, sample.columns, strict=True)
        if not pa.types.is_nested(field.type)
        and not isinstance(field.type, pa.BaseExtensionType)
        and 2 * pc.count_distinct(values).as_py() <= sample.num_rows
    ]

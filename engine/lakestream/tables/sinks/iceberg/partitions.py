"""Splits rows by the table's partition spec."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyiceberg import transforms
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.typedef import Record

from lakestream.tables.sink import TableUnusable
from lakestream.tables.sinks.iceberg.schema import position_of
from lakestream.tables.toolkit.keys import comparable
from lakestream.tables.toolkit.ordering import member

MAX_PARTITIONS_PER_COMMIT = 10_000


def _transformed(
    rows: pa.Table, schema: Schema, source_id: int, transform: transforms.Transform[Any, Any]
) -> pa.ChunkedArray:
    values = comparable(member(rows, position_of(schema.fields, source_id)))
    if isinstance(transform, transforms.UnknownTransform):
        raise TableUnusable("the table is partitioned by a transform that is not known here")
    values = transform.pyarrow_transform(schema.find_type(source_id))(values)
    if pa.types.is_temporal(values.type):  # Manifests hold dates and times as numbers.
        return values.cast(pa.int32() if values.type.bit_width == 32 else pa.int64())
    return values


def split(rows: pa.Table, schema: Schema, spec: PartitionSpec) -> Iterator[tuple[Record, pa.Table]]:
    """Yield each partition's value with its rows, which keep their order."""
    if not rows.num_rows:
        return
    if not spec.fields:
        yield Record(), rows
        return
    values = {
        str(f.field_id): _transformed(rows, schema, f.source_id, f.transform) for f in spec.fields
    }
    groups = (
        pa.table({**values, "row": np.arange(rows.num_rows)})
        .group_by(list(values), use_threads=False)
        .aggregate([("row", "list")])
    )
    if groups.num_rows > MAX_PARTITIONS_PER_COMMIT:
        raise TableUnusable(
            f"table.partitionBy spreads one commit over {groups.num_rows} partitions, and the "
            f"limit is {MAX_PARTITIONS_PER_COMMIT}: use a coarser transform or a smaller batchSize"
        )
    keys = groups.select(list(values)).to_pylist()
    for value, members in zip(keys, groups["row_list"], strict=True):
        yield Record(*value.values()), rows if groups.num_rows == 1 else rows.take(members.values)

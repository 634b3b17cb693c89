"""Turns a policy's layout into a Delta table's partition columns and properties."""

import json
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import WriterProperties

from lakestream.tables.sink import Layout, TableUnusable
from lakestream.tables.sinks.delta import retention
from lakestream.tables.toolkit import files

CLAIM = "lakestream.claim"
FILE_SIZE = "delta.targetFileSize"
_OFFSET_RETENTION = "delta.setTransactionRetentionDuration"
_DECLARED = "lakestream.declared"
_PARTITION_BY = "table.partitionBy"
# The protocol reads the first as null. delta-rs files the second with the nulls.
_NULL_PARTITIONS = ["", "__HIVE_DEFAULT_PARTITION__"]
_DEFAULTS = {
    FILE_SIZE: str(files.FILE_SIZE),
    "delta.checkpointInterval": "10",
    "delta.dataSkippingNumIndexedCols": "-1",  # __timestamp may come after the 32nd column.
}


def file_size(properties: Mapping[str, str]) -> int:
    text = properties.get(FILE_SIZE, "")
    return int(text) if text.isdecimal() else files.FILE_SIZE


def check_writable(properties: Mapping[str, str]) -> None:
    if _OFFSET_RETENTION in properties:
        raise TableUnusable(f"the table property {_OFFSET_RETENTION} would expire its offsets")


def _declared(layout: Layout, catalog: Mapping[str, str]) -> dict[str, str]:
    properties = dict(catalog)
    if layout.target_file_size_bytes is not None:
        properties[FILE_SIZE] = str(layout.target_file_size_bytes)
    if layout.snapshot_retention_ms is not None:
        properties |= retention.for_age(layout.snapshot_retention_ms)
    check_writable(properties)
    retention.check_durations(properties)
    properties |= retention.normalized(properties)
    if not re.fullmatch("[1-9][0-9]*", properties.get(FILE_SIZE, "1")):
        raise TableUnusable(f"the table property {FILE_SIZE} must be a number of bytes")
    names = [*properties, *([_PARTITION_BY] if layout.partition_by else [])]
    return {**properties, _DECLARED: json.dumps(sorted(names))}


def initial_properties(
    properties: Mapping[str, str], layout: Layout, catalog: Mapping[str, str]
) -> dict[str, str]:
    """Return the properties to set on a new table, or on an emptied one that has `properties`."""
    return {**_DEFAULTS, **_settings(properties, layout, catalog)}


def layout_updates(
    properties: Mapping[str, str], partitions: list[str], layout: Layout, catalog: Mapping[str, str]
) -> dict[str, str]:
    """Return the properties to change on a table that keeps its rows."""
    wanted = [field.column for field in layout.partition_by]
    if wanted != partitions and (wanted or _PARTITION_BY in _declared_before(properties)):
        raise TableUnusable(
            f"{_PARTITION_BY}: a Delta table's partitioning changes only with a new rebuildToken"
        )
    settings = _settings(properties, layout, catalog)
    return {name: value for name, value in settings.items() if properties.get(name) != value}


def _settings(
    properties: Mapping[str, str], layout: Layout, catalog: Mapping[str, str]
) -> dict[str, str]:
    """Touch only what is or was declared. delta-rs cannot unset a property, so it is reset."""
    before, declared = _declared_before(properties), _declared(layout, catalog)
    withdrawn = {name: _DEFAULTS[name] for name in before if name in _DEFAULTS}
    return withdrawn | retention.restored_durations(properties, before, declared) | declared


def _declared_before(properties: Mapping[str, str]) -> list[str]:
    return list(json.loads(properties.get(_DECLARED, "[]")))


def partition_columns(layout: Layout, schema: pa.Schema) -> list[str]:
    names = [field.column for field in layout.partition_by]
    check_partition_columns(names, schema)
    return names


def check_partition_columns(names: list[str], schema: pa.Schema) -> None:
    for name in names:
        if name not in schema.names:
            raise TableUnusable(f"{_PARTITION_BY} names {name!r}, which is not a top-level column")
        kind = schema.field(name).type
        if pa.types.is_nested(kind) or pa.types.is_floating(kind) or pa.types.is_binary(kind):
            raise TableUnusable(
                f"{_PARTITION_BY}: column {name!r} is {kind}, which cannot name a folder"
            )
        if not re.fullmatch(r"\w[\w .-]*", name, re.ASCII):
            raise TableUnusable(f"{_PARTITION_BY}: the name {name!r} cannot be part of a folder's")


def null_partitions(rows: pa.Table, names: list[str]) -> list[tuple[str, pa.ChunkedArray, str]]:
    """Return the values of these partition columns that stand for null, as `refuse_values` does."""
    return [
        (
            name,
            pc.is_in(rows[name], pa.array(_NULL_PARTITIONS)),
            f"Delta would read this value of the partition column {name!r} as null",
        )
        for name in names
        if name in rows.column_names and pa.types.is_string(rows[name].type)
    ]


def writer_properties(layout: Layout) -> WriterProperties:
    name = str(layout.compression or "ZSTD")
    codec: Any = "LZ4_RAW" if name == "LZ4" else name
    return WriterProperties(
        compression=codec,
        compression_level=1 if name in ("ZSTD", "GZIP") else None,
        statistics_truncate_length=64,
    )

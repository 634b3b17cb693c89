"""Turns a policy's layout into an Iceberg partition spec, sort order and table properties.

Only declared settings are managed, and the table records which those are. So a setting that is
removed from the policy is removed from the table, while one that someone else made stays or
returns.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence

from pyiceberg import transforms
from pyiceberg.partitioning import PARTITION_FIELD_ID_START, PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import update
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.sorting import NullOrder, SortDirection, SortField, SortOrder
from pyiceberg.types import NestedField

from lakestream.api import policy
from lakestream.tables.sink import Layout, TableUnusable
from lakestream.tables.sinks.iceberg.schema import find_column, is_floating
from lakestream.tables.toolkit import files

CODEC = "write.parquet.compression-codec"
CODEC_LEVEL = "write.parquet.compression-level"
FILE_SIZE = "write.target-file-size-bytes"
ROW_GROUP_ROWS = "write.parquet.row-group-limit"
SNAPSHOT_AGE = "history.expire.max-snapshot-age-ms"
REF_AGE = "history.expire.max-ref-age-ms"
MIN_SNAPSHOTS = "history.expire.min-snapshots-to-keep"
DELETE_OLD_METADATA = "write.metadata.delete-after-commit.enabled"
ORIGIN = "lakestream.origin"  # "created" or "adopted"
_DECLARED = "lakestream.declared"
_OVERRIDDEN = "lakestream.overridden"  # the table's own values, which declared ones replaced
_PARTITION_BY, _SORT_BY = "table.partitionBy", "table.sortBy"

_NUMBERS = {
    CODEC_LEVEL: 1,
    FILE_SIZE: files.FILE_SIZE,
    ROW_GROUP_ROWS: 2**20,
    SNAPSHOT_AGE: 5 * files.DAY_MS,  # These three are Iceberg's own defaults.
    REF_AGE: 2**63 - 1,
    MIN_SNAPSHOTS: 1,
}
_CODECS = ("zstd", "snappy", "gzip", "lz4", "brotli", "uncompressed")
AT_CREATION = {DELETE_OLD_METADATA: "true", "write.metadata.previous-versions-max": "10"}


def was_created_here(properties: Mapping[str, str]) -> bool:
    """Return whether Lakestream created the table. Before `ORIGIN`, its settings tell that."""
    if ORIGIN in properties:
        return properties[ORIGIN] == "created"
    return AT_CREATION.items() <= properties.items()


def number(properties: Mapping[str, str], name: str) -> int:
    """Return a numeric table property, or its default."""
    text = properties.get(name, str(_NUMBERS[name]))
    if not re.fullmatch(r"[0-9]{1,19}", text):
        raise TableUnusable(f"the table property {name} must be a whole number, not {text!r}")
    return int(text)


def codec(properties: Mapping[str, str]) -> str:
    name = properties.get(CODEC, "zstd").lower()
    if name not in _CODECS:
        raise TableUnusable(f"the table property {CODEC} must be one of {', '.join(_CODECS)}")
    return name


def declared_properties(layout: Layout, catalog: Mapping[str, str]) -> dict[str, str]:
    """Validate and return the properties to set: the catalog's, overridden by the policy's."""
    chosen = {
        CODEC: layout.compression and layout.compression.lower(),
        FILE_SIZE: layout.target_file_size_bytes,
        SNAPSHOT_AGE: layout.snapshot_retention_ms,
    }
    properties = {**catalog, **{k: str(v) for k, v in chosen.items() if v is not None}}
    if properties.pop("format-version", "2") != "2":
        raise TableUnusable("the catalog's property format-version can only be 2")
    codec(properties)
    for name in _NUMBERS:
        number(properties, name)
    orders = {_PARTITION_BY: layout.partition_by, _SORT_BY: layout.sort_by}
    names = [*properties, *(name for name, fields in orders.items() if fields)]
    return {**properties, _DECLARED: json.dumps(sorted(names))}


def check_writable(metadata: TableMetadata) -> None:
    if metadata.format_version != 2:
        raise TableUnusable(
            f"the table has Iceberg format version {metadata.format_version}; only 2 is written"
        )
    # PyIceberg reads a manifest's doubles as floats, so rewriting one would move its files.
    sources = {field.source_id for spec in metadata.partition_specs for field in spec.fields}
    schema = metadata.schema()
    if sources and any(is_floating(schema.find_field(n)) for n in sources & schema.field_ids):
        raise TableUnusable("the table is partitioned by a floating-point column")


def _source(schema: Schema, column: str, setting: str) -> NestedField:
    field = find_column(schema, column)
    if field is None:
        raise TableUnusable(f"{setting} names {column!r}, and the table has no such column")
    if not field.field_type.is_primitive:
        raise TableUnusable(f"{setting} names {column!r}, which is a struct, list or map")
    return field


def partition_spec(layout: Layout, schema: Schema, old: TableMetadata | None) -> PartitionSpec:
    """Build the layout's spec. A field that an earlier spec had keeps its id and its name."""
    earlier = [field for spec in (old.partition_specs if old else ()) for field in spec.fields]
    last_id = (old and old.last_partition_id) or 0
    unused = itertools.count(max(PARTITION_FIELD_ID_START, last_id + 1))
    fields: list[PartitionField] = []
    for wanted in layout.partition_by:
        source = _source(schema, wanted.column, _PARTITION_BY)
        kind = wanted.transform.lower()
        sized = kind in ("bucket", "truncate")
        transform = transforms.parse_transform(f"{kind}[{wanted.parameter}]" if sized else kind)
        if not transform.can_transform(source.field_type) or is_floating(source):
            raise TableUnusable(
                f"{_PARTITION_BY}: {wanted.transform} does not apply to column "
                f"{wanted.column!r}, which is {source.field_type}"
            )
        same = (f for f in earlier if (f.source_id, f.transform) == (source.field_id, transform))
        if (field := next(same, None)) is None:
            name = re.sub(r"^(?=\d)|\W", "_", wanted.column, flags=re.ASCII)
            if kind != "identity":
                name += f"_{kind}_{wanted.parameter}" if sized else f"_{kind}"
            name = _free_name(name, [*earlier, *fields], schema, source)
            field = PartitionField(source.field_id, next(unused), transform, name)
        fields.append(field)
    return PartitionSpec(*fields)


def _free_name(
    name: str, others: Sequence[PartitionField], schema: Schema, source: NestedField
) -> str:
    taken = {f.name for f in others}
    taken |= {f.name for f in schema.fields if f.field_id != source.field_id}
    while name in taken:
        name += "_"
    return name


def sort_order(layout: Layout, schema: Schema) -> SortOrder:
    fields = [
        SortField(
            _source(schema, wanted.column, _SORT_BY).field_id,
            transforms.IdentityTransform(),
            SortDirection(wanted.direction.lower()),
            NullOrder.NULLS_FIRST if wanted.nulls_first else NullOrder.NULLS_LAST,
        )
        for wanted in layout.sort_by
    ]
    return SortOrder(*fields, order_id=1 if fields else 0)


def layout_updates(
    old: TableMetadata,
    schema: Schema,
    layout: Layout,
    catalog: Mapping[str, str],
    *,
    replacing: bool = False,
) -> list[update.TableUpdate]:
    """Return the updates that apply `layout`. `replacing` also drops others' spec and order."""
    properties = declared_properties(layout, catalog)
    before = set(json.loads(old.properties.get(_DECLARED, "[]")))
    updates: list[update.TableUpdate] = []
    if replacing or layout.partition_by or _PARTITION_BY in before:
        updates += _spec_updates(old, partition_spec(layout, schema, old))
    if replacing or layout.sort_by or _SORT_BY in before:
        updates += _order_updates(old, sort_order(layout, schema))
    theirs = json.loads(old.properties.get(_OVERRIDDEN, "{}"))
    taken = (properties.keys() & old.properties.keys()) - before - {_DECLARED}
    theirs |= {name: old.properties[name] for name in sorted(taken)}
    if overridden := {name: value for name, value in theirs.items() if name in properties}:
        properties[_OVERRIDDEN] = json.dumps(overridden)
    properties = theirs | properties
    if changed := {k: v for k, v in properties.items() if old.properties.get(k) != v}:
        updates.append(update.SetPropertiesUpdate(updates=changed))
    if removals := sorted(({*before, _OVERRIDDEN} - properties.keys()) & old.properties.keys()):
        updates.append(update.RemovePropertiesUpdate(removals=removals))
    return updates


def retyping_updates(
    old: TableMetadata, schema: Schema, layout: Layout
) -> list[update.TableUpdate]:
    """Return the updates that make the spec and the sort order follow columns to their new ids.

    The layout's own are taken if it has some, since they may apply only to the new types.
    """

    def applies(fields: Sequence[policy.PartitionField | policy.SortField]) -> bool:
        known = (
            find_column(schema, f.column) or find_column(old.schema(), f.column) for f in fields
        )
        return bool(fields) and all(known)

    if applies(layout.partition_by):
        spec = partition_spec(layout, schema, old)
    else:
        spec = _followed_spec(old, schema)
    if applies(layout.sort_by):
        order = sort_order(layout, schema)
    else:
        fields = (
            SortField(source.field_id, field.transform, field.direction, field.null_order)
            for field in old.sort_order().fields
            if (source := _successor(old, schema, field, _SORT_BY))
        )
        order = SortOrder(*fields)
    return [*_spec_updates(old, spec), *_order_updates(old, order)]


def _followed_spec(old: TableMetadata, schema: Schema) -> PartitionSpec:
    earlier = [field for spec in old.partition_specs for field in spec.fields]
    unused = itertools.count(max(PARTITION_FIELD_ID_START, (old.last_partition_id or 0) + 1))
    fields: list[PartitionField] = []
    for field in old.spec().fields:
        if field.source_id in schema.field_ids:
            fields.append(field)
        elif source := _successor(old, schema, field, _PARTITION_BY):
            name = _free_name(field.name, [*earlier, *fields], schema, source)
            fields.append(PartitionField(source.field_id, next(unused), field.transform, name))
    return PartitionSpec(*fields)


def _successor(
    old: TableMetadata, schema: Schema, field: PartitionField | SortField, setting: str
) -> NestedField | None:
    """Return the field's source in the new schema. None: the field is to be left out."""
    if field.source_id in schema.field_ids:
        return schema.find_field(field.source_id)
    name = old.schema().find_column_name(field.source_id) or ""
    source = find_column(schema, name)
    if (
        source is not None
        and source.field_type.is_primitive
        and field.transform.can_transform(source.field_type)
        and not (setting == _PARTITION_BY and is_floating(source))
    ):
        return source
    if setting in json.loads(old.properties.get(_DECLARED, "[]")):
        return None  # It came from the policy, which has changed since.
    raise TableUnusable(
        f"{setting}: the table's own transform {field.transform} does not apply to the new type "
        f"of column {name!r}; set {setting}, or keep the type with a hint in columns"
    )


def _spec_updates(old: TableMetadata, spec: PartitionSpec) -> list[update.TableUpdate]:
    if spec.fields == old.spec().fields:
        return []
    for known in old.partition_specs:
        if known.fields == spec.fields:
            return [update.SetDefaultSpecUpdate(spec_id=known.spec_id)]
    added = PartitionSpec(*spec.fields, spec_id=max(old.specs()) + 1)
    return [update.AddPartitionSpecUpdate(spec=added), update.SetDefaultSpecUpdate(spec_id=-1)]


def _order_updates(old: TableMetadata, order: SortOrder) -> list[update.TableUpdate]:
    if list(order.fields) == list(old.sort_order().fields):
        return []
    for known in old.sort_orders:
        if list(known.fields) == list(order.fields):
            return [update.SetDefaultSortOrderUpdate(sort_order_id=known.order_id)]
    order_id = max(known.order_id for known in old.sort_orders) + 1 if order.fields else 0
    return [
        update.AddSortOrderUpdate(sort_order=SortOrder(*order.fields, order_id=order_id)),
        update.SetDefaultSortOrderUpdate(sort_order_id=order_id),
    ]


def schema_updates(old: TableMetadata, schema: Schema) -> list[update.TableUpdate]:
    """Return the updates that make `schema` current, reusing an equal one that the table has."""
    for known in (old.schema(), *old.schemas):
        if known == schema:
            same = known.schema_id == old.current_schema_id
            return [] if same else [update.SetCurrentSchemaUpdate(schema_id=known.schema_id)]
    added = schema.model_copy(update={"schema_id": max(s.schema_id for s in old.schemas) + 1})
    return [update.AddSchemaUpdate(schema_=added), update.SetCurrentSchemaUpdate(schema_id=-1)]

"""Turns a schema and a policy's layout into the DDL of a MergeTree table."""

import re
import secrets
from collections.abc import Mapping
from typing import Self

import msgspec
import pyarrow as pa

from lakestream.api.policy import PartitionField, SortDirection, SortField, Transform
from lakestream.tables.sink import Layout, TableUnusable
from lakestream.tables.sinks.clickhouse import types
from lakestream.tables.sinks.clickhouse.offsets import OWN_PREFIX, Witness
from lakestream.tables.sinks.clickhouse.server import Server, literal
from lakestream.tables.toolkit.columns import METADATA_NAMES, TIMESTAMP, kind, members, with_members
from lakestream.tables.toolkit.evolution import named_columns

VERSION, DELETED = "__row_version", "__row_deleted"
FENCE_PREFIX = f"{OWN_PREFIX}fence_"

# A repeated insert is recognised while fewer than this many parts have been inserted after it.
DEDUPLICATION_WINDOW = 10_000
MIN_SETTINGS = {
    "non_replicated_deduplication_window": DEDUPLICATION_WINDOW,
    "replicated_deduplication_window": DEDUPLICATION_WINDOW,
    "replicated_deduplication_window_seconds": 7 * 86_400,
    # Offsets are stored after the rows, and must not reach the disk before them.
    "fsync_after_insert": 1,
    "fsync_part_directory": 1,
}

_CODECS = {None: "Default", "ZSTD": "ZSTD", "LZ4": "LZ4", "UNCOMPRESSED": "NONE"}
_BY_TIME = {
    Transform.YEAR: "toYear({0})",
    Transform.MONTH: "toYYYYMM({0})",
    Transform.DAY: "toYYYYMMDD({0})",
    Transform.HOUR: "toYYYYMMDD({0}) * 100 + toHour({0})",
}
_WIDEST = {pa.int32(): pa.int64(), pa.float32(): pa.float64()}
_LAST_SECOND = 2**32 - 1
_ROW_TIME = f"toUnixTimestamp64Milli({TIMESTAMP})"
QUOTED = re.compile(r"`(?:[^`\\]|\\.)*`|'(?:[^'\\]|\\.)*'")
_PLAIN_AGE = re.compile(
    rf"({TIMESTAMP}|toDate(Time)?\({TIMESTAMP}\)) \+ toInterval[A-Za-z]+\([0-9]+\)"
)
# Earlier servers leave out the partitions that a WHERE excludes before they apply FINAL.
_FINAL_SPANS_PARTITIONS = (26, 3)


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Says that a table has taken another's place, in a rewrite or a truncate, with its offsets."""

    name: str  # of the rewrite, or of the change that truncated
    replaced: str  # the other table's uuid
    version: int  # that of the newest witness then
    uncommitted: bool = False  # It may have got rows whose offsets were not written.
    witness: Witness | None = None  # stands for those of earlier tables; None if it got no rows


class Copying(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """How far a rewrite has come."""

    source: str  # digests of the table and the rewrite, and of the frozen parts
    parts: str
    piece_rows: int
    next_part: int = 0
    next_row: int = 0
    updated_ms: int = 0


class TableComment(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The claim and layout, kept as the table's comment since the server rewrites expressions."""

    claim: str = msgspec.field(name="lakestream")
    partition_by: tuple[PartitionField, ...] = ()
    sort_by: tuple[SortField, ...] = ()
    compression: str | None = None
    row_retention_ms: int | None = None
    expired_before_ms: int = 0  # older rows may have gone under an earlier retention
    staging: str = ""  # the group of spares in which a successor is being made
    origin: Origin | None = None
    copying: Copying | None = None

    @classmethod
    def read(cls, comment: str) -> Self | None:
        try:
            return msgspec.json.decode(comment, type=cls)
        except msgspec.DecodeError:
            return None

    def sql(self) -> str:
        return literal(msgspec.json.encode(self).decode())


def column(field: pa.Field, compression: str | None) -> str:
    comment = types.comment(field.type)
    return (
        f"{types.quoted(field.name)} {types.declaration(field)}"
        + (f" COMMENT {literal(comment)}" if comment else "")
        + (f" {codec(compression)}" if compression else "")
    )


def same_column(old: pa.Field, new: pa.Field) -> bool:
    return column(old, None) == column(new, None)


def codec(compression: str | None) -> str:
    return f"CODEC({_CODECS[compression]})"


def time_to_live(retention_ms: int) -> str:
    # A TTL is a 32-bit time, which would wrap around, and its zero means none.
    end = f"intDiv({_ROW_TIME} + {min(retention_ms, 2**53)} + 999, 1000)"
    return f"TTL toDateTime(least(greatest({end}, 1), {_LAST_SECOND}))"


def ttl_of(engine_full: str) -> str:
    """Return a table's TTL expression with quoted names and texts emptied, or "" if it has none."""
    found = re.search(" TTL (.*?)( SETTINGS |$)", QUOTED.sub("''", engine_full))
    return found[1] if found else ""


def is_own_ttl(ttl: str) -> bool:
    return _ROW_TIME in ttl


def is_plain_age(ttl: str) -> bool:
    """Return whether the TTL only adds an interval to `__timestamp`, so a row's time decides."""
    return bool(_PLAIN_AGE.fullmatch(ttl))


def fence() -> str:
    """Define a column that stores nothing, and whose name no other table has.

    An insert that names it fails on any table but the one that it was meant for.
    """
    return f"{FENCE_PREFIX}{secrets.token_hex(6)} UInt8 EPHEMERAL"


def check_partitions(layout: Layout, server: Server) -> None:
    """Refuse to partition a keyed table outside its key, where FINAL would then be wrong."""
    outside = [field.column for field in layout.partition_by if field.column not in layout.key]
    if layout.key and outside and (version := server.version) < _FINAL_SPANS_PARTITIONS:
        raise TableUnusable(
            f"table.partitionBy: {outside[0]!r} is not in the primaryKey, so ClickHouse"
            f" {version[0]}.{version[1]} would show replaced and deleted rows even under FINAL;"
            " upgrade it to 26.3, or partition by columns of the key and set a new rebuildToken"
        )


def definition(schema: pa.Schema, layout: Layout, claim: str, properties: Mapping[str, str]) -> str:
    """Return what follows the table's name in CREATE TABLE."""
    schema = pa.schema(_for_keys(field, layout) for field in schema)
    columns = [column(field, layout.compression) for field in schema]
    engine, settings = "MergeTree", {"allow_nullable_key": "1", **_settings(properties)}
    if layout.key:
        columns += f"{VERSION} UInt64", f"{DELETED} UInt8"
        engine = f"ReplacingMergeTree({VERSION}, {DELETED})"
    columns.append(fence())
    expiring = layout.row_retention_ms if not layout.key else None  # See expiry.py.
    if any(field.direction == SortDirection.DESC for field in layout.sort_by):
        settings["allow_experimental_reverse_key"] = "1"
    comment = TableComment(
        claim, layout.partition_by, layout.sort_by, layout.compression, layout.row_retention_ms
    )
    return (
        f"({', '.join(columns)}) ENGINE = {engine}"
        + arrangement(schema, layout)
        + (f" {time_to_live(expiring)}" if expiring else "")
        + f" SETTINGS {', '.join(f'{name} = {value}' for name, value in settings.items())}"
        + f" COMMENT {comment.sql()}"
    )


def arrangement(schema: pa.Schema, layout: Layout) -> str:
    """Return the clauses that partition and order a table."""
    for name, setting in named_columns(layout).items():
        if name in schema.names and kind(schema.field(name).type):
            raise TableUnusable(f"{setting}: the column {name!r} has members")
    partitions = [_partition(field, schema) for field in layout.partition_by]
    order = f" ORDER BY ({', '.join(_order(layout, schema))})"
    return f" PARTITION BY ({', '.join(partitions)}){order}" if partitions else order


def _for_keys(field: pa.Field, layout: Layout) -> pa.Field:
    """A column that orders or partitions cannot be altered, so it starts out at its widest."""
    named = named_columns(layout)
    if field.name in METADATA_NAMES:
        return field
    if field.name not in named:
        for name, setting in named.items():
            if kind(field.type) and name.startswith(f"{field.name}."):
                raise TableUnusable(f"{setting}: CLICKHOUSE takes whole columns, not {name!r}")
        return field
    type_ = _WIDEST.get(field.type, field.type)
    if pa.types.is_decimal(type_):
        type_ = pa.decimal128(38, type_.scale)
    return pa.field(field.name, type_, nullable=field.name not in layout.key)


def _order(layout: Layout, schema: pa.Schema) -> list[str]:
    terms = []
    for field in layout.sort_by:
        if layout.key and field.column not in layout.key:
            raise TableUnusable(
                f"table.sortBy: CLICKHOUSE orders a keyed table by its primaryKey, which lacks"
                f" {field.column!r}"
            )
        name, descending = types.quoted(field.column), field.direction == SortDirection.DESC
        if schema.field(field.column).nullable and (descending or field.nulls_first):
            terms.append(f"{'isNotNull' if field.nulls_first else 'isNull'}({name})")
        terms.append(f"{name} DESC" if descending else name)
    sorted_by = {field.column for field in layout.sort_by}
    return terms + [types.quoted(name) for name in layout.key if name not in sorted_by]


def _partition(field: PartitionField, schema: pa.Schema) -> str:
    name, type_ = types.quoted(field.column), schema.field(field.column).type
    size = int(field.parameter or 0)
    match field.transform:
        case Transform.IDENTITY if not pa.types.is_floating(type_):
            return name
        case Transform.BUCKET:
            return f"cityHash64({name}) % {size}"
        case Transform.TRUNCATE if pa.types.is_integer(type_):
            return f"{name} - positiveModulo({name}, {size})"
        case Transform.TRUNCATE if type_ in (pa.string(), pa.binary()):
            return f"{'substringUTF8' if type_ == pa.string() else 'substring'}({name}, 1, {size})"
        case by_time if by_time in _BY_TIME:
            if type_ == types.TIMESTAMP or (type_ == pa.date32() and by_time != Transform.HOUR):
                return _BY_TIME[by_time].format(name)
    raise TableUnusable(
        f"table.partitionBy: CLICKHOUSE has no {field.transform} of {field.column!r}, a {type_}"
    )


def _settings(properties: Mapping[str, str]) -> dict[str, str]:
    settings = {name: str(value) for name, value in MIN_SETTINGS.items()}
    for name, value in properties.items():
        number = re.fullmatch("[0-9]{1,19}", value)
        if not re.fullmatch("[a-z][a-z0-9_]*", name):
            raise TableUnusable(f"properties.{name}: it is not the name of a MergeTree setting")
        if name in MIN_SETTINGS and (not number or int(value) < MIN_SETTINGS[name]):
            raise TableUnusable(f"properties.{name}: it must be at least {MIN_SETTINGS[name]}")
        settings[name] = value if number else literal(value)
    return settings


def with_all_members(old: pa.DataType, new: pa.DataType) -> pa.DataType:
    """Return `new`, with the members added that only `old` has."""
    if kind(old) is None or kind(old) != kind(new):
        return new
    before = {member.name: member for member in members(old)}
    kept = [
        member.with_type(with_all_members(before.pop(member.name, member).type, member.type))
        for member in members(new)
    ]
    return with_members(new, [*kept, *before.values()])

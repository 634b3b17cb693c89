"""Table catalogs, and the policies that turn streams into tables. This module is public.

The fields are those of the TableCatalog and MaterializationPolicy resources, whose reference
describes each. A field that is None is unset: it is inherited, or gets its default later.
"""

from enum import StrEnum

from lakestream.api.values import Value


class CatalogType(StrEnum):
    """The built-in kinds of table catalog. NONE makes no table."""

    ICEBERG = "ICEBERG"
    DELTA = "DELTA"
    DELTA_UC = "DELTA_UC"
    CLICKHOUSE = "CLICKHOUSE"
    NONE = "NONE"


class TableCatalog(Value, frozen=True):
    """A place for tables, such as an Iceberg catalog, and how to connect to it."""

    name: str
    type: str  # A CatalogType, or the name of a third party's sink.
    connection: dict[str, str] = {}
    properties: dict[str, str] = {}
    # The connection keys whose values reach the compactor as secrets, outside the metadata store.
    secret_keys: tuple[str, ...] = ()
    # For each namespace, the table namespaces it may write to ("*" for any) in place of the one of
    # its own name. None: no restriction.
    access: dict[str, tuple[str, ...]] | None = None


class WriteMode(StrEnum):
    """Whether a record adds a row, replaces the row of its key, or is a change event."""

    APPEND = "APPEND"
    UPSERT = "UPSERT"
    CDC = "CDC"


class CdcFormat(StrEnum):
    """Whether a change event is a Debezium envelope, or a row with an operation field."""

    DEBEZIUM = "DEBEZIUM"
    FLAT = "FLAT"


class StartPosition(StrEnum):
    """Where in the stream a new table begins."""

    EARLIEST = "EARLIEST"
    LATEST = "LATEST"
    OFFSET = "OFFSET"
    TIMESTAMP = "TIMESTAMP"


class ErrorMode(StrEnum):
    """Whether a bad record goes to the dead letter table, is skipped, or stops the table."""

    LOG = "LOG"
    SKIP = "SKIP"
    SUSPEND = "SUSPEND"


class Transform(StrEnum):
    """How a partition value is derived from a column, as in Iceberg."""

    IDENTITY = "IDENTITY"
    BUCKET = "BUCKET"
    TRUNCATE = "TRUNCATE"
    YEAR = "YEAR"
    MONTH = "MONTH"
    DAY = "DAY"
    HOUR = "HOUR"
    EXPRESSION = "EXPRESSION"


class SortDirection(StrEnum):
    """The direction of one sort column."""

    ASC = "ASC"
    DESC = "DESC"


class Compression(StrEnum):
    """The codec of a table's data."""

    ZSTD = "ZSTD"
    SNAPPY = "SNAPPY"
    GZIP = "GZIP"
    LZ4 = "LZ4"
    UNCOMPRESSED = "UNCOMPRESSED"


class TimeUnit(StrEnum):
    """The unit of a number that counts time."""

    SECONDS = "s"
    MILLISECONDS = "ms"
    MICROSECONDS = "us"
    NANOSECONDS = "ns"


class TableIdentifier(Value, frozen=True):
    """A table's name within its table catalog."""

    namespace: str
    name: str


class TableNaming(Value, frozen=True):
    """How a baseline derives each table's name from its stream."""

    table_name_template: str
    table_namespace_prefix: str | None = None


class Cdc(Value, frozen=True):
    """How change events are read, where the write mode is CDC."""

    format: CdcFormat | None = None
    operation_field: str | None = None


class ErrorHandling(Value, frozen=True):
    """What becomes of a record that cannot be a row."""

    mode: ErrorMode
    dlq_topic: str | None = None


class Commit(Value, frozen=True):
    """How often a table commits, how many records at most, and how a failure is retried."""

    max_retries: int | None = None
    retry_delay_ms: int | None = None
    batch_size: int | None = None
    interval: str | None = None  # A duration, such as "5m".


class Framework(Value, frozen=True):
    """How records are delivered to the table."""

    write_mode: WriteMode | None = None
    cdc: Cdc | None = None
    paused: bool | None = None
    start_position: StartPosition | None = None
    start_offset: int | None = None
    start_timestamp: str | None = None  # RFC 3339
    error_handling: ErrorHandling | None = None
    commit: Commit | None = None


class Evolution(Value, frozen=True):
    """Which changes of the schema may be made to the table."""

    add_column: bool | None = None
    add_nullable_column: bool | None = None
    widen_type: bool | None = None
    nullability_relax: bool | None = None
    drop_column: bool | None = None
    narrow_type: bool | None = None
    rename_column: bool | None = None
    reorder_columns: bool | None = None
    nullability_tighten: bool | None = None
    rescue: bool | None = None


class ColumnHint(Value, frozen=True):
    """The type of one field. A dot in `name` leads to a struct's member."""

    name: str
    type: str  # As `column_types.parse` reads it.
    unit: TimeUnit | None = None


class ComputedColumn(Value, frozen=True):
    """A column whose values a SQL expression gives. It replaces a field of that name."""

    name: str
    expression: str


class RecordTransform(Value, frozen=True):
    """How records are filtered and reshaped, in the order of these fields."""

    filter: str | None = None
    columns: tuple[ComputedColumn, ...] | None = None
    drop: tuple[str, ...] | None = None
    # Only in an effective policy: the transform that runs before this one, and whether this one
    # outlasts a policy that is gone.
    inherited: "RecordTransform | None" = None
    kept: bool | None = None


class PartitionField(Value, frozen=True):
    """One field of a table's partitioning. `parameter` is a count, a width or an expression."""

    column: str
    transform: Transform
    parameter: str | None = None


class SortField(Value, frozen=True):
    """One column of a table's sort order."""

    column: str
    direction: SortDirection
    nulls_first: bool


class TableRetention(Value, frozen=True):
    """How long a table keeps its snapshots and its rows."""

    snapshot_retention_ms: int | None = None
    max_snapshots: int | None = None
    row_retention_ms: int | None = None


class TableLayout(Value, frozen=True):
    """How a table's data is partitioned, sorted, compressed and expired."""

    partition_by: tuple[PartitionField, ...] | None = None
    sort_by: tuple[SortField, ...] | None = None
    retention: TableRetention | None = None
    target_file_size_bytes: int | None = None
    compression: Compression | None = None


class TopicFilter(Value, frozen=True):
    """The topics that a baseline is for. In a pattern, `*` matches any run of characters."""

    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None


class MaterializationPolicy(Value, frozen=True):
    """Which table a stream becomes, and how. As a baseline, many streams inherit it."""

    catalog_ref: str | None = None
    enabled: bool | None = None
    table_naming: TableNaming | None = None
    table_identifier: TableIdentifier | None = None
    connection_overrides: dict[str, str] | None = None
    primary_key: tuple[str, ...] | None = None
    base_schema_version: int | None = None
    adopt_existing: bool | None = None
    rebuild_token: str | None = None
    framework: Framework | None = None
    evolution: Evolution | None = None
    table: TableLayout | None = None
    topics: TopicFilter | None = None
    allow_row_loss: str | None = None
    columns: tuple[ColumnHint, ...] | None = None
    default_schema_type: str | None = None  # One of `streams.DEFAULT_SCHEMA_TYPES`.
    transform: RecordTransform | None = None
    zero_copy: bool | None = None


# Stands in for a policy that cannot be applied. No table catalog can have this name, so the stream
# gets no table, and retention waits as it does for any table catalog that is missing.
WAITING = MaterializationPolicy(catalog_ref="(waiting)")


def retention_of(policy: MaterializationPolicy) -> TableRetention:
    return (policy.table and policy.table.retention) or TableRetention()

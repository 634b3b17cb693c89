"""Table catalogs and materialization policies. A field that is None is unset, not defaulted."""

from enum import StrEnum

from lakestream.api.values import Value


class CatalogType(StrEnum):
    ICEBERG = "ICEBERG"
    DELTA = "DELTA"
    DELTA_UC = "DELTA_UC"
    CLICKHOUSE = "CLICKHOUSE"
    NONE = "NONE"


class TableCatalog(Value, frozen=True):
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
    APPEND = "APPEND"
    UPSERT = "UPSERT"
    CDC = "CDC"


class CdcFormat(StrEnum):
    DEBEZIUM = "DEBEZIUM"
    FLAT = "FLAT"


class StartPosition(StrEnum):
    EARLIEST = "EARLIEST"
    LATEST = "LATEST"
    OFFSET = "OFFSET"
    TIMESTAMP = "TIMESTAMP"


class ErrorMode(StrEnum):
    LOG = "LOG"
    SKIP = "SKIP"
    SUSPEND = "SUSPEND"


class Transform(StrEnum):
    IDENTITY = "IDENTITY"
    BUCKET = "BUCKET"
    TRUNCATE = "TRUNCATE"
    YEAR = "YEAR"
    MONTH = "MONTH"
    DAY = "DAY"
    HOUR = "HOUR"
    EXPRESSION = "EXPRESSION"


class SortDirection(StrEnum):
    ASC = "ASC"
    DESC = "DESC"


class Compression(StrEnum):
    ZSTD = "ZSTD"
    SNAPPY = "SNAPPY"
    GZIP = "GZIP"
    LZ4 = "LZ4"
    UNCOMPRESSED = "UNCOMPRESSED"


class TableIdentifier(Value, frozen=True):
    namespace: str
    name: str


class TableNaming(Value, frozen=True):
    table_name_template: str
    table_namespace_prefix: str | None = None


class Cdc(Value, frozen=True):
    format: CdcFormat | None = None
    operation_field: str | None = None


class ErrorHandling(Value, frozen=True):
    mode: ErrorMode
    dlq_topic: str | None = None


class Commit(Value, frozen=True):
    max_retries: int | None = None
    retry_delay_ms: int | None = None
    batch_size: int | None = None


class Framework(Value, frozen=True):
    write_mode: WriteMode | None = None
    cdc: Cdc | None = None
    paused: bool | None = None
    start_position: StartPosition | None = None
    start_offset: int | None = None
    start_timestamp: str | None = None  # RFC 3339
    error_handling: ErrorHandling | None = None
    commit: Commit | None = None


class Evolution(Value, frozen=True):
    add_column: bool | None = None
    add_nullable_column: bool | None = None
    widen_type: bool | None = None
    nullability_relax: bool | None = None
    drop_column: bool | None = None
    narrow_type: bool | None = None
    rename_column: bool | None = None
    reorder_columns: bool | None = None
    nullability_tighten: bool | None = None


class PartitionField(Value, frozen=True):
    column: str
    transform: Transform
    parameter: str | None = None


class SortField(Value, frozen=True):
    column: str
    direction: SortDirection
    nulls_first: bool


class TableRetention(Value, frozen=True):
    snapshot_retention_ms: int | None = None
    max_snapshots: int | None = None
    row_retention_ms: int | None = None


class TableLayout(Value, frozen=True):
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


# Stands in for a policy that cannot be applied. No catalog can be declared under this name, so the
# stream gets no table, and retention waits as it does for any catalog that is missing.
WAITING = MaterializationPolicy(catalog_ref="(waiting)")


def retention_of(policy: MaterializationPolicy) -> TableRetention:
    return (policy.table and policy.table.retention) or TableRetention()

"""The MaterializationPolicy resource, which says how streams become tables."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, AwareDatetime, Field, StrictBool, TypeAdapter, WithJsonSchema

from lakestream.api.column_rules import MAX_HINTS
from lakestream_operator.resources import base
from lakestream_operator.resources.base import Column, Model, Resource, Rule, Status, Text

MAX_PATTERNS = 256


def _timestamp(text: str) -> str:
    try:
        if text[10:11] not in ("T", "t"):
            raise ValueError(text)
        return TypeAdapter(AwareDatetime).validate_python(text).isoformat()
    except ValueError:
        raise ValueError("must be a time with its zone, such as 2026-01-01T00:00:00Z") from None


Timestamp = Annotated[
    str, AfterValidator(_timestamp), WithJsonSchema({"type": "string", "format": "date-time"})
]


class TableNaming(Model):
    """How a table's name is derived from its stream."""

    table_namespace_prefix: Text | None = None
    """The table namespace, taken literally. Default: the stream's namespace."""
    table_name_template: Text
    """The table's name. May use `${stream.namespace}`, `${stream.name}`, `${stream.logicalName}`
    (the topic) and `${stream.property.<key>}`."""


class TableIdentifier(Model):
    """A table's namespace and name."""

    namespace: Text
    """The table namespace; for ClickHouse, the database."""
    name: Text
    """The table's name."""


class Cdc(Model):
    """How change events are read."""

    format: Literal["DEBEZIUM", "FLAT"] | None = None
    """DEBEZIUM (default): change envelopes. FLAT: the row itself carries the operation."""
    operation_field: Text | None = None
    """The field that holds the operation. Default: `op`."""


class ErrorHandling(Model):
    """What happens to a record that cannot become a row."""

    mode: Literal["SUSPEND", "SKIP", "LOG"]
    """LOG (default for APPEND): the record goes to `<table>_dlt`. SUSPEND (default for UPSERT and
    CDC): the table stops before it until policy or schema changes. SKIP: counted and passed."""
    dlq_topic: base.TopicName | None = None
    """With LOG, a topic of the same namespace that also gets each bad record, at least once."""

    rules = (
        Rule(
            "dlqTopic",
            "dlqTopic needs mode LOG",
            "!has(self.dlqTopic) || self.mode == 'LOG'",
            lambda self: self.dlq_topic is None or self.mode == "LOG",
        ),
    )


class Commit(Model):
    """The pace, size and retries of a table's commits."""

    interval: base.Duration | None = None
    """The least time between commits; a full one does not wait. Default: the compactor's
    `interval`."""
    max_retries: base.Count | None = None
    """How often a failed commit is tried again within one pass. Default: 3."""
    retry_delay_ms: base.NonNegative | None = None
    """The wait between those tries. Default: 1000."""
    batch_size: base.Positive | None = None
    """The most records in one commit. Default: 1000000."""

    rules = (base.INTERVAL_IS_NOT_ZERO,)


def _start_needs(position: str, field: str) -> Rule:
    return Rule(
        "startPosition",
        f"startPosition {position} needs {field}",
        f"!has(self.startPosition) || self.startPosition != '{position}' || has(self.{field})",
        lambda self: self.start_position != position or self.has(field),
    )


class Framework(Model):
    """How records are written to a table."""

    write_mode: Literal["APPEND", "UPSERT", "CDC"] | None = None
    """APPEND (default): a row for each record. UPSERT: the newest row for each primary key.
    CDC: inserts, updates and deletes from change events."""
    cdc: Cdc | None = None
    """How change events are read under CDC."""
    paused: StrictBool | None = None
    """Stops writing the table. The stream keeps what the table has not yet taken."""
    start_position: Literal["EARLIEST", "LATEST", "OFFSET", "TIMESTAMP"] | None = None
    """Where a table that holds no offsets starts. Default: EARLIEST."""
    start_offset: base.NonNegative | None = None
    """With OFFSET, the first offset of every partition."""
    start_timestamp: Timestamp | None = None
    """With TIMESTAMP, the time of the first record."""
    error_handling: ErrorHandling | None = None
    """What happens to a record that does not fit the table. Replaces the baseline's whole."""
    commit: Commit | None = None
    """The pace, size and retries of a table's commits."""

    rules = (_start_needs("OFFSET", "startOffset"), _start_needs("TIMESTAMP", "startTimestamp"))


class Evolution(Model):
    """The schema changes that a table may undergo."""

    add_column: StrictBool | None = None
    """Allow a new required field. Default on Iceberg: true."""
    add_nullable_column: StrictBool | None = None
    """Allow a new optional field. Default on Iceberg: true."""
    widen_type: StrictBool | None = None
    """Allow a wider type, such as int to long. Default on Iceberg: true."""
    nullability_relax: StrictBool | None = None
    """Allow a required field to become optional. Default on Iceberg: true."""
    drop_column: StrictBool | None = None
    """Drop the column of a removed field. Default: false."""
    narrow_type: StrictBool | None = None
    """Allow a narrower type. Default: false; every built-in sink refuses true."""
    rename_column: StrictBool | None = None
    """Rename the column of a renamed field. Default: false."""
    reorder_columns: StrictBool | None = None
    """Order the columns as the newest schema does. Default: false."""
    nullability_tighten: StrictBool | None = None
    """Allow an optional field to become required. Default: false; every built-in sink refuses
    true."""
    rescue: StrictBool | None = None
    """Keep a value that does not fit its column in the column `__rescued`. False makes its record
    a bad record. Default: true."""


class ColumnHint(Model):
    """The type of one field."""

    name: Text
    """The field. A dot names a struct's member, also within a list or a map."""
    type: Text
    """`boolean`, `int`, `long`, `float`, `double`, `decimal(P,S)`, `string`, `binary`, `date`,
    `time`, `timestamp`, `timestamptz`, `json` (kept as text), `list<T>` or `map<string,T>`."""
    unit: Literal["s", "ms", "us", "ns"] | None = None
    """For a date, time or timestamp that records give as a number: what the number counts."""


class ComputedColumn(Model):
    """A column that an expression gives."""

    name: Text
    """The column, or with dots a struct's member. It replaces a field of that name."""
    expression: str
    """A SQL expression over one record, as the entries before it have left that."""


class RecordTransform(Model):
    """How records are filtered and reshaped: after `columns`, and in the order of these fields."""

    filter: str | None = None
    """A SQL condition. Only a record for which it is true becomes a row."""
    columns: Annotated[tuple[ComputedColumn, ...], Field(max_length=256)] | None = None
    """Columns to add or to replace."""
    drop: Annotated[tuple[Text, ...], Field(max_length=256)] | None = None
    """Fields that reach no file of the table; a dot names a struct's member. `__key` and
    `__headers` may be among them."""


class PartitionField(Model):
    """One field of a table's partitioning."""

    column: Text
    """A value field, or a column such as `__timestamp` or `__partition`."""
    transform: Literal[
        "IDENTITY", "BUCKET", "TRUNCATE", "YEAR", "MONTH", "DAY", "HOUR", "EXPRESSION"
    ]
    """How the partition value is derived from the column. With EXPRESSION, `column` names a new
    column, which `parameter` computes."""
    parameter: Text | None = None
    """The number of buckets for BUCKET or the width for TRUNCATE, as a string. For EXPRESSION, a
    SQL expression over one record."""

    rules = (
        Rule(
            "parameter",
            'BUCKET and TRUNCATE need a parameter that is a positive number, such as "16"',
            "!(self.transform in ['BUCKET', 'TRUNCATE'])"
            " || has(self.parameter) && self.parameter.matches('^[1-9][0-9]{0,8}$')",
            lambda self: (
                self.transform not in ("BUCKET", "TRUNCATE")
                or bool(re.fullmatch("[1-9][0-9]{0,8}", self.parameter or ""))
            ),
        ),
    )


class SortField(Model):
    """One field of a table's sort order."""

    column: Text
    """The column to sort by."""
    direction: Literal["ASC", "DESC"] = "ASC"
    """Default: ASC."""
    nulls_first: StrictBool = False
    """Default: false."""


class TableRetention(Model):
    """How long a table keeps its history and its rows."""

    snapshot_retention_ms: base.NonNegative | None = None
    """How long a replaced snapshot is kept. Default: the table's own setting; else six hours for
    an Iceberg table that Lakestream created, and the format's default for any other."""
    max_snapshots: base.Positive | None = None
    """The most snapshots kept, whatever their age. Default: no limit."""
    row_retention_ms: base.Positive | None = None
    """How long rows are kept, by `__timestamp`. Default: forever."""


class TableLayout(Model):
    """A table's layout and maintenance."""

    partition_by: Annotated[tuple[PartitionField, ...], Field(max_length=32)] | None = None
    """The table's partitioning. Default: none."""
    sort_by: Annotated[tuple[SortField, ...], Field(max_length=32)] | None = None
    """The order of rows within a file. Default: none."""
    retention: TableRetention | None = None
    """How long snapshots and rows are kept."""
    target_file_size_bytes: base.Positive | None = None
    """The size that data files are written and merged towards. Default: 268435456."""
    compression: Literal["ZSTD", "SNAPPY", "GZIP", "LZ4", "UNCOMPRESSED"] | None = None
    """The Parquet codec. Default: ZSTD."""


TopicPatterns = Annotated[
    tuple[Annotated[str, Field(max_length=249, pattern=r"^[a-zA-Z0-9._*-]+$")], ...],
    Field(max_length=MAX_PATTERNS),
]


class Topics(Model):
    """The topics to which a baseline gives a table."""

    include: TopicPatterns | None = None
    """Only these topics get a table; `*` matches any run of characters. Default: all. An internal
    topic, such as Kafka Connect's, counts only for a pattern that does not end in `*`."""
    exclude: TopicPatterns | None = None
    """These topics get none, even if `include` matches them."""


def _is_keyless(policy: "Baseline") -> bool:
    framework = policy.framework or Framework()
    flat = framework.cdc is not None and framework.cdc.format == "FLAT"
    keyed = framework.write_mode == "UPSERT" or (framework.write_mode == "CDC" and flat)
    return keyed and not policy.primary_key


class Baseline(Model):
    """The fields of a policy that can apply to many streams."""

    catalog_ref: base.Name | None = None
    """The TableCatalog, in the cluster's namespace, that holds the table."""
    table_naming: TableNaming | None = None
    """How tables are named; for a baseline only. Default: `<namespace>.<topic>`."""
    topics: Topics | None = None
    """The topics that get a table without a policy of their own; for a baseline only."""
    default_schema_type: Literal["REGISTRY", "NONE", "JSON"] | None = None
    """How values are read in a topic that has no subject, and whose schema no Stream gives; for a
    baseline only. Default: REGISTRY."""
    columns: Annotated[tuple[ColumnHint, ...], Field(max_length=MAX_HINTS)] | None = None
    """The types of fields, in place of the inferred or declared ones. Changing one retypes its
    column. A stream's entries are merged with the baseline's by name."""
    transform: RecordTransform | None = None
    """Filters records, and computes, masks and drops their fields."""
    zero_copy: StrictBool | None = None
    """The table is the stream's own compacted files, in the built-in Iceberg catalog. Default:
    false."""
    primary_key: Annotated[tuple[Text, ...], Field(max_length=32)] | None = None
    """Value fields, or `__key`; a dot names a struct's member. For DEBEZIUM, by default the record
    key's fields."""
    base_schema_version: base.Positive | None = None
    """The version of the subject that a new table starts from."""
    adopt_existing: StrictBool | None = None
    """Write into a table that this cluster did not create. Default: false."""
    rebuild_token: Annotated[str, Field(max_length=253)] | None = None
    """A new value refills the table from `startPosition`. A live table's `writeMode` or
    `primaryKey` changes only together with it."""
    allow_row_loss: Annotated[str, Field(max_length=253)] | None = None
    """The `rebuildToken` whose rebuild may drop rows that the log cannot refill. Any other such
    rebuild is refused."""
    framework: Framework | None = None
    """How records are written."""
    evolution: Evolution | None = None
    """The schema changes that the table follows. A sink defaults to what it can do."""
    table: TableLayout | None = None
    """The table's layout and maintenance."""

    rules: ClassVar[tuple[Rule, ...]] = (
        Rule(
            "primaryKey",
            "writeMode UPSERT, and CDC in the FLAT format, need a primaryKey",
            "has(self.primaryKey) && size(self.primaryKey) > 0"
            " || !has(self.framework) || !has(self.framework.writeMode)"
            " || self.framework.writeMode == 'APPEND'"
            " || self.framework.writeMode == 'CDC' && !(has(self.framework.cdc)"
            " && has(self.framework.cdc.format) && self.framework.cdc.format == 'FLAT')",
            lambda self: not _is_keyless(self),
        ),
    )


def _needs_stream(field: str) -> Rule:
    return Rule(
        field,
        f"{field} needs streamRef: it cannot be part of a namespace's baseline",
        f"has(self.streamRef) || !has(self.{field})",
        lambda self: self.stream_ref is not None or not self.has(field),
    )


def _only_for_baselines(field: str, instead: str) -> Rule:
    return Rule(
        field,
        f"{field} is for a namespace's baseline; with streamRef, use {instead}",
        f"!has(self.streamRef) || !has(self.{field})",
        lambda self: self.stream_ref is None or not self.has(field),
    )


class PolicySpec(Baseline):
    """What is wanted of a policy."""

    cluster_ref: base.ClusterRef
    """The cluster. Immutable."""
    stream_ref: base.LocalRef | None = None
    """The Stream that this policy is for; its fields override the baseline's. Absent: this is the
    baseline for every topic of the namespace. It can be changed, but neither added nor removed."""
    enabled: StrictBool | None = None
    """False gives the stream no table, whatever the baseline says, until another policy names
    the stream. Needs `streamRef`."""
    additional: StrictBool = False
    """Gives the stream one more table, beside its main one. Needs `streamRef` and
    `tableIdentifier`."""
    table_identifier: TableIdentifier | None = None
    """The exact table. Needs `streamRef`."""
    connection_overrides: dict[str, str] | None = None
    """Replaces connection keys that the catalog lists in `allowedOverrides`. Needs `streamRef`."""
    suspend: StrictBool = False
    """The operator leaves this resource alone; data keeps flowing."""

    rules = (
        *Baseline.rules,
        base.CLUSTER_REF_IS_IMMUTABLE,
        Rule(
            "streamRef",
            "streamRef cannot be added or removed; create another resource instead",
            "has(self.streamRef) == has(oldSelf.streamRef)",
        ),
        _needs_stream("tableIdentifier"),
        _needs_stream("connectionOverrides"),
        Rule(
            "additional",
            "an additional table needs streamRef and tableIdentifier",
            "!has(self.additional) || !self.additional || has(self.tableIdentifier)",
            lambda self: not self.additional or self.table_identifier is not None,
        ),
        Rule(
            "enabled",
            "enabled: false needs streamRef; to withdraw a baseline, delete it",
            "has(self.streamRef) || !has(self.enabled) || self.enabled",
            lambda self: self.stream_ref is not None or self.enabled is not False,
        ),
        _only_for_baselines("tableNaming", instead="tableIdentifier"),
        _only_for_baselines("topics", instead="enabled"),
        _only_for_baselines("defaultSchemaType", instead="the Stream's schema.type"),
        Rule(
            "catalogRef",
            "a namespace's baseline needs catalogRef",
            "has(self.streamRef) || has(self.catalogRef)",
            lambda self: self.stream_ref is not None or self.catalog_ref is not None,
        ),
    )


class StreamCounts(Model):
    """How many streams a policy applies to."""

    total: int = 0
    """The streams that have a table under this policy."""
    running: int = 0
    """Those whose table is RUNNING."""


class PolicyStatus(Status):
    """What the operator found of a policy."""

    streams: StreamCounts | None = None
    """The streams that this policy applies to."""


class MaterializationPolicy(Resource):
    """Makes one Stream, or every topic of a namespace, a table in a TableCatalog."""

    kind = "MaterializationPolicy"
    plural = "materializationpolicies"
    short_name = "lsmp"
    status_model = PolicyStatus
    columns = (
        Column("Cluster", ".spec.clusterRef.name"),
        Column("Stream", ".spec.streamRef.name"),
        Column("Catalog", ".spec.catalogRef"),
        Column("Mode", ".spec.framework.writeMode", wide=True),
        Column("Streams", ".status.streams.total", "integer"),
        Column("Running", ".status.streams.running", "integer"),
    )

    spec: PolicySpec

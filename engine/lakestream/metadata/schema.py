"""Defines the SQL tables of the cluster and its logs. Times are the database's, in ms."""

from typing import Any

import sqlalchemy as sa

from lakestream.api.units import INT64_MAX

SCHEMA = sa.MetaData()


def _key(name: str, kind: Any = sa.BigInteger) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _number(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, nullable=False, server_default="0")


def _required(name: str, kind: Any = sa.Text) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


cluster = sa.Table(
    "cluster",
    SCHEMA,
    _key("id"),
    _required("cluster_id"),
    _number("format"),
    _number("watermark"),
    _number("catalog_version"),
    _number("catalog_removal_version"),
    _number("next_log_id"),
    _number("next_producer_id"),
)

catalog_entries = sa.Table(
    "catalog_entries",
    SCHEMA,
    _key("kind", sa.Text),
    _key("key", sa.Text),
    _number("version"),
    _required("body"),
    sa.Index("catalog_entries_version", "version"),
)

# Only the primary key is indexed: every commit updates these rows. On PostgreSQL the keys of
# `logs`, `writers` and `producers` gain a column, so ON CONFLICT cannot name them: see
# `primary_keys.py`, and go through `log/rows.py`.
logs = sa.Table(
    "logs",
    SCHEMA,
    _key("id"),
    _number("state"),
    _number("start_offset"),
    _number("end_offset"),
    _number("compacted_offset"),
    _number("materialized_offset"),
    _number("merged_offset"),
    _number("cleaned_offset"),
    _number("tombstone_offset"),
    _number("tombstone_time"),
    _number("append_time"),
    _number("appended_bytes"),
    _number("waiting_bytes"),
    _number("waiting_since"),
    _number("inline_bytes"),
    sa.Column("open_offset", sa.BigInteger, nullable=False, server_default=str(INT64_MAX)),
    _number("aborted_records"),
)

log_index = sa.Table(
    "log_index",
    SCHEMA,
    _key("log_id"),
    _key("end_offset"),
    _number("start_offset"),
    _number("tier"),
    _number("records"),
    _number("size"),
    _number("max_timestamp"),
    _number("first_append_time"),
    _number("append_time"),
    _required("log_append_time", sa.Boolean),
    sa.Column("object_key", sa.Text),
    _required("extents", sa.LargeBinary),
    _number("checksum"),
    _required("row_groups", sa.LargeBinary),
    sa.Column("inline", sa.LargeBinary),
    sa.Column("producer_id", sa.BigInteger),  # Of the transaction that wrote a loose entry.
    sa.Index("log_index_object", "object_key"),
)

# The columns that `log_index` also has describe the object, which may have left the index.
pins = sa.Table(
    "pins",
    SCHEMA,
    _key("table_namespace", sa.Text),
    _key("table_name", sa.Text),
    _key("object_key", sa.Text),
    *map(_number, ("log_id", "partition_number", "start_offset", "end_offset", "records", "size")),
    *map(_number, ("plain_size", "min_offset", "max_offset", "min_timestamp", "max_timestamp")),
    *map(_number, ("first_append_time", "append_time", "checksum")),
    _number("dropped"),  # The sequence number of the first snapshot without the file, or 0.
    _required("shared", sa.Boolean),
    _required("extents", sa.LargeBinary),
    _required("row_groups", sa.LargeBinary),
    sa.Index("pins_object", "object_key"),
    sa.Index("pins_log", "log_id"),
)

transactional_ids = sa.Table(
    "transactional_ids",
    SCHEMA,
    _key("id", sa.Text),
    _key("version"),  # Each id has one row: see `primary_keys`.
    sa.Column("namespace", sa.Text, nullable=False, index=True),
    sa.Column("producer_id", sa.BigInteger, nullable=False, index=True),
    sa.Column("state", sa.Text, nullable=False, index=True),
    _required("started_at", sa.BigInteger),
    sa.Column("due_at", sa.BigInteger, nullable=False, index=True),
    _required("document", sa.LargeBinary),
)

open_ranges = sa.Table(
    "open_ranges", SCHEMA, _key("log_id"), _key("first_offset"), _number("producer_id")
)

objects = sa.Table("objects", SCHEMA, _key("key", sa.Text), _number("state"), _number("since"))

writers = sa.Table(
    "writers",
    SCHEMA,
    _key("id", sa.Text),
    _number("sequence"),
    _number("commit_time"),
    _required("outcomes", sa.LargeBinary),
)

producers = sa.Table(
    "producers",
    SCHEMA,
    _key("log_id"),
    _key("producer_id"),
    _number("epoch"),
    _number("append_time"),
    _required("batches", sa.LargeBinary),
)

leases = sa.Table("leases", SCHEMA, _key("name", sa.Text), _required("token"), _number("expires"))

members = sa.Table("members", SCHEMA, _key("id", sa.Text), _number("expires"), _required("body"))

cursors = sa.Table(
    "cursors",
    SCHEMA,
    _key("log_id"),
    _key("name", sa.Text),
    _number("mark_delete"),
    _required("state"),
)

mirror_logs = sa.Table(
    "mirror_logs",
    SCHEMA,
    _key("log_id"),
    *map(_number, ("leader_epoch", "last_offset", "last_timestamp", "complete_at", "missed")),
    _required("problem"),
    _required("stopped", sa.Boolean),
    _required("may_lack_tombstones", sa.Boolean),
)

mirror_statuses = sa.Table(
    "mirror_statuses", SCHEMA, _key("name", sa.Text), _number("reported_at"), _required("body")
)

# Triggers fill it. `txn` is PostgreSQL's transaction id, and on SQLite the row's own number.
journal_outbox = sa.Table(
    "journal_outbox",
    SCHEMA,
    _required("txn", sa.BigInteger().with_variant(sa.Integer, "sqlite")),
    _required("time", sa.BigInteger),
    _required("name"),
    _required("keys"),
    sa.Index("journal_outbox_txn", "txn"),
)

journal_position = sa.Table(
    "journal_position",
    SCHEMA,
    _key("id"),
    sa.Column("triggers", sa.Text, nullable=False, server_default=""),
    *map(_number, ("generation", "cut", "cut_id", "cut_time", "shipped_size")),
    *map(_number, ("checkpoint_time", "checkpoint_size", "checkpoint_cut", "kept_cut")),
    *map(_number, ("checkpoint_inline", "kept_size")),
    # While this server runs, the outbox has no row below `first_txn`.
    sa.Column("server", sa.Text, nullable=False, server_default=""),
    _number("first_txn"),
    _number("recovery"),  # The fence of the one recovery that may write to this database.
)

journal_uploads = sa.Table("journal_uploads", SCHEMA, _key("cut_id"), _number("expires"))

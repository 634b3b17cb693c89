"""The catalog, the logs and their upkeep."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _create(table: str, keys: str, numbers: str, others: str = "") -> None:
    """A column is `name` for a 64-bit integer or `name:type`; `?` after it allows null."""
    types = {"": sa.BigInteger, "text": sa.Text, "bytes": sa.LargeBinary, "bool": sa.Boolean}
    columns: list[sa.Column[Any]] = []
    for column in keys.split():
        name, _, kind = column.partition(":")
        columns.append(sa.Column(name, types[kind], primary_key=True, autoincrement=False))
    for name in numbers.split():
        columns.append(sa.Column(name, sa.BigInteger, nullable=False, server_default="0"))
    for column in others.split():
        name, _, kind = column.removesuffix("?").partition(":")
        columns.append(sa.Column(name, types[kind], nullable=column.endswith("?")))
    op.create_table(table, *columns)


def upgrade() -> None:
    _create(
        "cluster",
        "id",
        "format watermark catalog_version catalog_removal_version next_log_id next_producer_id",
        "cluster_id:text",
    )
    _create("catalog_entries", "kind:text key:text", "version", "body:text")
    op.create_index("catalog_entries_version", "catalog_entries", ["version"])
    _create(
        "logs",
        "id",
        "state start_offset end_offset compacted_offset materialized_offset merged_offset "
        "cleaned_offset tombstone_offset tombstone_time append_time appended_bytes waiting_bytes "
        "waiting_since inline_bytes",
    )
    _create(
        "log_index",
        "log_id end_offset",
        "start_offset tier records size max_timestamp first_append_time append_time checksum",
        "log_append_time:bool object_key:text? extents:bytes row_groups:bytes inline:bytes?",
    )
    op.create_index("log_index_object", "log_index", ["object_key"])
    _create("objects", "key:text", "state since")
    _create("writers", "id:text", "sequence commit_time", "outcomes:bytes")
    _create("producers", "log_id producer_id", "epoch append_time", "batches:bytes")
    _create("leases", "name:text", "expires", "token:text")
    _create("members", "id:text", "expires", "body:text")
    _create("cursors", "log_id name:text", "mark_delete", "state:text")
    if op.get_bind().dialect.name == "postgresql":
        # Room on the page lets the update of each commit skip the index.
        for table in ("logs", "producers", "writers"):
            op.execute(f"ALTER TABLE {table} SET (fillfactor = 70)")

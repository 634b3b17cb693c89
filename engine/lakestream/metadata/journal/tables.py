"""Says of every table of the metadata store whether the journal has its rows, and by which key."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

Key = tuple[int | str, ...]


class Journalled(NamedTuple):
    """How the journal follows one table."""

    key: tuple[str, ...]  # It names one row, and no update changes it.
    bulky: tuple[str, ...] = ()  # The columns that can be large.
    newest: str = ""  # The column that a commit raises: see `primary_keys`.
    # Changing only these is no change, so that an idle cluster ships nothing.
    ignored: tuple[str, ...] = ()


class Page(msgspec.Struct, array_like=True):
    """Some rows of one table as they are, and the keys of some that are gone."""

    table: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    deleted: Sequence[Sequence[Any]] = ()


JOURNALLED = {
    "cluster": Journalled(("id",), ignored=("watermark",)),
    "catalog_entries": Journalled(("kind", "key"), ("body",)),
    "logs": Journalled(("id",), newest="end_offset"),
    "log_index": Journalled(("log_id", "end_offset"), ("inline", "row_groups", "extents")),
    "objects": Journalled(("key",)),
    "producers": Journalled(("log_id", "producer_id"), newest="append_time"),
    "cursors": Journalled(("log_id", "name"), ("state",)),
    "mirror_logs": Journalled(("log_id",)),
    "transactional_ids": Journalled(("id",), ("document",), newest="version"),
    "open_ranges": Journalled(("log_id", "first_offset")),
    "staged_offsets": Journalled(("group_name", "producer_id", "started_at", "log_id")),
    "groups": Journalled(("name",), ("document",)),
    "group_members": Journalled(("id",), ignored=("heard_at",)),
    "group_offsets": Journalled(
        ("group_name", "log_id"), ignored=("committed_at", "connection_id")
    ),
    "group_configs": Journalled(("namespace", "name")),
    "registry_state": Journalled(("id",)),
    "registry_schemas": Journalled(("id",), ("text", "contract")),
    "registry_forms": Journalled(("schema_id", "normalized"), ("own", "printed")),
    "registry_references": Journalled(("schema_id", "position")),
    "registry_subjects": Journalled(("name",), ("config",)),
    "registry_versions": Journalled(("subject", "version")),
    "registry_defaults": Journalled(("namespace",)),
    "registry_default_configs": Journalled(("namespace",), ("config",)),
    "materializations": Journalled(("stream_id",), ("body",), ignored=("due",)),
    "iceberg_pointers": Journalled(("namespace", "name")),
    "pins": Journalled(("table_namespace", "table_name", "object_key"), ("row_groups",)),
}

# What only running processes need, or what they find out again.
TRANSIENT = (
    *("leases", "members", "writers", "group_clock", "table_catalog_checks", "mirror_statuses"),
    *("journal_outbox", "journal_position", "journal_uploads", "lakestream_version"),
)

"""Reads and edits the stored catalog. An edit locks the cluster row, and raises its version."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from lakestream.api import safeguards, unknown_fields
from lakestream.api.catalog import ENTRY_TYPES, Catalog, Changes, Draft
from lakestream.api.errors import FormatTooNew
from lakestream.api.logs import LogState
from lakestream.api.values import Value
from lakestream.metadata import dialect, mirrors
from lakestream.metadata.cluster import formats
from lakestream.metadata.log import rows as logs
from lakestream.metadata.schema import catalog_entries as entries
from lakestream.metadata.schema import cluster

_T = TypeVar("_T")


def refreshed(connection: sa.Connection, known: Catalog) -> Catalog:
    """Returns `known` brought up to date, reading only the entries that have changed."""
    versions = sa.select(cluster.c.catalog_version, cluster.c.catalog_removal_version)
    version, removal_version = connection.execute(versions).one()
    if version == known.version:
        return known
    # One statement, so that the entries and the version are of one moment.
    changed = entries.c.version > known.version
    removals = cluster.c.catalog_removal_version > known.version
    rows = connection.execute(
        versions.add_columns(entries.c.kind, entries.c.key, sa.case((changed, entries.c.body)))
        .select_from(cluster)
        .outerjoin(entries, changed | removals)
    ).all()
    version, removal_version = rows[0].catalog_version, rows[0].catalog_removal_version
    changes: Changes = {}
    if removal_version > known.version:
        present = {(kind, key) for _, _, kind, key, _ in rows}
        held = ((kind, key) for kind in ENTRY_TYPES for key in getattr(known, kind))
        changes = dict.fromkeys(entry for entry in held if entry not in present)
    for _, _, kind, key, body in rows:
        if body is not None and kind in ENTRY_TYPES:
            changes[kind, key] = _decoded(kind, key, body)
    return known.after(changes, version)


def edit(
    connection: sa.Connection, known: Catalog, change: Callable[[Draft], _T]
) -> tuple[Catalog, _T]:
    """Applies `change` to a draft and stores it. Returns the new catalog and `change`'s result."""
    locked = sa.select(cluster.c.next_log_id).with_for_update()
    next_log_id = connection.execute(locked).scalar_one()
    base = refreshed(connection, known)
    draft = Draft(base, next_log_id)
    result = change(draft)
    if not draft.changes:
        return base, result
    unread = _protect(connection, base, draft)
    formats.require(connection, formats.needed_for(draft.changes))
    logs.create(connection, draft.new_logs)
    mirrors.follow_edit(connection, base, draft)
    counters = {"catalog_version": draft.version, "next_log_id": draft.next_log_id}
    stored = _bodies(connection, [(k, key) for k, key in draft.changes if key in getattr(base, k)])
    written = [
        (kind, key, draft.version, unknown_fields.rewritten(stored.get((kind, key)), value))
        for (kind, key), value in draft.changes.items()
        if value is not None
    ]
    dialect.put_rows(connection, entries, ("kind", "key", "version", "body"), written, replace=True)
    removed = [entry for entry, value in draft.changes.items() if value is None]
    for kind in {kind for kind, _ in removed}:
        keys = dialect.among(connection, entries.c.key, [k for of, k in removed if of == kind])
        connection.execute(entries.delete().where(entries.c.kind == kind, keys))
        counters["catalog_removal_version"] = draft.version
    connection.execute(cluster.update().values(counters))
    logs.lock(connection, [*draft.retired_logs, *draft.purged_logs, *unread])
    logs.set_materialized(connection, dict.fromkeys(unread, 0))
    logs.close(connection, draft.retired_logs, LogState.RETIRED)
    logs.close(connection, draft.purged_logs, LogState.PURGED)
    return base.after(draft.changes, draft.version), result


def _protect(connection: sa.Connection, base: Catalog, draft: Draft) -> list[int]:
    """Adds the safeguards that keep this edit from deleting records by accident.

    Returns the logs whose `materialized` offset no longer holds for their tables.
    """
    streams = safeguards.at_risk(base, draft)
    if not streams:
        return []
    had = [base.streams[stream.full_name].log_ids for stream in streams]
    rows = logs.load(connection, [log_id for log_ids in had for log_id in log_ids])
    now_ms = dialect.now_ms(connection)
    for stream, log_ids in zip(streams, had, strict=True):
        bounds = [rows[log_id].bounds for log_id in log_ids]
        fields: dict[str, Any] = safeguards.protected(base, draft, stream, bounds, now_ms)
        draft.update_stream(stream, **fields)
    anew = (stream for stream in streams if safeguards.starts_anew(base, draft, stream))
    return [log_id for stream in anew for log_id in stream.log_ids]


def _decoded(kind: str, key: str, body: str) -> Value:
    try:
        return msgspec.json.decode(body, type=ENTRY_TYPES[kind])
    except msgspec.ValidationError as error:
        raise FormatTooNew(
            f"this release cannot read the catalog's entry {key} ({error}): upgrade Lakestream"
        ) from None


def _bodies(connection: sa.Connection, names: list[tuple[str, str]]) -> dict[tuple[str, str], str]:
    if not names:
        return {}
    query = sa.select(entries.c.kind, entries.c.key, entries.c.body).where(
        entries.c.kind.in_({kind for kind, _ in names}),
        dialect.among(connection, entries.c.key, [key for _, key in names]),
    )
    return {(kind, key): body for kind, key, body in connection.execute(query)}

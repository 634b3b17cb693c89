"""Lists the tables of a stream: its main table, and one for each additional policy.

Each table sees the stream with its own policy in place of `Stream.policy`, so that whatever holds
for a stream's one table holds for each of several.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from lakestream.api.catalog import Catalog, table_of
from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import WAITING
from lakestream.api.resolution import Resolution
from lakestream.api.streams import PolicyLevel, Stream

MAIN = ""  # In place of an additional policy's name.
MAX_ADDITIONAL = 32


class DeclaredTable(NamedTuple):
    """One table that policies give a stream."""

    key: str  # Of its progress and its lease. The main table's is the stream's id.
    policy_name: str  # Of its additional policy, or `MAIN`.
    stream: Stream  # As this table sees it.
    resolution: Resolution


def seen_by(stream: Stream, policy_name: str) -> Stream:
    """Returns the stream as the table of that additional policy, or the main table, sees it."""
    if policy_name == MAIN:
        return stream
    policy = stream.additional[policy_name]
    if policy != WAITING:
        # A baseline's zeroCopy is for main tables, beside which a typed table may stand.
        policy = replace(policy, zero_copy=bool(policy.zero_copy))
    kept = tuple(each for each in stream.kept_transforms if each.level != PolicyLevel.STREAM)
    return replace(stream, policy=policy, kept_transforms=kept)


def views(stream: Stream) -> dict[str, Stream]:
    """Returns the stream as each of its policies sees it, by the policy's name."""
    return {name: seen_by(stream, name) for name in (MAIN, *sorted(stream.additional))}


def target_of(table: Resolution) -> str:
    """Returns a digest of where a table is."""
    place = (table.catalog.name, table.policy.connection_overrides or {}, table.table)
    plain = msgspec.to_builtins(place, str_keys=True)
    return hashlib.sha256(msgspec.json.encode(plain, order="sorted")).hexdigest()[:32]


def additional_key(stream_id: str, target: str) -> str:
    """An additional table's key goes by its place, and so outlasts a policy that is renamed."""
    return f"{stream_id}/{target}"


def stream_id_of(key: str) -> str:
    return key.partition("/")[0]


def tables_of(catalog: Catalog, stream: Stream) -> list[DeclaredTable]:
    """Returns the tables that can be written, the main one first. No two are the same."""
    found: dict[str, DeclaredTable] = {}
    for name in sorted(stream.additional):
        view = seen_by(stream, name)
        if table := table_of(catalog, view):
            key = additional_key(stream.id, target_of(table))
            view = replace(view, redrives=stream.additional_redrives.get(key, 0))
            found.setdefault(key, DeclaredTable(key, name, view, table))
    main = table_of(catalog, stream)
    if main is None or (found and additional_key(stream.id, target_of(main)) in found):
        return list(found.values())
    return [DeclaredTable(stream.id, MAIN, stream, main), *found.values()]


def table_at(catalog: Catalog, key: str) -> DeclaredTable | None:
    stream = catalog.by_id.get(stream_id_of(key))
    return next((t for t in tables_of(catalog, stream) if t.key == key), None) if stream else None


def chosen_table(catalog: Catalog, stream: Stream, name: str = "") -> DeclaredTable:
    """Finds the table that a person means, as `chosen_among` does."""
    if not (tables := tables_of(catalog, stream)):
        topic = stream.topic or stream.name
        raise InvalidArgument(f"{topic} has no table; a MaterializationPolicy gives it one")
    return chosen_among(tables, name)


def chosen_among(tables: Sequence[DeclaredTable], name: str) -> DeclaredTable:
    """Finds one of a stream's tables by its name or its additional policy's.

    Without a name that is the main table, or the only one. Raises `InvalidArgument`.
    """
    topic = tables[0].stream.topic or tables[0].stream.name
    found = [table for table in tables if table.policy_name == name] or [
        table for table in tables if not name or name in _names(table.resolution)
    ]
    if len(found) != 1:
        names = ", ".join(table.resolution.full_name for table in found or tables)
        problem = "several tables" if found else f"no table {name[:300]}"
        raise InvalidArgument(f"{topic} has {problem}; give --table one of {names}")
    return found[0]


def _names(table: Resolution) -> tuple[str, ...]:
    return table.full_name, f"{table.table.namespace}.{table.table.name}", table.table.name

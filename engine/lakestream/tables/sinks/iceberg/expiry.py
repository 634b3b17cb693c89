"""Decides which snapshots and refs expire, by the retention policy of Iceberg's specification.

It keeps more than the specification asks in one way. A snapshot's age counts from when it stopped
being the newest, since it had readers until then.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import Snapshot

from lakestream.tables.sinks.iceberg import layout
from lakestream.tables.sinks.iceberg.history import ancestors, in_order
from lakestream.tables.toolkit.files import DAY_MS, HOUR_MS

# Each commit rewrites the list of snapshots, so a busy table that states no age keeps a short one.
_OWN_AGE_MS = 6 * HOUR_MS
_KEPT_FOR_A_DAY = 100


class Expiry(NamedTuple):
    """The names of the refs, and the ids of the snapshots, to remove."""

    refs: list[str]
    snapshots: list[int]


def states_retention(metadata: TableMetadata) -> bool:
    """Return whether the table or one of its refs says how long snapshots are kept."""
    return any(name.startswith("history.expire.") for name in metadata.properties) or any(
        name != MAIN_BRANCH or ref.max_snapshot_age_ms or ref.min_snapshots_to_keep
        for name, ref in metadata.refs.items()
    )


def due(metadata: TableMetadata, now_ms: int, limit: int | None) -> Expiry | None:
    """Return all that is past its retention, but only once some of it is overdue.

    The slack spares most commits an expiry. `limit` is the policy's `maxSnapshots`.
    """
    refs = _expired_refs(metadata, now_ms)
    over = limit is not None and len(metadata.snapshots) > limit
    if not refs and not over and not _expired(metadata, now_ms, refs, limit, with_slack=True):
        return None
    snapshots = _expired(metadata, now_ms, refs, limit, with_slack=False)
    return Expiry(refs, snapshots) if refs or snapshots else None


def _expired_refs(metadata: TableMetadata, now_ms: int) -> list[str]:
    default = layout.number(metadata.properties, layout.REF_AGE)
    return [
        name
        for name, ref in metadata.refs.items()
        if name != MAIN_BRANCH
        and (head := metadata.snapshot_by_id(ref.snapshot_id))
        and now_ms - head.timestamp_ms > (ref.max_ref_age_ms or default)
    ]


def _expired(
    metadata: TableMetadata,
    now_ms: int,
    gone: Collection[str],
    limit: int | None,
    *,
    with_slack: bool,
) -> list[int]:
    properties, snapshots = metadata.properties, in_order(metadata)
    least = max(1, layout.number(properties, layout.MIN_SNAPSHOTS))
    own = layout.SNAPSHOT_AGE not in properties and layout.was_created_here(properties)

    def unexpired(line: list[Snapshot], stated: int | None) -> Iterator[Snapshot]:
        """Of snapshots that followed one another, newest first, those within their age."""
        table_age = layout.number(properties, layout.SNAPSHOT_AGE)
        yield from line[:1]
        for n, (successor, snapshot) in enumerate(itertools.pairwise(line), 1):
            default = DAY_MS if n < (limit or _KEPT_FOR_A_DAY) else _OWN_AGE_MS
            age = stated or (default if own else table_age)
            slack = min(age // 10, HOUR_MS) if with_slack else 0
            if now_ms - max(successor.timestamp_ms, snapshot.timestamp_ms) >= age + slack:
                return
            yield snapshot

    pinned: set[int] = set()  # These stay whatever the limit.
    kept: set[int] = set()
    on_a_branch: set[int] = set()
    for name, ref in metadata.refs.items():
        if name in gone:
            continue
        pinned.add(ref.snapshot_id)
        if ref.snapshot_ref_type == SnapshotRefType.BRANCH:
            line = ancestors(metadata, ref.snapshot_id)
            on_a_branch.update(s.snapshot_id for s in line)
            pinned.update(s.snapshot_id for s in line[: ref.min_snapshots_to_keep or least])
            within = (s.snapshot_id for s in unexpired(line, ref.max_snapshot_age_ms))
            (kept if name == MAIN_BRANCH else pinned).update(within)
    # Staged and rolled-back snapshots are on no branch, and go by the table's age.
    kept.update({s.snapshot_id for s in unexpired(snapshots[::-1], None)} - on_a_branch)

    if limit is not None and len(snapshots) > limit:
        # Go a tenth below the limit, so that the next commits need no expiry.
        kept &= {s.snapshot_id for s in snapshots[-(limit - limit // 10) :]}
    kept |= pinned
    return [s.snapshot_id for s in snapshots if s.snapshot_id not in kept]

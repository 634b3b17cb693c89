"""What keeps an edit from destroying or misreading the records that a stream already has.

A resource may be absent, late or mistyped. So a table whose policy goes keeps its hold on the log
for seven days, and topic configs that delete more wait for the grace period. Both are kept on the
stream in the catalog, and count until GC removes them.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from lakestream.api import topics
from lakestream.api.catalog import Catalog, Draft
from lakestream.api.errors import InvalidArgument
from lakestream.api.logs import Bounds
from lakestream.api.policy import WAITING
from lakestream.api.resolution import Resolution
from lakestream.api.streams import (
    DeferredConfig,
    FormerSchema,
    Framing,
    SchemaType,
    Stream,
    TableHold,
)
from lakestream.api.topics import TopicSettings

HOLD_MS = 7 * 86_400_000

_CLEANUP = "cleanup.policy"
# A lower value of any of these deletes more. A negative one is unlimited.
_LIMITS = ("retention.ms", "retention.bytes", "delete.retention.ms", "min.compaction.lag.ms")


def at_risk(before: Catalog, draft: Draft) -> list[Stream]:
    """The streams that were there before the edit, and whose records it may bear on."""
    names = {key for kind, key in draft.changes if kind == "streams"}
    if draft.from_resources:
        spaces = {n for n in before.namespaces if before.baseline(n) != draft.baseline(n)}
        names.update(n for n, each in draft.streams.items() if each.namespace in spaces)
    return [draft.streams[n] for n in sorted(names) if n in draft.streams and n in before.streams]


def protected(
    before: Catalog, draft: Draft, stream: Stream, bounds: Sequence[Bounds], now_ms: int
) -> dict[str, object]:
    """The fields that the edited stream needs. `bounds` are those of the logs that it had."""
    old = before.streams[stream.full_name]
    until_ms = now_ms + draft.settings.grace_period_ms
    fields: dict[str, object] = {
        "former_schemas": _former_schemas(old, stream, bounds),
        "deferred": _deferred(old, stream, until_ms)
        if draft.from_resources
        else _kept(old, stream),
    }
    if draft.from_resources:
        fields["holds"] = _holds(before, draft, stream, bounds, now_ms)
    return fields


def settings_in_force(stream: Stream) -> TopicSettings:
    """What retention and key compaction go by."""
    if stream.deferred is None:
        return TopicSettings.of(stream.config)
    former = stream.deferred.former.items()
    gentler = {name: _gentler(name, value, _value(stream.config, name)) for name, value in former}
    return TopicSettings.of(stream.config | gentler)


def waits_for_table(catalog: Catalog, stream: Stream) -> bool:
    """A table whose name cannot be resolved, or whose catalog is missing, is still wanted."""
    try:
        return catalog.intended(stream) is not None
    except InvalidArgument:
        return True


def deletable_below(catalog: Catalog, stream: Stream, log_id: int, bounds: Bounds) -> int:
    """The offset from which on the log's records are kept for tables."""
    limits = [bounds.materialized if waits_for_table(catalog, stream) else bounds.end]
    if stream.holds:
        partition = stream.log_ids.index(log_id)
        limits += (_at(hold.offsets, partition) for hold in stream.holds)
    return min(limits)


def intended_table(catalog: Catalog, stream: Stream) -> Resolution | None:
    """`Catalog.intended`, or None where that is no table that anything could be written to."""
    try:
        return None if stream.policy == WAITING else catalog.intended(stream)
    except InvalidArgument:
        return None


def _holds(
    before: Catalog, draft: Draft, stream: Stream, bounds: Sequence[Bounds], now_ms: int
) -> tuple[TableHold, ...]:
    old, namespace = before.streams[stream.full_name], stream.namespace
    had, has = intended_table(before, old), intended_table(draft, stream)
    own_changed, own_gone = stream.policy != old.policy, stream.policy in (None, WAITING)
    baseline_gone = _has_baseline(before, namespace) and not _has_baseline(draft, namespace)
    baseline_set = not baseline_gone and before.baseline(namespace) != draft.baseline(namespace)
    settled = has is not None or draft.opts_out(stream)

    def is_replaced(hold: TableHold) -> bool:
        # A hold on the table that is wanted again lasts until a compactor has gone back to it.
        if not settled or (has and has.full_name == hold.table):
            return False
        return (own_changed and not own_gone) or (baseline_set and not hold.own)

    holds = [hold for hold in stream.holds if not is_replaced(hold)]
    if had is None or (has and has.full_name == had.full_name):
        return tuple(holds)
    own = own_changed and own_gone
    inherited = baseline_gone and not (own_changed and not own_gone) and stream.policy is None
    if (own or inherited or not settled) and all(hold.table != had.full_name for hold in holds):
        chosen = old.policy.catalog_ref if own and old.policy and has is None else None
        offsets = tuple(log.materialized for log in bounds)
        holds.append(TableHold(had.full_name, own, offsets, now_ms + HOLD_MS, chosen or ""))
    return tuple(holds)


def _has_baseline(catalog: Catalog, namespace: str) -> bool:
    known = catalog.namespaces.get(namespace)
    return bool(known and known.materialization and known.materialization.catalog_ref)


def _deferred(old: Stream, stream: Stream, until_ms: int) -> DeferredConfig | None:
    in_force = old.config | (old.deferred.former if old.deferred else {})
    former = _tightened(in_force, stream.config)
    if old.deferred and not _tightened(old.config, stream.config):
        until_ms = old.deferred.until_ms
    return DeferredConfig(former, until_ms) if former else None


def _kept(old: Stream, stream: Stream) -> DeferredConfig | None:
    """A config that a client sets acts at once."""
    if stream.deferred is None:
        return None
    untouched = {
        name: value
        for name, value in stream.deferred.former.items()
        if _value(old.config, name) == _value(stream.config, name)
    }
    return replace(stream.deferred, former=untouched) if untouched else None


def _tightened(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """The values in `before` of the configs under which `after` deletes more."""
    values = {name: (_value(before, name), _value(after, name)) for name in (_CLEANUP, *_LIMITS)}
    return {name: old for name, (old, new) in values.items() if _gentler(name, old, new) != new}


def _gentler(name: str, old: str, new: str) -> str:
    """The value that deletes only what both would."""
    if name == _CLEANUP:
        return ",".join(part for part in topics.list_items(new) if part in topics.list_items(old))
    return max(new, old, key=lambda value: (int(value) < 0, int(value)))


def _value(config: Mapping[str, str], name: str) -> str:
    return config.get(name, topics.CONFIGS[name].default)


def _former_schemas(
    old: Stream, stream: Stream, bounds: Sequence[Bounds]
) -> tuple[FormerSchema, ...]:
    if stream.schema == old.schema:
        return stream.former_schemas
    history = list(stream.former_schemas)
    ends = tuple(log.end for log in bounds)
    # JSON names its fields, and a framed value its schema. These say nothing of themselves.
    opaque = old.schema.type in (SchemaType.AVRO, SchemaType.PROTOBUF)
    written = any(end > (_at(history[-1].ends, p) if history else 0) for p, end in enumerate(ends))
    if opaque and old.schema.framing is Framing.NONE and written:
        history.append(FormerSchema(old.schema, ends))
    return tuple(
        former
        for former in history
        if any(end > log.start for end, log in zip(former.ends, bounds, strict=False))
    )


def _at(offsets: Sequence[int], partition: int) -> int:
    """A partition that was added since counts from its start."""
    return offsets[partition] if partition < len(offsets) else 0

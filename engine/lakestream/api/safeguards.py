"""Keeps an edit from destroying or misreading the records that a stream already has.

A resource may be absent, late or mistyped, so there are four safeguards. Each is kept on the stream
in the catalog. Holds and deferrals count until GC removes them.

- Hold: when a table's policy goes, the records that the table lacks are kept for seven days.
- Deferral: a topic config that deletes more waits for the grace period.
- Confinement: a stream whose policy goes gets no table elsewhere, until a policy replaces that one.
- Former schemas: records that do not name their schema are read with the one that they had.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from lakestream.api import kept_transforms, streams, tables, topics
from lakestream.api.catalog import Catalog, Draft
from lakestream.api.errors import InvalidArgument
from lakestream.api.logs import Bounds
from lakestream.api.policy import WAITING, MaterializationPolicy
from lakestream.api.resolution import Resolution
from lakestream.api.streams import Confinement, DeferredConfig, PolicyLevel, Stream, TableHold
from lakestream.api.topics import TopicSettings

HOLD_MS = 7 * 86_400_000

_CLEANUP = "cleanup.policy"
# A lower value of any of these deletes more. A negative one is unlimited.
_LIMITS = ("retention.ms", "retention.bytes", "delete.retention.ms", "min.compaction.lag.ms")


def at_risk(before: Catalog, draft: Draft) -> list[Stream]:
    """Lists the streams that were there before the edit, and whose records it may bear on."""
    names = {key for kind, key in draft.changes if kind == "streams"}
    spaces = {key for kind, key in draft.changes if kind == "namespaces"}
    if before.settings.materialization != draft.settings.materialization:
        spaces.update(before.namespaces)
    if not draft.from_resources:  # Only transforms outlast a baseline that the library removes.
        spaces = {name for name in spaces if before.baseline(name) != draft.baseline(name)}
    if spaces:
        names.update(n for n, each in draft.streams.items() if each.namespace in spaces)
    return [draft.streams[n] for n in sorted(names) if n in draft.streams and n in before.streams]


def protected(
    before: Catalog, draft: Draft, stream: Stream, bounds: Sequence[Bounds], now_ms: int
) -> dict[str, object]:
    """Returns the safeguards that an edited stream needs, as fields. `bounds` are its old logs'."""
    old = before.streams[stream.full_name]
    fields: dict[str, object] = {"former_schemas": _former_schemas(old, stream, bounds)}
    baselines = (_baseline(catalog, stream) for catalog in (before, draft))
    fields["kept_transforms"] = kept_transforms.after_edit(
        _as_predecessor(before, draft, old, stream), stream, *baselines
    )
    if not draft.from_resources:
        return fields | {"deferred": _still_deferred(old, stream)}
    config = _reverted(stream) if _is_declared(old) and not _is_declared(stream) else stream.config
    edit = _PolicyEdit(before, draft, old, stream)
    return fields | {
        "config": config,
        "deferred": _deferred(old, config, now_ms + draft.settings.grace_period_ms),
        "holds": edit.holds(bounds, now_ms)
        + _additional_holds(before, draft, stream, bounds, now_ms),
        "confinement": edit.confinement(),
    }


def settings_in_force(stream: Stream) -> TopicSettings:
    """Returns what retention and key compaction go by, which leaves out a deferred edit."""
    if stream.deferred is None:
        return TopicSettings.of(stream.config)
    former = stream.deferred.former.items()
    gentler = {name: _gentler(name, value, _value(stream.config, name)) for name, value in former}
    return TopicSettings.of(stream.config | gentler)


def waits_for_table(catalog: Catalog, stream: Stream) -> bool:
    """Says whether a table is wanted, even one with a bad name or a missing table catalog."""
    return any(_is_wanted(catalog, view) for view in tables.views(stream).values())


def _is_wanted(catalog: Catalog, view: Stream) -> bool:
    """The same for the one table that sees the stream in this way."""
    try:
        return catalog.intended(view) is not None
    except InvalidArgument:
        return True


def awaited_tables(catalog: Catalog, stream: Stream) -> list[tables.DeclaredTable] | None:
    """Returns the tables that retention waits for, or None if one of them has no name yet.

    Unlike `tables_of`, it has those whose table catalog is missing.
    """
    intended = intended_tables(catalog, stream)
    found: dict[str, tables.DeclaredTable] = {}
    for name, view in reversed(tables.views(stream).items()):
        if name in intended:
            place = tables.additional_key(stream.id, tables.target_of(intended[name]))
            key = stream.id if name == tables.MAIN else place
            found.setdefault(place, tables.DeclaredTable(key, name, view, intended[name]))
        elif _is_wanted(catalog, view):
            return None
    return list(found.values())


def starts_anew(before: Catalog, draft: Draft, stream: Stream) -> bool:
    """Says whether the logs' `materialized` offsets may now be those of other tables."""
    old = before.streams[stream.full_name]
    if not (old.additional or stream.additional):
        return False
    wanted = _wanted_tables(draft, stream)
    return not (wanted and wanted <= _wanted_tables(before, old))


def intended_tables(catalog: Catalog, stream: Stream) -> dict[str, Resolution]:
    """Returns `intended_table` for each policy that gives one, by the policy's name."""
    found = {name: intended_table(catalog, view) for name, view in tables.views(stream).items()}
    return {name: table for name, table in found.items() if table}


def deletable_below(catalog: Catalog, stream: Stream, log_id: int, bounds: Bounds) -> int:
    """Returns the offset from which the log's records must be kept for tables and transactions."""
    limits = [bounds.materialized if waits_for_table(catalog, stream) else bounds.stable]
    if stream.holds:
        partition = stream.log_ids.index(log_id)
        limits += (_at(hold.offsets, partition) for hold in stream.holds)
    return min(limits)


def intended_table(catalog: Catalog, stream: Stream) -> Resolution | None:
    """Returns `Catalog.intended`, or None where that is no table that could be written to."""
    if WAITING in (stream.policy, catalog.baseline(stream.namespace)):
        return None
    try:
        return catalog.intended(stream)
    except InvalidArgument:
        return None


def _as_predecessor(before: Catalog, draft: Draft, old: Stream, stream: Stream) -> Stream:
    """An additional policy whose table the baseline takes over counts as the former main one."""
    gone = old.additional.keys() - stream.additional.keys()
    if gone and stream.policy is None and (main := intended_table(draft, stream)):
        for name, table in intended_tables(before, old).items():
            if name in gone and table.full_name == main.full_name:
                return replace(old, policy=old.additional[name])
    return old


def _wanted_tables(catalog: Catalog, stream: Stream) -> set[tuple[str, str] | None]:
    """Returns the key and the target of each. A change of either calls for an attempt."""
    awaited = awaited_tables(catalog, stream)
    if awaited is None:
        return {None}
    return {(table.key, tables.target_of(table.resolution)) for table in awaited}


def _additional_holds(
    before: Catalog, draft: Draft, stream: Stream, bounds: Sequence[Bounds], now_ms: int
) -> tuple[TableHold, ...]:
    """An additional table is held unless its policy is still there, and says otherwise."""
    old = before.streams[stream.full_name]
    holds = [hold for hold in stream.holds if hold.policy_name]
    if not (holds or old.additional):
        return ()
    has = intended_tables(draft, stream)
    wanted = {table.full_name for table in has.values()}
    views = tables.views(stream)
    settled = {name for name in stream.additional if name in has or draft.opts_out(views[name])}
    holds = [hold for hold in holds if hold.table in wanted or hold.policy_name not in settled]
    spoken_for = wanted | {hold.table for hold in holds}
    offsets = tuple(log.materialized for log in bounds)
    return tuple(holds) + tuple(
        TableHold(table.full_name, PolicyLevel.STREAM, offsets, now_ms + HOLD_MS, name)
        for name, table in intended_tables(before, old).items()
        if name != tables.MAIN and name not in settled and table.full_name not in spoken_for
    )


def _baseline(catalog: Catalog, stream: Stream) -> kept_transforms.Declared:
    namespace = catalog.namespaces.get(stream.namespace)
    level = (
        PolicyLevel.NAMESPACE if namespace and namespace.materialization else PolicyLevel.CLUSTER
    )
    return level, catalog.baseline(stream.namespace)


def _policies(catalog: Catalog, stream: Stream) -> dict[PolicyLevel, MaterializationPolicy]:
    """Returns the policies that are declared for the stream, without mere placeholders."""
    namespace = catalog.namespaces.get(stream.namespace)
    baselines = {
        PolicyLevel.CLUSTER: catalog.settings.materialization,
        PolicyLevel.NAMESPACE: namespace.materialization if namespace else None,
    }
    found = {level: each for level, each in baselines.items() if each and each.catalog_ref}
    if stream.policy:
        found[PolicyLevel.STREAM] = stream.policy
    return {level: each for level, each in found.items() if each != WAITING}


class _PolicyEdit:
    """Works out the holds and the confinement that one edit of a stream's policies calls for."""

    def __init__(self, before: Catalog, draft: Draft, old: Stream, stream: Stream) -> None:
        self._old, self._stream = old, stream
        self._had, self._has = intended_table(before, old), intended_table(draft, stream)
        were, are = _policies(before, old), _policies(draft, stream)
        self._level = max(were, default=PolicyLevel.CLUSTER)  # Of the policy that applied.
        self._gone = max(were.keys() - are.keys(), default=None)  # The highest level removed.
        self._is_settled = self._has is not None or draft.opts_out(stream)
        # The highest level whose policy is new or edited.
        self._declared = max((level for level in are if are[level] != were.get(level)), default=-1)

    def holds(self, bounds: Sequence[Bounds], now_ms: int) -> tuple[TableHold, ...]:
        had, has = self._had and self._had.full_name, self._has and self._has.full_name
        # A hold on the table that is wanted again lasts until a compactor has gone back to it.
        holds = [
            hold
            for hold in self._stream.holds
            if not hold.policy_name
            and (hold.table == has or not (self._is_settled and self._declared >= hold.level))
        ]
        replaced = self._is_settled and (self._gone is None or self._declared >= self._gone)
        if had and had != has and not replaced and all(hold.table != had for hold in holds):
            offsets = tuple(log.materialized for log in bounds)
            level = self._level if self._gone is None else self._gone
            holds.append(TableHold(had, level, offsets, now_ms + HOLD_MS))
        return tuple(holds)

    def confinement(self) -> Confinement | None:
        known, had, own = self._stream.confinement, self._had, self._old.policy
        if known:
            return None if self._declared >= known.level or self._has else known
        if self._gone != self._level or self._declared >= self._level:
            return None
        if had is None:
            opted_out = self._level == PolicyLevel.NAMESPACE and not self._stream.internal_to
            return Confinement(self._level) if opted_out else None
        chose = own and (own.catalog_ref or own.table_identifier or own.connection_overrides)
        stays = self._has and self._has.place == had.place
        return Confinement(self._level, had.place) if chose and not stays else None


def _is_declared(stream: Stream) -> bool:
    return bool(stream.owner and stream.owner.name)


def _reverted(stream: Stream) -> dict[str, str]:
    """Returns the config without its deferred edit, which goes with the Stream that made it."""
    former = stream.deferred.former if stream.deferred else {}
    return {
        name: value
        for name, value in (stream.config | former).items()
        if name not in former or value != topics.CONFIGS[name].default
    }


def _deferred(old: Stream, config: Mapping[str, str], until_ms: int) -> DeferredConfig | None:
    in_force = old.config | (old.deferred.former if old.deferred else {})
    former = _tightened(in_force, config)
    if old.deferred and not _tightened(old.config, config):
        until_ms = old.deferred.until_ms
    return DeferredConfig(former, until_ms) if former else None


def _still_deferred(old: Stream, stream: Stream) -> DeferredConfig | None:
    """Returns what stays deferred after a client's edit, which itself acts at once."""
    if stream.deferred is None:
        return None
    untouched = {
        name: value
        for name, value in stream.deferred.former.items()
        if _value(old.config, name) == _value(stream.config, name)
    }
    return replace(stream.deferred, former=untouched) if untouched else None


def _tightened(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """Returns the values in `before` of the configs under which `after` deletes more."""
    values = {name: (_value(before, name), _value(after, name)) for name in (_CLEANUP, *_LIMITS)}
    return {name: old for name, (old, new) in values.items() if _gentler(name, old, new) != new}


def _gentler(name: str, old: str, new: str) -> str:
    """Returns the value that deletes only what both would."""
    if name == _CLEANUP:
        return ",".join(part for part in topics.list_items(new) if part in topics.list_items(old))
    return max(new, old, key=lambda value: (int(value) < 0, int(value)))


def _value(config: Mapping[str, str], name: str) -> str:
    return config.get(name, topics.CONFIGS[name].default)


def _former_schemas(
    old: Stream, stream: Stream, bounds: Sequence[Bounds]
) -> tuple[streams.FormerSchema, ...]:
    if stream.schema == old.schema:
        return stream.former_schemas
    history = list(stream.former_schemas)
    ends = tuple(log.end for log in bounds)
    written = any(end > (_at(history[-1].ends, p) if history else 0) for p, end in enumerate(ends))
    decoded = old.schema.type is not streams.SchemaType.NONE
    if written and (_is_opaque(old.schema) or (_is_opaque(stream.schema) and decoded)):
        history.append(streams.FormerSchema(old.schema, ends))
    return tuple(
        former
        for former in history
        if any(end > log.start for end, log in zip(former.ends, bounds, strict=False))
    )


def _is_opaque(schema: streams.StreamSchema) -> bool:
    """Says whether values need this very schema. JSON names its fields, and a frame its schema."""
    binary = schema.type in (streams.SchemaType.AVRO, streams.SchemaType.PROTOBUF)
    return binary and schema.framing is streams.Framing.NONE


def _at(offsets: Sequence[int], partition: int) -> int:
    """Returns the partition's offset, or 0 for a partition that was added since."""
    return offsets[partition] if partition < len(offsets) else 0

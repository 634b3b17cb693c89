"""Fills in the defaults of a table's policy, for the code that acts on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec

from lakestream.api import capabilities, transforms, units
from lakestream.api import policy as api
from lakestream.api.policy import ErrorMode, MaterializationPolicy, StartPosition, WriteMode
from lakestream.schemas.columns.hints import Hints, field_of, hints_of
from lakestream.tables.sink import Layout
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import KEY, POSITION
from lakestream.tables.toolkit.program import Program

_BATCH_SIZE = 1_000_000
_RETRIES = 3
_RETRY_DELAY_MS = 1000


@dataclass(frozen=True)
class EffectivePolicy:
    """A stream's policy as it applies to one kind of sink, with its defaults filled in."""

    mode: WriteMode
    debezium: bool
    operation_field: str
    errors: ErrorMode
    dlq_topic: str | None
    paused: bool
    start: StartPosition
    start_at: int  # An offset, or a time in milliseconds.
    batch_size: int
    interval_ms: int | None  # Between commits. None: the compactor's interval.
    switches: frozenset[str]  # The evolution switches that are on.
    columns: tuple[api.ColumnHint, ...]
    primary_key: tuple[str, ...]  # As the policy spells it. The layout has its columns.
    rescue: bool
    rewrites: bool  # The sink can rewrite a table, and so give a column any type.
    truncates: bool
    base_version: int | None
    adopt: bool
    allow_row_loss: str | None  # The rebuild token whose rebuild may lose rows.
    atomic: bool  # The sink commits rows and offsets in one step.
    layout: Layout  # Its key is empty where Debezium's record keys are to give it.
    sort_key: tuple[str, ...]  # APPEND's primaryKey, where the sink does not sort.
    adopted: bool = False  # The table was made by another writer, who chose its types.
    refused_retypes: Mapping[str, str] = field(default_factory=dict)  # See `Progress`.
    transform: Program = field(default_factory=Program)

    @property
    def keyed(self) -> bool:
        return self.mode != WriteMode.APPEND

    @property
    def merged(self) -> bool:
        """Whether the table needs the records of several logs in the order of their merge."""
        return self.keyed or self.errors == ErrorMode.SUSPEND

    @property
    def keyless(self) -> bool:
        """Whether the table follows a source table without a key, and is keyed by position."""
        return self.layout.key == POSITION

    @property
    def key_members(self) -> dict[str, str]:
        """The key's columns that are copies of struct members, with those members' names."""
        columns = {key_column(name): name for name in self.primary_key if "." in name}
        return {column: name for column, name in columns.items() if column in self.layout.key}

    @property
    def key_fields(self) -> list[str]:
        """The key's columns, or for a copy the member that it is a copy of."""
        return [self.key_members.get(name, name) for name in self.layout.key]

    @property
    def computes_key(self) -> bool:
        return any(self.transform.touches(name) for name in self.key_fields if name != KEY)

    def hints(self, lineage: Lineage) -> Hints:
        """The hints that a table's columns follow, with those for the copies of key members."""
        hints = hints_of(lineage.hints)
        if self.transform:  # A hint is for the record's field, and not for what takes its place.
            hints = {
                name: hint for name, hint in hints.items() if not self.transform.replaces(name)
            }
        members = {column: field_of(name) for column, name in self.key_members.items()}
        return {**hints, **{column: hints[n] for column, n in members.items() if n in hints}}

    def with_hints(self, lineage: Lineage) -> Lineage:
        """Returns the lineage of a table that follows this policy's hints too."""
        named = tuple(f"{field_of(hint.name)}." for hint in self.columns)
        former = [h for h in lineage.hints if not f"{field_of(h.name)}.".startswith(named)]
        hints = sorted([*former, *self.columns], key=lambda hint: hint.name)
        return msgspec.structs.replace(lineage, hints=tuple(hints))

    def with_key(self, key: tuple[str, ...]) -> "EffectivePolicy":
        return replace(self, layout=replace(self.layout, key=key))

    def with_retention(self, retention: api.TableRetention) -> "EffectivePolicy":
        return replace(self, layout=replace(self.layout, **msgspec.structs.asdict(retention)))


def key_column(member: str) -> str:
    """Names the column that has a copy of a key which is a struct's member."""
    return "__key_" + member.replace(".", "_") if "." in member else member


def effective_policy(
    policy: MaterializationPolicy, supported: capabilities.Capabilities
) -> EffectivePolicy:
    """Fills in the defaults of a policy that has no field which the sink refuses."""
    framework = policy.framework or api.Framework()
    mode = framework.write_mode or WriteMode.APPEND
    cdc, commit = framework.cdc or api.Cdc(), framework.commit or api.Commit()
    handling = framework.error_handling
    default_errors = ErrorMode.LOG if mode == WriteMode.APPEND else ErrorMode.SUSPEND
    start = framework.start_position or StartPosition.EARLIEST
    start_at = 0
    if start == StartPosition.OFFSET:
        start_at = framework.start_offset or 0
    elif start == StartPosition.TIMESTAMP:
        start_at = capabilities.timestamp_ms(framework.start_timestamp or "")
    given = capabilities.fields_of(policy)
    layout, sorts = _layout(policy, mode), capabilities.SORT_BY in supported.table_fields
    return EffectivePolicy(
        mode=mode,
        debezium=mode == WriteMode.CDC and cdc.format != api.CdcFormat.FLAT,
        operation_field=cdc.operation_field or "op",
        errors=handling.mode if handling else default_errors,
        dlq_topic=handling.dlq_topic if handling else None,
        paused=bool(framework.paused),
        start=start,
        start_at=start_at,
        batch_size=commit.batch_size or _BATCH_SIZE,
        interval_ms=units.milliseconds(commit.interval) if commit.interval else None,
        switches=frozenset(
            switch
            for switch in supported.evolution
            if given.get(f"evolution.{switch}", capabilities.EVOLUTION[switch])
        ),
        columns=policy.columns or (),
        primary_key=policy.primary_key or (),
        rescue="addNullableColumn" in supported.evolution and given.get("evolution.rescue", True),
        rewrites=supported.rewrites,
        truncates=supported.truncates,
        base_version=policy.base_schema_version,
        adopt=bool(policy.adopt_existing),
        allow_row_loss=policy.allow_row_loss,
        atomic=supported.atomic,
        layout=layout if sorts else replace(layout, sort_by=()),
        sort_key=() if sorts else tuple(each.column for each in layout.sort_by),
        transform=Program(transforms.steps_of(policy)),
    )


def retries_of(policy: MaterializationPolicy) -> tuple[int, float]:
    """How often a failed attempt is repeated before DEGRADED, and after how many seconds."""
    commit = (policy.framework or api.Framework()).commit or api.Commit()
    retries = _RETRIES if commit.max_retries is None else commit.max_retries
    delay = _RETRY_DELAY_MS if commit.retry_delay_ms is None else commit.retry_delay_ms
    return retries, delay / 1000


def _for_sinks(part: api.PartitionField) -> api.PartitionField:
    """An EXPRESSION reaches a sink as a column like any other."""
    computed = part.transform == api.Transform.EXPRESSION
    return api.PartitionField(part.column, api.Transform.IDENTITY) if computed else part


def _layout(policy: MaterializationPolicy, mode: WriteMode) -> Layout:
    table = policy.table or api.TableLayout()
    key, sort_by = policy.primary_key or (), table.sort_by or ()
    if mode == WriteMode.APPEND:
        # Every row is kept, so the key only orders them.
        named = {each.column for each in sort_by}
        ascending = api.SortDirection.ASC
        sort_by += tuple(api.SortField(c, ascending, False) for c in key if c not in named)
        key = ()
    return Layout(
        key=key,
        partition_by=tuple(map(_for_sinks, table.partition_by or ())),
        sort_by=sort_by,
        compression=table.compression,
        target_file_size_bytes=table.target_file_size_bytes,
        **msgspec.structs.asdict(api.retention_of(policy)),
    )

"""An effective policy with its defaults filled in."""

from dataclasses import dataclass, replace

import msgspec

from lakestream.api import capabilities
from lakestream.api.policy import (
    Cdc,
    CdcFormat,
    Commit,
    ErrorMode,
    Framework,
    MaterializationPolicy,
    SortDirection,
    SortField,
    StartPosition,
    TableLayout,
    TableRetention,
    WriteMode,
    retention_of,
)
from lakestream.tables.sink import Layout

_BATCH_SIZE = 1_000_000
_RETRIES = 3
_RETRY_DELAY_MS = 1000


@dataclass(frozen=True)
class EffectivePolicy:
    mode: WriteMode
    debezium: bool
    operation_field: str
    errors: ErrorMode
    dlq_topic: str | None
    paused: bool
    start: StartPosition
    start_at: int  # An offset, or a time in milliseconds.
    batch_size: int
    switches: frozenset[str]  # The evolution switches that are on.
    base_version: int | None
    adopt: bool
    layout: Layout  # Its key is empty where Debezium's record keys are to give it.
    sort_key: tuple[str, ...]  # APPEND's primaryKey, where the sink does not sort.

    @property
    def keyed(self) -> bool:
        return self.mode != WriteMode.APPEND

    def with_retention(self, retention: TableRetention) -> "EffectivePolicy":
        return replace(self, layout=replace(self.layout, **msgspec.structs.asdict(retention)))


def directives_of(
    policy: MaterializationPolicy, able: capabilities.Capabilities
) -> EffectivePolicy:
    """`policy` has no refused field."""
    framework = policy.framework or Framework()
    mode = framework.write_mode or WriteMode.APPEND
    cdc = framework.cdc or Cdc()
    handling = framework.error_handling
    default_errors = ErrorMode.LOG if mode == WriteMode.APPEND else ErrorMode.SUSPEND
    start = framework.start_position or StartPosition.EARLIEST
    start_at = 0
    if start == StartPosition.OFFSET:
        start_at = framework.start_offset or 0
    elif start == StartPosition.TIMESTAMP:
        start_at = capabilities.timestamp_ms(framework.start_timestamp or "")
    given = capabilities.fields_of(policy)
    layout, sorts = _layout(policy, mode), capabilities.SORT_BY in able.table_fields
    return EffectivePolicy(
        mode=mode,
        debezium=mode == WriteMode.CDC and cdc.format != CdcFormat.FLAT,
        operation_field=cdc.operation_field or "op",
        errors=handling.mode if handling else default_errors,
        dlq_topic=handling.dlq_topic if handling else None,
        paused=bool(framework.paused),
        start=start,
        start_at=start_at,
        batch_size=(framework.commit or Commit()).batch_size or _BATCH_SIZE,
        switches=frozenset(
            switch
            for switch in able.evolution
            if given.get(f"evolution.{switch}", capabilities.EVOLUTION[switch])
        ),
        base_version=policy.base_schema_version,
        adopt=bool(policy.adopt_existing),
        layout=layout if sorts else replace(layout, sort_by=()),
        sort_key=() if sorts else tuple(field.column for field in layout.sort_by),
    )


def retries_of(policy: MaterializationPolicy) -> tuple[int, float]:
    """How often a failed commit is tried again before the stream is DEGRADED, and the seconds
    between the tries."""
    commit = (policy.framework or Framework()).commit or Commit()
    retries = _RETRIES if commit.max_retries is None else commit.max_retries
    delay = _RETRY_DELAY_MS if commit.retry_delay_ms is None else commit.retry_delay_ms
    return retries, delay / 1000


def _layout(policy: MaterializationPolicy, mode: WriteMode) -> Layout:
    table = policy.table or TableLayout()
    retention = retention_of(policy)
    key, sort_by = policy.primary_key or (), table.sort_by or ()
    if mode == WriteMode.APPEND:
        # Every row is kept, so the key only orders them.
        named = {field.column for field in sort_by}
        sort_by += tuple(SortField(c, SortDirection.ASC, False) for c in key if c not in named)
        key = ()
    return Layout(
        key=key,
        partition_by=table.partition_by or (),
        sort_by=sort_by,
        compression=table.compression,
        target_file_size_bytes=table.target_file_size_bytes,
        snapshot_retention_ms=retention.snapshot_retention_ms,
        max_snapshots=retention.max_snapshots,
        row_retention_ms=retention.row_retention_ms,
    )

"""Words the status that users see for a stream's table."""

from msgspec.structs import replace

from lakestream.api import kept_transforms
from lakestream.api.resolution import Resolution
from lakestream.api.status import NO_COMPACTOR, MaterializationStatus, RedriveStatus
from lakestream.api.status import MaterializationState as State
from lakestream.tables.state import CatalogCheck, Progress


def lag_seconds(progress: Progress | None, oldest_ms: int, now_ms: int) -> int:
    """How long a table has lacked its oldest record, less the time in which it was to rest."""
    if progress and progress.caught_up_ms:
        resting = progress.may_rest and progress.state != State.PAUSED
        oldest_ms = max(oldest_ms, progress.caught_up_ms + resting * progress.interval_ms)
    return max(now_ms - oldest_ms, 0) // 1000


def status_of(
    table: Resolution,
    progress: Progress | None,
    lag: int | None,
    check: CatalogCheck,
    redrives: int,
) -> MaterializationStatus:
    """Combines the progress, the lag if the table lacks a record, and the catalog's health.

    `redrives` is how many the stream has been asked for.
    """
    if progress is None or progress.table != table.full_name:
        paused = table.policy.framework and table.policy.framework.paused
        progress = Progress(table.full_name, "", state=State.PAUSED if paused else State.PENDING)
    state, message = progress.state, progress.message
    healthy = (State.PENDING, State.RUNNING)
    # An idle stream does not touch its catalog, so it would not notice an outage by itself.
    untried = (progress.last_commit_ms or 0) <= check.since_ms
    if check.failure and untried and state in healthy and not table.policy.connection_overrides:
        state, message = State.DEGRADED, check.failure
    if state == State.PENDING and not message:
        message = "the table is made with the first record"
    waiting = lag is not None and state not in healthy
    notes = (message, "retention and key compaction wait for the table" * waiting)
    kept = kept_transforms.note(table.policy)
    redrive = progress.redrive.status
    if redrive.request != redrives:
        redrive = RedriveStatus(redrives)
    return MaterializationStatus(
        state=state,
        table=table.full_name,
        lag_seconds=lag or 0,
        dead_letters=progress.dead_letters,
        skipped=progress.skipped,
        last_commit_ms=progress.last_commit_ms,
        message="; ".join(note for note in (*notes, progress.gap, kept, _unseen(progress)) if note),
        missed=progress.missed,
        rebuild_refused=progress.rebuild_refused and state == State.SUSPENDED,
        rescued=progress.rescued,
        filtered=progress.filtered,
        transform_offsets=tuple(at for _, at in sorted(progress.transform_offsets.items())) or None,
        redrive=redrive if redrives else None,
        materialized=sum(progress.position.values()),
    )


def _unseen(progress: Progress) -> str:
    names = ", ".join(progress.unseen)
    return names and f"the transform names fields that no record has had: {names:.300}"


def needs_compactor(status: MaterializationStatus) -> bool:
    """Whether the table has work that is due."""
    redriving = status.redrive is not None and not status.redrive.done
    return status.state != State.PAUSED and (status.lag_seconds > 0 or redriving)


def without_compactor(status: MaterializationStatus) -> MaterializationStatus:
    """Returns the status of a table whose work nobody does. An earlier cause of a stop stays."""
    earlier = "" if status.state == State.PENDING else status.message
    state = State.SUSPENDED if status.state == State.SUSPENDED else State.DEGRADED
    return replace(status, state=state, message="; ".join(filter(None, (NO_COMPACTOR, earlier))))

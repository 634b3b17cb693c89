"""Puts a recovery's plan and its result into words."""

from dataclasses import dataclass
from datetime import UTC, datetime

from lakestream.api.catalog import Catalog
from lakestream.api.logs import IndexEntry
from lakestream.repair.plan import Plan, Source
from lakestream.repair.salvage import Salvage
from lakestream.repair.survey import INLINE_LEAP, Survey

SET_ASIDE = "set-aside"
_COUNTED = {
    "logs": "partitions",
    "log_index": "index entries",
    "groups": "groups",
    "registry_schemas": "schemas",
    "materializations": "tables",
}


@dataclass(frozen=True)
class Report:
    """What a recovery found and did."""

    catalog: Catalog
    cut_time: int | None  # Everything up to then is exact. None if the journal could not tell.
    survey: Survey
    salvage: Salvage

    @property
    def ends(self) -> dict[int, int]:
        """Where writing goes on, in each log whose end has moved."""
        salvaged = {log_id: entries[-1].end for log_id, entries in self.salvage.entries.items()}
        return self.survey.ends | salvaged

    @property
    def set_aside(self) -> list[str]:
        kept = self.salvage.keys - self.salvage.with_records_left
        return [key for key in self.survey.unknown if key not in kept]

    def lines(self) -> list[str]:
        lines, ends = [], self.ends
        if self.cut_time is not None:
            lines.append(f"- everything up to {_time(self.cut_time)} is exact")
        for log_id in self.survey.logs:
            if log_id in self.catalog.by_log and (self.cut_time is not None or log_id in ends):
                told = self._loss(log_id) if self.cut_time is None else self._outcome(log_id)
                going_on = f"; writing goes on at {ends[log_id]}" if log_id in ends else ""
                lines.append(f"- {log_name(self.catalog, log_id)}: {told}{going_on}")
        lines += [
            f"- log {log_id}, which no topic has: records set aside: {count}"
            for log_id, count in self.salvage.left.items()
            if log_id not in self.catalog.by_log
        ]
        lines += [
            f"- {lost.describe(log_name(self.catalog, lost.log_id))}; readers will pass over them"
            for lost in self.survey.missing
        ]
        lines += [
            f"- {lost.describe(log_name(self.catalog, lost.log_id))}; the table goes on without it"
            for lost in self.survey.unpinned
        ]
        count = len(self.set_aside)
        return [*lines, f"- objects that the database does not know move to {SET_ASIDE}/: {count}"]

    def _outcome(self, log_id: int) -> str:
        parts = [f"exact below offset {self.survey.logs[log_id].end_offset}"]
        if entries := self.salvage.entries.get(log_id):
            parts.append(_salvaged(entries))
        if count := self.salvage.left[log_id]:
            parts.append(f"records set aside, of a transaction or a closed log: {count}")
        if count := self.salvage.early[log_id]:
            parts.append(f"records set aside, which follow a missing batch: {count}")
        if log_id in self.survey.inline:
            parts.append("later small batches, which only the database had, may be missing")
        return "; ".join(parts)

    def _loss(self, log_id: int) -> str:
        old, new = self.survey.logs[log_id].end_offset, self.survey.ends[log_id]
        if new - old == INLINE_LEAP:  # No object shows a loss, but inline records leave no trace.
            return f"any records from offset {old} on are lost"
        count = f" (at most {new - old})" if new - old < INLINE_LEAP else ""
        return f"the records from offset {old} on are lost{count}"


def plan_lines(plan: Plan, catalog: Catalog) -> list[str]:
    """`catalog` is the database's, if that is kept."""
    source = plan.source
    lines = [
        _finding(plan),
        "- roles that use another database of this cluster are fenced off, and stop",
    ]
    if rows := source.rows:
        counts = rows.counts()
        held = ", ".join(f"{word}: {counts.get(name, 0)}" for name, word in _COUNTED.items())
        lines.append(f"- the database is rebuilt as of {_time(rows.at.time)} ({held})")
    if source.is_exact:
        lines.append("- later records that are in WAL objects are appended again, at new offsets")
    elif plan.survey:
        lines += Report(catalog, None, plan.survey, Salvage()).lines()
        if plan.row and (created := plan.marker.next_log_id - plan.row.next_log_id) > 0:
            lines.append(f"- partitions created after the backup are forgotten: {created}")
    else:
        lines.append(f"- what came later is lost, and its objects move to {SET_ASIDE}/")
    lines.append("- open transactions are aborted")
    return [
        *lines,
        "- offsets, log ids, producer ids and schema ids go on past any that were issued",
    ]


def offer(source: Source) -> str:
    """Names the journal's damage, and what can be had without the damaged object."""
    what = (
        f"the journal up to {_time(source.rows.at.time)}"
        if source.rows
        else "the database as it is"
    )
    return f"the journal is damaged: {source.damage}. Put that back, or recover from {what}"


def log_name(catalog: Catalog, log_id: int) -> str:
    stream = catalog.by_log.get(log_id)
    if stream is None:
        return f"log {log_id}"
    partition = stream.log_ids.index(log_id)
    return f"{stream.topic or stream.full_name} partition {partition} (log {log_id})"


def _finding(plan: Plan) -> str:
    if plan.row is None:
        found = (
            f"The database is empty, and the object store holds cluster {plan.marker.cluster_id}"
        )
    elif plan.source.rows:
        found = "The database is behind the journal in the object store"
    elif plan.source.is_exact:
        found = "The database has all that the journal has, and is kept"
    else:
        found = "No whole journal has what came after this database, which is kept"
    return f"{found}. The plan:"


def _salvaged(entries: list[IndexEntry]) -> str:
    first, end = entries[0].start, entries[-1].end
    return f"records salvaged: {end - first}, at offsets {first} to {end - 1}"


def _time(ms: int) -> str:
    return datetime.fromtimestamp(ms / 1000, UTC).isoformat(timespec="milliseconds")

"""Lets a cluster go on after its database was lost, restored or failed over, reusing no offset.

Processes may still use another database, so they are fenced off first. The database is then rebuilt
from the journal, unless it has every cut. What came after the last cut is salvaged from the WAL
objects. Every step can be repeated: the watermark, which lets the roles start, moves in the last
transaction, together with the logs' ends and the salvaged records.
"""

import posixpath
import tempfile
from dataclasses import dataclass
from functools import partial

from lakestream.api.errors import BehindTheJournal, LakestreamError, MissingObject
from lakestream.api.logs import LogState
from lakestream.api.units import INT64_MAX, MIB
from lakestream.metadata import dialect, migrations
from lakestream.metadata.cluster import identity
from lakestream.metadata.cluster.identity import LEAP
from lakestream.metadata.journal import position, rebuild
from lakestream.metadata.journal.position import Position
from lakestream.metadata.journal.tables import JOURNALLED
from lakestream.metadata.log import objects, producers, transactional_ids
from lakestream.repair import fencing, replay, salvage, sql
from lakestream.repair.plan import Plan, Source, source_of, unreported
from lakestream.repair.replay import Progress, Replay
from lakestream.repair.report import SET_ASIDE, Report, offer
from lakestream.repair.salvage import Salvage
from lakestream.repair.survey import Survey, read_or_empty, survey
from lakestream.runtime.tasks import map_bounded, running
from lakestream.storage.cluster.pairing import Marker
from lakestream.storage.engine import Engine
from lakestream.storage.formats import checked_json
from lakestream.storage.gc.collector import DELETIONS, LOG_ENDS
from lakestream.storage.journal import segments
from lakestream.transactions.sql import steps

REPORTS = "recoveries"
_ATTEMPTS = 3
_PAGE = 1000
# A journal that begins anew leaves so many numbers to the processes that were fenced off.
_SKIPPED_CUTS = 1000


class JournalDamaged(LakestreamError):
    """Not all of the journal can be read, and nobody has said that less will do."""


async def recover(
    engine: Engine, plan: Plan, *, skip_damage: bool = False, progress: Progress = unreported
) -> Report:
    """Carries the plan out, on the stores as they are once the fence holds."""
    refuse_damage(plan.source, skip_damage)
    # A login that cannot write would stop every role, and never let them start.
    await engine.metadata.write(migrations.migrate, watermark=False)
    await engine.metadata.write(rebuild.take_over, 0, watermark=False)
    # By the clock too: with the marker lost, the leaps of earlier recoveries are not known.
    now = await engine.metadata.read(dialect.now_ms)
    above = max(now, plan.row.identity.watermark if plan.row else 0)
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            progress("Fencing off other roles", 0, 1)
            barrier = await fencing.put_up(engine.objects, plan.marker, above)
            report = await _Recovery(engine, barrier, skip_damage, progress).run(plan.source.rows)
            break
        except (fencing.FenceDown, BehindTheJournal):  # A cut was still on its way, say.
            if not attempts_left:
                raise
    await engine.pairing.establish()
    await engine.pairing.advance()
    progress("Taking a checkpoint", 0, 1)
    await _checkpoint(engine)
    return report


def refuse_damage(source: Source, skip_damage: bool) -> None:
    if source.damage and not skip_damage:
        raise JournalDamaged(offer(source))


@dataclass
class _Recovery:
    """The steps that are taken behind one fence."""

    engine: Engine
    barrier: Marker
    skip_damage: bool
    progress: Progress

    async def run(self, read: Replay | None) -> Report:
        engine, metadata = self.engine, self.engine.metadata
        await metadata.write(rebuild.take_over, self.barrier.watermark, watermark=False)
        contents = await replay.contents(engine.objects, self.barrier.cut)
        source = await source_of(engine, contents, read, self.progress)
        refuse_damage(source, self.skip_damage)
        if source.rows:
            await self._rebuild(source.rows)
        cut_time = await self._close_journal() if source.is_exact else None
        await self._rescue_from_gc()
        await self._end_transactions()
        found = await survey(engine, self.progress)
        # Without every cut, a table may have the rows of these records under their first offsets.
        saved = Salvage() if cut_time is None else await self._salvage(found, cut_time)
        report = Report(engine.catalog.current, cut_time, found, saved)
        await self._record(report)
        await fencing.check(engine.objects, self.barrier)
        await self._resume(report, source)
        return report

    async def _rebuild(self, rows: Replay) -> None:
        write, fence = self.engine.metadata.write_bulk, self.barrier.watermark
        replay.check_cluster(rows, self.barrier.cluster_id)
        tables = await write(rebuild.begin, fence, rows.cluster())
        done, total = 1, sum(rows.counts().values())
        for name in JOURNALLED:
            for page in rows.pages(name) if name != "cluster" else ():
                await write(rebuild.add, fence, tables, page)
                self.progress("Filling the database", done := done + len(page.rows), total)
        at = Position(cut=rows.at.cut, cut_id=rows.at.cut_id, cut_time=rows.at.time)
        await write(rebuild.finish, fence, at)

    async def _close_journal(self) -> int:
        """Takes the next cut's number from any frozen process. Returns the last cut's time."""
        metadata, store = self.engine.metadata, self.engine.objects
        check = partial(fencing.check, store, self.barrier)
        at = await metadata.read(position.load)
        time = at.cut_time or at.checkpoint_time
        while True:
            await metadata.write(position.give_up, watermark=False)
            if await segments.ship(metadata, store, self.barrier.cluster_id, check, time):
                return time

    async def _rescue_from_gc(self) -> None:
        """Indexes copies of the objects that the original database's GC may still delete."""
        metadata = self.engine.metadata

        async def rescue(key: str) -> None:
            name = objects.new_name(await metadata.read(dialect.now_ms))
            copy = f"{posixpath.dirname(key)}/{name}{posixpath.splitext(key)[1]}"
            if await self._copy(key, copy):
                await metadata.write(sql.repoint, key, copy, watermark=False)

        named = await read_or_empty(self.engine.objects, DELETIONS, list[str])
        await map_bounded(await metadata.read(sql.indexed, named), rescue, 4)

    async def _end_transactions(self) -> None:
        """Aborts what the database holds open, of which it may have only a part.

        The epochs issued since are unknown, so every transactional id is forgotten. A producer that
        outlived the loss is then refused, and is never told that a lost transaction was committed.
        """
        read, write = self.engine.metadata.read, self.engine.metadata.write
        while names := await read(transactional_ids.open_names, _PAGE, due=False):
            for name in names:
                await write(steps.abort_overdue, name, True, watermark=False)
        await write(steps.forget_all, watermark=False)

    async def _salvage(self, found: Survey, cut_time: int) -> Salvage:
        metadata = self.engine.metadata
        last_append = await metadata.scan(sql.last_append_time)
        # An older object was past publishing when the journal last saw the database. An append is
        # later than the cut only if the clock was set back.
        oldest = min(last_append, cut_time) - objects.MAX_KEY_AGE_MS
        sections = [each for each in found.sections if (objects.time_of(each.key) or 0) > oldest]
        ends = {i: end for i, end in found.ends.items() if found.logs[i].state < LogState.FENCED}
        known = await metadata.scan(producers.of_logs, {s.log_id for s in sections}, INT64_MAX)
        now = max(await metadata.read(dialect.now_ms), last_append)
        return salvage.choose(sections, self.engine.catalog.current, ends, known, now)

    async def _record(self, report: Report) -> None:
        """Stores the new ends before any object that bears witness to them is moved."""
        store, kept = self.engine.objects, report.salvage.keys
        recorded = await read_or_empty(store, LOG_ENDS, dict[int, int])
        await checked_json.write_document(store, LOG_ENDS, recorded | report.ends)
        text = "".join(f"{line}\n" for line in report.lines())
        await store.put(f"{REPORTS}/{self.barrier.generation + 1}.txt", text.encode())

        async def set_aside(key: str) -> None:
            if await self._copy(key, f"{SET_ASIDE}/{key}") and key not in kept:
                await self.engine.unfenced_objects.delete([key])

        self.progress("Setting objects aside", 0, 1)
        await map_bounded(report.set_aside, set_aside, 4)

    async def _resume(self, report: Report, source: Source) -> None:
        metadata, marker = self.engine.metadata, self.barrier
        row, at = await metadata.read(identity.advance), await metadata.read(position.load)
        version = max(row.catalog_version + LEAP, row.now)
        counters = {
            "watermark": marker.watermark + 1,
            "next_log_id": max(row.next_log_id, marker.next_log_id) + LEAP,
            "next_producer_id": max(row.next_producer_id, marker.next_producer_id) + LEAP,
            "catalog_version": version,
            "catalog_removal_version": version,
        }
        generation, anew = max(marker.generation, at.generation) + 1, None
        if source.damage:
            anew = Position(at.triggers, cut=source.journal.last_cut + _SKIPPED_CUTS)
        found = report.survey
        passed = {log_id: end - found.logs[log_id].end_offset for log_id, end in found.ends.items()}
        resumption = sql.Resumption(
            fence=marker.watermark,
            generation=generation,
            journal=anew,
            counters=counters,
            ends=report.ends,
            unread=passed if source.is_exact else {},
            lost=[(damage.log_id, damage.start, damage.end) for damage in found.missing],
            unpinned=[str(damage.key) for damage in found.unpinned],
            entries=[entry for some in report.salvage.entries.values() for entry in some],
            producers=report.salvage.producers,
        )
        await metadata.write_bulk(sql.resume, resumption)

    async def _copy(self, key: str, target: str) -> bool:
        """Copies an object. Returns False if the original database's GC has deleted it."""
        store, step = self.engine.objects, 16 * MIB
        with tempfile.SpooledTemporaryFile(step) as file:
            try:
                for start in range(0, await store.size(key), step):
                    file.write(await store.get_range(key, start, step))
            except MissingObject:
                return False
            await store.put_file(target, file)
        return True


async def _checkpoint(engine: Engine) -> None:
    """Makes the journal whole again without the help of a role. It is off in a released cluster."""
    if (await engine.metadata.read(position.load)).triggers:
        async with running(engine.shipper.run()):
            await engine.checkpoints.take(partial(engine.shipper.wait, at_once=True))

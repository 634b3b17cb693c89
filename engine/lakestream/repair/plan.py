"""Decides what a recovery starts from: the database, or the journal. It changes nothing."""

from dataclasses import dataclass

from lakestream.api.errors import DamagedObject, StoresNotPaired
from lakestream.metadata.cluster import identity
from lakestream.metadata.cluster.identity import ClusterRow
from lakestream.metadata.journal import position
from lakestream.metadata.journal.position import Position
from lakestream.repair import replay
from lakestream.repair.replay import Contents, Progress, Replay
from lakestream.repair.survey import Survey, survey
from lakestream.storage.cluster.pairing import MARKER, Marker, read_marker
from lakestream.storage.engine import Engine
from lakestream.storage.formats import journal


@dataclass(frozen=True)
class Source:
    """Where the rows of the recovered database come from."""

    rows: Replay | None  # None keeps those of the database.
    journal: Contents
    damage: DamagedObject | None = None  # Why the journal's later cuts cannot be had.

    @property
    def is_exact(self) -> bool:
        """Whether it has every cut that was shipped, and so every record that is in a table."""
        return self.journal.exists and not self.damage


@dataclass(frozen=True)
class Plan:
    """What a recovery is going to do, for the person who confirms it."""

    row: ClusterRow | None  # None for an empty database.
    marker: Marker
    source: Source
    survey: Survey | None  # Of a database that is kept.


def unreported(_what: str, _done: int, _total: int) -> None:
    """The `Progress` of a recovery that nobody watches."""


async def plan_recovery(
    engine: Engine, *, of_a_copy: bool = False, progress: Progress = unreported
) -> Plan | None:
    """Returns None if the stores are paired as they are, or both are empty.

    A copy that lacks nothing is paired, and so is its original. `of_a_copy` plans for it anyway.
    """
    found = await read_marker(engine.objects)
    contents = await replay.contents(engine.objects, found.cut if found else 0)
    row, _ = await engine.metadata.read(identity.inspect)
    at = await engine.metadata.read(position.inspect)
    if found and (row or not contents.exists):
        # Another cluster's database is never mended: only the watermark may differ.
        identity.check_identity(row.identity if row else None, found.identity._replace(watermark=0))
    elif not contents.exists and row is None:
        return None
    elif not contents.exists and at.cut:
        raise _wrong_storage(journal.segment_key(at.cut))
    elif row and contents.checkpoints:
        await _check_owner(engine, contents, row)
    is_level = found and row and row.identity.watermark >= found.watermark
    if is_level and not of_a_copy and await _has_every_cut(engine, contents):
        return None
    source = await source_of(engine, contents, None, progress)
    if source.rows:
        cluster = source.rows.cluster()
        marker = found or Marker(**{name: cluster[name] for name in Marker.COPIED}, watermark=0)
        replay.check_cluster(source.rows, marker.cluster_id)
        return Plan(row, marker, source, None)
    assert row
    compared = await survey(engine, progress)
    if found is None and compared.missing:
        raise _wrong_storage(str(compared.missing[0].key))
    return Plan(row, found or Marker.of(row, at), source, compared)


async def source_of(
    engine: Engine, contents: Contents, read: Replay | None, progress: Progress
) -> Source:
    """Chooses the database unless the journal has more. `read` is what was replayed earlier."""
    row, _ = await engine.metadata.read(identity.inspect)
    if row and await _has_every_cut(engine, contents):
        return Source(None, contents)
    if read and read.checkpoint in contents.checkpoints[:1]:
        await read.follow(contents.last_cut, progress)
    else:
        try:
            read = await replay.replay(engine.objects, contents, progress)
        except DamagedObject as error:
            if row and row.identity.watermark:  # Or a rebuild has left it half filled.
                return Source(None, contents, error)
            raise StoresNotPaired(
                f"the database is empty, and the journal cannot fill it: {error}. Put that object "
                "back, or restore a backup of the database and recover from that"
            ) from None
    at = await engine.metadata.read(position.inspect)
    is_further = read.damage and at.triggers and at.cut >= read.at.cut
    return Source(None if is_further else read, contents, read.damage)


async def _has_every_cut(engine: Engine, contents: Contents) -> bool:
    at: Position = await engine.metadata.read(position.inspect)
    if not contents.exists or (at.triggers and at.cut >= contents.last_cut):
        return True
    if not at.triggers or at.cut + 1 < contents.last_cut:
        return False
    try:
        last = await journal.find_header(engine.objects, journal.segment_key(contents.last_cut))
    except DamagedObject:
        return False
    return last is not None and await engine.metadata.read(position.holds, last.cut, last.cut_id)


async def _check_owner(engine: Engine, contents: Contents, row: ClusterRow) -> None:
    """With the marker lost, the journal says whose bucket this is."""
    if header := await journal.find_header(engine.objects, contents.checkpoints[0]):
        identity.check_identity(row.identity, row.identity._replace(cluster_id=header.cluster_id))


def _wrong_storage(key: str) -> StoresNotPaired:
    return StoresNotPaired(
        f"the object store has neither {MARKER} nor {key}: correct the storage URL"
    )

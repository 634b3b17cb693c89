"""Stores the library's cursors. Acknowledgements merge under the row's lock, so none is lost."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping

import msgspec
import sqlalchemy as sa

from lakestream.api.errors import InvalidArgument, PartitionLifecycleFenced
from lakestream.api.logs import LogState
from lakestream.api.values import Value
from lakestream.metadata import dialect
from lakestream.metadata.log import rows as logs
from lakestream.metadata.schema import cursors

MAX_RANGES = 10_000

Range = tuple[int, int]  # Half open.


class Acks(Value, frozen=True):
    """The acknowledged offsets: all up to `mark_delete`, and ascending, non-adjacent `ranges`."""

    mark_delete: int
    ranges: tuple[Range, ...] = ()
    properties: dict[str, int] = {}

    def plus(self, added: Iterable[Range], properties: Mapping[str, int] | None = None) -> "Acks":
        merged = [(-1, self.mark_delete + 1)]
        for start, end in sorted([*self.ranges, *added]):
            if start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            elif start < end:
                merged.append((start, end))
        if len(merged) - 1 > MAX_RANGES:
            raise InvalidArgument(
                f"a cursor holds at most {MAX_RANGES} separate acknowledged ranges; "
                "acknowledge the records between them first"
            )
        kept = self.properties if properties is None else dict(properties)
        return Acks(merged[0][1] - 1, tuple(merged[1:]), kept)

    def covers(self, offset: int) -> bool:
        return not any(self.missing(offset, offset + 1))

    def missing(self, start: int, end: int) -> Iterator[Range]:
        """The parts of the range that are not acknowledged."""
        start = max(start, self.mark_delete + 1)
        place = bisect_right(self.ranges, start, key=lambda acked: acked[1])
        while start < end:
            low, high = self.ranges[place] if place < len(self.ranges) else (end, end)
            if start < low:
                yield start, min(low, end)
            start, place = high, place + 1


def create(connection: sa.Connection, log_id: int, name: str, mark_delete: int) -> Acks:
    """Creates the cursor unless it exists, and returns its acknowledgements."""
    # The log's lock keeps a cursor from appearing after GC has erased the others.
    row = logs.lock(connection, [log_id]).get(log_id)
    if row is None or row.state >= LogState.RETIRED:
        raise PartitionLifecycleFenced(f"log {log_id} belongs to a stream that was dropped")
    statement = dialect.insert(connection, cursors).values(
        log_id=log_id, name=name, **_columns(Acks(mark_delete))
    )
    statement = statement.on_conflict_do_update(
        index_elements=["log_id", "name"], set_={"name": name}
    )
    return _acks(connection.execute(statement.returning(cursors.c.state)).scalar_one())


def load(connection: sa.Connection, log_id: int, name: str | None = None) -> dict[str, Acks]:
    query = sa.select(cursors.c.name, cursors.c.state).where(cursors.c.log_id == log_id)
    if name is not None:
        query = query.where(cursors.c.name == name)
    return {found: _acks(state) for found, state in connection.execute(query)}


def acknowledge(
    connection: sa.Connection,
    log_id: int,
    name: str,
    ranges: list[Range],
    properties: Mapping[str, int] | None,
) -> Acks | None:
    """Adds the ranges and returns the result, or None if the cursor has been deleted."""
    chosen = (cursors.c.log_id == log_id, cursors.c.name == name)
    state = connection.scalar(sa.select(cursors.c.state).where(*chosen).with_for_update())
    if state is None:
        return None
    acks = _acks(state).plus(ranges, properties)
    connection.execute(cursors.update().where(*chosen).values(_columns(acks)))
    return acks


def delete(connection: sa.Connection, log_id: int, name: str) -> bool:
    statement = cursors.delete().where(cursors.c.log_id == log_id, cursors.c.name == name)
    return connection.execute(statement).rowcount > 0


def _columns(acks: Acks) -> dict[str, int | str]:
    return {"mark_delete": acks.mark_delete, "state": msgspec.json.encode(acks).decode()}


def _acks(state: str) -> Acks:
    return msgspec.json.decode(state, type=Acks)

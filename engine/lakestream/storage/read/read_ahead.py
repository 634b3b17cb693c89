"""Reads in the background what a consumer that is behind will ask for next.

It works in steps. Each plans a fetch from where the last one ended, and starts its requests without
waiting for them. So it crosses objects and tiers as a fetch does, and keeps a window in flight.
"""

import contextlib

from lakestream.api.errors import LakestreamError
from lakestream.api.logs import PartitionRead
from lakestream.api.units import MIB
from lakestream.metadata.log import locate
from lakestream.metadata.store import MetadataStore
from lakestream.storage.read import planner
from lakestream.storage.read.consumers import Consumer, Piece, Position
from lakestream.storage.read.loader import ReadUnit, ReadUnitLoader, spans_of
from lakestream.storage.read.spans import Span

_STEPS = 5  # That fill a window.
_LEAST_STEP = 5 * MIB  # So that a step has room for a whole WAL object.
_PIECE_COST = 512
_PLAIN_WINDOWS = 4  # However well records compress, it reads no more of them than this ahead.


class ReadAhead:
    """Keeps each consumer's window full."""

    def __init__(self, metadata: MetadataStore, loader: ReadUnitLoader) -> None:
        self._metadata, self._loader, self._consumers = metadata, loader, loader.consumers

    def start(self, consumer: Consumer) -> None:
        """Reads ahead for a consumer that has come back for more, if it has room."""
        is_stepping = consumer.stepping and not consumer.stepping.done()
        if consumer.fetches > 1 and not is_stepping and self._next_step(consumer):
            consumer.stepping = consumer.run(self._fill(consumer))

    async def _fill(self, consumer: Consumer) -> None:
        with contextlib.suppress(LakestreamError):  # A fetch will meet it too, and report it.
            while (step := self._next_step(consumer)) and await self._take(consumer, *step):
                pass

    def _next_step(self, consumer: Consumer) -> tuple[list[PartitionRead], int] | None:
        """The reads and the size of the next step, if one is due."""
        cold = [(log_id, p) for log_id, p in consumer.positions.items() if p.is_cold]
        if not cold or len(consumer.tasks) >= planner.MAX_OBJECTS:
            return None
        window = self._consumers.window(consumer)
        size = max(window // _STEPS, min(window // 2, _LEAST_STEP))
        if not 0 < size <= min(window - consumer.held, self._consumers.free):
            return None
        # Long runs of row groups save requests, as long as the window holds one of each log.
        run = window // len(cold)
        reads = [
            PartitionRead(log_id, position.ahead, max(position.max_bytes, run))
            for log_id, position in sorted(cold, key=lambda each: (each[1].stepped, each[1].served))
            if position.ahead < position.end
        ]
        return (reads, size) if reads else None

    async def _take(self, consumer: Consumer, reads: list[PartitionRead], size: int) -> bool:
        """Plans a step and starts its requests. False if it came to nothing."""
        located = await self._metadata.read(locate.locate_together, reads, size)
        planned: list[tuple[Position, list[ReadUnit]]] = []
        plans = planner.plan_fetch(
            reads, located, size, lambda u: self._loader.is_cold(u.entry), {}
        )
        for read, (_, entries), plan in zip(reads, located, plans, strict=True):
            position = consumer.positions.get(read.log_id)
            if position and position.ahead == read.offset:  # It may have moved meanwhile.
                if plan:
                    planned.append((position, plan))
                elif entries == []:
                    position.is_cold = False  # Only a gap is left, which a fetch crosses itself.
        units = [unit for _, plan in planned for unit in plan]
        pieces = {unit.name: _piece(unit) for unit in units}
        spans = spans_of(unit for unit in units if unit.name not in self._loader.replay_cache)
        for span in spans:
            if span.items[0].entry.groups:
                # Row groups are views of their reply, which stays until the last of them goes.
                *others, last = (pieces[unit.name] for unit in span.items)
                last.cost = max(last.cost + sum(piece.cost for piece in others), span.length)
                for piece in others:
                    piece.cost = 0
        cost = sum(piece.cost for piece in pieces.values())
        if not units or cost > self._consumers.free:
            return False
        consumer.steps, consumer.held = consumer.steps + 1, consumer.held + cost
        for position, plan in planned:
            position.pieces += (pieces[unit.name] for unit in plan)
            position.stepped = consumer.steps
        for span in spans:
            inside = [pieces[unit.name] for unit in span.items]
            request = consumer.run(self._read(span, inside))
            for piece in inside:
                piece.request = request
        return True

    async def _read(self, span: Span[ReadUnit], pieces: list[Piece]) -> None:
        for piece, data in zip(pieces, await self._loader.read_early(span), strict=True):
            piece.data = data


def _piece(unit: ReadUnit) -> Piece:
    is_group = bool(unit.entry.groups)
    cost = _PIECE_COST + (unit.plain_size // _PLAIN_WINDOWS if is_group else unit.size)
    return Piece(unit.name, unit.start, unit.end, unit.plain_size, is_group, cost)

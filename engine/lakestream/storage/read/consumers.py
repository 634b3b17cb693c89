"""Remembers the consumers that are behind: where each is, and what has been read ahead for it.

A fetch does not say whose it is. A consumer is known by going on from the offsets at which one
stopped, for all its logs or for some. Failing that, it is known by going on from inside its last
response, as the library does when it has enough records. What is kept here only steers which
records a fetch takes first, and saves it requests. The index alone decides what a log holds.
"""

import asyncio
import bisect
import contextlib
import itertools
import time
from collections.abc import Coroutine, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from lakestream.api.logs import PartitionData, PartitionRead
from lakestream.runtime.tasks import stop

IDLE_AFTER = 3  # Seconds. A client whose queue is full pauses for one.
_FORGOTTEN_AFTER = 20  # Seconds without a fetch, or without one that names a log.
_MAX_CONSUMERS = 256
_MAX_POSITIONS = 32_768
_COMPARED_LOGS = 8
_GROWTH = 8  # Bytes read ahead for each byte sent, so that a look at a few records costs little.
_PENALTY = 2  # Bytes to send before reading ahead again, for each that was read in vain.


@dataclass(slots=True, eq=False)
class Piece:
    """A read unit that has been read ahead, or is being."""

    name: Hashable
    start: int
    end: int
    plain_size: int
    is_group: bool
    cost: int  # In memory.
    request: "asyncio.Task[None] | None" = None
    data: memoryview | None = None  # Stays None for an inline or cached unit, and after a failure.

    @property
    def has_arrived(self) -> bool:
        return self.request is None or self.request.done()

    def size_from(self, offset: int, shrink: int) -> int:
        """About its bytes in a response, as the planner counts them."""
        size = self.plain_size // shrink if self.is_group else self.plain_size
        return size * (self.end - max(offset, self.start)) // (self.end - self.start)


@dataclass(slots=True, eq=False)
class Position:
    """Where a consumer is in a log that has more for it."""

    offset: int
    served: int  # The number of the last fetch that got records.
    earliest: int = 0  # From here to `offset` lies its last response, to which it may go back.
    goes_back: bool = False  # It has done so, and so its last response's pieces are kept.
    end: int = 0
    max_bytes: int = 0
    named: int = 0  # The number of the last fetch that asked for it.
    named_at: float = 0
    is_compacted: bool = False
    is_cold: bool = False  # What comes next takes requests to the object store.
    shrink: int = 1  # How many times smaller compression made the row groups last sent.
    stepped: int = 0  # The number of the last step that read ahead in it.
    pieces: list[Piece] = field(default_factory=list)

    @property
    def ahead(self) -> int:
        """The offset up to which it has been read ahead."""
        return max(self.pieces[-1].end, self.offset) if self.pieces else self.offset

    def goes_on_at(self, offset: int, exactly: bool) -> bool:
        return offset == self.offset or (not exactly and self.earliest <= offset < self.offset)


class Offer(NamedTuple):
    """What a fetch should take, so that it waits for the object store as little as it can."""

    reads: list[PartitionRead]
    left_out: set[int]  # Logs that get nothing this time.
    early: dict[Hashable, memoryview]


class Consumer:
    """One consumer's positions, and the background work that reads ahead of them."""

    def __init__(self) -> None:
        self.positions: dict[int, Position] = {}
        self.fetches = self.steps = 0
        self.credit = 0  # Bytes sent, which earn it a window.
        self.held = 0  # The cost of its pieces.
        self.tasks: set[asyncio.Task[None]] = set()
        self.stepping: asyncio.Task[None] | None = None
        self.is_fetching, self.seen = False, 0.0

    @property
    def shrinks(self) -> dict[int, int]:
        return {log_id: p.shrink for log_id, p in self.positions.items() if p.shrink > 1}

    def goes_on_with(self, offsets: dict[int, int], exactly: bool) -> bool:
        """Whether most logs that it has in common with a fetch are at that fetch's offsets."""
        common = [*itertools.islice(self.positions.keys() & offsets.keys(), _COMPARED_LOGS)]
        matches = sum(self.positions[log].goes_on_at(offsets[log], exactly) for log in common)
        return 2 * matches > len(common)

    def begin_fetch(self, offsets: dict[int, int]) -> None:
        """Forgets the logs in which it has moved elsewhere, and those that it no longer reads."""
        self.fetches, self.seen = self.fetches + 1, time.monotonic()
        # A slow client may name each of its logs in a fetch of its own, and take long to go round.
        recent, lately = self.fetches - 2 * len(self.positions), self.seen - _FORGOTTEN_AFTER
        for log_id, position in list(self.positions.items()):
            if log_id in offsets and position.goes_on_at(offset := offsets[log_id], exactly=False):
                position.named, position.named_at = self.fetches, self.seen
                if position.goes_back or offset < position.offset:
                    position.offset, position.goes_back = offset, True
                    self._release_until(position, offset)
            elif log_id in offsets or (position.named < recent and position.named_at < lately):
                self._forget(log_id)

    def in_turn(self, reads: Sequence[PartitionRead]) -> list[int]:
        """The places of the reads, first those that have been passed over for longest."""
        positions = (self.positions.get(read.log_id) for read in reads)
        served = [position.served if position else self.fetches - 1 for position in positions]
        return sorted(range(len(reads)), key=served.__getitem__)

    async def offer(self, reads: list[PartitionRead], max_bytes: int) -> Offer:
        """Limits cold logs to what has arrived for them. If nothing has, it waits for the first."""
        named = {r.log_id: self.positions[r.log_id] for r in reads if r.log_id in self.positions}
        cold = [position for position in named.values() if position.is_cold]
        if cold and self.stepping and not self.stepping.done() and not any(p.pieces for p in cold):
            await asyncio.wait([self.stepping])
        heads = [position.pieces[0] for position in named.values() if position.pieces]
        if not heads:
            return Offer(self._in_step(reads, named, max_bytes), set(), {})
        if not any(head.has_arrived for head in heads):
            requests = {head.request for head in heads if head.request}
            await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
        offer, room = Offer([], set(), {}), max(max_bytes, 1)
        for read in reads:
            position = named.get(read.log_id)
            if position and (position.pieces or position.is_cold):
                size = 0
                for piece in position.pieces if room > 0 else ():
                    if not piece.has_arrived or (size and size >= read.max_bytes):
                        break
                    size += max(piece.size_from(read.offset, position.shrink), 1)
                    if piece.data is not None:
                        offer.early[piece.name] = piece.data
                if size:
                    read = read._replace(max_bytes=min(size, read.max_bytes))
                    room -= read.max_bytes
                else:
                    offer.left_out.add(read.log_id)
            offer.reads.append(read)
        # Its pieces may have been dropped during the wait, and a fetch must get something.
        return offer if named.keys() - offer.left_out else Offer(reads, set(), {})

    def _in_step(
        self, reads: list[PartitionRead], named: dict[int, Position], max_bytes: int
    ) -> list[PartitionRead]:
        """Keeps a few logs from running ahead of those with which they share WAL objects.

        The Java client names only the partitions whose last records it has handed out.
        """
        sharing = {log for log, p in self.positions.items() if p.is_cold and not p.is_compacted}
        if sharing <= named.keys():
            return reads
        share = max(max_bytes // len(sharing), 1)
        return [
            read._replace(max_bytes=min(read.max_bytes, share)) if read.log_id in sharing else read
            for read in reads
        ]

    def note(
        self,
        read: PartitionRead,
        fetched: PartitionData,
        is_cold: bool | None,
        plain_size: int,
        committed: bool = False,
    ) -> None:
        """Records what a fetch got of a log, of which `plain_size` came from row groups.

        `is_cold` is None if the fetch did not look the log up.
        """
        log_id, offset, bounds = read.log_id, fetched.next_offset, fetched.bounds
        if bounds and committed and bounds.stable < bounds.end:
            bounds = bounds.committed
        self.credit += len(fetched.batches)
        if bounds is None or offset >= bounds.end or offset < bounds.start:
            self._forget(log_id)
            return
        if (position := self.positions.get(log_id)) is None:
            position = self.positions[log_id] = Position(offset, self.fetches - 1)
            position.named, position.named_at = self.fetches, self.seen
        position.offset, position.end, position.max_bytes = offset, bounds.end, read.max_bytes
        # To repeat a first fetch is to look again, and is no reason to read ahead.
        position.earliest = read.offset + (self.fetches == 1)
        position.is_compacted = offset < bounds.compacted
        if is_cold is None:
            is_cold = position.is_cold or position.is_compacted
        # After a failure the next fetch must try again itself, and report what it finds.
        position.is_cold = is_cold and not fetched.error
        if fetched.batches:
            position.shrink = max(plain_size // len(fetched.batches), 1)
        if fetched.batches or fetched.error:
            position.served = self.fetches
        if fetched.error:
            self._release(position, len(position.pieces))
        elif not position.goes_back:
            self._release_until(position, offset)

    def run(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    def stop_reading_ahead(self) -> None:
        for task in self.tasks:
            task.cancel()
        for position in self.positions.values():
            self._release(position, len(position.pieces))

    def _forget(self, log_id: int) -> None:
        if position := self.positions.pop(log_id, None):
            self._release(position, len(position.pieces))

    def _release_until(self, position: Position, offset: int) -> None:
        self._release(position, bisect.bisect(position.pieces, offset, key=lambda piece: piece.end))

    def _release(self, position: Position, count: int) -> None:
        for piece in position.pieces[:count]:
            if piece.request and not piece.request.done():
                piece.request.add_done_callback(partial(self._refund, piece.cost))
            else:
                self._refund(piece.cost)
        del position.pieces[:count]

    def _refund(self, cost: int, _: object = None) -> None:
        self.held -= cost


class Consumers:
    """The consumers that are behind, which share `capacity` bytes for reading ahead."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._known: dict[Consumer, None] = {}  # The one that fetched last comes last.

    @property
    def held(self) -> int:
        return sum(consumer.held for consumer in self._known)

    @property
    def free(self) -> int:
        return self._capacity - self.held

    @contextlib.contextmanager
    def fetching(self, reads: Sequence[PartitionRead]) -> Iterator[Consumer]:
        """Yields the consumer that goes on with these reads, or else a new one."""
        offsets = {read.log_id: read.offset for read in reads}
        consumer = self._recognise(offsets) or Consumer()
        consumer.begin_fetch(offsets)
        consumer.is_fetching = True
        try:
            yield consumer
        finally:
            consumer.is_fetching, consumer.seen = False, time.monotonic()
            self._known.pop(consumer, None)
            if consumer.positions:
                self._known[consumer] = None
                self._make_room()
            else:
                consumer.stop_reading_ahead()

    def window(self, consumer: Consumer) -> int:
        """How far to read ahead for it: an equal share, less what a step may overshoot by."""
        self.drop_idle()
        others = sum(each.held > 0 for each in self._known if each is not consumer)
        return min(self._capacity * 7 // 8 // (others + 1), _GROWTH * consumer.credit)

    def drop_idle(self) -> None:
        """Frees what was read ahead for consumers that have stopped, and later forgets them."""
        now = time.monotonic()
        for consumer in [each for each in self._known if each.seen < now - IDLE_AFTER]:
            if not consumer.is_fetching:
                if consumer.held:
                    consumer.credit = -_PENALTY * consumer.held
                    consumer.stop_reading_ahead()
                if consumer.seen < now - _FORGOTTEN_AFTER:
                    self._drop(consumer)

    async def close(self) -> None:
        await stop(*(task for consumer in self._known for task in consumer.tasks))

    def _recognise(self, offsets: dict[int, int]) -> Consumer | None:
        waiting = [
            each
            for each in reversed(self._known)
            if not (each.is_fetching or each.positions.keys().isdisjoint(offsets.keys()))
        ]
        matches = (
            c for exactly in (True, False) for c in waiting if c.goes_on_with(offsets, exactly)
        )
        return next(matches, None)

    def _make_room(self) -> None:
        positions = sum(len(consumer.positions) for consumer in self._known)
        while len(self._known) > _MAX_CONSUMERS or positions > _MAX_POSITIONS:
            oldest = next(iter(self._known))
            positions -= len(oldest.positions)
            self._drop(oldest)

    def _drop(self, consumer: Consumer) -> None:
        consumer.stop_reading_ahead()
        del self._known[consumer]

"""What a process knows of one partition that it copies, and what each fetch does to that.

Nothing here is durable. A partition that is dropped is loaded again from its log's end.
"""

import math
import time
from dataclasses import dataclass, field

from lakestream.api.streams import Stream
from lakestream.api.topics import TopicSettings
from lakestream.mirror import batches
from lakestream.mirror.source.cluster import PartitionLeader
from lakestream.mirror.sql.logs import MirrorLog

# However short delete.retention.ms is, a copy that is behind by less than this is not doubted.
MIN_TOMBSTONE_LAG_MS = 5000
AFRESH = "delete the topic here to copy it afresh"
_PAUSE_SECONDS = 1


@dataclass(eq=False)
class Partition:
    """The offsets from `published` to `position` have been fetched, and are not yet in the log."""

    stream: Stream
    index: int
    published: int
    append_time: int
    saved: MirrorLog  # As of `published`.
    leader: PartitionLeader = field(default_factory=lambda: PartitionLeader(None, -1))
    parts: list[bytes] = field(default_factory=list)
    size: int = 0  # Of `parts`.
    since: float = math.inf  # When the oldest of them was fetched.
    verified: bool = False  # The source's log is known to be the one that was copied.
    urgent: bool = False  # It is published without waiting for the interval.
    flushing: bool = False
    paused_until: float = 0
    served_at: float = 0  # When a fetch last had records for it.
    existed_at: int = 0  # A time by which the source had every record below `position`.

    def __post_init__(self) -> None:
        self.position, self.state = self.published, self.saved
        self._mark: tuple[int, int] | None = None  # A time, and the source's stable offset then.
        self._has_caught_up = self._fetch_failed = False

    @property
    def topic(self) -> str:
        return self.stream.topic or ""

    @property
    def log_id(self) -> int:
        return self.saved.log_id

    @property
    def is_settled(self) -> bool:
        return self.position == self.published and not self.flushing

    @property
    def is_fetchable(self) -> bool:
        """The source is compared with what is published, so all that was fetched goes first."""
        waits = self.state.stopped or time.monotonic() < self.paused_until
        return not waits and (self.verified or self.is_settled)

    @property
    def fetch_offset(self) -> int:
        """Until it is verified, that of the last record that was copied."""
        is_probing = not self.verified and self.saved.last_offset >= 0
        return self.saved.last_offset if is_probing else self.position

    @property
    def _tombstone_ms(self) -> float:
        """How long the source keeps a tombstone. That is for ever if it does not compact."""
        assert self.stream.origin
        origin = TopicSettings.of(self.stream.origin.config)
        return max(origin.delete_retention_ms, MIN_TOMBSTONE_LAG_MS) if origin.compact else math.inf

    def lead(self, leader: PartitionLeader) -> None:
        if leader != self.leader:
            self.leader = leader
            self.doubt()

    def discard(self) -> int:
        """Forgets what was fetched, so that it can never be taken for a gap. Returns its size."""
        size, self.parts, self.size = self.size, [], 0
        self.position, self.state = self.published, self.saved
        return size

    def doubt(self) -> None:
        self.verified, self.urgent = False, self.urgent or not self.is_settled

    def pause(self, problem: str = "") -> None:
        """Notes a failed fetch. The problem is shown until one succeeds."""
        self.doubt()
        self.paused_until = time.monotonic() + _PAUSE_SECONDS
        if problem:
            self._note(problem=problem)
            self._fetch_failed = True

    def stop(self, cause: str) -> None:
        self._note(
            problem=f"the source was truncated or recreated: {cause}; {AFRESH}", stopped=True
        )

    def out_of_range(self, start: int, end: int) -> None:
        """Takes in the source's bounds, after it has refused the fetch offset."""
        if end < self.position:
            self.stop(f"it ends at offset {end}, and the copy at {self.position}")
        elif start > self.fetch_offset:
            self.verified = True  # The record to compare has expired.
            if start > self.position:
                missed = start - self.position if self.state.complete_at else 0
                self._note(missed=self.state.missed + missed, leader_epoch=-1)
                self.position, self.urgent = start, True
        else:
            self.pause()

    def verify(self, records: memoryview, end: int) -> None:
        """Compares the source's batches with the last record that was copied."""
        offset = self.saved.last_offset
        reached, record = batches.record_from(records, offset) if offset >= 0 else (True, None)
        if not reached:
            if end < self.position:
                self.pause(
                    f"the source was truncated or recreated: it ends at offset {end}, and the "
                    f"copy at {self.position}; unless a new leader is catching up, {AFRESH}"
                )
        elif record.timestamp == self.saved.last_timestamp if record else self._may_lack(offset):
            self.verified = True
        else:
            self.stop(f"it no longer has the record that was copied at offset {offset}")

    def _may_lack(self, offset: int) -> bool:
        return offset < 0 or self._tombstone_ms < math.inf

    def take(self, sifted: batches.Sifted, stable: int, asked_at: int, now: int) -> None:
        """Adds what a fetch found. The times are the database's, in ms."""
        has_records = self.saved.last_offset >= 0 or not self.is_settled
        if sifted.has_holes and has_records and now - self.state.complete_at > self._tombstone_ms:
            self._note(may_lack_tombstones=True)
        if not self.state.complete_at:  # From here on, an offset that expires is a missed one.
            self.state = self.state._replace(complete_at=asked_at)
            self.urgent |= sifted.end == self.position
        if sifted.end > self.position:
            self.position, self.served_at = sifted.end, time.monotonic()
            self.since = min(self.since, self.served_at)
            self.state = self.state._replace(leader_epoch=sifted.leader_epoch)
            self.existed_at = self._mark[0] if self._mark and sifted.end <= self._mark[1] else now
        if sifted.data:
            self.parts.append(sifted.data)
            self.size += len(sifted.data)
        if self.position >= stable:
            self._mark, self.state = None, self.state._replace(complete_at=asked_at)
            self.urgent |= not self._has_caught_up and not self.is_settled
            self._has_caught_up = True
        elif self._mark is None or self.position >= self._mark[1]:
            if self._mark:
                self.state = self.state._replace(complete_at=self._mark[0])
            self._mark = now, stable
        # A problem in storing lasts until something is stored, or nothing is left to store.
        if self._fetch_failed or (self.position >= stable and self.is_settled):
            self._note(problem="")
            self._fetch_failed = False
        if self.saved.complete_at:  # Or the next process would take an idle time for a lag.
            self.urgent |= self.state.complete_at - self.saved.complete_at > self._tombstone_ms / 2

    def _note(self, **changes: object) -> None:
        state = self.state._replace(**changes)  # type: ignore[arg-type]
        self.urgent |= state != self.state
        self.state = state

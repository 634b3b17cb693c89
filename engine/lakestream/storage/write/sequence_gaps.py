"""What a broker remembers of idempotent batches that it turned away for their sequence.

An earlier batch may be in flight on another broker, so such a batch is first refused with an error
that its producer retries. A producer resends its oldest batch first. So when a log does not know a
producer, and the earliest batch that it turned away comes back, none before it is still to come.
"""

import time
from collections.abc import Sequence

from cachetools import LRUCache

from lakestream.api.idempotence import ProducerSequence, precedes
from lakestream.metadata.log.append import Append

_MAX_PRODUCERS = 100_000

_Key = tuple[int, int]  # A log and a producer.


class SequenceGaps:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # The times of the first and the last refusal.
        self._gaps: LRUCache[_Key, tuple[float, float]] = LRUCache(_MAX_PRODUCERS)
        # The earliest batch of an unknown producer, and when it was refused.
        self._earliest: LRUCache[_Key, tuple[ProducerSequence, float]] = LRUCache(_MAX_PRODUCERS)

    def may_close(self, log_id: int, turn: ProducerSequence) -> bool:
        """Notes a gap in a known producer's sequence, and says whether it is still young."""
        key, now = (log_id, turn.producer_id), time.monotonic()
        first, last = self._gaps.get(key, (now, now))
        # After a silence it is another gap: the last one closed through another broker.
        first = now if now - last > max(self._timeout, 5) else first
        self._gaps[key] = first, now
        return now - first < self._timeout

    def note_unknown(self, log_id: int, turn: ProducerSequence) -> None:
        key, now = (log_id, turn.producer_id), time.monotonic()
        earliest, since = self._earliest.get(key, (turn, now))
        # A producer may give a batch up, and then the next one is its oldest.
        if not precedes(earliest, turn) or now - since > self._timeout:
            self._earliest[key] = turn, now

    def note_stored(self, log_id: int, turn: ProducerSequence) -> None:
        for refusals in (self._gaps, self._earliest):
            refusals.pop((log_id, turn.producer_id), None)

    def marked(self, appends: Sequence[Append]) -> list[Append]:
        """The appends of one commit, with `oldest` set on those that have proved to be so."""
        marked, seen = list(appends), set()
        for position, append in enumerate(appends if self._earliest else ()):
            if append.turn and (key := (append.log_id, append.turn.producer_id)) not in seen:
                seen.add(key)
                if key in self._earliest and self._earliest[key][0] == append.turn:
                    marked[position] = append._replace(oldest=True)
        return marked

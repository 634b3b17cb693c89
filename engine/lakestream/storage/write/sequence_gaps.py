"""Remembers the idempotent batches that this broker turned away for their sequence numbers.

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
    """Tells a gap that may yet close from one that has lasted `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # The times of the first and the last refusal.
        self._gaps: LRUCache[_Key, tuple[float, float]] = LRUCache(_MAX_PRODUCERS)
        # The earliest batch of an unknown producer, and when it was refused.
        self._earliest: LRUCache[_Key, tuple[ProducerSequence, float]] = LRUCache(_MAX_PRODUCERS)

    def may_close(self, log_id: int, sequence: ProducerSequence) -> bool:
        """Notes a gap in a known producer's sequence, and says whether it is still young."""
        key, now = (log_id, sequence.producer_id), time.monotonic()
        first, last = self._gaps.get(key, (now, now))
        # After a silence it is another gap: the last one closed through another broker.
        first = now if now - last > max(self._timeout, 5) else first
        self._gaps[key] = first, now
        return now - first < self._timeout

    def note_unknown(self, log_id: int, sequence: ProducerSequence) -> None:
        """Notes that a batch was refused because its log does not know the producer."""
        key, now = (log_id, sequence.producer_id), time.monotonic()
        earliest, since = self._earliest.get(key, (sequence, now))
        # A producer may give a batch up, and then the next one is its oldest.
        if not precedes(earliest, sequence) or now - since > self._timeout:
            self._earliest[key] = sequence, now

    def note_stored(self, log_id: int, sequence: ProducerSequence) -> None:
        for refusals in (self._gaps, self._earliest):
            refusals.pop((log_id, sequence.producer_id), None)

    def flag_oldest(self, appends: Sequence[Append]) -> list[Append]:
        """Sets `oldest` on each append that has proved to be its producer's earliest."""
        flagged, seen = list(appends), set()
        for position, append in enumerate(appends if self._earliest else ()):
            sequence = append.sequence
            if sequence and (key := (append.log_id, sequence.producer_id)) not in seen:
                seen.add(key)
                if key in self._earliest and self._earliest[key][0] == sequence:
                    flagged[position] = append._replace(oldest=True)
        return flagged

"""Remembers what the writer has seen of one producer's connection: its failures and its pace."""

import itertools
import math

_MOST_EVIDENCE, _ENOUGH_EVIDENCE = 3, 2
_NEW_SECONDS = 2  # Longer than clients wait between retries.


class WriteSession:
    """One connection's appends. Once one of them fails for good, those after it fail too.

    A producer is *window-bound* when it sends no more until it has a response. No request says so.
    The evidence is a long silence before a WAL object's commit, and a request soon after it.
    """

    _ids = itertools.count()

    def __init__(self) -> None:
        self.id = next(self._ids)
        self.broken = False
        self.buffered = self.sealed = 0  # Its unanswered appends in the object lane.
        self.active_at = 0.0  # Its last request, or the last answer from the object lane.
        self._rate = self._requested_at = 0.0
        self._evidence = _ENOUGH_EVIDENCE
        self._began = math.inf

    @property
    def window_bound(self) -> bool:
        return self._evidence >= _ENOUGH_EVIDENCE

    def is_new(self, now: float) -> bool:
        """Whether it may be resending what its producer sent on a connection that it gave up."""
        return now - self._began < _NEW_SECONDS

    def rate(self, now: float) -> float:
        """About the bytes that it has sent in the last second."""
        return self._rate * math.exp(self._requested_at - now)

    def note_request(self, size: int, now: float) -> None:
        if (silence := self.active_at - self._requested_at) > 0:
            step = 1 if now - self.active_at < silence / 2 else -1
            self._evidence = min(max(self._evidence + step, 0), _MOST_EVIDENCE)
        self._began = min(self._began, now)
        self._rate = self.rate(now) + size
        self._requested_at = self.active_at = now

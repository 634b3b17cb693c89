"""Limits a port's connections that have yet to log in. The kernel queues up to 128 KiB for each.

At the limit the oldest is evicted, but only once it has had time to log in. Until then new
connections wait unaccepted, so that clients which reconnect together do not evict one another.
"""

import time
from typing import Generic, Protocol, TypeVar


class _Peer(Protocol):
    @property
    def awaits_login(self) -> bool: ...


_P = TypeVar("_P", bound=_Peer)


class PreLoginConnections(Generic[_P]):
    """A port's connections that await their login, in the order of their arrival."""

    def __init__(self, limit: int, patience_seconds: float) -> None:
        self._limit, self._patience = limit, patience_seconds
        self._since: dict[_P, float] = {}  # Oldest first. Some have logged in since.

    def add(self, peer: _P) -> None:
        self._since[peer] = time.monotonic()

    def discard(self, peer: _P) -> None:
        self._since.pop(peer, None)

    def oldest(self) -> _P | None:
        self._since = {peer: since for peer, since in self._since.items() if peer.awaits_login}
        return next(iter(self._since), None)

    def next_to_evict(self) -> _P | None:
        """Returns the connection that has to be evicted before another is added, if any."""
        if len(self._since) < self._limit:
            return None
        oldest = self.oldest()
        return oldest if len(self._since) >= self._limit else None

    def admits_another(self) -> bool:
        peer = self.next_to_evict()
        return peer is None or time.monotonic() - self._since[peer] >= self._patience

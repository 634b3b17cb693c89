"""A port's connections that have yet to log in. The kernel queues up to 128 KiB for each.

At the limit the oldest gives way, but not before it has had its time. Until then newcomers wait
unaccepted, so that a crowd of clients that reconnect together does not push itself out.
"""

import time
from typing import Generic, Protocol, TypeVar


class _Peer(Protocol):
    @property
    def awaits_login(self) -> bool: ...


_P = TypeVar("_P", bound=_Peer)


class PreLoginConnections(Generic[_P]):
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

    def in_the_way(self) -> _P | None:
        """The one that has to go before another is added."""
        if len(self._since) < self._limit:
            return None
        oldest = self.oldest()
        return oldest if len(self._since) >= self._limit else None

    def admits_another(self) -> bool:
        peer = self.in_the_way()
        return peer is None or time.monotonic() - self._since[peer] >= self._patience

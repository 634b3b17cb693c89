"""Binds ports, and accepts their connections at a pace that the server sets."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Callable

from lakestream.api.errors import InvalidArgument
from lakestream.runtime.logging import warn_rate_limited

logger = logging.getLogger(__name__)

_BACKLOG = 1024
# Far below a port's limit, so that a new client is served before a flood has evicted it.
_ACCEPTS_AT_ONCE = 64
_PAUSE_SECONDS = 0.05


def bind(host: str, port: int, flag: str) -> socket.socket:
    """Returns a non-blocking listening socket, or raises an error that names the flag to change."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET  # `::` takes IPv4 clients too.
    try:
        listening = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        unknown = isinstance(error, socket.gaierror)
        # The standard library's own text repeats the address.
        cause = os.strerror(error.errno) if error.errno and not unknown else error.strerror or error
        if unknown or error.errno in (None, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            flag = "--host"
        message = f"cannot listen on {host}:{port} ({cause}); choose another {flag}"
        raise InvalidArgument(message) from None
    listening.setblocking(False)
    return listening


class Acceptor:
    """Gives `admit` each new connection and its peer's address. While not `ready`, they queue."""

    def __init__(
        self,
        listening: socket.socket,
        admit: Callable[[socket.socket, str], None],
        ready: Callable[[], bool],
    ) -> None:
        self._listening, self._admit, self._ready = listening, admit, ready
        self.port: int = listening.getsockname()[1]
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._watch()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._listening.fileno())
        self._listening.close()

    def _watch(self) -> None:
        self._loop.add_reader(self._listening.fileno(), self._accept)

    def _pause_accepting(self) -> None:
        self._loop.remove_reader(self._listening.fileno())
        self._pause = self._loop.call_later(_PAUSE_SECONDS, self._watch)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            if not self._ready():
                self._pause_accepting()
                return
            try:
                connected, address = self._listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                message = "Cannot accept connections on port %d: %s"
                warn_rate_limited(logger, "accept", message, self.port, error)
                self._pause_accepting()
                return
            try:
                self._admit(connected, address[0].removeprefix("::ffff:"))
            except OSError:  # The peer has already left.
                connected.close()

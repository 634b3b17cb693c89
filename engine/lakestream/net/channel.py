"""Reads and writes a non-blocking socket, plain or TLS, and buffers nothing.

The event loop's transports read ahead and copy what they cannot send, up to half a MiB for each TLS
connection. Here bytes stay in the kernel until the caller has room for them.
"""

import asyncio
import contextlib
import itertools
import socket
import ssl
import struct
from collections import deque

from lakestream.api.units import KIB
from lakestream.api.values import Bytes
from lakestream.net.tls import Tls

_TLS_RECORD_BYTES = 16 * KIB
_CHUNKS_PER_SEND = 512
# A pod is charged for the kernel's queues, which would grow to several MiB for each peer that is
# held back or does not read. Linux doubles the size that is asked for the receive queue.
_RECEIVE_BYTES = 64 * KIB
_UNSENT_BYTES = 128 * KIB
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Channel:
    """One accepted connection. Await `readable` to `receive`, and `writable` to `send` more."""

    def __init__(self, connected: socket.socket, tls: Tls | None) -> None:
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._handshakes = tls and tls.handshakes
        self._tls = tls and tls.context.wrap_socket(
            connected, server_side=True, do_handshake_on_connect=False
        )
        self.socket = self._tls or connected
        self._descriptor = self.socket.fileno()
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None
        self._watching = False
        self._blocked = False

    def cap_receive_buffer(self) -> None:
        """Keeps the receive queue from growing. Bulk transfers then cost a third more CPU."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BYTES)

    def was_reset(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
        return True

    async def handshake(self) -> None:
        """Does the TLS handshake, if any. Raises TimeoutError if it is slow while others wait."""
        if not (self._tls and self._handshakes):
            return
        await self.readable()
        async with self._handshakes.slot():
            while True:
                try:
                    self._tls.do_handshake()
                except ssl.SSLWantReadError:
                    await self.readable()
                except ssl.SSLWantWriteError:
                    await self.writable()
                else:
                    return

    def readable(self) -> asyncio.Future[None]:
        """Is done when `receive` may have something. It always lets other connections run first."""
        self._reader = self._loop.create_future()
        if self._tls and self._tls.pending():
            self._loop.call_soon(self._on_readable)
        elif not self._watching:
            self._watching = True
            self._loop.add_reader(self._descriptor, self._on_readable)
        return self._reader

    def _on_readable(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
        elif self._watching:
            self._watching = False
            self._loop.remove_reader(self._descriptor)

    def receive(self, limit: int) -> bytes:
        """Returns up to `limit` bytes that have arrived, possibly none, or EOFError at the end."""
        chunks: list[bytes] = []
        with contextlib.suppress(*_NOT_READY):
            while limit:
                chunk = self.socket.recv(min(limit, _TLS_RECORD_BYTES) if self._tls else limit)
                if not chunk and not chunks:
                    raise EOFError
                chunks.append(chunk)
                limit -= len(chunk)
                if not chunk or not self._tls:
                    break
        return b"".join(chunks)

    async def writable(self) -> None:
        ready = self._loop.create_future()

        def wake() -> None:
            if not ready.done():
                ready.set_result(None)

        self._loop.add_writer(self._descriptor, wake)
        try:
            await ready
        finally:
            if self.socket.fileno() >= 0:  # Once closed, the number may be another socket's.
                self._loop.remove_writer(self._descriptor)

    def send(self, chunks: deque[Bytes]) -> None:
        """Sends what the kernel takes now, and removes it from `chunks`."""
        with contextlib.suppress(*_NOT_READY):
            while chunks:
                if self._tls or len(chunks) == 1:
                    sent = self.socket.send(chunks[0]) if chunks[0] else 0
                else:
                    sent = self.socket.sendmsg(itertools.islice(chunks, _CHUNKS_PER_SEND))
                while chunks and sent >= len(chunks[0]):
                    sent -= len(chunks.popleft())
                if sent:
                    chunks[0] = memoryview(chunks[0])[sent:]
        self._blocked = bool(chunks)

    def send_close_notify(self) -> None:
        """Tells a TLS peer that the stream ends here, and does not wait for its reply."""
        if self._tls:
            with contextlib.suppress(OSError, ValueError):
                self._tls.unwrap()

    async def linger(self) -> None:
        """Ends the stream and waits for the peer to do so.

        Closing with unread input resets the connection, which can destroy responses in flight.
        """
        self.send_close_notify()
        self._tls = None  # After shutdown() it is a plain socket.
        self.socket.shutdown(socket.SHUT_WR)
        with contextlib.suppress(EOFError):
            while True:
                await self.readable()
                self.receive(256 * KIB)

    def close(self) -> None:
        self._watching = False
        self._loop.remove_reader(self._descriptor)
        self._loop.remove_writer(self._descriptor)
        if self._blocked:  # Reset, or the kernel would keep what the peer does not read.
            with contextlib.suppress(OSError):
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

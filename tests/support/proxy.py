"""A loopback TCP proxy that can misbehave."""

import asyncio
import contextlib
import enum
import threading

from tests.support.waiting import free_port

_SLOW_DOWN = (
    b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate</Message></Error>"
)
_UNAVAILABLE = (
    b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s"
    % (len(_SLOW_DOWN), _SLOW_DOWN)
)
_METHODS = (b"GET ", b"PUT ", b"HEAD ", b"POST ", b"DELETE ")


class Mode(enum.Enum):
    HEALTHY = "healthy"
    CUT = "cut"  # Open connections are reset, and new ones too.
    BLACK_HOLE = "black hole"  # Bytes are held, and arrive late when it ends.
    SLOW = "slow"  # Each HTTP request waits `delay` seconds.
    UNAVAILABLE = "503"
    TRUNCATED = "truncated"  # Each reply stops halfway.


class Proxies:
    """One thread serves them all."""

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._all = []
        return self

    def to(self, port, delay=1.0):
        proxy = Proxy(self._loop, port, delay)
        asyncio.run_coroutine_threadsafe(proxy.start(), self._loop).result()
        self._all.append(proxy)
        return proxy

    def __exit__(self, *_):
        async def close():
            for proxy in self._all:
                proxy.server.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Proxy:
    def __init__(self, loop, target, delay):
        self.port, self.mode = free_port(), Mode.HEALTHY
        self._loop, self._target, self._delay = loop, target, delay
        self._transports = set()

    async def start(self):
        self.server = await asyncio.start_server(self._serve, "127.0.0.1", self.port, limit=1 << 20)

    def set(self, mode):
        self.mode = mode
        if mode is Mode.CUT:
            self._loop.call_soon_threadsafe(self._reset)

    def lead_to(self, port, *, reset=True):
        """As a Service does after a failover. Without `reset`, open connections stay."""

        async def switch():
            self._target = port
            if reset:
                self._reset()

        asyncio.run_coroutine_threadsafe(switch(), self._loop).result()

    def _reset(self):
        for transport in list(self._transports):
            transport.abort()

    async def _serve(self, from_client, to_client):
        ends = {to_client.transport}
        with contextlib.suppress(OSError, asyncio.CancelledError):
            if self.mode is not Mode.CUT:
                from_server, to_server = await asyncio.open_connection(
                    "127.0.0.1", self._target, limit=1 << 20
                )
                ends.add(to_server.transport)
                self._transports |= ends
                await asyncio.gather(
                    self._pump(from_client, to_server, to_client),
                    self._pump(from_server, to_client, None),
                )
        self._transports -= ends
        for end in ends:
            end.abort()

    async def _pump(self, reader, writer, asker):
        """`asker` is the client, where this direction carries its requests."""
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while True:
                data = await reader.read(1 << 20)
                while self.mode is Mode.BLACK_HOLE:
                    await asyncio.sleep(0.05)
                if not data:
                    return
                if asker and data.startswith(_METHODS):
                    if self.mode is Mode.SLOW:
                        await asyncio.sleep(self._delay)
                    elif self.mode is Mode.UNAVAILABLE:
                        asker.write(_UNAVAILABLE)
                        return
                if not asker and self.mode is Mode.TRUNCATED:
                    writer.write(data[: len(data) * 3 // 4])
                    return
                writer.write(data)
                await writer.drain()

"""A Kafka connection so light that one process can play thousands of clients."""

import asyncio
import socket

from lakestream.kafka.wire import codec
from tests.support.wire import request_frame

_ESTABLISHED = b"\x01"


class Raw:
    @classmethod
    async def open(cls, address, tls=None):
        self = cls()
        host, _, port = address.rpartition(":")
        self.reader, self.writer = await asyncio.open_connection(
            host, int(port), ssl=tls, ssl_handshake_timeout=300 if tls else None
        )
        return self

    async def call(self, api, version, /, **fields):
        self.writer.write(request_frame(api, version, fields))
        return await self.receive(api, version)

    async def receive(self, api, version):
        frame = await self.reader.readexactly(int.from_bytes(await self.reader.readexactly(4)))
        return codec.decode(f"{api}Response", version, memoryview(frame), 4)[0]

    async def closed_by_peer(self):
        """Reads nothing."""
        connected = self.writer.get_extra_info("socket")
        while not self.writer.is_closing():
            if connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1) != _ESTABLISHED:
                return
            await asyncio.sleep(2)

    def close(self):
        self.writer.transport.abort()

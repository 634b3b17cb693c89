"""An HTTP gateway on loopback, in front of an object store, that a test can make misbehave."""

import asyncio
import contextlib
import threading
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

_HOP_BY_HOP = {"connection", "transfer-encoding", "keep-alive"}


@dataclass
class Call:
    method: str
    path: str
    headers: dict
    body: bytes


def refusal(status, code):
    return web.Response(status=status, text=f"<Error><Code>{code}</Code></Error>")


async def plain_404(_):
    return web.Response(status=404, text="404 page not found")


class Gateway:
    """`await rule(call)` may change the call, hold it up, or give the answer in its place."""

    def __init__(self, target):
        self.target, self.rule, self.calls = target, None, []

    def count(self, method, name):
        return sum(call == method and path.endswith(name) for call, path in list(self.calls))

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._stack = contextlib.AsyncExitStack()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stack.aclose(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        session = aiohttp.ClientSession(skip_auto_headers=["Content-Type", "Accept-Encoding"])
        self._session = await self._stack.enter_async_context(session)
        server = await self._stack.enter_async_context(RawTestServer(self._serve))
        self.endpoint = f"http://127.0.0.1:{server.port}"

    async def _serve(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        call = Call(request.method, request.raw_path, headers, await request.content.read())
        self.calls.append((call.method, call.path))
        if self.rule and (answer := await self.rule(call)) is not None:
            return answer
        url = URL(self.target + call.path, encoded=True)
        sent = self._session.request(call.method, url, headers=call.headers, data=call.body or None)
        async with sent as reply:
            kept = {n: v for n, v in reply.headers.items() if n.lower() not in _HOP_BY_HOP}
            return web.Response(status=reply.status, headers=kept, body=await reply.read())

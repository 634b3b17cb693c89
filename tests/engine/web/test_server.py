"""The HTTP port's logins and limits, in front of applications that only say who called."""

import asyncio
import base64
import contextlib
import gc
import itertools
import logging
import time
import tracemalloc

import aiohttp
import pytest
from aiohttp import web
from prometheus_client import REGISTRY

from lakestream.auth import login_backoff
from lakestream.auth.authenticator import Authenticator
from lakestream.net import probes
from lakestream.net.http import PortLimits
from lakestream.net.tls import Tls
from lakestream.roles.http import mounts_of
from lakestream.roles.settings import BrokerSettings
from lakestream.web import server
from lakestream.web.auth import ACCESS, UserLogin
from tests.support.security import password_of, user
from tests.support.waiting import eventually

TOKEN = "the-admin-token"
NAME = "shop.checkout"
NEEDS_USER = "This needs a valid user name and password"


def basic(name=NAME, password=None):
    pair = f"{name}:{password_of(name) if password is None else password}"
    return "Basic " + base64.b64encode(pair.encode()).decode()


def head(path="/registry/me", method="GET", name=NAME, length=0):
    fields = f"Host: x\r\nAuthorization: {basic(name)}\r\nContent-Length: {length}"
    return f"{method} {path} HTTP/1.1\r\n{fields}\r\n\r\n"


async def whoami(request):
    while "stall" in request.query and request.transport:
        await asyncio.sleep(0.01)
    return web.json_response([request[ACCESS].namespace, len(await request.read())])


async def large(request):
    return web.Response(body=bytes(int(request.query.get("bytes", 2**18))))


def answered(code):
    labels = {"api": "registry", "code": str(code)}
    return REGISTRY.get_sample_value("lakestream_http_requests_total", labels) or 0


async def closed(reader):
    with contextlib.suppress(ConnectionError):
        await asyncio.wait_for(reader.read(), 60)
    return True


class Port:
    def __init__(self, session, port):
        self.session, self.port = session, port

    async def ask(self, path, authorization=None, method="GET", headers=(), **options):
        headers = dict(headers) | ({"Authorization": authorization} if authorization else {})
        async with self.session.request(method, path, headers=headers, **options) as response:
            return response.status, await response.json(content_type=None)

    async def status(self, *arguments, **options):
        return (await self.ask(*arguments, **options))[0]

    async def grant(self, authorization=None, **form):
        form = {"grant_type": "client_credentials", **form}
        return await self.ask("/iceberg/v1/oauth/tokens", authorization, "POST", data=form)

    async def connect(self, stack, text=""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        stack.callback(writer.close)
        writer.write(text.encode())
        return reader, writer

    async def raw(self, text):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with contextlib.closing(writer):
            writer.write(text.encode())
            return int((await reader.readline()).split()[1])


@contextlib.asynccontextmanager
async def serving(engine, required=True, token=TOKEN, tls=None, handler=whoami):
    authenticator = Authenticator(engine.catalog, required=required, secret=token)
    mounts = mounts_of(engine, BrokerSettings(admin_token=token), authenticator, None)
    mounts = [mount._replace(app=web.Application()) for mount in mounts]
    for mount in mounts:
        mount.app.router.add_route("*", "/me", handler)
        mount.app.router.add_get("/large", large)
    async with (
        server.listening(mounts, "127.0.0.1", 0, tls) as port,
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
    ):
        yield Port(session, port)


@pytest.fixture
async def engine(embedded_engine):
    await embedded_engine.catalog.edit(lambda draft: draft.put_user(user(NAME)))
    return embedded_engine


@pytest.fixture
async def port(engine):
    async with serving(engine) as port:
        yield port


@pytest.fixture
async def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
async def small_port(engine, monkeypatch):
    monkeypatch.setattr(server, "LIMITS", PortLimits(16, prelogin_connections=12, memory=2**20))
    async with serving(engine) as port:
        yield port


@pytest.mark.parametrize("required", [False, True])
async def test_everything_under_v1_needs_the_admin_token(engine, required):
    async with serving(engine, required) as port:
        for path in ("/v1", "/v1/", "/v1/me", "/v1/no/such/route"):
            for method in ("GET", "POST", "DELETE", "OPTIONS"):
                assert await port.status(path, None, method) == 401
        for wrong in ("Bearer", f"Bearer {TOKEN}x", "Bearer é", TOKEN, basic(), basic("", TOKEN)):
            assert await port.status("/v1/me", wrong) == 401
        for path in ("/%761/me", "/registry/../v1/me", "//v1/me", "http://127.0.0.1/v1/me"):
            assert await port.raw(f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n") in (401, 404)
        assert await port.status("/v1/me", f"bearer {TOKEN}") == 200


@pytest.mark.parametrize("token", [None, "", "\n"])
async def test_without_a_token_v1_is_shut(engine, token):
    async with serving(engine, token=token) as port:
        for attempt in ("Bearer", "Bearer  ", "Bearer None"):
            assert await port.status("/v1/me", attempt) == 401


async def test_without_authentication_clients_are_of_the_clusters_namespace(engine):
    async with serving(engine, required=False) as port:
        assert await port.ask("/registry/me") == (200, ["default", 0])
        _, granted = await port.grant(client_id=NAME, client_secret="anything")
        bearer = f"Bearer {granted['access_token']}"
        assert await port.status("/iceberg/me", bearer) == 200
    async with serving(engine, required=True) as port:
        assert await port.status("/iceberg/me", bearer) == 401


@pytest.mark.parametrize("path", ["/registry/me", "/iceberg/me"])
async def test_a_password_opens_the_users_apis_and_a_refusal_tells_nothing(port, path):
    assert await port.ask(path, basic()) == (200, ["shop", 0])
    refused = await port.ask(path)
    assert refused[0] == 401
    for wrong in (basic(password="guess"), basic("shop.nobody"), "Basic ?", f"Bearer {TOKEN}"):
        assert await port.ask(path, wrong) == refused


async def test_a_token_works_on_any_broker_until_it_expires(engine, port, monkeypatch):
    assert (await port.grant(client_id=NAME, client_secret="guess"))[0] == 401
    assert (await port.grant(basic(), grant_type="password"))[0] == 400
    assert (await port.grant(basic()))[0] == 200
    _, granted = await port.grant(client_id=NAME, client_secret=password_of(NAME))
    token = granted["access_token"]
    name, expiry, signature = token.split(".")
    async with serving(engine) as other, serving(engine, token="another cluster's") as foreign:
        assert await other.ask("/iceberg/me", f"Bearer {token}") == (200, ["shop", 0])
        assert await other.status("/v1/me", f"Bearer {token}") == 401
        assert await other.status("/iceberg/me", f"Bearer {name}.9{expiry}.{signature}") == 401
        assert await foreign.status("/iceberg/me", f"Bearer {token}") == 401
    assert 0 < int(expiry) - time.time() <= granted["expires_in"]
    monkeypatch.setattr("lakestream.auth.authenticator.TOKEN_SECONDS", -1)
    _, granted = await port.grant(basic())
    assert await port.status("/iceberg/me", f"Bearer {granted['access_token']}") == 401


async def test_rotation_and_deletion_end_passwords_and_tokens(engine, port):
    bearer = f"Bearer {(await port.grant(basic()))[1]['access_token']}"
    await engine.catalog.edit(lambda draft: draft.put_user(user(NAME, password="new")))
    attempts = (basic(), bearer, basic(password="new"))
    assert [await port.status("/iceberg/me", each) for each in attempts] == [401, 401, 200]
    await engine.catalog.edit(lambda draft: draft.remove_user(NAME))
    assert await port.status("/iceberg/me", basic(password="new")) == 401


@pytest.mark.parametrize(
    ("path", "wrong", "right"),
    [("/registry/me", basic(password="guess"), basic()), ("/v1/me", "Bearer x", f"Bearer {TOKEN}")],
    ids=["password", "admin token"],
)
async def test_repeated_failures_are_throttled(port, monkeypatch, path, wrong, right):
    for name in ("FIRST_DELAY", "MAX_DELAY"):
        monkeypatch.setattr(login_backoff, name, 3600)
    statuses = [await port.status(path, each) for each in (wrong, wrong, wrong, wrong, right)]
    assert statuses == [401, 401, 401, 429, 429]


async def test_a_body_past_the_limit_is_refused_however_it_is_sent(port):
    limit = server.MAX_BODY_BYTES

    async def chunks():
        for _ in range(limit // 2**16 + 1):
            yield bytes(2**16)

    def announce(path, authorization, size):
        head = f"Host: x\r\nAuthorization: {authorization}\r\nContent-Length: {size}"
        return port.raw(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n")

    post = {"authorization": basic(), "method": "POST"}
    assert await port.ask("/registry/me", data=bytes(limit), **post) == (200, ["shop", limit])
    status, body = await port.ask("/registry/me", data=chunks(), **post)
    assert (status, str(limit) in body["message"]) == (413, True)
    assert await port.status("/registry/me", data=b"x", compress="gzip", **post) == 415
    assert await announce("/registry/me", basic(), limit + 1) == 413
    assert await announce("/v1/me", f"Bearer {TOKEN}", server.MAX_ADMIN_BODY_BYTES + 1) == 413
    assert await announce("/iceberg/v1/oauth/tokens", "", 2**20) == 413
    assert await announce("/registry/me", "", 2**40) == 401


async def test_a_body_that_never_comes_is_given_up_on(port, monkeypatch):
    monkeypatch.setattr(server, "BODY_SECONDS", 0.01)
    head = f"Host: x\r\nAuthorization: {basic()}\r\nContent-Length: 100000"
    assert await port.raw(f"POST /registry/me HTTP/1.1\r\n{head}\r\n\r\n") == 408


@pytest.mark.parametrize(("ending", "status"), [("abandoned", "400"), ("complete", "200")])
async def test_a_body_is_freed_without_waiting_for_the_cycle_collector(port, ending, status):
    size = server.MAX_BODY_BYTES
    head = f"Host: x\r\nAuthorization: {basic()}\r\nContent-Length: {size}"
    request = f"POST /registry/me HTTP/1.1\r\n{head}\r\n\r\n".encode()
    request += bytes(size - (ending == "abandoned"))
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        stack.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        for _ in range(6):
            before = answered(status)
            _, writer = await asyncio.open_connection("127.0.0.1", port.port)
            stack.callback(writer.close)
            writer.write(request)
            if ending == "abandoned":
                writer.write_eof()
            await eventually(lambda before=before: answered(status) > before)
        snapshot = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*aiohttp*")]
        )
    assert sum(trace.size for trace in snapshot.traces) < 2 * size


async def test_at_the_connection_limit_those_not_logged_in_go_before_users(small_port, stack):
    reader, writer = await small_port.connect(stack, head())
    await reader.readuntil(b"]")
    silent = [(await small_port.connect(stack))[0] for _ in range(32)]
    assert all([await closed(each) for each in silent[:20]])
    writer.write(head().encode())
    assert b"200 OK" in await reader.readuntil(b"]")


async def test_a_user_with_every_connection_does_not_keep_the_operator_out(small_port, stack):
    readers = []
    for _ in range(16):
        readers.append((await small_port.connect(stack, head()))[0])
        await readers[-1].readuntil(b"]")
    assert await small_port.status("/v1/me", f"Bearer {TOKEN}") == 200
    assert await closed(readers[0])


async def test_a_connection_counts_before_its_tls_handshake(
    engine, authority, tmp_path, monkeypatch, stack
):
    monkeypatch.setattr(server, "LIMITS", PortLimits(16, prelogin_connections=4, memory=2**20))
    monkeypatch.setattr("lakestream.net.http.HANDSHAKE_SECONDS", 600)
    async with serving(engine, tls=Tls(authority.issue_into(tmp_path))) as port:
        stalled = [(await port.connect(stack, "\x16\x03\x01"))[0] for _ in range(8)]
        assert all([await closed(each) for each in stalled[:4]])
        url = f"https://127.0.0.1:{port.port}/registry/large?bytes={2**23}"
        secured = {"headers": {"Authorization": basic()}, "ssl": authority.client_context()}
        async with aiohttp.ClientSession() as session, session.get(url, **secured) as response:
            assert await response.read() == bytes(2**23)


async def test_probes_get_through_while_others_fill_the_metrics_port(monkeypatch, stack):
    monkeypatch.setattr(probes, "LIMITS", PortLimits(8, prelogin_connections=8, memory=2**20))
    async with probes.probes("127.0.0.1", 0, lambda: None) as number:
        port = Port(None, number)
        silent = [(await port.connect(stack, "GET /metrics"))[0] for _ in range(24)]
        assert all([await closed(each) for each in silent[:16]])
        assert await port.raw("GET /readyz HTTP/1.1\r\nHost: x\r\n\r\n") == 200


async def test_slow_uploads_hold_up_no_other(port, stack):
    for _ in range(4 * server.MAX_HANDLERS):
        await port.connect(stack, head(method="POST", length=2**20) + "x" * 2**16)
    assert await port.ask("/registry/me", basic(), "POST", data=bytes(2**20)) == (
        200,
        ["shop", 2**20],
    )


async def test_handlers_wait_for_slots_and_no_namespace_gets_them_all(engine, stack):
    await engine.catalog.edit(lambda draft: draft.put_user(user("bank.teller")))
    entered, released = [], asyncio.Event()

    async def slow_for_the_shop(request):
        if request[ACCESS].namespace == "shop":
            entered.append(request)
            await released.wait()
        return await whoami(request)

    async with serving(engine, handler=slow_for_the_shop) as port:
        left = answered(400)
        clients = [await port.connect(stack, head()) for _ in range(8)]
        await eventually(lambda: len(entered) == server.MAX_NAMESPACE_HANDLERS)
        assert await port.status("/registry/me", basic("bank.teller")) == 200
        for _, writer in clients:
            writer.close()
        # Those that waited are let go, and those that had begun are not cut short.
        await eventually(lambda: answered(400) - left == 8 - server.MAX_NAMESPACE_HANDLERS)
        done = answered(200)
        released.set()
        await eventually(lambda: answered(200) - done == server.MAX_NAMESPACE_HANDLERS)


@pytest.mark.parametrize(
    ("prefix", "scheme", "body"),
    [
        ("/v1", "Bearer", {"message": "This needs the admin token"}),
        ("/registry", "Basic", {"error_code": 401, "message": NEEDS_USER}),
        (
            "/iceberg",
            "Basic",
            {"error": {"message": NEEDS_USER, "type": "NotAuthorizedException", "code": 401}},
        ),
    ],
)
async def test_each_api_words_a_refusal_for_its_own_clients(port, prefix, scheme, body):
    async with port.session.get(f"{prefix}/me") as response:
        assert await response.json() == body
        assert response.headers["WWW-Authenticate"] == f'{scheme} realm="lakestream"'


async def test_another_api_is_one_more_mount(engine):
    app = web.Application()
    app.router.add_get("/me", whoami)
    users = UserLogin(Authenticator(engine.catalog, required=True, secret=TOKEN))
    mount = server.Mount("/console", app, users, lambda error: [error.status])
    async with (
        server.listening([mount], "127.0.0.1", 0, None) as number,
        aiohttp.ClientSession(f"http://127.0.0.1:{number}") as session,
    ):
        port = Port(session, number)
        assert await port.ask("/console/me", basic()) == (200, ["shop", 0])
        assert await port.ask("/console/me") == (401, [401])


async def test_a_head_past_the_limit_is_refused(port):
    headers = {f"X-{n}": "x" * 8000 for n in range(5)}
    status, body = await port.ask("/registry/me", basic(), headers=headers)
    assert (status, str(server.MAX_HEAD_BYTES) in body["message"]) == (431, True)


HOARDS = {
    "heads that never end": "GET /v1/me HTTP/1.1\r\n" + f"X: {'x' * 8000}\r\n" * 32,
    "bodies that never end": head(method="POST", length=2**20) + "x" * 2**18,
    "answers": head("/registry/large"),
    "queued requests with many short headers": head("/registry/me?stall")
    + ("GET /v1/me HTTP/1.1\r\nHost: x\r\n" + "X:\r\n" * 120 + "\r\n") * 10,
}


@pytest.mark.parametrize("hoard", HOARDS)
async def test_connections_share_one_budget_and_hoarders_go(small_port, stack, monkeypatch, hoard):
    monkeypatch.setattr(server, "BODY_SECONDS", 600)
    endings = []
    for _ in range(8):
        reader, _ = await small_port.connect(stack, HOARDS[hoard])
        endings.append(asyncio.create_task(closed(reader)))
        stack.callback(endings[-1].cancel)
    for ending in itertools.islice(asyncio.as_completed(endings), 4):
        assert await ending
    assert await small_port.status("/iceberg/me", basic()) == 200


async def test_ordinary_requests_leave_nothing_charged(engine, monkeypatch, stack):
    monkeypatch.setattr(server, "LIMITS", PortLimits(16, prelogin_connections=16, memory=2**16))
    async with serving(engine) as port:
        clients = [await port.connect(stack) for _ in range(3)]
        for authorization, (reader, writer) in itertools.product((basic(), "none") * 25, clients):
            fields = f"Host: x\r\nX: {'x' * 4000}\r\nAuthorization: {authorization}"
            request = f"POST /registry/me HTTP/1.1\r\n{fields}\r\nContent-Length: 4000\r\n\r\n"
            writer.write(request.encode() + bytes(4000))
            await reader.readuntil(b"}" if authorization == "none" else b"4000]")


async def test_a_malformed_header_is_not_quoted_in_the_log(port, caplog):
    caplog.set_level(logging.DEBUG, "lakestream")
    request = f"GET /v1/me HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\x01\r\n\r\n"
    assert await port.raw(request) == 400
    assert "malformed HTTP request" in caplog.text
    assert TOKEN not in caplog.text

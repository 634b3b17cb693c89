"""A bucket behind a gateway that may answer in its place, or damage what passes through."""

import asyncio
import hashlib
import io
import json
import random
from contextlib import AsyncExitStack
from unittest import mock

import pytest
from aiohttp import web

from lakestream.api.errors import MissingObject, StoreUnavailable
from lakestream.objects import open_object_store
from lakestream.repair.stores import open_unpaired
from lakestream.repair.verify import verify
from lakestream.storage.cluster import fence, pairing
from lakestream.storage.cluster.pairing import MARKER, read_marker
from tests.support.gateway import Gateway, plain_404, refusal
from tests.support.logs import append, new_logs, read_all
from tests.support.waiting import eventually


@pytest.fixture
def gateway(s3, monkeypatch):
    with Gateway(s3.endpoint) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        monkeypatch.setenv("GOOGLE_BASE_URL", running.endpoint)
        # With no account, the client asks the machine's metadata server for a token to delete.
        account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
        monkeypatch.setenv(
            "GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account | {"disable_oauth": True})
        )
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, running.endpoint.removeprefix("http://"))
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", running.endpoint)
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "YQ==")
        # A call to a provider's own address would end here too, and never leave the machine.
        monkeypatch.setenv("HTTPS_PROXY", running.endpoint)
        monkeypatch.setenv("HTTP_PROXY", running.endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield running


def reads(store):
    return store.get, store.get_versioned, store.size, lambda key: store.get_range(key, 0, 1)


def damaging(times, then=None):
    """A rule that flips a bit of the first uploads."""
    left = [times]

    async def rule(call):
        if call.method == "PUT" and call.body and left[0] and "probe" not in call.path:
            left[0] -= 1
            call.body = bytes([call.body[0] ^ 1]) + call.body[1:]
        return await then(call) if then else None

    return rule


def store_that_checks_nothing(md5_e_tags):
    held = {}

    async def rule(call):
        if call.method == "POST":
            return web.Response(text="<DeleteResult/>")
        if call.method == "PUT":
            held[call.path] = call.body
        e_tag = hashlib.md5(held[call.path]).hexdigest() if md5_e_tags else "0x8D"
        headers = {"ETag": f'"{e_tag}"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        return web.Response(headers=headers, body=held[call.path] if call.method == "GET" else b"")

    return rule


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
async def test_a_plain_404_means_neither_missing_nor_deleted(gateway, s3, scheme):
    store, gateway.rule = open_object_store(f"{scheme}://{s3.name}"), plain_404
    for call in (
        *reads(store),
        lambda key: store.delete([key]),
        lambda key: anext(store.list(key)),
    ):
        with pytest.raises(StoreUnavailable, match="404"):
            await call("wal")


@pytest.mark.parametrize(
    ("scheme", "missing", "other"),
    [("gs", "NoSuchKey", "NoSuchBucket"), ("az", "BlobNotFound", "ContainerNotFound")],
)
async def test_googles_and_azures_own_word_means_missing(gateway, scheme, missing, other):
    store = open_object_store(f"{scheme}://lake")
    for code, error in ((missing, MissingObject), (other, StoreUnavailable)):
        gateway.rule = lambda _, code=code: asyncio.sleep(0, refusal(404, code))
        for call in reads(store):
            with pytest.raises(error):
                await call("wal")


async def test_an_engine_waits_out_a_plain_404(gateway, server_stores):
    async with server_stores.open() as engine:
        [log_id] = await new_logs(engine)
        await append(engine, log_id, b"before")
        gateway.rule = plain_404
        with pytest.raises(StoreUnavailable):
            await engine.pairing.advance()
        with pytest.raises(StoreUnavailable):
            async with server_stores.open():
                pass
        # A recovery would unindex whatever this calls missing.
        async with open_unpaired(metadata=engine.metadata_url, storage=engine.storage_url) as other:
            with pytest.raises(StoreUnavailable):
                [damage async for damage in verify(other)]
        waiting = append(engine, log_id, b"during")
        gateway.rule = None
        await waiting
        await engine.pairing.advance()
        assert await read_all(engine, log_id) == [(0, b"before"), (1, b"during")]


async def test_a_damaged_upload_is_sent_again_before_it_is_acknowledged(gateway, server_stores):
    async with server_stores.open() as engine:
        [log_id] = await new_logs(engine)
        await engine.pairing.record_changes(at_once=True)
        gateway.rule = damaging(1)
        await append(engine, log_id, b"x")
        assert [damage async for damage in verify(engine, deep=True)] == []
    assert sum(method == "PUT" and "/wal/" in path for method, path in gateway.calls) == 2


async def test_a_damaged_part_of_a_file_fails_its_upload(gateway, s3):
    gateway.rule = damaging(1)
    with pytest.raises(StoreUnavailable, match=r"(?i)checksum"):
        await open_object_store(s3.url).put_file("big", io.BytesIO(bytes(9 << 20)))
    assert s3.list() == []


async def no_checksums(call):
    if any(name.startswith("x-amz-checksum-") for name in call.headers):
        return refusal(400, "InvalidArgument")
    return None


@pytest.mark.parametrize("size", [10, 9 << 20])
async def test_a_store_that_refuses_checksums_is_used_and_still_checked(
    gateway, s3, size, monkeypatch
):
    store, data = open_object_store(s3.url), random.Random(1).randbytes(size)
    # The keys are those that were set when the store was opened.
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    gateway.rule = no_checksums
    await store.put_file("a", io.BytesIO(data))
    assert await store.get("a") == data
    gateway.rule = damaging(1, no_checksums)
    with pytest.raises(StoreUnavailable, match="damaged on its way"):
        await store.put_file("b", io.BytesIO(data))


async def test_a_store_that_ignores_checksums_is_found_out(gateway, s3):
    """As SeaweedFS does. This one is a fake."""
    gateway.rule = damaging(1, store_that_checks_nothing(md5_e_tags=True))
    store = open_object_store(s3.url)
    with pytest.raises(StoreUnavailable, match="damaged on its way"):
        await store.put("a", b"records")
    await store.put("b", b"records")
    assert gateway.count("PUT", "probe") == 1


async def test_a_store_that_checks_gets_one_request_for_an_upload(gateway, s3):
    store, signed = open_object_store(s3.url), []
    gateway.rule = lambda call: asyncio.sleep(0, signed.append(call.headers["authorization"]))
    await store.put("first", b"x")
    # Amazon answers 403 to an x-amz header that is not signed.
    assert ["x-amz-checksum-crc64nvme" in each for each in signed] == [True, True]
    gateway.calls.clear()
    with mock.patch.object(hashlib, "md5", side_effect=AssertionError):
        await store.put("second", b"x")
    assert (len(gateway.calls), s3.list()) == (1, ["first", "second"])


@pytest.mark.parametrize("scheme", ["gs", "az"])
async def test_uploads_to_google_and_azure_are_compared(gateway, scheme):
    gateway.rule = damaging(1, store_that_checks_nothing(md5_e_tags=scheme == "gs"))
    store = open_object_store(f"{scheme}://lake")
    with pytest.raises(StoreUnavailable, match="damaged on its way"):
        await store.put("a", b"records")
    await store.put("b", b"records")
    assert gateway.count("GET", "/b") == (scheme == "az")


@pytest.mark.parametrize("answer", [(501, "NotImplemented"), (412, "PreconditionFailed")])
async def test_a_store_that_refuses_conditional_writes_is_used(gateway, server_stores, answer):
    async def rule(call):
        if "if-match" in call.headers or (answer[0] == 501 and "if-none-match" in call.headers):
            return refusal(*answer)
        return None

    gateway.rule = rule
    async with server_stores.open() as engine:
        await append(engine, (await new_logs(engine))[0], b"x")
        await engine.pairing.advance()
        watermark = b'"watermark":%d,' % engine.metadata.identity.watermark
        assert watermark in bytes(await engine.objects.get(MARKER))


async def test_of_the_busy_processes_one_writes_the_marker(gateway, server_stores):
    conditions = []

    async def rule(call):
        if call.method == "PUT" and call.path.endswith(MARKER):
            conditions.append("if-match" in call.headers)

    async with AsyncExitStack() as stack:
        urls = {"metadata": server_stores.metadata, "storage": server_stores.storage}
        engines = [await stack.enter_async_context(open_unpaired(**urls)) for _ in range(4)]
        for engine in engines:
            await engine.pairing.establish()
        for engine in engines:
            await engine.logs.new_producer_id()
        for engine in engines:
            await engine.pairing.check()
        gateway.rule = rule
        with mock.patch.object(pairing, "WATERMARK_INTERVAL", 0):
            for _ in range(3):
                await asyncio.gather(*(engine.pairing.record_changes() for engine in engines))
                assert conditions == [True]
        assert (await read_marker(engine.objects)).next_producer_id == 401


async def test_an_idle_engine_leaves_the_bucket_alone(gateway, server_stores, monkeypatch):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", 0.1)
    async with server_stores.open() as engine:
        before, rounds = len(gateway.calls), mock.AsyncMock()
        engine.writer.inline_budget.measure_backlog = rounds
        await eventually(lambda: rounds.await_count >= 2)
        assert len(gateway.calls) == before

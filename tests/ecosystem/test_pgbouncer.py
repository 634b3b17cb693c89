"""The engine behind a real PgBouncer."""

import asyncio
import dataclasses
import gc
import logging
from unittest import mock

import psycopg
import pytest

from lakestream.api.errors import StoresNotPaired, StoreUnavailable
from lakestream.metadata.log.notifications import CHANNEL, Notifications, notify
from lakestream.runtime.tasks import running
from tests.support.databases import PgBouncer, Standby
from tests.support.logs import append, new_logs, read_all
from tests.support.proxy import Proxies
from tests.support.recovery import stop_shipping
from tests.support.servers import Postgres
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def server():
    with Postgres() as started:
        yield started


def behind(pooler, stores, url):
    return dataclasses.replace(stores, metadata=pooler.through(url))


async def test_in_transaction_mode_readers_wake_and_nobody_listens(server, embedded_stores, caplog):
    caplog.set_level(logging.INFO)
    with PgBouncer(server, "transaction") as pooler:
        stores = behind(pooler, embedded_stores, server.new_database())
        async with stores.open() as writer, stores.open() as reader:
            [log_id] = await new_logs(writer, 1, {"lakestream.profile": "LowLatency"})
            for offset in range(30):
                waiting = asyncio.create_task(reader.reader.wait({log_id: offset}, 60))
                await asyncio.sleep(0)
                await append(writer, log_id, b"x")
                assert await waiting
            assert pooler.log().count("WARNING") <= 1
            await eventually(lambda: "readers poll" in caplog.text)
    assert [record for record in caplog.records if record.levelno > logging.INFO] == []


async def test_notices_that_another_client_asked_for_are_not_kept(server, embedded_stores):
    """The previous release listens through the pooler."""
    with PgBouncer(server, "transaction") as pooler:
        stores = behind(pooler, embedded_stores, server.new_database())
        async with stores.open() as engine:
            [log_id] = await new_logs(engine, 1, {"lakestream.profile": "LowLatency"})
            for _ in range(20):
                with psycopg.connect(stores.metadata, autocommit=True) as other:
                    other.execute(f"LISTEN {CHANNEL}")
                await engine.metadata.read(notify, [f"{log_id}:1"])
            assert [each for each in gc.get_objects() if type(each) is psycopg.Notify] == []


async def test_in_session_mode_notices_arrive(server, embedded_stores):
    with PgBouncer(server, "session") as pooler:
        stores, heard = behind(pooler, embedded_stores, server.new_database()), []
        async with (
            stores.open() as engine,
            running(Notifications(engine.metadata, heard.append, heard.append).listen()),
        ):
            [log_id] = await new_logs(engine)

            async def told():
                await append(engine, log_id, b"x")
                return heard

            assert set((await eventually(told))[0]) == {log_id}


async def test_a_lagging_standby_behind_the_pooler_is_not_taken_for_a_restore(
    server, embedded_stores
):
    url = server.new_database()
    with Proxies() as proxies:
        address = proxies.to(server.port)
        with PgBouncer(server, "transaction", address.port) as pooler:
            async with behind(pooler, embedded_stores, url).open() as engine:
                [log_id] = await new_logs(engine)
                with Standby(server) as standby:
                    standby.execute("SELECT pg_wal_replay_pause()")
                    await append(engine, log_id, b"before")
                    await engine.pairing.advance()
                    address.lead_to(standby.port)
                    for call in (engine.pairing.check(), read_all(engine, log_id)):
                        with pytest.raises(StoreUnavailable):
                            await call
                    address.lead_to(server.port)
                await append(engine, log_id, b"after")
                assert await read_all(engine, log_id) == [(0, b"before"), (1, b"after")]


async def test_a_promoted_replica_behind_the_pooler_issues_no_offset_again(server, embedded_stores):
    """The engine's connections stay open, and no cut shows what the replica lacks."""
    url = server.new_database()
    with Proxies() as proxies:
        address = proxies.to(server.port)
        with PgBouncer(server, "transaction", address.port) as pooler:
            async with behind(pooler, embedded_stores, url).open() as engine:
                [log_id] = await new_logs(engine, 1, {"lakestream.profile": "LowLatency"})
                await append(engine, log_id, b"kept")
                await engine.metadata.shipped()
                engine.pairing._raise_watermark = mock.AsyncMock()
                stop_shipping(engine)
                with await asyncio.to_thread(Standby, server) as standby:
                    standby.execute("SELECT pg_promote()")
                    assert (await append(engine, log_id, b"late")).offset == 1
                    address.lead_to(standby.port)
                    with pytest.raises(StoresNotPaired, match="lakestream recover"):
                        await append(engine, log_id, b"other")

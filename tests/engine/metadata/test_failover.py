"""The database's address leads to a server that takes no writes, for a while."""

import asyncio
import dataclasses
from functools import partial

import pytest
import sqlalchemy as sa

from lakestream.api.errors import StoreUnavailable
from lakestream.metadata.cluster import identity
from lakestream.repair.plan import plan_recovery
from lakestream.repair.recover import recover
from lakestream.repair.stores import open_existing, paired
from lakestream.repair.verify import verify
from lakestream.storage.cluster import monitor
from lakestream.storage.cluster.pairing import read_marker
from tests.support.databases import Standby
from tests.support.logs import append, new_logs, read_all
from tests.support.proxy import Proxies
from tests.support.servers import Postgres
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def primary():
    with Postgres() as server:
        yield server


def sessions(server):
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'lakestream'"
    return server.execute(query)[0][0]


@pytest.mark.parametrize("lagging", [False, True])
async def test_commits_go_on_once_the_address_leads_to_a_primary_again(
    primary, embedded_stores, monkeypatch, lagging
):
    monkeypatch.setattr(monitor, "_OUTAGE_AFTER_SECONDS", 0)
    url = primary.new_database()
    with Standby(primary) as standby, Proxies() as proxies:
        address = proxies.to(primary.port)
        url = url.replace(f":{primary.port}/", f":{address.port}/")
        async with dataclasses.replace(embedded_stores, metadata=url).open() as engine:
            [log_id] = await new_logs(engine)
            await append(engine, log_id, b"before")
            await engine.pairing.record_changes(at_once=True)
            [(written,)] = primary.execute("SELECT pg_current_wal_lsn()")
            replayed = f"SELECT pg_last_wal_replay_lsn() >= '{written}'"
            await eventually(lambda: standby.execute(replayed)[0][0])
            if lagging:
                standby.execute("SELECT pg_wal_replay_pause()")
                await engine.pairing.advance()

            address.lead_to(standby.port)
            during = append(engine, log_id, b"during")
            await eventually(lambda: "read-only" in (engine.monitor.outage or ""))
            if lagging:
                address.lead_to(primary.port, reset=False)
            else:
                standby.execute("SELECT pg_promote()")
            await during
            await eventually(lambda: engine.monitor.outage is None)
            assert await read_all(engine, log_id) == [(0, b"before"), (1, b"during")]
            assert sessions(standby if lagging else primary) == 0


async def test_a_refused_write_discards_the_whole_pool(primary, embedded_stores):
    """A server that is made read-only keeps its sessions, so they learn of it by SQLSTATE 25006."""
    stores = dataclasses.replace(embedded_stores, metadata=primary.new_database())
    async with stores.open() as engine:

        def backend(connection):
            return connection.exec_driver_sql("SELECT pg_backend_pid(), pg_sleep(0.2)").scalar()

        async def backends():
            return {*await asyncio.gather(*(engine.metadata.read(backend) for _ in range(4)))}

        async def refused():
            with pytest.raises(StoreUnavailable, match="read-only"):
                await engine.metadata.write(
                    partial(identity.advance, next_log_id=1), watermark=False
                )
            return True

        before = await backends()
        primary.execute("ALTER SYSTEM SET default_transaction_read_only = on")
        try:
            primary.execute("SELECT pg_reload_conf()")
            await eventually(refused, ignoring=(pytest.fail.Exception,))
        finally:
            primary.execute("ALTER SYSTEM RESET default_transaction_read_only")
            primary.execute("SELECT pg_reload_conf()")
        assert not before & await eventually(backends, ignoring=(StoreUnavailable,))


async def test_a_read_only_login_can_inspect_but_fences_nobody_off(primary, embedded_stores):
    stores = dataclasses.replace(embedded_stores, metadata=primary.new_database())
    async with stores.open() as engine:
        await append(engine, (await new_logs(engine))[0], b"x")
    name = sa.make_url(stores.metadata).database
    primary.execute(f'ALTER DATABASE "{name}" SET default_transaction_read_only = on')
    async with open_existing(metadata=stores.metadata, storage=stores.storage) as engine:
        await paired(engine)
        assert [damage async for damage in verify(engine)] == []
        before = await read_marker(engine.objects)
        with pytest.raises(StoreUnavailable, match="read-only"):
            await recover(engine, await plan_recovery(engine, of_a_copy=True))
        assert await read_marker(engine.objects) == before

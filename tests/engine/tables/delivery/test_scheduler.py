"""The running role: what it does by itself, and what never holds it up."""

import asyncio
import contextlib
import json
import logging
import re
import threading
from unittest import mock

import pyarrow as pa
from prometheus_client import REGISTRY

from lakestream.api.policy import MaterializationPolicy
from lakestream.api.streams import Namespace
from lakestream.metadata.schema import log_index
from lakestream.roles.compactor import preview_table, running_compactor
from lakestream.roles.settings import CompactorSettings
from lakestream.tables import sql
from lakestream.tables.delivery import health, scheduler
from lakestream.tables.delivery.attempt import DeliveryAttempt
from lakestream.tables.sink import SinkUnavailable
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from tests.support import duck
from tests.support.harnesses.iceberg import metadata_location
from tests.support.lake import Lake
from tests.support.logs import STANDARD
from tests.support.manifests import ROOT
from tests.support.scheduling import step_until_idle
from tests.support.sinks import Harness
from tests.support.waiting import eventually


def compactor(lake, engine=None):
    settings = CompactorSettings(interval=0.1, catalog_secrets=lake.secrets)
    return running_compactor(engine or lake.engine, settings)


async def state_is(lake, state, topic="orders"):
    async def check():
        status = await lake.status(topic)
        assert status.state == state, status
        return status

    return await eventually(check)


@contextlib.contextmanager
def catalog_that(name, act):
    """`act(sink)` runs before each check of that catalog, and each load from it."""

    def wrapped(method):
        def run(sink, *args):
            if sink.connection.catalog == name:
                act(sink)
            return method(sink, *args)

        return run

    methods = {name: wrapped(getattr(IcebergSink, name)) for name in ("check", "load")}
    with mock.patch.multiple(IcebergSink, **methods):
        yield


async def test_two_compactors_on_postgresql_and_s3_deliver_each_record_once(
    server_stores, tmp_path
):
    db = duck.connect(s3=server_stores.environment)

    def read(namespace, name):
        location = metadata_location(server_stores, namespace, name)
        return location and duck.rows(db, f"FROM {duck.iceberg_scan(location)}")

    harness = Harness("ICEBERG", {}, read, None, None)
    async with (
        server_stores.open() as engine,
        server_stores.open() as second,
        Lake.open(engine, harness, tmp_path) as lake,
        compactor(lake),
        compactor(lake, second),
    ):
        await lake.declare(partitions=3)
        for n in range(30):
            await lake.produce({"id": n}, b"bad", partition=n % 3)

        async def caught_up():
            return all([(await lake.bounds(partition=p)).materialized == 20 for p in range(3)])

        await eventually(caught_up)
        assert sorted(await lake.column("id")) == list(range(30))
        assert len(await lake.letters("__offset")) == (await lake.status()).dead_letters == 30


async def test_a_hung_catalog_delays_no_other_table_and_recovers(iceberg, monkeypatch):
    monkeypatch.setattr(health, "PATIENCE_SECONDS", 0.2)
    answer = threading.Event()
    await iceberg.add_catalog("hung", "ICEBERG")
    stuck = [f"stuck_{n}" for n in range(scheduler._AT_ONCE + 2)]
    for topic in stuck:
        await iceberg.declare(topic, catalogRef="hung")
        await iceberg.produce({"id": 1}, topic=topic)
    await iceberg.declare()
    with catalog_that("hung", lambda sink: answer.wait()):
        async with compactor(iceberg):
            try:
                for topic in stuck:
                    assert "no answer" in (await state_is(iceberg, "DEGRADED", topic)).message
                assert not (await iceberg.catalog_status("hung")).reachable
                await iceberg.produce({"id": 2}, topic=stuck[0])
                await iceberg.produce({"id": 3})
                await state_is(iceberg, "RUNNING")
                assert await iceberg.column("id") == [3]

                async def compacted():
                    return (await iceberg.bounds(stuck[0])).compacted == 2

                await eventually(compacted)
            finally:
                answer.set()

            async def recovered():
                assert (await iceberg.catalog_status("hung")).reachable
                return await iceberg.column("id", table=stuck[0]) == [1, 2]

            await eventually(recovered)


async def test_wrong_credentials_degrade_without_the_secret_until_they_are_mended(
    iceberg, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG, "lakestream")
    connection = {
        "type": "sql",
        "uri": f"sqlite:///{tmp_path}/c.db",
        "warehouse": f"file://{tmp_path}",
    }
    await iceberg.add_catalog("locked", "ICEBERG", connection, {"credential": "id:wr0ng/s3cret"})
    await iceberg.declare(catalogRef="locked", framework={"commit": {"maxRetries": 0}})
    await iceberg.produce({"id": 1})

    def log_in(sink):
        if sink.connection.values["credential"] != "id:right":
            raise PermissionError("401 for wr0ng/s3cret in ?client_secret=wr0ng%2Fs3cret")

    with catalog_that("locked", log_in):
        await iceberg.deliver()
        status, catalog = await iceberg.status(), await iceberg.catalog_status("locked")
        cause = "PermissionError: 401 for *** in ?client_secret=***"
        assert (status.state, status.message.split(";")[0]) == ("DEGRADED", cause)
        assert (catalog.reachable, catalog.message) == (False, cause)
        assert "s3cret" not in caplog.text

        async with compactor(iceberg):
            mended = tmp_path / "mended"
            mended.write_text(json.dumps({"credential": "id:right"}))
            mended.replace(iceberg.secrets / "locked.json")
            await state_is(iceberg, "RUNNING")


async def test_a_missing_secret_is_named(iceberg):
    await iceberg.add_catalog("locked", "ICEBERG", {"type": "rest"}, {"token": "t"})
    (iceberg.secrets / "locked.json").unlink()
    await iceberg.deliver()
    assert "connectionFrom (token)" in (await iceberg.catalog_status("locked")).message


async def test_max_retries_and_their_delay_come_before_degraded(iceberg):
    await iceberg.declare(framework={"commit": {"maxRetries": 2, "retryDelayMs": 7}})
    await iceberg.produce({"id": 1})
    waits, wait_for = [], asyncio.wait_for

    async def recorded(awaitable, timeout):
        if awaitable.__qualname__ == "Event.wait":
            waits.append((timeout, (await iceberg.status()).state))
        return await wait_for(awaitable, timeout)

    with (
        mock.patch.object(IcebergSink, "load", side_effect=SinkUnavailable("down")),
        mock.patch.object(scheduler, "asyncio", mock.Mock(wraps=asyncio, wait_for=recorded)),
    ):
        async with compactor(iceberg):
            await eventually(lambda: len(waits) >= 4)
    assert waits[:4] == [
        (0.007, "PENDING"),
        (0.007, "PENDING"),
        (0.1, "DEGRADED"),
        (0.2, "DEGRADED"),
    ]


async def test_streams_at_rest_get_no_attempt(iceberg):
    def declare(draft):
        for n in range(10_000):
            draft.create_topic(iceberg.namespace, f"quiet_{n}")
        draft.put_namespace(Namespace(iceberg.namespace, {}, MaterializationPolicy("lake")))

    await iceberg.engine.catalog.edit(declare)
    with mock.patch.object(
        DeliveryAttempt, "run", autospec=True, side_effect=DeliveryAttempt.run
    ) as attempt:
        await iceberg.deliver(b"x", topic="quiet_7")
        await iceberg.deliver()
    assert [call.args[1] for call in attempt.call_args_list] == [iceberg.stream("quiet_7").id]
    assert (await iceberg.status("quiet_8")).state == "PENDING"


async def test_a_table_reads_a_wal_range_once_and_waits_for_no_compaction(iceberg):
    await iceberg.declare(config=STANDARD)
    await iceberg.produce({"id": 1})
    objects = iceberg.engine.objects
    with mock.patch.object(objects, "get_range", side_effect=objects.get_range) as reads:
        await step_until_idle(iceberg.engine, iceberg.materializer)
    folders = [call.args[0].split("/")[0] for call in reads.call_args_list]
    assert (folders.count("wal"), folders.count("compacted")) == (1, 0)
    assert await iceberg.column("id") == [1]


async def test_lag_and_metrics(iceberg):
    def sample(name, **labels):
        return REGISTRY.get_sample_value(f"lakestream_table_{name}", {"catalog": catalog, **labels})

    catalog = iceberg.namespace
    await iceberg.add_catalog(catalog, "ICEBERG")
    await iceberg.declare(catalogRef=catalog, framework={"errorHandling": {"mode": "SUSPEND"}})
    await iceberg.deliver({"id": 1}, {"id": 2}, b"bad")
    older = log_index.update().values(first_append_time=log_index.c.first_append_time - 3_600_000)
    await iceberg.engine.metadata.write(
        lambda connection: connection.execute(older), watermark=False
    )
    await iceberg.deliver()
    assert 3600 <= (await iceberg.status()).lag_seconds < 4000
    assert 3600 <= sample("lag_seconds") < 4000
    assert (sample("streams", state="SUSPENDED"), sample("catalog_up")) == (1, 1)

    await iceberg.set_policy(catalogRef=catalog)
    await iceberg.deliver()
    await iceberg.deliver()
    assert [sample("records_total", outcome=o) for o in ("applied", "dead_letter")] == [2, 1]
    assert (sample("commit_duration_seconds_count"), sample("lag_seconds")) == (2, 0)


async def test_a_dropped_stream_is_forgotten_and_its_table_stays(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"id": 1})
    await iceberg.drop()
    await iceberg.deliver()
    assert await iceberg.engine.metadata.read(sql.last_attempts) == {}
    assert await iceberg.column("id") == [1]


async def test_the_sink_in_the_manual_works_through_its_entry_point(iceberg, tmp_path, monkeypatch):
    page = (ROOT / "docs/guides/writing-a-sink.md").read_text()
    group, entry = re.search(r'entry-points\."(.*)"]\n(.*)', page).groups()
    package, out = tmp_path / "site/folder_sink-1.dist-info", tmp_path / "out"
    package.mkdir(parents=True)
    out.mkdir()
    (package / "METADATA").write_text("Name: folder-sink\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[{group}]\n{entry}".replace('"', ""))
    (package.parent / "folder_sink.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])

    await iceberg.add_catalog("files", "FOLDER", {"path": str(out)})
    await iceberg.declare(catalogRef="files")
    await iceberg.deliver({"id": 1}, b"bad")
    assert "no sink named FOLDER is installed" in (await iceberg.status()).message

    monkeypatch.syspath_prepend(package.parent)
    await iceberg.deliver()
    await iceberg.deliver({"id": 2}, {"id": 3, "new": "column"})
    files = sorted(out.glob("*orders/*.arrow"))
    assert pa.concat_tables(pa.ipc.open_file(f).read_all() for f in files)["id"].to_pylist() == [
        1,
        2,
    ]
    assert (await preview_table(iceberg.engine, iceberg.stream(), 1))["id"].to_pylist() == [2]
    assert (await iceberg.status()).dead_letters == 2

    await iceberg.set_policy(catalogRef="files", table={"compression": "ZSTD"})
    await iceberg.deliver()
    assert (await iceberg.status()).message == "table.compression: FOLDER has no ZSTD"

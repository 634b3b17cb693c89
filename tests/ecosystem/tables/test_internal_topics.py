"""Connect, Streams and MirrorMaker under a baseline: only their data becomes tables."""

import asyncio
import contextlib
import subprocess
import time
from pathlib import Path

import psycopg
import pytest

from lakestream.api.policy import MaterializationPolicy
from lakestream.api.streams import Namespace
from lakestream.roles.admin import status_reader_of
from tests.support.apache_kafka import LOGGER, ApacheKafka, mirror_maker, tool
from tests.support.brokers import ThreadBroker
from tests.support.connect import LOGICAL, PATIENCE, ConnectWorker, debezium_postgres
from tests.support.harnesses import iceberg
from tests.support.jvm import KAFKA, java
from tests.support.lake import Lake, record
from tests.support.servers import Postgres
from tests.support.waiting import eventually


@pytest.fixture
async def lake(request, embedded_engine, embedded_stores, tmp_path):
    """Under the README's baseline, beside a broker."""
    for harness in iceberg.harness(request, tmp_path):
        async with Lake.open(embedded_engine, harness, tmp_path) as lake:
            lake.namespace = "default"
            everything = Namespace("default", materialization=MaterializationPolicy("lake"))
            await embedded_engine.catalog.edit(lambda draft, n=everything: draft.put_namespace(n))
            with ThreadBroker(embedded_stores) as broker:
                lake.bootstrap = broker.address
                yield lake


async def tables_once_written(lake, enough):
    """Runs the compactor until `enough` accepts the topics that have records.

    Gives those topics, and the ones that have a table.
    """

    async def written():
        streams = (await status_reader_of(lake.engine).overview()).streams
        await lake.deliver()
        names = {stream.name for stream in streams if stream.appended}
        assert enough(names), names
        return names

    names = await eventually(written, timeout=PATIENCE)
    return names, {
        s.name
        for s in (await status_reader_of(lake.engine).overview()).streams
        if s.materialization
    }


@contextlib.contextmanager
def running(command):
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        try:
            yield
        finally:
            process.kill()


async def test_connect_keeps_its_passwords_out_of_the_lake(lake):
    own = {"config_topic": "alpha", "offset_topic": "beta", "status_topic": "gamma"}
    settings = {"offset.flush.interval.ms": 1000}
    with (
        Postgres(settings=LOGICAL) as source,
        ConnectWorker(lake.bootstrap, **own, settings=settings) as worker,
    ):
        with psycopg.connect(source.url("postgres")) as connection:
            connection.execute("CREATE TABLE orders AS SELECT 1 AS id")
        await asyncio.to_thread(worker.run_connector, "shop", debezium_postgres(source))
        expected = {*own.values(), "pg.public.orders"}
        _, tables = await tables_once_written(lake, expected.issubset)
    assert tables == {"pg.public.orders"}
    assert len(await lake.rows("pg_public_orders")) == 1
    assert [await lake.rows(name) for name in own.values()] == [None] * 3


@pytest.mark.long
async def test_the_internal_topics_of_streams_get_no_table(lake, tmp_path):
    for topic in ("words", "counted"):
        await lake.engine.catalog.edit(lambda draft, t=topic: draft.create_topic("default", t))
    await lake.produce(record(b"sail", b"k", at=int(time.time() * 1000)), topic="words")
    artifacts = f"org.apache.kafka:kafka-streams:{KAFKA}", LOGGER
    program = Path(__file__).with_name("Counting.java")
    with running(java(artifacts, program, lake.bootstrap, tmp_path / "state")):
        written, tables = await tables_once_written(lake, {"counted"}.issubset)
    assert tables == {"words", "counted"}
    assert {name.rpartition("-")[2] for name in written - tables} == {
        *("changelog", "repartition", "topic")
    }


@pytest.mark.long
async def test_the_internal_topics_of_mirror_maker_get_no_table(lake, tmp_path):
    with ApacheKafka() as source:
        topic = "--bootstrap-server", source.bootstrap, "--topic", "orders"
        tool("topics", *topic, "--create")
        tool("console-producer", *topic, stdin="one\n")
        properties = {
            "clusters": "old,new",
            "old.bootstrap.servers": source.bootstrap,
            "new.bootstrap.servers": lake.bootstrap,
            "old->new.enabled": "true",
            "new->old.emit.heartbeats.enabled": "false",
            "offset-syncs.topic.location": "target",
            "offset.flush.interval.ms": 1000,
        }
        own = {f"mm2-{name}.old.internal" for name in ("configs", "offsets", "offset-syncs")}
        with running(mirror_maker(properties, tmp_path)):
            _, tables = await tables_once_written(lake, {"old.orders", "heartbeats", *own}.issubset)
    assert tables == {"old.orders"}

"""Stored clusters: one folder for each format, which no later release may change.

To store what this tree writes: python -m tests.compatibility.stored format-N
"""

import asyncio
import contextlib
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from confluent_kafka import Consumer, TopicPartition

import lakestream
from tests.support import duck
from tests.support.batches import client_batch
from tests.support.clients import produce
from tests.support.logs import append, queue
from tests.support.programs import program
from tests.support.servers import Minio, Postgres
from tests.support.shell import Shell
from tests.support.stores import Bucket, Stores
from tests.support.waiting import until

HERE = Path(__file__).parent
DATABASES = ("sqlite", "postgresql")
HEADERS = [("via", b"a"), ("via", None)]
# Offsets 0 to 2 are in Parquet and the table, 3 is in a WAL object, and 4 is inline.
VALUES = [b'{"id": 0}', b"not JSON", b'{"id": 2}', b'{"id": 3}', b'{"id": 4}']
IDEMPOTENT = client_batch(
    [(1_767_225_600_000, b"k", VALUES[3], HEADERS)], "zstd", producer=(9, 0, 0)
)


@contextlib.contextmanager
def empty_stores(folder, database, postgres, minio, scratch):
    """Tables hold their own location, so the bucket always has the same name."""
    bucket = Bucket(f"{folder.name}-{database}", minio)
    minio.client().create_bucket(Bucket=bucket.name)
    url = (
        postgres.new_database() if database == "postgresql" else f"sqlite:///{scratch}/metadata.db"
    )
    try:
        with mock.patch.dict(os.environ, bucket.environment):
            yield Stores(url, bucket.url, bucket.environment), bucket
    finally:
        _remove(bucket)


def _remove(bucket):
    """Frees the name for the next test that restores the same cluster."""
    client = bucket.server.client()
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket.name):
        for found in page.get("Contents", ()):
            client.delete_object(Bucket=bucket.name, Key=found["Key"])
    client.delete_bucket(Bucket=bucket.name)


@contextlib.contextmanager
def restored(folder, database, postgres, minio, scratch):
    with empty_stores(folder, database, postgres, minio, scratch) as (stores, bucket):
        dump, objects = folder / database / "database.sql", folder / database / "objects"
        if database == "sqlite":
            with contextlib.closing(sqlite3.connect(scratch / "metadata.db")) as connection:
                connection.executescript(dump.read_text())
        else:
            _postgres_tool("psql", "-v", "ON_ERROR_STOP=1", "-f", dump, stores.metadata)
        for path in filter(Path.is_file, objects.rglob("*")):
            key = path.relative_to(objects).as_posix()
            minio.client().put_object(Bucket=bucket.name, Key=key, Body=_before_now(path))
        yield stores


def _before_now(path):
    """DuckDB fails on a table whose commits lie ahead of this machine's clock."""
    if not path.name.endswith(".metadata.json"):
        return path.read_bytes()
    times = rb'(?:(?<="timestamp-ms":)|(?<="last-updated-ms":))[0-9]+'
    latest = int(time.time() - 60) * 1000
    return re.sub(times, lambda found: b"%d" % min(int(found[0]), latest), path.read_bytes())


@contextlib.contextmanager
def running(folder, stores, scratch):
    shell = Shell(scratch)
    shell.environment["LAKESTREAM_METADATA"] = stores.metadata
    with shell.dev("-f", folder / "manifests.yaml", "--storage", stores.storage):
        yield shell


def table_ids(shell, stores):
    with duck.connect(s3=stores.environment) as db:
        duck.attach(db, f"http://127.0.0.1:{shell.ports['http']}/iceberg")
        ids = db.execute("SELECT id FROM lake.shop.orders ORDER BY __offset").fetchall()
        letters = db.execute("SELECT payload FROM lake.shop.orders_dlt").fetchall()
    return [n for (n,) in ids], [payload for (payload,) in letters]


def group(shell):
    return contextlib.closing(
        Consumer({"bootstrap.servers": shell.bootstrap, "group.id": "billing"})
    )


def _postgres_tool(name, *arguments):
    return subprocess.check_output([program("postgres").parent / name, *arguments], text=True)


async def _fill_the_upper_tiers(stores):
    async with stores.open() as engine:
        stream = engine.catalog.current.topics["orders"]
        await queue(engine, stream.log_ids[0], IDEMPOTENT)
        inline = stream.config | {"lakestream.profile": "LowLatency"}
        await engine.catalog.edit(lambda draft: draft.update_stream(stream, config=inline))
        await append(engine, stream.log_ids[0], VALUES[4])
    async with lakestream.open(metadata=stores.metadata, storage=stores.storage) as catalog:
        log = await catalog.open_log(stream.full_name)
        await (await log.open_cursor("audit")).mark_delete(2)


def _store(folder, database, postgres, minio, scratch):
    with empty_stores(folder, database, postgres, minio, scratch) as (stores, bucket):
        with running(folder, stores, scratch) as shell, group(shell) as consumer:
            produce(shell.bootstrap, "orders", VALUES[:3], headers=HEADERS)
            consumer.commit(offsets=[TopicPartition("orders", 0, 2)], asynchronous=False)
            until(lambda: table_ids(shell, stores)[0] == [0, 2], ignoring=(Exception,))
        asyncio.run(_fill_the_upper_tiers(stores))
        for key in bucket.list():
            (path := folder / database / "objects" / key).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(minio.client().get_object(Bucket=bucket.name, Key=key)["Body"].read())
        if database == "sqlite":
            with contextlib.closing(sqlite3.connect(scratch / "metadata.db")) as connection:
                lines = list(connection.iterdump())
        else:
            lines = _postgres_tool("pg_dump", "--no-owner", stores.metadata).splitlines()
        kept = [line for line in lines if line and not line.startswith("--")]
        (folder / database / "database.sql").write_text("\n".join(kept) + "\n")


if __name__ == "__main__":
    (target := HERE / sys.argv[1]).mkdir()
    shutil.copy(HERE / "manifests.yaml", target)
    with Postgres() as postgres_server, Minio() as minio_server:
        for kind in DATABASES:
            with tempfile.TemporaryDirectory() as temporary:
                _store(target, kind, postgres_server, minio_server, Path(temporary))

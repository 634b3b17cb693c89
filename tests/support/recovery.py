"""Losing a database, and recovering from that."""

import contextlib
import dataclasses
import os
import sqlite3
import subprocess
import sys
import uuid

import pytest
import sqlalchemy as sa

from lakestream.metadata.cluster import identity
from lakestream.metadata.connections import sqlite_file
from lakestream.metadata.journal.tables import JOURNALLED
from lakestream.objects import open_object_store
from lakestream.repair.plan import plan_recovery
from lakestream.repair.recover import recover
from lakestream.repair.stores import open_unpaired
from lakestream.storage.formats import journal
from tests.support.databases import restored_copy

SHORT_FENCE = 0.5
# The `lakestream` command, with a fence timeout that a test may give its own engines too.
_MAIN = f"""
from lakestream.storage.cluster import fence
from lakestream_operator.cli.main import main
fence.FENCE_TIMEOUT = {SHORT_FENCE}
main()
"""


def lakestream(stores, *arguments):
    variables = {"LAKESTREAM_METADATA": stores.metadata, "LAKESTREAM_STORAGE": stores.storage}
    return subprocess.run(
        [sys.executable, "-c", _MAIN, *arguments],
        env=os.environ | stores.environment | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def emptied(stores, postgres=None):
    """The same bucket with a new database of the same kind, which only PostgreSQL needs for it."""
    if file := sqlite_file(stores.metadata):
        url = f"sqlite:///{file.with_name(uuid.uuid4().hex)}"
    else:
        url = postgres.new_database()
    return dataclasses.replace(stores, metadata=url)


def backup(stores, postgres=None):
    """The stores as they will be once the database is restored from a copy made now."""
    if not (file := sqlite_file(stores.metadata)):
        return restored_copy(stores, postgres)
    restored = emptied(stores)
    source, target = sqlite3.connect(file), sqlite3.connect(sqlite_file(restored.metadata))
    with contextlib.closing(source), contextlib.closing(target):
        source.backup(target)
    return restored


def unpaired(stores):
    return open_unpaired(metadata=stores.metadata, storage=stores.storage)


async def recovered(stores, *, of_a_copy=False, **options):
    async with unpaired(stores) as engine:
        return await recover(engine, await plan_recovery(engine, of_a_copy=of_a_copy), **options)


async def opens(stores):
    async with stores.open() as engine:
        return engine.cluster_id


async def begin_as_released(stores):
    """Makes a cluster of format 1, which has no journal."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identity, "FORMAT", 1)
        await opens(stores)


async def lose_journal(stores):
    objects = open_object_store(stores.storage)
    for folder in (journal.SEGMENTS, journal.CHECKPOINTS):
        await objects.delete(list(await journal.listed(objects, folder, every=True)))


async def journalled_rows(engine):
    """Every journalled table by plain SELECT, without the columns that the journal ignores."""

    def read(connection):
        found = {}
        for name, table in JOURNALLED.items():
            rows = connection.execute(sa.text(f"SELECT * FROM {name}")).mappings()
            kept = ({c: v for c, v in row.items() if c not in table.ignored} for row in rows)
            found[name] = {tuple(row[c] for c in table.key): row for row in kept}
        return found

    return await engine.metadata.scan(read)


def stop_shipping(engine):
    """From now on, what this engine commits is in its database alone."""
    engine.shipper._until_due = lambda _: 1

    async def unshipped(**_):
        pass

    engine.metadata.shipped = engine.shipper.wait = unshipped

"""Databases as a cluster's first process leaves them before it writes the marker.

Migrating and installing the journal's triggers take longer than most tests, and copying does not.
"""

import asyncio
import contextlib
import shutil
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor

from lakestream.metadata.cluster import identity
from lakestream.metadata.connections import sqlite_file
from lakestream.metadata.store import MetadataStore


def initialised(url):
    async def initialise():
        async with contextlib.aclosing(MetadataStore(url)) as store:
            await store.write(identity.initialise, "template", watermark=False)

    with ThreadPoolExecutor(1) as thread:  # This one may have an event loop.
        thread.submit(asyncio.run, initialise()).result()
    return url


def copy_on_sqlite(template, url):
    shutil.copyfile(sqlite_file(template), sqlite_file(url))
    with contextlib.closing(sqlite3.connect(sqlite_file(url))) as connection:
        connection.executescript(f"PRAGMA synchronous = OFF; {_as_another_cluster()}")


def copy_on_postgresql(template, postgres):
    url = postgres.new_database(template.rpartition("/")[2])
    postgres.execute(_as_another_cluster(), url.rpartition("/")[2])
    return url


def _as_another_cluster():
    return f"UPDATE cluster SET cluster_id = '{uuid.uuid4().hex}'; DELETE FROM journal_outbox"

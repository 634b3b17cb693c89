"""Commits appends straight to a metadata store, and counts the buffers that this touches."""

import collections
import contextlib
import statistics
import uuid

import psycopg

from lakestream.api.idempotence import AppendStatus, ProducerSequence
from lakestream.metadata.cluster import identity
from lakestream.metadata.log.append import Append, commit
from lakestream.metadata.store import MetadataStore

_BUFFERS = "SELECT sum(heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read) "
_BUFFERS += "FROM pg_statio_user_tables"


@contextlib.asynccontextmanager
async def lone_store(url):
    """A store as a process has it, without the process's background work."""
    async with contextlib.aclosing(MetadataStore(url)) as store:
        store.identity = (await store.read(identity.load)).identity
        yield store


class Writer:
    """One writer, whose idempotent producer appends one record to each log in a commit."""

    def __init__(self, store, producer=7, data=b"x"):
        self.store, self.id, self.number = store, uuid.uuid4().hex, 0
        self._producer, self._data, self._sent = producer, data, collections.Counter()

    def batch(self, log_ids, key=None):
        sequences = (ProducerSequence(self._producer, 0, self._sent[i]) for i in log_ids)
        pairs = zip(log_ids, sequences, strict=True)
        appends = [Append(i, self._data, 1, 0, False, sequence, 0, key) for i, sequence in pairs]
        self._sent.update(log_ids)
        return appends

    async def send(self, appends, number=None):
        self.number += number is None
        arguments = self.id, number or self.number, appends
        return await self.store.commit(commit, *arguments, watermark=False)

    async def append(self, log_ids, key=None):
        """Gives the offsets."""
        outcomes = await self.send(self.batch(log_ids, key))
        assert {outcome.status for outcome in outcomes} == {AppendStatus.STORED}
        return [outcome.offset for outcome in outcomes]


@contextlib.contextmanager
def held_snapshot(url):
    """Holds what `pg_dump` holds: a snapshot, and a lock on each table."""
    with psycopg.connect(url) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute("SELECT count(*) FROM logs, producers, writers, log_index WHERE false")
        yield


async def buffers(store, call):
    """How many buffers `call` touches, on a lone store. A median, since autovacuum counts too."""

    def scalar(connection, query):
        return connection.exec_driver_sql(query).scalar()

    async def so_far():
        await store.read(scalar, "SELECT pg_stat_force_next_flush()")
        return int(await store.read(scalar, _BUFFERS))

    counts, before = [], await so_far()
    for _ in range(5):
        await call()
        counts.append((after := await so_far()) - before)
        before = after
    return statistics.median(counts)

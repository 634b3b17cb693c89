"""Periodic work stays cheap under a held snapshot, and a restored database can be migrated."""

import contextlib
import functools

import psycopg
import pytest

from lakestream.groups.sql import groups, offsets
from lakestream.metadata import migrations, primary_keys, schema
from lakestream.metadata.cluster import identity
from lakestream.metadata.log import expiry
from lakestream.metadata.log import rows as logs
from lakestream.metadata.store import MetadataStore
from tests.support.committing import Writer, buffers, held_snapshot, lone_store

# Leaves as many old versions of each row as that many commits would.
_MANY_COMMITS = """
DO $$ DECLARE place tid; BEGIN
    FOR place IN SELECT ctid FROM {0} LOOP FOR n IN 1..{2} LOOP
        UPDATE {0} SET {1} = {1} + 1 WHERE ctid = place RETURNING ctid INTO place;
    END LOOP; END LOOP;
END $$
"""
VERSIONS = 5000


@pytest.fixture
async def store(postgres_url):
    async with contextlib.aclosing(MetadataStore(postgres_url)) as first:
        await first.write(identity.initialise, "cluster", watermark=False)
        await first.write(logs.create, [1, 2], watermark=False)
    async with lone_store(postgres_url) as opened:
        yield opened


@pytest.fixture
def sql(store):
    with psycopg.connect(store.url, autocommit=True) as connection:
        yield connection.execute


@pytest.mark.parametrize("analyzed", [False, True])
async def test_periodic_work_visits_no_old_versions(store, sql, analyzed):
    write = functools.partial(store.write, watermark=False)
    for producer in (7, 8):
        await Writer(store, producer).append([1, 2])
    await write(groups.create_empty, "group", "default", 2**62)
    sql("INSERT INTO group_offsets SELECT 'group', generate_series(1, 3), 1, 0, '', 0, 0, 0")
    sql("UPDATE producers SET append_time = 0 WHERE (log_id, producer_id) = (2, 7)")
    calls = {
        "summaries": lambda: store.read(groups.summaries),
        "offsets": lambda: write(offsets.expire),
        "producers": lambda: store.read(expiry.logs_with_idle_producers, 60_000),
        "writers": lambda: write(expiry.forget_dead_processes),
    }
    with held_snapshot(store.url):
        raised = {"logs": "end_offset", "producers": "append_time", "writers": "sequence"}
        for table, column in raised.items():
            sql(_MANY_COMMITS.format(table, column, VERSIONS))
        sql("INSERT INTO writers VALUES ('dead', 1, 0, '')")
        if analyzed:
            sql("ANALYZE")
        sql("SELECT pg_stat_force_next_flush()")
        costs = {name: await buffers(store, call) for name, call in calls.items()}
        assert max(costs.values()) < 50, costs

        [summary] = await calls["summaries"]()
        assert summary.lag == 2 * (VERSIONS + 1)
        assert sql("SELECT log_id FROM group_offsets ORDER BY 1").fetchall() == [(1,), (2,)]
        assert await calls["producers"]() == [2]
        assert sql("SELECT count(*), bool_or(id = 'dead') FROM writers").fetchone() == (2, False)
        stepped = await store.read(primary_keys.select_all, schema.producers)
        assert sorted(row[:2] for row in sql(stepped)) == [(1, 7), (1, 8), (2, 7), (2, 8)]


async def test_an_older_dump_restored_over_the_database_is_migrated_again(store, sql):
    """`pg_restore --clean` puts the older revision back, and leaves the functions."""
    sql(f"UPDATE {migrations.VERSION_TABLE} SET version_num = '0005'")
    await store.write(identity.initialise, "cluster", watermark=False)
    assert await Writer(store).append([1]) == [0]

"""Debezium on PostgreSQL, with the settings in docs/guides/debezium.md, into Iceberg tables.

DEBEZIUM_SEEDS has the seeds of the random statements, and DEBEZIUM_STEPS their number for a table.
"""

import asyncio
import json
import os
import random
from decimal import Decimal

import pytest

from tests.support import postgres_source
from tests.support.connect import LOGICAL, PATIENCE, ConnectWorker, debezium_postgres
from tests.support.debezium_guide import guide_block, guide_settings, new_name
from tests.support.postgres_source import RandomTable
from tests.support.servers import Postgres
from tests.support.spark import Spark
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

SEEDS = os.environ.get("DEBEZIUM_SEEDS", "1").split()
STEPS = int(os.environ.get("DEBEZIUM_STEPS", "45"))
SETTINGS = guide_settings("postgresql")
EXACT_TIMES = {"timestampFormat": "SSSSSSXXX", "timestampNTZFormat": "SSSSSS"}


@pytest.fixture(scope="module")
def server():
    with Postgres(settings=LOGICAL) as running:
        running.execute(postgres_source.PRELUDE)
        running.execute("CREATE TABLE started (id int PRIMARY KEY); INSERT INTO started VALUES (1)")
        yield running


@pytest.fixture(scope="module")
def worker(broker, server):
    # A worker that comes back takes its tasks at once, and sends an hour's events again.
    settings = {"scheduled.rebalance.max.delay.ms": 0, "offset.flush.interval.ms": 3_600_000}
    with ConnectWorker(broker.address, settings=settings) as running:
        running.run_connector("source", connector(server))
        yield running


@pytest.fixture(scope="module")
def spark(broker, tmp_path_factory):
    with Spark(tmp_path_factory.mktemp("spark")) as running:
        running.attach(type="rest", uri=f"{broker.url}/iceberg")
        yield running


@pytest.fixture
def db(server, worker):
    with postgres_source.connect(server) as connection:
        yield connection


def connector(server, **more):
    login = {k: v for k, v in debezium_postgres(server).items() if k.startswith("database.")}
    return SETTINGS | login | more


async def follow(lake, name, partitions=1, framework=None, prefix="pg", **policy):
    framework = {"writeMode": "CDC", **(framework or {})}
    await lake.declare(
        f"{prefix}.public.{name}", partitions, "REGISTRY", framework=framework, **policy
    )


async def sent(lake, db):
    """Waits until Connect has sent what the database has done so far."""
    name = new_name()
    await lake.declare(f"pg.public.{name}", enabled=False)
    db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES (1)")

    async def arrived():
        return (await lake.bounds(f"pg.public.{name}")).end

    await eventually(arrived, timeout=PATIENCE)
    await asyncio.sleep(0.3)  # For the records of other partitions.


async def assert_equal(lake, tables, read):
    for table in tables:
        status = await lake.status(f"pg.public.{table.name}")
        assert (status.state, status.message) == ("RUNNING", ""), table.name
    found = {
        table.name: table.difference(await read(f"pg_public_{table.name}")) for table in tables
    }
    assert not any(found.values()), json.dumps(found, indent=1, ensure_ascii=False)


@pytest.mark.parametrize("seed", SEEDS)
async def test_random_statements_leave_a_table_equal_to_its_source(seed, db, lake, spark):
    chance, tables = random.Random(seed), []
    for keyed, logs_old_rows, partitions, drops in [
        (True, False, 1, True),
        (True, False, 3, False),
        (False, True, 1, False),
        (False, True, 3, False),
    ]:
        name = f"{new_name()}_{'keyed' if keyed else 'keyless'}_{partitions}"
        commit = {"batchSize": chance.choice([10, 30, 1000])}
        await follow(lake, name, partitions, {"commit": commit}, evolution={"dropColumn": drops})
        tables.append(RandomTable(db, name, chance, keyed=keyed, logs_old_rows=logs_old_rows))

    async def read_by_spark(name):
        formats = (f"'{k}', 'yyyy-MM-dd HH:mm:ss.{v}'" for k, v in EXACT_TIMES.items())
        row = f"to_json(struct(*), map({', '.join(formats)}))"
        texts = spark.column(f"SELECT {row} FROM lake.{lake.namespace}.{name}")
        return [json.loads(text, parse_float=Decimal) for text in texts]

    async def step(names):
        if "retype" in names:
            await sent(lake, db)  # As the guide says.
        for table, name in zip(tables, names, strict=True):
            table.step(name)

    async def check():
        await sent(lake, db)
        await lake.deliver()
        await assert_equal(lake, tables, lake.rows)
        await assert_equal(lake, tables, read_by_spark)

    for table in tables:
        table.insert_every_value()
    await check()
    for _ in postgres_source.FIRST_RETYPES:
        await step(["retype"] * len(tables))
    await check()
    for forced in ("add", "truncate", "drop"):
        await step([forced] * len(tables))
        for _ in range(STEPS // 3):
            await step([table.next_step() for table in tables])
        await check()
    (row, *_) = await lake.rows(f"pg_public_{tables[0].name}")
    assert {name for name in row if not name.startswith("__")} == {"id", *tables[0].columns}


async def test_a_null_is_not_replaced_by_its_columns_default(db, lake):
    await follow(lake, name := new_name())
    db.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, v int DEFAULT 7)")
    db.execute(f"INSERT INTO {name} VALUES (1, NULL), (2, DEFAULT)")
    await sent(lake, db)
    await lake.deliver()
    assert await lake.by_id(table=f"pg_public_{name}") == {1: None, 2: 7}


async def test_the_common_transforms(db, lake, server, worker):
    flatten, prefix = guide_block("ExtractNewRecordState"), new_name()
    settings = {
        "tombstones": flatten,
        "rewritten": flatten | {"transforms.flatten.delete.tombstone.handling.mode": "rewrite"},
        "routed": {
            "transforms": "route",
            "transforms.route.type": "io.debezium.transforms.ByLogicalTableRouter",
            "transforms.route.topic.regex": "(.*)_[ab]",
            "transforms.route.topic.replacement": "$1_a",
        },
    }
    for shard in "ab":
        db.execute(
            f"CREATE TABLE {prefix}_{shard} (id int PRIMARY KEY, v int DEFAULT 7, notes text)"
        )
        db.execute(f"ALTER TABLE {prefix}_{shard} ALTER notes SET STORAGE EXTERNAL")
        db.execute(
            f"INSERT INTO {prefix}_{shard} SELECT generate_series(1, 3), 0, repeat('x', 3000)"
        )
    flat = {
        "framework": {"cdc": {"format": "FLAT", "operationField": "__op"}},
        "primaryKey": ["id"],
    }
    for name, more in settings.items():
        await follow(lake, f"{prefix}_a", prefix=name, **({} if name == "routed" else flat))
        own = {"topic.prefix": name, "slot.name": name, "table.include.list": f"public.{prefix}_."}
        await asyncio.to_thread(worker.run_connector, name, connector(server, **own, **more))

    async def all_have(rows):
        await lake.deliver()
        for name in settings:
            found = await lake.column("id", "v", "notes", table=f"{name}_public_{prefix}_a")
            other = [(n, 0) for n in (1, 2, 3) if name == "routed"]
            assert sorted(found, key=str) == sorted(
                ((*r, "x" * 3000) for r in rows + other), key=str
            )
        return True

    await eventually(lambda: all_have([(1, 0), (2, 0), (3, 0)]), timeout=PATIENCE)
    db.execute(f"DELETE FROM {prefix}_a WHERE id = 1; UPDATE {prefix}_a SET v = NULL WHERE id = 2")
    db.execute(f"UPDATE {prefix}_a SET id = 4 WHERE id = 3")
    await eventually(lambda: all_have([(2, None), (4, 0)]), timeout=PATIENCE)
    for name in settings:
        worker.rest("DELETE", f"/connectors/{name}")


async def test_connect_crashes_and_sends_its_events_again(db, lake, worker):
    await sent(lake, db)
    # A task that stops in good order commits its offsets.
    await asyncio.to_thread(worker.rest, "POST", "/connectors/source/tasks/0/restart")
    tables = []
    for keyed, partitions in (True, 3), (False, 1):
        await follow(lake, name := new_name(), partitions)
        tables.append(RandomTable(db, name, random.Random(0), keyed=keyed, logs_old_rows=not keyed))

    async def steps(*names):
        for table in tables:
            for name in names:
                table.step(name)
        await sent(lake, db)
        await lake.deliver()
        await assert_equal(lake, tables, lake.rows)
        return (await lake.bounds(f"pg.public.{tables[1].name}")).end

    first = await steps("insert", "truncate", "copy", "update", "add", "delete", "copy")
    worker.process.kill()
    await asyncio.to_thread(worker.restart)
    assert await steps("insert") == 2 * first + 1


async def test_a_crash_of_connect_brings_a_second_snapshot(db, lake, server, worker):
    name = new_name()
    db.execute(f"CREATE TABLE {name} (id int); ALTER TABLE {name} REPLICA IDENTITY FULL")
    db.execute(f"INSERT INTO {name} VALUES (1), (1), (2)")
    await follow(lake, name, prefix="again")

    async def has(*ids):
        await lake.deliver()
        assert sorted(await lake.column("id", table=f"again_public_{name}")) == list(ids)
        return True

    own = {"topic.prefix": "again", "slot.name": "again", "table.include.list": f"public.{name}"}
    await asyncio.to_thread(worker.run_connector, "again", connector(server, **own))
    await eventually(lambda: has(1, 1, 2), timeout=PATIENCE)
    db.execute(f"INSERT INTO {name} VALUES (3)")
    await eventually(lambda: has(1, 1, 2, 3), timeout=PATIENCE)
    worker.process.kill()
    db.execute(f"DELETE FROM {name} WHERE id = 2; INSERT INTO {name} VALUES (4)")
    await asyncio.to_thread(worker.restart)
    await eventually(lambda: has(1, 1, 3, 4), timeout=PATIENCE)
    db.execute(f"INSERT INTO {name} VALUES (5)")
    await eventually(lambda: has(1, 1, 3, 4, 5), timeout=PATIENCE)
    assert (await lake.bounds(f"again.public.{name}")).end == 9  # Four are of that snapshot.

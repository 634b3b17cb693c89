"""Debezium on MySQL, with the settings in docs/guides/debezium.md, into Iceberg tables."""

import asyncio
from datetime import date, datetime

import pytest

from tests.support.connect import ConnectWorker
from tests.support.debezium_guide import Follower, guide_settings, new_name
from tests.support.mysql_source import MySql, Table

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def server():
    with MySql() as running:
        yield running


@pytest.fixture(scope="module")
def worker(broker):
    # A worker that comes back takes its tasks at once, and sends an hour's events again.
    settings = {"scheduled.rebalance.max.delay.ms": 0, "offset.flush.interval.ms": 3_600_000}
    with ConnectWorker(broker.address, connector="mysql", settings=settings) as running:
        yield running


@pytest.fixture
def table(server):
    return Table(server, new_name())


@pytest.fixture
def follow(lake, broker, server, worker, table):
    """Starts a connector for `table`, which takes a snapshot of it."""
    name = new_name()

    async def start(partitions=1, *, wait=True, without=(), **policy):
        follower = await Follower(lake, worker, table, name).declare(partitions, **policy)
        own = {
            "topic.prefix": name,
            "table.include.list": f"shop.{table.name}",
            "schema.history.internal.kafka.topic": f"{name}-history",
            "schema.history.internal.kafka.bootstrap.servers": broker.address,
        }
        config = guide_settings("mysql") | server.login() | own
        config = {key: value for key, value in config.items() if key not in without}
        await asyncio.to_thread(worker.run_connector, name, config)
        if wait:
            await follower.catches_up()
        return follower

    yield start
    worker.rest("DELETE", f"/connectors/{name}")


async def after(follower, table, *statements):
    table.run(*statements)
    await follower.catches_up()


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize("id_", ["int PRIMARY KEY", "int"])
async def test_every_type_in_a_snapshot_and_in_each_kind_of_change(follow, table, id_, partitions):
    table.create_with_every_type(id_)
    table.insert_every_value(0)
    follower = await follow(partitions)
    table.insert_every_value(100)
    await follower.catches_up()
    await after(follower, table, "UPDATE @ SET c0 = 5")
    await after(follower, table, "UPDATE @ SET id = id + 1000", "DELETE FROM @ WHERE id % 3 = 0")
    table.insert_every_value(200)
    table.run("TRUNCATE @")
    table.insert_every_value(300)
    await follower.catches_up()
    await after(follower, table, "TRUNCATE TABLE shop.@")


async def test_a_key_of_every_type(follow, table):
    key = {
        "id bigint unsigned": (2**64 - 1, 2**63),
        "a varchar(20)": (r"""'q"\\ é'""", "''"),
        "b date": ("'2026-01-01'", "'1960-01-01'"),
        "c datetime(6)": ("'2026-01-01 01:02:03.456789'", "'1000-01-01'"),
        "d datetime": ("'2026-01-01 01:02:03'", "'2027-01-01'"),
        "e timestamp(3)": ("'2026-01-01 01:02:03.5'", "'2027-01-01'"),
        "f decimal(10,2)": ("12.30", "-5"),
        "g binary(16)": ("uuid_to_bin(uuid())", "x'ff00'"),
        "i boolean": (1, 0),
        "j time(6)": ("'01:02:03.000004'", "'23:00'"),
        "k enum('x','y')": ("'x'", "'y'"),
        "l year": (1901, 2155),
        "m double": (0.1, 1e300),
    }
    names = [column.split()[0] for column in key]
    old, new = zip(*key.values(), strict=True)
    table.run(
        f"CREATE TABLE @ ({', '.join(key)}, v int, PRIMARY KEY ({', '.join(names)}))",
        f"INSERT INTO @ VALUES ({', '.join(map(str, old))}, 0)",
    )
    follower = await follow(3, framework={"commit": {"batchSize": 1}})
    await after(follower, table, "UPDATE @ SET v = 1")
    for values in new, old:
        changes = ", ".join(f"{n} = {value}" for n, value in zip(names, values, strict=True))
        await after(follower, table, f"UPDATE @ SET {changes}")
    await after(follower, table, "DELETE FROM @")


RETYPES = [
    ("int", "-7", "bigint"),
    ("int", "7", "bigint unsigned"),
    ("bigint unsigned", "7", "int"),
    ("int", "7", "varchar(20)"),
    ("int", "7", "double"),
    ("int", "7", "decimal(10,2)"),
    ("tinyint", "1", "bit(1)"),
    ("bit(1)", "1", "int"),
    ("varchar(20)", "'12'", "int"),
    ("varchar(20)", "'é'", "blob"),
    ("blob", "'é'", "text"),
    ("varchar(20)", "'2026-01-31'", "date"),
    ("varchar(20)", "'2026-01-31 01:02:03'", "datetime"),
    ("text", "'[1]'", "json"),
    ("decimal(10,2)", "12.35", "decimal(12,4)"),
    ("decimal(10,2)", "12.35", "decimal(11,1)"),
    ("decimal(10,2)", "12.35", "decimal(65,30)"),
    ("decimal(10,2)", "12.35", "text"),
    ("double", "12.25", "decimal(10,2)"),
    ("float", "0.5", "double"),
    ("date", "'2026-01-31'", "datetime"),
    ("date", "'2026-01-31'", "char(10)"),
    ("datetime", "'2026-01-31 01:02:03'", "datetime(6)"),
    ("datetime", "'2026-01-31 01:02:03'", "timestamp"),
    ("datetime", "'2026-01-31 01:02:03'", "date"),
    ("timestamp", "'2026-01-31 01:02:03'", "datetime"),
    ("enum('a','b')", "'b'", "enum('c','b','a')"),
    ("point", "point(1, 2)", "geometry"),
]


@pytest.mark.parametrize("id_", ["int PRIMARY KEY", "int"])
async def test_alter_table(follow, table, id_):
    columns = ", ".join(f"c{n} {old}" for n, (old, _, _) in enumerate(RETYPES))
    names = ", ".join(f"c{n}" for n in range(len(RETYPES)))
    table.run(
        f"CREATE TABLE @ (id {id_}, {columns}, gone int, old int)",
        f"INSERT INTO @ VALUES (1, {', '.join(value for _, value, _ in RETYPES)}, 1, 1)",
    )

    def copy(id_):
        return f"INSERT INTO @ (id, {names}) SELECT {id_}, {names} FROM @ WHERE id = 1"

    table.reads_rescued = False
    follower = await follow(evolution={"dropColumn": True})
    retype = ", ".join(f"MODIFY c{n} {new}" for n, (_, _, new) in enumerate(RETYPES))
    await after(follower, table, copy(2), copy(3), f"ALTER TABLE @ {retype}", copy(4))
    await after(follower, table, "DELETE FROM @ WHERE id = 2")
    await after(follower, table, "ALTER TABLE @ DROP gone, ADD added json AFTER id", copy(5))
    await after(follower, table, "UPDATE @ SET added = '[]' WHERE id = 3")
    assert "gone" not in (await follower.rows())[0]


async def test_a_snapshot_of_many_rows_without_a_key(follow, table):
    table.run(
        *("CREATE TABLE @ (id int)", "SET cte_max_recursion_depth = 20000"),
        "INSERT INTO @ WITH RECURSIVE n AS (SELECT 1 i UNION ALL SELECT i + 1 FROM n "
        "WHERE i < 20000) SELECT i % 1000 FROM n",
    )
    await after(await follow(3), table, "DELETE FROM @ WHERE id = 7 LIMIT 20")


async def test_the_values_that_debezium_changes(follow, table):
    """The guide lists them."""
    columns = "y year, d date NOT NULL, t datetime, b bit(12)"
    values = "0, '0000-00-00', '1582-10-10', 1"
    table.run(
        f"CREATE TABLE @ (id int, {columns}, PRIMARY KEY (id, b))",
        f"INSERT INTO @ VALUES (1, {values})",
    )
    follower = await follow(wait=False)
    of_snapshot = 2000, date(1970, 1, 1), datetime.fromisoformat("1582-10-20"), b"\0\1"
    await follower.has([of_snapshot], *"ydtb")
    table.run(f"INSERT INTO @ VALUES (2, {values})")
    of_log = 1900, date(1970, 1, 1), datetime.fromisoformat("1582-10-10"), b"\1\0"
    await follower.has([of_snapshot, of_log], *"ydtb")


async def test_what_the_guides_settings_prevent(follow, table):
    table.run(
        "CREATE TABLE @ (id int PRIMARY KEY, n bigint unsigned, f float)",
        f"INSERT INTO @ VALUES (1, {2**64 - 1}, 16777216)",
    )
    settings = "bigint.unsigned.handling.mode", "database.useCursorFetch", "snapshot.fetch.size"
    follower = await follow(wait=False, without=settings)
    table.run("INSERT INTO @ SELECT 2, n, 0 FROM @")
    await follower.has([(-1, 16777200), (-1, 0)], "n", "f")


async def test_a_renamed_column_and_a_dropped_table(follow, table):
    table.run("CREATE TABLE @ (id int PRIMARY KEY, a int)", "INSERT INTO @ VALUES (1, 1)")
    follower = await follow()
    table.run("ALTER TABLE @ RENAME COLUMN a TO b", "INSERT INTO @ VALUES (2, 2)")
    await follower.has([(1, None), (None, 2)], "a", "b")
    # MySQL does not log an update that changes nothing.
    table.run("UPDATE @ SET b = b", "INSERT INTO @ VALUES (3, 3)")
    await follower.has([(1, None), (None, 2), (None, 3)], "a", "b")
    table.run("DROP TABLE @", "CREATE TABLE @ (id int PRIMARY KEY)", "INSERT INTO @ VALUES (4)")
    await follower.has([(1,), (2,), (3,), (4,)], "id")


def begun_earlier(statement):
    """The log has the time at which a statement began, though it then waited for a lock."""
    return f"SET timestamp = unix_timestamp() - 30; {statement}; SET timestamp = DEFAULT"


@pytest.mark.parametrize("gtids", [False, True])
@pytest.mark.parametrize(("id_", "partitions"), [("int PRIMARY KEY", 3), ("int", 1)])
async def test_connect_crashes_and_sends_its_events_again(
    follow, table, server, worker, id_, partitions, gtids
):
    server.use_gtids(gtids)
    table.run(f"CREATE TABLE @ (id {id_}, v int)", "INSERT INTO @ VALUES (1, 0)")
    follower = await follow(partitions)
    await after(follower, table, "INSERT INTO @ VALUES (2, 0)")
    # A task that stops in good order commits its offsets, and the next reads the schema history.
    (name,) = worker.rest("GET", "/connectors")
    await asyncio.to_thread(worker.rest, "POST", f"/connectors/{name}/tasks/0/restart")
    await after(
        follower,
        table,
        *("INSERT INTO @ VALUES (3, 0)", begun_earlier("TRUNCATE @"), "FLUSH BINARY LOGS"),
        "INSERT INTO @ VALUES (4, 0), (5, 0), (6, 0)",
        *("BEGIN", "UPDATE @ SET v = 1", "DELETE FROM @ WHERE id = 5", "COMMIT"),
        begun_earlier("INSERT INTO @ VALUES (7, 0)"),
    )
    worker.process.kill()
    await asyncio.to_thread(worker.restart)
    await after(follower, table, "INSERT INTO @ VALUES (8, 0)")

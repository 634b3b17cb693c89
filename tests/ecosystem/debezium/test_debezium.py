"""Debezium on PostgreSQL, through Connect and a broker, into Iceberg tables that DuckDB reads.

The connector, the converters and the tables' replica identity have their defaults.
"""

import asyncio

import pytest

from tests.support.brokers import unique
from tests.support.connect import LOGICAL, PATIENCE, ConnectWorker, debezium_postgres
from tests.support.servers import Postgres
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def source(broker):
    with (
        Postgres(settings=LOGICAL) as server,
        ConnectWorker(broker.address) as worker,
    ):
        server.execute("CREATE TABLE started (id int PRIMARY KEY); INSERT INTO started VALUES (1)")
        worker.run_connector("source", debezium_postgres(server))
        yield server


class Mirrored:
    """A source table whose `notes` are stored out of line, and the table that follows it."""

    def __init__(self, source, lake):
        self._source, self._lake = source, lake
        self._name = unique().replace("-", "_")
        self._topic = f"pg.public.{self._name}"

    async def create(self, columns, partitions, commit=None, **policy):
        framework = {"writeMode": "CDC", "commit": commit}
        lake = self._lake
        await lake.engine.catalog.refresh()
        await lake.declare(self._topic, partitions, "REGISTRY", framework=framework, **policy)
        await self._run(f"CREATE TABLE @ ({columns}, notes text)")
        await self._run("ALTER TABLE @ ALTER notes SET STORAGE EXTERNAL")

    async def after(self, *statements, compare="id, tenant"):
        """Runs them, and waits until the two tables are equal."""
        for statement in statements:
            await self._run(statement)
        names = [*compare.split(", "), "notes"]
        expected = sorted(await self._run(f"SELECT {', '.join(names)} FROM @"))
        assert all(len(row[-1]) > 3000 for row in expected)

        async def equal():
            await self._lake.deliver()
            found = await self.column(*names)
            assert sorted(found, key=lambda row: row[:-1]) == expected
            return True

        await eventually(equal, timeout=PATIENCE)
        assert (await self._lake.status(self._topic)).state == "RUNNING"

    async def column(self, *names):
        return await self._lake.column(*names, table=self._topic.replace(".", "_"))

    async def _run(self, statement):
        return await asyncio.to_thread(self._source.execute, statement.replace("@", self._name))


FILL = "INSERT INTO @ SELECT n, 7, repeat(n || ' ', 2000) FROM generate_series(1, {}) n"


@pytest.mark.parametrize("tenant", ["int NOT NULL", "int NOT NULL DEFAULT 5", "int"])
async def test_a_primary_key_with_a_column_that_postgresql_does_not_log(source, lake, tenant):
    table = Mirrored(source, lake)
    await table.create(f"id int PRIMARY KEY, tenant {tenant}", 3, primaryKey=["tenant", "id"])
    await table.after(FILL.format(6))
    await table.after("DELETE FROM @ WHERE id = 1")
    await table.after(
        "UPDATE @ SET tenant = 8 WHERE id < 4", "UPDATE @ SET id = 15, tenant = 9 WHERE id = 5"
    )


@pytest.mark.parametrize(("partitions", "batch"), [(1, None), (3, None), (3, 1)])
async def test_a_large_value_follows_a_change_of_key(source, lake, partitions, batch):
    table = Mirrored(source, lake)
    await table.create("id int PRIMARY KEY, tenant int", partitions, {"batchSize": batch})
    await table.after(FILL.format(4))
    await table.after("UPDATE @ SET id = id + 10")
    await table.after("UPDATE @ SET id = 1 WHERE id = 12")


async def test_the_old_key_is_read_from_its_header_whatever_its_types(source, lake):
    key = {
        "id int": ("1", "2"),
        "a text": (r"""E'q"\\ \n é'""", "'{}'"),
        "b date": ("'2026-01-01'", "'1960-01-01'"),
        "c timestamp": ("'2026-01-01 01:02:03.456789'", "'2027-01-01'"),
        "d timestamp(3)": ("'2026-01-01 01:02:03.456'", "'2027-01-01'"),
        "e timestamptz": ("'2026-01-01 01:02:03.5+02'", "'2027-01-01Z'"),
        "f numeric(10, 2)": ("12.30", "-5"),
        "g numeric": ("0.001", "100"),
        "h uuid": ("gen_random_uuid()", "gen_random_uuid()"),
        "i bytea": (r"'\xff00'", r"'\x01'"),
        "j boolean": ("true", "false"),
        "k time": ("'01:02:03.000004'", "'23:00'"),
        "l time(3)": ("'01:02:03.004'", "'08:20'"),
    }
    names = ", ".join(column.split()[0] for column in key)
    old, new = (", ".join(values) for values in zip(*key.values(), strict=True))
    table = Mirrored(source, lake)
    # One record in each commit, so that only the headers can join the halves.
    await table.create(f"{', '.join(key)}, PRIMARY KEY ({names})", 1, {"batchSize": 1})
    await table.after(f"INSERT INTO @ VALUES ({old}, repeat('long', 1000))", compare="id")
    await table.after(f"UPDATE @ SET ({names}) = ({new})", compare="id")
    await table.after(f"UPDATE @ SET ({names}) = ({old})", compare="id")


async def test_each_kind_of_placeholder_keeps_its_value(source, lake):
    large = {
        "a jsonb": "to_jsonb(repeat('x', 3000))",
        "b bytea": "repeat('x', 3000)::bytea",
        "c text[]": "array_fill('x'::text, '{999}')",
        "d bigint[]": "array_fill(1, '{999}')",
        "e date[]": "array_fill('2026-01-01'::date, '{999}')",
        "f uuid[]": "array_fill(gen_random_uuid(), '{999}')",
    }
    table, names = Mirrored(source, lake), [column.split()[0] for column in large]
    await table.create(", ".join(["id int PRIMARY KEY", "tenant int", *large]), 1)
    await table.after(
        *(f"ALTER TABLE @ ALTER {name} SET STORAGE EXTERNAL" for name in names),
        f"INSERT INTO @ VALUES (1, 7, {', '.join(large.values())}, repeat('long', 1000))",
    )
    (inserted,) = await table.column(*names)
    await table.after("UPDATE @ SET tenant = 8")
    (updated,) = await table.column(*names)
    assert None not in inserted
    assert updated == inserted

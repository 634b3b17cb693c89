"""What only the ClickHouse sink does. What all sinks share is tested in ../../delivery."""

import asyncio
import socket
from datetime import UTC, date, datetime, time
from decimal import Decimal
from unittest import mock

import pytest

from lakestream.roles.compactor import preview_table
from lakestream.roles.gc import apply_retention
from lakestream.tables.sinks.clickhouse import server as clickhouse_server
from lakestream.tables.sinks.clickhouse import table as clickhouse_table
from tests.support.clickhouse import problem
from tests.support.lake import DEBEZIUM, T0, UPSERT, change, record
from tests.support.stalling import stalled_worker

AT_ONCE = {"commit": {"maxRetries": 0}}
DAY = 86_400_000


ORDERS = "database = '$db' AND table = 'orders'"
STORED = "default_kind != 'EPHEMERAL'"


async def test_types_come_from_the_schema_and_come_back(lake, sql):
    await lake.declare(schema="REGISTRY")
    part = {"type": "record", "name": "Part", "fields": [{"name": "raw", "type": "bytes"}]}
    write = await lake.avro(
        ("small", "int"),
        ("unseen", ["null", "double"]),
        ("money", {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 3}),
        ("day", {"type": "int", "logicalType": "date"}),
        ("opens", {"type": "long", "logicalType": "time-micros"}),
        ("local", {"type": "long", "logicalType": "local-timestamp-micros"}),
        ("part", ["null", part]),
        ("parts", ["null", {"type": "map", "values": {"type": "array", "items": "Part"}}]),
    )
    noon = datetime(2026, 1, 31, 12, tzinfo=UTC)
    same = {"small": 1, "unseen": None, "money": Decimal("0.001"), "day": date(9999, 12, 31)}
    times = {"opens": time(9, 0, 0, 1), "local": noon.replace(tzinfo=None)}
    nested = {"part": {"raw": b"\xff"}, "parts": {"k": [{"raw": b"\xfe"}]}}
    await lake.deliver(
        write(**same, **times, **nested), write(**same, **times, part=None, parts=None)
    )

    assert dict(await sql(f"SELECT name, type FROM system.columns WHERE {ORDERS} LIMIT 8")) == {
        "small": "Int32",
        "unseen": "Nullable(Float64)",
        "money": "Decimal(9, 3)",
        "day": "Date32",
        "opens": "String",
        "local": "DateTime64(6, 'UTC')",
        "part": "Tuple(raw Nullable(String))",
        "parts": "Map(String, Array(Tuple(raw Nullable(String))))",
    }
    same |= {"opens": "09:00:00.000001", "local": noon}
    expected = [same | nested, same | {"part": {"raw": None}, "parts": {}}]
    assert await lake.column(*expected[0]) == [tuple(row.values()) for row in expected]
    newest = await preview_table(lake.engine, lake.stream(), 2, lake.secrets)
    assert newest.select(list(expected[0])).to_pylist(maps_as_pydicts="strict") == expected[::-1]


@pytest.mark.parametrize("rescue", [True, False])
async def test_a_date_that_an_older_server_cannot_hold_is_rescued_or_a_dead_letter(lake, rescue):
    await lake.declare(schema="REGISTRY", evolution={"rescue": rescue})
    write = await lake.avro(("day", {"type": "int", "logicalType": "date"}))
    days = [date(1899, 12, 31), date(1900, 1, 1), date(2299, 12, 31), date(2300, 1, 1)]
    narrow = property(lambda _: False, lambda *_: None)
    with mock.patch.object(clickhouse_server.Server, "holds_any_year", narrow, create=True):
        await lake.deliver(*(write(day=day) for day in days))
    stored = await lake.column("day"), await lake.letters("__offset")
    if rescue:
        assert stored == ([days[1], days[1], days[2], days[2]], [])
        assert await lake.rescued() == [{"day": "1899-12-31"}, None, None, {"day": "2300-01-01"}]
    else:
        assert stored == (days[1:3], [0, 3])


AWKWARD = [
    *('a`b"; DROP TABLE x', "it's \\ \n\t\r\x01", "-- /* {p:String} %s $1", "żółć 😀", "1", " "),
    *("NULL", "select", "size0", "keys", "_part", "x FORMAT ArrowStream\n", "x" * 1024),
]


async def test_any_name_is_just_a_name(lake, sql):
    table = "a`b'; DROP DATABASE \\x.y"
    row = {name: number for number, name in enumerate(AWKWARD, 1)}
    await lake.declare(
        **DEBEZIUM,
        tableIdentifier={"namespace": lake.namespace, "name": table},
        table={"partitionBy": [{"column": AWKWARD[1], "transform": "IDENTITY"}]},
    )
    key = {name: row[name] for name in AWKWARD[:2]}
    await lake.deliver(change("c", after=row | {"id": 1, "v": "kept"}, key=key))
    later = row | {"id": 2, "v": "__debezium_unavailable_value", "nested": [row]}
    await lake.deliver(change("u", after=later, key=key))

    assert await problem(lake) == ("RUNNING", "")
    (stored,) = await lake.rows(table)
    assert {name: stored[name] for name in later} == later | {"v": "kept"}


DOTTED = {"a": {"b": 1}, "a.x": 2, "a.c": [1], "a.d": [1, 2]}
RESERVED = [
    *({name: 1} for name in ("_row_exists", "a%2Eb", "a\0", "x" * 1025)),
    *({name: "x"} for name in ("_part_offset", "_part_granule_offset", "_distance")),
]


async def test_a_dot_does_not_nest_and_a_reserved_name_is_rescued(lake):
    await lake.declare()
    await lake.deliver(DOTTED, *RESERVED, {"a": {"null": 1}})
    assert await lake.column("a", "a%2Ex", "a%2Ec", "a%2Ed") == [
        ({"b": 1}, 2, [1], [1, 2]),
        *[({"b": None}, None, [], [])] * 8,
    ]
    assert await lake.rescued() == [None, *RESERVED, {"a.null": 1}]
    assert await lake.letters("__offset") == []


async def test_without_rescue_a_reserved_name_is_a_dead_letter(lake):
    await lake.declare(evolution={"rescue": False})
    await lake.deliver(DOTTED, *RESERVED, {"a": {"null": 1}})
    assert await lake.column("a", "a%2Ex", "a%2Ec", "a%2Ed") == [({"b": 1}, 2, [1], [1, 2])]
    assert ["ClickHouse" in reason for reason in await lake.letters("failure_reason")] == [True] * 8


async def test_a_lost_answer_adds_no_row_even_across_a_restart(lake, server):
    by_id = [{"column": "id", "transform": "TRUNCATE", "parameter": "2"}]
    await lake.declare(framework=AT_ONCE, table={"partitionBy": by_id})
    await lake.deliver({"id": 0})
    with mock.patch.object(clickhouse_table, "_ROWS_PER_INSERT", 3):
        with server.fault("mute"):
            await lake.deliver(*({"id": number} for number in range(1, 8)))
        assert ((await problem(lake))[0], await lake.column("id")) == ("DEGRADED", [0, 1, 2, 3])
        await asyncio.to_thread(server.restart)
        await lake.deliver({"id": 8})
    assert await lake.column("id") == list(range(9))


@pytest.mark.parametrize("statement", ["CREATE TABLE `", "EXCHANGE", "DROP"])
async def test_a_worker_that_stalls_in_a_rebuild_empties_nothing(
    lake, sql, embedded_stores, statement
):
    await lake.declare(config={"retention.ms": "0"})
    await lake.deliver({"id": 1})
    await lake.set_policy(rebuildToken="1")
    async with stalled_worker(
        lake,
        embedded_stores,
        clickhouse_server.Server,
        "execute",
        lambda _, s: s.startswith(statement),
    ):
        await lake.deliver({"id": 2})
        await apply_retention(lake.engine)
        assert (await lake.bounds()).start == 2
        tables = await sql("SELECT name FROM system.tables WHERE database = '$db' ORDER BY name")
        assert tables == [["__lakestream_offsets"], ["orders"]]
    assert await lake.column("id") == [1, 2]
    assert await sql("SELECT name FROM system.tables WHERE database = '$db' ORDER BY 1") == tables


async def test_the_layout_is_applied(lake, sql):
    layout = {
        "partitionBy": [
            {"column": "__timestamp", "transform": "HOUR"},
            {"column": "v", "transform": "TRUNCATE", "parameter": "1"},
            {"column": "v", "transform": "BUCKET", "parameter": "1"},
        ],
        "sortBy": [{"column": "id", "direction": "DESC", "nullsFirst": True}],
        "compression": "ZSTD",
    }
    await lake.add_catalog(
        "lake",
        "CLICKHOUSE",
        lake.harness.connection,
        lake.harness.secrets,
        properties={"index_granularity": "64"},
    )
    await lake.declare(table=layout)
    await lake.deliver(*({"id": id_, "v": "ab"} for id_ in (1, None, 3)))
    await lake.deliver({"v": None, "new": 1})

    assert await sql("SELECT id FROM $db.orders WHERE v = 'ab' ORDER BY _part_offset") == [
        [None],
        [3],
        [1],
    ]
    partitions = await sql(f"SELECT partition FROM system.parts WHERE {ORDERS} ORDER BY 1")
    assert partitions == [["(2026010100,'a',0)"], ["(2026010100,NULL,NULL)"]]
    codecs = f"SELECT DISTINCT compression_codec FROM system.columns WHERE {ORDERS} AND {STORED}"
    assert await sql(codecs) == [["CODEC(ZSTD(1))"]]
    ((engine,),) = await sql(f"SELECT engine_full FROM system.tables WHERE {ORDERS}")
    assert "index_granularity = 64" in engine

    await lake.set_policy(table=layout | {"compression": "UNCOMPRESSED"})
    await lake.deliver({"id": 4})
    assert await sql(codecs) == [["CODEC(NONE)"]]
    await lake.set_policy(table=layout | {"partitionBy": []})
    await lake.deliver({"id": 5})
    state, message = await problem(lake)
    assert (state, message.partition(":")[0]) == ("SUSPENDED", "table.partitionBy")


async def test_row_retention_is_a_ttl_that_far_times_do_not_wrap(lake, sql):
    now = round(datetime.now(UTC).timestamp() * 1000)
    await lake.declare(table={"retention": {"rowRetentionMs": 30 * DAY}})
    times = [now - 60 * DAY, now - 10 * DAY, now, (2**32 + 1) * 1000]
    await lake.deliver(*(record({"id": n}, at=at) for n, at in enumerate(times)))
    await sql("ALTER TABLE $db.orders MATERIALIZE TTL SETTINGS mutations_sync = 1")
    assert await lake.column("id") == [1, 2, 3]

    await lake.set_policy(table={"retention": {"rowRetentionMs": DAY}})
    await lake.deliver()
    await sql("ALTER TABLE $db.orders MATERIALIZE TTL SETTINGS mutations_sync = 1")
    assert await lake.column("id") == [2, 3]
    await lake.set_policy()
    await lake.deliver()
    assert await sql(f"SELECT engine_full LIKE '% TTL %' FROM system.tables WHERE {ORDERS}") == [
        [0]
    ]


async def test_a_row_may_move_between_partitions_and_a_key_may_widen(lake):
    by_day = [{"column": "__timestamp", "transform": "DAY"}]
    await lake.declare(schema="REGISTRY", **UPSERT, table={"partitionBy": by_day})
    first = await lake.avro(("id", "int"), ("v", "string"))
    await lake.deliver(first(id=1, v="a"), first(id=2, v="b"))
    second = await lake.avro(("id", "long"), ("v", "string"))
    later = [(second(id=1, v="c"), None), (None, b"2"), (second(id=2**40, v="d"), None)]
    await lake.deliver(*(record(value, key, T0 + DAY) for value, key in later))
    assert await lake.by_id() == {1: "c", 2**40: "d"}


async def test_columns_are_renamed_and_dropped_at_any_depth(lake):
    def part(field):
        return {
            "type": "record",
            "name": "Part",
            "fields": [{"name": field, "type": "int", "default": 0}],
        }

    await lake.declare(schema="REGISTRY", evolution={"dropColumn": True, "renameColumn": True})
    first = await lake.avro(("old", "int"), ("gone", "int"), ("part", part("a")))
    await lake.deliver(first(old=1, gone=1, part={"a": 1}))
    second = await lake.avro(
        {"name": "new", "type": "long", "aliases": ["old"]}, ("part", part("b"))
    )
    await lake.deliver(second(new=2**40, part={"b": 2}))
    assert await lake.column("new", "part") == [(1, {"b": None}), (2**40, {"b": 2})]
    assert not {"old", "gone"} & set((await lake.rows())[0])


@pytest.mark.parametrize(
    ("policy", "field"),
    [
        (
            UPSERT
            | {"table": {"sortBy": [{"column": "x", "direction": "ASC", "nullsFirst": False}]}},
            "table.sortBy",
        ),
        ({"table": {"partitionBy": [{"column": "x", "transform": "DAY"}]}}, "table.partitionBy"),
        (
            {"table": {"partitionBy": [{"column": "o.n", "transform": "IDENTITY"}]}},
            "table.partitionBy",
        ),
    ],
)
async def test_what_cannot_be_applied_is_refused_by_name(lake, policy, field):
    await lake.declare(**policy)
    await lake.deliver({"id": 1, "x": 0.5, "o": {"n": 1}})
    state, message = await problem(lake)
    assert (state, message.partition(":")[0], await lake.rows()) == ("SUSPENDED", field, None)


async def test_a_table_is_adopted_only_if_it_keeps_every_row(lake, sql):
    columns = "(id UInt8, v LowCardinality(String), twice UInt16 MATERIALIZED id * 2, u IPv4)"
    await sql("CREATE DATABASE $db")
    await sql(f"CREATE TABLE $db.orders {columns} ENGINE = SummingMergeTree ORDER BY id")
    await lake.declare(adoptExisting=True)
    await lake.deliver({"id": 1, "v": "a"}, {"id": 256, "v": "b"})
    assert await problem(lake) == (
        "SUSPENDED",
        "adoptExisting: the table is a SummingMergeTree, not a MergeTree",
    )

    await sql(f"CREATE OR REPLACE TABLE $db.orders {columns} ENGINE = MergeTree ORDER BY id")
    await lake.deliver()
    state, message = await problem(lake)
    assert (state, "turn nullabilityRelax" in message) == ("SUSPENDED", True)
    await lake.set_policy(adoptExisting=True, evolution={"nullabilityRelax": False})
    await lake.deliver()
    assert await sql("SELECT id, v, twice, __offset FROM $db.orders") == [[1, "a", 2, 0]]
    assert await lake.letters("__offset") == [1]
    ((engine,),) = await sql(f"SELECT engine_full FROM system.tables WHERE {ORDERS}")
    assert "non_replicated_deduplication_window = 10000" in engine


@pytest.mark.parametrize("fault", ["password", "refused", "silent", "dsn"])
async def test_a_bad_connection_says_why_without_the_secret_and_recovers(lake, fault):
    good = lake.harness
    with (
        socket.socket() as other,
        mock.patch.object(clickhouse_server, "TIMEOUT", 1 if fault == "silent" else 60),
    ):
        other.bind(("127.0.0.1", 0))
        if fault == "silent":
            other.listen()
        dead = f"http://127.0.0.1:{other.getsockname()[1]}"
        dsn, secret, cause = {
            "password": (good.connection["dsn"], "wrong-marker", "Authentication failed"),
            "refused": (dead, "right-marker", "refused"),
            "silent": (dead, "right-marker", "timed out"),
            "dsn": ("tcp://127.0.0.1", "right-marker", "connection.dsn"),
        }[fault]
        await lake.add_catalog(
            "lake", good.type, good.connection | {"dsn": dsn}, {"password": secret}
        )
        await lake.declare(framework=AT_ONCE)
        await lake.deliver({"id": 1})
        (state, message), catalog = await problem(lake), await lake.catalog_status()
    assert (state, catalog.reachable) == ("SUSPENDED" if fault == "dsn" else "DEGRADED", False)
    assert cause in message
    assert "marker" not in message + catalog.message

    await lake.add_catalog("lake", good.type, good.connection, good.secrets)
    await lake.deliver()
    assert (await problem(lake), await lake.column("id")) == (("RUNNING", ""), [1])

"""Which topics a baseline gives a table. tests/ecosystem runs the programs that these imitate."""

import pytest

from lakestream.roles.admin import status_reader_of
from lakestream.roles.compactor import maintenance_of
from tests.support.lake import record
from tests.support.logs import read_all
from tests.support.manifests import HOME, baseline, catalog, policy, stream

COMPACTED = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"}
PASSWORD = record({"properties": {"database.password": "hunter2"}}, b"connector-pg")
INTERNAL = {
    "any-name": (COMPACTED, PASSWORD),
    "progress": (COMPACTED, record({"lsn": 7}, ["pg", {"server": "shop"}])),
    "health": (COMPACTED, record({"state": "RUNNING", "worker_id": "w:1"}, b"status-task-pg-0")),
    "app-counts-changelog": (COMPACTED, b"1"),
    "app-KSTREAM-AGGREGATE-STATE-STORE-0000000003-repartition": ({}, b"1"),
    "app-KTABLE-FK-JOIN-SUBSCRIPTION-RESPONSE-0000000014-topic": ({}, b"1"),
    "mm2-offset-syncs.west.internal": (COMPACTED, b"1"),
    "east.checkpoints.internal": (COMPACTED, b"1"),
    "heartbeats": (COMPACTED, b"1"),
}
ORDINARY = {
    "tasks": (COMPACTED, record({"state": "open"}, b"task-shop-17")),
    "sockets": (COMPACTED, record({"pins": 4}, b"connector-usb")),
    "product-changelog": (COMPACTED, record(b"1", b"\xff")),
    "web-site-changelog": ({}, b"1"),
    "pump.heartbeats": ({}, b"1"),
}


async def create(lake, topics):
    """As a client does, with no Stream."""
    for name, (config, first) in topics.items():
        await lake.engine.catalog.edit(lambda d, n=name, c=config: d.create_topic(HOME, n, 1, c))
        await lake.produce(first, topic=name)
    await lake.deliver()


async def with_tables(lake):
    return {
        s.name for s in (await status_reader_of(lake.engine).overview()).streams if s.materialized
    }


@pytest.mark.parametrize(
    ("topics", "expected"),
    [
        ({"include": ["orders-*", "pg.public.*"]}, {"orders-eu", "orders-tmp", "pg.public.a"}),
        ({"include": ["orders-*"], "exclude": ["*-tmp"]}, {"orders-eu"}),
        ({"exclude": ["*-*", "pg.public.a"]}, {"orders", "pgxpublic.a"}),
        ({"include": []}, set()),
    ],
)
async def test_include_and_exclude(operator, topics, expected):
    names = ["orders", "orders-eu", "orders-tmp", "pg.public.a", "pgxpublic.a"]
    await operator.apply(catalog(), baseline(topics=topics), *map(stream, names))
    assert {name for name in names if operator.table(name)} == expected
    await operator.apply(policy("orders-tmp"))
    assert operator.table("orders-tmp") == "lake.data.orders_tmp"


@pytest.mark.parametrize("topics", [{}, {"topics": {"include": ["*"]}}])
async def test_internal_topics_get_no_table(operator, lake, topics):
    await operator.apply(baseline(**topics))
    await create(lake, INTERNAL | ORDINARY)
    assert await with_tables(lake) == ORDINARY.keys()
    assert await lake.rows("any_name") is None
    said = {s.name: s.notices for s in (await status_reader_of(lake.engine).overview()).streams}
    assert said["any-name"][0].message == "internal to Kafka Connect, so no table"


@pytest.mark.parametrize(
    "asking", [stream("any-name"), baseline(topics={"include": ["*", "any-name"]})]
)
async def test_an_internal_topic_that_is_asked_for_gets_a_table_which_goes_on(
    operator, lake, asking
):
    await operator.apply(baseline())
    await create(lake, {"any-name": INTERNAL["any-name"]})
    await operator.apply(asking)
    await lake.deliver()
    await operator.remove(asking)
    await operator.apply(baseline())
    await lake.deliver(PASSWORD, topic="any-name")
    assert await lake.column("__offset", table="any_name") == [0, 1]


async def test_a_changelog_under_a_cdc_baseline_is_compacted(operator, lake):
    await operator.apply(baseline(framework={"writeMode": "CDC"}))
    await create(lake, {"app-counts-changelog": (COMPACTED, record(b"1", b"k"))})
    await lake.deliver(record(b"2", b"k"), topic="app-counts-changelog")
    await maintenance_of(lake.engine).run()
    log_id = lake.stream("app-counts-changelog").log_ids[0]
    assert await read_all(lake.engine, log_id) == [(1, b"2")]

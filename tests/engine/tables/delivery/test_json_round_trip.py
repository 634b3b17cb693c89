"""Any JSON record can be put together again from a real table, however often that was retyped."""

import json

from tests.support import duck
from tests.support.harnesses.iceberg import metadata_location
from tests.support.reassembly import assert_restored, some_commits


async def check(lake, stores, topic, commits):
    await lake.declare(topic)
    for texts in commits:
        await lake.deliver(*(text.encode() for text in texts), topic=topic)
    scan = duck.iceberg_scan(metadata_location(stores, lake.namespace, topic))
    table = duck.shared().sql(f"FROM {scan} ORDER BY __offset").to_arrow_table()
    assert_restored([text for texts in commits for text in texts], table)
    await lake.drop(topic)
    return table


async def test_any_records_come_back(iceberg, embedded_stores):
    for number, commits in enumerate(some_commits()):
        await check(iceberg, embedded_stores, f"t{number}", commits)


async def test_records_come_back_after_their_columns_were_retyped(iceberg, embedded_stores):
    records = [
        [{"price": 10, "id": 2**53 + 1, "l": [1], "scores": {"user0": 1}}, {"price": "12"}],
        [{"price": 10.5, "id": 0.5, "l": [0.5, None], "scores": {"user0": "none"}}],
        [{"scores": {f"user{n}": n / 2 for n in range(1000)}, "later": True}],
    ]
    commits = [list(map(json.dumps, commit)) for commit in records]
    table = await check(iceberg, embedded_stores, "orders", commits)
    assert [str(table.schema.field(name).type) for name in ("price", "id", "scores")] == [
        "double",
        "decimal128(38, 18)",
        "map<string, double>",
    ]

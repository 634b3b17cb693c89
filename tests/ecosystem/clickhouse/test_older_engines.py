"""The two ClickHouse engines on either side of 26.3, which changed what FINAL shows."""

from unittest import mock

import pytest

from tests.support.clickhouse import ClickHouse, problem, sql_of
from tests.support.harnesses.clickhouse import harness_of
from tests.support.lake import UPSERT, Lake, record

pytestmark = pytest.mark.long


@pytest.fixture
def server(request):
    # These versions of chdb never finish a DROP ... SYNC, and the server is thrown away anyway.
    with ClickHouse(request.param) as started, mock.patch.object(started, "drop_databases"):
        yield started


@pytest.fixture
async def lake(server, embedded_engine, tmp_path):
    for described in harness_of(server):
        async with Lake.open(embedded_engine, described, tmp_path) as opened:
            yield opened


@pytest.mark.parametrize("server", ["26.1.0", "26.3.0"], indirect=True)
async def test_a_row_that_left_its_partition_is_not_found_there(lake, server):
    def partitioned_by(column):
        return UPSERT | {"table": {"partitionBy": [{"column": column, "transform": "IDENTITY"}]}}

    sql = sql_of(lake, server)
    await lake.declare(**partitioned_by("region"))
    await lake.deliver(*({"id": number, "region": "eu"} for number in (1, 2, 3)))
    if await sql("SELECT startsWith(version(), '26.1.')") == [[1]]:
        state, message = await problem(lake)
        assert (state, message.partition(":")[0]) == ("SUSPENDED", "table.partitionBy")
        await lake.set_policy(**partitioned_by("id"))
        await lake.deliver()
    await lake.deliver({"id": 1, "region": "us"}, record(None, b"2"))
    assert await sql("SELECT id FROM $db.orders FINAL WHERE region = 'eu'") == [[3]]
    assert await problem(lake) == ("RUNNING", "")

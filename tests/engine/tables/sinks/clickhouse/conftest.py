import pytest

from tests.support import clickhouse
from tests.support.harnesses.clickhouse import harness_of
from tests.support.lake import Lake


@pytest.fixture
def server():
    return clickhouse.shared()


@pytest.fixture
async def lake(server, embedded_engine, tmp_path):
    for described in harness_of(server):
        async with Lake.open(embedded_engine, described, tmp_path) as opened:
            yield opened


@pytest.fixture
def sql(lake, server):
    return clickhouse.sql_of(lake, server)

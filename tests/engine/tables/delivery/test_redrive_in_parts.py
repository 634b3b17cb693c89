"""Redrives on ClickHouse, where an insert lands one partition at a time, and maybe late."""

import contextlib
from unittest import mock

import pyarrow.compute as pc
import pytest

from lakestream.tables.sink import SinkUnavailable
from lakestream.tables.sinks.clickhouse.server import Server
from tests.engine.tables.delivery.test_redrive import (
    APPEND,
    CDC,
    DEAD,
    STRICT,
    ask,
    result,
    row,
    started,
)
from tests.support import clickhouse
from tests.support.harnesses.clickhouse import harness_of
from tests.support.lake import change

BY_ID = APPEND | {"table": {"partitionBy": [{"column": "id", "transform": "IDENTITY"}]}}


@pytest.fixture
def harness():
    yield from harness_of(clickhouse.shared())


@contextlib.contextmanager
def timing_out(landed):
    """The next insert stores only these rows. Gives the function that lets it run to its end."""
    insert, rest = Server.insert, []

    def partly(server, table, rows, **settings):
        rest.append(lambda: insert(server, table, rows, **settings))
        insert(server, table, rows.filter(landed), **settings)
        raise SinkUnavailable("timed out")

    with mock.patch.object(Server, "insert", partly):
        yield lambda: rest[0]()


async def test_an_append_that_ends_after_its_retry_doubles_and_hides_no_row(lake):
    await started(lake, BY_ID)
    await lake.deliver(row(1, DEAD), row(2, DEAD))
    await ask(lake, BY_ID)
    with timing_out(pc.field("id") == 1) as run_on:
        await lake.deliver()
    # One more letter, in the partition that the append has reached.
    await lake.set_policy(**BY_ID, **STRICT)
    with mock.patch("lakestream.tables.delivery.commit_loop.CommitLoop.redrive") as redrive:
        redrive.return_value = False
        await lake.deliver(row(1, DEAD))
    await lake.set_policy(**BY_ID)
    await lake.deliver()
    run_on()
    assert await result(lake) == (3, 0, 0)
    assert await lake.column("id") == [0, 1, 2, 1]


async def test_a_row_that_moved_leaves_its_former_key_though_only_the_new_one_landed(lake):
    policy, before = CDC | {"primaryKey": ["code"]}, {"id": 1, "code": "old", "v": 0}
    await lake.declare(**policy, **STRICT)
    await lake.deliver(change("c", after=before))
    await lake.deliver(change("u", before, {"id": 1, "code": "new", "v": DEAD}))
    await ask(lake, policy)
    with timing_out(pc.field("__row_deleted") == 0):
        await lake.deliver()
    await lake.deliver()
    assert await result(lake) == (1, 0, 0)
    assert await lake.column("id", "code") == [(1, "new")]

"""However a backlog is cut into blocks, its records come once each, in the order of a merge."""

import asyncio

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from lakestream.records.arrow import SCHEMA
from lakestream.tables.delivery.block_budget import BlockBudget
from lakestream.tables.prepare.block import read_block

# Each record is the gap before its offset, and its timestamp.
LOGS = st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), max_size=8), max_size=4)


def records_of(steps):
    offset, records = 0, []
    for gap, time in steps:
        records.append({"offset": offset + gap, "timestamp": time, "value": b"x" * 100})
        offset += gap + 1
    return records, offset + 1


def merged(logs):
    heads, order = [list(records) for records in logs], []
    while waiting := [(head[0]["timestamp"], p) for p, head in enumerate(heads) if head]:
        partition = min(waiting)[1]
        order.append((partition, heads[partition].pop(0)["offset"]))
    return order


async def blocks_of(logs, goal, **limits):
    async def read(log_id, start, end, max_bytes):
        inside = [record for record in logs[log_id] if start <= record["offset"] < end]
        following = inside[3]["offset"] if len(inside) > 3 else end
        return pa.Table.from_pylist(inside[:3], SCHEMA), following

    position, blocks = dict.fromkeys(goal, 0), []
    while position != goal:
        block = await read_block(read, range(len(logs)), position, goal, **limits)
        assert block.end != position
        blocks.append(block)
        position = block.end
    return blocks


@settings(max_examples=150)
@given(LOGS, st.sampled_from([1, 700, 1 << 20]), st.sampled_from([1, 3, 100]), st.booleans())
def test_blocks_give_every_record_once(steps, max_bytes, max_records, merge):
    logs = [records_of(log)[0] for log in steps]
    goal = {partition: records_of(log)[1] for partition, log in enumerate(steps)}
    limits = {"max_bytes": max_bytes, "max_records": max_records, "merged": merge}
    blocks = asyncio.run(blocks_of(logs, goal, **limits))
    seen = [(r["partition"], r["offset"]) for block in blocks for r in block.records.to_pylist()]
    assert all(len(block) <= max_records for block in blocks)
    if merge:
        assert seen == merged(logs)
    else:
        assert sorted(seen, key=lambda place: place[0]) == sorted(merged(logs))


def test_a_block_of_a_long_backlog_keeps_to_its_bytes():
    logs = [records_of([(0, 0)] * 500)[0]] * 4
    limits = {"max_bytes": 20_000, "max_records": 10**6, "merged": False}
    blocks = asyncio.run(blocks_of(logs, dict.fromkeys(range(4), 500), **limits))
    assert max(block.records.nbytes for block in blocks) < 25_000


def test_tables_that_hang_leave_the_others_a_share():
    budget = BlockBudget()
    with budget.share() as first, budget.share() as second:
        assert (first.size, second.size) == (48 << 20, 24 << 20)
        second.size = 100 << 20
        with budget.share() as third:
            assert third.size == 2 << 20
    with budget.share() as later:
        assert later.size == 48 << 20

"""However a backlog is cut into blocks, its records come once each, in the order of a merge."""

import asyncio
from types import SimpleNamespace

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from lakestream.records.arrow import SCHEMA
from lakestream.storage.read.scan import Scanned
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
    async def scan(wanted, max_bytes, from_each):
        """The least that a scan may give, which is a few records of each range."""
        rows, ends, most = [], [], 1 + max_bytes // 300
        for number, (log_id, start, end) in enumerate(wanted):
            inside = [record for record in logs[log_id] if start <= record["offset"] < end]
            count = most if from_each or not rows else 0
            ends.append(inside[count]["offset"] if len(inside) > count else end)
            rows += [{"range": number, **record} for record in inside[:count]]
        schema = SCHEMA.insert(0, pa.field("range", pa.int32()))
        return Scanned(pa.Table.from_pylist(rows, schema), ends, None)

    scanner = SimpleNamespace(scan=scan)
    position, blocks = dict.fromkeys(goal, 0), []
    while position != goal:
        block = await read_block(scanner, range(len(logs)), position, goal, **limits)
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


def test_tables_that_hang_leave_the_others_a_share():
    budget = BlockBudget()
    with budget.share() as first, budget.share() as second:
        assert (first.size, second.size) == (48 << 20, 24 << 20)
        second.size = 100 << 20
        with budget.share() as third:
            assert third.size == 2 << 20
    with budget.share() as later:
        assert later.size == 48 << 20

"""Spells transforms briefly, and looks for a value in all that a stream's tables hold."""

import asyncio

import msgspec

from lakestream.api.policy import MaterializationPolicy
from lakestream.api.streams import SchemaType, Stream, StreamSchema
from lakestream.tables.sample import effects_of
from tests.support.lake import T0, record


def transform(filter_=None, drop=None, /, **columns):
    drop = drop or columns.pop("drop", None)
    entries = [{"name": name, "expression": text} for name, text in columns.items()]
    return {"transform": {"filter": filter_, "columns": entries, "drop": drop}}


async def assert_nowhere(lake, text):
    held = [await lake.rows(), await lake.rows("orders_dlt"), await lake.status()]
    assert held[0] or held[1]
    assert text not in repr(held)


def effects(values, **policy):
    """What each value does to a new table of plain JSON."""
    stream = Stream("shop", "orders", schema=StreamSchema(SchemaType.JSON))
    records = [(0, record(value, at=T0)) for value in values]
    declared = msgspec.convert(policy, MaterializationPolicy)
    return asyncio.run(effects_of(records, stream, declared, None))


def results(expression, *values):
    """The expression's value for each record, or `bad: ` and the reason."""
    found = effects(values, **transform(out=expression))
    return [f"bad: {e.bad.partition(': ')[2]}" if e.bad else e.row.get("out") for e in found]

"""A bare value is read with the definition that was in force when it was appended."""

import io
import json

import fastavro
import pytest
from msgspec.structs import replace

from lakestream.api.streams import Framing, SchemaType, StreamSchema
from lakestream.tables.prepare.former_schemas import Decoders
from tests.support.decoding import accounted, column, outcomes, record, rescued_of


def avro(*names):
    fields = [{"name": name, "type": "long"} for name in names]
    return {"type": "record", "name": "Pair", "fields": fields}


def written(schema, **value):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, value)
    return out.getvalue()


def bare(definition):
    if isinstance(definition, dict):
        return StreamSchema(SchemaType.AVRO, json.dumps(definition), Framing.NONE)
    text = f'syntax = "proto3"; message Pair {{ {definition} }}'
    return StreamSchema(SchemaType.PROTOBUF, text, Framing.NONE)


async def rebuilt(lake, *names):
    await lake.set_policy(rebuildToken="again")
    await lake.deliver()
    return await lake.column(*names)


async def test_swapped_fields_keep_their_values_in_a_rebuild_too(iceberg):
    ab, ba = avro("a", "b"), avro("b", "a")
    await iceberg.declare(partitions=2, schema=bare(ab))
    await iceberg.produce(written(ab, a=1, b=2))
    await iceberg.produce(written(ab, a=7, b=8), partition=1)
    await iceberg.update(schema=bare(ba), partitions=3)
    await iceberg.produce(written(ba, a=3, b=4))
    await iceberg.produce(written(ba, a=9, b=10), partition=2)
    await iceberg.update(schema=StreamSchema(SchemaType.JSON))
    await iceberg.deliver({"a": 5, "b": 6})
    rows = [(1, 2), (3, 4), (5, 6), (7, 8), (9, 10)]
    assert await iceberg.column("a", "b") == rows
    assert await rebuilt(iceberg, "a", "b") == rows


async def test_producers_may_change_before_the_definition(iceberg):
    ab, abc = avro("a", "b"), avro("a", "b", "c")
    await iceberg.declare(schema=bare(ab), framework={"errorHandling": {"mode": "SUSPEND"}})
    await iceberg.deliver(written(ab, a=1, b=2), written(abc, a=3, b=4, c=5), written(ab, a=6, b=7))
    assert (await iceberg.status()).state == "SUSPENDED"
    await iceberg.update(schema=bare(abc))
    await iceberg.deliver()
    assert await iceberg.column("a", "c") == [(1, None), (3, 5), (6, None)]


@pytest.mark.parametrize(
    ("edited", "row"),
    [
        ("int64 b = 1; int64 a = 2; int64 c = 3;", {"a": 1, "b": 2}),
        ("int64 a = 1; int64 b = 2; int64 c = 3;", {"a": 1, "b": 2, "c": 3}),
    ],
    ids=["renumbered", "only added to"],
)
async def test_a_protobuf_definition(iceberg, edited, row):
    await iceberg.declare(schema=bare("int64 a = 1; int64 b = 2;"))
    await iceberg.produce(bytes.fromhex("080110021803"))
    await iceberg.update(schema=bare(edited))
    await iceberg.deliver()
    [found] = await iceberg.rows()
    assert {name: value for name, value in found.items() if name in "abc"} == row


async def test_a_later_definition_reads_a_value_only_if_it_fits_better(iceberg):
    await iceberg.declare(schema=bare(record(a="int", b="int")))
    values = [written(avro("a", "b"), a=a, b=b) for a, b in [(1, 2), (2**40, 2), (1, 2**40)]]
    await iceberg.produce(*values)
    await iceberg.update(schema=bare(record(a="long", b="int")))
    decoder = await Decoders(None, iceberg.stream(), False).of({0: 0}, {0: 3})
    decoded = accounted(await decoder.values(column([*values, b""])), 4)
    assert outcomes(decoded)[:3] == [{"a": 1, "b": 2}, {"a": 2**40, "b": 2}, {"a": 1, "b": None}]
    assert [rescued_of(run) for run in decoded.runs] == [[None, {"b": 2**40}], [None]]


async def test_only_definitions_that_stored_records_need_are_kept(iceberg):
    first, second, third = (bare(avro(name)) for name in "abc")
    await iceberg.declare(schema=first)
    await iceberg.produce(b"\x02")
    for schema in (second, third):
        await iceberg.update(schema=schema)
    assert [former.schema for former in iceberg.stream().former_schemas] == [first]
    await iceberg.engine.logs.trim(iceberg.stream().log_ids[0], 1)
    await iceberg.update(schema=second)
    assert iceberg.stream().former_schemas == ()


async def test_json_from_before_a_bare_definition_stays_json(iceberg):
    await iceberg.declare()
    await iceberg.produce({"a": 1, "b": 2})
    await iceberg.update(schema=bare(avro("a", "b")))
    await iceberg.deliver(written(avro("a", "b"), a=3, b=4))
    assert await iceberg.column("a", "b") == [(1, 2), (3, 4)]


async def test_values_from_before_the_first_definition_are_read_with_it(iceberg):
    await iceberg.declare(schema="REGISTRY")
    await iceberg.deliver(written(avro("a", "b"), a=1, b=2))
    schema = bare(avro("a", "b"))
    await iceberg.register("AVRO", schema.definition)
    await iceberg.update(schema=schema)
    assert await rebuilt(iceberg, "a", "b") == [(1, 2)]


async def test_a_retroactive_definition_corrects_a_wrong_one(iceberg):
    ab, ba = avro("a", "b"), avro("b", "a")
    await iceberg.declare(schema=bare(ba))
    await iceberg.deliver(written(ab, a=1, b=2))
    await iceberg.update(schema=replace(bare(ab), retroactive=True))
    await iceberg.produce(written(ab, a=3, b=4))
    await iceberg.update(schema=bare(ba))
    await iceberg.produce(written(ba, a=5, b=6))
    assert await rebuilt(iceberg, "a", "b") == [(1, 2), (3, 4), (5, 6)]

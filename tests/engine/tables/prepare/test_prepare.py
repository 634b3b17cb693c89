"""Whatever the JSON, each record becomes a row that says the same, a deletion or a bad record."""

import asyncio
import json
from unittest import mock

import msgspec
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from lakestream.api.capabilities import BUILT_IN, EVOLUTION
from lakestream.api.policy import MaterializationPolicy
from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.records.arrow import SCHEMA
from lakestream.schemas.decoder import StreamDecoder
from lakestream.tables.prepare import last_per_key, prepare
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.placeholders import UNCHANGED
from lakestream.tables.sink import TableUnusable
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from lakestream.tables.toolkit.cast import cast_to_schema
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.settings import effective_policy

SINK = IcebergSink.__new__(IcebergSink)  # Only its rules for types and names are used.
NAMES = st.sampled_from(["id", "a", "b", "a.b"])
SCALARS = st.sampled_from([None, 1, 2, 0.5, 2**60 + 1, True, "x", UNCHANGED.decode()])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner), max_leaves=4
)
ROWS = st.dictionaries(NAMES, VALUES)
EVENTS = st.fixed_dictionaries(
    {"op": st.sampled_from(["c", "u", "d", "t", 1])},
    optional={"before": ROWS | SCALARS, "after": ROWS | SCALARS, "id": SCALARS},
)
SWITCHES = st.dictionaries(st.sampled_from([s for s in EVOLUTION if EVOLUTION[s]]), st.booleans())
KEYED = st.sampled_from(
    [
        {"primaryKey": ["id"], "framework": {"writeMode": "UPSERT"}},
        {"primaryKey": ["__key", "id"], "framework": {"writeMode": "UPSERT"}},
        {"primaryKey": ["id"], "framework": {"writeMode": "CDC", "cdc": {"format": "FLAT"}}},
        {"primaryKey": ["__key"], "framework": {"writeMode": "CDC"}},
        {"framework": {"writeMode": "CDC"}},
    ]
)


def blocks(values, keys):
    return st.lists(st.lists(st.tuples(keys, values), max_size=5), min_size=1, max_size=3)


def prepared_blocks(policy, stream):
    effective = effective_policy(
        msgspec.convert(policy, MaterializationPolicy), BUILT_IN["ICEBERG"]
    )
    schema, table = StreamSchema(SchemaType.JSON), None
    decoder = StreamDecoder(
        None, topic="t", namespace="n", schema=schema, envelope=effective.debezium
    )
    for pairs in stream:
        texts = [[None if part is None else json.dumps(part) for part in pair] for pair in pairs]
        rows = [
            {"offset": n, "timestamp": 0, "key": k, "value": v} for n, (k, v) in enumerate(texts)
        ]
        records = pa.Table.from_pylist(rows, SCHEMA.append(pa.field("partition", pa.int32())))
        records = records.set_column(
            len(SCHEMA), "partition", pa.repeat(pa.scalar(0, "int32"), len(rows))
        )
        block = Block(records, {0: 0}, {0: len(rows)})
        with mock.patch.object(prepare, "SLICE", 3):
            preparing = prepare.prepare(
                block, decoder, table, Lineage(), effective, SINK, may_cut=True
            )
            prepared = asyncio.run(preparing)
        cast_to_schema(prepared.writes.rows, prepared.schema, SINK).validate(full=True)
        if table is not None or len(prepared.writes.positions):
            table = prepared.schema
        yield pairs, prepared


def said(value):
    """Without what has no value in it: a column waits for a type."""
    if isinstance(value, dict):
        return {k: said(v) for k, v in value.items() if said(v) is not None} or None
    if isinstance(value, list):
        items = [said(item) for item in value]
        return items if any(item is not None for item in items) else None
    return ("boolean", value) if isinstance(value, bool) else value


@settings(max_examples=150)
@given(blocks(st.none() | ROWS, st.none()), SWITCHES)
def test_an_appended_record_is_stored_exactly_or_is_bad(stream, switches):
    for pairs, prepared in prepared_blocks({"evolution": switches}, stream):
        rows = prepared.writes.rows.to_pylist()
        assert sorted([*(row["__offset"] for row in rows), *prepared.bad]) == list(
            range(len(pairs))
        )
        for row in rows:
            fields = {name: value for name, value in row.items() if not name.startswith("__")}
            assert said(fields) == said(pairs[row["__offset"]][1])


@settings(max_examples=200)
@given(blocks(st.none() | ROWS | EVENTS, SCALARS | ROWS), KEYED)
def test_no_keyed_record_stalls_the_table_without_saying_why(stream, policy):
    try:
        for _, prepared in prepared_blocks(policy, stream):
            assert not set(prepared.writes.positions.tolist()) & set(prepared.bad)
            if prepared.key and prepared.deletes:
                empty = prepared.schema.empty_table()
                last_per_key.keep_unchanged(
                    prepared.writes, prepared.deletes, prepared.key, lambda _, none=empty: none
                )
                for part in last_per_key.last_changes(
                    prepared.writes, prepared.deletes, prepared.key
                ):
                    assert part is None or not any(part[name].null_count for name in prepared.key)
    except TableUnusable as error:
        assert str(error).startswith("primaryKey: ")

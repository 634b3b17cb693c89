"""Whatever the JSON, each record becomes a row that gives it back, a deletion or a bad record."""

import asyncio
import json
from decimal import Decimal
from itertools import repeat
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
from lakestream.tables.delivery import rewrite
from lakestream.tables.prepare import last_per_key, prepare
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.placeholders import UNCHANGED
from lakestream.tables.sink import TableUnusable
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from lakestream.tables.toolkit.cast import cast_to_schema
from lakestream.tables.toolkit.claim import Claim, read_claim
from lakestream.tables.toolkit.settings import effective_policy
from tests.support.reassembly import is_same, reassembled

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
TYPES = ["boolean", "int", "double", "decimal(5,1)", "string", "binary", "date", "json"]
HINTS = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["a", "a.a", "a.b"]),
        "type": st.builds(
            str.format,
            st.sampled_from(["{}", "list<{}>", "map<string,{}>", "list<map<string,{}>>"]),
            st.sampled_from(TYPES),
        ),
    }
)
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


class MemoryTable:
    """As much of a `ClaimedTable` as a rewrite needs, with the rows that were written to it."""

    def __init__(self):
        self.rows, self.loaded = None, self
        self.claim = Claim("c", "n", "t", "g", "s")

    @property
    def schema(self):
        return None if self.rows is None else self.rows.schema

    def scan(self, names):
        yield self.rows.select(list(names))

    def rewrite(self, change, seconds):
        self.rows, self.claim = change.convert(self.rows), read_claim(change.claim)

    def retype(self, wanted, policy):
        if plan := rewrite.plan(wanted, self, policy, SINK):
            rewrite.advance(plan, self, policy, SINK, 0)
        else:
            self.claim = msgspec.structs.replace(self.claim, lineage=wanted.lineage)

    def append(self, prepared):
        if self.rows is not None or len(prepared.writes.positions):
            old = [] if self.rows is None else [cast_to_schema(self.rows, prepared.schema, SINK)]
            self.rows = pa.concat_tables([*old, prepared.writes.rows])
            self.claim = msgspec.structs.replace(self.claim, lineage=prepared.lineage)


def prepared_blocks(policies, stream, table):
    """Writes each block under its policy, after the rewrites that it asks for."""
    for pairs, policy in zip(stream, policies, strict=False):
        effective = effective_policy(
            msgspec.convert(policy, MaterializationPolicy), BUILT_IN["ICEBERG"]
        )
        schema = StreamSchema(SchemaType.JSON)
        decoder = StreamDecoder(
            None, topic="t", namespace="n", schema=schema, envelope=effective.debezium
        )
        texts = [[None if part is None else json.dumps(part) for part in pair] for pair in pairs]
        rows = [
            {"offset": n, "timestamp": 0, "key": k, "value": v} for n, (k, v) in enumerate(texts)
        ]
        records = pa.Table.from_pylist(rows, SCHEMA.append(pa.field("partition", pa.int32())))
        records = records.set_column(
            len(SCHEMA), "partition", pa.repeat(pa.scalar(0, "int32"), len(rows))
        )
        block = Block(records, {0: 0}, {0: len(rows)})
        for _ in range(4):
            lineage = table.claim.lineage
            with mock.patch.object(prepare, "SLICE", 3):
                preparing = prepare.prepare(
                    block, decoder, table.schema, lineage, effective, SINK, may_cut=True
                )
                prepared = asyncio.run(preparing)
            if not prepared.retyping:
                break
            table.retype(prepared.retyping, effective)
        assert not prepared.retyping, "the table is rewritten again and again"
        cast_to_schema(prepared.writes.rows, prepared.schema, SINK).validate(full=True)
        table.append(prepared)
        yield pairs, prepared


def without_empties(value):
    """Without what has no value in it: with no rescue, that waits for a column of some type."""
    if isinstance(value, dict):
        return {
            k: kept for k, v in value.items() if (kept := without_empties(v)) is not None
        } or None
    if isinstance(value, list):
        items = list(map(without_empties, value))
        return items if any(item is not None for item in items) else None
    return value


@settings(max_examples=150)
@given(blocks(st.none() | ROWS, st.none()), SWITCHES, st.booleans())
def test_an_appended_record_is_a_row_that_gives_it_back(stream, switches, rescue):
    """Only without rescue may it be bad. The rows of earlier blocks survive every retyping."""
    table, sent = MemoryTable(), []
    policy = {"evolution": switches | {"rescue": rescue}}
    for pairs, prepared in prepared_blocks(repeat(policy), stream, table):
        offsets = prepared.writes.rows["__offset"].to_pylist()
        assert sorted([*offsets, *prepared.bad]) == list(range(len(pairs)))
        assert not (rescue and prepared.bad)
        sent += (json.loads(json.dumps(pairs[n][1] or {}), parse_float=Decimal) for n in offsets)
    if sent:
        rows = table.rows
        if "__rescued" not in rows.column_names:
            rows = rows.append_column("__rescued", pa.nulls(len(rows)))
        for pair in zip(sent, reassembled(rows), strict=True):
            assert is_same(*(pair if rescue else map(without_empties, pair))), pair


@settings(max_examples=60)
@given(blocks(ROWS, st.none()), st.lists(HINTS, min_size=3, max_size=3))
def test_any_hints_are_reached_and_make_no_record_bad(stream, hints):
    table, policies = MemoryTable(), ({"columns": [hint]} for hint in hints)
    for pairs, prepared in prepared_blocks(policies, stream, table):
        assert (len(prepared.writes.rows), prepared.bad) == (len(pairs), {})


@settings(max_examples=200)
@given(blocks(st.none() | ROWS | EVENTS, SCALARS | ROWS), KEYED)
def test_no_keyed_record_stalls_the_table_without_saying_why(stream, policy):
    try:
        for _, prepared in prepared_blocks(repeat(policy), stream, MemoryTable()):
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

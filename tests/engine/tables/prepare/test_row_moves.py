"""Random statements on a source table, in any partitions and commits, leave an equal table."""

import asyncio
import itertools
import json

import msgspec
import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lakestream.api.capabilities import BUILT_IN
from lakestream.api.policy import MaterializationPolicy
from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.records.arrow import SCHEMA
from lakestream.schemas.decoder import StreamDecoder
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.prepare import prepare
from lakestream.tables.prepare.row_moves import follow
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from lakestream.tables.state import RecordKeys
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.settings import effective_policy
from tests.support.debezium import SourceTable
from tests.support.lake import change, record

SINK = IcebergSink.__new__(IcebergSink)  # Only its rules for types and names are used.
KEYS_WITH_ID = st.sampled_from([["id"], ["tenant", "id"], ["__key"]])
KEYS = KEYS_WITH_ID | st.just(["tenant"])
# Shrinking a failure takes many minutes.
few = settings(max_examples=30, phases=[Phase.generate])


def table_after(blocks, key, lookups=None):
    policy = {"primaryKey": key, "framework": {"writeMode": "CDC"}}
    effective = effective_policy(
        msgspec.convert(policy, MaterializationPolicy), BUILT_IN["ICEBERG"]
    )
    plain = StreamSchema(SchemaType.JSON)
    decoder = StreamDecoder(None, topic="t", namespace="n", schema=plain, envelope=True)
    rows, schema, known = {}, None, RecordKeys()
    for records in filter(None, blocks):
        parts = [
            {"offset": n, "timestamp": 0, "key": r.key, "value": r.value, "headers": r.headers}
            for n, r in enumerate(records)
        ]
        table = pa.Table.from_pylist(parts, SCHEMA)
        table = table.append_column("partition", pa.repeat(pa.scalar(0, "int32"), len(parts)))
        block = Block(table, {0: 0}, {0: len(parts)})
        prepared = asyncio.run(
            prepare(
                block, decoder, schema, Lineage(), effective, SINK, may_cut=True, record_keys=known
            )
        )
        assert not prepared.bad
        schema, known = prepared.schema, prepared.record_keys

        def lookup(keys, schema=schema, rows=rows):
            asked = keys.to_pylist()
            if lookups is not None:
                lookups.append(asked)
            found = [r for r in rows.values() if {n: r[n] for n in keys.column_names} in asked]
            return pa.Table.from_pylist(found, schema)

        written, deleted = (
            {tuple(row[n] for n in key): row for row in (part.to_pylist() if part else ())}
            for part in follow(prepared, lookup, SINK)
        )
        assert not written.keys() & deleted.keys()
        rows = {k: row for k, row in rows.items() if k not in deleted} | written
    return sorted((row["id"], row["tenant"], row["notes"]) for row in rows.values())


@st.composite
def histories(draw, reuse=True, moves=99):
    """A first block, the records after it, and the source's rows at the end."""
    source, fresh = SourceTable(draw(st.sampled_from([0, 5]))), itertools.count(10)
    first, records, moved = source.insert(1, 9, "first"), [], {}
    for _ in range(draw(st.integers(1, 8))):
        free = [n for n in range(4) if n not in source.rows] if reuse else []
        new = draw(st.sampled_from(free)) if free else next(fresh)
        statement = draw(st.sampled_from(["move", "move", "insert", "update", "update", "delete"]))
        if statement == "insert" or not source.rows:
            records += source.insert(new, next(fresh), f"n{next(fresh)}")
            continue
        old = draw(st.sampled_from(sorted(source.rows)))
        if statement == "delete":
            records += source.delete(old)
            continue
        values = {"tenant": next(fresh), "notes": f"n{next(fresh)}"}
        changes = {name: values[name] for name in draw(st.sets(st.sampled_from(sorted(values))))}
        if statement == "move" and moved.get(old, 0) < moves:
            changes["id"], moved[new] = new, moved.get(old, 0) + 1
        records += source.update(old, **changes)
    return first, records, sorted(tuple(row.values()) for row in source.rows.values())


def interleaved(data, records):
    """As if each key had a partition of its own."""
    order = data.draw(st.permutations([json.loads(r.key)["id"] for r in records]))
    logs = {}
    for id_ in order:
        logs.setdefault(id_, iter([r for r in records if json.loads(r.key)["id"] == id_]))
    return [next(logs[id_]) for id_ in order]


def cut(data, records, most=4):
    ends = sorted(data.draw(st.sets(st.integers(0, len(records)), max_size=most)))
    return [records[start:end] for start, end in itertools.pairwise([0, *ends, len(records)])]


@few
@given(histories(), KEYS, st.data())
def test_one_partition_in_any_commits(history, key, data):
    first, records, expected = history
    assert table_after([first, *cut(data, records)], key) == expected


@few
@given(histories(), KEYS, st.data())
def test_one_commit_in_any_order_of_partitions(history, key, data):
    first, records, expected = history
    assert table_after([first, interleaved(data, records)], key) == expected


@few
@given(histories(reuse=False, moves=1), KEYS_WITH_ID, st.data())
def test_one_change_of_key_in_any_order_over_two_commits(history, key, data):
    first, records, expected = history
    assert table_after([first, *cut(data, interleaved(data, records), 1)], key) == expected


@few
@given(histories(), KEYS_WITH_ID, st.data())
def test_no_order_and_no_commits_add_or_lose_a_row(history, key, data):
    first, records, expected = history
    found = table_after([first, *cut(data, interleaved(data, records))], key)
    assert [row[:2] for row in found] == [row[:2] for row in expected]


def by_tenant(op, id_, tenant=7, header=None):
    """As with `message.key.columns: tenant` and REPLICA IDENTITY FULL."""
    row = {"id": id_, "tenant": tenant, "notes": f"n{id_}"}
    event = {"op": op, "before": None if op == "c" else row, "after": None if op == "d" else row}
    headers = [(f"__debezium.{header[0]}", b'{"tenant":%d}' % header[1])] if header else []
    return record(event, {"tenant": tenant}, headers=headers)


# The commits after one that inserts row 1 for tenant 7, and the ids that tenant then has.
SIBLINGS = {
    "a delete is sent again": ([[("c", 2)], [("d", 2)], [("d", 2)]], [1]),
    "twice in one commit": ([[("c", 2)], [("d", 2), ("d", 2)]], [1]),
    "an unknown row is deleted": ([[("d", 2)]], [1]),
    "an unknown row 0 is deleted": ([[("c", 2)], [("d", 0)]], [1, 2]),
    "an unknown row is updated": ([[("u", 2)]], [1, 2]),
    "a row comes from another tenant": (
        [[("c", 2, 8)], [("d", 2, 8, ("newkey", 7))], [("c", 2, 7, ("oldkey", 8))]],
        [1, 2],
    ),
}


@pytest.mark.parametrize("key", [["id"], ["tenant", "id"]], ids="+".join)
@pytest.mark.parametrize("case", SIBLINGS)
def test_a_row_outlives_the_events_of_others_with_its_record_key(case, key):
    commits, ids = SIBLINGS[case]
    blocks = [[by_tenant(*event) for event in commit] for commit in [[("c", 1)], *commits]]
    assert table_after(blocks, key) == [(n, 7, f"n{n}") for n in ids]


@pytest.mark.parametrize("op", ["d", "u"])
def test_an_unknown_row_with_a_null_is_not_taken_for_its_sibling(op):
    row = {"id": 1, "tenant": 7, "notes": "a", "state": "paid", "at": 1, "tags": ["x"]}
    other = row | {"id": 2, "notes": None}
    after = other | {"id": 3} if op == "u" else None
    events = [change("c", None, row, {"tenant": 7}), change(op, other, after, {"tenant": 7})]
    assert (1, 7, "a") in table_after([events[:1], events[1:]], ["id"])


@pytest.mark.parametrize(
    ("tenant", "others"),
    [
        (0, {"notes": "default", "state": "new"}),
        (5, {"notes": "", "state": "new"}),
        (5, {"notes": None, "state": "new"}),
    ],
)
def test_the_defaults_of_other_columns_do_not_hide_a_deleted_row(tenant, others):
    inserted = change("c", after={"id": 1, "tenant": 7, "notes": "a", "state": "paid"})
    deleted = change("d", before={"id": 1, "tenant": tenant, **others})
    assert table_after([[inserted], [deleted]], ["tenant", "id"]) == []


def test_an_update_that_shows_its_key_unchanged_reads_nothing_from_the_table():
    row, lookups = {"id": 1, "tenant": 7, "notes": "a"}, []
    blocks = [[change("c", after=row)], [change("u", row, row | {"notes": "b"})]]
    assert (table_after(blocks, ["tenant", "id"], lookups), lookups) == ([(1, 7, "b")], [])

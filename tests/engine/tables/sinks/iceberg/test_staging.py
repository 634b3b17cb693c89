"""What is particular to Iceberg in a rewrite: field ids, old snapshots and staged files."""

from datetime import time
from pathlib import Path

import pyarrow as pa
import pytest
from pyiceberg.transforms import BucketTransform

from lakestream.tables.sink import TableUnusable
from tests.support.commits import SOURCE, commit, orders
from tests.support.iceberg_tables import DAY_MS
from tests.support.rewrites import as_text, finish, rewrite_of


def filled(lake):
    table = lake.create()
    for n in range(3):
        commit(table, orders([n]))
    return table


def test_a_retyped_field_has_a_new_id_and_old_snapshots_keep_theirs(lake):
    table = filled(lake)
    before = lake.theirs()
    finish(table, rewrite_of(table, id=as_text("id")))
    after = lake.theirs()
    assert [field.field_id for field in after.schema().fields] == [6, 2, 3, 4, 5]
    assert lake.values_of("id") == [("0",), ("1",), ("2",)]
    old = after.scan(snapshot_id=before.current_snapshot().snapshot_id).to_arrow()
    assert sorted(old["id"].to_pylist()) == [0, 1, 2]


def test_the_spec_of_an_adopted_table_follows_its_column(lake):
    lake.create()
    with lake.theirs().update_spec() as spec:
        spec.add_field("id", BucketTransform(4), "bucket")
    table = lake.load()
    commit(table, orders(range(9)))
    with pytest.raises(TableUnusable, match=r"table.partitionBy: .* bucket\[4\] .* 'id'"):
        table.rewrite(rewrite_of(table, id=(pa.bool_(), lambda row: True)), 60)
    finish(table, rewrite_of(table, id=as_text("id")))
    (field,) = lake.theirs().spec().fields
    assert (field.source_id, field.transform) == (6, BucketTransform(4))
    assert lake.theirs().scan("id = '7'").to_arrow()["__offset"].to_pylist() == [7]


def test_a_rollback_past_a_rewrite_is_found(lake):
    table = filled(lake)
    before = lake.snapshot_ids()[-1]
    finish(table, rewrite_of(table, note=(pa.binary(), lambda row: b"n")))
    lake.theirs().manage_snapshots().rollback_to_snapshot(before).commit()
    with pytest.raises(TableUnusable, match="rolled back"):
        lake.load().offsets(SOURCE, 1)


def test_the_files_of_an_abandoned_rewrite_are_removed(lake, clock):
    table = filled(lake)
    rewrite = rewrite_of(table, id=as_text("id"))
    assert not table.rewrite(rewrite, 0)
    lake.restarted().load().upkeep()
    assert lake.on_disk() > lake.referenced()
    clock.ahead_ms = DAY_MS // 2
    lake.restarted().load().upkeep()
    assert lake.on_disk() == lake.referenced()
    assert "lakestream.rewrite" not in lake.theirs().properties
    finish(lake.load(), rewrite)
    assert lake.values_of("id") == [("0",), ("1",), ("2",)]


@pytest.mark.parametrize("suffix", [".parquet", ".avro"])
def test_staged_files_that_another_engine_removed_are_written_again(lake, suffix):
    table = filled(lake)
    rewrite = rewrite_of(table, id=as_text("id"))
    assert not table.rewrite(rewrite, 0)
    for location in lake.on_disk() - lake.referenced():
        if location.endswith(suffix):
            Path(location.removeprefix("file://")).unlink()
    finish(lake.load(), rewrite)
    assert lake.values_of("id") == [("0",), ("1",), ("2",)]


def test_a_time_is_text_unless_a_hint_or_the_table_has_that_type(lake):
    kind = pa.time64("us")
    assert (lake.sink.stored_type(kind), lake.sink.hinted_type(kind)) == (pa.string(), kind)
    table = filled(lake)
    finish(table, rewrite_of(table, note=(kind, lambda row: time(row["id"]))))
    assert lake.load().schema.field("note").type == kind
    assert lake.values_of("note") == [(time(0),), (time(1),), (time(2),)]

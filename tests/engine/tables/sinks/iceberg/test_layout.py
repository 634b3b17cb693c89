"""How a policy's layout becomes an Iceberg table's partitions, sort order and properties."""

import math
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakestream.api.policy import Compression, PartitionField, SortDirection, SortField, Transform
from lakestream.tables.sink import TableUnusable
from lakestream.tables.sinks.iceberg import partitions
from tests.support.commits import commit, orders, schema_of


def parquet(file):
    return pq.ParquetFile(file.file_path.removeprefix("file://"))


def newest_file(lake, before):
    (file,) = set(lake.data_files()) - set(before)
    return file


def by(column, transform=Transform.IDENTITY, parameter=None):
    return (PartitionField(column=column, transform=transform, parameter=parameter),)


def sorted_by(column, direction=SortDirection.ASC, nulls_first=False):
    return (SortField(column=column, direction=direction, nulls_first=nulls_first),)


def test_compression_follows_the_policy_and_returns_to_the_default(lake):
    lake.create()
    for codec in [*Compression, None]:
        before = lake.data_files()
        commit(lake.arranged(compression=codec), orders([1]))
        stored = parquet(newest_file(lake, before)).metadata.row_group(0).column(0).compression
        assert stored.removesuffix("_RAW") == (codec or "ZSTD")
    assert len(lake.values_of("id")) == 6


def test_files_end_near_the_target_size(lake):
    chance, target = random.Random(1), 100_000
    notes = [chance.randbytes(30).hex() for _ in range(20_000)]
    commit(lake.create(target_file_size_bytes=target), {"id": range(20_000), "note": notes})

    *full, _ = sorted((file.file_size_in_bytes for file in lake.data_files()), reverse=True)
    assert len(full) > 4
    assert all(0.75 * target < size < 1.25 * target for size in full)
    assert [row["note"] for row in lake.query()] == notes


def test_partitioning_changes_on_a_live_table(lake):
    commit(lake.create(key=("id",)), orders(range(8)))
    for spec in (by("id", Transform.BUCKET, "2"), by("note"), (), by("id", Transform.BUCKET, "2")):
        before = set(lake.data_files())
        commit(lake.arranged(key=("id",), partition_by=spec), orders([0, 1, 2, 3], str(len(spec))))
        written = set(lake.data_files()) - before
        assert {len(file.partition) for file in written} == {len(spec)}
        assert [n for (n,) in lake.values_of("id")] == [4, 5, 6, 7, 0, 1, 2, 3]
    assert len(lake.theirs().specs()) == 3
    assert lake.query("id", "WHERE id = 3") == [{"id": 3}]

    lake.arranged(key=("id",), partition_by=spec).upkeep()
    assert {file.spec_id for file in lake.data_files()} == {lake.theirs().spec().spec_id}
    assert [n for (n,) in lake.values_of("id")] == [4, 5, 6, 7, 0, 1, 2, 3]


def test_sort_order_changes_on_a_live_table(lake):
    lake.create(schema_of(("at", pa.struct([("x", pa.float64())]))))
    rows = [{"at": {"x": x}} for x in (2.0, None, math.nan, -1.0)]
    for order, expected in [
        (sorted_by("at.x"), "[-1.0, 2.0, nan, None]"),
        (sorted_by("at.x", SortDirection.DESC, nulls_first=True), "[None, nan, 2.0, -1.0]"),
        (sorted_by("at.x", SortDirection.DESC), "[nan, 2.0, -1.0, None]"),
        ((), "[2.0, None, nan, -1.0]"),
    ]:
        before = lake.data_files()
        commit(lake.arranged(sort_by=order), rows)
        file = newest_file(lake, before)
        assert str([at["x"] for at in parquet(file).read()["at"].to_pylist()]) == expected
        assert len(lake.theirs().sort_order().fields) == len(order)
        assert (file.sort_order_id or 0) == lake.theirs().sort_order().order_id


def test_catalog_properties_are_kept_in_step(lake):
    lake.restarted({"team": "a", "write.parquet.row-group-limit": "2"})
    commit(lake.create(), orders(range(5)))
    assert parquet(lake.data_files()[0]).num_row_groups == 3
    with lake.theirs().transaction() as edit:
        edit.set_properties(comment="theirs")

    lake.restarted({"team": "b", "write.parquet.compression-codec": "gzip"})
    lake.arranged(compression=Compression.SNAPPY)
    properties = lake.theirs().properties
    assert (properties["team"], properties["comment"]) == ("b", "theirs")
    assert properties["write.parquet.compression-codec"] == "snappy"
    assert "write.parquet.row-group-limit" not in properties

    settled = lake.theirs().metadata_location
    lake.arranged(compression=Compression.SNAPPY)
    assert lake.theirs().metadata_location == settled

    lake.restarted({"write.target-file-size-bytes": "1Gi"})
    with pytest.raises(TableUnusable, match="target-file-size-bytes must be a whole number"):
        lake.arranged()


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"partition_by": by("missing")}, "table.partitionBy names 'missing'"),
        ({"partition_by": by("note", Transform.DAY)}, "DAY does not apply to column 'note'"),
        ({"sort_by": sorted_by("missing")}, "table.sortBy names 'missing'"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_by_name(lake, layout, message):
    with pytest.raises(TableUnusable, match=message):
        lake.create(**layout)
    lake.create()
    with pytest.raises(TableUnusable, match=message):
        lake.arranged(**layout)


def test_too_many_partitions_are_refused_before_any_file_is_written(lake):
    table = lake.create(partition_by=by("id"))
    with pytest.raises(TableUnusable, match=r"table\.partitionBy spreads"):
        commit(table, {"id": range(partitions.MAX_PARTITIONS_PER_COMMIT + 1)})
    assert lake.on_disk() == lake.referenced()

"""What maintenance deletes from a Delta table, and what it must leave."""

import deltalake
import pyarrow as pa
import pytest

from lakestream.tables.sink import CommitConflict, Layout, TableUnusable
from tests.support.commits import ORDERS, commit, orders
from tests.support.delta import DeltaFolder, by

DAY_MS = 86_400_000
FILES, LOG = "delta.deletedFileRetentionDuration", "delta.logRetentionDuration"


@pytest.fixture
def lake(tmp_path):
    return DeltaFolder(tmp_path)


def with_history(lake, table):
    """Three commits of rows, a checkpoint, and a data file that no commit names."""
    for number in range(3):
        commit(table, orders([number]))
    lake.theirs().create_checkpoint()
    (lake.folder / "part-stray.parquet").write_bytes(b"")


def kept_after(lake, days, **layout):
    """Whether the unused file and the log's first entries outlive maintenance at this age."""
    lake.age(days)
    lake.restarted().load(**layout).upkeep()
    return (lake.folder / "part-stray.parquet").exists(), lake.entry(1).exists()


def adopted(lake, properties):
    deltalake.DeltaTable.create(lake.folder, ORDERS, configuration=properties)
    table = lake.load()
    table.set_claim("ours")
    return table


@pytest.mark.parametrize("origin", ["new", "release 0.1.0", "withdrawn", "adopted"])
def test_with_nothing_declared_files_stay_a_week_and_the_log_thirty_days(lake, origin):
    if origin == "adopted":
        table = adopted(lake, {})
    else:
        table = lake.create(snapshot_retention_ms=0 if origin == "withdrawn" else None)
    if origin == "release 0.1.0":
        table.set_properties(dict.fromkeys((FILES, LOG), "interval 86400000 milliseconds"))
    with_history(lake, table)
    assert kept_after(lake, 6.9) == (True, True)
    assert kept_after(lake, 29.9) == (False, True)
    assert kept_after(lake, 30.1) == (False, False)
    assert lake.ids() == [0, 1, 2]


def test_an_old_file_stays_a_week_from_when_it_was_replaced(lake):
    table = lake.create()
    for number in range(8):
        commit(table, orders([number]))
    replaced = lake.live()
    table.upkeep()
    lake.theirs().create_checkpoint()
    lake.age(days=20)
    lake.restarted().load().upkeep()
    assert replaced <= lake.on_disk() - lake.live()


def test_a_century_keeps_everything(lake):
    with_history(lake, lake.create())
    assert kept_after(lake, 10_000, snapshot_retention_ms=36_525 * DAY_MS) == (True, True)
    assert kept_after(lake, 31) == (False, False)


@pytest.mark.parametrize("days", [1, 90])
@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_stated_age_holds(lake, days, from_the_start):
    stated = {"snapshot_retention_ms": days * DAY_MS}
    with_history(lake, lake.create(**stated if from_the_start else {}))
    assert kept_after(lake, days - 0.1, **stated) == (True, True)
    assert kept_after(lake, days + 0.1, **stated) == (False, False)


@pytest.mark.parametrize(
    "year", ["interval 365 days", "365 days", "INTERVAL 8760 HOURS", "interval 52 weeks 1 day"]
)
def test_an_adopted_table_keeps_its_year_however_spark_spells_it(lake, year):
    with_history(lake, adopted(lake, {FILES: year, LOG: year}))
    assert kept_after(lake, 364.9) == (True, True)
    assert kept_after(lake, 365.1) == (False, False)


@pytest.mark.parametrize("event", ["a rebuild", "a declaration that is withdrawn"])
def test_a_tables_own_retention_outlives(lake, event):
    table = adopted(lake, dict.fromkeys((FILES, LOG), "interval 365 days"))
    if event == "a rebuild":
        table.replace(ORDERS, Layout(), "again")
    else:
        table = lake.load(snapshot_retention_ms=36_525 * DAY_MS)
        table.upkeep()
    with_history(lake, table)
    assert kept_after(lake, 364.9) == (True, True)
    assert kept_after(lake, 365.1) == (False, False)


def test_a_log_that_is_set_to_stay_stays(lake):
    with_history(lake, adopted(lake, {"delta.enableExpiredLogCleanup": "false"}))
    assert kept_after(lake, 400) == (False, True)


def test_nothing_is_deleted_by_a_duration_that_cannot_be_read(lake):
    with_history(lake, adopted(lake, {LOG: "for ever"}))
    with pytest.raises(TableUnusable, match=f"{LOG} must read like"):
        kept_after(lake, 400)
    assert (lake.folder / "part-stray.parquet").exists() and lake.entry(1).exists()


def test_only_the_tables_own_files_are_deleted(lake):
    layout = {"key": ("id",), "partition_by": by("note"), "snapshot_retention_ms": 3_600_000}
    commit(lake.create(**layout), orders([1], "a b%/ż"))
    (live,) = lake.on_disk()
    unused = [
        live.with_name("part-stray.parquet"),
        lake.folder / "deletion_vector_0a1b.bin",
        lake.folder / "Xy/part-stray.parquet",
        lake.folder / "_change_data/note=a/cdc-0.parquet",
    ]
    foreign = [
        lake.folder / name
        for name in (
            *("metadata/v1.metadata.json", "metadata/snap-1.avro", "metadata/stats.parquet"),
            *("data/00000-0.parquet", "exports/day=1/part-0.parquet", "README.md"),
        )
    ]
    for path in unused + foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
    lake.age(days=1)
    lake.load(**layout).upkeep()
    assert [path for path in unused + foreign if path.exists()] == foreign
    assert pa.table(lake.theirs().scan())["id"].to_pylist() == [1]


def test_a_writer_that_is_out_of_date_deletes_nothing(lake):
    stale = lake.create()
    commit(lake.load(), orders([1]))
    lake.age(days=8)
    with pytest.raises(CommitConflict):
        stale.upkeep()
    assert lake.ids() == [1]

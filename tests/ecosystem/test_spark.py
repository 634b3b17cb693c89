"""Spark reads our Iceberg tables, and maintains and changes them while we write."""

import base64
import contextlib
import math
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyiceberg.manifest import ManifestContent, ManifestWriterV2
from pyiceberg.table.snapshots import Operation

from lakestream.api.policy import PartitionField, Transform
from lakestream.tables.sink import AddColumn, DropColumn, RenameColumn, TableUnusable, WidenColumn
from lakestream.tables.sinks.iceberg import snapshots
from lakestream.tables.sinks.iceberg.pyiceberg_patches import DeleteManifestWriter
from tests.support.commits import SOURCE, Background, commit, orders, schema_of
from tests.support.iceberg_tables import (
    DAY_MS,
    HOUR_MS,
    Clock,
    SqlLake,
    as_the_release_wrote,
    serve,
)
from tests.support.lake import UPSERT, Lake
from tests.support.rewrites import as_text, finish, rewrite_of
from tests.support.sinks import Harness
from tests.support.spark import Spark, SparkError

TABLE = "lake.shop.orders"
KEYED = {"key": ("id",)}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with Spark(tmp_path_factory.mktemp("spark")) as running:
        yield running


@pytest.fixture
def lake(spark, tmp_path):
    with contextlib.closing(SqlLake(tmp_path)) as opened:
        uri = f"jdbc:sqlite:{tmp_path}/lake.db"
        spark.attach(type="jdbc", uri=uri, warehouse=opened.values["warehouse"])
        yield opened


def ids(spark, rest=""):
    return sorted(spark.column(f"SELECT id FROM {TABLE} {rest}"))


def call(spark, procedure, arguments=""):
    return spark.sql(f"CALL lake.system.{procedure}(table => 'shop.orders'{arguments})")


def compact_and_expire(spark):
    """Two commits, so that the snapshot which is left does not name one of ours as its parent."""
    for _ in range(2):
        call(spark, "rewrite_data_files", ", options => map('rewrite-all', 'true')")
    call(spark, "expire_snapshots", ", older_than => TIMESTAMP '2100-01-01', retain_last => 1")
    assert spark.column(f"SELECT count(*) FROM {TABLE}.snapshots") == [1]


def adopt(spark, lake, properties="'a' = 'b'", **layout):
    spark.sql(
        f"""CREATE TABLE {TABLE} (id bigint NOT NULL, note string, __partition int,
        __offset bigint, __timestamp timestamp) TBLPROPERTIES ({properties})"""
    )
    for n in (100, 101):
        spark.sql(f"INSERT INTO {TABLE} (id) VALUES ({n})")
    table = lake.load(**layout)
    table.set_claim("ours")
    table.arrange()
    return table


def test_streams_are_read_through_the_built_in_catalog(spark, embedded_stores, tmp_path):
    with Background() as background:
        run, engine = background.run, background.enter(embedded_stores.open())
        spark.attach(type="rest", uri=serve(background, engine))
        lake = background.enter(
            Lake.open(engine, Harness("ICEBERG", {}, None, None, None), tmp_path)
        )
        run(lake.declare("events"))
        run(lake.declare("orders", table={"retention": {"maxSnapshots": 3}}, **UPSERT))
        for n in range(10):
            run(lake.produce({"id": n, **({"late": [n]} if n == 9 else {})}, topic="events"))
            run(lake.deliver({"id": n % 4, "v": n}, {"id": 10 + n, "v": 0}))

        events = spark.sql(f"SELECT id, late FROM lake.{lake.namespace}.events ORDER BY __offset")
        assert events == [*({"id": n, "late": None} for n in range(9)), {"id": 9, "late": [9]}]
        rows = spark.sql(f"SELECT id, v FROM lake.{lake.namespace}.orders ORDER BY id")
        expected = [(0, 8), (1, 9), (2, 6), (3, 7), *((10 + n, 0) for n in range(10))]
        assert [(row["id"], row["v"]) for row in rows] == expected


# A type, a value, the value in Spark's SQL, and the value in Spark's JSON. Spark has no `time`.
LEAVES = {
    "flag": (pa.bool_(), True, "true", True),
    "small": (pa.int32(), -7, "-7", -7),
    "large": (pa.int64(), 2**63 - 1, str(2**63 - 1), 2**63 - 1),
    "single": (pa.float32(), 2.25, "2.25F", 2.25),
    "wide": (pa.float64(), -1e300, "-1e300", -1e300),
    "cents": (pa.decimal128(5, 2), Decimal("-0.25"), "-0.25", -0.25),
    "money": (pa.decimal128(18, 2), Decimal("1234.50"), "1234.50", 1234.5),
    "huge": (pa.decimal128(38, 0), Decimal(-(10**37) - 1), str(-(10**37) - 1), -(10**37) - 1),
    "born": (pa.date32(), date(1969, 12, 31), "DATE '1969-12-31'", "1969-12-31"),
    "wall": (
        pa.timestamp("us"),
        datetime.fromisoformat("1969-12-31T23:59:59.5"),
        "TIMESTAMP_NTZ '1969-12-31 23:59:59.5'",
        "1969-12-31T23:59:59.500000",
    ),
    "instant": (
        pa.timestamp("us", "UTC"),
        datetime(2026, 3, 1, 0, 0, 0, 1, UTC),
        "TIMESTAMP '2026-03-01 00:00:00.000001'",
        "2026-03-01T00:00:00.000001+00:00",
    ),
    "text": (pa.string(), "żółć/../x", "'żółć/../x'", "żółć/../x"),
    "bytes": (
        pa.binary(),
        b"\xfe\xff\x01",
        "X'feff01'",
        base64.b64encode(b"\xfe\xff\x01").decode(),
    ),
    "fixed": (pa.binary(2), b"\xff\x00", "X'ff00'", base64.b64encode(b"\xff\x00").decode()),
    "uuid": (pa.uuid(), uuid.UUID(int=1).bytes, None, str(uuid.UUID(int=1))),
}
EXACT = [name for name in LEAVES if name not in ("single", "wide")]
SPECS = {
    "unpartitioned": [],
    # Java takes a partition value of type `fixed` for `binary`. No record gives such a column.
    "identity": [(name, "IDENTITY", None) for name in EXACT if name != "fixed"],
    "bucket": [(name, "BUCKET", "16") for name in EXACT if name != "flag"],
    "truncate": [(name, "TRUNCATE", "2") for name in ("small", "cents", "huge", "text", "bytes")],
    "day": [(name, "DAY", None) for name in ("born", "wall", "instant")],
    "time": [("born", "YEAR", None), ("wall", "HOUR", None), ("instant", "MONTH", None)],
}


@pytest.mark.parametrize("spec", SPECS)
def test_every_type_is_read_and_found_by_a_filter(spark, lake, spec):
    fields = tuple(
        PartitionField(column=name, transform=Transform(kind), parameter=parameter)
        for name, kind, parameter in SPECS[spec]
    )
    table = lake.create(
        schema_of(*((n, leaf[0]) for n, leaf in LEAVES.items())), partition_by=fields
    )
    for _ in range(2):
        commit(table, {name: [leaf[1], None] for name, leaf in LEAVES.items()})

    full, empty = {name: leaf[3] for name, leaf in LEAVES.items()}, dict.fromkeys(LEAVES)
    assert (
        spark.sql(f"SELECT {', '.join(LEAVES)} FROM {TABLE} ORDER BY __offset") == [full, empty] * 2
    )
    equal = " AND ".join(f"{name} = {leaf[2]}" for name, leaf in LEAVES.items() if leaf[2])
    assert sorted(spark.column(f"SELECT __offset FROM {TABLE} WHERE {equal}")) == [0, 2]


def test_booleans_that_the_release_wrote_become_readable(spark, lake):
    table = lake.create(schema_of(("flag", pa.bool_())))
    with as_the_release_wrote():
        commit(table, {"flag": [True, None, False]})
    with pytest.raises(SparkError, match="Cannot support vectorized reads"):
        spark.sql(f"SELECT flag FROM {TABLE}")
    table.upkeep()
    assert spark.column(f"SELECT flag FROM {TABLE} ORDER BY __offset") == [True, None, False]


def test_nested_types_are_read_after_upserts_evolution_and_a_merge(spark, lake):
    def columns(place, *more):
        items = pa.list_(pa.struct([("sku", pa.string()), ("tags", pa.list_(pa.string()))]))
        nested = [("place", pa.struct(place)), ("items", items)]
        labels = ("labels", pa.map_(pa.string(), pa.float64()))
        return schema_of(pa.field("id", pa.int64(), False), *nested, labels, *more)

    before = columns([("city", pa.string()), ("zip", pa.int32())], ("gone", pa.string()))
    buckets = (PartitionField(column="id", transform=Transform.BUCKET, parameter="2"),)
    table = lake.create(before, partition_by=buckets, **KEYED)
    first = {"id": 1, "items": [{"sku": "a", "tags": []}, None], "labels": {"a b": 0.5, "c": None}}
    commit(table, [{**first, "place": {"city": "Oslo", "zip": 150}, "gone": "x"}, {"id": 2}])
    commit(table, [{"id": n} for n in range(3, 30)])
    floor = pa.field("floor", pa.int32())
    steps = [
        RenameColumn(("place", "city"), "town"),
        WidenColumn(("place", "zip"), pa.int64()),
        AddColumn(("place",), floor),
        DropColumn(("gone",)),
    ]
    table.evolve(steps, columns([("town", pa.string()), ("zip", pa.int64()), floor]))
    table = lake.arranged(**KEYED)  # The old files keep their buckets.
    third = {"id": 3, "place": {"town": None, "zip": 2**40, "floor": 2}, "items": [], "labels": {}}
    commit(table, [third], [{"id": n} for n in range(4, 30)])

    expected = [
        {**first, "place": {"town": "Oslo", "zip": 150, "floor": None}},
        {"id": 2, "place": None, "items": None, "labels": None},
        third,
    ]
    query = f"SELECT * EXCEPT (__partition, __offset, __timestamp) FROM {TABLE} ORDER BY id"
    for _ in range(2):
        assert spark.sql(query) == expected
        assert ids(spark, "WHERE place.zip = 150") == [1]
        commit(table, [third])
        table.upkeep()


@pytest.mark.parametrize("release", [False, True], ids=["written now", "written by the release"])
def test_a_delete_by_range_spares_nan(spark, lake, release):
    table = lake.create(schema_of(("x", pa.float64())))
    with as_the_release_wrote() if release else contextlib.nullcontext():
        commit(table, {"x": [1, math.nan, 2]})
    if release:
        table.upkeep()
    spark.sql(f"DELETE FROM {TABLE} WHERE x < 100")
    assert spark.column(f"SELECT x FROM {TABLE}") == ["NaN"]


@pytest.mark.parametrize(
    ("last", "noticed"),
    [
        ("rows", True),
        *(pytest.param(x, False, marks=pytest.mark.long) for x in ("rows", "deletes")),
    ],
)
def test_a_rollback_outlasts_compaction_and_expiry(spark, lake, last, noticed):
    table = lake.create(**KEYED)
    commit(table, orders([1, 2]))
    commit(table, *([orders([3])] if last == "rows" else [[], [{"id": 2}]]))
    call(spark, "rollback_to_snapshot", f", snapshot_id => {lake.snapshot_ids()[0]}")
    if noticed:
        with pytest.raises(TableUnusable, match="rolled back"):
            lake.load().offsets(SOURCE, 1)
    compact_and_expire(spark)
    with pytest.raises(TableUnusable, match="rolled back"):
        lake.load().offsets(SOURCE, 1)

    spark.sql(f"ALTER TABLE {TABLE} UNSET TBLPROPERTIES ('lakestream.sequence-number')")
    commit(lake.load(**KEYED), orders([4]))
    assert ids(spark) == [1, 2, 4]


@pytest.mark.long
def test_a_keyed_table_goes_on_after_deletes_compaction_and_expiry(spark, lake):
    table = lake.create(**KEYED)
    commit(table, orders([1, 2, 3]))
    commit(table, orders([3, 4, 5]), [{"id": 1}])
    spark.sql(f"ALTER TABLE {TABLE} SET TBLPROPERTIES ('write.delete.mode' = 'merge-on-read')")
    spark.sql(f"DELETE FROM {TABLE} WHERE id = 5")
    compact_and_expire(spark)

    table = lake.load(max_snapshots=1, **KEYED)
    commit(table, orders([2, 6], "new"))
    table.upkeep()
    assert ids(spark) == [2, 3, 4, 6]
    assert ids(spark, "WHERE note = 'new'") == [2, 6]


def delete_manifests(lake):
    theirs = lake.theirs()
    manifests = theirs.current_snapshot().manifests(theirs.io)
    return {m.manifest_path for m in manifests if m.content == ManifestContent.DELETES}


def test_manifests_with_equality_deletes_are_left_as_they_are(spark, lake):
    commit(adopt(spark, lake), orders(range(9)))
    for n in range(8):
        spark.delete_by_equality(TABLE, "id", n)
    theirs, table = delete_manifests(lake), lake.load()
    commit(table, orders([0]))
    table.upkeep()
    assert ids(spark) == [0, 8, 100, 101]
    assert delete_manifests(lake) == theirs


def test_equality_deletes_that_the_release_rewrote_are_mended(spark, lake, monkeypatch):
    commit(lake.create(), orders(range(9)))
    for n in range(8):
        spark.delete_by_equality(TABLE, "id", n)
    with monkeypatch.context() as release:
        release.setattr(snapshots, "_has_equality_deletes", lambda *_: False)
        release.setattr(snapshots, "_DELETES_SUFFIX", ".avro")
        release.setattr(DeleteManifestWriter, "_with_partition", ManifestWriterV2._with_partition)
        commit(lake.load(), orders([0]))
    with pytest.raises(SparkError, match="Long cannot be cast"):
        ids(spark)

    lake.load().upkeep()
    mended = lake.theirs().current_snapshot()
    assert mended.summary.operation == Operation.REPLACE
    assert ids(spark) == [0, 8]
    lake.load().upkeep()
    assert lake.theirs().current_snapshot() == mended


def test_a_table_is_read_after_compactors_whose_clocks_differ(spark, lake, monkeypatch):
    table, clock = lake.create(max_snapshots=3), Clock(monkeypatch)
    for n in range(4):
        clock.ahead_ms = 0 if n % 2 else 90_000
        commit(table, orders([n]))
        table.upkeep()  # At the last, an expiry: that commit has no snapshot to take a time from.
    assert ids(spark) == [0, 1, 2, 3]
    history = f"SELECT snapshot_id FROM {TABLE}.history ORDER BY made_current_at"
    assert spark.column(history) == lake.snapshot_ids()


def test_an_adopted_table_keeps_the_year_that_it_is_set_to(spark, lake, monkeypatch):
    table = adopt(spark, lake, f"'history.expire.max-snapshot-age-ms' = '{365 * DAY_MS}'")
    first = lake.snapshot_ids()[0]
    for n in range(101):
        commit(table, orders([n]))
    Clock(monkeypatch).ahead_ms = 364 * DAY_MS
    table.upkeep()
    assert ids(spark, f"VERSION AS OF {first}") == [100]


def test_the_settings_that_spark_gives_to_refs_hold(spark, lake, monkeypatch):
    table = lake.create(snapshot_retention_ms=HOUR_MS, **KEYED)
    for note in "abcdefg":
        commit(table, orders([1], note))
    a, b, _, d, e, _, g = lake.snapshot_ids()
    for ref in (
        f"TAG brief AS OF VERSION {a} RETAIN 1 DAYS",
        f"TAG audit AS OF VERSION {b} RETAIN 9 DAYS",
        f"BRANCH trial AS OF VERSION {e} WITH SNAPSHOT RETENTION 2 SNAPSHOTS",
    ):
        spark.sql(f"ALTER TABLE {TABLE} CREATE {ref}")
    Clock(monkeypatch).ahead_ms = 2 * DAY_MS
    lake.load(**KEYED).upkeep()

    assert sorted(spark.column(f"SELECT name FROM {TABLE}.refs")) == ["audit", "main", "trial"]
    assert lake.snapshot_ids() == [b, d, e, g]
    for snapshot, note in zip([b, d, e, g], "bdeg", strict=True):
        assert spark.column(f"SELECT note FROM {TABLE} VERSION AS OF {snapshot}") == [note]
    # Were `b` still in the log, a query for the time just after it would be given its rows.
    assert spark.column(f"SELECT snapshot_id FROM {TABLE}.history") == [g]
    assert {path for path in lake.on_disk() ^ lake.referenced() if ".json" not in path} == set()


@pytest.mark.long
@pytest.mark.parametrize("transform", [Transform.IDENTITY, Transform.BUCKET, Transform.TRUNCATE])
def test_spark_reads_and_maintains_a_table_whose_partition_column_was_retyped(
    spark, lake, transform
):
    parameter = None if transform == Transform.IDENTITY else "2"
    by_id = PartitionField(column="id", transform=transform, parameter=parameter)
    layout = {**KEYED, "partition_by": (by_id,)}
    table = lake.create(**layout)
    commit(table, orders(range(4)))
    commit(table, orders([1], "new"))
    before = lake.snapshot_ids()[-1]
    note = pa.map_(pa.string(), pa.string()), lambda row: [("was", row["note"])]
    rewrite = rewrite_of(table, id=as_text("id"), note=note)
    assert not table.rewrite(rewrite, 0)
    finish(lake.load(**layout), rewrite)
    commit(lake.arranged(**layout), [{"id": "2"}])

    assert ids(spark) == ["0", "1", "2", "3"]
    assert spark.column(f"SELECT note.was FROM {TABLE} WHERE id = '1'") == ["new"]
    assert lake.values_of("id") == [("0",), ("3",), ("1",), ("2",)]
    assert ids(spark, f"VERSION AS OF {before}") == [0, 1, 2, 3]
    assert ids(spark, f"VERSION AS OF {before} WHERE id = 3") == [3]
    for kind in ("files", "partitions", "all_files", "all_manifests"):
        assert spark.column(f"SELECT count(*) FROM {TABLE}.{kind}") > [0]
    spark.sql(f"DELETE FROM {TABLE} WHERE id = '0'")
    compact_and_expire(spark)
    commit(lake.load(**layout), [{"id": "4"}])
    assert ids(spark) == ["1", "2", "3", "4"]

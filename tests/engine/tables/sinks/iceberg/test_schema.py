"""Column types and schema evolution in an Iceberg table."""

import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from pyiceberg.conversions import from_bytes

from lakestream.api.policy import PartitionField, Transform
from lakestream.tables import sink
from tests.support.commits import commit, schema_of

LEAVES = {
    "flag": (pa.bool_(), False, True),
    "small": (pa.int32(), -(2**31), 2**31 - 1),
    "large": (pa.int64(), -(2**62), 2**63 - 1),
    "single": (pa.float32(), -1.5, 2.25),
    "double": (pa.float64(), -1e300, 0.1),
    "cents": (pa.decimal128(5, 3), Decimal("-0.001"), Decimal("99.999")),
    "money": (pa.decimal128(18, 2), Decimal("-100.00"), Decimal("1234567890123456.78")),
    "huge": (pa.decimal128(38, 0), Decimal(-(10**37) - 1), Decimal(10**37 + 1)),
    "day": (pa.date32(), date(1969, 12, 31), date(2026, 3, 1)),
    "clock": (pa.time64("us"), time(0, 0, 0, 1), time(23, 59, 59)),
    "local": (pa.timestamp("us"), datetime.fromisoformat("1969-12-31T23:59:59.5"), datetime.max),  # noqa: DTZ901
    "instant": (
        pa.timestamp("us", "UTC"),
        datetime(1969, 12, 31, 23, tzinfo=UTC),
        datetime(2026, 3, 1, 0, 0, 0, 1, UTC),
    ),
    "text": (pa.string(), "", "żółć/../x"),
    "bytes": (pa.binary(), b"\x00", b"\xfe\xff\x01"),
    "fixed": (pa.binary(2), b"\x00\x01", b"\xff\x00"),
    "uuid": (pa.uuid(), uuid.UUID(int=1), uuid.UUID(int=2**128 - 2)),
}


def column(values):
    return [v.bytes if isinstance(v, uuid.UUID) else v for v in values]


def test_every_type_is_read_back_exactly_and_bounded(lake):
    schema = schema_of(*((name, kind) for name, (kind, *_) in LEAVES.items()))
    table = lake.create(schema)
    assert lake.load().schema == schema
    commit(table, {name: column([high, None, low]) for name, (_, low, high) in LEAVES.items()})

    rows, (file,), columns = lake.query(), lake.data_files(), lake.theirs().schema()
    for name, (kind, low, high) in LEAVES.items():
        assert [row[name] for row in rows] == [high, None, low]
        field = columns.find_field(name)
        bounds = [
            from_bytes(field.field_type, side[field.field_id])
            for side in (file.lower_bounds, file.upper_bounds)
        ]
        assert pa.array(bounds, kind).to_pylist() == [low, high]
        assert file.null_value_counts[field.field_id] == 1


def test_long_values_do_not_hide_from_a_filter(lake):
    table = lake.create(schema_of(("text", pa.string())))
    for texts in (["a", "z" * 10_000], ["m" * 40, "\U0010ffff" * 20]):
        commit(table, {"text": texts})
    for text in ("z" * 10_000, "m" * 40, "\U0010ffff" * 20):
        assert lake.query("text", f"WHERE text = '{text}'") == [{"text": text}]


TRANSFORMS = [
    *((name, Transform.IDENTITY, None) for name in LEAVES if name not in ("single", "double")),
    *(
        (name, Transform.BUCKET, "16")
        for name in LEAVES
        if name not in ("flag", "single", "double")
    ),
    *((n, Transform.TRUNCATE, "2") for n in ("small", "large", "cents", "huge", "text", "bytes")),
    *(
        (name, Transform(unit), None)
        for name in ("day", "local", "instant")
        for unit in ("YEAR", "MONTH", "DAY", "HOUR")
        if (name, unit) != ("day", "HOUR")
    ),
]


@pytest.mark.parametrize("transform", [t for t in Transform if t != Transform.EXPRESSION])
def test_partition_values_are_those_of_the_specification(lake, transform):
    fields = tuple(
        PartitionField(column=name, transform=transform, parameter=parameter)
        for name, kind, parameter in TRANSFORMS
        if kind == transform
    )
    names = [field.column for field in fields]
    table = lake.create(schema_of(*((n, LEAVES[n][0]) for n in names)), partition_by=fields)
    for pick in (lambda low, high: low, lambda low, high: high, lambda low, high: None):
        values = {name: pick(*LEAVES[name][1:]) for name in names}
        before = set(lake.data_files())
        commit(table, {name: column([value]) for name, value in values.items()})

        (file,), theirs = set(lake.data_files()) - before, lake.theirs()
        for n, (name, field) in enumerate(zip(names, theirs.spec().fields, strict=True)):
            kind = theirs.schema().find_type(name)
            raw = pa.array(column([values[name]]), LEAVES[name][0])[0]
            plain = raw.value if pa.types.is_temporal(raw.type) else values[name]
            expected = field.transform.transform(kind)(plain)
            assert column([file.partition[n]]) == column([expected]), name
    assert len(lake.query("__offset")) == 3


def test_nested_nulls_and_odd_names_survive_a_merge(lake):
    item = pa.struct([("a.b", pa.int32()), ("tags", pa.list_(pa.string()))])
    odd = 'a`b"; DROP TABLE x'
    schema = schema_of(
        ("items", pa.list_(item)),
        ("by name", pa.map_(pa.string(), item)),
        ("one.item", item),
        (odd, pa.string()),
    )
    one = {"a.b": 1, "tags": ["x", None]}
    rows = [
        {"items": [one, None], "by name": {"k": one, "none": None}, "one.item": one, odd: "v"},
        {"items": None, "by name": None, "one.item": None, odd: "v"},
        {"items": [], "by name": {}, "one.item": {"a.b": None, "tags": None}, odd: "v"},
    ]
    by_odd = (PartitionField(column=odd, transform=Transform.IDENTITY),)
    table = lake.create(schema, partition_by=by_odd)
    for _ in range(8):
        commit(table, rows)
    table.upkeep()

    assert len(lake.data_files()) == 1
    assert lake.query("* EXCLUDE (__partition, __offset, __timestamp)") == rows * 8


def test_evolution_keeps_each_value_under_its_column(lake):
    def point(*fields):
        return pa.list_(pa.struct(fields))

    table = lake.create(
        schema_of(
            pa.field("id", pa.int32(), False),
            ("old", pa.string()),
            ("gone", pa.string()),
            ("price", pa.decimal128(5, 2)),
            ("points", point(("x", pa.float32()))),
        ),
        key=("id",),
    )
    first = {"old": "kept", "gone": "lost", "price": Decimal("1.50"), "points": [{"x": 0.5}]}
    for n in range(7):
        commit(table, [{"id": n, **first}])

    evolved = schema_of(
        ("new", pa.string()),
        pa.field("id", pa.int64(), False),
        ("price", pa.decimal128(20, 2)),
        ("points", point(("x", pa.float64()), ("y", pa.float64()))),
        ("old", pa.int64()),
        ("gone", pa.string()),
    )
    steps = [
        sink.RenameColumn(("old",), "new"),
        sink.DropColumn(("gone",)),
        sink.AddColumn((), evolved.field("old")),
        sink.AddColumn((), evolved.field("gone")),
        sink.WidenColumn(("id",), pa.int64()),
        sink.WidenColumn(("price",), pa.decimal128(20, 2)),
        sink.WidenColumn(("points", "element", "x"), pa.float64()),
        sink.AddColumn(("points", "element"), pa.field("y", pa.float64())),
        sink.ReorderColumns(tuple(evolved.names)),
    ]
    table.evolve(steps, evolved)
    assert table.schema == lake.load().schema == evolved
    commit(table, [{"id": 0, "old": 5}, {"id": 2**40}])
    commit(table, [{"id": 8}])

    def check():
        rows = lake.query("id, new, old, gone, price, points")
        assert [row["id"] for row in rows] == [1, 2, 3, 4, 5, 6, 0, 2**40, 8]
        points = [{"x": 0.5, "y": None}]
        assert list(rows[0].values()) == [1, "kept", None, None, Decimal("1.50"), points]
        assert list(rows[6].values()) == [0, None, 5, None, None, None]

    check()
    table.upkeep()
    assert len(lake.data_files()) == 1
    check()


def test_two_fields_with_one_dotted_name_are_refused_by_that_name(lake):
    with pytest.raises(sink.TableUnusable, match=r"a\.b"):
        lake.create(schema_of(("a.b", pa.int32()), ("a", pa.struct([("b", pa.int32())]))))


def test_a_floating_point_column_does_not_partition(lake):
    by_x = (PartitionField(column="x", transform=Transform.IDENTITY),)
    with pytest.raises(sink.TableUnusable, match="IDENTITY does not apply to column 'x'"):
        lake.create(schema_of(("x", pa.float64())), partition_by=by_x)


def test_a_partition_column_is_not_dropped(lake):
    by_note = (PartitionField(column="note", transform=Transform.IDENTITY),)
    table = lake.create(partition_by=by_note)
    with pytest.raises(sink.TableUnusable, match=r"dropColumn.*'note'"):
        table.evolve([sink.DropColumn(("note",))], table.schema.remove(1))

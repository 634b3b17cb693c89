"""What Debezium's connectors send for each source type, through each of three converters."""

import json
from base64 import b64encode
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from tests.support.decoding import avro, decode, outcomes, record, rescued_of

CONNECT, TIME, DATA = "org.apache.kafka.connect.data.", "io.debezium.time.", "io.debezium.data."
LAST, FIRST = datetime.max.replace(tzinfo=UTC), datetime.min.replace(tzinfo=UTC)
LOCAL_LAST, LOCAL_FIRST = LAST.replace(tzinfo=None), FIRST.replace(tzinfo=None)
UNAVAILABLE = b"__debezium_unavailable_value"
SAME = object()


def of(kind, name=None, **more):
    return {"type": kind, **({"name": name} if name else {}), **more}


def struct(name, /, **fields):
    return of("struct", name, fields=[kind | {"field": n} for n, kind in fields.items()])


def numeric(precision, scale):
    parameters = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    return of("bytes", CONNECT + "Decimal", parameters=parameters)


def unscaled(number):
    return number.to_bytes(number.bit_length() // 8 + 1, signed=True)


INT, DOUBLE, TEXT, BYTES = of("int32"), of("double"), of("string"), of("bytes")
DATE, MICROS = of("int32", TIME + "Date"), of("int64", TIME + "MicroTimestamp")
MICRO_TIME, ZONED = of("int64", TIME + "MicroTime"), of("string", TIME + "ZonedTimestamp")
VARIABLE = struct(DATA + "VariableScaleDecimal", scale=INT, value=BYTES)

# The Connect schema, the value, what its column holds, and what is rescued.
CASES = {
    "date infinity, streamed": (DATE, -2_147_472_692, date.max, "infinity"),
    "date -infinity, streamed": (DATE, -2_147_472_691, date.min, "-infinity"),
    "date infinity, in a snapshot": (DATE, -622_191_233, date.max, "infinity"),
    "date infinity, connect": (of("int32", CONNECT + "Date"), -2_147_472_692, date.max, "infinity"),
    "date infinity, 3.7": (DATE, 2_146_033_979, date.max, "infinity"),
    "timestamp infinity, 3.7": (MICROS, 2**63 - 1, LOCAL_LAST, "infinity"),
    "timestamp -infinity, 3.7": (MICROS, -(2**63), LOCAL_FIRST, "-infinity"),
    "date BC": (DATE, -2_440_588, date.min, "-4713-11-24"),
    "timestamp infinity": (MICROS, 9_223_372_036_825_200_000, LOCAL_LAST, "infinity"),
    "timestamp -infinity": (MICROS, -9_223_372_036_832_400_000, LOCAL_FIRST, "-infinity"),
    "timestamp(3) infinity": (
        of("int64", TIME + "Timestamp"),
        9_223_372_036_825_200,
        LOCAL_LAST,
        "infinity",
    ),
    "timestamp -infinity, connect": (
        of("int64", CONNECT + "Timestamp"),
        -9_223_372_036_832_400,
        FIRST,
        "-infinity",
    ),
    "timestamp in 10000": (MICROS, 253_402_300_800 * 10**6, LOCAL_LAST, "+10000-01-01T00:00:00"),
    "timestamptz infinity": (ZONED, "infinity", LAST, SAME),
    "timestamptz BC": (ZONED, "-0043-03-15T00:00:00.000000Z", FIRST, SAME),
    "datetimeoffset(7)": (
        ZONED,
        "2026-01-31T12:00:00.0000001+01:00",
        datetime(2026, 1, 31, 11, tzinfo=UTC),
        SAME,
    ),
    "time 24:00": (MICRO_TIME, 86_400 * 10**6, time.max, "24:00:00"),
    "time(3) 24:00": (of("int32", TIME + "Time"), 86_400_000, time.max, "24:00:00"),
    "MySQL's least time": (MICRO_TIME, -3_020_399 * 10**6, None, "-838:59:59"),
    "MySQL's zero date": (DATE, 0, date(1970, 1, 1), None),
    "year": (of("int32", TIME + "Year"), 2155, SAME, None),
    "datetime2(7)": (of("int64", TIME + "NanoTimestamp"), 2**63 - 1, SAME, None),
    "time(7)": (of("int64", TIME + "NanoTime"), 86_399_999_999_900, SAME, None),
    "timetz": (of("string", TIME + "ZonedTime"), "23:59:59.999999Z", SAME, None),
    "date, isostring": (of("string", TIME + "IsoDate"), "2026-01-31Z", SAME, None),
    "time, isostring": (of("string", TIME + "IsoTime"), "04:05:06.789Z", SAME, None),
    "timestamp, isostring": (of("string", TIME + "IsoTimestamp"), "2026-01-31T04:05Z", SAME, None),
    "date, structured": (
        struct(TIME + "StructuredDate", year=INT, month=of("int8"), specialValue=TEXT),
        {"year": None, "month": None, "specialValue": "POSITIVE_INFINITY"},
        SAME,
        None,
    ),
    "interval": (of("int64", TIME + "MicroDuration"), -(2**63), SAME, None),
    "interval, string": (of("string", TIME + "Interval"), "P1Y2M3DT4H5M6.78S", SAME, None),
    "bigint unsigned": (numeric(20, 0), unscaled(2**64 - 1), Decimal(2**64 - 1), None),
    "decimal(65,30)": (numeric(65, 30), unscaled(10**64), None, Decimal(10**34)),
    "numeric(2,-3)": (numeric(2, -3), unscaled(99), "99000", None),
    "numeric(3,5)": (numeric(3, 5), unscaled(999), Decimal("0.00999"), None),
    "numeric": (VARIABLE, {"scale": 2, "value": unscaled(-150)}, "-1.50", None),
    "numeric of 3,000 digits": (
        VARIABLE,
        {"scale": 2999, "value": unscaled(10**3000 - 1)},
        "9." + "9" * 2999,
        None,
    ),
    "numeric NaN, precise": (VARIABLE, None, None, None),
    "numeric NaN, string": (TEXT, "NAN", SAME, None),
    "numeric infinity, double": (DOUBLE, float("inf"), SAME, None),
    "bit(10)": (of("bytes", DATA + "Bits", parameters={"length": "10"}), b"\xff\3", SAME, None),
    "set": (of("string", DATA + "EnumSet", parameters={"allowed": "a,b"}), "a,b", SAME, None),
    "jsonb, or a document": (of("string", DATA + "Json"), '{"a": 1}', SAME, None),
    "point": (
        struct(DATA + "geometry.Point", x=DOUBLE, y=DOUBLE, wkb=BYTES, srid=INT),
        {"x": 1.5, "y": -2.0, "wkb": b"\1\xff", "srid": None},
        SAME,
        None,
    ),
    "halfvec": (of("array", DATA + "FloatVector", items=of("float")), [0.5, -1.0], SAME, None),
    "hstore": (of("map", keys=TEXT, values=TEXT), {"a": None, "": "b"}, SAME, None),
    "unavailable text": (TEXT, UNAVAILABLE.decode(), SAME, None),
    "unavailable bytea": (BYTES, UNAVAILABLE, SAME, None),
    "unavailable uuid[]": (of("array", items=of("string", DATA + "Uuid")), ["no uuid"], SAME, None),
    "unavailable int[]": (of("array", items=INT), list(UNAVAILABLE), SAME, None),
}


def as_json(value):
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return "Infinity" if value == float("inf") else value


def json_converter(kind, value):
    wrapped = {"schema": struct(None, f=kind), "payload": {"f": as_json(value)}}
    return "JSON", None, json.dumps(wrapped)


def avro_type(kind):
    base = {"int8": "int", "int32": "int", "int64": "long"}.get(kind["type"], kind["type"])
    found = {"type": base}
    if base == "struct":
        found = record(kind["name"], **{f["field"]: avro_type(f) for f in kind["fields"]})
    found |= {part: avro_type(kind[part]) for part in ("items", "values") if part in kind}
    return ["null", found | {f"connect.{p}": kind[p] for p in ("name", "parameters") if p in kind}]


def avro_converter(kind, value):
    schema = record(f=avro_type(kind))
    data = avro(schema, {"f": value})
    # The converter gives Connect's own logical types Avro's names as well.
    logical = {CONNECT + "Date": "date", CONNECT + "Timestamp": "timestamp-millis"}
    if kind.get("name") in logical:
        schema["fields"][0]["type"][1]["logicalType"] = logical[kind["name"]]
    return "AVRO", schema, data


def json_type(kind):
    match kind["type"]:
        case "struct":
            properties = {member["field"]: json_type(member) for member in kind["fields"]}
            found = {"type": "object", "properties": properties}
        case "map":
            found = {"type": "object", "additionalProperties": json_type(kind["values"])}
        case "array":
            found = {"type": "array", "items": json_type(kind["items"])}
        case "float" | "double" as name:
            found = {"type": "number", "connect.type": "float32" if name == "float" else "float64"}
        case name:
            found = {"type": "integer" if "int" in name else "string", "connect.type": name}
    words = {"name": "title", "parameters": "connect.parameters"}
    return {"oneOf": [{"type": "null"}, found | {words[p]: kind[p] for p in words if p in kind}]}


def json_schema_converter(kind, value):
    return "JSON_SCHEMA", {"properties": {"f": json_type(kind)}}, json.dumps({"f": as_json(value)})


@pytest.mark.parametrize("converter", [json_converter, avro_converter, json_schema_converter])
@pytest.mark.parametrize("case", CASES)
def test_each_value_is_a_row_that_loses_nothing(case, converter):
    kind, value, held, rescued = CASES[case]
    format, definition, data = converter(kind, value)
    decoded = decode(format, definition, [data, converter(kind, None)[2]])
    assert outcomes(decoded) == [{"f": value if held is SAME else held}, {"f": None}]
    wanted = None if rescued is None else {"f": value if rescued is SAME else rescued}
    assert rescued_of(decoded.runs[0]) == [wanted, None]

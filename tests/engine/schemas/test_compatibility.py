import json

import pytest

from lakestream.schemas.definitions import Definition, fingerprint, unreadable
from lakestream.schemas.errors import InvalidSchema
from tests.support.decoding import record


def check(format, old, new, problem):
    """Whether `new` reads what `old` wrote."""
    found = unreadable(Definition(format, new), Definition(format, old))
    assert found == [] if problem is None else problem in " ".join(found)


def with_field(schema, **field):
    return schema | {"fields": [*schema["fields"], field]}


def enum(*symbols, **more):
    return {"type": "enum", "name": "E", "symbols": symbols, **more}


ROW = record(a="int")


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (ROW, with_field(ROW, name="b", type="int", default=0), None),
        (ROW, with_field(ROW, name="b", type="int"), "field b: it is not written"),
        (ROW, record(), None),
        (ROW, with_field(record(), name="b", type="int", aliases=["a"]), None),
        (ROW, record("Other", a="int"), "record Row cannot be read as record Other"),
        (ROW, record("Other", a="int") | {"aliases": ["Row"]}, None),
        (ROW, record(a="double"), None),
        (record(a="long"), ROW, "field a: long cannot be read as int"),
        (ROW, record(a=["null", "long"]), None),
        (record(a=["null", "int"]), ROW, "null cannot be read as int"),
        (["int", "string"], ["int"], "the union lacks string"),
        (enum("A"), enum("A", "B"), None),
        (enum("A", "B"), enum("A"), "the enum lacks B"),
        (enum("A", "B"), enum("A", default="A"), None),
        ({"type": "map", "values": "string"}, {"type": "map", "values": "int"}, "cannot be read"),
        (record(n="int", up=["null", "Row"]), record(n="long", up=["null", "Row"]), None),
        (record(up=["null", "Row"], n="long"), record(up=["null", "Row"], n="int"), "field n"),
    ],
)
def test_avro(old, new, problem):
    check("AVRO", json.dumps(old), json.dumps(new), problem)


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
CLOSED = {"additionalProperties": False}


def an_object(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (an_object(a=INTEGER), an_object(a=INTEGER, b=STRING), None),
        (an_object(a=INTEGER) | CLOSED, an_object(a=INTEGER, b=STRING) | CLOSED, None),
        (an_object(a=INTEGER), an_object(a=INTEGER) | {"required": ["a"]}, "a: it is required"),
        (an_object(), an_object(a=INTEGER | {"default": 0}) | {"required": ["a"]}, None),
        (an_object(a=INTEGER), an_object(), None),
        (an_object(a=INTEGER) | CLOSED, an_object() | CLOSED, "a: it is no longer allowed"),
        (an_object(), an_object() | CLOSED, "additionalProperties: it is no longer allowed"),
        (an_object(a=INTEGER), an_object(a=STRING), "field a: integer cannot be read as string"),
        (INTEGER, {"type": "number"}, None),
        ({"type": "number"}, INTEGER, "number cannot be read as integer"),
        (INTEGER, {"anyOf": [{"type": "null"}, INTEGER]}, None),
        ({"type": ["null", "integer"]}, {"oneOf": [INTEGER, {"type": "null"}]}, None),
        ({"type": ["null", "integer"]}, INTEGER, "null cannot be read"),
        ({"enum": ["a"]}, {"enum": ["a", "b"]}, None),
        ({"enum": ["a", "b"]}, {"enum": ["a"]}, 'the enum lacks "b"'),
        (STRING | {"maxLength": 5}, STRING | {"maxLength": 6}, None),
        (STRING, STRING | {"maxLength": 6}, "`maxLength` is new or stricter"),
        (STRING, STRING | {"format": "date"}, "`format` is new"),
        (INTEGER | {"multipleOf": 10}, INTEGER | {"multipleOf": 5}, None),
        ({"items": INTEGER}, {"items": STRING}, "cannot be read"),
        (an_object(up={"$ref": "#"}), an_object(up={"$ref": "#"}, b=STRING), None),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": INTEGER}},
            {"$ref": "#/$defs/a", "$defs": {"a": STRING}},
            "integer cannot be read as string",
        ),
    ],
)
def test_json_schema(old, new, problem):
    check("JSON", json.dumps(old), json.dumps(new), problem)


PROTO = """syntax = "proto3"; package p;
    message M { int32 a = 1; string b = 2; N n = 3; oneof o { int32 x = 4; int32 y = 5; } }
    message N { int32 c = 1; } message Spare { int32 c = 1; }"""


@pytest.mark.parametrize(
    ("before", "after", "problem"),
    [
        ("int32 a = 1; string b = 2;", "int64 renamed = 1; bool new = 9;", None),
        ("int32 a", "string a", "field M.a: a varint cannot be read as a string or bytes"),
        ("int32 a", "repeated int32 a", "repeated in only one"),
        ("N n", "Spare n", "a message p.N cannot be read as a message p.Spare"),
        ("N { int32", "N { double", "cannot be read as a double"),
        ("message Spare { int32 c = 1; }", "", "the message Spare is missing"),
        ("package p", "package q", "the package p is now q"),
        ("int32 y = 5;", "", "M.y: it is missing from its oneof"),
        ("int32 a = 1; string b = 2;", "oneof z { int32 a = 1; string b = 2; }", "joins fields"),
    ],
)
def test_protobuf(before, after, problem):
    check("PROTOBUF", PROTO, PROTO.replace(before, after), problem)


def test_formats_do_not_mix():
    assert unreadable(Definition("JSON", "{}"), Definition("AVRO", '"int"'))


def test_a_check_that_would_take_too_long_is_refused():
    def union(first):
        return json.dumps({"oneOf": [{"const": n} for n in range(first, first + 2000)]})

    with pytest.raises(InvalidSchema, match="takes over 200000 steps"):
        unreadable(Definition("JSON", union(0)), Definition("JSON", union(1)))


def test_layout_does_not_make_another_schema():
    spread = json.dumps(dict(reversed(ROW.items())), indent=2)
    prints = [fingerprint(Definition("AVRO", text)) for text in (json.dumps(ROW), spread, '"int"')]
    assert prints[0] == prints[1] != prints[2]

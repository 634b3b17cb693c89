"""Which changes to an Avro schema are compatible."""

import json

import pytest

from tests.support.decoding import check_compatibility, record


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
    check_compatibility("AVRO", json.dumps(old), json.dumps(new), problem)

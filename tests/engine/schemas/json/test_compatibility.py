"""Which changes to a JSON Schema are compatible."""

import json

import pytest

from tests.support.decoding import check_compatibility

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
    check_compatibility("JSON", json.dumps(old), json.dumps(new), problem)

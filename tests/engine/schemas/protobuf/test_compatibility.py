"""Which changes to a Protobuf schema are compatible."""

import pytest

from tests.support.decoding import check_compatibility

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
    check_compatibility("PROTOBUF", PROTO, PROTO.replace(before, after), problem)

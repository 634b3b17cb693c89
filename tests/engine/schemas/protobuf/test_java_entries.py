"""Messages with Java's `map_entry` option, in the forms that its parser accepts."""

from lakestream.schemas.definitions import Definition, normalized, parse

TEXT = """syntax = "proto3";
message E {
  repeated LabelsEntry labels = 1 [json_name = "option map_entry = true;"];
  repeated .E.PairsEntry pairs = 2;
  message LabelsEntry { option map_entry = true; string key = 1; In value = 2; }
  message PairsEntry { option map_entry = true; In key = 1; In value = 2; }
  message In { option map_entry = false; }
}"""


def test_only_an_entry_that_a_map_could_have_becomes_one():
    given = Definition("PROTOBUF", TEXT)
    rewritten = Definition("PROTOBUF", normalized(given))
    assert "map<string, .E.In> labels" in rewritten.text
    for definition in given, rewritten:
        (message,) = parse(definition).file.message_type
        assert message.field[0].json_name == "option map_entry = true;"
        assert [
            (m.name, m.options.map_entry, len(m.reserved_range)) for m in message.nested_type
        ] == [
            ("LabelsEntry", True, 0),
            ("PairsEntry", False, 0),
            ("In", False, 0),
        ]

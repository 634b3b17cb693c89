"""Checks the compatibility of Protobuf schemas."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor as F

from lakestream.schemas.compatibility import CompatibilityCheck, at, subpath
from lakestream.schemas.errors import shorten

_PLAIN_INTEGERS = (F.TYPE_INT32, F.TYPE_UINT32, F.TYPE_INT64, F.TYPE_UINT64)
# Types that share an encoding can be read as one another.
_ENCODINGS = {
    **dict.fromkeys((*_PLAIN_INTEGERS, F.TYPE_BOOL, F.TYPE_ENUM), "a varint"),
    **dict.fromkeys((F.TYPE_SINT32, F.TYPE_SINT64), "a zigzag varint"),
    **dict.fromkeys((F.TYPE_FIXED32, F.TYPE_SFIXED32), "a fixed32"),
    **dict.fromkeys((F.TYPE_FIXED64, F.TYPE_SFIXED64), "a fixed64"),
    **dict.fromkeys((F.TYPE_STRING, F.TYPE_BYTES), "a string or bytes"),
    F.TYPE_FLOAT: "a float",
    F.TYPE_DOUBLE: "a double",
    F.TYPE_MESSAGE: "a message",
    F.TYPE_GROUP: "a group",
}
_DELIMITED = (F.TYPE_STRING, F.TYPE_BYTES, F.TYPE_MESSAGE, F.TYPE_GROUP)


class ProtobufCheck(CompatibilityCheck[Any]):
    """Checks that messages written under one file keep their meaning under another."""

    def of_files(self, reader: Any, writer: Any) -> list[str]:
        if reader.package != writer.package:
            return [f"the package {shorten(writer.package)} is now {shorten(reader.package)}"]
        return self._declared(reader.message_types_by_name, writer.message_types_by_name, "")

    def _declared(self, wanted: Any, written: Any, path: str) -> list[str]:
        found = []
        for name, message in written.items():
            if is_map_entry(message):
                continue
            if name not in wanted:
                found.append(f"the message {subpath(path, name)} is missing")
                continue
            found += self.problems(wanted[name], message, subpath(path, name))
            nested = wanted[name].nested_types_by_name, message.nested_types_by_name
            found += self._declared(*nested, subpath(path, name))
        return list(dict.fromkeys(found))

    def compare(self, reader: Any, writer: Any, path: str) -> list[str]:
        self.spend(len(reader.fields) + len(writer.fields))
        wanted, written = reader.fields_by_number, writer.fields_by_number
        found = [
            at(subpath(path, field.name), "it is required, and is in only one of the versions")
            for fields, others in ((wanted, written), (written, wanted))
            for number, field in fields.items()
            if field.is_required and number not in others
        ]
        for number, field in written.items():
            if number in wanted:
                found += self._fields(wanted[number], field, subpath(path, field.name))
        for oneof in reader.oneofs:
            before = [written[field.number] for field in oneof.fields if field.number in written]
            if len({field.containing_oneof or field for field in before}) > 1:
                found.append(at(subpath(path, oneof.name), "it joins fields that may all be set"))
        for oneof in writer.oneofs:
            if oneof.name in reader.oneofs_by_name:
                gone = [field for field in oneof.fields if field.number not in wanted]
                found += [at(subpath(path, f.name), "it is missing from its oneof") for f in gone]
        return found

    def _fields(self, reader: Any, writer: Any, path: str) -> list[str]:
        if _kind(reader) != _kind(writer):
            return [at(path, f"{_kind(writer)} cannot be read as {_kind(reader)}")]
        if reader.is_repeated != writer.is_repeated and reader.type not in _DELIMITED:
            return [at(path, "it is repeated in only one of the versions")]
        if reader.is_required and not writer.is_required:
            return [at(path, "it is required, and may not be written")]
        if reader.message_type is None:
            return []
        return self.problems(reader.message_type, writer.message_type, path)


def is_map_entry(message: Any) -> bool:
    return message is not None and bool(message.GetOptions().map_entry)


def _kind(field: Any) -> str:
    if is_map_entry(field.message_type):
        return "a map"
    named = f" {shorten(field.message_type.full_name)}" if field.message_type else ""
    return _ENCODINGS[field.type] + named

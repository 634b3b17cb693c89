"""Decodes Avro's binary encoding one value at a time, with work bounded by the value's size.

Logical types are left as they are written. A record or a map becomes a dict, and so does a union of
several non-null types, with the one member that is set. A string that is not UTF-8 becomes
`as_base64` of its bytes, and a map with such a key a list of pairs.
"""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

from lakestream.schemas.avro.schema import AvroType, member_names
from lakestream.schemas.columns.scalars import as_base64
from lakestream.schemas.errors import BadValue
from lakestream.schemas.limits import CELLS_PER_BYTE, FREE_CELLS, MAX_TEXT_DEPTH

_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")
_CUT_SHORT = "the Avro data ends too early"
_TOO_DEEP = f"its records are nested more than {MAX_TEXT_DEPTH} deep"


class Cursor:
    """Reads Avro's primitives from one value's bytes. Raises `BadValue` on malformed data."""

    __slots__ = ("_allowance", "_data", "depth", "position")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.position = 0
        self.depth = 0
        # Nulls and empty records take no bytes, so the end of the data does not bound them.
        self._allowance = 2 * FREE_CELLS + CELLS_PER_BYTE * len(data)

    def long(self) -> int:
        data, position = self._data, self.position
        try:
            byte = data[position]
            number, shift = byte & 0x7F, 7
            while byte > 0x7F:
                if shift > 63:
                    raise BadValue("an integer is longer than ten bytes")
                position += 1
                byte = data[position]
                number |= (byte & 0x7F) << shift
                shift += 7
        except IndexError:
            raise BadValue(_CUT_SHORT) from None
        self.position = position + 1
        number &= 0xFFFF_FFFF_FFFF_FFFF
        return (number >> 1) ^ -(number & 1)

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if size < 0 or self.position > len(self._data):
            raise BadValue(_CUT_SHORT)
        return self._data[start : self.position]

    def binary(self) -> bytes:
        return self.take(self.long())

    def string(self) -> Any:
        data = self.take(self.long())
        try:
            return data.decode()
        except UnicodeDecodeError:
            return as_base64(data)

    def boolean(self) -> bool:
        (byte,) = self.take(1)
        if byte > 1:
            raise BadValue("a boolean is neither 0 nor 1")
        return byte == 1

    def index(self, count: int, of: str) -> int:
        index = self.long()
        if not 0 <= index < count:
            raise BadValue(f"the {of} has no member {index}")
        return index

    def items(self) -> Iterator[int]:
        while count := self.long():
            if count < 0:
                self.long()  # A negative count is followed by the block's size in bytes.
            self.spend(abs(count))
            yield from range(abs(count))

    def spend(self, values: int) -> None:
        self._allowance -= values
        if self._allowance < 0:
            raise BadValue("it claims more values than a record of its size can hold")


_Reader: TypeAlias = Callable[[Cursor], Any]
_PRIMITIVES: dict[str, _Reader] = {
    "null": lambda _: None,
    "boolean": Cursor.boolean,
    "int": Cursor.long,
    "long": Cursor.long,
    "float": lambda cursor: _FLOAT.unpack(cursor.take(4))[0],
    "double": lambda cursor: _DOUBLE.unpack(cursor.take(8))[0],
    "bytes": Cursor.binary,
    "string": Cursor.string,
}


def parser(root: AvroType) -> Callable[[bytes], Any]:
    read = _reader(root, {})

    def parse(data: bytes) -> Any:
        cursor = Cursor(data)
        try:
            value = read(cursor)
        except RecursionError:
            raise BadValue(_TOO_DEEP) from None
        if cursor.position < len(data):
            raise BadValue(f"{len(data) - cursor.position} bytes follow the Avro data")
        return value

    return parse


def _reader(avro: AvroType, records: dict[AvroType, _Reader]) -> _Reader:
    members = [_reader(member, records) for member in avro.members]
    match avro.kind:
        case "record":
            return records.get(avro) or _record(avro, records)
        case "enum":
            symbols = avro.attributes["symbols"]
            return lambda cursor: symbols[cursor.index(len(symbols), "enum")]
        case "fixed":
            return lambda cursor: cursor.take(avro.attributes["size"])
        case "array":
            return lambda cursor: [members[0](cursor) for _ in cursor.items()]
        case "map":
            return partial(_map, members[0])
        case "union":
            return _union(avro, members)
    return _PRIMITIVES[avro.kind]


def _map(read_item: _Reader, cursor: Cursor) -> Any:
    pairs = [[cursor.string(), read_item(cursor)] for _ in cursor.items()]
    try:
        return dict(pairs)
    except TypeError:  # A key is not a string.
        return pairs


def _record(avro: AvroType, records: dict[AvroType, _Reader]) -> _Reader:
    fields: list[tuple[str, _Reader]] = []

    def read(cursor: Cursor) -> dict[str, Any]:
        cursor.spend(len(fields))
        cursor.depth += 1
        if cursor.depth > MAX_TEXT_DEPTH:
            raise BadValue(_TOO_DEEP)
        value = {name: read_field(cursor) for name, read_field in fields}
        cursor.depth -= 1
        return value

    records[avro] = read
    fields.extend((member.name, _reader(member.type, records)) for member in avro.fields)
    return read


def _union(avro: AvroType, members: list[_Reader]) -> _Reader:
    count = len(members)
    if sum(member.kind != "null" for member in avro.members) < 2:
        return lambda cursor: members[cursor.index(count, "union")](cursor)
    names = member_names(avro)

    def read(cursor: Cursor) -> dict[str, Any] | None:
        index = cursor.index(count, "union")
        value = members[index](cursor)
        return None if value is None else {names[index]: value}

    return read

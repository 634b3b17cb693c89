"""Parses the stand-in for a Protobuf message, one value at a time or in bulk.

In bulk, protobuf's own library first checks the values. It also rewrites them, so that ptars sees
only canonical input, unless the message is flat: then nothing merges, and the last value wins.
"""

from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import ptars
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import FieldDescriptor as F
from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.unknown_fields import UnknownFieldSet

from lakestream.schemas.columns.buffers import spans
from lakestream.schemas.columns.names import UNKNOWN
from lakestream.schemas.columns.scalars import as_base64, unchanged
from lakestream.schemas.errors import BadValue, InvalidSchema
from lakestream.schemas.protobuf.compatibility import is_map_entry

ROOT = "M0"

_Names: TypeAlias = Mapping[str, list[str]]  # The user's field names, for each message.
_Unpack: TypeAlias = Callable[[Any], Any]


def _link(file: FileDescriptorProto) -> Any:
    try:
        return DescriptorPool().AddSerializedFile(file.SerializeToString())
    except TypeError as error:
        raise InvalidSchema(str(error)[:300]) from None


def parser(file: FileDescriptorProto, names: _Names) -> Callable[[bytes], Any]:
    """Builds the function from a value to a dict. An unset field with presence is None."""
    root = _link(file).message_types_by_name[ROOT]
    # Under proto2, a string that is not UTF-8 is parsed, and comes out as bytes. A map could
    # not be asked for such a key, so there it is a list of its entries.
    lenient = FileDescriptorProto(name=file.name, syntax="proto2", message_type=file.message_type)
    for message in lenient.message_type:
        for entry in message.nested_type:
            entry.ClearField("options")
    readers = [
        (GetMessageClass(root), _Unpacker(names, checks_text=False).of(root)),
        (
            GetMessageClass(_link(lenient).message_types_by_name[ROOT]),
            _Unpacker(names, checks_text=True).of(root),
        ),
    ]

    def parse(data: bytes) -> Any:
        for message_class, unpack in readers:
            try:
                return unpack(message_class.FromString(data))
            except DecodeError:
                continue
        raise BadValue("it is not a valid Protobuf message of this type")

    return parse


class _Unpacker:
    """Builds the functions that turn a stand-in's messages into Python values."""

    def __init__(self, names: _Names, checks_text: bool) -> None:
        self._names, self._checks_text = names, checks_text

    def of(self, message: Any) -> _Unpack:
        named = list(zip(self._names[message.name], map(self._getter, message.fields), strict=True))

        def unpack(value: Any) -> dict[str, Any]:
            members = {name: get(value) for name, get in named}
            if len(UnknownFieldSet(value)):
                members[UNKNOWN] = _unknown_fields(value)
            return members

        return unpack

    def _item(self, field: Any) -> _Unpack:
        if field.message_type:
            return self.of(field.message_type)
        return _text if self._checks_text and field.type == F.TYPE_STRING else unchanged

    def _getter(self, field: Any) -> _Unpack:
        name, get = field.name, attrgetter(field.name)
        if is_map_entry(field.message_type):
            unpack = self._item(field.message_type.fields_by_number[2])
            entries = _checked_entries if self._checks_text else _entries
            return lambda value: entries(get(value), unpack)
        unpack = self._item(field)
        if field.is_repeated:
            return lambda value: list(map(unpack, get(value)))
        if field.has_presence:
            return lambda value: unpack(get(value)) if value.HasField(name) else None
        return get if unpack is unchanged else lambda value: unpack(get(value))


def _text(value: str | bytes) -> Any:
    return as_base64(value) if type(value) is bytes else value


def _entries(given: Any, unpack: _Unpack) -> Any:
    return {key: unpack(item) for key, item in given.items()}


def _checked_entries(given: Any, unpack: _Unpack) -> Any:
    pairs = [[_text(entry.key), unpack(entry.value)] for entry in given]
    return pairs if any(type(key) is dict for key, _ in pairs) else dict(pairs)


def _unknown_fields(message: Any) -> bytes:
    rest = type(message)()
    rest.CopyFrom(message)
    for field, _ in message.ListFields():
        rest.ClearField(field.name)
    encoded: bytes = rest.SerializeToString()
    return encoded


class BulkParser:
    """Parses many values into structs, as the first of these messages of a stand-in.

    A struct has the member `UNKNOWN`, in base64, if any of its values has unknown fields.
    """

    def __init__(self, stand_in: Sequence[DescriptorProto]) -> None:
        self._root, self._messages = stand_in[0], {message.name: message for message in stand_in}
        self._parsers: dict[str, BulkParser] = {}  # Of the root's fields, once they are needed.
        file = FileDescriptorProto(name="bulk.proto", syntax="proto3", message_type=stand_in)
        # Three readings of the same bytes: as the values, as their merge, and as their encodings.
        for name, label in ("Batch", F.LABEL_REPEATED), ("Merged", F.LABEL_OPTIONAL):
            rows = file.message_type.add(name=name).field.add(name="rows", number=1, label=label)
            rows.type, rows.type_name = rows.TYPE_MESSAGE, f".{self._root.name}"
        raw = file.message_type.add(name="Raw")
        raw.field.add(name="rows", number=1, label=F.LABEL_REPEATED, type=F.TYPE_BYTES)
        linked = _link(file)
        messages = linked.message_types_by_name
        self._is_flat = _is_flat(messages[self._root.name])
        batch = _link(_as_one_choice(file)) if self._is_flat else linked
        self._batch = GetMessageClass(batch.message_types_by_name["Batch"])
        self._merged = GetMessageClass(messages["Merged"])
        handlers = ptars.HandlerPool([linked])
        self._rows, self._encodings = (
            partial(_read_rows, handlers.get_for_message(messages[n])) for n in ("Batch", "Raw")
        )
        self._shortcut_held = True  # For the last values. It only chooses what to try first.

    def __call__(self, values: pa.Array) -> pa.Array:
        data = _as_repeated_field(values)
        if self._shortcut_held and self._is_ready(data):
            return self._rows(data)
        batch = self._batch.FromString(data)
        whole = batch.SerializeToString()
        batch.DiscardUnknownFields()
        known = batch.SerializeToString()
        self._shortcut_held = len(known) == len(whole) if self._is_flat else known == data
        rows = self._rows(data if self._is_flat else known)
        if len(known) == len(whole):
            return rows
        columns, wholes = _columns(rows), self._encodings(whole)
        if (unknown := _suffixes(wholes, self._encodings(known))) is not None:
            columns[UNKNOWN] = _in_base64(unknown)
        else:
            columns |= self._with_nested_unknowns(wholes, known)
        return pa.StructArray.from_arrays(list(columns.values()), list(columns))

    def _with_nested_unknowns(self, wholes: pa.Array, known: bytes) -> dict[str, pa.Array]:
        """Returns the columns that have unknown fields, and the values' own `UNKNOWN`."""
        if not (nested := _nested(self._root)):
            raise BadValue("a map's value has unknown fields")
        outer, without = _columns(self._outer(wholes)), _columns(self._outer._rows(known))
        columns = {UNKNOWN: outer[UNKNOWN]} if UNKNOWN in outer else {}
        for field in nested:
            name, encodings = field.name, outer[field.name]
            if encodings.equals(without[name]):
                continue
            if name not in self._parsers:
                self._parsers[name] = self._parser_of(self._messages[field.type_name[1:]])
            if field.label == F.LABEL_REPEATED:
                items = self._parsers[name](encodings.values)
                columns[name] = pa.ListArray.from_arrays(encodings.offsets, items)
            else:
                rows = pa.array(np.arange(len(wholes)), mask=encodings.is_null().to_numpy(False))
                columns[name] = self._parsers[name](encodings.fill_null(b"")).take(rows)
        return columns

    @cached_property
    def _outer(self) -> "BulkParser":
        """The parser that leaves the root's nested messages encoded."""
        root = deepcopy(self._root)
        for field in _nested(root):
            field.type = field.TYPE_BYTES
            field.ClearField("type_name")
        return self._parser_of(root)

    def _parser_of(self, root: DescriptorProto) -> "BulkParser":
        return BulkParser(list(self._tree(root)))

    def _tree(self, message: DescriptorProto) -> Iterator[DescriptorProto]:
        yield message
        for owner in message, *message.nested_type:
            for field in _nested(owner):
                yield from self._tree(self._messages[field.type_name[1:]])

    def _is_ready(self, data: bytes) -> bool:
        """Whether ptars can read the values as they are, and none has unknown fields."""
        message = (self._merged if self._is_flat else self._batch).FromString(data)
        before = message.SerializeToString() if self._is_flat else data
        message.DiscardUnknownFields()
        return bool(message.SerializeToString() == before)


def _nested(message: DescriptorProto) -> list[FieldDescriptorProto]:
    """The fields that hold messages, but for maps, whose entries are named `.M0.F1Entry`."""
    return [field for field in message.field if field.type_name.count(".") == 1]


def _columns(rows: pa.Array) -> dict[str, pa.Array]:
    return dict(zip(rows.type.names, rows.flatten(), strict=True))


def _as_one_choice(flat: FileDescriptorProto) -> FileDescriptorProto:
    """Puts all fields in one oneof, so that a message keeps little besides its unknown fields."""
    file = deepcopy(flat)
    root = file.message_type[0]
    root.ClearField("oneof_decl")
    if root.field:
        root.oneof_decl.add(name="choice")
    for field in root.field:
        field.oneof_index = 0
    return file


def _read_rows(handler: Any, data: bytes) -> pa.Array:
    return handler.list_to_record_batch([data]).column(0).values


def _suffixes(wholes: pa.Array, knowns: pa.Array) -> pa.Array | None:
    """The unknown fields of each message, which the library writes after the known ones.

    It is None if a nested message has unknown fields.
    """
    offsets, data = spans(wholes)
    cuts = np.repeat(offsets, 2)[:-1]
    cuts[1::2] += np.diff(spans(knowns)[0])
    halves = _binary(cuts, data)
    if not halves.take(np.arange(0, len(halves), 2)).equals(knowns):
        return None
    return halves.take(np.arange(1, len(halves), 2))


def _in_base64(values: pa.Array) -> pa.Array:
    """Encodes all values at once, each padded to whole groups of three. An empty one is null."""
    lengths = pc.binary_length(values).to_numpy()
    padding = -lengths % 3
    zeros = pa.array([b"", b"\0", b"\0\0"]).take(padding)
    offsets, data = spans(pc.binary_join_element_wise(values, zeros, b""))
    text = np.frombuffer(bytearray(b64encode(data[: offsets[-1]].tobytes())), np.uint8)
    offsets = offsets // 3 * 4
    for count in 1, 2:
        text[offsets[1:][padding >= count] - count] = ord("=")
    return pc.if_else(lengths > 0, _binary(offsets, text).view(pa.string()), None)


def _binary(offsets: Any, data: Any) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def _is_flat(message: Any) -> bool:
    return all(len(oneof.fields) == 1 for oneof in message.oneofs) and not any(
        field.message_type or field.is_repeated for field in message.fields
    )


def _as_repeated_field(values: pa.Array) -> bytes:
    """Joins the values as field 1 of a message, as protobuf's own library would."""
    lengths = pc.binary_length(values).to_numpy()
    size = max(int(lengths.max()).bit_length() - 1, 0) // 7 + 1
    heads = np.full((len(values), 1 + size), 0x0A, np.uint8)
    sizes = np.full(len(values), 2)
    for place in range(size):
        goes_on = lengths >> 7 * place > 0x7F
        heads[:, 1 + place] = lengths >> 7 * place & 0x7F | goes_on << 7
        sizes += goes_on
    used = heads.ravel() if size == 1 else heads[np.arange(1 + size) < sizes[:, None]]
    prefixes = _binary(np.concatenate([[0], np.cumsum(sizes)]), used)
    joined = pc.binary_join_element_wise(prefixes, values, b"")
    data: bytes = joined.buffers()[2].to_pybytes()
    return data

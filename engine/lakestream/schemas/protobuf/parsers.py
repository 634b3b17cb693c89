"""Parses the stand-in for a Protobuf message, one value at a time or in bulk.

In bulk, protobuf's own library first checks the values. It also rewrites them, so that ptars sees
only canonical input, unless the message is flat: then nothing merges, and the last value wins.
"""

from binascii import b2a_base64
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import ptars
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import FieldDescriptor as F
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.unknown_fields import UnknownFieldSet

from lakestream.schemas.columns.scalars import as_base64, unchanged
from lakestream.schemas.errors import BadValue, InvalidSchema
from lakestream.schemas.protobuf.compatibility import is_map_entry

# The member that holds the fields which a message's schema does not declare, as they were encoded.
# No declared field can have this name.
UNKNOWN = "unknown fields"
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
    """Parses many values into structs. `UNKNOWN` is there, in base64, if any value has it."""

    def __init__(self, stand_in: FileDescriptorProto) -> None:
        file = FileDescriptorProto.FromString(stand_in.SerializeToString())
        # Three readings of the same bytes: as the values, as their merge, and as their encodings.
        for name, label in ("Batch", F.LABEL_REPEATED), ("Merged", F.LABEL_OPTIONAL):
            rows = file.message_type.add(name=name).field.add(name="rows", number=1, label=label)
            rows.type, rows.type_name = rows.TYPE_MESSAGE, f".{ROOT}"
        raw = file.message_type.add(name="Raw")
        raw.field.add(name="rows", number=1, label=F.LABEL_REPEATED, type=F.TYPE_BYTES)
        linked = _link(file)
        messages = linked.message_types_by_name
        self._batch, self._merged, self._raw = (
            GetMessageClass(messages[name]) for name in ("Batch", "Merged", "Raw")
        )
        self._handler = ptars.HandlerPool([linked]).get_for_message(messages["Batch"])
        self._is_flat = _is_flat(messages[ROOT])

    def __call__(self, values: pa.Array) -> pa.Array:
        data = _as_repeated_field(values)
        if self._is_flat:
            merged = self._merged.FromString(data)
            size = merged.ByteSize()
            merged.DiscardUnknownFields()
            if merged.ByteSize() == size:
                return self._rows(data)
        batch = self._batch.FromString(data)
        whole = batch.SerializeToString()
        batch.DiscardUnknownFields()
        known = batch.SerializeToString()
        rows = self._rows(known)
        if len(known) == len(whole):
            return rows
        members = [*rows.flatten(), self._unknown(whole, known)]
        return pa.StructArray.from_arrays(members, [*rows.type.names, UNKNOWN])

    def _rows(self, data: bytes) -> pa.Array:
        return self._handler.list_to_record_batch([data]).column(0).values

    def _unknown(self, whole: bytes, known: bytes) -> pa.Array:
        """The library writes a message's unknown fields after its known ones."""
        wholes, knowns = (list(self._raw.FromString(data).rows) for data in (whole, known))
        if not all(map(bytes.startswith, wholes, knowns)):
            raise BadValue("a nested message has unknown fields")
        rests = map(bytes.removeprefix, wholes, knowns)
        return pa.array([b2a_base64(r, newline=False) if r else None for r in rests], pa.string())


def _is_flat(message: Any) -> bool:
    return all(len(oneof.fields) == 1 for oneof in message.oneofs) and not any(
        field.message_type or field.is_repeated for field in message.fields
    )


def _as_repeated_field(values: pa.Array) -> bytes:
    """Joins the values as field 1 of a message. Each length is a varint, padded to the longest."""
    lengths = pc.binary_length(values).to_numpy()
    size = int(lengths.max()).bit_length() // 7 + 1
    heads = np.full((len(values), 1 + size), 0x0A, np.uint8)
    for place in range(size):
        heads[:, 1 + place] = lengths >> 7 * place & 0x7F | (0x80 if place < size - 1 else 0)
    prefixes = pa.Array.from_buffers(pa.binary(1 + size), len(values), [None, pa.py_buffer(heads)])
    joined = pc.binary_join_element_wise(prefixes.cast(pa.binary()), values, b"")
    data: bytes = joined.buffers()[2].to_pybytes()
    return data

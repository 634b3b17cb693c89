"""Maps a Protobuf message to columns, and builds its one-by-one parser and its bulk parser.

Both parse a stand-in for the user's message that has the same encoding: a proto3 tree with no
enums, well-known types or recursion. The column types restore the meaning of those. In bulk,
protobuf's own library first checks the values. It also rewrites them, so that ptars sees only
canonical input, unless the message is flat: then nothing merges, and the last value wins.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from decimal import Decimal
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import ptars
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor as F
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.convert import Codec, checked_row
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Scalar, Struct
from lakestream.schemas.errors import BadValue, InvalidSchema
from lakestream.schemas.limits import ColumnBudget
from lakestream.schemas.protobuf.compatibility import is_map_entry
from lakestream.schemas.protobuf.schema import ProtobufSchema

_UINT64 = Scalar(pa.decimal128(20, 0), Decimal, read_all=lambda a: a.cast(pa.decimal128(20, 0)))
_SCALARS = {
    F.TYPE_BOOL: scalars.BOOLEAN,
    F.TYPE_STRING: scalars.STRING,
    F.TYPE_BYTES: scalars.BINARY,
    F.TYPE_FLOAT: scalars.FLOAT,
    F.TYPE_DOUBLE: scalars.DOUBLE,
    **dict.fromkeys((F.TYPE_INT32, F.TYPE_SINT32, F.TYPE_SFIXED32), scalars.INT),
    **dict.fromkeys((F.TYPE_INT64, F.TYPE_SINT64, F.TYPE_SFIXED64), scalars.LONG),
    **dict.fromkeys((F.TYPE_UINT32, F.TYPE_FIXED32), scalars.LONG),
    **dict.fromkeys((F.TYPE_UINT64, F.TYPE_FIXED64), _UINT64),
}


def _microseconds(seconds: int, nanos: int) -> int:
    if not 0 <= nanos < 10**9:
        raise BadValue("`nanos` is outside one second")
    if nanos % 1000:
        raise BadValue(scalars.TOO_FINE)
    return seconds * 10**6 + nanos // 1000


def _timestamps(array: pa.Array) -> pa.Array:
    seconds, nanos = array.flatten()
    micros = pc.divide(scalars.check_range(nanos, 0, 10**9 - 1), 1000)
    if pc.equal(pc.multiply(micros, 1000), nanos).false_count:
        raise BadValue(scalars.TOO_FINE)
    total = pc.add_checked(pc.multiply_checked(seconds, 10**6), micros)
    return scalars.TIMESTAMP_MICROS.read_array(total)


def _timestamp(value: dict[str, int]) -> Any:
    return scalars.TIMESTAMP_MICROS.read(_microseconds(value["seconds"], value["nanos"]))


def _date(value: dict[str, int]) -> int:
    try:
        return (date(value["year"], value["month"], value["day"]) - date(1970, 1, 1)).days
    except ValueError:
        raise BadValue("it is not a whole, valid date") from None


def _time(value: dict[str, int]) -> Any:
    if not (value["hours"] >= 0 and 0 <= value["minutes"] < 60 and 0 <= value["seconds"] < 60):
        raise BadValue("it is not a time of day")
    seconds = (value["hours"] * 60 + value["minutes"]) * 60 + value["seconds"]
    return scalars.TIME_MICROS.read(_microseconds(seconds, value["nanos"]))


# Messages that become one scalar, by name and fields: a lookalike with other fields does not.
_WELL_KNOWN = {
    ("google.protobuf.Timestamp", "seconds:int64 nanos:int32"): Scalar(
        scalars.UTC_TIMESTAMP, _timestamp, read_all=_timestamps
    ),
    ("google.type.Date", "year:int32 month:int32 day:int32"): Scalar(pa.date32(), _date),
    ("google.type.TimeOfDay", "hours:int32 minutes:int32 seconds:int32 nanos:int32"): Scalar(
        pa.time64("us"), _time
    ),
    ("confluent.type.Decimal", "value:binary precision:int64 scale:int32"): (
        scalars.variable_decimal(scalars.BINARY)
    ),
}
_WRAPPED = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes")
_WRAPPERS = {"google.type.Decimal", *(f"google.protobuf.{kind}Value" for kind in _WRAPPED)}
# For each message, ptars reserves 16 bytes times its highest field number, or aborts the process.
_MAX_BULK_FIELD_NUMBERS = 1 << 20
_AS_JSON = ("google.protobuf.Struct", "google.protobuf.Value", "google.protobuf.ListValue")


def codec(schema: ProtobufSchema, path: tuple[int, ...]) -> Codec:
    message = schema.message(path)
    if message is None:
        raise InvalidSchema(f"it has no message at index {'.'.join(map(str, path))}")
    builder = _StandIn()
    row = checked_row(builder.struct(message, 0, ()))
    batch = builder.file.message_type.add(name="Batch")
    batch.field.add(
        name="rows", number=1, label=F.LABEL_REPEATED, type=F.TYPE_MESSAGE, type_name=".M0"
    )
    pool = DescriptorPool()
    try:
        file = pool.AddSerializedFile(builder.file.SerializeToString())
    except TypeError as error:
        raise InvalidSchema(str(error)[:300]) from None
    one, many = (pool.FindMessageTypeByName(name) for name in ("M0", "Batch"))
    parse = partial(_parse, GetMessageClass(one), _unpacker(one, builder.names))
    numbers = sum(max((f.number for f in m.field), default=0) for m in builder.file.message_type)
    if not builder.suits_bulk or not row.fields or numbers > _MAX_BULK_FIELD_NUMBERS:
        return Codec(row, parse)
    handler = ptars.HandlerPool([file]).get_for_message(many)
    parse_all = partial(_parse_all, GetMessageClass(many), handler, _is_flat(one))
    return Codec(row, parse, parse_all)


def _is_flat(message: Any) -> bool:
    return all(len(oneof.fields) == 1 for oneof in message.oneofs) and not any(
        field.message_type or field.is_repeated for field in message.fields
    )


class _StandIn:
    """Builds the column types and the stand-in's descriptor together."""

    def __init__(self) -> None:
        self.file = FileDescriptorProto(name="stand-in.proto", syntax="proto3")
        self.names: dict[str, list[str]] = {}  # The user's field names, for each message.
        self.suits_bulk = True
        self._budget = ColumnBudget()

    def struct(self, message: Any, depth: int, parents: tuple[str, ...]) -> Struct:
        own = self.file.message_type.add(name=f"M{len(self.file.message_type)}")
        parents = (*parents, message.full_name)
        fields = [self._field(field, own, depth + 1, parents) for field in message.fields]
        # Each field with presence stands in a oneof: its own, or the one that it shares.
        oneofs: dict[Any, int] = {}
        for field, stand_in in zip(message.fields, own.field, strict=True):
            if field.has_presence and not field.is_repeated:
                group = field.containing_oneof or field
                stand_in.oneof_index = oneofs.setdefault(group, len(oneofs))
        for index in oneofs.values():
            own.oneof_decl.add(name=f"o{index}")
        self.names[own.name] = [field.name for field in message.fields]
        return Struct(tuple(fields), bulk_names=tuple(field.name for field in own.field))

    def _field(
        self, field: Any, owner: DescriptorProto, depth: int, parents: tuple[str, ...]
    ) -> Field:
        label = F.LABEL_REPEATED if field.is_repeated else F.LABEL_OPTIONAL
        own = owner.field.add(name=f"f{field.number}", number=field.number, label=label)
        column_type: ColumnType
        if is_map_entry(field.message_type):
            entry = owner.nested_type.add(name=f"F{field.number}Entry")
            entry.options.map_entry = True
            own.type, own.type_name = own.TYPE_MESSAGE, f".{owner.name}.{entry.name}"
            parts = field.message_type.fields_by_number
            if set(parts) != {1, 2} or parts[1].type not in _SCALARS:
                raise InvalidSchema(f"the map {field.name} is malformed")
            entry.field.add(name="key", number=1, label=F.LABEL_OPTIONAL, type=parts[1].type)
            item = entry.field.add(name="value", number=2, label=F.LABEL_OPTIONAL)
            item_type = self._value(parts[2], item, depth + 1, parents)
            column_type = Map(_SCALARS[parts[1].type], item_type)
        elif field.is_repeated:
            column_type = List(self._value(field, own, depth + 1, parents))
        else:
            column_type = self._value(field, own, depth, parents)
        return Field(field.name, column_type, metadata={"number": str(field.number)})

    def _value(self, field: Any, own: Any, depth: int, parents: tuple[str, ...]) -> ColumnType:
        self._budget.step(depth)
        own.type, message = field.type, field.message_type
        if field.enum_type:
            own.type = F.TYPE_INT32
            return _enum(field.enum_type)
        if message is None:
            return _SCALARS[field.type]
        if field.type == F.TYPE_GROUP:
            self.suits_bulk = False
        elif message.full_name in (*parents, *_AS_JSON):
            own.type = F.TYPE_BYTES
            return Scalar(pa.string(), partial(_json_text, GetMessageClass(message)))
        own.type_name = f".M{len(self.file.message_type)}"
        return _logical_type(message, self.struct(message, depth, parents))


def _logical_type(message: Any, struct: Struct) -> ColumnType:
    name = message.full_name
    if not struct.fields:
        return scalars.PRESENT
    if any(field.has_presence or field.is_repeated for field in message.fields):
        return struct
    if name in _WRAPPERS and list(struct.by_name) == ["value"]:
        inner = struct.fields[0].column_type
        return Scalar(
            inner.type,
            lambda value: struct.read(value)[0],
            read_all=lambda array: inner.read_array(array.flatten()[0]),
        )
    signature = " ".join(f"{member.name}:{member.column_type.type}" for member in struct.fields)
    known = _WELL_KNOWN.get((name, signature))
    if known is None:
        return struct
    return replace(known, read_all=lambda a: known.read_array(struct.read_array(a)))


def _enum(enum: Any) -> Scalar:
    """An enum is stored as its symbol, or as digits if the schema does not name the number."""
    names = {value.number: value.name for value in reversed(enum.values)}
    numbers, symbols = pa.array(names, pa.int32()), pa.array(names.values(), pa.string())

    def read_all(array: pa.Array) -> pa.Array:
        named = symbols.take(pc.index_in(array, numbers))
        if named.null_count == array.null_count:
            return named
        return pc.coalesce(named, array.cast(pa.string()))

    return Scalar(pa.string(), lambda number: names.get(number) or str(number), read_all=read_all)


def _json_text(message_class: Any, data: bytes) -> str:
    try:
        value = json_format.MessageToDict(
            message_class.FromString(data),
            preserving_proto_field_name=True,
            descriptor_pool=message_class.DESCRIPTOR.file.pool,
        )
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    except (DecodeError, json_format.Error, ValueError, TypeError, AttributeError, RecursionError):
        raise BadValue("the message is malformed, too deep, or has no JSON form") from None


def _unpacker(message: Any, names: dict[str, list[str]]) -> Callable[[Any], Any]:
    """Builds the function from a stand-in to a dict. An unset field with presence is None."""
    if message is None:
        return scalars.unchanged
    getters = [_getter(field, names) for field in message.fields]
    named = list(zip(names[message.name], getters, strict=True))
    return lambda value: {name: get(value) for name, get in named}


def _getter(field: Any, names: dict[str, list[str]]) -> Callable[[Any], Any]:
    name, get = field.name, attrgetter(field.name)
    if is_map_entry(field.message_type):
        unpack = _unpacker(field.message_type.fields_by_number[2].message_type, names)
        return lambda value: {key: unpack(item) for key, item in get(value).items()}
    unpack = _unpacker(field.message_type, names)
    if field.is_repeated:
        return lambda value: list(map(unpack, get(value)))
    if field.has_presence:
        return lambda value: unpack(get(value)) if value.HasField(name) else None
    return get


def _parse(message_class: Any, unpack: Callable[[Any], Any], data: bytes) -> Any:
    try:
        return unpack(message_class.FromString(data))
    except DecodeError:
        raise BadValue("it is not a valid Protobuf message of this type") from None


def _parse_all(batch_class: Any, handler: Any, flat: bool, values: pa.Array) -> pa.Array:
    # Joins the values as one repeated field. Each length is a varint, padded to the longest.
    lengths = pc.binary_length(values).to_numpy()
    size = int(lengths.max()).bit_length() // 7 + 1
    heads = np.full((len(values), 1 + size), 0x0A, np.uint8)
    for place in range(size):
        heads[:, 1 + place] = lengths >> 7 * place & 0x7F | (0x80 if place < size - 1 else 0)
    prefixes = pa.Array.from_buffers(pa.binary(1 + size), len(values), [None, pa.py_buffer(heads)])
    joined = pc.binary_join_element_wise(prefixes.cast(pa.binary()), values, b"")
    data = joined.buffers()[2].to_pybytes()
    batch = batch_class.FromString(data)
    if not flat:
        batch.DiscardUnknownFields()
        data = batch.SerializeToString()
    return handler.list_to_record_batch([data]).column(0).values

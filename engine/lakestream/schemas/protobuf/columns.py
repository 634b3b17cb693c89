"""Maps a Protobuf message to columns.

The parsers read a stand-in for the user's message that has the same encoding: a proto3 tree with no
enums, well-known types or recursion. The column types restore the meaning of those.
"""

from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.descriptor import FieldDescriptor as F
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass

from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.bulk_rescue import texts_where
from lakestream.schemas.columns.convert import Codec, checked_row
from lakestream.schemas.columns.names import UNKNOWN
from lakestream.schemas.columns.rescued import Cause, Rescued
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Scalar, Struct
from lakestream.schemas.errors import BadValue, InvalidSchema
from lakestream.schemas.limits import ColumnBudget
from lakestream.schemas.protobuf import well_known
from lakestream.schemas.protobuf.compatibility import is_map_entry
from lakestream.schemas.protobuf.parsers import BulkParser, parser
from lakestream.schemas.protobuf.schema import ProtobufSchema

_UINT64 = Scalar(pa.decimal128(20, 0), Decimal, read_all=lambda a: a.cast(pa.decimal128(20, 0)))
_SCALARS = {
    F.TYPE_BOOL: scalars.BOOLEAN,
    F.TYPE_STRING: scalars.in_utf8(scalars.STRING),
    F.TYPE_BYTES: scalars.BINARY,
    F.TYPE_FLOAT: scalars.FLOAT,
    F.TYPE_DOUBLE: scalars.DOUBLE,
    **dict.fromkeys((F.TYPE_INT32, F.TYPE_SINT32, F.TYPE_SFIXED32), scalars.INT),
    **dict.fromkeys((F.TYPE_INT64, F.TYPE_SINT64, F.TYPE_SFIXED64), scalars.LONG),
    **dict.fromkeys((F.TYPE_UINT32, F.TYPE_FIXED32), scalars.LONG),
    **dict.fromkeys((F.TYPE_UINT64, F.TYPE_FIXED64), _UINT64),
}
# For each message, ptars reserves 16 bytes times its highest field number, or aborts the process.
_MAX_BULK_FIELD_NUMBERS = 1 << 20


def codec(schema: ProtobufSchema, path: tuple[int, ...]) -> Codec:
    message = schema.message(path)
    if message is None:
        raise InvalidSchema(f"it has no message at index {'.'.join(map(str, path))}")
    builder = _StandIn()
    row = checked_row(builder.struct(message, 0, ()))
    parse = parser(builder.file, builder.names)
    numbers = sum(max((f.number for f in m.field), default=0) for m in builder.file.message_type)
    if not builder.suits_bulk or not row.fields or numbers > _MAX_BULK_FIELD_NUMBERS:
        return Codec(row, parse)
    return Codec(row, parse, BulkParser(builder.file.message_type))


class _Message(Struct):
    """A message, whose unknown fields are rescued."""

    def read_array(self, array: pa.Array, rescued: list[Rescued] | None = None) -> pa.Array:
        if UNKNOWN in array.type.names:
            if rescued is None:
                raise BadValue("a message has unknown fields")
            texts = array.field(UNKNOWN)
            found = texts_where(texts.is_valid(), texts, Cause.NO_COLUMN, "it has no column")
            rescued += (each.within(UNKNOWN) for each in found)
        return super().read_array(array, rescued)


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
        return _Message(tuple(fields), closed=True, bulk_names=tuple(f.name for f in own.field))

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
        elif message.full_name in (*parents, *well_known.AS_JSON):
            own.type = F.TYPE_BYTES
            return well_known.as_json(GetMessageClass(message))
        own.type_name = f".M{len(self.file.message_type)}"
        return well_known.logical_type(message, self.struct(message, depth, parents))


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

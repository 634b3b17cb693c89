"""The types that only JSON has, and the bulk parser of JSON values."""

import base64
import math
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from lakestream.schemas import scalars
from lakestream.schemas.conversion import FixedCodec
from lakestream.schemas.errors import BadValue
from lakestream.schemas.json import text
from lakestream.schemas.shapes import (
    PAYLOAD,
    Field,
    List,
    Scalar,
    Shape,
    Struct,
    checked_row,
    expected,
    members,
)

_DOUBLE_DIGITS = 17
_WHOLE_DOUBLES = 2**53


def _read_number(value: Any) -> float:
    """A fraction of up to 17 digits means the nearest double. Any other number must be a double."""
    if type(value) is float:
        return value
    if type(value) is not int and type(value) is not Decimal:
        raise expected("a number", value)
    number = Decimal(value)
    double = float(number)
    digits = len(number.as_tuple().digits)
    if not number or (digits <= _DOUBLE_DIGITS and 1e-300 < abs(double) < _WHOLE_DOUBLES):
        return double
    if math.isfinite(double) and (
        number == Decimal(repr(double)) or number == Decimal(f"{double:.{digits - 1}e}")
    ):
        return double
    raise BadValue("a double cannot hold the number exactly")


def _read_numbers(array: pa.Array) -> pa.Array:
    return scalars.check_range(array, 1 - _WHOLE_DOUBLES, _WHOLE_DOUBLES - 1)


NUMBER = Scalar(pa.float64(), _read_number, pa.float64(), _read_numbers)
JSON_TEXT = Scalar(pa.string(), text.write)


def in_base64(scalar: Scalar) -> Scalar:
    """A type that is carried by bytes, for JSON, which has none."""

    def read(value: Any) -> Any:
        if type(value) is not str:
            return scalar.read(value)
        try:
            return scalar.read(base64.b64decode(value, validate=True))
        except ValueError:
            raise BadValue("expected base64") from None

    return Scalar(scalar.type, read, pa.string())


def typed_codec(shape: Shape) -> FixedCodec:
    """A schema of something other than an object gives one column."""
    if isinstance(shape, Struct):
        return FixedCodec(checked_row(shape), text.parse, bulk_parser(shape))
    row = Struct((Field(PAYLOAD, shape),), prepare=lambda value: {PAYLOAD: value})
    return FixedCodec(checked_row(row), text.parse)


def bulk_parser(row: Struct) -> Callable[[pa.Array], pa.Array] | None:
    wire = _wire_type(row)
    if wire is None:
        return None
    shapes = _within(row)
    closed = any(isinstance(shape, Struct) and shape.closed for shape in shapes)
    options = pyarrow.json.ParseOptions(
        explicit_schema=pa.schema(wire), unexpected_field_behavior="error" if closed else "ignore"
    )
    return partial(_parse_all, options, any(shape.type == pa.float64() for shape in shapes))


def _within(shape: Shape) -> list[Shape]:
    return [shape, *(below for member in members(shape) for below in _within(member))]


def _wire_type(shape: Shape) -> pa.DataType | None:
    if isinstance(shape, Scalar):
        return None if shape.wire == pa.binary() else shape.wire
    wires = [_wire_type(member) for member in members(shape)]
    if any(wire is None for wire in wires):
        return None
    if isinstance(shape, List):
        return pa.list_(wires[0])
    if isinstance(shape, Struct) and not shape.prepare:
        return pa.struct(zip(shape.by_name, wires, strict=True))
    return None


class _AnyObject(msgspec.Struct, gc=False):
    pass


_check_object = msgspec.json.Decoder(_AnyObject).decode

# Numbers that Arrow would round without a word: those of over 17 digits, and the very small.
_DOUBTFUL_NUMBER = "|".join(
    [
        *(rf"[1-9][0-9]{{{whole - 1}}}\.[0-9]{{{18 - whole}}}" for whole in range(1, 18)),
        r"\.0*[1-9][0-9]{17}",
        r"\.0{18}",
        r"[0-9]{18}[.eE]",
        r"[0-9][eE]-0*[1-9][0-9]{2,}[\s,}\]]",
    ]
)


def _parse_all(options: Any, has_doubles: bool, values: pa.Array) -> pa.Array:
    # Arrow reads a stream of documents, so its rows line up only if each value is one object.
    deque(map(_check_object, values.to_pylist()), maxlen=0)
    values.cast(pa.string())  # UTF-8, also in the fields that Arrow skips
    if has_doubles and pc.match_substring_regex(values, _DOUBTFUL_NUMBER).true_count:
        raise BadValue("a number needs a closer look")
    lines = pc.binary_join_element_wise(values, b"", b"\n")
    data = lines.buffers()[2]
    table = pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=data.size + 1),
        options,
    )
    if not table.num_columns:
        return pa.array([()] * len(values), pa.struct([]))
    (batch,) = table.combine_chunks().to_batches()
    return batch.to_struct_array()

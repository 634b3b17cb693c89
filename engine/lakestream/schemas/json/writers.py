"""Writes Arrow values as JSON text, which `readers` reads back unchanged."""

import base64
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.policy import TimeUnit
from lakestream.schemas.columns.buffers import concatenated
from lakestream.schemas.columns.hints import DIGITS, JSON, Hints
from lakestream.schemas.columns.iso_text import DAY_MICROS
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.rescued import quoted
from lakestream.schemas.columns.scalars import decimal_text
from lakestream.schemas.columns.types import null_mask

_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def json_of(array: pa.Array, hints: Hints | None = None, field: tuple[str, ...] = ()) -> pa.Array:
    """Returns each value as JSON, or null for a null. Null members are left out.

    Under the `hints` that made a column, a value is written as it came: JSON as it is, and a time
    as a number in its unit. `field` is the array's own name for them.
    """
    types, type_ = pa.types, array.type
    if types.is_struct(type_):
        return _objects(array, hints, field)
    if types.is_list(type_) or types.is_map(type_):
        return _containers(array, hints, field)
    hint = hints.get(".".join(field)) if hints else None
    if hint and hint.primitive == JSON and type_ == pa.string():
        return array
    if hint and hint.unit and types.is_temporal(type_):
        return counts_of(array, hint.unit)
    texts = text_of(array)
    if types.is_floating(type_):
        return pc.if_else(pc.is_finite(array), texts, quoted(texts))
    is_bare = types.is_boolean(type_) or types.is_integer(type_) or types.is_decimal(type_)
    return texts if is_bare else quoted(texts)


def text_of(array: pa.Array) -> pa.Array:
    """Returns values without members as text: times in ISO form, and bytes in base64."""
    types, type_ = pa.types, array.type
    if types.is_binary(type_) or types.is_fixed_size_binary(type_):
        values = array.to_pylist()
        return pa.array([v if v is None else base64.b64encode(v) for v in values], pa.string())
    texts = array.cast(pa.string())
    if types.is_timestamp(type_):
        texts = pc.replace_substring(texts, " ", "T")
        return pc.replace_substring_regex(texts, r"\.0+(Z?)$", r"\1")
    if types.is_decimal(type_) and pc.match_substring(texts, "E").true_count:
        values = array.to_pylist()
        return pa.array([v if v is None else decimal_text(v) for v in values], pa.string())
    if types.is_floating(type_) and pc.is_finite(array).false_count:
        return pa.array([_NOT_FINITE.get(text, text) for text in texts.to_pylist()], pa.string())
    return texts


def _objects(array: pa.Array, hints: Hints | None, field: tuple[str, ...]) -> pa.Array:
    members = []
    for member, values in zip(array.type, array.flatten(), strict=True):
        name = field_name(member.name)
        key = quoted(pa.array([name]))[0].as_py()
        members.append(
            concatenated(f",{key}:", json_of(values, hints, (*field, name))).fill_null("")
        )
    objects = concatenated("{", pc.utf8_slice_codeunits(concatenated(*members), 1), "}")
    return pc.if_else(array.is_valid(), objects, pa.scalar(None, pa.string()))


def _containers(array: pa.Array, hints: Hints | None, field: tuple[str, ...]) -> pa.Array:
    bounds = array.offsets.to_numpy()
    entries = array.values.slice(bounds[0], bounds[-1] - bounds[0])
    if pa.types.is_map(array.type):
        keys, values = entries.flatten()
        items = concatenated(
            quoted(text_of(keys)), ":", json_of(values, hints, field).fill_null("null")
        )
        opening, closing = "{", "}"
    else:
        items, opening, closing = json_of(entries, hints, field).fill_null("null"), "[", "]"
    lists = pa.ListArray.from_arrays(bounds - bounds[0], items, mask=null_mask(array))
    return concatenated(opening, pc.binary_join(lists, ","), closing)


def counts_of(array: pa.Array, unit: TimeUnit) -> pa.Array:
    """Returns dates or times as JSON numbers, which count units since 1970 or midnight."""
    is_date = pa.types.is_date(array.type)
    micros, shift = DAY_MICROS if is_date else 1, DIGITS[unit] - 6

    def text(count: int) -> str:
        return decimal_text(Decimal(count * micros).scaleb(shift).normalize())

    counts = array.view(pa.int32() if is_date else pa.int64()).to_pylist()
    return pa.array([None if count is None else text(count) for count in counts], pa.string())

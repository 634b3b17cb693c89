"""Turns MongoDB's extended JSON, in its canonical, relaxed and strict forms, into plain JSON.

A date, a decimal or bytes have no form of their own there, so their fields get hints.
"""

import base64
import functools
import json
import math
import re
import uuid
from collections import defaultdict
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa

from lakestream.schemas.columns import iso_text
from lakestream.schemas.columns.hints import EXACT_NUMBER, Hint, Hints
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.scalars import UTC_TIMESTAMP
from lakestream.schemas.errors import OverLimit
from lakestream.schemas.limits import MAX_TEXT_DEPTH
from lakestream.tables.toolkit.columns import kind, leaves

_MAX_HINTS = 100  # In one slice. With more, the names are likely to be data.
_MAX_PATHS = 100_000
_INTEGER = re.compile("-?[0-9]{1,19}")
_NUMBER = re.compile(r"-?[0-9]{1,400}(\.[0-9]{1,400})?([eE][+-]?[0-9]{1,5})?")
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_PLAIN_NUMBER = pa.float64()

_Path = tuple[str | None, ...]  # None stands for the items of an array.
_Typed = tuple[Any, pa.DataType | None]  # A plain value, and the type that it does not show.


class DocumentReader:
    """Reads documents for a table with these columns and hints, and notes their fields' types."""

    def __init__(self, columns: pa.Schema, given: Hints) -> None:
        self._columns, self._hinted = columns, tuple(f"{name}." for name in given)
        self._has_bytes = any(pa.binary() in leaves(column.type) for column in columns)
        self._holds_bytes = functools.lru_cache(_MAX_PATHS)(self._is_of_bytes)
        self._types: dict[_Path, set[pa.DataType | None]] = defaultdict(set)

    def read(self, document: dict[str, Any]) -> dict[str, Any]:
        return {name: self._plain(value, (name,)) for name, value in document.items()}

    def canonical(self, value: Any, depth: int = 0) -> Any:
        """The one form of an `_id`, however it is spelled. Those of different types differ."""
        _check(depth)
        if type(value) is list:
            return [self.canonical(item, depth + 1) for item in value]
        if type(value) is not dict:
            return value
        if (typed := _unwrapped(value)) is None:
            return {name: self.canonical(item, depth + 1) for name, item in value.items()}
        plain, type_ = typed
        if type_ == UTC_TIMESTAMP and (moment := iso_text.parse_moment(plain)):
            plain = (moment.micros - (moment.offset or 0)) // 1000
        elif type_ == pa.binary() and (subtype := _parts_of(value)[1]).strip("0"):
            return {"$binary": plain, "$type": subtype.lower().zfill(2)}
        return plain if type_ == _PLAIN_NUMBER else {min(value): plain}

    def hints(self) -> Hints:
        """Hints for the fields without a column or a hint, whose values all had one such type."""
        hints = {}
        for path, seen in self._types.items():
            types = seen - {_PLAIN_NUMBER} if EXACT_NUMBER in seen else seen
            names = [name for name in path if name is not None]
            if len(types) > 1 or (type_ := next(iter(types))) in (None, _PLAIN_NUMBER):
                continue
            if not _has_column(self._columns, names) and not self._is_hinted(names):
                while path[-1] is None:
                    path, type_ = path[:-1], pa.list_(type_)
                hints[".".join(names)] = Hint(type_)
        return hints if len(hints) <= _MAX_HINTS else dict(list(hints.items())[:_MAX_HINTS])

    def _plain(self, value: Any, path: _Path) -> Any:
        _check(len(path))
        if value is None:
            return None
        if type(value) is list:
            return [self._plain(item, (*path, None)) for item in value]
        type_ = _PLAIN_NUMBER if type(value) in (int, Decimal, float) else None
        if type(value) is dict:
            if typed := _unwrapped(value):
                is_binary = "$binary" in value and self._has_bytes and self._holds_bytes(path)
                # A UUID is text, except among other bytes.
                value, type_ = (_parts_of(value)[0], pa.binary()) if is_binary else typed
            else:
                value = {name: self._plain(item, (*path, name)) for name, item in value.items()}
        if path in self._types or len(self._types) < _MAX_PATHS:
            self._types[path].add(type_)
        if type(value) is float and not math.isfinite(value):
            return msgspec.Raw(json.dumps(value).encode())
        is_text = type(value) is str and type_ in (None, EXACT_NUMBER)
        if self._has_bytes and is_text and self._holds_bytes(path):
            # The decoder reads such a column from base64, which an ObjectId or a word may resemble.
            return base64.b64encode(value.encode(errors="surrogatepass")).decode()
        return value

    def _is_hinted(self, names: list[str]) -> bool:
        return f"{'.'.join(names)}.".startswith(self._hinted)

    def _is_of_bytes(self, path: _Path) -> bool:
        """Whether earlier documents gave this place a binary column."""
        type_: pa.DataType | None = pa.struct(self._columns)
        for name in path:
            type_ = None if type_ is None else _below(type_, name)
        return type_ == pa.binary() and not self._is_hinted([n for n in path if n is not None])


def _unwrapped(value: dict[str, Any]) -> _Typed | None:
    """The value that a wrapper such as `{"$oid": ...}` stands for, if the object is one."""
    if len(value) > 2 or not next(iter(value), "").startswith("$"):
        return None
    match value:
        case {"$binary": str(data), "$type": str(subtype)}:
            return _binary(data, subtype)
        case {"$regex": str(pattern), "$options": str(options)}:
            return {"pattern": pattern, "options": options}, None
    if len(value) > 1:
        return None
    match next(iter(value.items())):
        case "$oid" | "$symbol" | "$code" | "$uuid", str(text):
            return text, None
        case "$numberInt" | "$numberLong", str(text) if _INTEGER.fullmatch(text):
            return int(text), _PLAIN_NUMBER
        case "$numberDouble", str(text) if text in _NOT_FINITE:
            return float(text), _PLAIN_NUMBER
        case "$numberDouble", str(text) if _NUMBER.fullmatch(text):
            return Decimal(repr(float(text))), _PLAIN_NUMBER
        case "$numberDecimal", str(text):
            return Decimal(text) if _NUMBER.fullmatch(text) else text, EXACT_NUMBER
        case "$date", str(text):
            return text, UTC_TIMESTAMP
        case "$date", int(millis) if abs(millis) <= 2**63:
            return iso_text.moment_text(millis, 3, "Z"), UTC_TIMESTAMP
        case "$date", {"$numberLong": str(text)} if _INTEGER.fullmatch(text):
            return iso_text.moment_text(int(text), 3, "Z"), UTC_TIMESTAMP
        case "$binary", {"base64": str(data), "subType": str(subtype)}:
            return _binary(data, subtype)
        case "$regularExpression", {"pattern": str(pattern), "options": str(options)}:
            return {"pattern": pattern, "options": options}, None
        case "$timestamp", {"t": int(seconds), "i": int(increment)}:
            return {"t": seconds, "i": increment}, None
        case "$undefined", True:
            return None, None
    return None


def _binary(data: str, subtype: str) -> _Typed:
    if subtype in ("04", "4") and re.fullmatch("[A-Za-z0-9+/]{22}==", data):
        return str(uuid.UUID(bytes=base64.b64decode(data))), None
    return data, pa.binary()


def _parts_of(wrapper: dict[str, Any]) -> tuple[str, str]:
    """The base64 and the subtype of a `$binary`."""
    data = wrapper["$binary"]
    return (data, wrapper["$type"]) if type(data) is str else (data["base64"], data["subType"])


def _below(type_: pa.DataType, name: str | None) -> pa.DataType | None:
    """The type of a member, or of the items if `name` is None."""
    if name is None:
        return type_.value_type if kind(type_) == "list" else None
    if kind(type_) == "struct":
        return next((member.type for member in type_ if field_name(member.name) == name), None)
    return type_.item_type if kind(type_) == "map" else None


def _has_column(columns: pa.Schema, names: list[str]) -> bool:
    type_: pa.DataType | None = pa.struct(columns)
    for name in names:
        while type_ is not None and kind(type_) == "list":
            type_ = type_.value_type
        if type_ is None or kind(type_) != "struct":
            break
        type_ = _below(type_, name)
    return type_ is not None


def _check(depth: int) -> None:
    if depth > MAX_TEXT_DEPTH:
        raise OverLimit(f"the JSON is nested more than {MAX_TEXT_DEPTH} deep")

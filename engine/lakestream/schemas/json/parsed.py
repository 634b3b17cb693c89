"""Parses JSON for the bulk reader, and takes the values apart one field at a time.

A number with a fraction or an exponent stays its own text, a `Raw`, so no digit of it is lost.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial, reduce
from itertools import chain, compress, repeat
from operator import iadd
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw
from msgspec.structs import astuple

from lakestream.schemas import json_text
from lakestream.schemas.columns.buffers import spans
from lakestream.schemas.columns.half_pairs import Cut, mended
from lakestream.schemas.columns.rescued import Positions
from lakestream.schemas.json.numbers import WHOLE_DOUBLES, Mask

_decode = msgspec.json.Decoder(float_hook=Raw).decode
_encoder = msgspec.json.Encoder()
_RARE = 4  # A name is looked up in each object if at least one in these has it.


class NotFinite(Enum):
    """What Python writes for a double that is no JSON number. It is encoded as a string."""

    NAN = "NaN"
    INFINITY = "Infinity"
    MINUS_INFINITY = "-Infinity"


_decode_leniently = partial(json.loads, parse_float=Raw, parse_constant=NotFinite)

# Only a typed parser gives floats, and only for texts that have no long numbers.
PRIMITIVES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_KINDS = (type(None), *PRIMITIVES, Raw, NotFinite, list, dict)
_CODES = {kind: code for code, kind in enumerate(_KINDS)}


def parse(data: bytes) -> tuple[Any, list[Cut]]:
    """Takes and raises what `json_text.parse` does, but mends half a surrogate pair."""
    try:
        return _decode(data), []
    except (ValueError, RecursionError):
        try:
            json_text.parse(data)
        except json_text.HalfPair:
            return mended(_decode_leniently(data))
    return _decode_leniently(data), []


def parse_all(texts: list[bytes]) -> list[Any] | None:
    """Like `parse` for each text, or None if any needs a closer look."""
    try:
        return list(map(_decode, texts))
    except (ValueError, RecursionError):
        return None


def for_reading(value: Any) -> Any:
    """The value as a column type's `read` takes it. Raises `ArithmeticError` on a vast exponent."""
    kind = type(value)
    if kind is Raw:
        return Decimal(bytes(value).decode())
    if kind is list:
        return list(map(for_reading, value))
    if kind is dict:
        return {name: for_reading(item) for name, item in value.items()}
    return float(value.value) if kind is NotFinite else value


def nested_beyond(level: list[Any], depth: int) -> bool:
    """Whether any of the values holds one with more than `depth` arrays and objects around it."""
    for _ in range(depth + 1):
        below = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not (level := list(chain.from_iterable(below))):
            return False
    return True


@dataclass(frozen=True)
class Shape:
    """What a typed parser guarantees of the values of one field."""

    python: Any  # The type that it decodes them to.
    kind: type | None = None  # Of those that are not null, if it is known.
    members: Mapping[str, Shape] = field(default_factory=dict)  # If they are msgspec's structs.
    item: Shape | None = None
    depth: int | None = None  # How deep they may be, if the parser does not see to it.


ANY = Shape(Any)


class NeedsAnotherParser(Exception):
    """A typed parser has given values that cannot be read, or rescued, without their texts."""


class Part(NamedTuple):
    """Some of a column's values, and their rows, unless they are all of them."""

    rows: Positions | None
    values: Values


class Values:
    """The values of one field in many records. Each way of taking them apart is done only once."""

    def __init__(self, items: list[Any], shape: Shape = ANY) -> None:
        self.items, self.shape = items, shape
        self._members: dict[str, Part] = {}
        if shape.python is Raw:
            self._parse_raws()
        if shape.depth is not None and not self.kinds.isdisjoint((list, dict)):  # noqa: SIM102
            if nested_beyond(self.items, shape.depth):
                raise NeedsAnotherParser

    def _parse_raws(self) -> None:
        """Parses values that the parser has passed over, unless they are all short numbers."""
        texts = self.texts
        if 0 < len(texts) == len(self.items) and _are_fractions(texts):
            self._split = None
            return
        self.items, self.shape = _decode(_encoder.encode(self.items)), ANY
        del self.texts

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def kinds(self) -> set[type]:
        """The kinds that the values may have, but for null."""
        if self.shape.kind:
            return {self.shape.kind}
        return set(map(type, self.items)) - {type(None)}

    @cached_property
    def array(self) -> pa.Array | None:
        """The values with their nulls, if they are of one primitive kind that Arrow holds."""
        if len(self.kinds) != 1 or (arrow := PRIMITIVES.get(next(iter(self.kinds)))) is None:
            return None
        try:
            return _checked(pa.array(self.items, arrow))
        except OverflowError:
            return None

    @property
    def parts(self) -> dict[type, Part]:
        """The values that are not null, by kind, in the order in which the kinds first come."""
        # A part that is the whole is not kept, since only the garbage collector would free it.
        return dict.fromkeys(self.kinds, Part(None, self)) if self._split is None else self._split

    @cached_property
    def _split(self) -> dict[type, Part] | None:
        items, kinds = self.items, self.kinds
        if len(kinds) == 1:
            if all(items) or all(present := [item is not None for item in items]):
                return None if items else {}
            masks = dict.fromkeys(kinds, np.array(present))
        else:
            codes = np.frombuffer(bytes(map(_CODES.__getitem__, map(type, items))), np.uint8)
            masks = {kind: codes == _CODES[kind] for kind in kinds}
        ordered = sorted(masks.items(), key=lambda each: int(each[1].argmax()))
        return {kind: self.where(mask, kind) for kind, mask in ordered if mask.any()}

    def where(self, chosen: Mask, kind: type) -> Part:
        """Returns the chosen values, which must all be of that kind."""
        shape = self.shape if self.shape.members or self.shape.item else Shape(Any, kind)
        values = Values(list(compress(self.items, chosen.tolist())), shape)
        return Part(np.flatnonzero(chosen), values)

    @cached_property
    def texts(self) -> pa.Array:
        """Each value as JSON."""
        if self.shape.members or self.shape.item:
            raise NeedsAnotherParser
        lines = _encoder.encode_lines(self.items)
        ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
        offsets = np.zeros(len(ends) + 1, np.int32)
        offsets[1:] = ends - np.arange(len(ends))
        data = lines.replace(b"\n", b"")
        return pa.StringArray.from_buffers(len(ends), pa.py_buffer(offsets), pa.py_buffer(data))

    # The rest is for values that are all arrays or all objects.

    @cached_property
    def offsets(self) -> Positions:
        offsets = np.zeros(len(self) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, self.items), np.int64, len(self)), out=offsets[1:])
        return offsets

    @cached_property
    def elements(self) -> Values:
        """The items of the arrays, or the values of the objects, one after another."""
        inner: Iterable[Any] = map(dict.values, self.items) if dict in self.kinds else self.items
        return Values(_chained(inner), self.shape.item or ANY)

    @cached_property
    def keys(self) -> list[str]:
        """The key of each of `elements`."""
        return list(chain.from_iterable(self.items))

    @cached_property
    def names(self) -> Collection[str]:
        """The names that the objects may have, in the order in which they first come."""
        return self.shape.members or self.counts

    @cached_property
    def counts(self) -> Counter[str]:
        """How many of the objects have each name, unless they are msgspec's structs."""
        return Counter(self.keys)

    def _is_rare(self, name: str) -> bool:
        return self.counts[name] * _RARE < len(self.items)

    def member(self, name: str) -> Part:
        """Returns the values under one of `names`."""
        if (part := self._members.get(name)) is None:
            if self.shape.members:
                self._members = self._typed_members()
                part = self._members[name]
            elif self._is_rare(name):
                places = self._rare_places[name]
                found = map(self.elements.items.__getitem__, places)
                part = Part(self.owners[places], Values(list(found), self.shape.item or ANY))
            else:
                found = map(dict.get, self.items, repeat(name))
                part = Part(None, Values(list(found), self.shape.item or ANY))
            self._members[name] = part
        return part

    def _typed_members(self) -> dict[str, Part]:
        members, cells = self.shape.members, _chained(map(astuple, self.items))
        return {
            name: Part(None, Values(cells[number :: len(members)], shape))
            for number, (name, shape) in enumerate(members.items())
        }

    def places_of(self, names: Iterable[str]) -> list[int]:
        """The indexes of the `elements` that are under these names."""
        chosen = bytes(map(set(names).__contains__, self.keys))
        places: list[int] = np.flatnonzero(np.frombuffer(chosen, np.bool_)).tolist()
        return places

    @cached_property
    def owners(self) -> Positions:
        """The row of each of `elements`."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @cached_property
    def _rare_places(self) -> dict[str, list[int]]:
        places, keys = defaultdict(list), self.keys
        for place in self.places_of(filter(self._is_rare, self.counts)):
            places[keys[place]].append(place)
        return places


def _chained(groups: Iterable[Iterable[Any]]) -> list[Any]:
    """All their items. For lists and tuples it is faster than `chain`."""
    return reduce(iadd, groups, [])


def _checked(array: pa.Array) -> pa.Array:
    if array.type == pa.float64() and (np.abs(array.to_numpy(False)) >= WHOLE_DOUBLES).any():
        raise NeedsAnotherParser
    return array


def _are_fractions(texts: pa.Array) -> bool:
    """Whether all are numbers, and none is an integer that a double may not hold."""
    offsets, data = spans(texts)
    first = data[offsets[:-1]]
    if not ((first >= ord("-")) & (first <= ord("9"))).all():
        return False
    doubtful = np.diff(offsets) >= len(str(WHOLE_DOUBLES))
    if doubtful.any():
        doubtful &= pc.find_substring(texts, ".").to_numpy() < 0
    return not (
        doubtful.any()
        and pc.ascii_is_decimal(pc.ascii_ltrim(texts.filter(doubtful), "-")).true_count
    )

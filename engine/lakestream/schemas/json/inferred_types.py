"""Chooses the columns of plain JSON from a call's census, within the limit of columns."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from lakestream.schemas.columns import scalars
from lakestream.schemas.columns.hints import EXACT_NUMBER, Hint
from lakestream.schemas.columns.types import ColumnType, Field, List, Map, Scalar, Struct
from lakestream.schemas.errors import BadValue
from lakestream.schemas.json import data_keys, plain
from lakestream.schemas.json.census import Census, Kind, Seen
from lakestream.schemas.json.readers import reader_of
from lakestream.schemas.limits import MAX_INFERRED_COLUMNS, RESERVED_COLUMNS

_EXACT = plain.decimal(EXACT_NUMBER.precision, EXACT_NUMBER.scale)
_WHOLE = plain.decimal(scalars.MAX_PRECISION, 0)
_FOR_DATA = MAX_INFERRED_COLUMNS - RESERVED_COLUMNS
_is_integer = re.compile("0|-?[1-9][0-9]{0,18}").fullmatch


@dataclass(eq=False)
class _Leaf:
    """A column that the row may get."""

    column_type: ColumnType
    is_kept: bool  # Whatever the limit, as the table or a hint has it.
    values: int = 0  # In how many records it may be.
    is_data: bool = False  # It is under a key that seems to be data,
    is_usual: bool = False  # but that the call's objects mostly have.


@dataclass(eq=False)
class _Branch:
    """A struct, list or map that the row gets if it gets any column within it."""

    container: ColumnType  # With any item or members.
    members: dict[str, _Leaf | _Branch] = field(default_factory=dict)


def row_type(census: Census) -> Struct:
    root = _Planner(short_of_room=False).struct(census)
    if not _all_fit(list(_leaves(root))):
        root = _Planner(short_of_room=True).struct(census)
        _choose(list(_leaves(root)), set(root.members.values()))
    else:
        for leaf in _leaves(root):
            leaf.is_kept = True
    built = _built(root)
    return built if isinstance(built, Struct) else Struct((), closed=True)


def _all_fit(leaves: list[_Leaf]) -> bool:
    new = [leaf for leaf in leaves if not leaf.is_kept]
    rare_data = any(leaf.is_data and not leaf.is_usual for leaf in new)
    return not new or len(leaves) <= (_FOR_DATA if rare_data else MAX_INFERRED_COLUMNS)


def _choose(leaves: list[_Leaf], top: set[_Leaf | _Branch]) -> None:
    """Gives the room that is left to ordinary fields first: the `top` ones, then the frequent."""
    kept = [leaf for leaf in leaves if leaf.is_kept]
    count = len(kept)
    # Where keys that are data have already taken the reserve, it is made anew past the limit.
    taken = sum(leaf.is_data for leaf in kept) > _FOR_DATA
    for leaf in sorted(leaves, key=lambda leaf: (leaf.is_data, leaf not in top, -leaf.values)):
        limit = _FOR_DATA if leaf.is_data else MAX_INFERRED_COLUMNS + taken * RESERVED_COLUMNS
        if not leaf.is_kept and count < limit:
            leaf.is_kept = True
            count += 1


def _leaves(node: _Leaf | _Branch) -> Iterator[_Leaf]:
    if isinstance(node, _Leaf):
        yield node
    else:
        for member in node.members.values():
            yield from _leaves(member)


def _built(node: _Leaf | _Branch) -> ColumnType | None:
    if isinstance(node, _Leaf):
        return node.column_type if node.is_kept else None
    fields = [Field(name, t) for name, each in node.members.items() if (t := _built(each))]
    if not fields:
        return None
    if isinstance(node.container, List | Map):
        return replace(node.container, item=fields[0].column_type)
    return Struct(tuple(fields), closed=True)


@dataclass
class _Planner:
    """Finds every column that a census calls for."""

    short_of_room: bool  # Then a struct of the table may become a map without gaining a key.

    def struct(self, census: Census) -> _Branch:
        branch = _Branch(Struct(()))
        crowd = data_keys.crowd(census)
        usual = bool(crowd) and not data_keys.is_sparse(census)
        for name, member in census.members.items():
            if node := self._field(member):
                branch.members[name] = node
                for leaf in _leaves(node):
                    leaf.values = min(leaf.values, member.values)
                    if name in crowd:
                        leaf.is_data, leaf.is_usual = True, usual
        hints = census.scope.rules.hints
        for name in census.hinted_members() if census.objects and census.path else ():
            if name not in branch.members and (hint := hints.get(".".join((*census.path, name)))):
                branch.members[name] = _Leaf(reader_of(hint), True)
        return branch

    def _field(self, census: Census) -> _Leaf | _Branch | None:
        if census.hint:
            return _Leaf(reader_of(census.hint), True)
        kind = census.kind
        if kind in (Kind.ARRAY, Kind.OBJECT):
            # PHP writes an empty object as `[]`, so what shows no type yields to the other.
            other = Kind.ARRAY if kind is Kind.OBJECT else Kind.OBJECT
            found = self._container(census, kind)
            return found or (self._container(census, other) if other in census.kinds else None)
        if kind is None:
            return None
        return _Leaf(_scalar(census, kind), census.stored is not None, census.values)

    def _container(self, census: Census, kind: Kind) -> _Branch | None:
        container: ColumnType = List(plain.STRING)
        inner, is_replaced = census.items, False
        if kind is Kind.OBJECT:
            inner = census.entries or (census.merged_members() if self._is_map(census) else None)
            if inner is None:
                branch = self.struct(census)
                return branch if branch.members else None
            stored = census.stored
            is_map = stored is not None and pa.types.is_map(stored)
            container = Map(_key(stored.key_type) if stored and is_map else plain.STRING, container)
            is_replaced = stored is not None and not is_map
        if inner is None or (node := self._field(inner)) is None:
            return None
        if is_replaced:  # The table's own values must have a column, whatever else is new.
            max(_leaves(node), key=lambda leaf: leaf.values).is_kept = True
        return _Branch(container, {"": node})

    def _is_map(self, census: Census) -> bool:
        gains = any(m.stored is None and m.kinds for m in census.members.values())
        return (gains or self.short_of_room) and census.may_be_map() and data_keys.is_map(census)


def _scalar(census: Census, kind: Kind) -> ColumnType:
    stored, seen = census.stored, census.seen
    if stored is None:
        if kind is not Kind.NUMBER:
            return plain.STRING if kind is Kind.STRING else plain.BOOLEAN
        if Seen.POINT in seen:
            return _EXACT if Seen.NO_PRINT in seen else plain.DOUBLE
        if Seen.OVER_EXACT in seen:
            return _WHOLE
        return _EXACT if Seen.OVER_LONG in seen else plain.LONG
    if pa.types.is_integer(stored) and census.scope.rules.retype:
        if Seen.FRACTION in seen:
            return _EXACT if Seen.NO_DOUBLE in seen else plain.DOUBLE
        if seen & (Seen.OVER_INT | Seen.OVER_LONG):
            return _EXACT if Seen.OVER_LONG in seen else plain.LONG
    if pa.types.is_decimal(stored):
        return plain.decimal(stored.precision, stored.scale)
    return plain.BY_ARROW_TYPE.get(stored) or reader_of(Hint(stored), faithful=True)


def _key(arrow: pa.DataType) -> Scalar:
    """The key of a table's map. It is never approximated, so that no key occurs twice."""
    if arrow == pa.string():
        return plain.STRING

    def read(key: Any) -> Any:
        if not (pa.types.is_integer(arrow) and _is_integer(key)):
            raise BadValue(f"the map's keys are of the type {arrow}")
        return (scalars.INT if arrow == pa.int32() else scalars.LONG).read(int(key))

    return Scalar(arrow, read)

"""Finds the other paths at which a declared schema keeps the field that a policy names.

A union's branch is a struct member that the record itself does not name, and an Avro field that
was renamed has its former name as an alias.
"""

import json
from collections.abc import Iterable, Iterator

import pyarrow as pa

from lakestream.api.expressions.sizes import FieldPath
from lakestream.api.transforms import names_of
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.types import BRANCH
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.columns import kind


def are_several(members: Iterable[pa.Field]) -> bool:
    """Whether any field of these columns can have more than one path."""
    return any(
        _is_branch(each) or _aliases(each) or are_several(columns.members(each.type))
        for each in members
    )


def to(members: Iterable[pa.Field], path: FieldPath) -> list[FieldPath]:
    """Returns the path itself, and then the others. Not each of them need lead to a field."""
    return list(dict.fromkeys([path, *_among(members, path)]))


def _among(members: Iterable[pa.Field], path: FieldPath) -> Iterator[FieldPath]:
    for member in members:
        name = field_name(member.name)
        if _is_branch(member):
            yield from ((name, *way) for way in _below(member.type, path))
        if names_of(path[:1]) in (names_of((each,)) for each in (name, *_aliases(member))):
            yield from ((name, *way) for way in _below(member.type, path[1:]))


def _below(type_: pa.DataType, path: FieldPath) -> list[FieldPath]:
    starts: set[int] = {0}  # How much of the path the lists and maps on the way may take.
    while kind(type_) in ("list", "map"):
        is_map = kind(type_) == "map"
        starts |= {n + 1 for n in starts if path[n:] and (is_map or isinstance(path[n], int))}
        type_ = type_.item_type if is_map else type_.value_type
    inside = (n for n in sorted(starts) if path[n:] and kind(type_))
    found = ((*path[:n], *way) for n in inside for way in _among(type_, path[n:]))
    return list(dict.fromkeys([path, *found]))


def _is_branch(member: pa.Field) -> bool:
    return BRANCH.encode() in (member.metadata or {})


def _aliases(member: pa.Field) -> list[str]:
    return list(json.loads((member.metadata or {}).get(b"aliases", b"[]")))

"""Tells the keys of an object that are data, such as users' names, from the names of fields."""

import re
from collections import Counter

from lakestream.schemas.json.census import Census, Kind, is_word
from lakestream.schemas.limits import MAX_INFERRED_COLUMNS

_MANY, _VERY_MANY = 100, 750  # Columns.
_SPARSE = 8  # An object has at most one in these of all the keys, and a map as few of the columns.
_ALIKE = 0.9  # Of the members, which are of one kind.
_FAMILY, _CROWD = 16, 200  # Keys.
_DIGITS = re.compile(r"\d+")


def is_map(census: Census) -> bool:
    """Whether an object's keys are data, so that it is better stored as a map."""
    kinds = _kinds(census)
    if len(kinds) < _SPARSE or (size := census.leaves()) <= _MANY:
        return False
    if size > len(kinds) and census.merged_members().leaves() * _SPARSE > size:
        size = len(kinds)  # Its members have members, and not the same ones.
    alike = max(Counter(kinds.values()).values()) >= _ALIKE * len(kinds)
    sparse = is_sparse(census)
    return (
        (size > _MANY and alike and sparse)
        or (size > _VERY_MANY and (alike or sparse))
        or len(kinds) >= MAX_INFERRED_COLUMNS
    )


def is_sparse(census: Census) -> bool:
    """Whether the call's objects have few of the keys. Without any objects, that is assumed."""
    present = sum(member.values for member in census.members.values())
    return present * _SPARSE <= census.objects * len(census.members)


def crowd(census: Census) -> set[str]:
    """The keys that seem to be data in an object that stays a struct, as the record itself does.

    They are among many of one kind: either spelled alike but for digits, or rarely there.
    """
    if len(census.members) < _MANY:
        return set()
    kinds = _kinds(census)
    families = {name: (_DIGITS.sub("0", name), kind) for name, kind in kinds.items()}
    sizes = Counter(families.values())
    found = {name for name, family in families.items() if sizes[family] >= _FAMILY}
    sorts = {n: (is_word(n) is None, kind) for n, kind in kinds.items() if n not in found}
    counts = Counter(sorts.values())
    usual = max(census.objects / 2, 2)
    rare = (name for name in sorts if census.members[name].values < usual)
    return found | {name for name in rare if counts[sorts[name]] >= _CROWD}


def _kinds(census: Census) -> dict[str, Kind]:
    return {name: member.kind for name, member in census.members.items() if member.kind}

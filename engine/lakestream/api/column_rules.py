"""Checks a policy's `columns`, and whether a field's type suits a partition by time.

Each problem is a pair: the policy's field, named as in the resources, and the reason.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence

from lakestream.api import column_types, transforms
from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import ColumnHint, MaterializationPolicy, PartitionField, Transform

MAX_HINTS = 1000
# The columns that Lakestream fills itself, with their types.
METADATA = {
    "__partition": "int",
    "__offset": "long",
    "__timestamp": "timestamptz",
    "__key": "binary",
    "__headers": "list",
    "__rescued": "string",
    "__row_version": "long",
    "__row_deleted": "int",
}
_TIMESTAMPS = ("timestamp", "timestamptz")
_TAKEN_BY = {
    **dict.fromkeys((Transform.YEAR, Transform.MONTH, Transform.DAY), ("date", *_TIMESTAMPS)),
    Transform.HOUR: _TIMESTAMPS,
}
_PLAIN_IN_YAML = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)$)[a-z_][\w.]*", re.I | re.A)

Problems = Iterator[tuple[str, str]]


def spelled(hint: ColumnHint) -> str:
    """Returns the hint as an entry of `columns` in YAML."""
    name, type_ = (
        text if _PLAIN_IN_YAML.fullmatch(text) else json.dumps(text, ensure_ascii=False)
        for text in (hint.name, hint.type)
    )
    return f"{{name: {name}, type: {type_}{f', unit: {hint.unit}' if hint.unit else ''}}}"


def enclosing(name: str) -> Iterator[str]:
    """Yields the names of the fields that hold this one, from the outermost."""
    return (name[:at] for at, letter in enumerate(name) if letter == ".")


def bad_hints(hints: Sequence[ColumnHint]) -> Problems:
    if len(hints) > MAX_HINTS:
        yield "columns", f"it has more than {MAX_HINTS} entries"
        return
    names, seen = {hint.name for hint in hints}, set()
    for index, hint in enumerate(hints):
        at, name = f"columns[{index}]", hint.name
        if "" in (steps := name.split(".")):
            yield f"{at}.name", f"{name!r} must be a field's name, or names joined with dots"
        elif steps[0] in METADATA:
            yield f"{at}.name", f"{steps[0]} is a metadata column, whose type is fixed"
        elif name in seen:
            yield f"{at}.name", f"{name!r} already has a type in an earlier entry"
        elif outer := next((each for each in enclosing(name) if each in names), None):
            yield f"{at}.name", f"{name!r} is inside {outer!r}, which is given a type as a whole"
        seen.add(name)
        try:
            primitive = column_types.parse(hint.type).primitive
        except InvalidArgument as error:
            yield f"{at}.type", str(error)
            continue
        if hint.unit and primitive not in column_types.TAKE_A_UNIT:
            takers = ", ".join(column_types.TAKE_A_UNIT)
            yield f"{at}.unit", f"{primitive} takes no unit; only {takers} do"


def unsuited_partitions(policy: MaterializationPolicy) -> Problems:
    """Names the partitions by time of a metadata column or a hinted field that is no time."""
    types = {hint.name: _outermost(hint.type) for hint in policy.columns or ()} | METADATA
    for at, part in _by_time(policy):
        taken = _TAKEN_BY[part.transform]
        if outer := next((each for each in enclosing(part.column) if each in types), None):
            yield at, f"{part.column!r} is no column, since {outer!r} is of type {types[outer]}"
        elif (type_ := types.get(part.column)) and type_ not in taken:
            yield at, f"{_needs(part)}, and {part.column!r} is of type {type_}"


def untyped_partitions(policy: MaterializationPolicy) -> Problems:
    """Names the partitions by time that lack a hint. Plain JSON has no times without one."""
    for at, part in _unhinted(policy):
        yield at, f"{_needs(part)}, and plain JSON has none; {_remedy(part)}"


def misdeclared_partitions(
    policy: MaterializationPolicy, declared_type: Callable[[str], str | None]
) -> Problems:
    """Names the partitions by time of a field that the schema declares as something else."""
    for at, part in _unhinted(policy):
        type_ = declared_type(part.column)
        if type_ and type_ not in _TAKEN_BY[part.transform]:
            found = f"the schema declares {part.column!r} as {type_}"
            yield at, f"{_needs(part)}, and {found}; {_remedy(part)}"


def _by_time(policy: MaterializationPolicy) -> Iterator[tuple[str, PartitionField]]:
    """Leaves out computed columns, which have their expressions' types."""
    computed = {step.name for step in transforms.steps_of(policy) if step.computes}
    for index, part in enumerate((policy.table and policy.table.partition_by) or ()):
        if part.transform in _TAKEN_BY and computed.isdisjoint(enclosing(f"{part.column}.")):
            yield f"table.partitionBy[{index}].column", part


def _unhinted(policy: MaterializationPolicy) -> Iterator[tuple[str, PartitionField]]:
    typed = {*METADATA, *(hint.name for hint in policy.columns or ())}
    for at, part in _by_time(policy):
        if typed.isdisjoint([part.column, *enclosing(part.column)]):
            yield at, part


def _outermost(text: str) -> str | None:
    try:
        name = column_types.parse(text)
    except InvalidArgument:
        return None  # `bad_hints` says so.
    return (*name.containers, name.primitive)[0]


def _needs(part: PartitionField) -> str:
    return f"{part.transform} needs a {'date or a ' * (part.transform != Transform.HOUR)}timestamp"


def _remedy(part: PartitionField) -> str:
    hint = spelled(ColumnHint(part.column, "timestamptz"))
    return f"add {hint} to columns, with unit: s, ms, us or ns if the field is a number"

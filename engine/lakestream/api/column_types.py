"""Parses the types that a policy's `columns` can name, such as `map<string,decimal(12,2)>`."""

import re
from typing import NamedTuple

from lakestream.api.errors import InvalidArgument

PLAIN = (
    "boolean",
    "int",
    "long",
    "float",
    "double",
    "string",
    "binary",
    "date",
    "time",
    "timestamp",
    "timestamptz",
    "json",
)
TAKE_A_UNIT = ("date", "time", "timestamp", "timestamptz")
MAX_PRECISION = 38
_MAX_NESTING = 8

_DECIMAL = re.compile(r"decimal\(([0-9]{1,2}),([0-9]{1,2})\)")
_CONTAINER = re.compile(r"(?:(list)<|(map)<string,)(.+)>")


class TypeName(NamedTuple):
    """A parsed type: a primitive one, inside any lists and maps. A map's keys are strings."""

    containers: tuple[str, ...]  # "list" or "map", from the outermost.
    primitive: str  # One of PLAIN, or "decimal".
    precision: int = 0
    scale: int = 0


def parse(text: str) -> TypeName:
    """Raises `InvalidArgument`, saying which types there are."""
    rest = "".join(text.lower().split())
    containers: list[str] = []
    while len(containers) < _MAX_NESTING and (container := _CONTAINER.fullmatch(rest)):
        containers.append(container[1] or container[2])
        rest = container[3]
    if rest in PLAIN:
        return TypeName(tuple(containers), rest)
    if decimal := _DECIMAL.fullmatch(rest):
        precision, scale = map(int, decimal.groups())
        if not max(scale, 1) <= precision <= MAX_PRECISION:
            raise InvalidArgument(
                f"a decimal has 1 to {MAX_PRECISION} digits, and no more than those after the point"
            )
        return TypeName(tuple(containers), "decimal", precision, scale)
    raise InvalidArgument(
        f"{text[:80]!r} is not a type; use {', '.join(PLAIN)}, decimal(P,S), list<T> or "
        "map<string,T>"
    )

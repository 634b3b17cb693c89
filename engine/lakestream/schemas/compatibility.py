"""The base of each format's compatibility check: a bounded walk over pairs of types."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from lakestream.schemas.errors import InvalidSchema, shorten
from lakestream.schemas.limits import MAX_COMPARISONS

_T = TypeVar("_T")
_MAX_PROBLEMS = 20


class CompatibilityCheck(ABC, Generic[_T]):
    """Finds the reasons why a reader's type cannot read all that a writer's type may write."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], list[str]] = {}
        self._kept: list[_T] = []  # Pairs are known by id(), so no type may be freed.
        self._steps = 0

    def problems(self, reader: _T, writer: _T, path: str = "") -> list[str]:
        self.spend(1)
        pair = id(reader), id(writer)
        if pair not in self._known:
            self._kept += reader, writer
            self._known[pair] = []  # Ends the walk if a recursive type leads back to this pair.
            self._known[pair] = self.compare(reader, writer, path)[:_MAX_PROBLEMS]
        return self._known[pair]

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_COMPARISONS:
            raise InvalidSchema(f"checking its compatibility takes over {MAX_COMPARISONS} steps")

    @abstractmethod
    def compare(self, reader: _T, writer: _T, path: str) -> list[str]: ...


def subpath(path: str, name: str) -> str:
    return f"{path}.{shorten(name)}" if path else shorten(name)


def at(path: str, problem: str) -> str:
    """Words a problem as that of the field at `path`."""
    return f"field {path}: {problem}" if path else problem

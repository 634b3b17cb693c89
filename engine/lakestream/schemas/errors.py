"""What can go wrong with a schema, a registry or a value."""

from typing import Self

from lakestream.api.errors import LakestreamError


class InvalidSchema(LakestreamError):
    """The text is not a schema of its type, or is past a limit."""


class IncompatibleSchema(LakestreamError):
    """The subject's compatibility level refuses the schema."""


class ForeignSubject(LakestreamError):
    """The subject belongs to another namespace."""


class RegistryUnavailable(LakestreamError):
    """The registry gave no usable answer. Try again: this says nothing about a record."""

    retriable = True


class BadValue(Exception):
    """A record cannot be stored exactly. The path to the value grows as this is passed up."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self._path: list[str] = []

    def within(self, name: str) -> Self:
        self._path.append(name)
        return self

    def __str__(self) -> str:
        problem = super().__str__()
        if not self._path:
            return problem
        return f"field {'.'.join(shorten(name) for name in reversed(self._path))}: {problem}"


def shorten(text: object) -> str:
    """A user's text at a length that suits a message."""
    whole = str(text)
    return whole if len(whole) <= 80 else whole[:77] + "..."

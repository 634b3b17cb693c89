"""The errors of schemas, of registries and of single values."""

from typing import Self

from lakestream.api.errors import LakestreamError

_KINDS = {bool: "a boolean", str: "a string", list: "an array", dict: "an object", bytes: "bytes"}


class InvalidSchema(LakestreamError):
    """The text is not a valid schema of its format, or exceeds a limit."""


class IncompatibleSchema(LakestreamError):
    """The subject's compatibility level refuses the schema."""


class ForeignSubject(LakestreamError):
    """The subject belongs to another namespace."""


class RegistryUnavailable(LakestreamError):
    """The registry gave no usable answer. Retry: this does not make any record bad."""

    retriable = True


class BadValue(Exception):
    """A value cannot be stored exactly. Each enclosing field adds its name with `within`."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self._path: list[str] = []

    def within(self, name: str) -> Self:
        self._path.append(name)
        return self

    @property
    def is_nested(self) -> bool:
        return bool(self._path)

    def __str__(self) -> str:
        if not self._path:
            return self.problem
        return f"field {'.'.join(shorten(name) for name in reversed(self._path))}: {self.problem}"


class OverLimit(BadValue):
    """A value is past a stated limit of size or depth. It is not rescued: its record is bad."""


def expected(kind: str, value: object) -> BadValue:
    """A type mismatch. It leaves the value out, because reasons are shown in status and logs."""
    return BadValue(f"expected {kind}, found {_KINDS.get(type(value), 'a number')}")


def shorten(text: object) -> str:
    """Cuts a user's text to a length that suits an error message."""
    whole = str(text)
    return whole if len(whole) <= 80 else whole[:77] + "..."

"""Holds what the library's handles share: closing, and the checks of their arguments."""

from collections.abc import Iterable
from typing import Self

from lakestream.api.errors import Closed, InvalidArgument, InvalidRecord
from lakestream.api.records import Record
from lakestream.api.units import INT64_MAX


class Handle:
    """An async context manager that lives until it, or the handle that opened it, is closed.

    Any awaited call of a handle may raise `Closed`, `InvalidArgument` for a value that cannot be
    used, `StoreUnavailable` when a store fails, or `MustStop`.
    """

    def __init__(self, label: str, parent: "Handle | None") -> None:
        self._label = label
        self._parent = parent
        self._closed = False

    def __repr__(self) -> str:
        return f"<{self._label}>"

    async def __aenter__(self) -> Self:
        self._check_open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes this handle and those opened from it. Their later calls raise `Closed`."""
        self._closed = True

    def _check_open(self) -> None:
        if self._closed:
            raise Closed(f"{self._label} is closed")
        if self._parent:
            self._parent._check_open()


def check_range(name: str, value: int, low: int, high: int = INT64_MAX) -> None:
    if not isinstance(value, int) or not low <= value <= high:
        raise InvalidArgument(
            f"{name} is {value!r:.40}; it must be an integer from {low} to {high}"
        )


def record_list(records: Record | Iterable[Record]) -> list[Record]:
    found = [records] if isinstance(records, Record) else list(records)
    for record in found:
        if not isinstance(record, Record):
            raise InvalidRecord(f"expected a lakestream.Record, not {type(record).__name__}")
    return found

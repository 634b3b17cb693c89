"""The life of a handle: it ends with `close`, or with the handle that opened it."""

from typing import Self

from lakestream.api.errors import Closed, InvalidArgument
from lakestream.api.units import INT64_MAX


class Handle:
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
        """Later calls raise `Closed`, here and on every handle opened from this one."""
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

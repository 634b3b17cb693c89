"""Joins the ranges that lie close together in an object, so that one request reads them. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from lakestream.api.logs import Extent
from lakestream.api.units import KIB, MIB

_T = TypeVar("_T")

_MAX_GAP = 256 * KIB  # Reading this much in vain costs about as much as another request.
_MAX_LENGTH = 6 * MIB  # A full WAL object, with the batch that took it past its size.


@dataclass(slots=True)
class Span(Generic[_T]):
    """A range of an object, and what lies in it, in order of position."""

    key: str
    position: int
    length: int
    items: list[_T]


def coalesce(
    ranges: Iterable[tuple[str, Extent, _T]], max_gap: int = _MAX_GAP, max_length: int = _MAX_LENGTH
) -> list[Span[_T]]:
    """Covers the ranges with spans. Objects keep the order in which they first occur."""
    by_object: dict[str, list[tuple[Extent, _T]]] = {}
    for key, extent, item in ranges:
        by_object.setdefault(key, []).append((extent, item))
    spans: list[Span[_T]] = []
    for key, inside in by_object.items():
        span: Span[_T] | None = None
        for (position, length), item in sorted(inside, key=lambda each: each[0]):
            if (
                span is None
                or position > span.position + span.length + max_gap
                or position + length > span.position + max_length
            ):
                spans.append(span := Span(key, position, length, []))
            span.length = max(span.length, position + length - span.position)
            span.items.append(item)
    return spans

"""Names what a commit of appends reads and what it writes, whichever database holds it."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from lakestream.api.idempotence import Producer
from lakestream.api.logs import IndexEntry
from lakestream.metadata.log.producers import States


class Subject(NamedTuple):
    """One commit, and the rows that it concerns. Each list is sorted."""

    writer: str
    number: int
    log_ids: list[int]
    producers: list[tuple[int, int]]  # A log's id and a producer's.
    keys: list[str]


class Head(NamedTuple):
    """The part of a log's row that decides what becomes of an append."""

    state: int
    start_offset: int
    end_offset: int
    append_time: int


class Found(NamedTuple):
    """The state before a commit. A log or a producer that has no row is left out."""

    now: int
    heads: dict[int, Head]
    producers: States
    publishable: set[str]
    done: int = 0  # The writer's last commit...
    outcomes: bytes = b""  # ...and its outcomes.


class Growth(NamedTuple):
    """What a commit does to a log's row."""

    end_offset: int
    append_time: int
    size: int
    inline_size: int


class Changes(NamedTuple):
    """All that a commit writes."""

    outcomes: bytes
    keys: Collection[str] = ()
    entries: Sequence[IndexEntry] = ()
    grown: Mapping[int, Growth] = {}
    producers: Mapping[tuple[int, int], Producer] = {}

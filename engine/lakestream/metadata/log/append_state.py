"""Names what a commit of appends reads and what it writes, whichever database holds it."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from lakestream.api.idempotence import Producer
from lakestream.api.logs import IndexEntry
from lakestream.api.transactions import Transaction
from lakestream.metadata.log.producers import States


class Subject(NamedTuple):
    """One commit, and the rows that it concerns. Each list is sorted."""

    writer: str
    number: int
    log_ids: list[int]
    producers: list[tuple[int, int]]  # A log's id and a producer's.
    keys: list[str]
    transactional_ids: Sequence[str] = ()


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
    transactions: Mapping[str, Transaction] = {}


class Growth(NamedTuple):
    """What a commit does to a log's row."""

    end_offset: int
    append_time: int
    size: int
    inline_size: int


class Undecided(NamedTuple):
    """What a commit adds to open transactions."""

    entries: list[IndexEntry]
    producer_ids: list[int]  # One for each entry.
    ranges: list[tuple[int, int, int]]  # New ones: a log's id, a producer's, and the first offset.
    transactions: list[Transaction]  # Those that have changed.


class Changes(NamedTuple):
    """All that a commit writes."""

    outcomes: bytes
    keys: Collection[str] = ()
    entries: Sequence[IndexEntry] = ()
    grown: Mapping[int, Growth] = {}
    producers: Mapping[tuple[int, int], Producer] = {}
    undecided: Undecided | None = None  # Its entries are not among `entries`.

"""Keeps count of a table's recent bad records and rescued values, and warns when they are many.

The counts are part of the table's progress, and of bounded size whatever the records hold.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from lakestream.api.status import NoticeKind
from lakestream.api.values import Value

WINDOW_MS = 30 * 60 * 1000  # A warning goes by the last two windows.
WARNING_SHARE = 0.01
MAX_FAULTS = 8
_SHOWN_FAULTS = 3
# A message changes only at these steps, so that each rise makes one Event.
_STEPS = ((0.5, "half"), (0.1, "a tenth"), (WARNING_SHARE, "a hundredth"))
# The parts of a reason that differ from record to record: quoted values, and numbers of their own.
_QUOTED_VALUE = re.compile(r"""(?<=unknown operation) ['"].*""", re.DOTALL)
_NUMBER = re.compile(r"(?<=[ (])(?<!schema )(?<!version )[0-9]+\b")


class Fault(Value, frozen=True):
    """One cause of bad records or of rescued values. It holds no value of any record."""

    field: str
    problem: str
    hint: str = ""  # The entry of `columns` that would mend it, if there is one.
    records: int = 0


class Misfits(Value, frozen=True):
    """A number of records, and their commonest faults."""

    records: int = 0
    faults: tuple[Fault, ...] = ()

    def plus(self, later: "Misfits") -> "Misfits":
        return Misfits(self.records + later.records, commonest([*self.faults, *later.faults]))


class Tally(Value, frozen=True):
    """The records of one block, or of the blocks that were committed in one window."""

    records: int = 0
    bad: Misfits = Misfits()
    rescued: Misfits = Misfits()  # The rows that have a rescued value.
    since_ms: int = 0

    def plus(self, later: "Tally") -> "Tally":
        bad, rescued = self.bad.plus(later.bad), self.rescued.plus(later.rescued)
        return Tally(self.records + later.records, bad, rescued, self.since_ms)


class Excess(NamedTuple):
    """A share of a table's recent records that is worth a warning."""

    kind: NoticeKind
    share: float
    faults: tuple[Fault, ...]

    def message(self, topic: str) -> str:
        amount = next(words for least, words in _STEPS if self.share >= least)
        bad = self.kind == NoticeKind.BAD_RECORDS
        # By name, or two faults that overtake each other would make an Event each time.
        shown = sorted(self.faults[:_SHOWN_FAULTS], key=lambda fault: (fault.field, fault.problem))
        return (
            f"{amount} or more of the recent records of topic {topic} "
            f"{'are bad records' if bad else 'have values in __rescued'}: "
            + "; ".join(map(described, shown))
        )


def described(fault: Fault) -> str:
    text = f"field {fault.field}: {fault.problem}" if fault.field else fault.problem
    return f"{text} (add {fault.hint} to the policy's columns)" if fault.hint else text


def generalized(reason: str) -> str:
    """Returns a bad record's reason without what is particular to that record."""
    return _NUMBER.sub("N", _QUOTED_VALUE.sub("", reason))


def commonest(faults: Iterable[Fault]) -> tuple[Fault, ...]:
    """Adds up equal faults, each with its latest hint, and keeps the commonest."""
    merged: dict[tuple[str, str], Fault] = {}
    for fault in faults:
        earlier = merged.get(key := (fault.field, fault.problem))
        merged[key] = replace(fault, records=fault.records + earlier.records) if earlier else fault
    return tuple(sorted(merged.values(), key=lambda fault: -fault.records)[:MAX_FAULTS])


def current(windows: Sequence[Tally], now_ms: int) -> tuple[Tally, ...]:
    """Leaves out the windows that no longer count."""
    return tuple(window for window in windows[-2:] if now_ms - window.since_ms < 2 * WINDOW_MS)


def with_block(windows: Sequence[Tally], block: Tally, now_ms: int) -> tuple[Tally, ...]:
    if windows and now_ms - windows[-1].since_ms < WINDOW_MS:
        return (*windows[:-1], windows[-1].plus(block))
    return current([*windows, replace(block, since_ms=now_ms)], now_ms)


def excesses(windows: Sequence[Tally], now_ms: int) -> Iterator[Excess]:
    total = Tally()
    for window in current(windows, now_ms):
        total = total.plus(window)
    kinds = {NoticeKind.BAD_RECORDS: total.bad, NoticeKind.VALUES_RESCUED: total.rescued}
    for kind, misfits in kinds.items():
        if misfits.faults and (share := misfits.records / total.records) >= WARNING_SHARE:
            yield Excess(kind, share, misfits.faults)

"""Counts a prepared block's bad records and rescued values, by their faults."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from lakestream.api.column_rules import spelled
from lakestream.schemas.columns.rescued import Rescued
from lakestream.schemas.errors import shorten
from lakestream.tables.delivery import remedies
from lakestream.tables.misfits import MAX_FAULTS, Fault, Misfits, Tally, commonest, generalized
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.block_builder import PreparedBlock

_LONGEST = 300  # Of a problem or a hint, since they go into Events and labels.
_SAMPLE = 200


def values_in(rescued: Iterable[Rescued]) -> int:
    """Counts rescued values, but for those that ordinary records cause."""
    return sum(len(each.rows) for each in rescued if not each.cause.is_expected)


def some_bad(prepared: PreparedBlock) -> Block:
    """Returns a sample of the block's bad records."""
    positions, block = sorted(prepared.bad), prepared.block
    sample = positions[:: math.ceil(len(positions) / _SAMPLE)]
    return Block(block.records.take(sample), block.start, block.end)


def tally_of(prepared: PreparedBlock, unrescued: Iterable[Rescued]) -> Tally:
    """`unrescued` are some of the values that made their records bad since rescue is off."""
    groups = defaultdict(list)
    for each in (rescued := [r for r in prepared.rescued if not r.cause.is_expected]):
        groups[remedies.mendable_field(each), each.cause].append(each)
    largest = sorted(groups.values(), key=_rows, reverse=True)[:MAX_FAULTS]
    faults = commonest(_fault(group, prepared.schema, _rows(group)) for group in largest)
    bad = Misfits(len(prepared.bad), _of_bad(prepared, [*prepared.refused, *unrescued]))
    return Tally(len(prepared.block), bad, Misfits(_rows(rescued), faults))


def _of_bad(prepared: PreparedBlock, refused: Iterable[Rescued]) -> tuple[Fault, ...]:
    values, reasons = defaultdict(list), Counter[str]()
    for each in refused:
        if len(each.rows):
            values[generalized(each.reason)].append(each)
    for reason, count in Counter(prepared.bad.values()).items():
        reasons[generalized(reason)] += count
    faults = []
    for reason, count in reasons.most_common(MAX_FAULTS):
        field, colon, problem = reason.removeprefix("field ").partition(": ")
        if reason in values:
            faults.append(_fault(values[reason], prepared.schema, count))
        elif colon and reason.startswith("field "):
            faults.append(Fault(_printable(field), _printable(problem), records=count))
        else:
            faults.append(Fault("", _printable(reason), records=count))
    return commonest(faults)


def _fault(group: Sequence[Rescued], schema: pa.Schema, records: int) -> Fault:
    first = max(group, key=lambda each: len(each.rows))
    field, hint = remedies.mendable_field(first), remedies.hint_for(group, schema)
    problem = first.problem if field == first.field else "it has members without a column"
    text = spelled(hint) if hint else ""
    usable = len(text) <= _LONGEST and text.isprintable()
    name = _printable(".".join(map(shorten, field)))
    return Fault(name, _printable(problem), text if usable else "", records)


def _rows(rescued: Sequence[Rescued]) -> int:
    return len(np.unique(np.concatenate([each.rows for each in rescued]))) if rescued else 0


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text[:_LONGEST])

"""Reads and sets the properties that say how long a Delta table keeps old files and log entries."""

import json
import math
import re
from collections.abc import Collection, Mapping
from fractions import Fraction

from lakestream.tables.sink import TableUnusable
from lakestream.tables.toolkit.files import DAY_MS

FILE_RETENTION = "delta.deletedFileRetentionDuration"
LOG_RETENTION = "delta.logRetentionDuration"
_DELTA_DEFAULTS = {FILE_RETENTION: "interval 7 days", LOG_RETENTION: "interval 30 days"}
# Release 0.1.0 set both properties to exactly this when nothing was declared.
_FIRST_DEFAULT = "interval 86400000 milliseconds"
_DISPLACED = "lakestream.displaced"  # the table's own values, which declared ones replaced

_UNIT_MS = {"millisecond": 1, "second": 1000, "minute": 60_000, "hour": 3_600_000}
_UNIT_MS |= {"day": DAY_MS, "week": 7 * DAY_MS}
_TERM = rf"(\d+(?:\.\d+)?)\s+({'|'.join(_UNIT_MS)})s?"
_AS_SPARK_READS = re.compile(rf"\s*(?:interval\s+)?(?:{_TERM}\s*)+", re.IGNORECASE | re.ASCII)
_AS_DELTA_RS_READS = re.compile(rf"interval [0-9]+ ({'|'.join(_UNIT_MS)})s?")


def _interval(milliseconds: int) -> str:
    return f"interval {milliseconds} milliseconds"


def duration_ms(properties: Mapping[str, str], name: str) -> int:
    """Parse a retention property, or Delta's default for it, as Spark does."""
    text = properties.get(name, _DELTA_DEFAULTS[name])
    if not _AS_SPARK_READS.fullmatch(text):
        raise TableUnusable(f"the table property {name} must read like 'interval 7 days'")
    terms = re.findall(_TERM, text.lower())
    return math.ceil(sum(Fraction(count) * _UNIT_MS[unit] for count, unit in terms))


def check_durations(properties: Mapping[str, str]) -> None:
    for name in _DELTA_DEFAULTS:
        duration_ms(properties, name)


def normalized(properties: Mapping[str, str]) -> dict[str, str]:
    """Return the durations that delta-rs would misread, in a spelling that it reads correctly.

    It silently takes its default for '365 days', and one week for 'interval 1 week 2 days'.
    """
    return {
        name: _interval(duration_ms(properties, name))
        for name, text in properties.items()
        if name in _DELTA_DEFAULTS
        and _AS_SPARK_READS.fullmatch(text)
        and not _AS_DELTA_RS_READS.fullmatch(text)
    }


def for_age(milliseconds: int) -> dict[str, str]:
    """Return the properties that keep every version readable for this long."""
    # A writer that slept past the log's retention could commit a version that had been removed.
    return {
        FILE_RETENTION: _interval(milliseconds),
        LOG_RETENTION: _interval(max(milliseconds, DAY_MS)),
    }


def restored_durations(
    properties: Mapping[str, str], before: Collection[str], now: Collection[str]
) -> dict[str, str]:
    """Return the properties that reset an undeclared duration to the table's own, or Delta's.

    `before` and `now` name the properties that were declared, and those that are.
    """
    displaced: dict[str, str] = json.loads(properties.get(_DISPLACED, "{}"))
    changes = {}
    for name, default in _DELTA_DEFAULTS.items():
        current = properties.get(name)
        if name in now:
            if name not in before and current and current != _FIRST_DEFAULT:
                displaced[name] = current
        elif name in before or current == _FIRST_DEFAULT:
            changes[name] = displaced.pop(name, default)
    if displaced or _DISPLACED in properties:
        changes[_DISPLACED] = json.dumps(displaced, sort_keys=True)
    return changes

"""Reads and writes dates and times as ISO 8601 text, in any year and to any fraction of a second.

Years before 0 and after 9999 have a sign, as Java writes them.
"""

import re
from datetime import date
from typing import NamedTuple

DAY_SECONDS = 86_400
DAY_MICROS = DAY_SECONDS * 10**6

# The calendar repeats every 400 years, so Python's dates can stand in for those of any year.
_CYCLE_YEARS, _CYCLE_DAYS = 400, 146_097
_EPOCH = date(1970, 1, 1).toordinal()

_DATE = "([0-9]{4}|[+-][0-9]{4,12})-([0-9]{2})-([0-9]{2})"
_TIME = (
    r"([01][0-9]|2[0-4]):([0-5][0-9])(?::([0-5][0-9]|60)(?:\.([0-9]{1,6})([0-9]*))?)?"
    "([Zz]|([+-])([01][0-9]|2[0-3])(?::?([0-5][0-9])(?::([0-5][0-9]))?)?)?"
)
_match_date = re.compile(_DATE).fullmatch
_match_time = re.compile(_TIME).fullmatch
_match_moment = re.compile(f"{_DATE}[Tt ]{_TIME}").fullmatch


class Reading(NamedTuple):
    """A time as its text gives it."""

    micros: int  # Since midnight or 1970, by the text's own clock.
    offset: int | None  # The zone's distance from UTC in microseconds, if the text has a zone.
    is_floored: bool
    is_leap_second: bool  # Then `micros` is the last microsecond before it.


def parse_date(text: str) -> int | None:
    """Returns the days since 1970, or None if the text is not a date."""
    match = _match_date(text)
    return days_of(*map(int, match.groups())) if match else None


def parse_time(text: str) -> Reading | None:
    match = _match_time(text)
    return _reading(0, *match.groups()) if match else None


def parse_moment(text: str) -> Reading | None:
    if not (match := _match_moment(text)):
        return None
    year, month, day, *time = match.groups()
    days = days_of(int(year), int(month), int(day))
    return None if days is None else _reading(days, *time)


def _reading(days: int, *parts: str) -> Reading | None:
    hours, minutes, seconds, micros, finer, zone, sign, *distance = parts
    is_leap_second = seconds == "60"
    if is_leap_second:
        seconds, micros = "59", "999999"
    count = (int(hours) * 3600 + int(minutes) * 60 + int(seconds or 0)) * 10**6
    if micros:
        count += int(micros.ljust(6, "0"))
    if count > DAY_MICROS:
        return None
    offset = 0 if zone else None
    if sign:
        h, m, s = (int(part or 0) for part in distance)
        offset = (h * 3600 + m * 60 + s) * (10**6 if sign == "+" else -(10**6))
    is_floored = bool(finer and finer.strip("0"))
    return Reading(days * DAY_MICROS + count, offset, is_floored, is_leap_second)


def days_of(year: int, month: int, day: int) -> int | None:
    """Returns the days since 1970, or None if there is no such day."""
    cycles, within = divmod(year - 1, _CYCLE_YEARS)
    try:
        return date(within + 1, month, day).toordinal() - _EPOCH + cycles * _CYCLE_DAYS
    except ValueError:
        return None


def date_text(days: int) -> str:
    cycles, within = divmod(days + _EPOCH - 1, _CYCLE_DAYS)
    day = date.fromordinal(within + 1)
    year = day.year + cycles * _CYCLE_YEARS
    return f"{year:{'04' if 0 <= year <= 9999 else '+05'}}-{day.month:02}-{day.day:02}"


def time_text(count: int, digits: int) -> str:
    """Writes `count` times 10^-digits seconds, which may be negative or longer than a day."""
    seconds, fraction = divmod(abs(count), 10**digits)
    text = f"{'-' * (count < 0)}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{text}.{fraction:0{digits}}" if fraction else text


def moment_text(count: int, digits: int, zone: str) -> str:
    days, time = divmod(count, DAY_SECONDS * 10**digits)
    return f"{date_text(days)}T{time_text(time, digits)}{zone}"

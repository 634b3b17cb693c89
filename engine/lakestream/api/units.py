"""Reads and writes durations and sizes as people write them."""

import re
from decimal import Decimal

from lakestream.api.errors import InvalidArgument

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
INT64_MAX = (1 << 63) - 1

_NUMBER = r"[0-9]{1,19}(?:\.[0-9]{1,9})?"
_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_DURATION_PART = rf"({_NUMBER})(ms|s|m|h|d)"
_BYTES = {"": 1}
_BYTES |= {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)}
_BYTES |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)}

DURATION_PATTERN = rf"^({_DURATION_PART}){{1,5}}$"
SIZE_PATTERN = rf"^({_NUMBER})([KMGTPE]i|[kMGTPE])?$"


def milliseconds(text: str) -> int:
    """Reads 200ms, 30s, 1h30m or 7d."""
    if not re.fullmatch(DURATION_PATTERN, text):
        raise InvalidArgument(f"{text[:40]!r} is not a duration such as 200ms, 30s, 1h30m or 7d")
    parts = re.findall(_DURATION_PART, text)
    total = sum((Decimal(number) * _MILLISECONDS[unit] for number, unit in parts), Decimal())
    return _whole(total, text, "milliseconds")


def seconds(text: str) -> float:
    return milliseconds(text) / 1000


def byte_count(text: str | int) -> int:
    """Reads a Kubernetes quantity such as 4Mi or 10G, or a plain count."""
    match = re.fullmatch(SIZE_PATTERN, str(text))
    if not match:
        raise InvalidArgument(f"{str(text)[:40]!r} is not a size such as 4Mi, 10G or 1048576")
    return _whole(Decimal(match[1]) * _BYTES[match[2] or ""], text, "bytes")


def duration_text(in_seconds: float) -> str:
    """Writes a duration in the largest unit that divides it, as `seconds` reads it."""
    return _in_largest_unit(round(in_seconds * 1000), _MILLISECONDS)


def size_text(count: int) -> str:
    """Writes a size in the largest unit that divides it, as `byte_count` reads it."""
    return _in_largest_unit(count, _BYTES)


def _in_largest_unit(amount: int, units: dict[str, int]) -> str:
    size, unit = max((size, unit) for unit, size in units.items() if amount % size == 0)
    return f"{amount // size}{unit}"


def _whole(amount: Decimal, text: str | int, unit: str) -> int:
    if amount > INT64_MAX:
        raise InvalidArgument(f"{text!r} is more than {INT64_MAX} {unit}")
    if amount != int(amount):
        raise InvalidArgument(f"{text!r} is not a whole number of {unit}")
    return int(amount)

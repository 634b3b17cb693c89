"""Reads JSON numbers into doubles, integers and decimals, one at a time or as a column of texts."""

import math
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.buffers import may_contain
from lakestream.schemas.columns.rescued import Cause, Inexact, Positions
from lakestream.schemas.columns.scalars import MAX_PRECISION
from lakestream.schemas.errors import expected

Mask = npt.NDArray[np.bool_]

JSON_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,9})?"
WHOLE_DOUBLES = 2**53  # Up to here, a double holds every integer.
_DOUBLE_DIGITS = 17
_TINY = 1e-300  # Not far below it, doubles have fewer digits.
with np.errstate(over="ignore"):
    _POWERS = np.longdouble(10) ** np.arange(320)  # Enough to give `_TINY` 18 whole digits.
_SLACK = 4 * float(np.finfo(np.longdouble).eps)
_NO_DOUBLE = "a double cannot hold the number exactly"


def read_double(value: Any) -> float:
    """Takes a number of up to 17 digits as its nearest double.

    A longer number, or one beyond the range in which doubles are that close together, must be one
    that a double is printed as.
    """
    if type(value) is float:
        return value
    if type(value) is not int and type(value) is not Decimal:
        raise expected("a number", value)
    number = Decimal(value)
    double = float(number)
    if math.isinf(double):
        raise Inexact(_NO_DOUBLE, Cause.RANGE)
    _, digits, exponent = number.as_tuple()
    significant = len(bytes(digits).rstrip(b"\0"))
    if not number or _TINY < abs(double) < WHOLE_DOUBLES:
        fits = significant <= _DOUBLE_DIGITS
    elif not double or number in (Decimal(double), Decimal(repr(double))):
        fits = bool(double)
    else:
        # Java's last digit is not always the nearest, and there may be 18.
        last_place = Decimal((0, (1,), int(exponent)))
        fits = significant <= _DOUBLE_DIGITS + 1 and abs(Decimal(double) - number) < last_place
    if not fits and not _is_own_digits(number, double):
        raise Inexact(_NO_DOUBLE, Cause.RANGE, double)
    return double


def _is_own_digits(number: Decimal, double: float) -> bool:
    """Whether the double is that number when it is printed with as many digits."""
    return number == Decimal(f"{double:.{len(number.as_tuple().digits) - 1}e}")


class Numbers(NamedTuple):
    """A column of numbers as far as it can be read in bulk. The type's `read` does the rest."""

    values: pa.Array
    settled: Mask
    inexact: Mask  # Those of `settled` that are to be rescued, all for one reason.


def read_texts(arrow: pa.DataType, texts: pa.Array) -> Numbers:
    """Reads JSON numbers, none of them null, into a double, an integer or a decimal."""
    if pa.types.is_floating(arrow):
        return _doubles(texts)
    if pa.types.is_decimal(arrow):
        return _decimals(arrow, texts)
    most = 18 if arrow.bit_width == 64 else 9
    fits = _are_digits(texts, most)
    fits = fits if fits.all() else matching(texts, f"-?[0-9]{{1,{most}}}")
    fraction = ~fits if fits.all() else matching(texts, r"-?[0-9]{1,9}\.[0-9]*[1-9]0*")
    return Numbers(_only(texts, fits).cast(arrow), fits | fraction, fraction)


def _doubles(texts: pa.Array) -> Numbers:
    doubles = texts.cast(pa.float64())
    sizes, lengths = np.abs(doubles.to_numpy()), pc.binary_length(texts).to_numpy()
    # "1e-400" is the shortest text that becomes zero and is not.
    settled = ((sizes > _TINY) & (sizes < WHOLE_DOUBLES)) | ((sizes == 0) & (lengths < 6))
    inexact = settled & (lengths > _DOUBLE_DIGITS + 1)
    if len(rows := np.flatnonzero(inexact)):
        digits = _significant_digits(_at(texts, rows))
        is_long = inexact[rows] = pc.binary_length(digits).to_numpy() > _DOUBLE_DIGITS
        rows, digits = rows[is_long], _at(digits, np.flatnonzero(is_long))
        if len(rows) and len(rows := rows[_may_be_own_digits(digits, sizes[rows])]):
            numbers = map(Decimal, texts.take(rows).to_pylist())
            are_own = map(_is_own_digits, numbers, doubles.to_numpy()[rows].tolist())
            inexact[rows] = ~np.fromiter(are_own, bool, len(rows))
    return Numbers(doubles, settled, inexact)


def _at(texts: pa.Array, rows: Positions) -> pa.Array:
    return texts if len(rows) == len(texts) else texts.take(rows)


def _significant_digits(texts: pa.Array) -> pa.Array:
    if may_contain(texts, b"eE"):
        texts = pc.replace_substring_regex(texts, "[eE].*", "")
    return pc.replace_substring(pc.ascii_trim(texts, "-0."), ".", "")


def _may_be_own_digits(digits: pa.Array, sizes: npt.NDArray[np.float64]) -> Mask:
    """Which numbers of 18 or more digits have, give or take the last, the first 18 of their double.

    It errs only towards true, and does so more often where `longdouble` is a mere double.
    """
    heads = pc.binary_slice(digits.view(pa.binary()), 0, 18)
    written = heads.view(pa.string()).cast(pa.int64()).to_numpy()
    places = np.rint(np.log10(written) - np.log10(sizes)).astype(np.int64)
    scaled = sizes.astype(np.longdouble) * _POWERS[places]
    found: Mask = ~np.isfinite(scaled) | (np.abs(scaled - written) <= 2 + written * _SLACK)
    # A double such as 12.25, with up to 7 whole digits and 10 binary places, has 17 digits at most.
    found &= (sizes >= 1e7) | (np.rint(sizes * 2**10) != sizes * 2**10)
    return found


def _decimals(arrow: pa.DataType, texts: pa.Array) -> Numbers:
    room = arrow.precision - arrow.scale - 1  # Rounding may take one more digit.
    whole = f"[0-9]{{1,{room}}}" if room > 0 else "0" if room == 0 else "$^"
    settled = matching(texts, rf"-?{whole}(?:\.[0-9]+)?")
    settled &= pc.binary_length(texts).to_numpy() <= MAX_PRECISION  # Arrow parses no more digits.
    inexact = settled & matching(texts, rf"[^.]*\.[0-9]{{{arrow.scale}}}0*[1-9].*")
    texts = _only(texts, settled)
    if not inexact.any():
        return Numbers(texts.cast(arrow), settled, inexact)
    cut = pc.CastOptions(pa.decimal256(arrow.precision + 1, arrow.scale + 1))
    cut.allow_decimal_truncate = True
    longer = pc.cast(texts, options=cut)
    rounded = pc.round(longer, arrow.scale, round_mode="half_towards_infinity")
    return Numbers(rounded.cast(arrow), settled, inexact)


def are_numbers(strings: pa.Array) -> Mask:
    """Which strings are exactly a JSON number."""
    if not pc.ascii_is_decimal(strings).false_count:
        is_padded = pc.starts_with(strings, "0").to_numpy(False)
        found: Mask = ~is_padded | (pc.binary_length(strings).to_numpy() == 1)
        return found
    return matching(strings, JSON_NUMBER)


def _are_digits(texts: pa.Array, most: int) -> Mask:
    is_short = pc.binary_length(texts).to_numpy() <= most
    found: Mask = pc.ascii_is_decimal(texts).to_numpy(False) & is_short
    return found


def matching(texts: pa.Array, pattern: str) -> Mask:
    found: Mask = pc.match_substring_regex(texts, f"^(?:{pattern})$").to_numpy(False)
    return found


def _only(texts: pa.Array, chosen: Mask) -> pa.Array:
    return texts if chosen.all() else pc.if_else(chosen, texts, pa.scalar(None, pa.string()))

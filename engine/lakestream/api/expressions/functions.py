"""The functions and types that an expression may use, and how large each function's value is.

Each function here gives the same value for the same arguments, and reads nothing else.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lakestream.api.errors import InvalidArgument
from lakestream.api.expressions.sizes import Size, largest, total

SMALL = Size(64)  # A number, a time or a digest, even as text.


class Argument(NamedTuple):
    """What is known of an argument before there is a record."""

    size: Size
    literal: str | int | None = None
    most: Size | None = None  # The most that it can be as a number, if that is known.


Rule = Callable[[Sequence[Argument]], Size]


def _times(factor: float) -> Rule:
    return lambda given: total(each.size for each in given) * factor


def _first(factor: float) -> Rule:
    return lambda given: total(each.size for each in given[:1]) * factor


def _text(given: Sequence[Argument], index: int) -> str:
    return str(given[index].literal) if index < len(given) else ""


def _count(given: Sequence[Argument]) -> Size:
    if len(given) < 2 or given[1].most is None:
        raise InvalidArgument("needs a count that is a number, or a length plus or minus a number")
    return given[1].most


def _repeated(given: Sequence[Argument]) -> Size:
    count, text = _count(given), given[0].size
    if count.factors and text.factors:
        raise InvalidArgument("cannot repeat a field as often as a field is long")
    return count * text.fixed if count.factors else text * count.fixed


def _padded(given: Sequence[Argument]) -> Size:
    ascii_only = len(given) > 2 and given[2].literal is not None and _text(given, 2).isascii()
    return _count(given) * (1 if ascii_only else 4) + given[0].size


def _replaced(given: Sequence[Argument]) -> Size:
    old, new = (len(_text(given, index).encode()) for index in (1, 2))
    return _first(max(1, new / max(old, 1)))(given)


def _regexp_replaced(given: Sequence[Argument]) -> Size:
    new = _text(given, 2)
    each_byte = len(new.encode()) if "g" in _text(given, 3) else new.count("\\")
    return _first(1 + each_byte)(given) + Size(len(new.encode()))


def _joined(given: Sequence[Argument]) -> Size:
    return _first(len(given))(given) + _times(1)(given[1:])


_SMALL_VALUES = """
    + - * / // % ** ^ & | ~ << >> xor abs sign ceil ceiling floor round round_even trunc sqrt cbrt
    pow power exp ln log log2 log10 mod pi sin cos tan asin acos atan atan2 degrees radians isnan
    isinf isfinite length len char_length strlen octet_length cardinality ascii unicode
    chr strpos instr position contains starts_with ends_with prefix suffix ^@ regexp_matches
    regexp_full_match ~~ !~~ ~~* !~~* like_escape not_like_escape ilike_escape not_ilike_escape
    md5 sha1 sha256 list_contains array_contains list_position json_valid json_type json_exists
    json_array_length year quarter month week day dayofweek isodow dayofyear hour minute second
    millisecond microsecond date_part date_trunc date_diff datediff date_sub last_day dayname
    monthname make_date make_time make_timestamp make_timestamp_ms to_timestamp epoch
    epoch_ms epoch_us epoch_ns strptime try_strptime timezone to_years to_quarters to_months
    to_weeks to_days to_hours to_minutes to_seconds to_milliseconds to_microseconds
"""
_PARTS = """
    lower upper lcase ucase trim ltrim rtrim left right substr substring reverse split_part
    regexp_extract strip_accents encode decode unhex from_hex from_base64 url_decode nullif
    list_extract list_slice list_sort list_distinct list_reverse map_keys map_values json_extract
    json_extract_string ->>
"""
FUNCTIONS: dict[str, Rule] = {
    **dict.fromkeys(_SMALL_VALUES.split(), lambda _: SMALL),
    **dict.fromkeys(_PARTS.split(), _first(1)),
    **dict.fromkeys(("||", "concat", "list_concat"), _times(1)),
    **dict.fromkeys(("least", "greatest"), lambda given: largest(each.size for each in given)),
    # As text, their members are quoted.
    **dict.fromkeys(("list_value", "struct_pack"), _times(2)),
    **dict.fromkeys(("hex", "to_hex", "base64", "to_base64"), _first(2)),
    **dict.fromkeys(("url_encode", "nfc_normalize"), _first(3)),
    "translate": _first(4),
    **dict.fromkeys(("to_json", "json_object", "json_array"), _times(6)),
    # Each item of a list takes 16 bytes.
    **dict.fromkeys(("string_split", "split", "regexp_extract_all", "json_keys"), _first(17)),
    **dict.fromkeys(("lpad", "rpad"), _padded),
    "repeat": _repeated,
    "replace": _replaced,
    "regexp_replace": _regexp_replaced,
    "concat_ws": _joined,
    "array_to_string": lambda given: _first(4 + len(_text(given, 1).encode()))(given),
    "strftime": lambda given: SMALL + Size(16 * len(_text(given, 1))),
}
# Their value is one of their arguments or a part of it, of whatever type that is.
CHOOSERS = ("nullif", "least", "greatest", "list_extract")
# These take far longer than it takes to find the distinct values of a column.
COSTLY = ("md5", "sha1", "sha256", "regexp_replace", "regexp_extract", "strptime", "try_strptime")
# These look for one text in another, which may take the product of their lengths.
SEEKERS = ("contains", "strpos", "instr", "position", "string_split", "split", "split_part")
LENGTHS = ("length", "len", "char_length", "strlen", "octet_length")
LIKES = tuple(name for name in FUNCTIONS if "~~" in name or "like" in name)
# Where literals begin among a function's arguments. A record must not choose a pattern or format.
LITERALS_FROM = dict.fromkeys(
    (
        *(name for name in FUNCTIONS if name.startswith("regexp_")),
        *LIKES,
        *("replace", "translate", "strftime", "strptime", "try_strptime", "array_to_string"),
        *("json_extract", "json_extract_string", "->>", "json_type", "json_exists", "json_keys"),
        *("json_array_length", "list_sort", "decode"),
    ),
    1,
)
FIRST_IS_LITERAL = ("timezone", "date_part", "date_trunc", "date_diff", "datediff", "date_sub")
# Queries that fail for a literal which would fail for every record, with that literal's index.
PROBES = {
    **{name: (1, "regexp_matches('', {})") for name in FUNCTIONS if name.startswith("regexp_")},
    **{name: (0, f"{name}({{}}, TIMESTAMP 'epoch')") for name in FIRST_IS_LITERAL[:3]},
    **dict.fromkeys(("strptime", "try_strptime"), (1, "try_strptime('', {})")),
    "strftime": (1, "strftime(TIMESTAMP 'epoch', {})"),
}
# DuckDB defines these as macros, which have their arguments several times.
MACROS = ("nullif", "split_part", "array_to_string", "list_reverse", "round_even")

_SMALL_TYPES = """
    BOOLEAN TINYINT SMALLINT INTEGER BIGINT HUGEINT UTINYINT USMALLINT UINTEGER UBIGINT FLOAT DOUBLE
    DECIMAL DATE TIME TIMESTAMP TIMESTAMP_S TIMESTAMP_MS TIMESTAMP_NS INTERVAL UUID
"""
# By how many times a cast to the type may grow a value. At 0 the value is small.
TYPES = {
    **dict.fromkeys((*_SMALL_TYPES.split(), "TIMESTAMP WITH TIME ZONE"), 0),
    "BLOB": 1,
    "VARCHAR": 4,
    "JSON": 6,
    "LIST": 17,
}

"""Mends JSON that has half a surrogate pair, as JavaScript writes for an emoji that was cut in two.

No table holds such text, and DuckDB refuses JSON that has it. So a string gets U+FFFD in its place,
and is rescued as bytes. A name is never approximated: it gets the half's escape as plain text.
"""

import re
from base64 import b64decode
from collections.abc import Iterator
from typing import Any

from lakestream.schemas.columns.scalars import as_base64
from lakestream.schemas.errors import BadValue

_HALF = re.compile("[\ud800-\udfff]")

# The names and indexes that lead to a string, and the form in which it is rescued.
Cut = tuple[tuple[str | int, ...], dict[str, str]]


def mended(value: Any) -> tuple[Any, list[Cut]]:
    """Takes a parsed value of bounded depth. Returns it without halves, and what was replaced."""
    cuts: list[Cut] = []

    def mend(item: Any, path: tuple[str | int, ...]) -> Any:
        if type(item) is dict:
            return {name: mend(member, (*path, name)) for name, member in _members(item)}
        if type(item) is list:
            return [mend(member, (*path, index)) for index, member in enumerate(item)]
        if type(item) is not str or not _HALF.search(item):
            return item
        cuts.append((path, as_base64(item.encode(errors="surrogatepass"))))
        return _HALF.sub("\ufffd", item)

    return mend(value, ()), cuts


def is_cut(rescued: str) -> bool:
    """Whether a rescued value is such a string's bytes, which no column type reads better."""
    return rescued.startswith('{"base64":') and _has_half(rescued[len('{"base64":"') : -2])


def _has_half(encoded: str) -> bool:
    try:
        return bool(_HALF.search(b64decode(encoded, validate=True).decode(errors="surrogatepass")))
    except ValueError:
        return False


def _members(value: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    names = [name.encode(errors="backslashreplace").decode() for name in value]
    if len(set(names)) < len(names):
        raise BadValue("one name has half a surrogate pair, and another has its escape as text")
    return zip(names, value.values(), strict=True)

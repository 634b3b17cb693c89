"""Finds the rescued values of a field, and removes them, wherever in a rescued value it lies."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from lakestream.api.transforms import Names, is_within, names_of, overlap
from lakestream.schemas import json_text
from lakestream.schemas.columns.names import UNKNOWN
from lakestream.schemas.columns.rescued import Cause, Rescued, parse_path
from lakestream.schemas.errors import BadValue
from lakestream.tables.toolkit.cast import Mask

# An object or array, which may itself have been written as a JSON string, even several times.
JSON_START = "^(?:\ufeff|" r'[\s"]|\\+(?:["nrt]|ufeff))*[{\[]'


def touching(rescued: Iterable[Rescued], names: Names) -> Iterator[Rescued]:
    """Yields the values that are the field, lie in it or hold it, where its column lacks them."""
    for each in rescued:
        if not each.cause.is_expected and each.cause is not Cause.MISSING and len(each.rows):
            # A text or a number has no member that could be read.
            chosen = _where(each, lambda at: is_within(at, names))
            around = _where(each, lambda at: is_within(names, at)) & ~chosen
            texts = each.part(around).texts.to_pylist()
            around[around] = [text.startswith(("{", "[")) for text in texts]
            if (chosen := chosen | around).any():
                yield each.part(chosen)


def may_have(rescued: Rescued, names: Names) -> bool:
    """Whether any of the values is the field, lies in it or may hold it."""
    return bool(_where(rescued, lambda at: bool(at) and overlap(at, names)).any())


def empty_at(rescued: Iterable[Rescued], names: Names) -> Iterator[Rescued]:
    """Yields the field's arrays and objects that have no column, since they show no type."""
    for each in rescued:
        if each.cause is Cause.EMPTY and (chosen := _where(each, names.__eq__)).any():
            yield each.part(chosen)


def without(rescued: Iterable[Rescued], names: Names, declared: bool) -> list[Rescued]:
    kept = []
    for each in rescued:
        if not len(each.rows):
            continue
        each = each.part(~_where(each, lambda at: is_within(at, names) or _may_be(at, names)))
        if len(each.rows) and _where(each, lambda at: overlap(at, names)).any():
            paths, texts = each.path_array().to_pylist(), each.texts.to_pylist()
            for row, path in enumerate(paths):
                for at in _places(each, path):
                    if texts[row] is not None and is_within(names, at):
                        # There a string may be the whole object in another encoding.
                        opaque = (declared or not at) and texts[row].startswith('"')
                        texts[row] = None if opaque else scrubbed(texts[row], names[len(at) :])
            left = pa.array(texts, pa.string())
            each = replace(each, texts=left).part(left.is_valid().to_numpy(zero_copy_only=False))
        if len(each.rows):
            kept.append(each)
    return kept


def _may_be(at: Names, names: Names) -> bool:
    """Protobuf has only a number for a field that the schema lacks, so it may be the hidden one."""
    return at[-1:] == (UNKNOWN,) and is_within(names, at[:-1])


def _places(each: Rescued, path: str) -> set[Names]:
    """The names that lead to a value, with the keys of maps and without them."""
    names, field = names_of(parse_path(path)), names_of(each.field)
    if each.cause is Cause.NO_COLUMN and field:  # One name stands for all that lack a column.
        field = (*names_of(each.field[:-1]), *names[-1:])
    return {names, field or names}


def _where(each: Rescued, test: Callable[[Names], bool]) -> Mask:
    if isinstance(each.paths, str):
        return np.full(len(each.rows), any(map(test, _places(each, each.paths))))
    codes = each.paths.dictionary_encode()
    tested = (any(map(test, _places(each, path))) for path in codes.dictionary.to_pylist())
    return np.asarray(np.fromiter(tested, bool)[codes.indices.to_numpy()])


def scrubbed(text: str, names: Names) -> str | None:
    """Removes a member from a JSON text. Returns None if it cannot be read, and may have that."""
    try:
        value = json_text.parse(text.encode())
    except BadValue:
        return None if names[-1] in text.casefold() else text
    rest = _without(value, names)
    if rest != value:
        return json_text.exact(rest)
    # Of two members with one name, the parser has passed over the first.
    mentions = text.casefold().count(names[-1])
    if mentions and (exact := json_text.exact(rest)).casefold().count(names[-1]) < mentions:
        return exact
    return text


def _without(value: Any, names: Names) -> Any:
    if isinstance(value, list):
        return [_without(item, names) for item in value]
    if isinstance(value, str) and re.match(JSON_START, value):
        return scrubbed(value, names)
    if not isinstance(value, dict):
        return value
    members = ((names_of((name,)), name, item) for name, item in value.items())
    return {
        name: _without(item, names[len(own) :]) if is_within(names, own) else item
        for own, name, item in members
        if not is_within(own, names)
    }

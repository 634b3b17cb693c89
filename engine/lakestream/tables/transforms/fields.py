"""Reads, sets and removes fields of Arrow columns, by names that match whatever their case."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.expressions.sizes import FieldPath
from lakestream.api.transforms import Names, is_within, names_of
from lakestream.schemas.columns.names import field_name
from lakestream.schemas.columns.types import null_mask
from lakestream.tables.toolkit.cast import mask_of
from lakestream.tables.toolkit.columns import kind
from lakestream.tables.transforms.rescued import JSON_START, scrubbed

Columns = Mapping[str, pa.Array]


def names_in(column: str) -> Names:
    """The names by which a policy means this column or member."""
    return names_of((field_name(column),))


def read(columns: Columns, path: FieldPath) -> pa.Array | None:
    """Returns each record's value at the path, or None if no record can have one.

    Of fields that differ only in case, a record gives the one spelled as asked if it has that.
    """
    name = str(path[0])
    spellings = [c for c in columns if name.casefold() in (c.casefold(), field_name(c).casefold())]
    spellings.sort(key=lambda column: (column != name, field_name(column) != name))
    return first_of(_below(columns[column], path[1:]) for column in spellings)


def first_of(candidates: Iterable[pa.Array | None]) -> pa.Array | None:
    """Returns each record's first value among these."""
    found = [each for each in candidates if each is not None]
    if not found:
        return None
    values = found[0]
    for other in found[1:]:
        if values.null_count == len(values):
            values = other
        elif values.null_count and other.null_count < len(other):
            values = _coalesced(values, other)
    return values


def has(members: Iterable[pa.Field], names: Names) -> bool:
    """Whether rows of these columns can have a field that `without` would remove."""
    for member in members:
        own, type_ = names_in(member.name), member.type
        while kind(type_) == "list":
            type_ = type_.value_type
        has_any = kind(type_) == "map" or type_ == pa.string()  # A text may be JSON.
        if is_within(own, names) or (is_within(names, own) and has_any):
            return True
        if is_within(names, own) and kind(type_) and has(type_, names[len(own) :]):
            return True
    return False


def header(headers: pa.Array, name: str) -> pa.Array:
    """Returns the value of each record's last header of that name."""
    if kind(headers.type) != "list":
        return pa.nulls(len(headers), pa.binary())
    names, values = headers.flatten().flatten()
    chosen = np.flatnonzero(mask_of(pc.equal(names, name)))
    last = np.full(len(headers), -1)
    np.maximum.at(last, pc.list_parent_indices(headers).to_numpy()[chosen], chosen)
    return values.take(pa.array(last, mask=last < 0))


def without(columns: Columns, *paths: Names) -> dict[str, pa.Array]:
    """Removes fields in all their spellings, also from each item of a list or map on their way."""
    kept = {}
    for column, values in columns.items():
        plain, folded = names_in(column), column.casefold()
        pairs = [(names[:1] if names[0] == folded else plain, names) for names in paths]
        if any(is_within(own, names) for own, names in pairs):
            continue
        inner = {names[len(own) :] for own, names in pairs if is_within(names, own)}
        if (rest := _without(values, inner) if inner else values) is not None:
            kept[column] = rest
    return kept


def with_field(columns: Columns, path: list[str], values: pa.Array) -> dict[str, pa.Array]:
    """Puts values in the place of a field. A member is set only where its object is."""
    names = names_of(tuple(path))
    rest, result = without(columns, names), {}
    for column, old in columns.items():
        own = names_in(column)
        if own == names:
            result[".".join(path)] = values
        elif own == names[:1] and kind(old.type) == "struct":
            result[column] = _struct(with_field(_members(old), path[1:], values), old)
        elif own == names[:1] and len(path) == 2 and _is_map_of(old.type, values.type):
            result[column] = _with_entry(old, names[1], values)
        elif column in rest:
            result[column] = rest[column]
    return result | {path[0]: values} if len(path) == 1 else result


def _below(values: pa.Array, path: FieldPath) -> pa.Array | None:
    if not path:
        return values
    step, nesting = path[0], kind(values.type)
    if nesting == "struct":
        return read(_members(values), path)
    if nesting == "map":
        keys = values.keys.cast(pa.string(), safe=False)
        exact = _entries(values, pc.equal(keys, str(step)))
        others = _entries(values, pc.equal(pc.utf8_lower(keys), str(step).lower()))
        at = np.where(exact < 0, others, exact)
        return _below(values.items.take(pa.array(at, mask=at < 0)), path[1:])
    if nesting == "list" and isinstance(step, int):
        bounds = values.offsets.to_numpy().astype(np.int64)
        index = max(min(step, 2**31), -(2**31))
        at = bounds[1:] + index if index < 0 else bounds[:-1] + index - 1
        inside = (at >= bounds[:-1]) & (at < bounds[1:]) & mask_of(values.is_valid())
        return _below(values.values.take(pa.array(at, mask=~inside)), path[1:])
    return None


def _entries(maps: pa.Array, chosen: pa.Array) -> np.ndarray:
    """The index among all entries of each map's last chosen one, or -1."""
    bounds, found = maps.offsets.to_numpy(), np.append(-1, np.flatnonzero(mask_of(chosen)))
    last = found[np.searchsorted(found, bounds[1:]) - 1]
    return np.where((last >= bounds[:-1]) & mask_of(maps.is_valid()), last, -1)


def _coalesced(first: pa.Array, second: pa.Array) -> pa.Array:
    if first.type != second.type:
        if kind(first.type) or kind(second.type):
            return first
        numbers = all(t in (pa.int64(), pa.float64()) for t in (first.type, second.type))
        common = pa.float64() if numbers else pa.string()
        first, second = first.cast(common, safe=False), second.cast(common, safe=False)
    return pc.coalesce(first, second)


def _members(structs: pa.Array) -> dict[str, pa.Array]:
    return dict(zip(structs.type.names, structs.flatten(), strict=True))


def _struct(members: Columns, like: pa.Array) -> pa.Array:
    marks = {member.name: member.metadata for member in like.type}
    typed = [pa.field(name, each.type, metadata=marks.get(name)) for name, each in members.items()]
    return pa.StructArray.from_arrays(list(members.values()), fields=typed, mask=null_mask(like))


def _without(values: pa.Array, paths: set[Names]) -> pa.Array | None:
    """Returns None if nothing is left: no table holds a struct without members."""
    if kind(values.type) == "struct":
        members = without(_members(values), *paths)
        return _struct(members, values) if members else None
    if kind(values.type) == "list":
        items = _without(values.values, paths)
        bounds = pa.array(values.offsets.to_numpy())
        if items is None:
            return None
        return pa.ListArray.from_arrays(bounds, items, mask=null_mask(values))
    if kind(values.type) == "map":
        # The first name may be a key, or a member of every value.
        items = _without(values.items, paths | {names[1:] for names in paths if names[1:]})
        gone = _keys_where(values.keys, lambda k: any(is_within(names_of((k,)), n) for n in paths))
        bounds = np.cumulative_sum(~gone, include_initial=True)[values.offsets.to_numpy()]
        if items is None:
            return None
        entries = values.keys.filter(~gone), items.filter(~gone)
        return pa.MapArray.from_arrays(bounds.astype(np.int32), *entries, mask=values.is_null())
    if values.type == pa.string():
        is_json = mask_of(pc.match_substring_regex(values, JSON_START))
        texts = values.filter(is_json).to_pylist()
        for names in paths:
            texts = [text and scrubbed(text, names) for text in texts]
        return pc.replace_with_mask(values, is_json, pa.array(texts, pa.string()))
    return values


def _keys_where(keys: pa.Array, test: Callable[[str], bool]) -> np.ndarray:
    codes = keys.dictionary_encode()
    texts: Iterator[str] = map(str, codes.dictionary.to_pylist())
    return np.asarray(np.fromiter(map(test, texts), bool)[codes.indices.to_numpy()])


def _is_map_of(type_: pa.DataType, item: pa.DataType) -> bool:
    return kind(type_) == "map" and type_.item_type == item


def _with_entry(maps: pa.Array, name: str, values: pa.Array) -> pa.Array:
    bounds = maps.offsets.to_numpy()
    chosen = np.flatnonzero(_keys_where(maps.keys, lambda key: key.casefold() == name))
    chosen = chosen[(chosen >= bounds[0]) & (chosen < bounds[-1])]
    order = np.arange(len(maps.items))
    order[chosen] = len(order) + np.searchsorted(bounds, chosen, side="right") - 1
    items = pa.concat_arrays([maps.items, values]).take(order)
    return pa.MapArray.from_arrays(pa.array(bounds), maps.keys, items, mask=maps.is_null())

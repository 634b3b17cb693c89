"""Builds a scalar type's `rescue_all`, which reads an array in which many values need rescue."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas import json_text
from lakestream.schemas.columns.buffers import concatenated
from lakestream.schemas.columns.rescued import Cause, Inexact, Rescued
from lakestream.schemas.errors import BadValue

ReadAll: TypeAlias = Callable[[pa.Array], pa.Array]
Result: TypeAlias = tuple[pa.Array, list[Rescued]]
RescueAll: TypeAlias = Callable[[pa.Array], Result]


def each_distinct(arrow: pa.DataType, read: Callable[[Any], Any]) -> RescueAll:
    """Calls `read` once for each distinct value, which suits sentinels such as infinity."""

    def rescue_all(array: pa.Array) -> Result:
        # Arrow cannot tell which structs are equal.
        if pa.types.is_struct(array.type):
            distinct, indexes = array, pa.array(np.arange(len(array), dtype=np.int32))
        else:
            encoded = array.dictionary_encode()
            distinct, indexes = encoded.dictionary, encoded.indices
        values = []
        found: dict[tuple[Cause, str], dict[int, str]] = defaultdict(dict)
        for index, value in enumerate(distinct.to_pylist()):
            try:
                values.append(None if value is None else read(value))
            except Inexact as error:
                values.append(error.nearest)
                exact = value if error.exact is None else error.exact
                found[error.cause, error.problem][index] = json_text.exact(exact)
        rescued = []
        for (cause, problem), texts in found.items():
            which = pc.index_in(indexes, pa.array(texts.keys(), pa.int32()))
            taken = pa.array(texts.values(), pa.string()).take(which.drop_null())
            rescued.append(Rescued(rows_of(which.is_valid()), taken, cause, problem))
        return pa.array(values, arrow).take(indexes), rescued

    return rescue_all


def either(suits: ReadAll, first: RescueAll, second: RescueAll) -> RescueAll:
    """Reads the values for which `suits` is true with `first`, and the others with `second`."""

    def rescue_all(array: pa.Array) -> Result:
        suited = suits(array)
        if not suited.false_count:
            return first(array)
        if not suited.true_count:
            return second(array)
        suited = suited.fill_null(True)
        places = rows_of(suited), rows_of(pc.invert(suited))
        parts = []
        rescued: list[Rescued] = []
        for read, rows in zip((first, second), places, strict=True):
            part, found = read(array.take(rows))
            parts.append(part)
            rescued += (each.at(rows) for each in found)
        order = np.argsort(np.concatenate(places), kind="stable")
        return pa.concat_arrays(parts).take(order), rescued

    return rescue_all


def exactly(read_all: ReadAll, otherwise: RescueAll | None = None) -> RescueAll:
    """Rescues nothing, unless `read_all` refuses the array and `otherwise` is there to read it."""

    def rescue_all(array: pa.Array) -> Result:
        try:
            return read_all(array), []
        except (BadValue, pa.ArrowInvalid):
            if otherwise is None:
                raise
        return otherwise(array)

    return rescue_all


def strictly(rescue_all: RescueAll) -> ReadAll:
    """The `read_all` that refuses an array in which `rescue_all` rescues anything."""

    def read_all(array: pa.Array) -> pa.Array:
        values, rescued = rescue_all(array)
        if rescued:
            raise BadValue(rescued[0].problem)
        return values

    return read_all


def texts_where(chosen: pa.Array, texts: pa.Array, cause: Cause, problem: str) -> list[Rescued]:
    """Rescues the chosen texts, none of which may hold a character that JSON escapes."""
    if not chosen.true_count:
        return []
    if chosen.true_count < len(texts):
        texts = texts.filter(chosen)
    return [Rescued(rows_of(chosen), concatenated('"', texts, '"'), cause, problem)]


def rows_of(chosen: pa.Array) -> Any:
    return pc.indices_nonzero(chosen).to_numpy().view(np.int64)

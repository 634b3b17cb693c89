"""Reads Confluent's wire format: a zero byte, the schema id in four bytes, then the body.

For Protobuf, the message indexes stand between id and body. They are the path to the message's type
in its file: a count and that many indexes, as zigzag varints. A lone zero means the first message.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.avro.binary import Cursor
from lakestream.schemas.columns.decoded import RawValues, spans
from lakestream.schemas.errors import BadValue
from lakestream.schemas.limits import MAX_COLUMN_DEPTH

_HEADER_BYTES = 5
UNFRAMED = -1
FIRST_MESSAGE = (0,)


def _leading_bytes(values: pa.Array, count: int) -> npt.NDArray[np.int64]:
    """The first `count` bytes of each value as a big-endian number, or -1 if it is shorter."""
    first = values[0].as_py()[:count]
    if len(first) == count and not pc.starts_with(values, first).false_count:
        return np.full(len(values), int.from_bytes(first), np.int64)
    offsets, data = spans(values)
    long_enough = np.diff(offsets) >= count
    starts = offsets[:-1][long_enough]
    found = np.zeros(len(starts), np.int64)
    for place in range(count):
        found = found << 8 | data[starts + place]
    numbers = np.full(len(values), -1, np.int64)
    numbers[long_enough] = found
    return numbers


def by_schema_id(values: RawValues) -> dict[int, RawValues]:
    """Groups the bodies by schema id. Values without framing stay whole, under `UNFRAMED`."""
    ids = _leading_bytes(values.data, _HEADER_BYTES)
    ids[ids >= 1 << 31] = UNFRAMED  # The first byte is not zero, or the id is negative.
    order = np.argsort(ids, kind="stable")
    groups = {}
    for indexes in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
        schema_id, group = int(ids[indexes[0]]), values.take(indexes)
        groups[schema_id] = group if schema_id == UNFRAMED else group.skip(_HEADER_BYTES)
    return groups


def by_message(bodies: RawValues) -> Iterator[tuple[tuple[int, ...] | None, RawValues]]:
    """Groups Protobuf messages by their indexes, which are None where they are malformed."""
    lone_zero = _leading_bytes(bodies.data, 1) == 0
    if lone_zero.any():
        yield FIRST_MESSAGE, bodies.take(np.flatnonzero(lone_zero)).skip(1)
    if lone_zero.all():
        return
    pairs = _leading_bytes(bodies.data, 2)
    one_index = pairs & ~0x7E == 0x0200  # A count of one, and an index of one byte.
    for pair in np.unique(pairs[one_index]).tolist():
        yield ((pair & 0xFF) >> 1,), bodies.take(np.flatnonzero(pairs == pair)).skip(2)
    # Other forms are read one by one, and grouped by the path and its length in bytes.
    forms: dict[tuple[tuple[int, ...] | None, int], list[int]] = defaultdict(list)
    rest = np.flatnonzero(~lone_zero & ~one_index)
    for index, body in zip(rest.tolist(), bodies.data.take(rest).to_pylist(), strict=True):
        forms[_message_path(body)].append(index)
    for (path, size), indexes in forms.items():
        yield path, bodies.take(indexes).skip(size)


def _message_path(body: bytes) -> tuple[tuple[int, ...] | None, int]:
    cursor = Cursor(body)
    try:
        count = cursor.long()
        if 0 < count <= MAX_COLUMN_DEPTH:
            return tuple(cursor.long() for _ in range(count)), cursor.position
    except BadValue:
        pass
    return None, 0

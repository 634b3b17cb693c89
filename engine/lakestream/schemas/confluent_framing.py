"""Reads Confluent's wire format, in which a prefix names the schema of the body that follows it.

The prefix is a zero byte and a schema id of four bytes, or a one and a guid of sixteen. For
Protobuf, the message indexes follow. They are the path to the message's type in its file: a count
and that many indexes, as zigzag varints. A lone zero means the first message. A record may carry
all of this in a header instead.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias
from uuid import UUID

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.avro.binary import Cursor
from lakestream.schemas.columns.buffers import spans
from lakestream.schemas.columns.decoded import Positions, RawValues
from lakestream.schemas.errors import BadValue
from lakestream.schemas.limits import MAX_COLUMN_DEPTH

SchemaName: TypeAlias = int | UUID
KEY_HEADER, VALUE_HEADER = "__key_schema_id", "__value_schema_id"
_ID_PREFIX, _GUID_PREFIX = 5, 17  # Their sizes.
_UNFRAMED, _FIRST_GUID = -1, 1 << 31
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


class Frames:
    """Values grouped by the schema that their prefix names.

    With `header_sizes`, that many bytes of each value came from its record's header.
    """

    def __init__(self, values: RawValues, header_sizes: Positions | None = None) -> None:
        self.values, self._header_sizes = values, header_sizes
        # Each value's code is its schema id, or from `_FIRST_GUID` on a place in `_guids`.
        codes = _leading_bytes(values.data, _ID_PREFIX)
        may_be_guid = np.flatnonzero(codes >> 32 == 1)
        codes[codes >= _FIRST_GUID] = _UNFRAMED  # The first byte is not zero, or the id negative.
        rows = may_be_guid[np.diff(spans(values.data)[0])[may_be_guid] >= _GUID_PREFIX]
        guids = pc.binary_slice(values.data.take(rows), 1, _GUID_PREFIX).dictionary_encode()
        codes[rows] = guids.indices.to_numpy().astype(np.int64) + _FIRST_GUID
        self._guids = guids.dictionary
        self._order = np.argsort(codes, kind="stable")
        self._codes = codes[self._order]
        self._code_of: dict[SchemaName, int] = {}

    def names(self) -> Iterator[SchemaName]:
        """Yields the names in the prefixes, the most frequent first."""
        starts = np.flatnonzero(np.diff(self._codes, prepend=_UNFRAMED))
        counts = np.diff(starts, append=len(self._codes))
        for code in map(int, self._codes[starts[np.argsort(-counts, kind="stable")]]):
            is_id = code < _FIRST_GUID
            name = code if is_id else UUID(bytes=self._guids[code - _FIRST_GUID].as_py())
            self._code_of[name] = code
            yield name

    def positions(self, name: SchemaName) -> Positions:
        return self.values.positions[self._rows(name)]

    def bodies(self, name: SchemaName, has_indexes: bool) -> tuple[RawValues, Positions]:
        """Returns what follows that name, and the positions of headers that do not end rightly."""
        rows, size = self._rows(name), _ID_PREFIX if type(name) is int else _GUID_PREFIX
        wrong = np.zeros(len(rows), bool)
        if self._header_sizes is not None:
            wrong = (self._header_sizes[rows] > size) != has_indexes
        return self.values.take(rows[~wrong]).skip(size), self.values.positions[rows[wrong]]

    def positions_without(self, names: Iterable[SchemaName]) -> Positions:
        left = np.ones(len(self.values), bool)
        for name in names:
            left[self._rows(name)] = False
        return self.values.positions[left]

    def _rows(self, name: SchemaName) -> Positions:
        code = self._code_of[name]
        first, end = np.searchsorted(self._codes, [code, code + 1])
        return self._order[first:end]


def from_headers(values: RawValues, headers: pa.Array, name: str) -> Frames | None:
    """Joins each value whose record names a schema in that header to the header's bytes.

    `headers` has a list for each position. Of several headers of that name, the last counts.
    """
    names, texts = headers.flatten().flatten()
    if not (chosen := pc.equal(names, name)).true_count:
        return None
    owners = pc.list_parent_indices(headers).filter(chosen).to_numpy()
    texts = texts.filter(chosen).cast(pa.binary()).fill_null(b"")
    sizes, versions = pc.binary_length(texts).to_numpy(), _leading_bytes(texts, 1)
    whole = (versions == 0) & (sizes >= _ID_PREFIX) | (versions == 1) & (sizes >= _GUID_PREFIX)
    is_last = np.diff(owners, append=len(headers)) > 0
    used = np.flatnonzero(whole & is_last & np.isin(owners, values.positions))
    if not len(used):
        return None
    named = values.at(owners[used])
    joined = pc.binary_join_element_wise(texts.take(used), named.data, b"")
    return Frames(RawValues(joined, named.positions), sizes[used])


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

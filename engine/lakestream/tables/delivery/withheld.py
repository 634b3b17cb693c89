"""Keeps out of dead letters what a transform hides. A redrive reads such a record from the log."""

import numpy as np
import pyarrow as pa

from lakestream.api.transforms import HEADERS, KEY
from lakestream.schemas.columns.decoded import Positions
from lakestream.tables.prepare.block import bytes_of
from lakestream.tables.prepare.key_changes import headers_named
from lakestream.tables.toolkit.program import Program

# Marks a letter that lacks parts of its record. It holds the size of that record.
WITHHELD_HEADER = "lakestream.error.withheld"


def from_letters(letters: pa.Table, transform: Program, kept_header: str) -> pa.Table:
    """Leaves only the name of `kept_header`. A field may be in the key and the headers too."""
    if not transform.hidden:
        return letters
    sizes = bytes_of(letters["key"], letters["value"], letters["headers"])
    keeping = headers_named(letters["headers"], kept_header)
    headers = [
        [(WITHHELD_HEADER, b"%d" % size), *[(kept_header, b"")] * (row in keeping)]
        for row, size in enumerate(sizes.tolist())
    ]
    columns = {"headers": pa.array(headers, letters["headers"].type)}
    if transform.hidden != {(HEADERS,)}:
        columns["key"] = pa.nulls(len(letters), letters["key"].type)
    if not transform.hidden <= {(KEY,), (HEADERS,)}:
        columns["value"] = pa.nulls(len(letters), letters["value"].type)
    return pa.table({name: columns.get(name, letters[name]) for name in letters.column_names})


def sizes_in(headers: pa.ChunkedArray) -> Positions:
    """Returns the bytes of each letter's record if it lacks parts of that, and otherwise -1."""
    sizes = np.full(len(headers), -1)
    for row, text in headers_named(headers, WITHHELD_HEADER).items():
        sizes[row] = int(text) if text.isdigit() and len(text) < 11 else -1
    return sizes

"""What decoding gives. Every input position is in exactly one run, in `nulls` or in `bad`."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Positions: TypeAlias = npt.NDArray[np.int64]


def spans(values: pa.Array) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.uint8]]:
    """Where each value of a binary array begins and the last ends, and the bytes. No copies."""
    _, offsets, data = values.buffers()
    return (
        np.frombuffer(offsets, np.int32, len(values) + 1, values.offset * 4),
        np.frombuffer(data or b"", np.uint8),
    )


class BadRecord(NamedTuple):
    position: int
    reason: str


@dataclass(frozen=True)
class Run:
    """The records of one schema. They need not be neighbours in the input.

    `rows` may have no columns, so count by `positions`. Its types are bool, int32, int64, float32,
    float64, string, binary, decimal128, date32, time64[us], timestamp[us] (UTC or no zone), list,
    map and struct (never empty). A field that the schema requires is not nullable.
    """

    positions: Positions
    rows: pa.Table
    schema_id: int | None = None
    version: int | None = None


@dataclass(frozen=True)
class Decoded:
    """Runs are in the order of their first records; all positions ascend."""

    runs: list[Run]
    nulls: Positions
    bad: list[BadRecord]

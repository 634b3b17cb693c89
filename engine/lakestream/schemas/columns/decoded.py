"""The input and the result of decoding. A position is a record's index in the input column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.buffers import TO_THE_END
from lakestream.schemas.columns.rescued import Rescued

Positions: TypeAlias = npt.NDArray[np.int64]


@dataclass(frozen=True)
class RawValues:
    """Some undecoded values of a column, none of them null, with their positions."""

    data: pa.Array
    positions: Positions

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, indexes: npt.ArrayLike) -> "RawValues":
        """`indexes` must ascend, so that a full count of them means all the values."""
        chosen = np.asarray(indexes, np.int64)
        if len(chosen) == len(self):
            return self
        return RawValues(self.data.take(chosen), self.positions[chosen])

    def at(self, positions: npt.ArrayLike) -> "RawValues":
        """Returns the values at these positions, which must ascend and be among its own."""
        return self.take(np.searchsorted(self.positions, positions))

    def skip(self, count: int) -> "RawValues":
        return RawValues(pc.binary_slice(self.data, count, TO_THE_END), self.positions)


class BadRecord(NamedTuple):
    """A record that cannot become a row."""

    position: int
    reason: str


@dataclass(frozen=True)
class DecodedRun:
    """The rows of the records that share one schema. They need not be adjacent in the input.

    `rows` may have no columns, so count by `positions`. Its types are bool, int32, int64, float32,
    float64, string, binary, decimal128, date32, time64[us], timestamp[us] (UTC or no zone), list,
    map and struct (never empty). A field is nullable unless the schema requires it and no row
    lacks it.
    """

    positions: Positions
    rows: pa.Table
    schema_id: int | None = None
    version: int | None = None
    rescued: Sequence[Rescued] = ()  # By position. They may include some that the run has lost.
    # A schema gave its types. Otherwise they were inferred from plain JSON, or there are none.
    declared: bool = False


@dataclass(frozen=True)
class Decoded:
    """A decoded column. Each position is in a run, in `nulls` or in `bad`, and all ascend."""

    runs: list[DecodedRun]  # Ordered by their first records.
    nulls: Positions
    bad: list[BadRecord]

"""A fetch's limits count row groups as they are sent, and its memory as they are loaded."""

import pytest

from lakestream.api.logs import Bounds, Extent, IndexEntry, LogState, PartitionRead, RowGroup, Tier
from lakestream.api.units import KIB, MIB
from lakestream.storage.read.planner import plan_fetch

GROUPS = tuple(RowGroup(n + 1, 1, 9 * KIB, 900 * KIB, 0, 0, n, 1, 0) for n in range(50))
ENTRY = IndexEntry(1, 0, 50, Tier.PARQUET, 50, 0, 0, 0, 0, False, "a", (Extent(50, 1),), 0, GROUPS)


@pytest.mark.parametrize(("shrinks", "groups"), [({}, 1), ({1: 3}, 3), ({1: 100}, 6)])
def test_compression_makes_room_for_more_row_groups_within_memory(shrinks, groups):
    located = [(Bounds(0, 50, 50, 0, LogState.OPEN, 50), [ENTRY])]
    [plan] = plan_fetch([PartitionRead(1, 0, MIB)], located, MIB, lambda _: True, shrinks)
    assert [unit.number for unit in plan] == list(range(groups))

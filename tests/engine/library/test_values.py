import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lakestream
from lakestream.metadata.log.cursors import MAX_RANGES, Acks

# From the tests of Kafka's own `Utils.murmur2`.
MURMUR2 = {
    b"21": -973932308,
    b"foobar": -790332482,
    b"a-little-bit-long-string": -985981536,
    b"abc": 479470107,
}


@pytest.mark.parametrize("key", MURMUR2)
def test_keys_go_where_the_java_client_sends_them(key):
    layout = lakestream.StreamLayout(tuple(range(100, 1100)))
    assert layout.resolve_for_write(key) == 100 + (MURMUR2[key] & 0x7FFFFFFF) % 1000


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 4))), st.integers(0, 40))
def test_acknowledgements_are_a_set_of_offsets(acknowledged, start):
    acks, model = Acks(-1), set()
    for offset, count in acknowledged:
        acks = acks.plus([(offset, offset + count)])
        model |= set(range(offset, offset + count))
    missing = [n for n in range(40) if n not in model]
    assert acks.mark_delete == missing[0] - 1
    assert [n for n in range(40) if not acks.covers(n)] == missing
    found = [n for span in acks.missing(start, 40) for n in range(*span)]
    assert found == [n for n in missing if n >= start]


def test_separate_acknowledgements_are_limited():
    full = Acks(-1).plus((2 * n + 1, 2 * n + 2) for n in range(MAX_RANGES))
    with pytest.raises(lakestream.InvalidArgument, match="separate"):
        full.plus([(10**6, 10**6 + 1)])
    assert len(full.plus([(2, 3)]).ranges) == MAX_RANGES - 1


def test_every_error_has_one_base():
    exported = [getattr(lakestream, name) for name in lakestream.__all__]
    errors = [e for e in exported if isinstance(e, type) and issubclass(e, Exception)]
    assert len(errors) > 7
    assert all(issubclass(error, lakestream.LakestreamError) for error in errors)
    assert issubclass(lakestream.StreamPermanentlyDeleted, lakestream.NoSuchStream)
    assert issubclass(lakestream.PartitionLifecycleFenced, lakestream.LogFenced)
    assert not hasattr(lakestream, "Engine")


def test_importing_the_package_loads_no_engine():
    code = "import sys; from lakestream import api; sys.exit('sqlalchemy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

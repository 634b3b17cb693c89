from lakestream.api.logs import Extent
from lakestream.api.units import KIB, MIB
from lakestream.storage.read.spans import coalesce


def spans(*ranges):
    found = coalesce((key, Extent(*extent), n) for n, (key, *extent) in enumerate(ranges))
    return [(span.key, span.position, span.length, span.items) for span in found]


def test_neighbours_share_a_request_and_distant_ranges_do_not():
    assert spans(("b", 10 * KIB, 5), ("a", 0, 7), ("b", MIB, 5), ("b", 20, 5)) == [
        ("b", 20, 10 * KIB - 15, [3, 0]),
        ("b", MIB, 5, [2]),
        ("a", 0, 7, [1]),
    ]


def test_a_large_object_is_read_in_parts():
    found = spans(*(("a", at * MIB, MIB) for at in range(16)))
    assert [length // MIB for _, _, length, _ in found] == [6, 6, 4]

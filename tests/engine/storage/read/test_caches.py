from lakestream.api.units import KIB, MIB
from lakestream.storage.read.caches import TailCache

OBJECT = memoryview(bytes(KIB))


async def test_a_lagging_reader_does_not_evict_the_tail():
    cache = TailCache(4 * KIB)
    for key in ("wal/2", "wal/3", "wal/1"):
        cache.keep(key, OBJECT)
    assert [key in cache for key in ("wal/1", "wal/2", "wal/3")] == [False, True, True]
    assert (cache.admits("wal/1"), cache.admits("wal/4")) == (False, True)


async def test_what_is_not_read_for_a_whole_period_is_dropped():
    cache = TailCache(MIB)
    cache.keep("idle", OBJECT)
    cache.keep("read", OBJECT)
    cache.drop_unused()
    await cache.get("read", None)
    cache.keep("new", OBJECT)
    cache.drop_unused()
    assert [key in cache for key in ("idle", "read", "new")] == [False, True, True]

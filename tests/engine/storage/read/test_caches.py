from lakestream.storage.read.caches import TailCache

KIB = memoryview(bytes(1024))


async def test_a_lagging_reader_does_not_evict_the_tail():
    cache = TailCache(2 * 2048)
    for key in ("wal/2", "wal/3", "wal/1"):
        cache.keep(key, KIB)
    assert [key in cache for key in ("wal/1", "wal/2", "wal/3")] == [False, True, True]
    assert (cache.admits("wal/1"), cache.admits("wal/4")) == (False, True)


async def test_what_is_not_read_for_a_whole_period_is_dropped():
    cache = TailCache(1 << 20)
    cache.keep("idle", KIB)
    cache.keep("read", KIB)
    cache.drop_unused()
    await cache.get("read", None)
    cache.keep("new", KIB)
    cache.drop_unused()
    assert [key in cache for key in ("idle", "read", "new")] == [False, True, True]

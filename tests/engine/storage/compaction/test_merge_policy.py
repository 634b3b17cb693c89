"""Small compacted objects merge, and a read takes only the row groups that it needs."""

import math
import random

import pytest

from lakestream import Record
from lakestream.api.logs import Extent, IndexEntry, RowGroup, Tier
from lakestream.api.topics import TopicSettings
from lakestream.api.units import KIB, MIB
from lakestream.roles.compactor import maintenance_of
from lakestream.storage.compaction.merge_policy import merges
from lakestream.storage.options import EngineOptions
from tests.support.lifecycle import HOUR, age, compact, damage, objects_after_gc, open_log

FOREVER = {"retention.ms": "-1"}


def entry(start, end, size):
    group = RowGroup(end, 1, size, size, 0, 0, 0, size, 0)
    extents = (Extent(size, 0),)
    return IndexEntry(
        1, start, end, Tier.PARQUET, 1, size, 0, 0, 0, False, "", extents, 0, (group,)
    )


def merged(sizes, merge_every=1):
    """The objects that are left, and how often the most rewritten byte was rewritten."""
    entries, rewrites = [], [0] * len(sizes)
    for n, size in enumerate(sizes):
        entries.append(entry(n, n + 1, size))
        if (n + 1) % merge_every:
            continue
        for run in list(merges(entries, TopicSettings.of(FOREVER), EngineOptions())):
            start, end, at = run[0].start, run[-1].end, entries.index(run[0])
            entries[at : at + len(run)] = [entry(start, end, sum(e.size for e in run))]
            rewrites[start:end] = [count + 1 for count in rewrites[start:end]]
    return [e.size for e in entries], max(rewrites)


def test_a_trickle_leaves_few_objects_and_rewrites_each_byte_a_logarithmic_number_of_times():
    left, rewrites = merged([KIB] * 5000)
    assert len(left) <= 3 * math.log2(5000)
    assert rewrites <= math.log(5000, 1.5)


def test_objects_grow_toward_the_target_and_never_past_it():
    rng = random.Random(0)
    sizes = [rng.choice([KIB, 100 * KIB, 10 * MIB]) for _ in range(1000)]
    left, _ = merged(sizes)
    assert max(left) <= 64 * MIB
    assert len(left) <= 16 + 3 * sum(sizes) / (64 * MIB)


def test_a_burst_does_not_shield_the_trickle_before_it():
    left, _ = merged([KIB] * 199 + [50 * MIB], merge_every=200)
    assert len(left) == 2


async def test_merging_keeps_the_records_and_frees_the_small_objects(engine):
    log = await open_log(engine, FOREVER)
    for n in range(8):
        await log.append(Record(b"%d" % n, None, (("h", None),), timestamp=n))
        await compact(engine)
    before = [record async for record in log.records()]
    assert len(await objects_after_gc(engine)) == 8
    await maintenance_of(engine).run()
    assert len(await objects_after_gc(engine)) == len(await engine.logs.entries(log.id)) == 1
    assert [record async for record in log.records()] == before
    assert await damage(engine) == []


@pytest.mark.parametrize(("apart", "left"), [(0, 1), (24 * HOUR, 8)])
async def test_a_merge_does_not_tie_old_records_to_new_ones(embedded_engine, apart, left):
    engine = embedded_engine
    log = await open_log(engine)
    for _ in range(8):
        await age(engine, log.id, apart)
        await log.append(Record(b"v"))
        await compact(engine)
    await maintenance_of(engine).run()
    assert len(await engine.logs.entries(log.id)) == left


async def test_a_read_fetches_its_row_groups_and_not_the_file(stores, monkeypatch):
    async with stores.open(row_group_bytes=20 * KIB) as engine:
        log, rng = await open_log(engine), random.Random(0)
        sent = [Record(rng.randbytes(1000)) for _ in range(1000)]
        await log.append(sent)
        await compact(engine)
        fetched, get_range = [], engine.objects.get_range

        async def counting(key, position, length):
            fetched.append(length)
            return await get_range(key, position, length)

        monkeypatch.setattr(engine.objects, "get_range", counting)
        assert (await log.read_entries(500, max_records=1)).records[0].value == sent[500].value
        assert 0 < sum(fetched) < 100 * KIB


def test_objects_that_are_all_large_are_not_uploaded_again():
    assert merged([11 * MIB] * 50) == ([11 * MIB] * 50, 0)

"""Consumers get compacted records in the codec that they were stored with."""

import json
import random

import pytest

from lakestream.api.logs import PartitionRead
from lakestream.api.records import Codec
from lakestream.api.units import KIB, MIB
from lakestream.records.compression import prevailing
from lakestream.records.header import CODEC, split_batches
from lakestream.roles.compactor import maintenance_of
from lakestream.storage.formats import parquet
from tests.support.batches import CODECS, client_batch, client_records
from tests.support.lifecycle import compact
from tests.support.logs import new_logs, queue
from tests.support.snappy import kafka_python_reads_snappy  # noqa: F401


def orders(first, count):
    choose = random.Random(first)
    for n in range(first, first + count):
        order = {"id": choose.randrange(10**6), "note": "leave it at the door " * 10}
        yield 1000 + n, b"%d" % n, json.dumps(order).encode(), ()


async def fill(engine, log_id, compressions, first=0, count=200):
    """Appends a batch in each, and compacts them. Gives their bytes."""
    sent = [client_batch(orders(first + count * n, count), c) for n, c in enumerate(compressions)]
    await queue(engine, log_id, b"".join(sent))
    await compact(engine)
    return sum(map(len, sent))


async def fetches(engine, log_id, max_bytes=MIB):
    bounds, found = await engine.reader.bounds_of(log_id), []
    offset = bounds.start
    while offset < bounds.end:
        [one] = await engine.reader.fetch([PartitionRead(log_id, offset, max_bytes)], max_bytes)
        assert one.next_offset > offset
        found.append(one.batches)
        offset = one.next_offset
    return found


async def replay(engine, log_id):
    return b"".join(await fetches(engine, log_id))


def codecs(data):
    return {raw.header.attributes & CODEC for raw in split_batches(data)}


def records(data):
    return [tuple(rest) for _, *rest in client_records(data)]


@pytest.mark.parametrize("compression", CODECS)
async def test_the_codec_outlasts_compaction(embedded_engine, compression):
    [log_id] = await new_logs(embedded_engine)
    produced = await fill(embedded_engine, log_id, [compression] * 25)
    data = await replay(embedded_engine, log_id)
    assert codecs(data) == {CODECS[compression][0]}
    assert len(data) <= 1.5 * produced
    assert records(data) == [r for n in range(25) for r in orders(200 * n, 200)]


@pytest.mark.parametrize("per_batch", [1, 16, 1000, 4000])
async def test_json_that_zstd_shrinks_16_times_stays_small(embedded_engine, per_batch):
    choose = random.Random(1)
    fixed = {f"attribute_{n}": f"setting number {n} of the device" for n in range(18)}
    events = [{"id": choose.randbytes(36).hex()} | fixed for _ in range(4000)]
    sent = [(1000, None, json.dumps(event).encode(), ()) for event in events]
    assert len(client_batch(sent[:1000])) >= 16 * len(client_batch(sent[:1000], "zstd"))
    starts = range(0, len(sent), per_batch)
    produced = b"".join(client_batch(sent[at : at + per_batch], "zstd") for at in starts)
    [log_id] = await new_logs(embedded_engine)
    await queue(embedded_engine, log_id, produced)
    await compact(embedded_engine)
    data = await replay(embedded_engine, log_id)
    assert records(data) == sent
    assert len(data) <= 1.5 * len(produced)


async def test_the_codec_outlasts_merges_and_key_compaction(embedded_stores):
    async with embedded_stores.open(merge_files=2) as engine:
        config = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"}
        [log_id] = await new_logs(engine, 1, config)
        for first in (0, 100, 200):
            await fill(engine, log_id, ["lz4"], first)
        await maintenance_of(engine).run()
        [entry] = await engine.logs.entries(log_id)
        assert entry.records == 400
        assert codecs(await replay(engine, log_id)) == {Codec.LZ4}


@pytest.mark.parametrize("mix", [("zstd", "none"), ("raw snappy", "zstd", "lz4")])
async def test_mixed_codecs_share_a_row_group_and_take_the_strongest(embedded_engine, mix):
    [log_id] = await new_logs(embedded_engine)
    produced = await fill(embedded_engine, log_id, mix * 20, count=20)
    [entry] = await embedded_engine.logs.entries(log_id)
    assert len(entry.groups) == 1
    data = await replay(embedded_engine, log_id)
    assert codecs(data) == {Codec.ZSTD}
    assert len(data) <= produced


def test_a_codec_that_few_records_had_does_not_spread():
    assert prevailing({Codec.ZSTD: 1, Codec.NONE: 9}) is Codec.NONE
    assert prevailing({Codec.ZSTD: 1, Codec.LZ4: 9}) is Codec.LZ4


async def test_each_row_group_has_its_own_codec(embedded_stores):
    async with embedded_stores.open(row_group_bytes=60 * KIB, merge_files=3) as engine:
        [log_id] = await new_logs(engine)
        for n, compression in enumerate(("gzip", "none", "lz4")):
            await fill(engine, log_id, [compression] * 3, 600 * n)
        await maintenance_of(engine).run()
        assert len(await engine.logs.entries(log_id)) == 1
        assert codecs(await replay(engine, log_id)) == {Codec.GZIP, Codec.NONE, Codec.LZ4}


@pytest.mark.parametrize(("compression", "expected"), [("zstd", Codec.GZIP), ("none", Codec.NONE)])
@pytest.mark.parametrize("headers", [(), (("h", None),) * 9])
async def test_sizes_tell_that_an_object_without_codecs_was_compressed(
    embedded_engine, monkeypatch, compression, expected, headers
):
    read_footer = parquet.read_footer
    monkeypatch.setattr(parquet, "read_footer", lambda *a: read_footer(*a)._replace(codecs=b""))
    [log_id] = await new_logs(embedded_engine)
    sent = [(0, None, b"v" * len(compression), headers)] * 500
    await queue(embedded_engine, log_id, client_batch(sent, compression))
    await compact(embedded_engine)
    data = await replay(embedded_engine, log_id)
    assert (codecs(data), records(data)) == ({expected}, sent)


async def test_fetches_keep_their_limit_when_compression_does_not_pay(embedded_engine):
    [log_id] = await new_logs(embedded_engine)
    noise = random.Random(1)
    sent = [(0, None, noise.randbytes(1970), ()) for _ in range(20)]
    await queue(embedded_engine, log_id, client_batch(sent, "gzip"))
    await compact(embedded_engine)
    found = await fetches(embedded_engine, log_id, 2048)
    assert max(map(len, found)) <= 2048
    assert records(b"".join(found)) == sent


@pytest.mark.parametrize("compacted", [False, True])
async def test_the_rest_of_a_trimmed_batch_stays_compressed(embedded_engine, compacted):
    [log_id] = await new_logs(embedded_engine)
    await queue(embedded_engine, log_id, client_batch(orders(0, 200), "zstd"))
    if compacted:
        await compact(embedded_engine)
    await embedded_engine.logs.trim(log_id, 50)
    data = await replay(embedded_engine, log_id)
    assert (codecs(data), records(data)) == ({Codec.ZSTD}, list(orders(0, 200))[50:])


async def test_tables_and_the_library_get_records_without_the_codec(embedded_engine):
    [log_id] = await new_logs(embedded_engine)
    await fill(embedded_engine, log_id, ["zstd"])
    await queue(embedded_engine, log_id, client_batch(orders(200, 200), "lz4"))
    table, _ = await embedded_engine.reader.records(log_id, 0)
    assert (table.num_rows, table.schema.metadata) == (400, None)

"""A scan of many logs gives each record once, within its size, for few requests and statements."""

import asyncio
import contextlib
import gzip
import random
from unittest import mock

import pytest
import sqlalchemy as sa

from lakestream.api.errors import MissingObject
from lakestream.api.records import Record
from lakestream.api.units import KIB, MIB
from lakestream.metadata.log import scans
from lakestream.metadata.log.scans import LogRange
from lakestream.metadata.log.trim import trim
from lakestream.records import batches, header
from lakestream.roles.compactor import compaction_of
from lakestream.storage.read.scan import LogScanner
from tests.support.logs import append, keys_in, new_logs, queue

STANDARD = {"lakestream.profile": "Standard"}
INLINE = {"lakestream.profile": "LowLatency"}


def scanner(engine):
    return LogScanner(engine.metadata, engine.objects, engine.loader)


async def flush(engine, values):
    """Appends each log's values, all in one WAL object."""
    answers = [append(engine, log_id, *some) for log_id, some in values.items()]
    await engine.writer.flush()
    await asyncio.gather(*answers)


async def whole(engine, log_ids):
    bounds = await engine.reader.bounds(log_ids)
    return [LogRange(log_id, 0, bounds[log_id].end) for log_id in log_ids]


def rows_of(scanned):
    columns = (scanned.records[name].to_pylist() for name in ("range", "offset", "value"))
    return list(zip(*columns, strict=True))


@contextlib.contextmanager
def requests(engine):
    objects = engine.objects
    with mock.patch.object(objects, "get_range", side_effect=objects.get_range) as reads:
        yield reads.call_args_list


def gzipped(*values):
    [(_, head, data)] = header.split_batches(batches.encode([Record(value) for value in values]))
    body = gzip.compress(data[header.SIZE :])
    return header.seal(head._replace(attributes=1), body) + body


async def test_scans_of_any_size_give_every_untrimmed_record_once(engine, monkeypatch):
    rng = random.Random(1)
    log_ids = [*await new_logs(engine, 3, STANDARD), *await new_logs(engine, 2, INLINE, "inline")]
    sent = {log_id: [] for log_id in log_ids}
    for turn in range(8):
        values = {i: [rng.randbytes(200) for _ in range(rng.randint(1, 4))] for i in log_ids}
        await flush(engine, values)
        for log_id, some in values.items():
            sent[log_id] += some
        if turn == 3:
            await compaction_of(engine).run()
    await engine.logs.trim(log_ids[1], 3)
    monkeypatch.setattr(scans, "_MAX_ENTRIES", 10)
    monkeypatch.setattr(scans, "_MAX_HELD_BYTES", 1500)
    asked = [LogRange(log_id, 1, len(sent[log_id]) - 1) for log_id in log_ids]
    expected = [
        (number, offset, sent[log_id][offset])
        for number, (log_id, _, end) in enumerate(asked)
        for offset in range(3 if number == 1 else 1, end)
    ]
    for max_bytes, from_each in [(None, False), (900, False), (900, True), (6000, True)]:
        wanted, seen = asked, []
        while any(each.start < each.end for each in wanted):
            scanned = await scanner(engine).scan(wanted, max_bytes, from_each)
            rows = rows_of(scanned)
            assert rows and rows == sorted(rows)
            assert max_bytes is None or len(rows) * 228 <= max_bytes * 1.25 + 6 * 228
            unfinished = {number for number, each in enumerate(wanted) if each.start < each.end}
            assert not from_each or {row[0] for row in rows} == unfinished
            wanted = [w._replace(start=end) for w, end in zip(wanted, scanned.ends, strict=True)]
            seen += rows
        assert sorted(seen) == expected


async def test_many_logs_cost_a_few_statements_and_a_request_for_each_object(engine):
    log_ids = await new_logs(engine, 300, STANDARD)
    for turn in range(3):
        await flush(engine, {log_id: [b"%500d" % turn] for log_id in log_ids})
    wanted, statements = await whole(engine, log_ids), []

    def count(_connection, _cursor, statement, *_):
        if "log_index" in statement:
            statements.append(statement)

    sa.event.listen(engine.metadata._pool, "before_cursor_execute", count)
    with requests(engine) as reads:
        scanned = await scanner(engine).scan(wanted, MIB, True)
    assert rows_of(scanned) == [(n, at, b"%500d" % at) for n in range(300) for at in range(3)]
    assert (len(statements), len(reads)) == (2, len(await keys_in(engine, "wal")))


async def test_logs_far_apart_in_an_object_are_read_without_what_lies_between(embedded_engine):
    engine = embedded_engine
    first, *others, last = await new_logs(engine, 5, STANDARD)
    values = {first: [b"a"], last: [b"z"]} | {log_id: [bytes(900 * KIB)] for log_id in others}
    await flush(engine, values)
    with requests(engine) as reads:
        scanned = await scanner(engine).scan(await whole(engine, [first, last]), MIB, False)
    assert rows_of(scanned) == [(0, 0, b"a"), (1, 0, b"z")]
    assert sum(call.args[2] for call in reads) < 200 * KIB


async def test_the_scans_of_quiet_streams_share_a_small_object(embedded_engine):
    engine = embedded_engine
    log_ids = await new_logs(engine, 4, STANDARD)
    await flush(engine, {log_id: [b"%d" % log_id] for log_id in log_ids})
    with requests(engine) as reads:
        for each in await whole(engine, log_ids):
            scanned = await scanner(engine).scan([each], MIB, False)
            assert rows_of(scanned) == [(0, 0, b"%d" % each.log_id)]
    assert len(reads) == 1


@pytest.mark.parametrize("from_each", [False, True])
async def test_compressed_records_count_by_their_plain_size(embedded_engine, from_each):
    engine = embedded_engine
    log_ids = await new_logs(engine, 10, STANDARD)
    await asyncio.gather(*(queue(engine, i, gzipped(*[bytes(KIB)] * 500)) for i in log_ids))
    scanned = await scanner(engine).scan(await whole(engine, log_ids), MIB, from_each)
    assert MIB * 0.9 < scanned.records.get_total_buffer_size() < MIB * 1.3
    counts = [scanned.records["range"].to_pylist().count(number) for number in range(10)]
    assert counts == scanned.ends
    assert all(counts) == from_each


async def test_small_parquet_files_are_read_side_by_side(embedded_engine):
    engine = embedded_engine
    log_ids = await new_logs(engine, 16, STANDARD)
    await flush(engine, {log_id: [b"x"] for log_id in log_ids})
    await compaction_of(engine).run()
    together, get_range = asyncio.Barrier(16), engine.objects.get_range

    async def waiting_for_all(*where):
        await together.wait()
        return await get_range(*where)

    with mock.patch.object(engine.objects, "get_range", waiting_for_all):
        scanned = await scanner(engine).scan(await whole(engine, log_ids), MIB, False)
    assert rows_of(scanned) == [(number, 0, b"x") for number in range(16)]


@pytest.mark.parametrize("collected", [False, True])
async def test_a_compaction_in_the_middle_of_a_scan_changes_nothing(
    embedded_engine, monkeypatch, collected
):
    engine = embedded_engine
    [log_id] = await new_logs(engine, 1, STANDARD)
    for value in (b"a", b"b", b"c"):
        await flush(engine, {log_id: [value]})
    monkeypatch.setattr(scans, "_MAX_ENTRIES", 1)
    load, compacted = LogScanner._load, []

    async def overtaken(self, units):
        if not compacted:
            compacted.append(await compaction_of(engine).run())
            await engine.objects.delete(await keys_in(engine, "wal") if collected else [])
        return await load(self, units)

    monkeypatch.setattr(LogScanner, "_load", overtaken)
    scanned = await scanner(engine).scan(await whole(engine, [log_id]), None, False)
    assert (rows_of(scanned), scanned.damage) == ([(0, 0, b"a"), (0, 1, b"b"), (0, 2, b"c")], None)


async def test_a_lost_object_ends_only_its_own_logs(embedded_engine):
    engine = embedded_engine
    one, other = log_ids = await new_logs(engine, 2, STANDARD)
    for values in ({one: [b"a"]}, {one: [b"lost"]}, {one: [b"c"], other: [b"d"]}):
        await flush(engine, values)
    await engine.objects.delete([(await engine.logs.entries(one))[1].key])
    scanned = await scanner(engine).scan(await whole(engine, log_ids), MIB, False)
    assert (rows_of(scanned), scanned.ends) == ([(0, 0, b"a"), (1, 0, b"d")], [1, 1])
    assert isinstance(scanned.damage, MissingObject)


async def test_a_trim_between_passes_leaves_no_hole_inside_a_scan(embedded_engine, monkeypatch):
    engine = embedded_engine
    [log_id] = await new_logs(engine, 1, STANDARD)
    for value in (b"a", b"b", b"c"):
        await flush(engine, {log_id: [value]})
    monkeypatch.setattr(scans, "_MAX_ENTRIES", 1)
    load = LogScanner._load

    async def overtaken(self, units):
        await engine.metadata.write(lambda c: trim(c, log_id, 2, erase=True), watermark=False)
        return await load(self, units)

    monkeypatch.setattr(LogScanner, "_load", overtaken)
    scanned = await scanner(engine).scan([LogRange(log_id, 0, 3)], MIB, False)
    assert (rows_of(scanned), scanned.ends) == ([(0, 0, b"a")], [1])
    scanned = await scanner(engine).scan([LogRange(log_id, 1, 3)], MIB, False)
    assert (rows_of(scanned), scanned.ends) == ([(0, 2, b"c")], [3])


async def test_the_row_groups_before_a_damaged_one_are_read(embedded_engine):
    engine = embedded_engine
    [log_id] = await new_logs(engine, 1, STANDARD)
    await flush(engine, {log_id: [bytes(engine.options.row_group_bytes * 2 // 3)] * 3})
    await compaction_of(engine).run()
    [entry] = await engine.logs.entries(log_id)
    data = bytearray(await engine.objects.get(entry.key))
    data[entry.groups[1].position + 10] ^= 1
    await engine.objects.delete([entry.key])
    await engine.objects.put(entry.key, bytes(data))
    for _ in range(2):
        engine.loader.drop_unused()
    scanned = await scanner(engine).scan(await whole(engine, [log_id]), 48 * MIB, False)
    assert (len(scanned.records), scanned.ends, scanned.damage.key) == (1, [1], entry.key)

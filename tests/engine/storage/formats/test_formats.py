"""A reader written from the formats page alone, and DuckDB, read what the engine stored."""

import asyncio
import io
import json
import re
import sqlite3
import struct
import zlib
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pyarrow.parquet as pq
from google_crc32c import value as crc

from lakestream import Record
from lakestream.roles.compactor import maintenance_of
from tests.support import duck
from tests.support.batches import client_batch
from tests.support.lifecycle import compact, objects_after_gc, open_log
from tests.support.logs import new_logs, queue
from tests.support.manifests import ROOT

PAGE = (ROOT / "docs/internals/formats.md").read_text()


def wal_sections(data):
    magic, version, count = struct.unpack_from(">4sII", data)
    assert (magic, version, crc(data[:-4])) == (b"LSWL", 1, int.from_bytes(data[-4:], "big"))
    body = io.BytesIO(data[12 + 16 * count : -4])
    for log_id, length, records in struct.iter_unpack(">qII", data[12 : 12 + 16 * count]):
        found = list(batch_records(body.read(length)))
        assert len(found) == records
        yield log_id, found
    assert body.read() == b""


def varint(source):
    number = shift = 0
    while (byte := source.read(1)[0]) & 0x80:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
    number |= byte << shift
    return number >> 1 ^ -(number & 1)


def cell(source):
    return None if (length := varint(source)) < 0 else source.read(length)


def batch_records(data):
    while data:
        length, magic, checksum, codec, base, count = struct.unpack_from(">8xi4xbIh4xq22xi", data)
        batch, data = data[: 12 + length], data[12 + length :]
        assert (magic, checksum) == (2, crc(batch[21:]))
        body = io.BytesIO(zlib.decompress(batch[61:], 31) if codec == 1 else batch[61:])
        for delta in range(count):
            record = io.BytesIO(cell(body)[1:])
            timestamp = base + varint(record)
            assert varint(record) == delta
            key, value = cell(record), cell(record)
            headers = tuple((cell(record).decode(), cell(record)) for _ in range(varint(record)))
            yield timestamp, key, value, headers


def parquet_records(row, data):
    groups = list(struct.iter_unpack(">qIqqqqqII", row["row_groups"]))
    spans = [group[-3:] for group in groups]
    spans.append((*struct.unpack(">qI", row["extents"]), row["checksum"]))
    assert b"".join(data[at : at + length] for at, length, _ in spans) == data
    assert all(crc(data[at : at + length]) == checksum for at, length, checksum in spans)
    file = pq.ParquetFile(io.BytesIO(data), page_checksum_verification=True)
    names = ("format", "log", "start", "end")
    described = [int(file.metadata.metadata[f"lakestream.{name}".encode()]) for name in names]
    assert described == [1, row["log_id"], row["start_offset"], row["end_offset"]]
    for number, (end, count, *_) in enumerate(groups):
        rows = file.read_row_group(number).to_pylist()
        assert (len(rows), rows[-1]["offset"] + 1) == (count, end)
        for r in rows:
            headers = tuple((header["name"], header["value"]) for header in r["headers"])
            yield r["offset"], (r["timestamp"], r["key"], r["value"], headers)


def read_partition(stores, topic, partition):
    folder, found = Path(stores.storage.removeprefix("file://")), {}
    with closing(sqlite3.connect(stores.metadata.removeprefix("sqlite:///"))) as db:
        db.row_factory = sqlite3.Row
        bodies = db.execute("SELECT body FROM catalog_entries WHERE kind = 'streams'")
        streams = [json.loads(body) for (body,) in bodies]
        [log_id] = [stream["logIds"][partition] for stream in streams if stream["topic"] == topic]
        [log_start] = db.execute("SELECT start_offset FROM logs WHERE id = ?", [log_id]).fetchone()
        rows = db.execute("SELECT * FROM log_index WHERE log_id = ?", [log_id]).fetchall()
    for row in rows:
        data = row["inline"] if row["tier"] == 1 else (folder / row["object_key"]).read_bytes()
        if row["tier"] == 2:
            found.update(parquet_records(row, data))
            continue
        if row["tier"] == 0:
            extents = struct.iter_unpack(">qI", row["extents"])
            data = b"".join(data[at : at + length] for at, length in extents)
        assert crc(data) == row["checksum"]
        found.update(enumerate(batch_records(data), row["start_offset"]))
    return {offset: record for offset, record in found.items() if offset >= log_start}


async def test_the_page_is_enough_to_read_every_tier(embedded_stores):
    a = [(5, b"k", b"v" * 200, (("é", None), ("é", b"1"))), (3, None, None, ())]
    b = [(-1, b"", b"w", ())]
    async with embedded_stores.open(row_group_bytes=100) as engine:
        first, second = await new_logs(engine, 2)
        [inline] = await new_logs(engine, 1, {"lakestream.profile": "LowLatency"}, "fast")
        retried = client_batch(a, "gzip", producer=(1, 0, 0))
        sent = [(second, client_batch(b)), (first, retried), (first, retried)]
        sent += [(first, client_batch(b) * 2), (inline, client_batch(a))]
        await asyncio.gather(*(queue(engine, log_id, data) for log_id, data in sent))
        await engine.logs.trim(first, 1)

        [key] = await objects_after_gc(engine)
        assert re.fullmatch(r"wal/\d{13}-[0-9a-f]{20}", key)
        sections = list(wal_sections(bytes(await engine.objects.get(key))))
        assert sections == [(first, a), (first, a), (first, b + b), (second, b)]
        for _ in ("as appended", "compacted"):
            assert read_partition(embedded_stores, "orders", 0) == {1: a[1], 2: b[0], 3: b[0]}
            assert read_partition(embedded_stores, "orders", 1) == {0: b[0]}
            assert read_partition(embedded_stores, "fast", 0) == dict(enumerate(a))
            await compact(engine)
        assert len(await objects_after_gc(engine)) == 3

        bodies = []
        for name in ("cluster.json", "log-ends.json"):
            text = bytes(await engine.objects.get(name))
            checksum, body = re.fullmatch(
                rb'{"format":1,"crc32c":(\d+),"body":(.*)}', text
            ).groups()
            assert int(checksum) == crc(body)
            bodies.append(json.loads(body))
        counters = {"watermark", "nextLogId", "nextProducerId", "cut"}
        assert set(bodies[0]) == {"clusterId", "format", *counters}
        assert bodies[1] == {str(first): 4, str(second): 1, str(inline): 2}


async def test_duckdb_queries_compacted_objects(stores, engine):
    log = await open_log(engine)
    for n in range(9):
        await log.append(Record(b"v%d" % n, b"k", (("h", b"%d" % n),), timestamp=n * 1000))
        await compact(engine)
        await maintenance_of(engine).run()
    start = await log.soft_trim(1)
    files = [f"{stores.storage}/{entry.key}" for entry in await engine.logs.entries(log.id)]
    assert len(files) == 2

    [query] = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
    with duck.connect("delta", s3=stores.environment) as db:
        assert db.execute(query, {"files": files, "start_offset": start}).fetchall() == [
            (n, datetime.fromisoformat(f"1970-01-01T00:00:0{n}"), "k", f"v{n}") for n in range(2, 9)
        ]
        columns = "headers, producer_id, producer_epoch, sequence, flags"
        found = db.execute(f'SELECT {columns} FROM read_parquet(?) WHERE "offset" = 8', [files])
        assert found.fetchall() == [([{"name": "h", "value": b"8"}], -1, -1, -1, 0)]

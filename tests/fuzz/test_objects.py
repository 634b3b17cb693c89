"""Stored objects: damage is always noticed, and never read as other records."""

import contextlib

import google_crc32c
import pytest

from lakestream import DamagedObject, Record
from lakestream.api.errors import FormatTooNew
from lakestream.metadata.log.append import Append
from lakestream.storage.cluster.pairing import Marker
from lakestream.storage.formats import wal
from lakestream.storage.formats.checked_json import read_document, write_document
from lakestream.storage.read.loader import ReadUnitLoader, tables_of, units_of
from tests.support.batches import client_batch
from tests.support.lifecycle import compact, open_log
from tests.support.mutation import mutate, rounds

BATCH = client_batch([(5, b"k", b"v", ())])
WAL, _ = wal.encode([Append(log_id, BATCH, 1, 5, False, None, 0) for log_id in (1, 1, 7)])


class OneObject:
    """In memory, since a round on a real store would spend its time in fsync."""

    data = b""

    async def put(self, key, data):
        self.data = bytes(data)

    async def get(self, key):
        return memoryview(self.data)

    async def get_range(self, key, position, length):
        return memoryview(self.data)[position : position + length]


def test_any_change_to_a_wal_object_is_noticed():
    for rng in rounds(3000):
        if (data := mutate(rng, WAL)) != WAL:
            with pytest.raises(DamagedObject):
                wal.sections("key", data)


def test_a_wal_directory_behind_a_good_checksum_must_still_fit():
    accepted = 0
    for rng in rounds(3000):
        body = mutate(rng, WAL[:-4])
        with contextlib.suppress(DamagedObject, FormatTooNew):
            sections = wal.sections("key", body + google_crc32c.value(body).to_bytes(4, "big"))
            assert 12 + sum(16 + section.length for section in sections) == len(body)
            accepted += 1
    assert accepted > 100


@pytest.mark.parametrize("compacted", [False, True], ids=["wal", "parquet"])
async def test_a_read_gives_the_true_records_or_an_error(embedded_stores, compacted):
    async with embedded_stores.open(row_group_bytes=100) as engine:
        log = await open_log(engine)
        await log.append(Record(b"value %d" % n * 5, b"k") for n in range(4))
        if compacted:
            await compact(engine)
        [entry] = await engine.logs.entries(log.id)
        store, valid = OneObject(), bytes(await engine.objects.get(entry.key))

        async def read(data):
            store.data, loader = data, ReadUnitLoader(store, engine.clock, engine.options)
            contents = [await loader.load(unit) for unit in units_of([entry])]
            return [row for c in contents for table in tables_of(c) for row in table.to_pylist()]

        expected, noticed = await read(valid), 0
        for rng in rounds(400):
            try:
                assert await read(mutate(rng, valid)) == expected
            except DamagedObject:
                noticed += 1
    assert len(expected) == 4
    assert noticed > 200


async def test_a_document_is_read_as_it_was_written_or_refused():
    store, marker = OneObject(), Marker("cluster", 1, 20, 300, 4000)
    await write_document(store, "key", marker)
    valid, refused = store.data, 0
    for rng in rounds(3000):
        store.data = mutate(rng, valid)
        try:
            assert await read_document(store, "key", Marker) == marker
        except (DamagedObject, FormatTooNew):
            refused += 1
    assert refused > 2000

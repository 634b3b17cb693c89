"""Record batches as an independent client (kafka-python) writes and reads them."""

import struct

import aiokafka.codec
import google_crc32c
import pyarrow
from kafka import codec
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.memory_records import MemoryRecords

# Applied here, since the builder leaves out compression that does not pay.
CODECS = {
    "none": (0, bytes),
    "gzip": (1, codec.gzip_encode),
    "xerial snappy": (2, aiokafka.codec.snappy_encode),
    "raw snappy": (2, lambda body: pyarrow.compress(body, "snappy", asbytes=True)),
    "lz4": (3, codec.lz4_encode),
    "zstd": (4, codec.zstd_encode),
}


def client_batch(records, compression="none", producer=(-1, -1, -1)):
    """`records` are (timestamp, key, value, headers); `producer` is (id, epoch, sequence)."""
    builder = DefaultRecordBatchBuilder(2, 0, False, *producer, batch_size=2**31)
    for offset, (timestamp, key, value, headers) in enumerate(records):
        builder.append(offset, timestamp, key, value, list(headers))
    batch = bytes(builder.build())
    attributes, compress = CODECS[compression]
    return with_body(batch, bytes(compress(batch[61:])), attributes)


def client_records(stamped):
    """(offset, timestamp, key, value, headers) of each record."""
    found = []
    reader = MemoryRecords(bytes(stamped))
    while (batch := reader.next_batch()) is not None:
        assert google_crc32c.value(bytes(batch._buffer[21:])) == batch.crc
        found += [(r.offset, r.timestamp, r.key, r.value, tuple(r.headers)) for r in batch]
    return found


def resealed(batch):
    """An edited batch, with the length and CRC that let it past the outer checks."""
    batch = bytearray(batch)
    struct.pack_into(">i", batch, 8, len(batch) - 12)
    struct.pack_into(">I", batch, 17, google_crc32c.value(bytes(batch[21:])))
    return bytes(batch)


def with_body(batch, body, attributes=0):
    return resealed(batch[:21] + struct.pack(">h", attributes) + batch[23:61] + body)

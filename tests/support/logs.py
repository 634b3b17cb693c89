"""Short ways to fill and read a log through the engine."""

from lakestream.api.logs import PartitionRead
from lakestream.api.records import Record
from lakestream.api.topics import TopicSettings
from lakestream.api.units import GIB, MIB
from lakestream.records import batches, header
from lakestream.storage.write.validation import ValidBatches

STANDARD = {"lakestream.profile": "Standard"}
AUTO = {"lakestream.profile": "Auto"}
LOW_LATENCY = {"lakestream.profile": "LowLatency"}


async def new_logs(engine, partitions=1, config=None, topic="orders"):
    """The profile is Standard unless `config` names one, so that every append makes an object."""
    config = STANDARD | (config or {})
    stream = await engine.catalog.edit(lambda d: d.create_topic("shop", topic, partitions, config))
    return stream.log_ids


def _valid(engine, log_id, data):
    settings = TopicSettings.of(engine.catalog.current.by_log[log_id].config)
    return log_id, ValidBatches(data, batches.validate(data, max_batch_bytes=GIB), settings)


def request(engine, sizes):
    """For the writer: one record for each log id, with a value of that size."""
    return [_valid(engine, i, batches.encode([Record(bytes(size))])) for i, size in sizes.items()]


def queue(engine, log_id, data, session=None):
    return engine.writer.append([_valid(engine, log_id, data)], session)[0]


def append(engine, log_id, *values, session=None):
    records = [value if isinstance(value, Record) else Record(value) for value in values]
    return queue(engine, log_id, batches.encode(records), session)


def records_of(fetched):
    """The records of a fetch, less the control batch that crosses a gap."""
    kept = (b for b in header.split_batches(fetched) if not b.header.attributes & header.CONTROL)
    return batches.decode(b"".join(batch.data for batch in kept))


async def read_all(engine, log_id, offset=None, max_bytes=MIB):
    """(offset, value) pairs, as a Kafka consumer would get them."""
    bounds = (await engine.reader.bounds([log_id]))[log_id]
    offset, found = bounds.start if offset is None else offset, []
    while offset < bounds.end:
        [fetched] = await engine.reader.fetch([PartitionRead(log_id, offset, max_bytes)], max_bytes)
        if fetched.error:
            raise fetched.error
        assert fetched.next_offset > offset
        records = records_of(fetched.batches)
        found += [(record.offset, record.value) for record in records if record.offset >= offset]
        offset = fetched.next_offset
    return found


async def keys_in(engine, folder):
    return sorted([item.key async for page in engine.objects.list(folder) for item in page])

"""Transactional producers that do exactly what a test tells them to."""

import struct

from kafka.record.memory_records import MemoryRecords

from lakestream.api.topics import TopicSettings
from lakestream.api.transactions import Caller
from lakestream.storage.write.validation import validate
from lakestream.transactions.coordinator import TransactionCoordinator
from tests.support.batches import client_batch, resealed
from tests.support.brokers import unique
from tests.support.wire import produce_fields


def transactional_batch(values, producer_id, epoch, sequence, key=None):
    records = [(1_700_000_000_000, key, value, ()) for value in values]
    batch = client_batch(records, producer=(producer_id, epoch, sequence))
    return resealed(batch[:21] + struct.pack(">h", 0x10) + batch[23:])


class Transactor:
    """Each call returns its error code. With `joins` it speaks the protocol of KIP-890."""

    def __init__(self, wire, name=None, joins=False, timeout_ms=600_000):
        self.wire, self.name, self.joins = wire, name or unique("txn"), joins
        self.timeout_ms, self.producer_id, self.epoch = timeout_ms, -1, -1
        self.sequences = {}

    def started(self):
        assert self.init() == 0
        return self

    @property
    def who(self):
        ids = {"producer_id": self.producer_id, "producer_epoch": self.epoch}
        return {"transactional_id": self.name, **ids}

    def init(self, version=5):
        fields = {**self.who, "transaction_timeout_ms": self.timeout_ms}
        return self._adopt(self.wire.call("InitProducerId", version, **fields))

    def add(self, topic, *partitions, version=3):
        fields = {f"v3_and_below_{name}": value for name, value in self.who.items()}
        topics = [{"name": topic, "partitions": partitions}]
        reply = self.wire.call("AddPartitionsToTxn", version, **fields, v3_and_below_topics=topics)
        [result] = reply.results_by_topic_v3_and_below
        return [each.partition_error_code for each in result.results_by_partition]

    def produce(self, topic, *values, partition=0, version=None, key=None):
        sequence = self.sequences.get((topic, partition), 0)
        batch = transactional_batch(values, self.producer_id, self.epoch, sequence, key)
        fields = {**produce_fields(topic, batch, partition), "transactional_id": self.name}
        reply = self.wire.call("Produce", version or (12 if self.joins else 9), **fields)
        if not (code := reply.responses[0].partition_responses[0].error_code):
            self.sequences[topic, partition] = sequence + len(values)
        return code

    def write(self, topic, *values, partition=0, key=None):
        assert self.joins or self.add(topic, partition) == [0]
        assert self.produce(topic, *values, partition=partition, key=key) == 0

    def add_group(self, group):
        return self.wire.call("AddOffsetsToTxn", 3, **self.who, group_id=group).error_code

    def stage(self, group, topic, offset, **member):
        topics = [{"name": topic, "partitions": [{"committed_offset": offset}]}]
        fields = {**self.who, "group_id": group, "topics": topics, **member}
        reply = self.wire.call("TxnOffsetCommit", 5 if self.joins else 3, **fields)
        return reply.topics[0].partitions[0].error_code

    def end(self, commit):
        reply = self.wire.call("EndTxn", 5 if self.joins else 3, **self.who, committed=commit)
        return self._adopt(reply) if self.joins else reply.error_code

    def describe(self):
        reply = self.wire.call("DescribeTransactions", 0, transactional_ids=[self.name])
        return reply.transaction_states[0]

    def _adopt(self, reply):
        if not reply.error_code:
            self.producer_id, self.epoch = reply.producer_id, reply.producer_epoch
            self.sequences = {}
        return reply.error_code


class EngineProducer:
    """A producer of KIP-890 that calls the engine."""

    def __init__(self, engine, name="t"):
        self.engine, self.caller = engine, Caller(name, None, joins=True)
        self.coordinator = TransactionCoordinator(engine.metadata, engine.tail)
        self.who, self.sequences = None, {}

    async def write(self, log_id, *values, key=None):
        self.who = self.who or await self.coordinator.initialise(self.caller, "shop", None, 600_000)
        sequence = self.sequences.get(log_id, 0)
        self.sequences[log_id] = sequence + len(values)
        batch = transactional_batch(values, *self.who, sequence, key)
        valid = validate(batch, TopicSettings.of(self.engine.catalog.current.by_log[log_id].config))
        await self.engine.writer.append([(log_id, valid._replace(transaction=self.caller))])[0]

    async def end(self, commit):
        self.who = await self.coordinator.end(self.caller, self.who, commit, 0, float)
        self.sequences = {}


def read(wire, topic, partition=0, committed=True, offset=0):
    """The values that a consumer gets, and the offset at which it then waits."""
    values = []
    while True:
        found = wire.fetch(topic, offset, partition, isolation_level=int(committed))
        assert found.error_code == 0
        if not found.records:
            return values, offset
        batches, start = MemoryRecords(bytes(found.records)), offset
        while (batch := batches.next_batch()) is not None:
            assert batch.validate_crc()
            records = list(batch)
            assert records, "librdkafka takes an empty batch for a fetch that is too small"
            if not batch.is_control_batch:
                values += [each.value for each in records if each.offset >= start]
            offset = batch.base_offset + batch.last_offset_delta + 1


def committed_offset(wire, group, topic, stable=True):
    """The error code and the offset."""
    topics = [{"name": topic, "partition_indexes": [0]}]
    reply = wire.call("OffsetFetch", 7, group_id=group, topics=topics, require_stable=stable)
    [partition] = reply.topics[0].partitions
    return partition.error_code, partition.committed_offset

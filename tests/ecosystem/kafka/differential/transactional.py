"""The producers and partitions of the family `transactions`."""

import struct

from aiokafka.record.memory_records import MemoryRecords

from tests.ecosystem.kafka.differential.compare import plain
from tests.ecosystem.kafka.differential.fetch import list_offsets
from tests.ecosystem.kafka.differential.records import produce_fields, some_records
from tests.support.batches import client_batch, resealed
from tests.support.wire import Wire

UNCOMMITTED, COMMITTED = 0, 1  # As isolation levels.
_OFFSETS = ("base_offset", "offset", "current_txn_start_offset")


class Partition:
    """A topic of one partition. Kafka's offsets are compared as if its markers took none."""

    def __init__(self, run, suffix=""):
        self.run, self.topic = run, run.topic(suffix=suffix)
        self.name = self.topic[0]
        self._wires = [run.enter_context(Wire(address)) for address in run.addresses]

    def without_markers(self, response):
        markers = self._markers()

        def rewritten(value, field=""):
            if isinstance(value, dict):
                return {name: rewritten(each, name) for name, each in value.items()}
            if isinstance(value, list):
                return [rewritten(each) for each in value]
            return _less(value, markers) if field in _OFFSETS else value

        return rewritten(response)

    def produce(self, records, since=3, up_to=99, **fields):
        fields |= produce_fields(self.topic, (0, records))
        version = self.run.version("Produce", since, up_to)
        response = self.run.ask("Produce", version, rewrite=self.without_markers, **fields)
        return response["responses"][0]["partition_responses"][0]["error_code"] == "NONE"

    def probe(self):
        run, level = self.run, self.run.random.choice([UNCOMMITTED, COMMITTED])
        rewrite = self.without_markers
        list_offsets(
            run, self.name, {"timestamp": -1}, since=2, isolation_level=level, rewrite=rewrite
        )
        topics = [{"name": self.name, "partition_indexes": [0]}]
        run.ask("DescribeProducers", topics=topics, rewrite=rewrite)
        self.consume(COMMITTED)

    def consume(self, level):
        """Compares what a consumer gets from the beginning, and the bounds that it is told."""
        version, seen = self.run.version("Fetch"), []
        for wire, markers in zip(self._wires, (self._markers(), []), strict=True):
            records, last = [], None
            for last, batch, is_aborted in self._batches(wire, version, level):  # noqa: B007
                if batch and not batch.is_control_batch and not is_aborted:
                    about = batch.is_transactional, batch.producer_epoch, batch.base_sequence
                    records += [(_less(r.offset, markers), r.key, r.value, about) for r in batch]
            bounds = {
                n: _less(getattr(last, n), markers)
                for n in ("high_watermark", "last_stable_offset")
            }
            seen.append({"records": tuple(records), **bounds})
        self.run.compare("Fetch", version, {"topic": self.name, "isolation_level": level}, *seen)

    def _markers(self):
        batches = self._batches(self._wires[0], 12, UNCOMMITTED)
        return [batch.base_offset for _, batch, _ in batches if batch and batch.is_control_batch]

    def _batches(self, wire, version, level):
        """Yields each response with each of its batches, and whether a consumer would drop that.

        The last has no batch.
        """
        offset, topic_id = 0, self.topic[1]
        if wire is self._wires[1]:
            topic_id = self.run.ids.ours("topic_id", topic_id)
        while True:
            asked = [{"fetch_offset": offset, "partition_max_bytes": 2**20}]
            topics = [{"topic": self.name, "topic_id": topic_id, "partitions": asked}]
            reply = wire.call("Fetch", version, topics=topics, isolation_level=level)
            [found] = reply.responses[0].partitions
            assert found.error_code == 0, plain(found)
            if not found.records:
                yield found, None, False
                return
            aborted = {(a.producer_id, a.first_offset) for a in found.aborted_transactions or ()}
            batches = MemoryRecords(bytes(found.records))
            while batch := batches.next_batch():
                begun = {
                    a for a in aborted if a[0] == batch.producer_id and a[1] <= batch.base_offset
                }
                if batch.is_control_batch:
                    aborted -= begun
                offset = batch.next_offset
                yield found, batch, bool(begun)


def _less(offset, markers):
    return offset - sum(marker < offset for marker in markers)


class Producer:
    """With `joins` it speaks the protocol of KIP-890. Keywords replace fields of its requests."""

    def __init__(self, run, joins, name=None):
        self.run, self.joins, self.name = run, joins, name or run.name()
        self.id, self.epoch, self.sequences, self.added = -1, -1, {}, set()

    def who(self, **fields):
        ids = {"producer_id": self.id, "producer_epoch": self.epoch}
        return {"transactional_id": self.name, **ids, **fields}

    def init(self, resumes=False, **fields):
        fields = {"transactional_id": self.name, "transaction_timeout_ms": 600_000, **fields}
        version = self.run.version("InitProducerId", 3 if resumes else 0)
        self._adopt(
            self.run.ask("InitProducerId", version, **(self.who(**fields) if resumes else fields))
        )
        self._wait_for_markers()
        return self

    def add(self, *topics, **fields):
        """Each of `topics` is a name and its partitions."""
        asked = [{"name": name, "partitions": partitions} for name, partitions in topics]
        fields = self.who(topics=asked, **fields)
        self.run.ask("AddPartitionsToTxn", **{f"v3_and_below_{k}": v for k, v in fields.items()})

    def write(self, partition):
        if not self.joins and partition not in self.added:
            self.add((partition.name, [0]))
            self.added.add(partition)
        self.produce(partition)

    def produce(self, partition, transactional=True, **fields):
        who, sequence = self.who(**fields), self.sequences.get(partition, 0)
        records = some_records(self.run)

        def batch(own):
            producer = own("producer_id", who["producer_id"]), who["producer_epoch"], sequence
            built = client_batch(records, producer=producer)
            return resealed(built[:21] + struct.pack(">h", 0x10 * transactional) + built[23:])

        versions = (12, 99) if self.joins else (3, 11)
        if partition.produce(batch, *versions, transactional_id=who["transactional_id"]):
            self.sequences[partition] = sequence + len(records)

    def add_group(self, group, **fields):
        self.run.ask("AddOffsetsToTxn", group_id=group, **self.who(**fields))

    def commit(self, group, topic, *partitions, since=0, **fields):
        if not self.joins:
            self.add_group(group)
        self.stage(group, topic, *partitions, since=since, **fields)

    def stage(self, group, topic, *partitions, since=0, **fields):
        partitions = partitions or [{"committed_offset": self.run.random.randrange(100)}]
        topics = [{"name": topic, "partitions": [*partitions]}]
        version = self._version("TxnOffsetCommit", since)
        self.run.ask(
            "TxnOffsetCommit", version, group_id=group, topics=topics, **self.who(**fields)
        )

    def end(self, commit, **fields):
        response = self.run.ask(
            "EndTxn", self._version("EndTxn"), committed=commit, **self.who(**fields)
        )
        if self.joins:
            self._adopt(response)
        if response["error_code"] == "NONE":
            self.added = set()
        self._wait_for_markers()

    def describe(self):
        self.run.ask("DescribeTransactions", transactional_ids=[self.name])

    def wait_for(self, *states):
        def reached(wire):
            reply = wire.call("DescribeTransactions", 0, transactional_ids=[self.name])
            return reply.transaction_states[0].transaction_state in states

        self.run.wait_for(reached)

    def _wait_for_markers(self):
        """Kafka writes them after it has responded."""
        self.wait_for("", "Empty", "Ongoing", "CompleteCommit", "CompleteAbort")

    def _version(self, api, since=0):
        return self.run.version(api, *((5, 99) if self.joins else (since, 4)))

    def _adopt(self, response):
        given = response.get("producer_id"), response.get("producer_epoch")
        if response["error_code"] == "NONE" and given != (self.id, self.epoch):
            (self.id, self.epoch), self.sequences, self.added = given, {}, set()

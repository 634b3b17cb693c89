"""Members of a consumer group in each client library, with one interface and a thread each."""

import asyncio
import contextlib
import threading

import aiokafka
import confluent_kafka
import kafka

from tests.support.waiting import DEADLINE, until

# Long enough that no member is expelled on a slow machine.
SESSION_MS = 120_000
HEARTBEAT_MS = 200


class Member:
    """Reads from the earliest offset, and commits what it has read as soon as it can."""

    def __init__(self, bootstrap, group, topic, client_id="test", settings=None):
        self.bootstrap, self.group, self.topic = bootstrap, group, topic
        self.client_id, self.settings = client_id, settings or {}
        self.values, self.partitions, self.revoked = [], set(), []
        self._stopping, self._error = threading.Event(), None
        self._thread = threading.Thread(target=self._guarded, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join(2 * DEADLINE)
        assert not self._thread.is_alive()
        if self._error:
            raise self._error

    def holds(self, count):
        until(lambda: self._error or len(self.partitions) == count, what=f"{count} partitions")
        assert self._error is None

    def _guarded(self):
        try:
            self._run()
        except Exception as error:
            self._error = error


class Confluent(Member):
    protocol_settings = (
        ("session.timeout.ms", SESSION_MS),
        ("heartbeat.interval.ms", HEARTBEAT_MS),
    )

    def _run(self):
        consumer = confluent_kafka.Consumer(
            {
                "bootstrap.servers": self.bootstrap,
                "group.id": self.group,
                "client.id": self.client_id,
                "auto.offset.reset": "earliest",
                "auto.commit.interval.ms": 100,
                **dict(self.protocol_settings),
                **self.settings,
            }
        )
        with contextlib.closing(consumer):
            consumer.subscribe([self.topic], on_revoke=self._on_revoke)
            while not self._stopping.is_set():
                for message in consumer.consume(100, 0.05):
                    if message.error():
                        raise confluent_kafka.KafkaException(message.error())
                    self.values.append(message.value())
                self.partitions = {each.partition for each in consumer.assignment()}

    def _on_revoke(self, _, partitions):
        self.revoked += [each.partition for each in partitions]


class Cooperative(Confluent):
    def _run(self):
        self.settings = {"partition.assignment.strategy": "cooperative-sticky", **self.settings}
        super()._run()


class Modern(Confluent):
    """Speaks the consumer protocol, in which the broker sets the timeouts."""

    protocol_settings = (("group.protocol", "consumer"),)


class _PythonMember(Member):
    def _options(self):
        return {
            "bootstrap_servers": self.bootstrap,
            "group_id": self.group,
            "client_id": self.client_id,
            "auto_offset_reset": "earliest",
            "auto_commit_interval_ms": 100,
            "session_timeout_ms": SESSION_MS,
            "request_timeout_ms": SESSION_MS + 10_000,
            "heartbeat_interval_ms": HEARTBEAT_MS,
            **self.settings,
        }

    def _take(self, batches, assignment):
        self.values += [record.value for records in batches.values() for record in records]
        self.partitions = {each.partition for each in assignment}


class KafkaPython(_PythonMember):
    def _run(self):
        with contextlib.closing(kafka.KafkaConsumer(self.topic, **self._options())) as consumer:
            while not self._stopping.is_set():
                self._take(consumer.poll(100), consumer.assignment())


class Aiokafka(_PythonMember):
    def _run(self):
        async def read():
            async with aiokafka.AIOKafkaConsumer(self.topic, **self._options()) as consumer:
                while not self._stopping.is_set():
                    self._take(await consumer.getmany(timeout_ms=100), consumer.assignment())

        asyncio.run(read())

"""Real clients that write, read and commit throughout a run, and record what they see."""

import contextlib
import itertools
import json
import logging
import random
import threading
import time

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.chaos.cluster import PARTITIONS
from tests.chaos.history import Read, Write
from tests.chaos.transactors import COPIERS, Transactor

GROUPS = {"billing": "range", "audit": "cooperative-sticky"}
KEPT_TOPICS = ("orders", "accounts", "ledger")
# The codes with which the broker says that a batch was not stored.
_DEFINITE = {
    KafkaError.KAFKA_STORAGE_ERROR,
    KafkaError.NOT_ENOUGH_REPLICAS,
    KafkaError.INVALID_RECORD,
}
_PRODUCERS = {
    "idempotent": {"enable.idempotence": True, "message.timeout.ms": 0, "compression.type": "lz4"},
    "retrying": {"message.timeout.ms": 0},
    "once": {"retries": 0, "message.timeout.ms": 20_000},
}
_TRANSACTION_TIMEOUTS = {"patient": 30_000, "steady": 10_000, "hasty": 3000}


class Workload:
    def __init__(self, bootstrap, history, seed, pause=0.02):
        self.history, self.seed, self._pause = history, seed, pause
        # Timeouts shorter than the faults, so that clients give up on requests that later arrive.
        self.client = {
            "bootstrap.servers": bootstrap,
            "socket.timeout.ms": 4000,
            "reconnect.backoff.max.ms": 1000,
            "topic.metadata.refresh.interval.ms": 2000,
            "logger": logging.getLogger("librdkafka"),
            "log_level": 2,
        }
        self._ids = itertools.count()
        self._writing, self._reading = threading.Event(), threading.Event()
        self._doomed_generation = 0
        self._committed = {}
        self.failures = []
        history.groups = {group: set(KEPT_TOPICS) for group in GROUPS}
        history.expiring_topics = {"brief"}

    def __enter__(self):
        self._writing.set()
        self._reading.set()
        self._writers = [self._start(self._produce, name) for name in _PRODUCERS]
        self._writers.append(self._start(self._churn))
        self._writers += [
            self._start(Transactor(self, name, timeout_ms).write)
            for name, timeout_ms in _TRANSACTION_TIMEOUTS.items()
        ]
        protocol = "consumer" if self.seed % 2 else "classic"
        self._writers += [
            self._start(Transactor(self, f"copier-{n}", 15_000).copy, protocol) for n in range(2)
        ]
        self._readers = [self._start(self._consume, group) for group in GROUPS for _ in range(2)]
        self._readers += [self._start(self._watch_commits, group) for group in (*GROUPS, COPIERS)]
        return self

    def is_writing(self):
        return self._writing.is_set()

    def send(self, producer, name, topic, key, idempotent, **fields):
        partition = topic, key % PARTITIONS[topic]
        write = Write(next(self._ids), name, idempotent, partition, key, time.monotonic(), **fields)
        self.history.writes.append(write)
        value = json.dumps({"id": write.id, "key": key})
        producer.produce(topic, value, partition=partition[1], on_delivery=_noting(write))

    def stop_writing(self):
        self._writing.clear()
        for thread in self._writers:
            thread.join()

    def __exit__(self, *_):
        self.stop_writing()
        self._reading.clear()
        for thread in self._readers:
            thread.join()

    @contextlib.contextmanager
    def topic_deleted(self):
        self._doomed_generation += 1
        yield

    def _start(self, work, *arguments):
        def guarded():
            try:
                work(*arguments)
            except Exception as error:
                self.failures.append(f"{work.__name__}{arguments}: {error!r}")
                logging.exception("A client of the workload has died")

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _produce(self, name):
        choose = random.Random(f"{self.seed} {name}")
        producer = Producer(self.client | {"request.timeout.ms": 4000} | _PRODUCERS[name])
        while self._writing.is_set():
            topic, key = choose.choice(list(PARTITIONS)), choose.randrange(50)
            self.send(producer, name, topic, key, idempotent=name == "idempotent")
            producer.poll(0)
            time.sleep(self._pause)
        assert producer.flush(180) == 0, "records were still unanswered long after the last fault"

    def _churn(self):
        """Writes to a topic that is deleted under it, and made again."""
        admin = AdminClient(self.client)
        producer = Producer(self.client | {"message.timeout.ms": 5000})
        generation = None
        while self._writing.is_set():
            with contextlib.suppress(KafkaException):
                if generation != (wanted := self._doomed_generation):
                    with contextlib.suppress(KafkaException):
                        admin.delete_topics(["doomed"], request_timeout=4)["doomed"].result()
                    new = [NewTopic("doomed", 2)]
                    admin.create_topics(new, request_timeout=4)["doomed"].result()
                    generation = wanted
                producer.produce("doomed", b"doomed")
            producer.poll(0)
            time.sleep(0.05)
        producer.purge()

    def _consume(self, group):
        consumer = Consumer(
            self.client
            | {
                "group.id": group,
                "partition.assignment.strategy": GROUPS[group],
                "auto.offset.reset": "earliest",
                "enable.auto.commit": False,
                "session.timeout.ms": 10_000,
                "heartbeat.interval.ms": 1000,
                "max.poll.interval.ms": 30_000,
                "check.crcs": True,
            }
        )
        consumer.subscribe(list(PARTITIONS))
        while self._reading.is_set():
            # One at a time: librdkafka's batch call is not safe across a rebalance.
            messages, deadline = [], time.monotonic() + 0.3
            while time.monotonic() < deadline:
                if (message := consumer.poll(0.1)) is not None and not message.error():
                    messages.append(message)
            self.history.reads += [
                Read(group, (m.topic(), m.partition()), m.offset(), json.loads(m.value())["id"])
                for m in messages
            ]
            if messages:
                with contextlib.suppress(KafkaException):
                    self._commit(consumer, group)
        consumer.close()

    def _commit(self, consumer, group):
        before = dict(self._committed)
        for done in consumer.commit(asynchronous=False):
            place = group, (done.topic, done.partition)
            if not done.error and 0 <= done.offset < before.get(place, -1):
                self.history.rewinds.add((*place, done.offset))

    def _watch_commits(self, group):
        # With `read_committed` it would see no offset while a transaction has another staged.
        settings = {"enable.auto.commit": False, "isolation.level": "read_uncommitted"}
        consumer = Consumer(self.client | {"group.id": group} | settings)
        watched = [(topic, n) for topic in KEPT_TOPICS for n in range(PARTITIONS[topic])]
        while self._reading.is_set():
            with contextlib.suppress(KafkaException):
                for found in consumer.committed([TopicPartition(*each) for each in watched], 5):
                    if not found.error:
                        position = (found.topic, found.partition), max(found.offset, -1)
                        self.history.commits.append((group, *position))
                        self._committed[group, position[0]] = position[1]
            time.sleep(0.1)
        consumer.close()


def _noting(write):
    def note(error, message):
        write.answered = time.monotonic()
        if error is None:
            offset = message.offset()
            write.outcome = "acknowledged"
            write.offset = offset if offset is not None and offset >= 0 else None
        elif write.producer == "once" and error.code() in _DEFINITE:
            write.outcome = "failed"

    return note

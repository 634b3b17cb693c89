"""Transactional clients for the workload, which commit, abort, dawdle and get fenced."""

import contextlib
import random
import threading
import time
from concurrent.futures import Future

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from tests.chaos.cluster import PARTITIONS
from tests.chaos.history import Transaction

COPIERS, COPIED_FROM, COPIED_TO = "copiers", "ledger", "orders"
_ENDINGS = {"commit": 76, "abort": 15, "fence": 4, "abandon": 3, "dawdle": 2}
_DAWDLE_SECONDS = 4.5
_WAIT_SECONDS, _ATTEMPTS = 5, 3


class Transactor:
    """One transactional id, and each producer that holds it in turn."""

    def __init__(self, workload, name, timeout_ms):
        self._workload, self._name, self._producer = workload, name, None
        self._choose = random.Random(f"{workload.seed} {name}")
        self._config = workload.client | {
            "transactional.id": name,
            "transaction.timeout.ms": timeout_ms,
            "socket.timeout.ms": min(workload.client["socket.timeout.ms"], timeout_ms - 500),
        }

    def write(self):
        """Writes to a few partitions of any topics in each transaction."""
        while self._is_ready():
            count = self._choose.randint(2, 8)
            self._transact([(self._choose.choice(list(PARTITIONS)), None) for _ in range(count)])
            time.sleep(0.1)
        self._leave()

    def copy(self, protocol):
        """Consumes, transforms and produces, with the offsets in the transaction."""
        source = _Source(self._workload.client, protocol)
        in_doubt = False
        while self._is_ready():
            # The new producer has ended its predecessor's transaction, so the offsets tell how.
            if in_doubt and not source.drop_committed():
                continue
            in_doubt = False
            if not (membership := source.gather()):
                continue
            places = [((m.topic(), m.partition()), m.offset()) for m in source.messages]
            offsets = {partition: offset + 1 for partition, offset in places}
            outcome = self._transact([(COPIED_TO, place) for place in places], offsets, membership)
            in_doubt = outcome == "unknown"
            if outcome == "committed":
                source.messages.clear()
        self._leave()
        source.close()

    def _is_ready(self):
        while self._workload.is_writing() and self._producer is None:
            self._producer = self._new_producer()
        return self._workload.is_writing()

    def _leave(self):
        """Ends a transaction that is still open, which spares the run its timeout."""
        if self._producer is None:
            self._new_producer()
        self._producer = None

    def _new_producer(self):
        producer = Producer(self._config)
        try:
            self._retry(producer.init_transactions)
        except KafkaException:
            time.sleep(0.5)
            return None
        with contextlib.suppress(KafkaException):
            producer.list_topics(timeout=1)  # Or its first record for a topic may wait a second.
        return producer

    def _transact(self, records, offsets=None, membership=None):
        """`records` are pairs of a topic and what the record is a copy of."""
        transaction = Transaction(self._name, offsets=offsets or {})
        self._workload.history.transactions.append(transaction)
        [ending] = self._choose.choices(list(_ENDINGS), list(_ENDINGS.values()))
        producer = self._producer

        def send(some):
            for topic, source in some:
                key = self._choose.randrange(50)
                fields = {"transaction": transaction, "source": source}
                self._workload.send(producer, self._name, topic, key, idempotent=True, **fields)

        try:
            producer.begin_transaction()
            send(records[:-1])
            if offsets:
                staged = [TopicPartition(*partition, at) for partition, at in offsets.items()]
                self._retry(producer.send_offsets_to_transaction, staged, membership)
            _unmasked(producer.flush)
            if ending == "fence":
                self._producer = self._new_producer()
                transaction.fenced = self._producer is not None
            elif ending == "dawdle":
                time.sleep(_DAWDLE_SECONDS)
            send(records[-1:])
            if ending == "abort":
                self._retry(producer.abort_transaction)
                return transaction.outcome
            transaction.outcome = "unknown"
            if ending == "abandon":
                # It leaves at about the time when its EndTxn is under way.
                self._producer = None
                _unmasked(producer.flush)
                _unmasked(producer.commit_transaction, timeout=0.002)
            else:
                self._retry(producer.commit_transaction)
            transaction.outcome = "committed"
        except KafkaException as failure:
            self._recover(producer, transaction, failure.args[0])
        return transaction.outcome

    def _recover(self, producer, transaction, error):
        transaction.error = error.name()
        if error.txn_requires_abort():
            transaction.outcome = "aborted"
            with contextlib.suppress(KafkaException):
                self._retry(producer.abort_transaction)
                return
        if self._producer is producer:
            self._producer = None

    def _retry(self, call, *arguments):
        """Gives up in the end, since librdkafka may never finish a call whose broker has left."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                _within_its_timeout(call, *arguments)
                return
            except KafkaException as failure:
                if not (
                    attempts_left and failure.args[0].retriable() and self._workload.is_writing()
                ):
                    raise
            time.sleep(0.1)


def _unmasked(call, *arguments, timeout=_WAIT_SECONDS):
    """confluent-kafka may run a delivery callback while it is raising a fatal error, such as that
    of a fenced producer. Python then raises a SystemError in its place."""
    try:
        return call(*arguments, timeout)
    except SystemError as error:
        if isinstance(error.__cause__, KafkaException):
            raise error.__cause__ from None
        raise


def _within_its_timeout(call, *arguments):
    """librdkafka's `send_offsets_to_transaction` ignores its timeout while it waits for a cached
    coordinator that has left the cluster. Such a call is left behind, with its producer."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(_unmasked(call, *arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        outcome.result(4 * _WAIT_SECONDS)
    except TimeoutError:
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT)) from None


class _Source:
    """A member of the copiers' group, and the messages that it has yet to copy."""

    def __init__(self, client, protocol):
        config = {
            "group.id": COPIERS,
            "group.protocol": protocol,
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
            "max.poll.interval.ms": 30_000,
        }
        if protocol == "classic":
            config |= {"session.timeout.ms": 10_000, "heartbeat.interval.ms": 1000}
        self.messages, self._consumer = [], Consumer(client | config)
        self._nobody = self._consumer.consumer_group_metadata()
        self._consumer.subscribe([COPIED_FROM], on_revoke=self._forget)
        self.close = self._consumer.close

    def gather(self):
        """Polls for a while. Returns the membership, if there is something to copy under it."""
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            if (message := self._consumer.poll(0.1)) is not None and not message.error():
                self.messages.append(message)
        # An expelled member of librdkafka names no member, and Kafka checks no such commit.
        membership = self._consumer.consumer_group_metadata()
        return membership if self.messages and membership != self._nobody else None

    def drop_committed(self):
        """Returns whether the group's offsets could be read."""
        asked = [TopicPartition(COPIED_FROM, n) for n in range(PARTITIONS[COPIED_FROM])]
        try:
            found = self._consumer.committed(asked, _WAIT_SECONDS)
        except KafkaException:
            return False
        if any(each.error for each in found):
            return False
        offsets = {each.partition: each.offset for each in found}
        self.messages = [m for m in self.messages if m.offset() >= offsets[m.partition()]]
        return True

    def _forget(self, _, revoked):
        numbers = {each.partition for each in revoked}
        self.messages = [m for m in self.messages if m.partition() not in numbers]

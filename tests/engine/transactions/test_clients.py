"""Real clients, with their default settings."""

from unittest import mock

import aiokafka
import confluent_kafka
import kafka
import pytest
from confluent_kafka import TopicPartition

from lakestream.api.errors import SequenceGap
from lakestream.storage.write.committer import Committer
from tests.support.brokers import unique
from tests.support.transactions import Transactor, committed_offset, read
from tests.support.waiting import DEADLINE, until


def producer_of(cluster, name):
    producer = confluent_kafka.Producer(
        {"bootstrap.servers": cluster.bootstrap, "transactional.id": name}
    )
    producer.init_transactions(DEADLINE)
    return producer


def consumer_of(cluster, group, **settings):
    common = {"bootstrap.servers": cluster.bootstrap, "auto.offset.reset": "earliest"}
    return confluent_kafka.Consumer({**common, "group.id": group, **settings})


def test_librdkafka_moves_records_and_offsets_together_and_is_fenced(cluster, a, topic):
    a.create_topic(output := unique())
    source, group = Transactor(a, joins=True).started(), unique()
    source.write(topic, b"1", b"2", b"3")
    assert source.end(True) == 0
    consumer = consumer_of(cluster, group, **{"enable.auto.commit": False})
    consumer.subscribe([topic])
    producer = producer_of(cluster, group)

    def move():
        message = until(lambda: consumer.poll(1))
        producer.begin_transaction()
        producer.produce(output, message.value())
        positions = consumer.position([TopicPartition(topic, 0)])
        producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())
        assert producer.flush(DEADLINE) == 0

    move()
    producer.commit_transaction(DEADLINE)
    move()
    producer.abort_transaction(DEADLINE)
    move()
    producer_of(cluster, group)
    with pytest.raises(confluent_kafka.KafkaException) as caught:
        producer.commit_transaction(DEADLINE)
    assert caught.value.args[0].code() == confluent_kafka.KafkaError._FENCED
    assert read(a, output) == ([b"1"], 3)
    assert consumer.committed([TopicPartition(topic, 0)], DEADLINE)[0].offset == 1
    consumer.close()


def test_librdkafka_loses_no_record_after_it_aborted_one_whose_answer_was_lost(cluster, a, topic):
    """An abort discards what waits to be retried, and the next record gets the same sequence."""
    producer, answer = producer_of(cluster, unique()), Committer._answer

    def losing(self, live, outcomes):
        for queued in live:
            queued.fail(SequenceGap("the answer is lost"))
        return answer(self, live, outcomes)

    producer.begin_transaction()
    with mock.patch.object(Committer, "_answer", autospec=True, side_effect=losing) as lost:
        producer.produce(topic, b"doomed", partition=0)
        until(lambda: lost.call_count > 1)
        assert producer.flush(0.05) == 1
    producer.abort_transaction(DEADLINE)

    def committed():
        producer.begin_transaction()
        producer.produce(topic, b"kept", partition=0)
        try:
            producer.commit_transaction(DEADLINE)
        except confluent_kafka.KafkaException as failure:
            assert failure.args[0].txn_requires_abort()
            producer.abort_transaction(DEADLINE)
            return False
        return True

    assert committed() or committed()
    assert read(a, topic) == ([b"kept"], 2)


def test_librdkafka_crosses_one_aborted_transaction_after_another(cluster, a, topic):
    """It would give up after ten empty batches, and would commit no offset past them."""
    producer, group = Transactor(a, joins=True).started(), unique()
    consumer = consumer_of(cluster, group, **{"fetch.wait.max.ms": 50, "check.crcs": True})
    consumer.assign([TopicPartition(topic, 0)])

    def position():
        assert consumer.poll(0.01) is None
        return consumer.position([TopicPartition(topic, 0)])[0].offset

    for count in range(1, 16):
        producer.write(topic, b"doomed")
        assert producer.end(False) == 0
        until(lambda count=count: position() == count, ignoring=())
    consumer.close()
    assert committed_offset(a, group, topic) == (0, 15)


def test_kafka_python_commits_aborts_and_reads_what_was_committed(cluster, a, topic):
    group = unique()
    producer = kafka.KafkaProducer(bootstrap_servers=cluster.bootstrap, transactional_id=group)
    producer.init_transactions()
    for offset, commit in enumerate((False, True, False)):
        producer.begin_transaction()
        producer.send(topic, b"%d" % offset, partition=0).get(DEADLINE)
        position = {kafka.TopicPartition(topic, 0): kafka.OffsetAndMetadata(offset, "", -1)}
        producer.send_offsets_to_transaction(position, group)
        (producer.commit_transaction if commit else producer.abort_transaction)()
    producer.close()
    assert committed_offset(a, group, topic) == (0, 1)

    consumer = kafka.KafkaConsumer(
        bootstrap_servers=cluster.bootstrap, isolation_level="read_committed"
    )
    consumer.assign([partition := kafka.TopicPartition(topic, 0)])
    consumer.seek(partition, 0)
    values = []

    def at_end():
        values.extend(each.value for each in consumer.poll(100).get(partition, ()))
        return consumer.position(partition) == 3

    until(at_end)
    consumer.close()
    assert values == [b"1"]


async def test_aiokafka_commits_and_aborts(cluster, a, topic):
    async with aiokafka.AIOKafkaProducer(
        bootstrap_servers=cluster.bootstrap, transactional_id=unique()
    ) as producer:
        for value, end in (
            (b"kept", producer.commit_transaction),
            (b"no", producer.abort_transaction),
        ):
            await producer.begin_transaction()
            await producer.send_and_wait(topic, value, partition=0)
            await end()
    assert read(a, topic) == ([b"kept"], 2)

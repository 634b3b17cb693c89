"""Four real clients, unconfigured but for the bootstrap address, against two brokers."""

import os
import subprocess

import aiokafka
import confluent_kafka
import kafka
import pytest
from confluent_kafka import admin

from lakestream.records.header import CODEC, split_batches
from tests.support.brokers import unique
from tests.support.clients import consume, produce
from tests.support.programs import system_program
from tests.support.waiting import DEADLINE

CODECS = {"gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
VALUES = [b"%04d" % number + b" order" * 100 for number in range(60)]


def stored_codecs(wire, topic):
    fetched = [wire.fetch(topic, 0, partition).records for partition in range(3)]
    return {frame.header.attributes & CODEC for data in fetched for frame in split_batches(data)}


@pytest.fixture(scope="module")
def kcat(cluster):
    program = system_program("kcat")

    def run(*arguments, stdin=b""):
        command = [program, "-b", cluster.bootstrap, "-m", str(DEADLINE), *arguments]
        environment = {**os.environ, "KCAT_CONFIG": os.devnull}
        done = subprocess.run(
            command, input=stdin, capture_output=True, timeout=120, env=environment
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("codec", CODECS)
def test_confluent_kafka(cluster, a, topic, codec):
    settings = {"compression.type": codec, "enable.idempotence": True}
    produce(cluster.bootstrap, topic, VALUES, settings)
    assert stored_codecs(a, topic) == {CODECS[codec]}
    assert sorted(consume(cluster.bootstrap, topic, len(VALUES))) == VALUES


def test_confluent_kafka_reads_compacted_objects_from_any_offset(cluster, topic):
    produce(cluster.bootstrap, topic, VALUES, {"batch.num.messages": 2}, partition=0)
    cluster.compact(topic)
    assert consume(cluster.bootstrap, topic, 59, offsets={0: 1}) == VALUES[1:]


def test_confluent_kafka_administers(cluster):
    client, name = admin.AdminClient({"bootstrap.servers": cluster.bootstrap}), unique()

    def result(futures):
        (future,) = futures.values()
        return future.result(DEADLINE)

    result(client.create_topics([admin.NewTopic(name, 2, 3, config={"segment.ms": "5"})]))
    result(client.create_partitions([admin.NewPartitions(name, 3)]))
    change = admin.ConfigEntry(
        "retention.ms", "9", incremental_operation=admin.AlterConfigOpType.SET
    )
    resource = admin.ConfigResource("topic", name, incremental_configs=[change])
    result(client.incremental_alter_configs([resource]))
    configs = result(client.describe_configs([admin.ConfigResource("topic", name)]))
    changed = {key: entry.value for key, entry in configs.items() if not entry.is_default}
    assert changed == {"segment.ms": "5", "retention.ms": "9"}
    described = result(client.describe_topics(confluent_kafka.TopicCollection([name])))
    assert len(described.partitions) == 3
    assert len(client.describe_cluster().result(DEADLINE).nodes) == 2
    produce(cluster.bootstrap, name, VALUES, partition=2)
    partition = confluent_kafka.TopicPartition(name, 2, 7)
    assert result(client.delete_records([partition])).low_watermark == 7
    assert result(client.list_offsets({partition: admin.OffsetSpec.earliest()})).offset == 7
    result(client.delete_topics([name]))
    assert name not in client.list_topics(timeout=DEADLINE).topics


@pytest.mark.parametrize("codec", ["snappy", "zstd"])
async def test_aiokafka(cluster, topic, codec):
    servers = {"bootstrap_servers": cluster.bootstrap}
    async with aiokafka.AIOKafkaProducer(
        **servers, compression_type=codec, enable_idempotence=True
    ) as producer:
        for sent in [await producer.send(topic, value) for value in VALUES]:
            await sent
    async with aiokafka.AIOKafkaConsumer(
        topic, **servers, group_id=unique(), auto_offset_reset="earliest"
    ) as consumer:
        assert sorted([(await consumer.getone()).value for _ in VALUES]) == VALUES
        await consumer.commit()
        committed = [await consumer.committed(each) or 0 for each in consumer.assignment()]
    assert sum(committed) == len(VALUES)


def test_kafka_python(cluster):
    servers, name = {"bootstrap_servers": cluster.bootstrap.split(",")}, unique()
    with kafka.KafkaAdminClient(**servers) as client:
        client.create_topics({name: {"num_partitions": 3, "replication_factor": 3}})
    with kafka.KafkaProducer(**servers, compression_type="gzip") as producer:
        for sent in [producer.send(name, value, timestamp_ms=5000) for value in VALUES]:
            sent.get(DEADLINE)
    with kafka.KafkaConsumer(
        name, **servers, group_id=unique(), auto_offset_reset="earliest", consumer_timeout_ms=60_000
    ) as consumer:
        records = [next(consumer) for _ in VALUES]
        assert sum(consumer.end_offsets(list(consumer.assignment())).values()) == len(VALUES)
    assert sorted(record.value for record in records) == VALUES
    assert {record.timestamp for record in records} == {5000}


@pytest.mark.parametrize("codec", CODECS)
def test_kcat_compresses_although_its_librdkafka_is_old(cluster, kcat, a, topic, codec):
    kcat("-P", "-t", topic, "-z", codec, stdin=b"\n".join(VALUES))
    assert stored_codecs(a, topic) == {CODECS[codec]}
    if CODECS[codec] % 2:
        cluster.compact(topic)
    assert sorted(kcat("-C", "-t", topic, "-e", "-q").splitlines()) == VALUES


def test_kcat_lists_queries_and_joins_a_group(kcat, topic):
    kcat("-P", "-t", topic, "-p", "1", "-H", "h=1", "-H", "h", stdin=b"one\ntwo")
    assert b"2 brokers" in kcat("-L", "-t", topic)
    assert b"offset 2" in kcat("-Q", "-t", f"{topic}:1:-1")
    read = kcat("-G", unique(), "-o", "beginning", "-c", "2", "-f", "%o %s %h\n", topic)
    assert read == b"0 one h=1,h=NULL\n1 two h=1,h=NULL\n"

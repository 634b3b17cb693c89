"""A cluster that runs mirrors, and independent readers of what they copy."""

import asyncio
import dataclasses
import io
import json
import struct
import time
import urllib.request

import fastavro
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, KafkaError, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from msgspec.structs import replace

from lakestream.api.mirrors import Mirror, Selection, Source
from lakestream.metadata import mirrors
from lakestream.roles.mirror import running_mirrors
from lakestream.roles.settings import MirrorSettings
from lakestream.runtime.tasks import stop
from tests.support.brokers import ThreadBroker, unique
from tests.support.waiting import DEADLINE, until


class Target(ThreadBroker):
    """A broker, and mirror replicas on its loop. Its one mirror is called `old`."""

    def __init__(self, stores, secrets, interval=0.2, **settings):
        super().__init__(stores, **settings)
        self.stores, self.secrets, self.replicas = stores, secrets, []
        self.mirror_settings = MirrorSettings(None, secrets, interval)

    def add_replica(self, **settings):
        async def run(engine):
            async with running_mirrors(
                engine, dataclasses.replace(self.mirror_settings, **settings)
            ):
                await asyncio.Event().wait()

        async def start(engine):
            self.replicas.append(asyncio.create_task(run(engine)))

        self.run(start)

    def stop_replicas(self):
        self.run(lambda _: stop(*self.replicas))
        self.replicas.clear()

    def stop(self):
        if self.replicas:
            self.stop_replicas()
        super().stop()

    def mirror(self, address, *include, secrets=None, source=None, **fields):
        (self.secrets / "old.json").write_text(json.dumps(secrets or {}))
        origin = Source(address, secret_keys=tuple(sorted(secrets or ())), **(source or {}))
        mirror = Mirror("old", origin, "default", Selection(include or ("*",)), **fields)
        self.edit(lambda draft: draft.put_mirror(mirror))

    def change(self, **fields):
        self.edit(lambda draft: draft.put_mirror(replace(draft.mirrors["old"], **fields)))

    def status(self):
        return self.run(lambda engine: engine.metadata.read(mirrors.statuses, ["old"]))["old"]

    def topic(self, name, state="Mirroring", saying="", timeout=DEADLINE, **fields):
        """Waits until the topic's status is so, and returns it."""

        def check():
            status = self.status()
            found = next((each for each in status.topics if each.name == name), None)
            assert found and found.state == state and saying in found.message, (found, status)
            assert all(getattr(found, key) == value for key, value in fields.items()), found
            return found

        return until(check, timeout=timeout)

    def says(self, text, field="message"):
        def check():
            status = self.status()
            assert text in getattr(status, field), status
            return status

        return until(check)

    def stream(self, topic):
        return self.run(lambda engine: engine.catalog.refresh()).topics[topic]

    def bounds(self, topic):
        log_ids = self.stream(topic).log_ids
        found = self.run(lambda engine: engine.reader.bounds(log_ids))
        return [found[log_id] for log_id in log_ids]

    def reaches(self, topic, *ends, timeout=DEADLINE):
        def check():
            assert [each.end for each in self.bounds(topic)] == list(ends), self.status()
            return True

        until(check, ignoring=(AssertionError, KeyError), timeout=timeout)


class Kafka:
    """Any cluster, as librdkafka sees it."""

    def __init__(self, address, settings=None):
        self.address, self.settings = address, settings or {}
        self._config = {"bootstrap.servers": address, **self.settings}
        self.admin = AdminClient(self._config)

    def create(self, name=None, partitions=1, config=None):
        name = name or unique()
        self.admin.create_topics([NewTopic(name, partitions, 1, config=config or {})])[name].result(
            60
        )
        return name

    def consumer(self, group=None, **settings):
        return Consumer({**self._config, "group.id": group or unique(), **settings})

    def records(self, topic):
        """All that a `read_committed` consumer gets, by partition and offset."""
        settings = {"enable.partition.eof": True, "check.crcs": True, "enable.auto.commit": False}
        consumer = self.consumer(**settings, **{"fetch.wait.max.ms": 10})
        try:
            left = set(consumer.list_topics(topic, DEADLINE).topics[topic].partitions)
            consumer.assign([TopicPartition(topic, partition, -2) for partition in left])
            found, deadline = [], time.monotonic() + 2 * DEADLINE
            while left:
                assert time.monotonic() < deadline
                for m in consumer.consume(10_000, 0.05):
                    if m.error():
                        assert m.error().code() == KafkaError._PARTITION_EOF, m.error()
                        left.discard(m.partition())
                    else:
                        fields = m.timestamp(), m.key(), m.value(), m.headers()
                        found.append((m.partition(), m.offset(), *fields))
            return sorted(found, key=lambda record: record[:2])
        finally:
            consumer.close()

    def commit(self, group, topic, offsets, **fields):
        wanted = [TopicPartition(topic, *each, **fields) for each in offsets.items()]
        request = ConsumerGroupTopicPartitions(group, wanted)
        result = self.admin.alter_consumer_group_offsets([request])[group].result(DEADLINE)
        assert not any(each.error for each in result.topic_partitions)

    def committed(self, group):
        request = ConsumerGroupTopicPartitions(group)
        result = self.admin.list_consumer_group_offsets([request])[group].result(DEADLINE)
        return {(each.topic, each.partition): each.offset for each in result.topic_partitions}


def registry(url, path, body=None, method=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/registry{path}", data, headers, method=method)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=DEADLINE) as answer:
        return json.load(answer)


def avro(name, *fields):
    """A record schema whose fields are longs with a default."""
    longs = [{"name": field, "type": "long", "default": 0} for field in fields]
    return {"type": "record", "name": name, "fields": longs}


def register(url, subject, schema, **fields):
    body = {"schema": json.dumps(schema), **fields}
    return registry(url, f"/subjects/{subject}/versions", body)["id"]


def framed(schema_id, schema, **value):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, value)
    return struct.pack(">bi", 0, schema_id) + out.getvalue()

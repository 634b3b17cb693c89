"""The servers, clients and meters of the engine's benchmarks. Everything runs on loopback."""

import asyncio
import contextlib
import gc
import http.client
import json
import os
import random
import sys
import threading
import time
import uuid
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from benchmarks import runner, store_proxy
from benchmarks.runner import summary as summary
from lakestream.api.units import GIB, MIB
from lakestream.roles.compactor import compaction_of
from lakestream.roles.gc import collector_of
from tests.support.roles import RoleProcess
from tests.support.servers import Minio, Postgres, Server
from tests.support.stores import Stores
from tests.support.waiting import eventually, until

STORE_DELAY = 0.05
STANDARD = {"lakestream.profile": "Standard"}
BULK = {"acks": "all", "linger.ms": 50, "batch.size": 1_000_000}
PROMPT = {"acks": "all", "linger.ms": 0}
_NOISE = random.Random(1).randbytes(16 * MIB)
RANDOM_VALUES = [_NOISE[at : at + 1024] for at in range(0, len(_NOISE), 1024)]


class Rig(contextlib.ExitStack):
    def __enter__(self):
        super().__enter__()
        durable = {"fsync": "on", "shared_buffers": "128MB"}
        self.postgres = self.enter_context(Postgres(settings=durable))
        self.minio = self.enter_context(Minio())
        self._proxies = []
        return self

    @contextlib.contextmanager
    def bucket(self, delay=STORE_DELAY):
        """Stores with no database: a new bucket, to which each request takes `delay` s longer."""
        bucket = self.minio.new_bucket()
        with contextlib.ExitStack() as stack:
            stack.callback(self.empty, bucket)
            proxy = stack.enter_context(StoreProxy(self.minio, delay))
            self._proxies.append(proxy)
            stack.callback(self._proxies.remove, proxy)
            yield Stores("", bucket.url, bucket.environment | {"AWS_ENDPOINT_URL": proxy.endpoint})

    @contextlib.contextmanager
    def stores(self, delay=STORE_DELAY):
        """A new database, and a new bucket to which each request takes `delay` seconds longer."""
        url = self.postgres.new_database()
        try:
            with self.bucket(delay) as bucket, mock.patch.dict(os.environ, bucket.environment):
                yield Stores(url, bucket.storage, bucket.environment)
        finally:
            self.postgres.drop_database(url)

    @contextlib.contextmanager
    def cpu(self, broker):
        """Yields a dictionary that gets the CPU seconds of each party to the block."""
        parties = {
            "broker": [broker],
            "MinIO": [self.minio],
            "proxy": list(self._proxies),
            "PostgreSQL": [self.postgres],
        }

        def now():
            servers = {name: sum(map(cpu_seconds, each)) for name, each in parties.items()}
            return {"client": time.process_time()} | servers

        used, before = {}, now()
        yield used
        used |= {name: seconds - before[name] for name, seconds in now().items()}

    @contextlib.contextmanager
    def database_load(self):
        """Yields what gets the block's `commits` that wrote, `wal_bytes` and `cpu_seconds`."""

        def now():
            [(commits, wal_bytes)] = self.postgres.execute(
                "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint,"
                " (pg_current_wal_insert_lsn() - '0/0')::bigint"
            )
            cpu = cpu_seconds(self.postgres)
            return {"commits": commits, "wal_bytes": wal_bytes, "cpu_seconds": cpu}

        load, before = SimpleNamespace(), now()
        yield load
        vars(load).update({name: value - before[name] for name, value in now().items()})

    def empty(self, bucket):
        keys = [{"Key": key} for key in bucket.list()]
        for at in range(0, len(keys), 1000):
            self.minio.client().delete_objects(
                Bucket=bucket.name, Delete={"Objects": keys[at:][:1000]}
            )

    @contextlib.contextmanager
    def lakestream(self, delay=STORE_DELAY, **variables):
        """A broker on new stores. `variables` are its settings, such as INLINE_RATE="2Mi"."""
        with self.stores(delay) as stores, RoleProcess("broker", stores, **variables) as broker:
            broker.stores = stores
            yield broker

    @contextlib.contextmanager
    def tansu(self, binary, delay=STORE_DELAY):
        with self.bucket(delay) as stores, Tansu(binary, stores) as peer:
            yield peer


class StoreProxy(Server):
    def __init__(self, store, delay):
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self._arguments = [str(each) for each in (self.port, store.port, delay)]

    def command(self):
        return [sys.executable, "-I", "-S", store_proxy.__file__, *self._arguments]

    def answers(self):
        return self._gets(store_proxy.COUNTS_PATH)


class Traffic:
    """Requests to a bucket, by method and by the first part of their keys, such as "wal"."""

    def __init__(self):
        self.rows = []

    def requests(self, method=None, folder=None):
        return sum(requests for requests, _ in self._of(method, folder))

    def bytes(self, method=None, folder=None):
        """In both directions, headers included."""
        return sum(size for _, size in self._of(method, folder))

    def _of(self, method, folder):
        return [
            row[2:] for row in self.rows if method in (None, row[0]) and folder in (None, row[1])
        ]


@contextlib.contextmanager
def store_traffic(stores):
    """Yields a Traffic that gets what all processes asked of the bucket during the block."""

    def now():
        address = stores.environment["AWS_ENDPOINT_URL"].removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as proxy:
            proxy.request("GET", store_proxy.COUNTS_PATH)
            return json.load(proxy.getresponse())

    traffic, before = Traffic(), now()
    yield traffic
    traffic.rows = now() + [[*kind, -requests, -size] for *kind, requests, size in before]


class Tansu(Server):
    def __init__(self, binary, stores):
        super().__init__()
        # It starts in a folder of its own.
        self.binary = Path(binary).absolute()
        self.stores, self.address = stores, f"127.0.0.1:{self.port}"
        self.variables = stores.environment | {
            "AWS_ENDPOINT": stores.environment["AWS_ENDPOINT_URL"],
            "AWS_ALLOW_HTTP": "true",
        }

    def command(self):
        url = f"tcp://{self.address}"
        flags = f"--listener-url {url} --advertised-listener-url {url} --storage-engine"
        return [self.binary, "broker", *flags.split(), f"{self.stores.storage}/"]

    def answers(self):
        listening = psutil.Process(self.process.pid).net_connections()
        return any(c.status == psutil.CONN_LISTEN and c.laddr.port == self.port for c in listening)


def on_engine(stores, act):
    async def opened():
        async with stores.open() as engine:
            return await act(engine)

    return asyncio.run(opened())


def compact(stores, topic):
    """Moves all of the topic to Parquet, and deletes the WAL objects that are then unused."""

    async def act(engine):
        async def done():
            await compaction_of(engine).run()
            bounds = await engine.reader.bounds(engine.catalog.current.topics[topic].log_ids)
            return all(each.compacted == each.end for each in bounds.values())

        await eventually(done, timeout=300, what="compaction")
        await collector_of(engine).collect(0)

    on_engine(stores, act)


def _client(server):
    return {"bootstrap.servers": server.address, "client.id": getattr(server, "client", "bench")}


def admin(server):
    # Its calls raise their errors, and it may outlive the server.
    return AdminClient({**_client(server), "log_level": 2})


def new_topic(server, partitions=16, config=None):
    name, client = uuid.uuid4().hex[:12], admin(server)
    client.create_topics([NewTopic(name, partitions, 1, config=config or {})])[name].result(120)
    return name


def stored(server, *topics, client=None):
    """The sum of the topics' end offsets. `client` is an admin client to use again."""
    client = admin(server) if client is None else client

    def ends():
        known = client.list_topics(timeout=60).topics
        assert all(topic in known for topic in topics)
        partitions = [TopicPartition(t, number) for t in topics for number in known[t].partitions]
        asked = client.list_offsets(dict.fromkeys(partitions, OffsetSpec.latest()))
        return [end.result().offset for end in asked.values()]

    # Kafka lists a topic, and leads its partitions, a moment after it has created it.
    return sum(until(ends, ignoring=(AssertionError, KafkaException), pause=0.1))


def cpu_seconds(server):
    """Its children's too, whether they live or have ended."""
    parent = psutil.Process(server.process.pid)
    seconds = sum(parent.cpu_times()[:4])
    for child in parent.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def peak_mib(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10


def percentile(samples, share):
    return sorted(samples)[min(len(samples) - 1, int(len(samples) * share))]


def main(measures, description, on_request=(), add_options=None):
    """The command line of one module of measures."""
    suite = runner.Suite(Path(sys.argv[0]).stem, measures, on_request, add_options)
    runner.run([suite], description, Rig())


def produce(
    server, topic, partitions, *, seconds=None, records=None, values=RANDOM_VALUES, settings=BULK
):
    """As fast as the broker takes them. Gives MiB/s, broker CPU s/GiB and the number of records."""
    errors = []
    reports = {"delivery.report.only.error": True, "on_delivery": lambda e, _: errors.append(e)}
    producer = Producer({**_client(server), **settings, **reports})
    producer.list_topics(topic, 60)
    sent, cpu, started = 0, cpu_seconds(server), time.perf_counter()
    while sent < records if records else time.perf_counter() - started < seconds:
        for _ in range(256):
            while True:
                try:
                    producer.produce(topic, values[sent % len(values)], None, sent % partitions)
                    break
                except BufferError:
                    producer.poll(0.005)
            sent += 1
    assert producer.flush(300) == 0 and not errors, errors[:1]
    size = sent * len(values[0])
    elapsed, cpu = time.perf_counter() - started, cpu_seconds(server) - cpu
    return size / MIB / elapsed, cpu / (size / GIB), sent


def reader(server, topic, partitions):
    # A full local queue would otherwise idle the client for a second.
    settings = {"group.id": uuid.uuid4().hex, "enable.auto.commit": False}
    consumer = Consumer({**_client(server), "fetch.queue.backoff.ms": 10, **settings})
    consumer.list_topics(topic, 60)
    consumer.assign([TopicPartition(topic, number, 0) for number in range(partitions)])
    return contextlib.closing(consumer)


@contextlib.contextmanager
def _uncollected():
    """Searching the messages for cycles would be half of a consumer's CPU time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def replay(server, topic, partitions, count, values=RANDOM_VALUES):
    """Reads back all that `produce` sent, checks a sample of it byte for byte, and gives MiB/s."""
    with reader(server, topic, partitions) as consumer, _uncollected():
        seen, started = 0, time.perf_counter()
        while seen < count:
            assert time.perf_counter() - started < 600, f"only {seen} of {count} records arrived"
            messages = consumer.consume(min(5000, count - seen), 0.5)
            for message in messages[::97]:
                sent = values[(message.offset() * partitions + message.partition()) % len(values)]
                assert zlib.crc32(message.value()) == zlib.crc32(sent), message.error()
            seen += len(messages)
        return count * len(values[0]) / MIB / (time.perf_counter() - started)


def trickle(server, topic, seconds, *, rate=200, partitions=16, until=None):
    """Sends its own time at a steady rate. Gives the waits for acknowledgement, in ms."""
    producer, latencies = Producer({**_client(server), **PROMPT}), []
    producer.list_topics(topic, 60)
    started, sent = time.monotonic(), 0

    def note(error, message):
        assert error is None, error
        latencies.append(age_ms(message))

    while not until.is_set() if until else time.monotonic() - started < seconds:
        value = (b'{"at": %20.6f}' % time.monotonic()).ljust(1024)
        producer.produce(topic, value, None, sent % partitions, on_delivery=note)
        sent += 1
        while (wait := started + sent / rate - time.monotonic()) > 0:
            producer.poll(wait)
    assert producer.flush(120) == 0 and len(latencies) == sent
    return latencies


def age_ms(message):
    return 1000 * (time.monotonic() - float(message.value()[7:27]))


@contextlib.contextmanager
def beside(work):
    """Runs `work(stop)` on a thread for the length of the block; yields a list for its result."""
    stop, result = threading.Event(), []
    thread = threading.Thread(target=lambda: result.append(work(stop)))
    thread.start()
    try:
        yield result
    finally:
        stop.set()
        thread.join()
    assert result, "the work beside the benchmark failed"

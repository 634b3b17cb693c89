"""The servers, clients and meters of the engine's benchmarks. Everything runs on loopback."""

import argparse
import asyncio
import collections
import contextlib
import gc
import os
import random
import statistics
import threading
import time
import uuid
import zlib
from unittest import mock

import psutil
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from lakestream.api.units import GIB, MIB
from tests.support.proxy import Mode, Proxies
from tests.support.roles import RoleProcess
from tests.support.servers import Minio, Postgres, Server
from tests.support.stores import Stores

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
        return self

    @contextlib.contextmanager
    def stores(self, delay=STORE_DELAY):
        """A new database, and a new bucket to which each request takes `delay` seconds longer."""
        bucket, url = self.minio.new_bucket(), self.postgres.new_database()
        with Proxies() as proxies:
            proxy = proxies.to(self.minio.port, delay)
            proxy.set(Mode.SLOW)
            environment = bucket.environment | {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.port}"
            }
            with mock.patch.dict(os.environ, environment):
                yield Stores(url, bucket.url, environment)
        self.postgres.drop_database(url)
        self.empty(bucket)

    @contextlib.contextmanager
    def cpu(self, broker):
        """Yields a dictionary that gets the CPU seconds of each party to the block."""
        servers = {"broker": broker, "MinIO": self.minio, "PostgreSQL": self.postgres}

        def now():
            return {"client": time.process_time()} | {n: cpu_seconds(s) for n, s in servers.items()}

        used, before = {}, now()
        yield used
        used |= {name: seconds - before[name] for name, seconds in now().items()}

    def empty(self, bucket):
        keys = [{"Key": key} for key in bucket.list()]
        for at in range(0, len(keys), 1000):
            self.minio.client().delete_objects(
                Bucket=bucket.name, Delete={"Objects": keys[at:][:1000]}
            )

    @contextlib.contextmanager
    def lakestream(self, delay=STORE_DELAY):
        with self.stores(delay) as stores, RoleProcess("broker", stores) as broker:
            broker.stores = stores
            yield broker

    @contextlib.contextmanager
    def tansu(self, binary):
        bucket = self.minio.new_bucket()
        with Tansu(binary, bucket) as peer:
            yield peer
        self.empty(bucket)


class Tansu(Server):
    def __init__(self, binary, bucket):
        super().__init__()
        self.binary, self.bucket, self.address = binary, bucket, f"127.0.0.1:{self.port}"
        self.variables = bucket.environment | {
            "AWS_ENDPOINT": bucket.endpoint,
            "AWS_ALLOW_HTTP": "true",
        }

    def command(self):
        url = f"tcp://{self.address}"
        flags = f"--listener-url {url} --advertised-listener-url {url} --storage-engine"
        return [self.binary, "broker", *flags.split(), f"{self.bucket.url}/"]

    def answers(self):
        listening = psutil.Process(self.process.pid).net_connections()
        return any(c.status == psutil.CONN_LISTEN and c.laddr.port == self.port for c in listening)


def on_engine(stores, act):
    async def opened():
        async with stores.open() as engine:
            return await act(engine)

    return asyncio.run(opened())


def _client(server):
    return {"bootstrap.servers": server.address, "client.id": getattr(server, "client", "bench")}


def new_topic(server, partitions=16, config=None):
    name, admin = uuid.uuid4().hex[:12], AdminClient(_client(server))
    admin.create_topics([NewTopic(name, partitions, 1, config=config or {})])[name].result(120)
    return name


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


def summary(samples):
    """The median, and the spread where there is one."""
    low, median, high = min(samples), statistics.median(samples), max(samples)
    shown = [f"{v:,.0f}" if median >= 100 else f"{v:.3g}" for v in (median, low, high)]
    return shown[0] if shown[1] == shown[2] else "{} ({} to {})".format(*shown)


def report(measures, options):
    """Each measure yields (figure, value) pairs. Prints a table row for each figure."""
    with Rig() as servers:
        for measure in measures:
            samples = collections.defaultdict(list)
            for _ in range(options.runs):
                for figure, value in measure(servers, options):
                    samples[figure].append(value)
            for figure, values in samples.items():
                print(f"| {figure} | {summary(values)} |", flush=True)


def main(measures, description):
    known = {measure.__name__: measure for measure in measures}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(known))
    parser.add_argument("--tansu", metavar="BINARY")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6)
    options = parser.parse_args()
    report([known[name] for name in options.measures or known], options)


def produce(server, topic, partitions, *, seconds=None, records=None, values=RANDOM_VALUES):
    """As fast as the broker takes them. Gives MiB/s, broker CPU s/GiB and the number of records."""
    errors = []
    settings = {"delivery.report.only.error": True, "on_delivery": lambda e, _: errors.append(e)}
    producer = Producer({**_client(server), **BULK, **settings})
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

"""One address for all brokers, restarts and outages."""

import asyncio
import contextlib
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiokafka import AIOKafkaProducer

from lakestream.api.errors import InvalidArgument
from lakestream.kafka.wire.errors import Code
from tests.support.batches import client_batch, client_records
from tests.support.brokers import BrokerProcess, ThreadBroker, buffered_bytes, running_cluster
from tests.support.clients import CheckedProducer, consume, produce
from tests.support.logs import STANDARD
from tests.support.servers import Minio, Postgres
from tests.support.stores import Stores
from tests.support.waiting import free_port, until
from tests.support.wire import Wire, fetch_fields, produce_fields


def batch(value, **options):
    return client_batch([(1, None, value, ())], **options)


def broker_ids(address):
    with Wire(address) as wire:
        return [each.node_id for each in wire.call("Metadata", 12, topics=[]).brokers]


@contextlib.asynccontextmanager
async def balancer(port, backends):
    """Round robin over TCP, as a Service does. It yields a function that cuts every connection."""
    turns, writers = itertools.cycle(backends), []

    async def pipe(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)
                await writer.drain()

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", next(turns))
        writers.append(writer)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    def cut():
        for writer in writers:
            writer.transport.abort()

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", port)):
        yield cut
        cut()


@pytest.mark.parametrize("reached", [(0, 1), (1,)], ids=["balancer", "port-forward"])
async def test_everything_works_through_one_address(embedded_stores, reached):
    address = f"127.0.0.1:{(port := free_port())}"
    values = [b"%04d" % number for number in range(600)]
    with running_cluster(embedded_stores, external_port=0, external_address=address) as cluster:
        cluster.edit(lambda draft: draft.create_topic("default", "orders", 8))
        backends = [cluster.brokers[index].ports.external for index in reached]

        def use(cut):
            for _ in backends:
                with Wire(address) as wire:
                    (only,) = wire.call("Metadata", 12, topics=None).brokers
                assert (only.node_id, f"{only.host}:{only.port}") == (0, address)
            producer = CheckedProducer(address, {"enable.idempotence": True})
            for number, value in enumerate(values):
                producer.send("orders", value, partition=number % 8)
                if number == 300:
                    producer.flush()
                    cut()
            producer.flush()
            group = {"group.id": "billing"}
            first = consume(address, "orders", len(values), group)
            produce(address, "orders", [b"later"], partition=0)
            return sorted(first), consume(address, "orders", 1, group)

        async with balancer(port, backends) as cut:
            loop = asyncio.get_running_loop()
            read = await asyncio.to_thread(use, lambda: loop.call_soon_threadsafe(cut))
    assert read == (values, [b"later"])


async def test_a_client_falls_back_when_its_zone_loses_its_last_broker(embedded_stores):
    with running_cluster(embedded_stores) as cluster:
        cluster.edit(lambda draft: draft.create_topic("default", "t"))
        own = cluster.brokers[1]
        async with AIOKafkaProducer(bootstrap_servers=own.address, client_id="zone_id=b") as client:
            await client.send_and_wait("t", b"in the zone")
            await asyncio.to_thread(own.stop)
            assert (await client.send_and_wait("t", b"outside")).offset == 1


def test_a_stopping_broker_leaves_metadata_flushes_and_answers(embedded_stores):
    with running_cluster(embedded_stores, options={"flush_interval": 3600}) as cluster:
        staying, leaving = cluster.brokers
        cluster.edit(lambda draft: draft.create_topic("default", "t", 2, STANDARD))
        with Wire(leaving.address) as producer, Wire(leaving.address) as consumer:
            for wire in (producer, consumer):
                wire.call("ApiVersions", 0)
            consumer.send("Fetch", 12, **fetch_fields("t", {1: 0}, max_wait_ms=600_000))
            producer.send("Produce", 9, **produce_fields("t", batch(b"buffered")))
            until(lambda: buffered_bytes("produce") and buffered_bytes("small_request"))
            leaving.stop()
            assert producer.receive().responses[0].partition_responses[0].base_offset == 0
            assert consumer.receive().responses[0].partitions[0].error_code == Code.NONE
            assert producer.is_closed_by_broker()
        until(lambda: broker_ids(staying.address) == [0])
        with Wire(staying.address) as wire:
            assert client_records(wire.fetch("t", 0).records)[0][3] == b"buffered"


@contextlib.contextmanager
def producing(bootstrap, topic, settings=None):
    """Sends numbers until the block ends. It yields a function that waits for more deliveries."""
    producer, stop, sent = CheckedProducer(bootstrap, settings), threading.Event(), []

    def run():
        while not stop.wait(0.005):
            sent.append(b"%08d" % len(sent))
            producer.send(topic, sent[-1], partition=len(sent) % 8)
        producer.flush()

    def progress():
        goal = len(sent) + 16
        until(lambda: producer.delivered >= goal or producer.errors)
        return sent

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield progress
        finally:
            stop.set()
        running.result()


def stored(address, topic):
    """The values of each of the eight partitions."""
    partitions = [[] for _ in range(8)]
    with Wire(address) as wire:
        for index, values in enumerate(partitions):
            while records := client_records(wire.fetch(topic, len(values), index).records):
                values += [record[3] for record in records]
    return partitions


def test_a_rolling_restart_and_a_kill_lose_nothing(server_stores):
    with BrokerProcess(server_stores, 0) as first, BrokerProcess(server_stores, 1) as second:
        bootstrap = f"{first.address},{second.address}"
        with Wire(first.address) as wire:
            wire.create_topic("plain", 8, STANDARD)
            wire.create_topic("idempotent", 8)
        with producing(bootstrap, "idempotent", {"enable.idempotence": True}) as idempotent:
            with producing(bootstrap, "plain") as plain:
                for broker in (first, second):
                    until(lambda: broker_ids(first.address) == [0, 1])
                    plain()
                    assert broker.end(signal.SIGTERM) == 0, broker.log()
                    plain()
                    broker.start()
                plain_sent = plain()
            first.end(signal.SIGKILL)
            until(lambda: broker_ids(second.address) == [1])
            idempotent_sent = idempotent()
        # librdkafka resends what is in flight to a broker that has left Metadata.
        assert set(itertools.chain(*stored(second.address, "plain"))) == set(plain_sent)
        in_order = [idempotent_sent[(n - 1) % 8 :: 8] for n in range(8)]
        assert stored(second.address, "idempotent") == in_order
        assert "Traceback" not in first.log() + second.log()


@pytest.mark.parametrize("failing", ["postgres", "minio"])
def test_a_store_that_is_down_gives_retriable_errors_and_no_acknowledgement(failing):
    with Postgres() as postgres, Minio() as minio:
        bucket = minio.new_bucket()
        stores = Stores(postgres.new_database(), bucket.url, bucket.environment)
        with running_cluster(stores, count=1, options={"append_timeout": 2}) as cluster:
            address = cluster.bootstrap
            config = STANDARD if failing == "minio" else None  # Small appends need no upload.
            cluster.edit(lambda draft: draft.create_topic("default", "t", 8, config))
            producer = CheckedProducer(address, {"enable.idempotence": True})
            producer.send("t", b"before", partition=0)
            producer.flush()
            with {"postgres": postgres, "minio": minio}[failing].down(), Wire(address) as wire:
                producer.send("t", b"during", partition=0)
                known = wire.call("Metadata", 12, topics=[{"name": "t"}]).topics[0]
                assert len(known.partitions) == 8
                failed = wire.produce("t", batch(b"refused"), partition=1)
                assert failed.error_code in (Code.KAFKA_STORAGE_ERROR, Code.REQUEST_TIMED_OUT)
                assert failed.base_offset == -1
                assert wire.is_closed_by_broker()
                producer.client.poll(0)
                assert producer.delivered == 1
            producer.flush()
            assert stored(address, "t")[0] == [b"before", b"during"]


def test_a_broker_that_cannot_listen_says_which_flag_to_change(embedded_stores):
    with ThreadBroker(embedded_stores) as first:
        for flag in ("kafka", "external", "http"):
            second = ThreadBroker(embedded_stores, **{f"{flag}_port": first.ports.kafka})
            with pytest.raises(InvalidArgument, match=f"choose another --{flag}-port"):
                second.start()
    with pytest.raises(InvalidArgument, match="is not host:port"):
        ThreadBroker(embedded_stores, external_port=0, external_address="kafka.example").start()

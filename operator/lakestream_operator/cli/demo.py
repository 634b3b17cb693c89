"""`lakestream demo` runs the quickstart on an embedded engine, from manifests to a table."""

import asyncio
import itertools
import json
import logging
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import kafka

from lakestream.cli import display
from lakestream.cli.failure import Failure
from lakestream.roles.admin import status_reader_of
from lakestream.roles.settings import BrokerSettings
from lakestream.runtime.logging import configure_logging
from lakestream.storage.engine import Engine, open_engine
from lakestream_operator.cli.status import preview_of
from lakestream_operator.dev.cluster import DevCluster
from lakestream_operator.dev.data_folder import DataFolder
from lakestream_operator.dev.file_watcher import FileWatcher
from lakestream_operator.dev.settings import Overrides

TOPIC = "orders"
ORDERS = 1000
_TIMEOUT = 120
_PRODUCTS = ("anchor", "buoy", "canoe", "paddle", "sail")


def run_demo() -> None:
    configure_logging("text")
    logging.getLogger("lakestream").setLevel(logging.WARNING)
    logging.getLogger("kafka").setLevel(logging.ERROR)  # It warns when it has to share the GIL.
    quickstart = Path(__file__).with_name("quickstart.yaml")
    with tempfile.TemporaryDirectory(prefix="lakestream-demo-") as scratch:
        asyncio.run(_demo(FileWatcher([quickstart], "default"), DataFolder(Path(scratch))))


async def _demo(files: FileWatcher, folder: DataFolder) -> None:
    cluster = DevCluster(files, folder, Overrides(BrokerSettings(kafka_port=0, http_port=0), 1))
    options = cluster.settings.engine_options()
    async with (
        open_engine(
            metadata=folder.metadata_url, storage=folder.storage_url, options=options
        ) as engine,
        cluster.running(engine),
    ):
        names = (f"{key.kind} {key.name}" for key in files.manifests.resources)
        print(f"1. Applied the quickstart: {', '.join(names)}.", flush=True)
        sent = await _run_client(_produce, cluster.bootstrap_servers)
        print(f"2. Produced {len(sent):,} JSON orders with a Kafka client.", flush=True)
        read = await _run_client(_consume, cluster.bootstrap_servers, len(sent))
        if sorted(read) != sorted(sent):
            raise Failure(f"the consumer's {len(read):,} records are not those that were produced")
        print(f"3. Consumed the same {len(read):,} in a consumer group.", flush=True)
        with display.waiting("Waiting for the table"):
            await _materialized(engine, len(sent))
        preview = await preview_of(engine, TOPIC, 2 * ORDERS, None)
    if sorted(row["id"] for row in preview.rows) != list(range(1, ORDERS + 1)):
        raise Failure(f"the table's {len(preview.rows):,} rows are not the orders, once each")
    print(f"4. Each is a row of the Iceberg table {preview.table}, exactly once. The last five:\n")
    last = sorted(preview.rows, key=lambda row: row["id"])[-5:]
    shown = [name for name in preview.columns if name not in ("__key", "__headers", "__rescued")]
    display.console().print(display.rows_view(shown, last))
    print(f"\nNext, keep a cluster running for your own clients: {_command()} dev")


def _command() -> str:
    """How this user starts the program. `make demo` does not put it on the PATH."""
    started = sys.argv[0]
    if Path(started).name != "lakestream":
        return f"{sys.executable} -m lakestream_operator"
    return "lakestream" if shutil.which("lakestream") == started else started


async def _run_client(client: Callable[..., list[bytes]], *arguments: object) -> list[bytes]:
    """Runs a client in a thread. That cannot be cancelled, so even Ctrl-C waits for it to end."""
    work = asyncio.create_task(asyncio.to_thread(client, *arguments))
    try:
        return await asyncio.shield(work)
    except kafka.errors.KafkaError as error:
        raise Failure(f"the Kafka client failed: {error}") from None
    finally:
        await asyncio.wait([work])


def _produce(bootstrap: str) -> list[bytes]:
    orders = [
        {"id": n, "product": _PRODUCTS[n % len(_PRODUCTS)], "quantity": n % 4 + 1}
        for n in range(1, ORDERS + 1)
    ]
    values = [json.dumps(order).encode() for order in orders]
    producer = kafka.KafkaProducer(bootstrap_servers=bootstrap, linger_ms=50)
    try:
        answers = [
            producer.send(TOPIC, value, str(n).encode()) for n, value in enumerate(values, 1)
        ]
        for answer in answers:
            answer.get(_TIMEOUT)
    finally:
        producer.close(5)
    return values


def _consume(bootstrap: str, count: int) -> list[bytes]:
    consumer = kafka.KafkaConsumer(
        TOPIC,
        bootstrap_servers=bootstrap,
        group_id="demo",
        auto_offset_reset="earliest",
        consumer_timeout_ms=_TIMEOUT * 1000,
    )
    try:
        return [record.value for record in itertools.islice(consumer, count)]
    finally:
        consumer.close()


async def _materialized(engine: Engine, count: int) -> None:
    deadline = time.monotonic() + _TIMEOUT
    while (stream := (await status_reader_of(engine).overview()).streams[0]).materialized != count:
        if time.monotonic() > deadline:
            cause = stream.materialization.message if stream.materialization else "it has no policy"
            raise Failure(f"the table did not fill within {_TIMEOUT} s: {cause}")
        await asyncio.sleep(0.1)

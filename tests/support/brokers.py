"""Brokers for tests: on a thread of this process, or as real processes.

with running_cluster(stores) as cluster:  # Two brokers, in the zones a and b.
    Producer({"bootstrap.servers": cluster.bootstrap})
"""

import asyncio
import contextlib
import dataclasses
import os
import sys
import threading
import urllib.request
import uuid
from concurrent.futures import Future
from pathlib import Path

import pytest
import uvloop
from prometheus_client import REGISTRY

from lakestream.kafka.limits import Limits
from lakestream.roles.broker import running_broker
from lakestream.roles.compactor import compaction_of
from lakestream.roles.gc import collector_of
from lakestream.roles.settings import BrokerSettings
from tests.support.servers import Server
from tests.support.waiting import DEADLINE, eventually, free_port, until

ADMIN_TOKEN = "admin-token-for-tests"


def unique(prefix="t"):
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def buffered_bytes(budget):
    """The bytes charged to a memory budget of the ThreadBroker that was started last."""
    return REGISTRY.get_sample_value("lakestream_kafka_buffered_bytes", {"budget": budget})


def dropped(reason):
    name = "lakestream_kafka_dropped_connections_total"
    return REGISTRY.get_sample_value(name, {"reason": reason}) or 0


class ThreadBroker:
    """A broker with an engine and an event loop of its own. It keeps its ports over a restart.

    `options` go to EngineOptions, and `settings` to BrokerSettings.
    """

    def __init__(self, stores, *, limits=None, options=None, **settings):
        ports = {"kafka_port": free_port(), "http_port": free_port()}
        self.settings = BrokerSettings(**{**ports, "admin_token": ADMIN_TOKEN, **settings})
        self.address = f"127.0.0.1:{self.settings.kafka_port}"
        self.url = f"http{'s' if self.settings.tls_dir else ''}://127.0.0.1:{ports['http_port']}"
        self.engine = self.ports = None
        # It always leaves in good order, so a busy machine need not make it look dead.
        self._stores, self._options = stores, {"process_lifetime": 600} | (options or {})
        self._limits = dataclasses.replace(limits or Limits(), linger_seconds=0)
        self._thread = None

    def start(self):
        started, self._ended = Future(), Future()

        async def serve():
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            async with (
                self._stores.open(**self._options) as self.engine,
                running_broker(self.engine, self.settings, self._limits) as self.ports,
            ):
                started.set_result(None)
                await self._stop.wait()

        def main():
            try:
                self._ended.set_result(uvloop.run(serve()))
            except BaseException as error:
                (self._ended if started.done() else started).set_exception(error)

        thread = threading.Thread(target=main, name=f"broker-{self.settings.id}", daemon=True)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self._stores.environment.items():
                patch.setenv(name, value)
            thread.start()
            started.result(2 * DEADLINE)
        self._thread = thread
        return self

    def stop(self):
        """Drains, as on SIGTERM."""
        if self._thread:
            self._thread = None
            self._loop.call_soon_threadsafe(self._stop.set)
            self._ended.result(2 * DEADLINE)

    def run(self, act):
        """Awaits `act(engine)` on the broker's loop."""

        async def call():
            return await act(self.engine)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(2 * DEADLINE)

    def edit(self, change):
        return self.run(lambda engine: engine.catalog.edit(change))

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Cluster:
    def __init__(self, brokers):
        self.brokers = brokers
        self.bootstrap = ",".join(broker.address for broker in brokers)

    def _running(self):
        return [broker for broker in self.brokers if broker._thread]

    def edit(self, change):
        """Edits the catalog. Every running broker has seen the edit when this returns."""
        result = self._running()[0].edit(change)
        for broker in self._running():
            broker.run(lambda engine: engine.catalog.refresh())
        return result

    def compact(self, topic):
        """Moves all of the topic to Parquet, and deletes the WAL objects that are then unused."""

        async def compact(engine):
            log_ids = (await engine.catalog.refresh()).topics[topic].log_ids

            async def done():
                await compaction_of(engine).run()
                bounds = (await engine.reader.bounds(log_ids)).values()
                return all(each.compacted == each.end for each in bounds)

            await eventually(done)
            await collector_of(engine).collect(0)

        self._running()[0].run(compact)

    def wait_for_each_other(self):
        running = self._running()
        for broker in running:
            until(lambda b=broker: len(b.engine.processes.brokers) == len(running))


@contextlib.contextmanager
def running_cluster(stores, count=2, **arguments):
    """`arguments` go to each ThreadBroker."""
    with contextlib.ExitStack() as stack:
        brokers = [
            stack.enter_context(
                ThreadBroker(stores, **{"id": n, "zone": "abc"[n % 3], **arguments})
            )
            for n in range(count)
        ]
        cluster = Cluster(brokers)
        cluster.wait_for_each_other()
        yield cluster


class BrokerProcess(Server):
    """`lakestream broker`. `variables` are further settings, such as FLUSH_INTERVAL="10ms"."""

    def __init__(self, stores, broker_id=0, **variables):
        super().__init__()
        self.address = f"127.0.0.1:{self.port}"
        self.http_port, self.metrics_port = free_port(), free_port()
        settings = {
            "METADATA": stores.metadata,
            "STORAGE": stores.storage,
            "ID": broker_id,
            "HOST": "127.0.0.1",
            "KAFKA_PORT": self.port,
            "HTTP_PORT": self.http_port,
            "METRICS_PORT": self.metrics_port,
            "ADMIN_TOKEN": ADMIN_TOKEN,
            **variables,
        }
        self.variables = {
            "AWS_EC2_METADATA_DISABLED": "true",
            **stores.environment,
            **{f"LAKESTREAM_{name}": str(value) for name, value in settings.items()},
        }

    def command(self):
        return [Path(sys.executable).with_name("lakestream"), "broker"]

    def answers(self):
        try:
            self.get("/readyz")
        except OSError:
            return False
        return True

    def get(self, path):
        """A page of the metrics port."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self.metrics_port}{path}", timeout=DEADLINE) as page:
            return page.read().decode()

    def end(self, signal):
        """Sends the signal, and gives the exit status."""
        process, self.process = self.process, None
        os.kill(process.pid, signal)
        return process.wait(2 * DEADLINE)

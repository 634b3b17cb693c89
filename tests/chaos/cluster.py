"""Brokers, compactors and GC as processes, each reaching the stores through proxies."""

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import threading
from unittest import mock

import msgspec

from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.streams import SchemaType, StreamSchema
from tests.support.proxy import Proxies
from tests.support.roles import RoleProcess
from tests.support.servers import Minio, Postgres
from tests.support.stores import Stores

NAMESPACE = "shop"
PARTITIONS = {"orders": 3, "accounts": 2, "ledger": 2, "brief": 1}
GRACE_SECONDS = 3


def assigning(constants):
    """Python that sets the engine's constants, which are named as `storage.options.NAME`."""
    return "".join(
        f"import lakestream.{name.rpartition('.')[0]}\nlakestream.{name} = {value!r}\n"
        for name, value in constants.items()
    )


class Node(RoleProcess):
    """A role that is started again whenever it is wanted and not running, as a pod is."""

    def __init__(self, role, number, cluster, **variables):
        self.database = cluster.proxies.to(cluster.postgres.port)
        self.bucket = cluster.proxies.to(cluster.minio.port)
        direct = cluster.stores
        stores = dataclasses.replace(
            direct,
            metadata=direct.metadata.replace(
                f":{cluster.postgres.port}/", f":{self.database.port}/"
            ),
            environment=direct.environment
            | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.bucket.port}"},
        )
        super().__init__(role, stores, number, **variables)
        self.wanted, self.constants = True, dict(cluster.constants)

    def command(self):
        python, flag, main, role = super().command()
        return [python, flag, assigning(self.constants) + main, role]

    def keep_running(self):
        if self.wanted and (self.process is None or self.process.poll() is not None):
            with open(self.folder / "log", "ab") as log:
                self.process = subprocess.Popen(
                    self.command(),
                    env={"PATH": os.defpath, "HOME": str(self.folder), **self.variables},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )

    def signal(self, number):
        if self.process:
            self.process.send_signal(number)


class Cluster:
    def __init__(self, stack, folder, constants=None, brokers=3, compactors=2):
        self.stack, self.folder, self.constants = stack, folder, constants or {}
        self.postgres, self.minio = stack.enter_context(Postgres()), stack.enter_context(Minio())
        self.proxies = stack.enter_context(Proxies())
        self.bucket = bucket = self.minio.new_bucket()
        self.stores = Stores(self.postgres.new_database(), bucket.url, bucket.environment)
        stack.enter_context(mock.patch.dict(os.environ, bucket.environment))
        self.catalog = self.proxies.to(self.postgres.port)
        self.catalog_server, self.catalog_url = self.postgres, self.postgres.new_database()
        self._declare(bucket, folder)

        # The workload is a little above this rate, so its producers keep changing lanes.
        lanes = {"FLUSH_INTERVAL": "50ms", "INLINE_RATE": "3Ki"}
        self.brokers = [Node("broker", n, self, **lanes) for n in range(brokers)]
        tables = {"INTERVAL": "2s", "CATALOG_SECRETS": folder}
        self.workers = [Node("compactor", n, self, **tables) for n in range(compactors)]
        self.workers.append(Node("gc", 0, self, INTERVAL="1s", GRACE_PERIOD=f"{GRACE_SECONDS}s"))
        self.nodes = self.brokers + self.workers
        self.bootstrap = ",".join(broker.address for broker in self.brokers)
        for node in self.nodes:
            stack.callback(node.close)
        self._done = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()
        stack.callback(self.halt)

    def run(self, act):
        """Awaits `act(engine)` on an engine that reaches the stores directly."""

        async def opened():
            async with self.stores.open() as engine:
                return await act(engine)

        return asyncio.run(opened())

    def halt(self):
        """Ends every role, gracefully where it can."""
        self._done.set()
        self._supervisor.join()
        running = [node for node in self.nodes if node.process]
        for node in running:
            node.signal(signal.SIGCONT)
            node.signal(signal.SIGTERM)
        for node in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                node.process.wait(60)
            node.stop()

    def _supervise(self):
        while not self._done.wait(0.2):
            for node in self.nodes:
                node.keep_running()

    def _declare(self, bucket, folder):
        proxied = self.catalog_url.replace(f":{self.postgres.port}/", f":{self.catalog.port}/")
        secrets = {"uri": proxied, "s3.secret-access-key": bucket.secret_key}
        (folder / "outside.json").write_text(json.dumps(secrets))
        connection = {
            "type": "sql",
            "warehouse": f"{bucket.url}/warehouse",
            "s3.endpoint": bucket.endpoint,
            "s3.access-key-id": bucket.access_key,
            "s3.region": bucket.region,
        }
        upsert = {"primaryKey": ["key"], "framework": {"writeMode": "UPSERT"}}
        topics = {
            "orders": ({}, {"catalogRef": "lake"}),
            "accounts": ({"lakestream.profile": "LowLatency"}, {"catalogRef": "outside", **upsert}),
            "ledger": ({"lakestream.profile": "Standard"}, None),
            "brief": ({"lakestream.profile": "Standard", "retention.ms": "5000"}, None),
        }

        def declare(draft):
            draft.put_table_catalog(TableCatalog("lake", "ICEBERG"))
            draft.put_table_catalog(
                TableCatalog("outside", "ICEBERG", connection, secret_keys=tuple(secrets))
            )
            for topic, (config, policy) in topics.items():
                policy = msgspec.convert(policy, MaterializationPolicy | None)
                fields = {"schema": StreamSchema(SchemaType.JSON), "policy": policy}
                draft.create_topic(NAMESPACE, topic, PARTITIONS[topic], config, **fields)

        self.run(lambda engine: engine.catalog.edit(declare))

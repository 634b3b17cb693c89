"""Runs every role and the operator's engine plan in one process, fed by manifest files."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import replace

from lakestream.registry.connect import open_registry
from lakestream.roles import process
from lakestream.roles.admin import admin_of
from lakestream.roles.broker import running_broker
from lakestream.roles.compactor import running_compactor
from lakestream.roles.gc import running_gc
from lakestream.roles.mirror import running_mirrors
from lakestream.roles.settings import ProcessSettings
from lakestream.runtime.tasks import repeat, running
from lakestream.storage.engine import Engine
from lakestream_operator.admin_client import AdminClient, converge
from lakestream_operator.dev.data_folder import DataFolder
from lakestream_operator.dev.file_watcher import FileWatcher
from lakestream_operator.dev.settings import DevSettings, Overrides
from lakestream_operator.manifests.validate import findings_of
from lakestream_operator.plan.conditions import Condition, Health, without_cluster
from lakestream_operator.plan.engine.planner import Planner
from lakestream_operator.resources import Key, StreamUser

logger = logging.getLogger(__name__)

_POLL_INTERVAL = 0.5
_APPLY_INTERVAL = 2


class DevCluster:
    """The cluster of `lakestream dev` and `lakestream demo`."""

    def __init__(self, files: FileWatcher, folder: DataFolder, overrides: Overrides) -> None:
        self._files, self._folder = files, folder
        self._planner = Planner()
        self._problems: dict[Key, Condition] = {}
        self.settings = DevSettings(files, folder, overrides)

    @contextlib.asynccontextmanager
    async def running(self, engine: Engine) -> AsyncIterator[None]:
        """Runs the roles and follows the files. `settings.broker` then has the bound ports."""
        settings = self.settings
        async with contextlib.AsyncExitStack() as stack:
            registry = await stack.enter_async_context(
                open_registry(engine.metadata, settings.broker.registry)
            )
            admin = admin_of(engine, registry)
            stack.push_async_callback(admin.close)
            client = AdminClient(admin)
            await self._apply(client)  # First, so that the first client finds its topic and user.
            ports = await stack.enter_async_context(running_broker(engine, settings.broker))
            settings.broker = replace(
                settings.broker,
                kafka_port=ports.kafka,
                external_port=ports.external,
                http_port=ports.http,
            )
            await stack.enter_async_context(running_compactor(engine, settings.compactor))
            await stack.enter_async_context(running_gc(engine, settings.gc))
            await stack.enter_async_context(running_mirrors(engine, settings.mirror))
            lock = asyncio.Lock()

            async def reload() -> None:
                async with lock:
                    if await asyncio.to_thread(self._files.reload):
                        settings.take_cluster_edits()
                        await self._apply(client)

            async def apply() -> None:
                async with lock:
                    await self._apply(client)

            async with running(
                repeat("reloading the manifests", _POLL_INTERVAL, reload),
                repeat("applying the manifests", _APPLY_INTERVAL, apply),
            ):
                yield

    @property
    def bootstrap_servers(self) -> str:
        broker = self.settings.broker
        host = "localhost" if broker.host in ("0.0.0.0", "::", "") else broker.host
        return f"{f'[{host}]' if ':' in host else host}:{broker.kafka_port}"

    def announcement(self) -> str:
        broker, folder = self.settings.broker, self._folder
        host = self.bootstrap_servers.rpartition(":")[0]
        http = f"{'https' if broker.tls_dir else 'http'}://{host}:{broker.http_port}"
        facts = {
            "Kafka": self.bootstrap_servers,
            "Schema registry": broker.registry.url if broker.registry else f"{http}/registry",
            "Iceberg REST": f"{http}/iceberg",
            "Data": folder.path,
        }
        if broker.external_port:
            facts["Kafka, external"] = f"localhost:{broker.external_port}"
        if broker.tls_dir:
            facts["CA certificate"] = broker.tls_dir / "ca.crt"
        for user in self._users() if broker.authentication else ():
            if user.spec.password_secret_ref is None:
                facts[f"Password of {user.username}"] = folder.secret(_secret_of(user)) / "password"
        width = max(map(len, facts))
        lines = (f"  {name:{width}}  {value}" for name, value in facts.items())
        return "\n".join(["Lakestream is ready. Ctrl-C stops it.", *lines])

    async def _apply(self, client: AdminClient) -> None:
        files, folder = self._files, self._folder
        secrets = dict(files.manifests.secrets)
        for user in self._users():
            name = user.metadata.namespace, user.secret_name
            if user.spec.password_secret_ref is None and name not in secrets:
                secrets[name] = {"password": folder.generated(_secret_of(user), "password")}
        members, foreign = files.members()
        plan = await converge(self._planner, client, files.cluster, members, secrets, refresh=True)
        folder.write_catalog_secrets(plan.catalog_secrets)
        folder.write_mirror_secrets(plan.mirror_secrets)
        self._report(plan.conditions | {other.key: without_cluster(other) for other in foreign})

    def _report(self, conditions: dict[Key, Condition]) -> None:
        """Logs what conditions would say: each problem once, and once more when it has cleared."""
        problems = {
            key: replace(condition, details=None)
            for key, condition in conditions.items()
            if condition.health is not Health.READY or condition.warns
        }
        changed = {key: new for key, new in problems.items() if new != self._problems.get(key)}
        for finding in findings_of(self._files.manifests, changed):
            logger.warning("%s", finding)
        for key in self._problems.keys() & (conditions.keys() - problems.keys()):
            logger.info("%s is ready", key)
        self._problems = problems

    def _users(self) -> list[StreamUser]:
        return [r for r in self._files.manifests.resources.values() if isinstance(r, StreamUser)]


def serve(cluster: DevCluster, settings: ProcessSettings) -> None:
    @contextlib.asynccontextmanager
    async def role(engine: Engine) -> AsyncIterator[None]:
        async with cluster.running(engine):
            print(cluster.announcement(), flush=True)
            yield

    trusted = settings.trusted_cas or cluster.settings.trusted_cas()
    options = cluster.settings.engine_options()
    process.run(replace(settings, options=options, trusted_cas=trusted), role)


def _secret_of(user: StreamUser) -> str:
    return f"users/{user.default_username}"

"""`lakestream dev`: the three roles and the operator's plan in one process, fed by files."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from lakestream.api import units
from lakestream.roles import process
from lakestream.roles.broker import running_broker
from lakestream.roles.compactor import running_compactor
from lakestream.roles.gc import running_gc
from lakestream.roles.settings import (
    BrokerSettings,
    CompactorSettings,
    GcSettings,
    RegistrySettings,
)
from lakestream.schemas.registry import open_registry
from lakestream.storage.background import repeat, running
from lakestream.storage.engine import Engine, EngineOptions
from lakestream.web.admin import Admin
from lakestream_operator.cli.failure import Failure
from lakestream_operator.cli.folder import DataFolder
from lakestream_operator.cli.following import FollowedFiles
from lakestream_operator.cli.validate import findings_of
from lakestream_operator.controller.admin import AdminClient, converge
from lakestream_operator.plan.engine import Planner, without_cluster
from lakestream_operator.plan.verdicts import Health, Verdict
from lakestream_operator.plan.workloads import certificates
from lakestream_operator.resources import Key, LakestreamCluster, StreamUser

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.5
_LOOK_INTERVAL = 2


@dataclass(frozen=True)
class Overrides:
    """The flags. A time that is given wins over the LakestreamCluster's."""

    broker: BrokerSettings
    interval: float | None = None
    grace_period: float | None = None


class DevCluster:
    def __init__(self, files: FollowedFiles, folder: DataFolder, overrides: Overrides) -> None:
        self._files, self._folder, self._overrides = files, folder, overrides
        self._planner = Planner()
        self._problems: dict[Key, Verdict] = {}
        self._started_with = _needs_restart(files.cluster)
        self.broker, self.compactor, self.gc = self._settings()

    def engine_options(self) -> EngineOptions:
        broker, options = self._files.cluster.spec.broker, EngineOptions()
        return replace(
            options,
            flush_interval=_seconds(None, broker.flush_interval, options.flush_interval),
            flush_size=units.byte_count(broker.flush_size or options.flush_size),
        )

    def trusted_cas(self) -> Path | None:
        """Those of the cluster's `trustedCAs` that are among the files."""
        cluster, manifests = self._files.cluster, self._files.manifests
        found: dict[str, bytes] = {}
        for index, entry in enumerate(cluster.spec.trusted_cas):
            sources = manifests.secrets if entry.secret_key_ref else manifests.config_maps
            if ref := entry.secret_key_ref or entry.config_map_key_ref:
                values = sources.get((cluster.metadata.namespace, ref.name), {})
                found |= {f"{index}.pem": values[ref.key]} if ref.key in values else {}
        self._folder.write("trusted", found)
        return self._folder.secret("trusted") if found else None

    @contextlib.asynccontextmanager
    async def running(self, engine: Engine) -> AsyncIterator[None]:
        """`broker` then holds the ports that were bound."""
        external = self.broker.registry
        login = (external.url, external.username, external.password) if external else ()
        async with contextlib.AsyncExitStack() as stack:
            registry = await stack.enter_async_context(open_registry(engine.metadata, *login))
            admin = Admin(engine, registry)
            stack.push_async_callback(admin.close)
            client = AdminClient(admin)
            await self._apply(client)  # First, so that the first client finds its topic and user.
            ports = await stack.enter_async_context(running_broker(engine, self.broker))
            self.broker = replace(self.broker, kafka_port=ports.kafka, http_port=ports.http)
            await stack.enter_async_context(running_compactor(engine, self.compactor))
            await stack.enter_async_context(running_gc(engine, self.gc))
            turn = asyncio.Lock()

            async def reload() -> None:
                async with turn:
                    if await asyncio.to_thread(self._files.reload):
                        self._take_cluster_edits()
                        await self._apply(client)

            async def look() -> None:
                async with turn:
                    await self._apply(client)

            async with running(
                repeat("reloading the manifests", _POLL_INTERVAL, reload),
                repeat("applying the manifests", _LOOK_INTERVAL, look),
            ):
                yield

    @property
    def bootstrap_servers(self) -> str:
        host = "localhost" if self.broker.host in ("0.0.0.0", "::", "") else self.broker.host
        return f"{f'[{host}]' if ':' in host else host}:{self.broker.kafka_port}"

    def announcement(self) -> str:
        broker, folder = self.broker, self._folder
        host = self.bootstrap_servers.rpartition(":")[0]
        http = f"{'https' if broker.tls_dir else 'http'}://{host}:{broker.http_port}"
        facts = {
            "Kafka": self.bootstrap_servers,
            "Schema registry": broker.registry.url if broker.registry else f"{http}/registry",
            "Iceberg REST": f"{http}/iceberg",
            "Data": folder.path,
        }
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
        members, strangers = files.members()
        plan = await converge(self._planner, client, files.cluster, members, secrets, refresh=True)
        folder.write_catalog_secrets(plan.catalog_secrets)
        verdicts = plan.verdicts | {other.key: without_cluster(other) for other in strangers}
        self._report(verdicts)

    def _report(self, verdicts: dict[Key, Verdict]) -> None:
        """The log stands in for conditions: each problem once, and once that it has cleared."""
        problems = {
            key: replace(verdict, details=None)
            for key, verdict in verdicts.items()
            if verdict.health is not Health.READY
        }
        news = {key: new for key, new in problems.items() if new != self._problems.get(key)}
        for finding in findings_of(self._files.manifests, news):
            log.warning("%s", finding)
        for key in self._problems.keys() & (verdicts.keys() - problems.keys()):
            log.info("%s is ready", key)
        self._problems = problems

    def _take_cluster_edits(self) -> None:
        if _needs_restart(self._files.cluster) != self._started_with:
            log.warning(
                "The edits of %s's security, registry and times apply at the next start",
                self._files.cluster.key,
            )
        elif self.broker.tls_dir:
            self._certificate()

    def _settings(self) -> tuple[BrokerSettings, CompactorSettings, GcSettings]:
        spec, given, registry = self._files.cluster.spec, self._overrides, self._registry()
        token = os.environ.get("LAKESTREAM_ADMIN_TOKEN", "").strip()
        broker = replace(
            given.broker,
            admin_token=token or self._folder.generated("admin", "token").decode(),
            tls_dir=self._certificate() if spec.security.tls else None,
            authentication=spec.security.authentication != "NONE",
            registry=registry,
        )
        compactor = CompactorSettings(
            _seconds(given.interval, spec.compactor.interval, CompactorSettings.interval),
            self._folder.catalog_secrets,
            registry,
        )
        gc = GcSettings(
            _seconds(given.interval, spec.gc.interval, GcSettings.interval),
            _seconds(given.grace_period, spec.gc.grace_period, GcSettings.grace_period),
        )
        return broker, compactor, gc

    def _registry(self) -> RegistrySettings | None:
        external = self._files.cluster.spec.schema_registry
        if external is None or external.credentials_secret_ref is None:
            return RegistrySettings(external.url) if external else None
        name = external.credentials_secret_ref.name
        login = self._secret(name)
        if not {"username", "password"} <= login.keys():
            raise Failure(f"spec.schemaRegistry needs Secret {name}, with username and password")
        texts = (login[key].decode(errors="replace") for key in ("username", "password"))
        return RegistrySettings(external.url, *texts)

    def _certificate(self) -> Path:
        """The named Secret's if it is among the files, else one from the folder's own CA."""
        folder, tls = self._folder, self._files.cluster.spec.security.tls
        files = self._secret(tls.secret_name) if tls and tls.secret_name else {}
        if files:
            try:
                certificates.load_pair({"tls.crt": b"", "tls.key": b""} | files)
            except ValueError as error:
                raise Failure(f"spec.security.tls.secretName: {error}") from None
            files = {
                key: files.get(key, files["tls.crt"]) for key in ("tls.crt", "tls.key", "ca.crt")
            }
        else:
            now, host = datetime.now(UTC), self._overrides.broker.host
            folder.write("authority", certificates.authority(folder.read("authority"), "dev", now))
            hosts = list(dict.fromkeys(filter(None, ("localhost", "127.0.0.1", "::1", host))))
            signer = folder.read("authority")
            files = certificates.server_certificate(folder.read("tls"), signer, hosts, now)
        folder.write("tls", files)
        return folder.secret("tls")

    def _secret(self, name: str) -> dict[str, bytes]:
        return self._files.manifests.secrets.get((self._files.cluster.metadata.namespace, name), {})

    def _users(self) -> list[StreamUser]:
        return [r for r in self._files.manifests.resources.values() if isinstance(r, StreamUser)]


def serve(cluster: DevCluster, settings: process.ProcessSettings) -> None:
    @contextlib.asynccontextmanager
    async def role(engine: Engine) -> AsyncIterator[None]:
        async with cluster.running(engine):
            print(cluster.announcement(), flush=True)
            yield

    trusted = settings.trusted_cas or cluster.trusted_cas()
    process.run(replace(settings, options=cluster.engine_options(), trusted_cas=trusted), role)


def _seconds(flag: float | None, declared: str | None, default: float) -> float:
    if flag is not None:
        return flag
    return units.seconds(declared) if declared else default


def _secret_of(user: StreamUser) -> str:
    return f"users/{user.username}"


def _needs_restart(cluster: LakestreamCluster) -> tuple[object, ...]:
    spec = cluster.spec
    times = spec.compactor.interval, spec.gc.interval, spec.gc.grace_period
    flushing = spec.broker.flush_interval, spec.broker.flush_size
    return spec.security, spec.schema_registry, spec.trusted_cas, times, flushing

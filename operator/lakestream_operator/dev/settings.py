"""Works out the roles' settings for `lakestream dev`, from its flags and the LakestreamCluster."""

import logging
import os
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from lakestream.api import units
from lakestream.cli.failure import Failure
from lakestream.registry.settings import RegistrySettings
from lakestream.roles.settings import BrokerSettings, CompactorSettings, GcSettings, MirrorSettings
from lakestream.storage.options import EngineOptions
from lakestream_operator.dev.data_folder import DataFolder
from lakestream_operator.dev.file_watcher import FileWatcher
from lakestream_operator.plan.workloads import certificates
from lakestream_operator.resources import LakestreamCluster

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overrides:
    """What the flags give. A duration that is given here wins over the LakestreamCluster's."""

    broker: BrokerSettings
    interval: float | None = None
    grace_period: float | None = None


class DevSettings:
    """The settings of the roles. It writes the files that they name into the data folder."""

    def __init__(self, files: FileWatcher, folder: DataFolder, overrides: Overrides) -> None:
        self._files, self._folder, self._overrides = files, folder, overrides
        self._started_with = _needs_restart(files.cluster)
        spec, registry = files.cluster.spec, self._registry()
        token = os.environ.get("LAKESTREAM_ADMIN_TOKEN", "").strip()
        self.broker = replace(
            overrides.broker,
            admin_token=token or folder.generated("admin", "token").decode(),
            tls_dir=self._certificate() if spec.security.tls else None,
            authentication=spec.security.authentication != "NONE",
            registry=registry,
        )
        interval = _seconds(overrides.interval, spec.compactor.interval, CompactorSettings.interval)
        self.compactor = CompactorSettings(interval, folder.catalog_secrets, registry)
        self.mirror = MirrorSettings(None, folder.secret("mirrors"), interval, registry)
        self.gc = GcSettings(
            _seconds(overrides.interval, spec.gc.interval, GcSettings.interval),
            _seconds(overrides.grace_period, spec.gc.grace_period, GcSettings.grace_period),
        )

    def engine_options(self) -> EngineOptions:
        broker, options = self._files.cluster.spec.broker, EngineOptions()
        rate = options.inline_rate if broker.inline_rate is None else broker.inline_rate
        return replace(
            options,
            flush_interval=_seconds(None, broker.flush_interval, options.flush_interval),
            flush_size=units.byte_count(broker.flush_size or options.flush_size),
            inline_rate=units.byte_count(rate),
        )

    def trusted_cas(self) -> Path | None:
        """A folder with those of the cluster's `trustedCAs` that are among the manifests."""
        cluster, manifests = self._files.cluster, self._files.manifests
        found: dict[str, bytes] = {}
        for index, entry in enumerate(cluster.spec.trusted_cas):
            sources = manifests.secrets if entry.secret_key_ref else manifests.config_maps
            if ref := entry.secret_key_ref or entry.config_map_key_ref:
                values = sources.get((cluster.metadata.namespace, ref.name), {})
                found |= {f"{index}.pem": values[ref.key]} if ref.key in values else {}
        self._folder.write("trusted", found)
        return self._folder.secret("trusted") if found else None

    def take_cluster_edits(self) -> None:
        if _needs_restart(self._files.cluster) != self._started_with:
            message = "The edits of %s's security, registry and times apply at the next start"
            logger.warning(message, self._files.cluster.key)
        elif self.broker.tls_dir:
            self._certificate()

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
        """The TLS folder: from the named Secret if the manifests have it, else from our own CA."""
        folder, tls = self._folder, self._files.cluster.spec.security.tls
        files = self._secret(tls.secret_name) if tls and tls.secret_name else {}
        if files:
            try:
                certificates.load_pair({"tls.crt": b"", "tls.key": b""} | files)
            except ValueError as error:
                raise Failure(f"spec.security.tls.secretName: {error}") from None
            files = {"ca.crt": files["tls.crt"]} | files
            files = {key: files[key] for key in ("tls.crt", "tls.key", "ca.crt")}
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


def _seconds(flag: float | None, declared: str | None, default: float) -> float:
    if flag is not None:
        return flag
    return units.seconds(declared) if declared else default


def _needs_restart(cluster: LakestreamCluster) -> tuple[object, ...]:
    spec = cluster.spec
    times = spec.compactor.interval, spec.gc.interval, spec.gc.grace_period
    writing = spec.broker.flush_interval, spec.broker.flush_size, spec.broker.inline_rate
    return spec.security, spec.schema_registry, spec.trusted_cas, times, writing

"""The commands `broker`, `compactor`, `mirror` and `gc`, each of which runs one role."""

import os
import re
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from lakestream.api import units
from lakestream.api.errors import InvalidArgument
from lakestream.api.owners import StoresOwner
from lakestream.cli import flags
from lakestream.cli.flags import LogFormats, flag
from lakestream.metadata.address import database_digest
from lakestream.registry.settings import RegistrySettings
from lakestream.roles.settings import (
    BrokerSettings,
    CompactorSettings,
    GcSettings,
    MirrorSettings,
    ProcessSettings,
)
from lakestream.runtime.memory import tune_allocators
from lakestream.storage.options import EngineOptions

if TYPE_CHECKING:
    from lakestream.roles.process import Role
    from lakestream.storage.engine import Engine

MAX_BROKER_ID = 999_999
_LOG_FORMAT = LogFormats(ProcessSettings.log_format)

_REGISTRY_HELP = (
    "An external schema registry. Its login is in LAKESTREAM_SCHEMA_REGISTRY_USERNAME and"
    " _PASSWORD."
)
RegistryUrl = Annotated[str | None, flag("schema-registry-url", _REGISTRY_HELP, metavar="URL")]


class Authentication(StrEnum):
    """The values of `--authentication`."""

    NONE = "NONE"
    SCRAM = "SCRAM-SHA-512"


def broker(
    broker_id: Annotated[
        str, flag("id", "A number that no other broker has, or a name ending in one.", metavar="N")
    ],
    metadata: flags.Metadata,
    storage: flags.Storage,
    zone: Annotated[
        str | None, flag("zone", "The zone whose clients it serves.", metavar="NAME")
    ] = None,
    host: flags.Host = ProcessSettings.host,
    advertised_host: Annotated[
        str | None,
        flag("advertised-host", "The name under which clients reach it.", metavar="HOST"),
    ] = None,
    kafka_port: flags.KafkaPort = BrokerSettings.kafka_port,
    external_port: flags.ExternalPort = None,
    external_address: Annotated[
        str | None,
        flag("external-address", "Where clients reach the external port.", metavar="HOST:PORT"),
    ] = None,
    http_port: flags.HttpPort = BrokerSettings.http_port,
    metrics_port: flags.MetricsPort = ProcessSettings.metrics_port,
    flush_interval: Annotated[
        str,
        flag("flush-interval", "The longest a batch is buffered for upload.", metavar="DURATION"),
    ] = units.duration_text(EngineOptions.flush_interval),
    flush_size: Annotated[
        str, flag("flush-size", "The size at which the buffer is written.", metavar="SIZE")
    ] = units.size_text(EngineOptions.flush_size),
    inline_rate: Annotated[
        str,
        flag("inline-rate", "Bytes a second that may go through the database.", metavar="SIZE"),
    ] = units.size_text(EngineOptions.inline_rate),
    tls_dir: Annotated[
        Path | None, flag("tls-dir", "Serve TLS with its tls.crt and tls.key.", metavar="FOLDER")
    ] = None,
    authentication: Annotated[
        Authentication, flag("authentication", "How clients log in; also turns on ACLs.")
    ] = Authentication.NONE,
    external_storage_endpoint: Annotated[
        str | None,
        flag("external-storage-endpoint", "Where Iceberg readers reach S3.", metavar="URL"),
    ] = None,
    schema_registry_url: RegistryUrl = None,
    trusted_cas: flags.TrustedCAs = None,
    log_format: flags.LogFormat = _LOG_FORMAT,
) -> None:
    """Serve Kafka clients and the HTTP APIs.

    The admin API opens only with the token in LAKESTREAM_ADMIN_TOKEN.

    \b
    Example:
      lakestream broker --id 0 --metadata postgresql://db/lake --storage s3://lake/demo
    """
    if external_address and external_port is None:
        raise InvalidArgument("--external-address needs --external-port")
    options = EngineOptions(
        flush_interval=flags.within("flush-interval", flush_interval, units.seconds, "1ms", "10s"),
        flush_size=flags.within("flush-size", flush_size, units.byte_count, "1", "32Mi"),
        inline_rate=flags.within("inline-rate", inline_rate, units.byte_count, "0", "64Mi"),
    )
    settings = BrokerSettings(
        id=_ordinal(broker_id),
        zone=zone or None,
        host=host,
        advertised_host=advertised_host,
        kafka_port=kafka_port,
        external_port=external_port,
        external_address=external_address,
        http_port=http_port,
        admin_token=os.getenv("LAKESTREAM_ADMIN_TOKEN", "").strip() or None,
        tls_dir=tls_dir,
        authentication=authentication is Authentication.SCRAM,
        external_storage_endpoint=flags.http_url(
            "external-storage-endpoint", external_storage_endpoint
        ),
        registry=_registry(schema_registry_url),
    )

    def role(engine: "Engine") -> AbstractAsyncContextManager[object]:
        from lakestream.kafka.limits import Limits
        from lakestream.kafka.server.pressure import container_limit
        from lakestream.roles.broker import running_broker

        return running_broker(engine, settings, Limits(process_memory=container_limit()))

    process = ProcessSettings(metadata, storage, host, metrics_port, log_format, trusted_cas)
    _run(role, replace(process, options=options))


def compactor(
    metadata: flags.Metadata,
    storage: flags.Storage,
    interval: Annotated[
        str,
        flag("interval", "The usual time between files, and table commits.", metavar="DURATION"),
    ] = units.duration_text(CompactorSettings.interval),
    catalog_secrets: Annotated[
        Path | None,
        flag("catalog-secrets", "Secret connection values, in <catalog>.json.", metavar="FOLDER"),
    ] = None,
    schema_registry_url: RegistryUrl = None,
    host: flags.Host = ProcessSettings.host,
    metrics_port: flags.MetricsPort = ProcessSettings.metrics_port,
    trusted_cas: flags.TrustedCAs = None,
    log_format: flags.LogFormat = _LOG_FORMAT,
) -> None:
    """Turn WAL objects into Parquet and tables.

    \b
    Example:
      lakestream compactor --metadata postgresql://db/lake --storage s3://lake/demo --interval 5s
    """
    settings = CompactorSettings(
        flags.interval_of(interval), catalog_secrets, _registry(schema_registry_url)
    )

    def role(engine: "Engine") -> AbstractAsyncContextManager[object]:
        from lakestream.roles.compactor import running_compactor

        return running_compactor(engine, settings)

    _run(role, ProcessSettings(metadata, storage, host, metrics_port, log_format, trusted_cas))


def mirror(
    metadata: flags.Metadata,
    storage: flags.Storage,
    name: Annotated[
        str | None, flag("mirror", "The StreamMirror to run. Default: all.", metavar="NAME")
    ] = None,
    mirror_secrets: Annotated[
        Path | None,
        flag("mirror-secrets", "Each source's secrets, in <mirror>.json.", metavar="FOLDER"),
    ] = None,
    interval: Annotated[
        str, flag("interval", "The usual time between a partition's files.", metavar="DURATION")
    ] = units.duration_text(MirrorSettings.interval),
    schema_registry_url: RegistryUrl = None,
    host: flags.Host = ProcessSettings.host,
    metrics_port: flags.MetricsPort = ProcessSettings.metrics_port,
    trusted_cas: flags.TrustedCAs = None,
    log_format: flags.LogFormat = _LOG_FORMAT,
) -> None:
    """Copy topics, group offsets and schemas from another Kafka cluster.

    \b
    Example:
      lakestream mirror --metadata postgresql://db/lake --storage s3://lake/demo --mirror old
    """
    settings = MirrorSettings(
        name or None, mirror_secrets, flags.interval_of(interval), _registry(schema_registry_url)
    )

    def role(engine: "Engine") -> AbstractAsyncContextManager[object]:
        from lakestream.roles.mirror import running_mirrors

        return running_mirrors(engine, settings)

    _run(role, ProcessSettings(metadata, storage, host, metrics_port, log_format, trusted_cas))


def gc(
    metadata: flags.Metadata,
    storage: flags.Storage,
    interval: Annotated[
        str, flag("interval", "The time between passes.", metavar="DURATION")
    ] = units.duration_text(GcSettings.interval),
    grace_period: Annotated[
        str, flag("grace-period", "How long an unused object is kept.", metavar="DURATION")
    ] = units.duration_text(GcSettings.grace_period),
    recover: Annotated[
        str | None,
        flag("recover", "First run the recovery that has this name, if due.", metavar="TOKEN"),
    ] = None,
    host: flags.Host = ProcessSettings.host,
    metrics_port: flags.MetricsPort = ProcessSettings.metrics_port,
    trusted_cas: flags.TrustedCAs = None,
    log_format: flags.LogFormat = _LOG_FORMAT,
) -> None:
    """Apply retention, and delete the objects that nothing points to.

    \b
    Example:
      lakestream gc --metadata postgresql://db/lake --storage s3://lake/demo --grace-period 6h
    """
    settings = GcSettings(flags.interval_of(interval), flags.grace_period_of(grace_period))

    def role(engine: "Engine") -> AbstractAsyncContextManager[object]:
        from lakestream.roles.gc import running_gc

        return running_gc(engine, settings)

    process = ProcessSettings(metadata, storage, host, metrics_port, log_format, trusted_cas)
    _run(role, replace(process, recover=recover or None))


def _ordinal(text: str) -> int:
    """Reads a broker id, which may be given as the name of a StatefulSet's pod."""
    match = re.fullmatch(r"(?:.+-)?([0-9]{1,9})", text)
    if not match or int(match[1]) > MAX_BROKER_ID:
        raise InvalidArgument(
            f"--id is {text!r}; it must be a number up to {MAX_BROKER_ID}, or a name ending in -N"
        )
    return int(match[1])


def _registry(url: str | None) -> RegistrySettings | None:
    login = (os.getenv(f"LAKESTREAM_SCHEMA_REGISTRY_{n}") for n in ("USERNAME", "PASSWORD"))
    url = flags.http_url("schema-registry-url", url)
    return RegistrySettings(url, *login) if url else None


def _run(role: "Role", settings: ProcessSettings) -> None:
    """Imports the engine after the allocators are set. `role` imports after the CAs are trusted."""
    tune_allocators()
    from lakestream.roles import process

    # A restarted container may see a new Secret before the operator does.
    expected = os.getenv("LAKESTREAM_METADATA_DIGEST")
    if expected and database_digest(settings.metadata) != expected:
        raise InvalidArgument(
            "the metadata URL names another database than this pod was made for; the operator"
            " replaces every pod, unless it is down or the cluster is suspended"
        )
    if name := os.getenv("LAKESTREAM_OWNER"):
        uid, predecessor = os.getenv("LAKESTREAM_OWNER_UID"), os.getenv("LAKESTREAM_TAKE_OVER_FROM")
        settings = replace(settings, owner=StoresOwner(name, uid, predecessor))
    waits = process.in_pod() or settings.recover is not None
    process.run(replace(settings, awaits_recovery=waits), role)

"""What each role is started with, and the one place for the defaults of its flags.

Times are in seconds, and port 0 picks a free port. The flush defaults are in `EngineOptions`.
The command line and the planner import this module, so it must not load SQLAlchemy or aiohttp.
"""

from dataclasses import dataclass, field
from pathlib import Path

from lakestream.api.owners import StoresOwner
from lakestream.registry.settings import RegistrySettings
from lakestream.storage.options import EngineOptions


@dataclass(frozen=True)
class ProcessSettings:
    """What every role's process needs: the URLs of its stores, its metrics port and its logging."""

    metadata: str = field(repr=False)
    storage: str
    host: str = "127.0.0.1"
    metrics_port: int = 9090
    log_format: str = "text"
    trusted_cas: Path | None = None
    options: EngineOptions = field(default_factory=EngineOptions)
    owner: StoresOwner | None = None  # If set, it waits while another owner's processes run.
    awaits_recovery: bool = False  # On an empty or outdated database it waits, and does not exit.
    recover: str | None = None  # The token of the one recovery that it runs itself.


@dataclass(frozen=True)
class BrokerSettings:
    """A broker's identity, ports and security."""

    id: int = 0
    zone: str | None = None
    host: str = ProcessSettings.host
    advertised_host: str | None = None  # Default: `host`, or the machine's name for 0.0.0.0.
    kafka_port: int = 9092
    external_port: int | None = None
    external_address: str | None = None  # host:port. Default: localhost and the external port.
    http_port: int = 8080
    admin_token: str | None = field(default=None, repr=False)
    tls_dir: Path | None = None
    authentication: bool = False
    external_storage_endpoint: str | None = None
    registry: RegistrySettings | None = None


@dataclass(frozen=True)
class CompactorSettings:
    """How often the compactor runs, and where it finds secrets and schemas."""

    interval: float = 30
    catalog_secrets: Path | None = None
    registry: RegistrySettings | None = None


@dataclass(frozen=True)
class MirrorSettings:
    """Which mirrors a process runs, where it finds their secrets, and how often it writes files."""

    name: str | None = None  # None runs every mirror of the cluster, later ones too.
    secrets: Path | None = None
    interval: float = CompactorSettings.interval
    registry: RegistrySettings | None = None  # The cluster's own, if that is an external one.


@dataclass(frozen=True)
class GcSettings:
    """How often GC runs, and how long it keeps an object that nothing points to."""

    interval: float = 60
    grace_period: float = 3600

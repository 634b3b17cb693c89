"""What each role is started with. Times are in seconds, and port 0 picks a free port."""

from dataclasses import dataclass, field
from pathlib import Path

from lakestream.api.owners import StoresOwner
from lakestream.registry.settings import RegistrySettings
from lakestream.storage.options import EngineOptions


@dataclass(frozen=True)
class ProcessSettings:
    metadata: str = field(repr=False)
    storage: str
    host: str = "127.0.0.1"
    metrics_port: int = 9090
    log_format: str = "text"
    trusted_cas: Path | None = None
    options: EngineOptions = field(default_factory=EngineOptions)
    owner: StoresOwner | None = None  # It does not run beside the processes of another.


@dataclass(frozen=True)
class BrokerSettings:
    id: int = 0
    zone: str | None = None
    host: str = "127.0.0.1"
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
    interval: float = 30
    catalog_secrets: Path | None = None
    registry: RegistrySettings | None = None


@dataclass(frozen=True)
class GcSettings:
    interval: float = 60
    grace_period: float = 3600

"""What the parts of a mirror are handed: the storage services, and the mirror's declaration."""

from dataclasses import dataclass, field
from pathlib import Path

from lakestream.api.mirrors import Mirror
from lakestream.api.streams import Stream
from lakestream.api.units import MIB
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.runtime.budget import Budget
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.cluster.leases import Leases
from lakestream.storage.options import EngineOptions

MAX_BUFFERED_BYTES = 80 * MIB
MAX_FETCHING_BYTES = 32 * MIB


@dataclass
class Services:
    """Shared by all the mirrors of a process."""

    cluster_id: str
    metadata: MetadataStore
    objects: ObjectStore
    clock: DatabaseClock
    catalog: CatalogCache
    leases: Leases
    options: EngineOptions
    secrets: Path | None
    interval: float
    external_registry: str  # The URL of the cluster's registry, unless that is the built-in one.
    buffered: Budget = field(default_factory=lambda: Budget(MAX_BUFFERED_BYTES))
    fetching: Budget = field(default_factory=lambda: Budget(MAX_FETCHING_BYTES))

    def period(self, longest: float) -> float:
        """The time between two looks at something. A short interval asks for a prompt mirror."""
        return min(longest, max(self.interval, longest / 10))

    def latest(self, mirror: Mirror) -> Mirror:
        return self.catalog.current.mirrors.get(mirror.name, mirror)

    def copying(self, mirror: Mirror) -> dict[str, Stream]:
        """The streams that the mirror is filling, by topic."""
        return {
            topic: stream
            for topic, stream in self.catalog.current.topics.items()
            if stream.origin and stream.origin.copying and stream.origin.mirror == mirror.name
        }

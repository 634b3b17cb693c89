"""Namespaces, streams and the cluster's live settings, as the catalog keeps them."""

from enum import IntEnum, StrEnum

from lakestream.api.policy import MaterializationPolicy, RecordTransform
from lakestream.api.users import Operation
from lakestream.api.values import Value

LOGICAL_NAME = "lakestream.source.logical.name"
TOPIC_NAME = "lakestream.kafka.topic.name"


class SchemaType(StrEnum):
    """How a stream's values are decoded. REGISTRY goes by the schema id in each value."""

    REGISTRY = "REGISTRY"
    NONE = "NONE"
    JSON = "JSON"
    AVRO = "AVRO"
    JSON_SCHEMA = "JSON_SCHEMA"
    PROTOBUF = "PROTOBUF"


# Those that need no definition, and so can be a baseline's `defaultSchemaType`.
DEFAULT_SCHEMA_TYPES = (SchemaType.REGISTRY, SchemaType.NONE, SchemaType.JSON)


class Framing(StrEnum):
    """Whether each value starts with Confluent's magic byte and schema id."""

    CONFLUENT = "Confluent"
    NONE = "None"


class StreamSchema(Value, frozen=True):
    """What a Stream declares about the schema of its values."""

    type: SchemaType = SchemaType.REGISTRY
    definition: str | None = None
    framing: Framing = Framing.CONFLUENT
    retroactive: bool = False  # It also reads what was appended under earlier definitions.


class Owner(Value, frozen=True):
    """The Stream resource that declares one stream, and the settings that it has declared."""

    name: str
    uid: str = ""
    config_keys: tuple[str, ...] = ()
    property_keys: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()  # Which of the stream's `schema` and `grants` it has declared.
    policy: str = ""  # The resource that has set the stream's policy. It can outlast `name`.


class PolicyLevel(IntEnum):
    """Where a policy is declared. A higher level overrides a lower one."""

    CLUSTER = 0
    NAMESPACE = 1
    STREAM = 2


class FormerSchema(Value, frozen=True):
    """How values were written up to an edit of the schema, where they do not say so themselves."""

    schema: StreamSchema
    ends: tuple[int, ...]  # Of each partition, at the time of the edit.


class TableHold(Value, frozen=True):
    """Keeps the records that a table lacks while the table's policy is absent."""

    table: str
    level: PolicyLevel  # Of the absent policy.
    offsets: tuple[int, ...]  # For each partition, the first that the table lacks.
    until_ms: int
    policy_name: str = ""  # Of the absent policy, if that was an additional one.


class Confinement(Value, frozen=True):
    """Where a policy that is gone kept a stream's table. No lower level may put it elsewhere."""

    level: PolicyLevel
    place: str = ""  # As `Resolution.place` gives it; empty for a stream that had no table.


class KeptTransform(Value, frozen=True):
    """The transform of a policy that is gone: see `api.kept_transforms`."""

    level: PolicyLevel
    transform: RecordTransform


class DeferredConfig(Value, frozen=True):
    """Topic configs as they were before an edit that deletes more, and how long they still hold."""

    former: dict[str, str]
    until_ms: int


class Origin(Value, frozen=True):
    """The mirror that has filled a stream, and the source's topic that it has read."""

    mirror: str
    cluster_id: str = ""
    topic_id: str = ""  # Empty for a source that has no topic ids.
    copying: bool = True  # While it is, the stream takes no writes and no partitions.
    promoted: bool = False  # For good. Without either, the mirror has only let the topic go.
    config: dict[str, str] = {}  # The source's, as last copied. A value that differs is local.
    ends: tuple[int, ...] = ()  # Of each partition, when the copying ended.
    ages_by_append: bool = (
        False  # The source's retention ignores timestamps, as this engine's does.
    )


class Stream(Value, frozen=True):
    """A set of partitions with its configs, schema and policy. Kafka clients see it as a topic."""

    namespace: str
    name: str
    id: str = ""  # Its incarnation and Kafka topic id: 16 bytes in URL-safe base64.
    topic: str | None = None
    log_ids: tuple[int, ...] = ()  # In partition order.
    config: dict[str, str] = {}  # Topic configs; only those that are set.
    schema: StreamSchema = StreamSchema()
    properties: dict[str, str] = {}
    source_revision: int = -1
    policy: MaterializationPolicy | None = None
    additional: dict[str, MaterializationPolicy] = {}  # By resource name. See `api.tables`.
    grants: dict[str, tuple[Operation, ...]] = {}  # By namespace.
    owner: Owner | None = None
    version: int = 0  # The catalog version of its last change.
    # The engine sets the rest by itself; most are explained in `api.safeguards`.
    former_schemas: tuple[FormerSchema, ...] = ()  # Oldest first.
    holds: tuple[TableHold, ...] = ()
    confinement: Confinement | None = None
    deferred: DeferredConfig | None = None
    kept_transforms: tuple[KeptTransform, ...] = ()
    internal_to: str = ""  # The program whose own state this topic is, once that is known.
    redrives: int = 0  # How often its dead letters were asked to be tried again.
    additional_redrives: dict[str, int] = {}  # The same for each additional table, by its key.
    origin: Origin | None = None

    @property
    def is_mirroring(self) -> bool:
        return self.origin is not None and self.origin.copying

    @property
    def expires_with_source(self) -> bool:
        """Whether its records go when the source's do, since it has no retention of its own."""
        if self.origin is None or not self.origin.copying:
            return False
        declared = self.owner.config_keys if self.owner else ()
        return not any(
            name in declared or self.config.get(name) not in (None, self.origin.config.get(name))
            for name in ("retention.ms", "retention.bytes", "cleanup.policy")
        )

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def logical_name(self) -> str:
        names = (self.properties.get(key, "") for key in (LOGICAL_NAME, TOPIC_NAME))
        return next((name for name in names if name.strip()), self.name)


class DroppedStream(Value, frozen=True):
    """The tombstone that keeps a dropped stream's name from being used again."""

    full_name: str
    log_ids: tuple[int, ...] = ()  # The logs that were kept, until a drop purges them.


class Namespace(Value, frozen=True):
    """A tenant's group of streams, and the baseline policy that they inherit."""

    name: str
    properties: dict[str, str] = {}
    materialization: MaterializationPolicy | None = None
    policy_owner: str = ""  # The resource that has set `materialization`.


class ClusterSettings(Value, frozen=True):
    """The settings that all roles read from the catalog, and that change without a restart."""

    namespace: str = "default"  # Owns what clients create without authentication.
    auto_create_topics: bool = False
    default_partitions: int = 1
    gc_paused: bool = False
    materialization: MaterializationPolicy | None = None
    declared_catalogs: tuple[str, ...] = ()  # Table catalogs that resources have declared.
    grace_period_ms: int = 3_600_000  # The grace period that GC was last started with.

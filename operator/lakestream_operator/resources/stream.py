"""The Stream resource, which declares a Kafka topic."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt

from lakestream.api.topics import MAX_PARTITIONS
from lakestream.api.units import MIB
from lakestream_operator.resources import base
from lakestream_operator.resources.base import Column, Model, Resource, Rule, Status

Partitions = Annotated[StrictInt, Field(ge=1, le=MAX_PARTITIONS)]
Operations = Annotated[
    tuple[Literal["Read", "Write", "Create", "Delete", "Describe", "Alter"], ...],
    Field(min_length=1, max_length=6),
]


class Retention(Model):
    """When a stream's old records are deleted."""

    time: base.DurationLimit | None = None
    """How long records are kept, or `unlimited`. Default: 7d."""
    size: base.SizeLimit | None = None
    """How much of each partition is kept, or `unlimited` (the default)."""


class Grant(Model):
    """Access to a stream for another namespace."""

    namespace: base.NamespaceName
    """The namespace whose StreamUsers may ask for access."""
    operations: Operations
    """The most that they may ask for."""


_DEFINED = ("AVRO", "JSON_SCHEMA", "PROTOBUF")
_IS_DEFINED = f"(has(self.type) && self.type in {list(_DEFINED)})"


class Schema(Model):
    """How a stream's values are decoded."""

    type: Literal["REGISTRY", "NONE", "JSON", "AVRO", "JSON_SCHEMA", "PROTOBUF"] = "REGISTRY"
    """REGISTRY (default): a value in Confluent framing is decoded by its id, and a stream with no
    subject gives one binary column, `payload`. NONE: always `payload`. JSON: plain JSON, columns
    inferred. AVRO, JSON_SCHEMA, PROTOBUF: given by `definition`."""
    definition: Annotated[str, Field(min_length=1, max_length=MIB)] | None = None
    """The schema's text. It is registered under `<topic>-value`."""
    framing: Literal["Confluent", "None"] | None = None
    """Confluent (default), or None for bare values that are read with `definition`."""
    retroactive: StrictBool | None = None
    """Corrects a wrong `definition`: bare values that were appended under earlier ones are read
    with this one too. Remove it with the next edit of the definition. Default: false."""

    rules = (
        Rule(
            "definition",
            "AVRO, JSON_SCHEMA and PROTOBUF need a definition, and other types take none",
            f"has(self.definition) == {_IS_DEFINED}",
            lambda self: (self.definition is not None) == (self.type in _DEFINED),
        ),
        Rule(
            "framing",
            "framing is for the types AVRO, JSON_SCHEMA and PROTOBUF",
            f"!has(self.framing) || {_IS_DEFINED}",
            lambda self: self.framing is None or self.type in _DEFINED,
        ),
    )


class StreamSpec(Model):
    """What is wanted of a stream."""

    cluster_ref: base.ClusterRef
    """The cluster. Immutable."""
    topic_name: base.TopicName | None = None
    """The Kafka topic, unique in the cluster. Default: `metadata.name`. Immutable."""
    partitions: Partitions | None = None
    """May only grow. Default: 1, or what an adopted topic has."""
    profile: Literal["Auto", "Standard", "LowLatency"] | None = None
    """Auto acknowledges small appends from the metadata store, and sends bulk to the object
    store. LowLatency uses the metadata store for all small appends, and Standard for none.
    Default: Auto."""
    retention: Retention | None = None
    """When old records go. A table that is behind holds them back."""
    config: dict[str, base.Scalar] = {}
    """Kafka topic configs: strings, numbers or booleans. Only the keys named here are managed,
    and removing one restores its default."""
    grants: tuple[Grant, ...] | None = None
    """Opens this stream to other namespaces."""
    properties: dict[str, str] = {}
    """Free-form values, for `${stream.property.<key>}` in table names."""
    value_schema: Annotated[Schema | None, Field(alias="schema")] = None
    """How record values become columns."""
    deletion_policy: Literal["Retain", "Delete"] = "Retain"
    """Retain (default) keeps the topic when this resource is deleted. Delete erases its data,
    though never its table."""
    suspend: StrictBool = False
    """The operator leaves this resource alone; data keeps flowing."""

    rules = (
        base.CLUSTER_REF_IS_IMMUTABLE,
        Rule(
            "topicName",
            "topicName cannot change; create another resource instead",
            "has(self.topicName) ? has(oldSelf.topicName) && self.topicName == oldSelf.topicName"
            " : !has(oldSelf.topicName)",
        ),
        Rule(
            "partitions",
            "partitions may only grow",
            "!has(self.partitions) || !has(oldSelf.partitions)"
            " || self.partitions >= oldSelf.partitions",
        ),
    )


class Frontiers(Model):
    """How far a stream's records have come."""

    appended: int = 0
    """Offsets acknowledged to producers, summed over partitions."""
    compacted: int = 0
    """Those in compacted objects."""
    materialized: int | None = None
    """Those in the main table."""


class Materialization(Model):
    """The state of a stream's table."""

    state: str = ""
    """PENDING, RUNNING, DEGRADED, SUSPENDED or PAUSED."""
    table: str = ""
    """`<catalog>.<namespace>.<name>`."""
    lag_seconds: int = 0
    """How long the table has lacked a record, beyond its `commit.interval`."""
    dead_letters: int = 0
    """The records that could not become rows, less those that a redrive has passed."""
    rescued: int = 0
    """The values that went to the column `__rescued`. Floored times and empty arrays or objects
    do not count."""
    filtered: int = 0
    """The records that did not pass the policy's `transform.filter`."""
    transform_offsets: tuple[int, ...] | None = None
    """For each partition, the offset from which the present transform has applied."""
    last_commit_time: str | None = None
    """When the table last advanced."""
    message: str = ""
    """When stopped: the partition, the offset and the cause."""


class AdditionalTable(Materialization):
    """The state of one of a stream's additional tables."""

    policy: str = ""
    """Its MaterializationPolicy."""
    materialized: int = 0
    """The offsets that it has come to, summed over partitions."""


class StreamStatus(Status):
    """What the operator found of a stream."""

    topic_name: str | None = None
    """The Kafka topic."""
    topic_id: str | None = None
    """Its Kafka topic id."""
    partitions: int | None = None
    """The partitions that it has."""
    records: Frontiers | None = None
    """How far records have come."""
    materialization: Materialization | None = None
    """The stream's main table; absent when it has none."""
    additional_tables: tuple[AdditionalTable, ...] | None = None
    """The tables of its policies that have `additional: true`."""
    mirror: str | None = None
    """The StreamMirror that fills the topic, which takes no writes until it is promoted."""


class Stream(Resource):
    """A Kafka topic, which a MaterializationPolicy can also make a table."""

    kind = "Stream"
    plural = "streams"
    short_name = "lss"
    status_model = StreamStatus
    columns = (
        Column("Cluster", ".spec.clusterRef.name"),
        Column("Topic", ".status.topicName", wide=True),
        Column("Partitions", ".status.partitions", "integer"),
        Column("Records", ".status.records.appended", "integer"),
        Column("Table", ".status.materialization.table"),
        Column("State", ".status.materialization.state"),
        Column("Lag", ".status.materialization.lagSeconds", "integer"),
        Column("Dead", ".status.materialization.deadLetters", "integer"),
        Column("Rescued", ".status.materialization.rescued", "integer"),
    )

    spec: StreamSpec

    @property
    def topic(self) -> str:
        return self.spec.topic_name or self.metadata.name

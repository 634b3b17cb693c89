"""The StreamMirror resource, which copies topics, group offsets and schemas from another Kafka."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, StrictBool

from lakestream.api.mirrors import MAX_MIRROR_PATTERNS
from lakestream_operator.resources import base
from lakestream_operator.resources.base import Column, Model, Resource, Rule, Status
from lakestream_operator.resources.cluster import Pod

MAX_LISTED_TOPICS = 100

_TopicPatterns = Annotated[
    tuple[Annotated[str, Field(max_length=249, pattern=r"^[a-zA-Z0-9._*-]+$")], ...],
    Field(max_length=MAX_MIRROR_PATTERNS),
]
_GroupPatterns = Annotated[tuple[base.Text, ...], Field(max_length=MAX_MIRROR_PATTERNS)]


class MirroredTopics(Model):
    """The source's topics that are copied, those made later included."""

    include: _TopicPatterns = ("*",)
    """Patterns in which `*` matches any run of characters. Default: all. An internal topic, such
    as `_schemas`, counts only for a pattern that starts with `_`."""
    exclude: _TopicPatterns = ()
    """These topics are not copied, even if `include` matches them."""


class MirroredGroups(Model):
    """The source's consumer groups whose offsets are copied."""

    include: _GroupPatterns = ("*",)
    """Patterns in which `*` matches any run of characters. Default: all. `[]` copies none."""
    exclude: _GroupPatterns = ()
    """These groups are not copied, even if `include` matches them."""


class Sasl(Model):
    """The mirror's login at its source."""

    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
    """The SASL mechanism."""
    credentials_secret_ref: base.LocalRef
    """A Secret with the keys `username` and `password`. A StreamUser's fits."""
    username: base.Text | None = None
    """Stands in for the Secret's `username`, which a Strimzi user's Secret lacks."""


class Endpoint(Model):
    """A server that the mirror may reach over TLS."""

    ca_secret_ref: base.KeyRef | None = None
    """The PEM certificates to trust for it, and no others. Default: the system's and the cluster's
    `trustedCAs`."""
    client_certificate_secret_ref: base.LocalRef | None = None
    """For mutual TLS: a Secret with `tls.crt` and `tls.key`, or Strimzi's `user.crt` and
    `user.key`."""

    @property
    def has_certificates(self) -> bool:
        return bool(self.ca_secret_ref or self.client_certificate_secret_ref)


_NO_CERTIFICATES = "!has(self.caSecretRef) && !has(self.clientCertificateSecretRef)"


class SourceRegistry(Endpoint):
    """The source's schema registry."""

    url: base.Url
    """A Confluent-compatible registry."""
    credentials_secret_ref: base.LocalRef | None = None
    """A Secret with the keys `username` and `password`."""

    rules = (
        Rule(
            "url",
            "caSecretRef and clientCertificateSecretRef need an https:// url",
            f"{_NO_CERTIFICATES} || self.url.startsWith('https:')",
            lambda self: not self.has_certificates or self.url.startswith("https:"),
        ),
    )


class Source(Endpoint):
    """The Kafka cluster that a mirror reads. It is never written to."""

    bootstrap_servers: Annotated[str, Field(min_length=1, max_length=4096)]
    """`host:port`, or several with commas."""
    tls: StrictBool = False
    """Connect with TLS, and verify the brokers' names. Default: false."""
    sasl: Sasl | None = None
    """The login. Absent: none."""
    schema_registry: SourceRegistry | None = None
    """Its schemas are copied with their ids, unless this cluster uses an external registry."""

    rules = (
        Rule(
            "tls",
            "caSecretRef and clientCertificateSecretRef need tls: true",
            f"{_NO_CERTIFICATES} || has(self.tls) && self.tls",
            lambda self: not self.has_certificates or self.tls,
        ),
    )


class MirrorPods(Model):
    """The part of a mirror's spec that decides its pods."""

    replicas: base.Count = 1
    """The pods, which share the partitions; 0 pauses the mirror. Default: 1, which is all that an
    embedded cluster takes."""
    pod: Pod = Pod()
    """Settings of the pods, on top of the cluster's `compactor.pod` without its `resources` and
    `topologySpreadConstraints`. Not for an embedded cluster."""


class _Copying(Model):
    cluster_ref: base.ClusterRef
    """The cluster, which must be in this namespace. Immutable."""
    source: Source
    """The Kafka cluster to copy from."""
    topics: MirroredTopics = MirroredTopics()
    """The topics to copy. Default: all."""
    groups: MirroredGroups = MirroredGroups()
    """The groups whose offsets to copy. Default: all."""
    target_namespace: base.NamespaceName | None = None
    """Owns the topics and groups. Default: this resource's namespace. Immutable."""
    promote: _TopicPatterns = ()
    """The topics, or patterns, to cut over. Each takes writes once the source has stopped growing
    and all is copied, and is never mirrored again."""


class MirrorSpec(MirrorPods, _Copying):
    """What is wanted of a mirror."""

    suspend: StrictBool = False
    """The operator leaves this resource alone; data keeps flowing."""

    rules = (
        base.CLUSTER_REF_IS_IMMUTABLE,
        Rule(
            "targetNamespace",
            "targetNamespace cannot change; create another resource instead",
            "has(self.targetNamespace) ? has(oldSelf.targetNamespace)"
            " && self.targetNamespace == oldSelf.targetNamespace : !has(oldSelf.targetNamespace)",
        ),
    )


class TopicCounts(Model):
    """How many of a mirror's topics are in each state."""

    total: int = 0
    """All that match."""
    promoting: int = 0
    """Those whose promotion waits."""
    promoted: int = 0
    """Those that take writes."""
    failing: int = 0
    """Those in the state Conflict or Failed."""


class MirroredTopic(Model):
    """How one topic of a mirror is doing. Offsets are summed over its partitions."""

    name: str = ""
    """The Kafka topic."""
    state: str = ""
    """Pending, Mirroring, Promoting, Promoted, Conflict or Failed."""
    lag: int = 0
    """Offsets that the source has and the copy lacks."""
    lag_seconds: int = 0
    """How long the copy has lacked the oldest of those."""
    missed: int | None = None
    """Offsets that the source deleted before they were copied."""
    grown_after_promotion: int | None = None
    """Offsets that the source has gained since the promotion. They are not copied."""
    message: str | None = None
    """What a promotion waits for, or why the topic is not being copied."""


class MirrorStatus(Status):
    """What the operator found of a mirror."""

    source_cluster_id: str | None = None
    """The Kafka cluster id of the source."""
    topic_counts: TopicCounts | None = None
    """Counts of all its topics."""
    lag: int | None = None
    """Offsets that are yet to be copied, over all topics."""
    lag_seconds: int | None = None
    """The longest lag of any topic."""
    groups: int | None = None
    """The groups whose offsets it keeps up to date."""
    schemas: int | None = None
    """The schema versions that it has copied."""
    topics: tuple[MirroredTopic, ...] = ()
    """Up to 100 topics: those with problems, then those that wait for promotion, then those
    furthest behind. `lakestream status -o json` has all."""


class StreamMirror(Resource):
    """A copy of another Kafka's topics at the same offsets. Deleting it keeps the data."""

    kind = "StreamMirror"
    plural = "streammirrors"
    short_name = "lsm"
    status_model = MirrorStatus
    columns = (
        Column("Cluster", ".spec.clusterRef.name"),
        Column("Source", ".spec.source.bootstrapServers", wide=True),
        Column("Topics", ".status.topicCounts.total", "integer"),
        Column("Promoted", ".status.topicCounts.promoted", "integer"),
        Column("Lag", ".status.lag", "integer"),
    )
    rules = (
        Rule(
            "metadata.name",
            "a mirror's name has no dots and at most 63 characters, since it labels pods",
            "self.metadata.name.matches('^[^.]{1,63}$')",
            lambda self: bool(re.fullmatch("[^.]{1,63}", self.metadata.name)),
        ),
    )

    spec: MirrorSpec

    def secret_keys(self) -> Iterator[tuple[str, str]]:
        source = self.spec.source
        logins = [
            part.credentials_secret_ref for part in (source.sasl, source.schema_registry) if part
        ]
        ends = [end for end in (source, source.schema_registry) if end]
        certificates = [r for e in ends for r in (e.ca_secret_ref, e.client_certificate_secret_ref)]
        yield from ((self.metadata.namespace, ref.name) for ref in (*logins, *certificates) if ref)

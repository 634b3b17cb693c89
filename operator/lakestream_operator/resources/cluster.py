"""The LakestreamCluster resource, which runs brokers, compactors and GC over a pair of stores."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt

from lakestream.api import units
from lakestream.roles.recovery_state import TOKEN_PATTERN
from lakestream_operator.resources import base
from lakestream_operator.resources.base import Column, Model, Resource, Rule, Status, Text
from lakestream_operator.resources.policy import Baseline
from lakestream_operator.resources.stream import Partitions

DEFAULT_BROKERS = 2
# A StatefulSet's name plus its revision hash must fit a label value.
MAX_NAME_LENGTH = 40


class Embedded(Model):
    """The volume of a cluster that runs as one pod."""

    size: base.Size = "10Gi"
    """The size of the volume. Default: 10Gi."""
    storage_class_name: base.Name | None = None
    """The volume's StorageClass. Default: the Kubernetes cluster's."""


def _only_for_s3(field: str) -> Rule:
    return Rule(
        field,
        f"{field} is only for an s3:// url",
        f"!has(self.{field}) || self.url.startsWith('s3:')",
        lambda self: not self.has(field) or self.url.startswith("s3:"),
    )


class ObjectStore(Model):
    """The bucket that holds a cluster's records."""

    url: Annotated[str, Field(max_length=1024, pattern=r"^(s3|gs|az)://[^\s/@?#]+(/[^\s?#]*)?$")]
    """The bucket and prefix: `s3://`, `gs://` or `az://`. It can be corrected until the cluster
    holds data."""
    endpoint: base.Url | None = None
    """The store's address. Default: the provider's own."""
    external_endpoint: base.Url | None = None
    """For `s3://`, the address that Iceberg REST tells its readers. Default: `endpoint`."""
    region: Text | None = None
    """For `s3://`, the bucket's region."""
    credentials_secret_ref: base.LocalRef | None = None
    """A Secret whose keys become environment variables. Absent: the pod's identity."""

    rules = (_only_for_s3("externalEndpoint"), _only_for_s3("region"))


class MetadataStore(Model):
    """The PostgreSQL database that holds a cluster's metadata."""

    url_secret_ref: base.KeyRef
    """The Secret key that holds a `postgresql://` URL. A CloudNativePG Secret fits as it is."""


class TrustedCa(Model):
    """Certificate authorities that the pods trust."""

    secret_key_ref: base.KeyRef | None = None
    """PEM certificates in a Secret."""
    config_map_key_ref: base.KeyRef | None = None
    """PEM certificates in a ConfigMap."""

    rules = (base.exactly_one_of("secretKeyRef", "configMapKeyRef"),)


class Pod(Model):
    """The settings of one role's pods."""

    resources: base.Opaque | None = None
    """The container's requests and limits. Default: modest requests."""
    node_selector: dict[str, str] = {}
    """As in a Pod."""
    tolerations: tuple[base.Opaque, ...] = ()
    """As in a Pod."""
    affinity: base.Opaque | None = None
    """As in a Pod."""
    topology_spread_constraints: tuple[base.Opaque, ...] = ()
    """As in a Pod. Default: spread over zones."""
    priority_class_name: str = ""
    """As in a Pod."""
    security_context: base.Opaque | None = None
    """As in a Pod; it replaces the default whole. Default: user, group and fsGroup 65532, with the
    runtime's seccomp profile. On OpenShift, give `{}`."""
    labels: dict[str, str] = {}
    """More labels for the pods."""
    annotations: dict[str, str] = {}
    """More annotations for the pods."""
    env: tuple[base.Opaque, ...] = ()
    """More environment variables, as in a container."""
    volumes: tuple[base.Opaque, ...] = ()
    """More volumes, as in a Pod."""
    volume_mounts: tuple[base.Opaque, ...] = ()
    """More mounts, as in a container."""


class Broker(Model):
    """The brokers, which serve Kafka and HTTP."""

    replicas: base.Count = DEFAULT_BROKERS
    """The number of brokers, also set through `/scale`. Default: 2. An embedded cluster runs one
    pod, or none at 0."""
    flush_interval: base.Duration | None = None
    """The longest a record for the object store waits for its upload to start. Default: 200ms; at
    most 10s."""
    flush_size: base.Size | None = None
    """The buffered size that is written at once, without waiting. Default: 4Mi; at most 32Mi."""
    inline_rate: base.Size | None = None
    """The bytes a second that one broker may put through the metadata store, for streams of the
    Auto and LowLatency profiles. The rest goes to the object store, and with 0 all of it does.
    Default: 8Mi; at most 64Mi."""
    pod: Pod = Pod()
    """Settings of the broker pods, and of an embedded cluster's pod."""

    rules = (
        Rule(
            "flushInterval",
            "flushInterval must be from 1ms to 10s",
            "!has(self.flushInterval) || !self.flushInterval.contains('d')"
            " && duration(self.flushInterval) >= duration('1ms')"
            " && duration(self.flushInterval) <= duration('10s')",
            lambda self: 1 <= units.milliseconds(self.flush_interval or "1s") <= 10_000,
        ),
        Rule(
            "flushSize",
            "flushSize must be from 1 to 32Mi",
            "!has(self.flushSize) || quantity(string(self.flushSize)).isGreaterThan(quantity('0'))"
            " && quantity(string(self.flushSize)).compareTo(quantity('32Mi')) <= 0",
            lambda self: 1 <= units.byte_count(self.flush_size or 1) <= 32 * units.MIB,
        ),
        Rule(
            "inlineRate",
            "inlineRate must be at most 64Mi",
            "!has(self.inlineRate)"
            " || quantity(string(self.inlineRate)).compareTo(quantity('64Mi')) <= 0",
            lambda self: units.byte_count(self.inline_rate or 0) <= 64 * units.MIB,
        ),
    )


class Compactor(Model):
    """The compactors, which write Parquet files and tables."""

    replicas: base.Count = 1
    """The number of compactors. Absent: 1, or what an autoscaler of their Deployment sets."""
    interval: base.Duration | None = None
    """How often a partition gets a Parquet file, and the default `commit.interval`. With over 32
    active partitions, small ones may wait longer, up to 15m. Default: 30s."""
    pod: Pod = Pod()
    """Settings of the compactor pods."""

    rules = (base.INTERVAL_IS_NOT_ZERO,)


class Gc(Model):
    """The pod that applies retention and deletes unused objects."""

    interval: base.Duration | None = None
    """The time between passes. Default: 1m."""
    grace_period: base.Duration | None = None
    """How long an unreferenced object is kept. Default: 1h."""
    paused: StrictBool = False
    """Stops retention and the deletion of objects."""
    pod: Pod = Pod()
    """Settings of the GC pod."""

    rules = (base.INTERVAL_IS_NOT_ZERO,)


class ServiceAccount(Model):
    """The identity of a cluster's pods."""

    name: Annotated[str, Field(max_length=253)] = ""
    """An existing ServiceAccount for the pods. Default: the operator creates one."""
    annotations: dict[str, str] = {}
    """For the ServiceAccount that the operator creates: IRSA or Workload Identity. A change
    replaces the pods."""

    rules = (
        Rule(
            "annotations",
            "a ServiceAccount given by name is used as it is; annotate it yourself, or omit name",
            "!has(self.name) || self.name == ''"
            " || !has(self.annotations) || size(self.annotations) == 0",
            lambda self: not (self.name and self.annotations),
        ),
    )


class Kafka(Model):
    """The defaults for topics that are made through Kafka."""

    auto_create_topics: StrictBool = False
    """Create a topic when a client first asks for it. Default: false."""
    default_partitions: Partitions = 1
    """The partitions of a topic created through Kafka without a count. Default: 1."""


class External(Model):
    """The listener for clients outside Kubernetes."""

    advertised_address: Annotated[str, Field(max_length=300, pattern=rf"^[^\s/]+:{base.PORT}$")] = (
        "localhost:9094"
    )
    """The one `host:port` behind which every broker answers. A NodePort needs it. Default: a
    LoadBalancer's own address, else `localhost:9094`, which makes `kubectl port-forward` work."""
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """Default: ClusterIP. The others need TLS and authentication, or `allowInsecure`."""
    node_port: Annotated[StrictInt, Field(ge=1, le=65535)] | None = None
    """The port on every node, for NodePort and LoadBalancer. Default: Kubernetes picks one."""
    annotations: dict[str, str] = {}
    """Annotations for the Service."""
    allow_insecure: StrictBool = False
    """Expose the cluster without TLS and authentication."""

    rules = (
        Rule(
            "nodePort",
            "nodePort needs serviceType NodePort or LoadBalancer",
            "!has(self.nodePort) || has(self.serviceType) && self.serviceType != 'ClusterIP'",
            lambda self: self.node_port is None or self.service_type != "ClusterIP",
        ),
    )


class Tls(Model):
    """The brokers' certificate."""

    secret_name: base.Name | None = None
    """A Secret with `tls.crt`, `tls.key` and `ca.crt`; cert-manager's fits. Absent: the operator
    issues and renews the certificate."""


class Security(Model):
    """Encryption, logins and network access."""

    tls: Tls | None = None
    """TLS on ports 9092, 9094 and 8080."""
    authentication: Literal["NONE", "SCRAM-SHA-512"] = "NONE"
    """Default: NONE. SCRAM-SHA-512 also turns on ACLs, for Kafka, `/registry` and `/iceberg`."""


class PodMonitor(Model):
    """The PodMonitor through which Prometheus scrapes a cluster."""

    enabled: StrictBool = False
    """Create a PodMonitor. Needs the Prometheus operator's CRDs."""
    labels: dict[str, str] = {}
    """Labels by which Prometheus selects it."""


class Monitoring(Model):
    """How a cluster is monitored."""

    pod_monitor: PodMonitor = PodMonitor()
    """Scraping by the Prometheus operator."""


class SchemaRegistry(Model):
    """An external schema registry."""

    url: base.Url
    """A Confluent-compatible registry."""
    credentials_secret_ref: base.LocalRef | None = None
    """A Secret with the keys `username` and `password`."""


ClusterName = Annotated[str, Field(max_length=127, pattern=rf"^{base.LABEL}/{base.LABEL}$")]
AllowedNamespace = Annotated[str, Field(max_length=63, pattern=rf"^(\*|{base.LABEL})$")]


def _shares_the_brokers_pod(role: str) -> Rule:
    of_a_container = ("resources", "env", "volumes", "volume_mounts")
    of_a_pod = {name: f.alias for name, f in Pod.model_fields.items() if name not in of_a_container}
    paths = (f"self.{role}.pod.{field}" for field in of_a_pod.values())
    unset = " && ".join(f"(!has({path}) || size(dyn({path})) == 0)" for path in paths)
    return Rule(
        f"{role}.pod",
        f"an embedded cluster is one pod: {role}.pod takes only resources, env, volumes and"
        " volumeMounts; set the rest under broker.pod",
        f"has(self.objectStore) || !has(self.{role}) || !has(self.{role}.pod) || {unset}",
        lambda self: (
            self.object_store is not None
            or not any(getattr(getattr(self, role).pod, name) for name in of_a_pod)
        ),
    )


class ClusterSpec(Model):
    """What is wanted of a cluster."""

    embedded: Embedded | None = None
    """The volume of an embedded cluster: one pod, used when no stores are given."""
    object_store: ObjectStore | None = None
    """The bucket. Together with `metadataStore`, it gives each role its own pods."""
    metadata_store: MetadataStore | None = None
    """The PostgreSQL database."""
    take_over_from: ClusterName | None = None
    """The `namespace/name` of the LakestreamCluster that had these stores. This one takes them once
    no pod of that one has run for 30 s, and then withdraws the users and policies that it lacks."""
    recover: Annotated[str, Field(max_length=32, pattern=TOKEN_PATTERN)] | None = None
    """Rebuilds an empty or outdated database from the bucket. It takes the token that the Ready
    condition gives, which names one recovery and starts no later one."""
    trusted_cas: Annotated[tuple[TrustedCa, ...], Field(max_length=64, alias="trustedCAs")] = ()
    """Certificates to trust, beside the system's, for every outgoing TLS connection."""
    image: Text | None = None
    """The pods' image. Default: the operator's own, so pods follow its upgrades."""
    broker: Broker = Broker()
    """The brokers, which serve Kafka, the schema registry and Iceberg REST."""
    compactor: Compactor = Compactor()
    """The compactors, which write compacted objects and tables."""
    gc: Gc = Gc()
    """The garbage collector, which deletes objects that nothing refers to."""
    service_account: ServiceAccount = ServiceAccount()
    """The pods' identity."""
    image_pull_secrets: tuple[base.LocalRef, ...] = ()
    """As in a Pod."""
    kafka: Kafka = Kafka()
    """Defaults for topics made through Kafka."""
    external: External = External()
    """The listener on port 9094, for clients outside Kubernetes."""
    security: Security = Security()
    """TLS and authentication. Both are off by default."""
    monitoring: Monitoring = Monitoring()
    """Metrics collection."""
    schema_registry: SchemaRegistry | None = None
    """An external schema registry. Absent: the built-in one."""
    allowed_namespaces: tuple[AllowedNamespace, ...] = ()
    """The other namespaces whose resources may refer to this cluster; `*` for all."""
    default_materialization: Baseline | None = None
    """Stands in, whole, where a namespace has no baseline MaterializationPolicy. It has a
    baseline's fields and rules, without `clusterRef`, `enabled` and `suspend`."""
    suspend: StrictBool = False
    """The operator leaves this resource alone; data keeps flowing."""

    rules = (
        Rule(
            "",
            "objectStore and metadataStore go together: give both, or neither for an embedded"
            " cluster",
            "has(self.objectStore) == has(self.metadataStore)",
            lambda self: (self.object_store is None) == (self.metadata_store is None),
        ),
        Rule(
            "embedded",
            "embedded cannot be combined with objectStore and metadataStore",
            "!has(self.embedded) || !has(self.objectStore)",
            lambda self: self.embedded is None or self.object_store is None,
        ),
        Rule(
            "",
            "a cluster cannot change between embedded and external stores; create another one",
            "has(self.objectStore) == has(oldSelf.objectStore)",
        ),
        Rule(
            "takeOverFrom",
            "takeOverFrom needs objectStore and metadataStore; an embedded cluster adopts only the"
            " volume of its own name",
            "!has(self.takeOverFrom) || has(self.objectStore)",
            lambda self: self.take_over_from is None or self.object_store is not None,
        ),
        # /scale needs a stored count, so an embedded cluster carries the default one too.
        Rule(
            "broker.replicas",
            "an embedded cluster is one pod; to scale, use objectStore and metadataStore",
            f"has(self.objectStore) || self.broker.replicas <= {DEFAULT_BROKERS}",
            lambda self: self.object_store is not None or self.broker.replicas <= DEFAULT_BROKERS,
        ),
        Rule(
            "compactor.replicas",
            "an embedded cluster has one compactor; to scale, use objectStore and metadataStore",
            "has(self.objectStore) || !has(self.compactor) || !has(self.compactor.replicas)"
            " || self.compactor.replicas == 1",
            lambda self: self.object_store is not None or self.compactor.replicas == 1,
        ),
        _shares_the_brokers_pod("compactor"),
        _shares_the_brokers_pod("gc"),
        Rule(
            "external.serviceType",
            "NodePort and LoadBalancer need security.tls and security.authentication,"
            " or external.allowInsecure",
            "!has(self.external) || !has(self.external.serviceType)"
            " || self.external.serviceType == 'ClusterIP'"
            " || has(self.external.allowInsecure) && self.external.allowInsecure"
            " || has(self.security) && has(self.security.tls)"
            " && has(self.security.authentication) && self.security.authentication != 'NONE'",
            lambda self: (
                self.external.service_type == "ClusterIP"
                or self.external.allow_insecure
                or (self.security.tls is not None and self.security.authentication != "NONE")
            ),
        ),
        Rule(
            "defaultMaterialization",
            "defaultMaterialization needs catalogRef",
            "!has(self.defaultMaterialization) || has(self.defaultMaterialization.catalogRef)",
            lambda self: (
                self.default_materialization is None
                or self.default_materialization.catalog_ref is not None
            ),
        ),
    )


class Journal(Model):
    """How new the bucket's copy of the database is."""

    last_cut_time: str | None = None
    """When the newest cut was taken. An idle cluster takes none."""
    last_checkpoint_time: str | None = None
    """When the newest checkpoint was stored."""
    lag_seconds: int | None = None
    """How long a change has been in the database alone. Absent while no broker answers."""
    message: str | None = None
    """Says that the journal has not begun, or is behind."""


class ClusterStatus(Status):
    """What the operator found of a cluster."""

    bootstrap_servers: str | None = None
    """The Kafka address inside Kubernetes."""
    external_address: str | None = None
    """The Kafka address that a NodePort or a LoadBalancer advertises."""
    schema_registry_url: str | None = None
    """The schema registry's address."""
    iceberg_url: str | None = None
    """The Iceberg REST address of the built-in catalog."""
    version: str | None = None
    """The version that the brokers run."""
    holds_data: bool | None = None
    """Whether a record was ever stored. From then on, `objectStore.url` cannot change."""
    journal: Journal | None = None
    """The journal, from which a lost database is rebuilt."""
    replicas: int | None = None
    """The brokers that exist."""
    ready_replicas: int | None = None
    """The brokers that are ready."""
    selector: str | None = None
    """The label selector of the broker pods, for an HPA or KEDA."""


class LakestreamCluster(Resource):
    """Diskless Kafka: brokers, compactors and GC over one bucket and one database."""

    kind = "LakestreamCluster"
    plural = "lakestreamclusters"
    short_name = "lsc"
    status_model = ClusterStatus
    columns = (
        Column("Brokers", ".status.readyReplicas", "integer"),
        Column("Bootstrap", ".status.bootstrapServers"),
        Column("Version", ".status.version", wide=True),
    )
    rules = (
        Rule(
            "metadata.name",
            f"a cluster's name starts with a letter and has no dots and at most {MAX_NAME_LENGTH}"
            " characters, since Services are named after it",
            f"self.metadata.name.matches('^[a-z][-a-z0-9]{{0,{MAX_NAME_LENGTH - 1}}}$')",
            lambda self: (
                self.metadata.name[0].isalpha()
                and "." not in self.metadata.name
                and len(self.metadata.name) <= MAX_NAME_LENGTH
            ),
        ),
        # Brokers that have answered are taken to hold data until the status says otherwise.
        Rule(
            "spec.objectStore.url",
            "url cannot change: the cluster's data is there",
            "!has(self.spec.objectStore) || !has(oldSelf.spec.objectStore)"
            " || self.spec.objectStore.url == oldSelf.spec.objectStore.url || !has(oldSelf.status)"
            " || (has(oldSelf.status.holdsData) ? !oldSelf.status.holdsData"
            " : !has(oldSelf.status.version))",
        ),
    )

    spec: ClusterSpec = ClusterSpec()

    @property
    def cluster_key(self) -> base.Key:
        return self.key

    @property
    def is_embedded(self) -> bool:
        return self.spec.object_store is None

    def allows(self, namespace: str) -> bool:
        allowed = self.spec.allowed_namespaces
        return namespace == self.metadata.namespace or namespace in allowed or "*" in allowed

"""The StreamUser resource, which declares a SCRAM login and what it may do."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, StrictBool

from lakestream_operator.resources import base
from lakestream_operator.resources.base import Column, Model, Resource, Status
from lakestream_operator.resources.stream import Operations

MAX_RULES = 1024


class AccessRule(Model):
    """The operations that a user may do on some topics, groups or transactional ids."""

    topic: (
        Annotated[str, Field(min_length=1, max_length=250, pattern=r"^[a-zA-Z0-9._-]*\*?$")] | None
    ) = None
    """A topic, with its subjects and its table; a final `*` matches any ending."""
    group: Annotated[str, Field(min_length=1, max_length=255, pattern=r"^[^*]*\*?$")] | None = None
    """A consumer group; a final `*` matches any ending."""
    transactional_id: (
        Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^*]*\*?$")] | None
    ) = None
    """A producer's `transactional.id`, which needs `Write`; a final `*` matches any ending."""
    operations: Operations
    """What the user may do with it."""

    rules = (
        base.Rule(
            "",
            "give exactly one of topic, group and transactionalId",
            "(has(self.topic) ? 1 : 0) + (has(self.group) ? 1 : 0)"
            " + (has(self.transactionalId) ? 1 : 0) == 1",
            lambda self: sum(map(self.has, ("topic", "group", "transactionalId"))) == 1,
        ),
    )


class UserSpec(Model):
    """What is wanted of a user."""

    cluster_ref: base.ClusterRef
    """The cluster. Immutable."""
    username: Annotated[str, Field(max_length=253, pattern=f"^{base.USERNAME}$")] | None = None
    """The name to log in with, unique in the cluster. Whoever has a name keeps it, except that
    `<namespace>.<name>` belongs to that namespace. Default: `<namespace>.<name>`."""
    password_secret_ref: base.KeyRef | None = None
    """The Secret key that holds the password. Absent: one is generated."""
    access: Annotated[tuple[AccessRule, ...], Field(max_length=MAX_RULES)] = ()
    """What the user may do, within its own namespace and the streams granted to it."""
    suspend: StrictBool = False
    """The operator leaves this resource alone; data keeps flowing."""

    rules = (base.CLUSTER_REF_IS_IMMUTABLE,)


class UserStatus(Status):
    """What the operator found of a user."""

    username: str | None = None
    """The SCRAM user name."""
    secret_name: str | None = None
    """The Secret for applications: `username`, `password`, `bootstrap.servers`,
    `sasl.jaas.config` and `ca.crt`."""


class StreamUser(Resource):
    """A login for Kafka, the schema registry and Iceberg REST. Deleting it revokes it."""

    kind = "StreamUser"
    plural = "streamusers"
    short_name = "lsu"
    status_model = UserStatus
    columns = (
        Column("Cluster", ".spec.clusterRef.name"),
        Column("Username", ".status.username"),
        Column("Secret", ".status.secretName"),
    )

    spec: UserSpec

    @property
    def username(self) -> str:
        return self.spec.username or self.default_username

    @property
    def default_username(self) -> str:
        return f"{self.metadata.namespace}.{self.metadata.name}"

    @property
    def secret_name(self) -> str:
        """The Secret that the operator writes for applications."""
        return f"{self.metadata.name}-lakestream"

    @property
    def password_ref(self) -> base.KeyRef:
        generated = base.KeyRef.model_construct(name=self.secret_name, key="password")
        return self.spec.password_secret_ref or generated

    def secret_keys(self) -> Iterator[tuple[str, str]]:
        yield self.metadata.namespace, self.password_ref.name

"""The base classes and field types of the resources' models.

A model is the only statement of a field: its CRD schema, its line in the field reference and its
offline check all come from it. Defaults live here and are never stored in objects. A model's
docstring becomes a description in its CRD, so remarks on a model go in comments.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import pydantic
from pydantic import AfterValidator, ConfigDict, Field, PlainValidator, StrictInt, WithJsonSchema
from pydantic.alias_generators import to_camel, to_snake

from lakestream.api import units

GROUP = "lakestream.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

DURATION = units.DURATION_PATTERN.strip("^$")
SIZE = units.SIZE_PATTERN.strip("^$")
LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
PORT = r"([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
# It stands unquoted in HTTP Basic and in a JAAS line, so it has no colon, quote or backslash.
USERNAME = r"[a-zA-Z0-9_][a-zA-Z0-9._@+-]*"
INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Rule:
    """A check across fields, written twice: in CEL for the API server, in Python for offline use.

    A rule that compares with `oldSelf` has no Python form, since a file has no earlier version.
    """

    field: str
    message: str
    cel: str
    holds: Callable[[Any], bool] | None = None


def exactly_one_of(first: str, second: str) -> Rule:
    return Rule(
        "",
        f"give exactly one of {first} and {second}",
        f"has(self.{first}) != has(self.{second})",
        lambda self: self.has(first) != self.has(second),
    )


class Model(pydantic.BaseModel):
    """The base of every part of a resource: camelCase fields, and no unknown ones."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    rules: ClassVar[tuple[Rule, ...]] = ()

    def has(self, field: str) -> bool:
        """Whether an optional field, named as in the manifest, is given. This is CEL's `has`."""
        return getattr(self, to_snake(field)) is not None


def _scalar(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str | int | float):
        return str(value).encode().decode()  # Refuses half a surrogate pair.
    raise ValueError("must be a string, a number or a boolean")


def _quantity(pattern: str, expected: str) -> tuple[PlainValidator, WithJsonSchema]:
    matches = re.compile(pattern).fullmatch

    def check(value: object) -> str:
        if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
            return str(value)
        if isinstance(value, str) and matches(value):
            return value
        raise ValueError(f"must be {expected}")

    schema = {"x-kubernetes-int-or-string": True, "pattern": f"^({pattern})$", "minimum": 0}
    return PlainValidator(check), WithJsonSchema(schema)


def _at_most(limit: str, read: Callable[[str], int]) -> AfterValidator:
    def check(text: str) -> str:
        if read(text) > read(limit):
            raise ValueError(f"must be at most {limit}")
        return text

    return AfterValidator(check)


Text = Annotated[str, Field(min_length=1, max_length=1024)]
Name = Annotated[str, Field(max_length=253, pattern=rf"^{LABEL}(\.{LABEL})*$")]
NamespaceName = Annotated[str, Field(max_length=63, pattern=rf"^{LABEL}$")]
TopicName = Annotated[str, Field(max_length=249, pattern=r"^[a-zA-Z0-9._-]+$")]
Url = Annotated[str, Field(max_length=2048, pattern=r"^https?://[^\s/@]+(/\S*)?$")]
Duration = Annotated[
    str, Field(max_length=64, pattern=f"^{DURATION}$"), _at_most("365d", units.milliseconds)
]
DurationLimit = Annotated[str, Field(max_length=64, pattern=f"^({DURATION}|unlimited)$")]
Size = Annotated[
    str, *_quantity(SIZE, "a size such as 4Mi, 10Gi or 1048576"), _at_most("1Ei", units.byte_count)
]
SizeLimit = Annotated[str, *_quantity(f"{SIZE}|unlimited", "a size such as 10Gi, or unlimited")]
Count = Annotated[StrictInt, Field(ge=0, le=INT32_MAX)]
Positive = Annotated[StrictInt, Field(ge=1, le=units.INT64_MAX)]
NonNegative = Annotated[StrictInt, Field(ge=0, le=units.INT64_MAX)]
Scalar = Annotated[
    str, PlainValidator(_scalar), WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True})
]

INTERVAL_IS_NOT_ZERO = Rule(
    "interval",
    "interval must be more than zero",
    "!has(self.interval) || self.interval.matches('[1-9]')",
    lambda self: units.milliseconds(self.interval or "1s") > 0,
)
# Kubernetes' own types are passed through: their schemas would outgrow the annotation limit.
Opaque = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]


class Key(NamedTuple):
    """Identifies a Kubernetes object."""

    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"

    @property
    def namespaced_name(self) -> tuple[str, str]:
        return self.namespace, self.name


class Metadata(Model):
    """The parts of an object's metadata that a plan depends on."""

    model_config = ConfigDict(extra="ignore")

    name: Name
    namespace: NamespaceName = "default"
    uid: str = ""
    generation: int = 0
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None


class LocalRef(Model):
    """A reference to an object in the same namespace."""

    name: Name
    """The name of an object in this resource's namespace."""


class KeyRef(Model):
    """A reference to one key of a Secret or a ConfigMap."""

    name: Name
    """The name of an object in this resource's namespace."""
    key: Annotated[str, Field(max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")]
    """The key that holds the value."""


class ClusterRef(Model):
    """A reference to the LakestreamCluster that a resource belongs to."""

    name: Name
    """The LakestreamCluster's name."""
    namespace: NamespaceName | None = None
    """The LakestreamCluster's namespace. Default: this resource's own."""


class StoredCondition(Model):
    """One condition of a resource's status."""

    type: str
    """Ready, Reconciling or Stalled."""
    status: str
    """True, False or Unknown."""
    reason: str = ""
    """The cause, as one word for programs."""
    message: str = ""
    """The cause, and what to do, for people."""
    observed_generation: int | None = None
    """The generation that this condition describes."""
    last_transition_time: str = ""
    """When `status` last changed."""


class Status(Model):
    """What the operator found."""

    observed_generation: int = -1
    """The generation that the operator last acted on; -1 until it has."""
    conditions: tuple[StoredCondition, ...] = ()
    """Ready, Reconciling and Stalled, as kstatus defines them."""


class Column(NamedTuple):
    """A column of `kubectl get`."""

    name: str
    path: str
    type: str = "string"
    wide: bool = False


class Resource(Model):
    """An object's identity and spec. Its status is written by the operator, never parsed."""

    model_config = ConfigDict(extra="ignore")

    kind: ClassVar[str]
    plural: ClassVar[str]
    short_name: ClassVar[str]
    columns: ClassVar[tuple[Column, ...]]
    status_model: ClassVar[type[Status]] = Status

    metadata: Metadata
    spec: Any

    @property
    def key(self) -> Key:
        return Key(self.kind, self.metadata.namespace, self.metadata.name)

    @property
    def cluster_key(self) -> Key:
        ref = self.spec.cluster_ref
        return Key("LakestreamCluster", ref.namespace or self.metadata.namespace, ref.name)

    @property
    def suspended(self) -> bool:
        return bool(self.spec.suspend)

    def with_spec(self, **changes: Any) -> Self:
        return self.model_copy(update={"spec": self.spec.model_copy(update=changes)})

    def secret_keys(self) -> Iterator[tuple[str, str]]:
        """The namespace and name of each Secret that this resource reads."""
        return iter(())


CLUSTER_REF_IS_IMMUTABLE = Rule(
    "clusterRef",
    "clusterRef cannot change; create another resource instead",
    "self.clusterRef == oldSelf.clusterRef",
)

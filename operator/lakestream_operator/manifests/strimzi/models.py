"""The parts of Strimzi's resources that an import reads. They are the same in every API version."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from lakestream_operator.resources import base
from lakestream_operator.resources.base import Model
from lakestream_operator.resources.parsing import FieldPath

GROUP = "kafka.strimzi.io"
CLUSTER_LABEL = "strimzi.io/cluster"

# Records that a field of the resource at hand was not carried over, and why.
Note = Callable[[FieldPath, str], None]

KafkaOperation = Literal[
    "Read",
    "Write",
    "Create",
    "Delete",
    "Alter",
    "Describe",
    "ClusterAction",
    "AlterConfigs",
    "DescribeConfigs",
    "IdempotentWrite",
    "All",
]


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list) else value


Config = dict[str, Annotated[base.Scalar, BeforeValidator(_joined)]]


class Partial(Model):
    """A part whose other fields do not bear on topics or users."""

    model_config = ConfigDict(extra="ignore")


class Listed(Model):
    """A part whose other fields are listed as not carried over."""

    model_config = ConfigDict(extra="allow")


class Metadata(Partial):
    name: base.Name
    namespace: base.NamespaceName | None = None
    labels: dict[str, base.Scalar] = {}
    annotations: dict[str, base.Scalar] = {}
    generation: int | None = None
    deletion_timestamp: str | None = None


class Condition(Partial):
    type: str = ""
    status: base.Scalar = ""


class Status(Partial):
    conditions: tuple[Condition, ...] = ()
    observed_generation: int | None = None
    secret: base.Name | None = None


class Resource(Partial):
    metadata: Metadata
    status: Status = Status()


class TopicSpec(Listed):
    topic_name: base.TopicName | None = None
    partitions: base.Positive | None = None
    config: Config = {}


class KafkaTopic(Resource):
    spec: TopicSpec = TopicSpec()

    @property
    def topic(self) -> str:
        return self.spec.topic_name or self.metadata.name


# An ACL takes no unknown field: a misspelt `host` or `type` would widen it.
class AclResource(Model):
    type: Literal["topic", "group", "cluster", "transactionalId"]
    name: str | None = None
    pattern_type: Literal["literal", "prefix"] = "literal"


class Acl(Model):
    type: Literal["allow", "deny"] = "allow"
    resource: AclResource
    host: str = "*"
    operation: KafkaOperation | None = None  # The older spelling, which v1 lacks.
    operations: tuple[KafkaOperation, ...] = ()

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if bool(self.operation) == bool(self.operations):
            raise ValueError("give exactly one of operation and operations")
        if not self.resource.name and self.resource.type != "cluster":
            raise ValueError("resource.name is required")
        return self


class Authorization(Listed):
    type: Literal["simple"] = "simple"
    acls: tuple[Acl, ...] = ()


class SecretKey(base.KeyRef):
    model_config = ConfigDict(extra="ignore")


class PasswordSource(Model):
    secret_key_ref: SecretKey


class Password(Model):
    value_from: PasswordSource


class Authentication(Listed):
    type: str
    password: Password | None = None


class UserSpec(Listed):
    authentication: Authentication | None = None
    authorization: Authorization = Authorization()


class KafkaUser(Resource):
    spec: UserSpec = UserSpec()


class BrokerAuthorization(Partial):
    super_users: tuple[str, ...] = ()


class Brokers(Partial):
    config: Config = {}
    authorization: BrokerAuthorization = BrokerAuthorization()


class UserOperator(Partial):
    secret_prefix: Annotated[str, Field(max_length=200, pattern=r"^[-.a-z0-9]*$")] = ""


class EntityOperator(Partial):
    user_operator: UserOperator = UserOperator()


class KafkaSpec(Partial):
    kafka: Brokers = Brokers()
    entity_operator: EntityOperator = EntityOperator()


class Kafka(Resource):
    spec: KafkaSpec = KafkaSpec()


KINDS: dict[str, type[KafkaTopic | KafkaUser | Kafka]] = {
    model.__name__: model for model in (KafkaTopic, KafkaUser, Kafka)
}


def unread_fields(model: Model, path: FieldPath = ()) -> Iterator[FieldPath]:
    """The fields of the `Listed` parts that no model names."""
    yield from ((*path, name) for name in model.model_extra or ())
    for name, field in type(model).model_fields.items():
        value: Any = getattr(model, name)
        if isinstance(value, Model):
            yield from unread_fields(value, (*path, field.alias or name))

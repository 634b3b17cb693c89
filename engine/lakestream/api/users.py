"""Users, and what each has asked to do."""

from enum import StrEnum

from lakestream.api.values import Value


class Operation(StrEnum):
    READ = "Read"
    WRITE = "Write"
    CREATE = "Create"
    DELETE = "Delete"
    DESCRIBE = "Describe"
    ALTER = "Alter"


class Verifier(Value, frozen=True):
    """What SCRAM-SHA-512 keeps of a password (RFC 5802)."""

    salt: bytes
    iterations: int
    stored_key: bytes
    server_key: bytes


class Rule(Value, frozen=True):
    """One of `topic` and `group` is set: a name, or a prefix followed by `*`."""

    operations: tuple[Operation, ...]
    topic: str | None = None
    group: str | None = None


class User(Value, frozen=True):
    name: str
    namespace: str
    verifier: Verifier
    rules: tuple[Rule, ...] = ()

"""Users, their password verifiers and their access rules."""

import hashlib
import hmac
from enum import StrEnum

from lakestream.api.values import Value

# Every verifier has this shape, or a login's first answer would tell real users from decoys.
SALT_BYTES = 16
ITERATIONS = 4096


class Operation(StrEnum):
    """What a rule can allow, named as in Kafka's ACLs."""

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

    @classmethod
    def of(cls, password: str | bytes, seed: str) -> "Verifier":
        """Derives a verifier. `seed` makes the salt: it is unguessable, and fixed for this user.

        Equal arguments give equal verifiers, so declaring a user again is not a rotation.
        """
        secret = password.encode() if isinstance(password, str) else password
        return cls._derive(secret, salt_from(seed), ITERATIONS)

    def accepts(self, password: bytes) -> bool:
        candidate = self._derive(password, self.salt, self.iterations)
        return hmac.compare_digest(candidate.stored_key, self.stored_key)

    @classmethod
    def _derive(cls, password: bytes, salt: bytes, iterations: int) -> "Verifier":
        salted = hashlib.pbkdf2_hmac("sha512", password, salt, iterations)
        stored_key = hashlib.sha512(hmac.digest(salted, b"Client Key", "sha512")).digest()
        return cls(salt, iterations, stored_key, hmac.digest(salted, b"Server Key", "sha512"))

    def __repr__(self) -> str:
        return "Verifier(...)"


def salt_from(seed: str) -> bytes:
    return hashlib.sha256(seed.encode()).digest()[:SALT_BYTES]


class Rule(Value, frozen=True):
    """Allows operations on a topic, a group or a transactional id: a name, or a prefix and `*`."""

    operations: tuple[Operation, ...]
    topic: str | None = None
    group: str | None = None
    transactional_id: str | None = None


class User(Value, frozen=True):
    """A login. It belongs to one namespace, and may do what its rules allow."""

    name: str
    namespace: str
    verifier: Verifier
    rules: tuple[Rule, ...] = ()
    owner: str = ""  # The name of its StreamUser, unless `name` is `<namespace>.<that name>`.

"""Mirrors, which copy topics from another Kafka cluster, and what they report. This is public."""

import re
from enum import StrEnum

from lakestream.api.errors import InvalidArgument
from lakestream.api.values import Value

MAX_MIRROR_PATTERNS = 1000
NO_MIRROR_PROCESS = "no process is running this mirror, so its topics stand still"

# The keys of a mirror's secrets. Certificates and keys are PEM text.
USERNAME, PASSWORD = "username", "password"
CA, CERTIFICATE, PRIVATE_KEY = "ca.crt", "tls.crt", "tls.key"
REGISTRY = "registry."  # Before any of those five, it gives the key for the source's registry.

_NEVER_COPIED = ("__consumer_offsets", "__transaction_state", "__share_group_state")
_INTERNAL = ("__*", "_schemas", "_confluent*")
_ADDRESS = re.compile(r"(?:[A-Za-z_]+://)?(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})")


class Mechanism(StrEnum):
    """The SASL mechanisms with which a mirror can log in to its source."""

    PLAIN = "PLAIN"
    SCRAM_SHA_256 = "SCRAM-SHA-256"
    SCRAM_SHA_512 = "SCRAM-SHA-512"


class Source(Value, frozen=True):
    """Where a mirror reads. It holds the names of its secrets, and never their values."""

    bootstrap_servers: str  # host:port, with commas between them.
    tls: bool = False
    mechanism: Mechanism | None = None
    registry_url: str = ""
    secret_keys: tuple[str, ...] = ()  # What the mirror's file of secrets must hold.

    @property
    def addresses(self) -> list[tuple[str, int]]:
        found = []
        for text in re.split(r"[,\s]+", self.bootstrap_servers.strip(", \t\r\n")):
            match = _ADDRESS.fullmatch(text)
            if not match or not 0 < int(match[3]) < 65536:
                # The text is not quoted, since it may hold a password.
                raise InvalidArgument("bootstrapServers must be HOST:PORT, or several with commas")
            found.append((match[1] or match[2], int(match[3])))
        return found


class Selection(Value, frozen=True):
    """Chooses topics or groups by name. In a pattern, `*` matches any run of characters."""

    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()

    def has(self, name: str) -> bool:
        return matches(self.include, name) and not matches(self.exclude, name)


class Mirror(Value, frozen=True):
    """What one StreamMirror declares."""

    name: str
    source: Source
    namespace: str  # Owns the topics and groups that it creates.
    topics: Selection = Selection()
    groups: Selection = Selection()
    promote: tuple[str, ...] = ()  # Patterns of the topics that are to be cut over.

    def copies(self, topic: str) -> bool:
        """Whether it selects the topic. One that is Kafka's or a registry's must be asked for."""
        if topic in _NEVER_COPIED or not self.topics.has(topic):
            return False
        explicit = tuple(pattern for pattern in self.topics.include if pattern.startswith("_"))
        return not matches(_INTERNAL, topic) or matches(explicit, topic)


class TopicState(StrEnum):
    """The state of one topic of a mirror. A later release may have more."""

    PENDING = "Pending"  # It matches, and copying has not begun.
    MIRRORING = "Mirroring"
    PROMOTING = "Promoting"  # The message says what the promotion waits for.
    PROMOTED = "Promoted"
    CONFLICT = "Conflict"  # A local topic has its name, and is left alone.
    FAILED = "Failed"  # Some of it is not being copied, or may differ. The message says why.


class TopicStatus(Value, frozen=True, omit_defaults=False):
    """How one topic of a mirror is doing. Offsets are summed over its partitions."""

    name: str
    state: str  # A TopicState.
    partitions: int = 0
    lag: int = 0  # Offsets that the source has and the copy lacks.
    lag_seconds: int = 0  # How long the copy has lacked the oldest of those.
    missed: int = 0  # Offsets that the source deleted before they were copied.
    grown_after_promotion: int = 0  # Offsets that the source has gained since. They are not copied.
    message: str = ""


class MirrorStatus(Value, frozen=True, omit_defaults=False):
    """How a mirror is doing."""

    running: bool = False  # Whether a process has reported lately. If not, the rest is old.
    reachable: bool = False  # Whether the source answers, and accepts the login.
    message: str = ""  # Why it is not running or not reachable.
    source_cluster_id: str = ""
    topics: tuple[TopicStatus, ...] = ()  # By name.
    groups: int = 0  # Those whose offsets it keeps up to date.
    groups_message: str = ""  # What is amiss with groups, if anything.
    schemas: int = 0  # The versions that it has copied.
    schemas_message: str = ""  # What is amiss with schemas, if anything.


def matches(patterns: tuple[str, ...], name: str) -> bool:
    return any(_matches(pattern, name) for pattern in patterns)


def _matches(pattern: str, name: str) -> bool:
    """Takes each part at its first place, so that no pattern needs backtracking."""
    first, *parts = pattern.split("*")
    if not parts:
        return name == first
    *middle, last = parts
    at, end = len(first), len(name) - len(last)
    if at > end or not name.startswith(first) or not name.endswith(last):
        return False
    for part in middle:
        if (at := name.find(part, at, end)) < 0:
            return False
        at += len(part)
    return True


def check_mirror(mirror: Mirror) -> None:
    """Raises `InvalidArgument` for a mirror that could never run."""
    source = mirror.source
    _ = source.addresses
    if source.registry_url and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", source.registry_url):
        raise InvalidArgument(
            "the registry's URL must be http://HOST or https://HOST, with no login in it"
        )
    if source.mechanism and not {USERNAME, PASSWORD} <= set(source.secret_keys):
        raise InvalidArgument(f"{source.mechanism} needs a username and a password")
    if not source.tls and {CA, CERTIFICATE, PRIVATE_KEY} & set(source.secret_keys):
        raise InvalidArgument("a CA or a client certificate for the source needs tls: true")
    topics, groups = mirror.topics, mirror.groups
    lists = (topics.include, topics.exclude, groups.include, groups.exclude, mirror.promote)
    if max(map(len, lists)) > MAX_MIRROR_PATTERNS:
        raise InvalidArgument(f"a list holds at most {MAX_MIRROR_PATTERNS} patterns")

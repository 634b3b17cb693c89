"""Words what is wrong with a source, for the mirror's status. No message holds a secret."""

from lakestream.api.errors import LakestreamError
from lakestream.kafka.wire.errors import Code

FENCED_LEADER_EPOCH, UNKNOWN_LEADER_EPOCH, OFFSET_NOT_AVAILABLE = 74, 75, 78
_REPLICA_NOT_AVAILABLE = 9
# These pass once the client has asked again who leads the partition.
MOVING = frozenset(
    {
        *(Code.LEADER_NOT_AVAILABLE, Code.NOT_LEADER_OR_FOLLOWER, _REPLICA_NOT_AVAILABLE),
        *(FENCED_LEADER_EPOCH, UNKNOWN_LEADER_EPOCH, OFFSET_NOT_AVAILABLE),
    }
)


class SourceError(LakestreamError):
    """The source does not answer, or refuses what a mirror needs."""

    retriable = True


def code_name(code: int) -> str:
    return Code(code).name if code in set(Code) else f"error {code}"


def topic_problem(code: int, right: str) -> str:
    """Says why the source refused a topic. `right` is the operation that the request needs."""
    if code == Code.TOPIC_AUTHORIZATION_FAILED:
        return f"the source denies access to the topic: allow the mirror's user {right} on it"
    if code in (Code.UNKNOWN_TOPIC_OR_PARTITION, Code.UNKNOWN_TOPIC_ID):
        return "the source has no such topic"
    if code in MOVING:
        return "it has no leader at the source"
    return f"the source answers {code_name(code)}"

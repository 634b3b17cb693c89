"""Names whose processes may run on a pair of stores."""

from lakestream.api.values import Value

DEV = "lakestream dev"
_CLUSTER = "LakestreamCluster "


class StoresOwner(Value, frozen=True):
    """The LakestreamCluster, or `lakestream dev`, that a whole database and bucket belong to."""

    name: str
    # Tells apart two owners of one name: in two Kubernetes clusters, or one after the other.
    uid: str | None = None
    take_over_from: str | None = None  # The namespace/name of a LakestreamCluster.

    def may_succeed(self, other: str) -> bool:
        """Says whether it may take the stores over from `other`, once that runs no process."""
        return other == DEV or cluster_of(other) == self.take_over_from


def cluster_of(name: str) -> str:
    """Returns an owner's name as `takeOverFrom` gives it."""
    return name.removeprefix(_CLUSTER)

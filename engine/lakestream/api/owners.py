"""Who runs processes on a pair of stores."""

from lakestream.api.values import Value

DEV = "lakestream dev"
_CLUSTER = "LakestreamCluster "


class StoresOwner(Value, frozen=True):
    name: str
    # Tells apart two that have one name: in two Kubernetes clusters, or one after the other.
    uid: str | None = None
    take_over_from: str | None = None  # The namespace/name of a LakestreamCluster.

    def may_succeed(self, other: str) -> bool:
        """Whether it may have the stores of another name, once none of its processes runs."""
        return other == DEV or cluster_of(other) == self.take_over_from


def cluster_of(name: str) -> str:
    """An owner's name as `takeOverFrom` gives it."""
    return name.removeprefix(_CLUSTER)

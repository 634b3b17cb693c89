"""Lists the feature levels that ApiVersions reports (KIP-584). Clients choose protocols by them."""

from lakestream.kafka.wire.codec import Response

# A level never falls, and is never 0: Java clients before 3.9 fail on a range that starts there.
LEVELS = {
    "group.version": 1,  # The consumer protocol (KIP-848).
    "metadata.version": 25,  # Kafka 4.0. Admin UIs take it for the cluster's release.
    "transaction.version": 2,  # A new epoch for each transaction (KIP-890).
}


def described(finalized: bool) -> Response:
    """Builds the fields of ApiVersions. A level is `finalized` once every broker supports it."""
    levels = LEVELS.items()
    supported = [{"name": name, "min_version": n, "max_version": n} for name, n in levels]
    if not finalized:
        return {"supported_features": supported}
    return {
        "supported_features": supported,
        # A client keeps the levels with the highest epoch that it has seen.
        "finalized_features_epoch": sum(LEVELS.values()),
        "finalized_features": [
            {"name": name, "min_version_level": n, "max_version_level": n} for name, n in levels
        ],
    }

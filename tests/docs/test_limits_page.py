"""docs/reference/limits.md says what the code enforces."""

import pkgutil
import re

from tests.support.manifests import ROOT

PAGE = ROOT / "docs/reference/limits.md"
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "s": 1, "min": 60, "days": 86_400}

# For each holder of constants, the row that states each.
ROWS = {
    "lakestream.api.topics": {
        "MAX_BATCH_BYTES": "Batch as sent, at the highest `max.message.bytes`",
        "MAX_PARTITIONS": "Partitions of a topic",
    },
    "lakestream.records.compression": {
        "MAX_DECOMPRESSED_BYTES": "Batch, decompressed",
    },
    "lakestream.records.batches": {
        "MAX_RECORD_BYTES": "Record, decompressed",
        "MAX_RECORDS": "Records in a batch",
        "MAX_HEADERS": "Headers in a batch",
    },
    "lakestream.api.catalog": {
        "MAX_CLUSTER_PARTITIONS": "Partitions of a cluster",
        "MAX_NAME_LENGTH": "Characters in a stream's or namespace's name",
    },
    "lakestream.storage.write.writer": {
        "MAX_INLINE_APPEND": "`LowLatency` append",
    },
    "lakestream.storage.options:EngineOptions": {
        "inline_bytes": "`LowLatency` records in the metadata store",
        "pending_bytes": "Appends that wait for their commit",
        "tail_cache_bytes": "Cache of recent records",
        "replay_cache_bytes": "Cache for replay",
        "read_ahead_bytes": "Read-ahead for replay",
    },
    "lakestream.metadata.log.cursors": {
        "MAX_RANGES": "Separate acknowledged ranges of a cursor",
    },
    "lakestream.kafka.limits:Limits": {
        "produce_request_bytes": "Produce request",
        "other_request_bytes": "Any other request",
        "login_request_bytes": "Request before login",
        "login_seconds": "Time to log in",
        "stall_seconds": "Time over one request or answer, while others wait for memory",
        "idle_seconds": "Idle time of a Kafka connection",
        "connections": "Kafka connections of a broker",
        "strangers": "Kafka connections that have not logged in, or sent nothing yet",
        "stranger_seconds": "Time after which such a Kafka connection gives way",
        "login_requests": "Requests before login, of one connection",
        "pipelined": "Unanswered requests of a connection",
        "fetch_bytes": "Fetch answer",
        "fetch_wait_seconds": "Fetch wait",
        "produce_memory": "Produce requests",
        "request_memory": "Other requests",
        "small_request_memory": "Those of at most 512 bytes, such as heartbeats",
        "login_memory": "Requests before login",
        "large_buffer_connections": (
            "Producers with a growing socket queue, for each 512 MiB of a limit"
        ),
        "kept_connections": "Kafka connections that are kept all the same",
        "overspent": "Other answers, with the small ones",
        "answer_memory": "Fetch answers",
        "listing_memory": "Other answers",
        "listing_bytes": "Listing of configs, groups, offsets or producers",
    },
    "lakestream.kafka.server.pressure": {
        "TIGHTEN_AT_FREE": "Free memory for full speed",
        "SHED_AT_FREE": "Free memory for all connections",
    },
    "lakestream.kafka.wire.codec": {
        "MAX_ELEMENTS": "Array elements in a request",
    },
    "lakestream.kafka.handlers.catalog_edits": {
        "MAX_CHANGES": "Topics or resources changed by a request",
        "MAX_TOPICS_BYTES": "Topics of a cluster, at about 1 KiB each and 170 bytes for a config",
    },
    "lakestream.groups.classic": {
        "MAX_NAME_BYTES": "Group id or instance id",
        "MAX_GROUPS_OF_NAMESPACE": "Groups of a namespace",
        "MAX_MEMBERS": "Members of a group",
        "MAX_GROUP_BYTES": "A group's subscriptions together, or its assignments",
        "MAX_PROTOCOLS": "Assignors of a member",
        "MIN_SESSION_TIMEOUT_MS": "Shortest session timeout",
        "MAX_SESSION_TIMEOUT_MS": "Longest session timeout",
    },
    "lakestream.groups.offsets": {
        "MAX_METADATA_BYTES": "Metadata of a committed offset",
        "MAX_GROUP_METADATA_BYTES": "Metadata of a group's offsets, counting those above 64 bytes",
        "RETENTION_MS": "Life of an empty group's offsets",
    },
    "lakestream.groups.metrics": {
        "MAX_LAG_SERIES": "Groups in the lag metric",
    },
    "lakestream.web.server": {
        "MAX_BODY_BYTES": "Body under `/registry` and `/iceberg`",
        "MAX_ADMIN_BODY_BYTES": "Body under `/v1`",
        "MAX_HEAD_BYTES": "Request line and headers",
        "BODY_SECONDS": "Time to send a body",
        "TURNS": "Reads, or other calls, that `/registry` or `/iceberg` works on at once",
        "TURNS_OF_NAMESPACE": "Those of one namespace",
    },
    "lakestream.net.http": {
        "HANDSHAKE_SECONDS": "Time for the TLS handshake",
        "IDLE_SECONDS": "Idle time of an HTTP connection",
    },
    "lakestream.web.server:CAPACITY": {
        "connections": "HTTP connections of a broker",
        "strangers": "HTTP connections that have not logged in",
        "stranger_seconds": "Time after which such an HTTP connection gives way",
        "memory": "HTTP headers, bodies and answers",
    },
    "lakestream.net.probes:CAPACITY": {
        "connections": "Connections to the metrics port",
        "memory": "The same on the metrics port",
    },
    "lakestream.net.handshakes": {
        "MAX_HANDSHAKES": "TLS handshakes under way, on all ports together",
        "PATIENCE_SECONDS": "Time over one of them, while others wait",
    },
    "lakestream.web.registry": {
        "MAX_LISTING_BYTES": "Listing under `/registry`, at 64 bytes and its name for each entry",
    },
    "lakestream.web.auth": {
        "MAX_TOKEN_REQUEST_BYTES": "Body of a token request",
    },
    "lakestream.api.admin": {
        "MAX_CHANGES": "Changes in an admin request",
    },
    "lakestream.schemas.limits": {
        "MAX_SCHEMA_BYTES": "Schema",
        "MAX_REFERENCES": "References of a schema, indirect ones included",
        "MAX_REFERENCED_BYTES": "Those references together",
        "MAX_SUBJECT_LENGTH": "Characters in a subject's name",
        "MAX_VERSIONS": "Versions of a subject",
        "MAX_COMPARISONS": "Steps of a compatibility check",
        "MAX_TEXT_DEPTH": "Depth of a schema's text, or of a value kept as JSON",
        "MAX_COLUMN_DEPTH": "Depth of a column",
        "MAX_COLUMNS": "Columns from a schema, nested ones included",
        "MAX_INFERRED_COLUMNS": "Columns inferred from JSON",
    },
    "lakestream.schemas.columns.scalars": {
        "MAX_PRECISION": "Digits of a decimal",
    },
    "lakestream.api.resolution": {
        "MAX_TEMPLATE_LENGTH": "Characters in a table name template",
    },
    "lakestream.tables.sinks.iceberg.partitions": {
        "MAX_PARTITIONS_PER_COMMIT": "Iceberg partitions in one commit",
    },
    "lakestream_operator.resources.policy": {
        "MAX_PATTERNS": "Patterns in `topics.include`, and in `topics.exclude`",
    },
    "lakestream_operator.resources.cluster": {
        "MAX_NAME_LENGTH": "Characters in a cluster's name",
    },
    "lakestream_operator.manifests.documents": {
        "MAX_FILE_BYTES": "File given to `dev` or `validate`",
        "MAX_DEPTH": "Depth of a document",
        "MAX_EXPANSION": "Values that a document's aliases add",
    },
}


def test_each_row_equals_its_constant():
    rows = re.findall(r"^\| (.+?) \| (.+?) \| .+ \|$", PAGE.read_text(), re.MULTILINE)
    stated = []
    for what, limit in rows:
        if what != "What":
            number, _, unit = limit.partition(" ")
            stated.append((what, int(number.replace(",", "")) * UNITS[unit]))
    enforced = [
        (what, getattr(pkgutil.resolve_name(holder), name) / (1000 if name.endswith("_MS") else 1))
        for holder, names in ROWS.items()
        for name, what in names.items()
    ]
    assert sorted(stated) == sorted(enforced)

"""docs/reference/limits.md says what the code enforces."""

import pkgutil
import re

from tests.support.manifests import ROOT

PAGE = ROOT / "docs/reference/limits.md"
UNITS = {
    "": 1,
    "KiB": 2**10,
    "MiB": 2**20,
    "GiB": 2**30,
    "s": 1,
    "min": 60,
    "h": 3600,
    "days": 86_400,
}

# For each holder of constants, the row that states each.
ROWS = {
    "lakestream.api.topics": {
        "MAX_BATCH_BYTES": "Size of a batch as sent (the highest `max.message.bytes`)",
        "MAX_PARTITIONS": "Partitions of a topic",
    },
    "lakestream.records.compression": {
        "MAX_DECOMPRESSED_BYTES": "Size of a batch after decompression",
    },
    "lakestream.records.batches": {
        "MAX_RECORD_BYTES": "Size of a record after decompression",
        "MAX_RECORDS": "Records in a batch",
        "MAX_HEADERS": "Headers in a batch",
    },
    "lakestream.api.catalog": {
        "MAX_CLUSTER_PARTITIONS": "Partitions of a cluster",
        "MAX_NAME_LENGTH": "Characters in a stream's or namespace's name",
    },
    "lakestream.storage.write.writer": {
        "MAX_INLINE_APPEND": "Size of a batch that is stored inline, in the database",
        "MAX_INLINE_REQUEST": "Size of a request that the `Auto` profile stores inline",
    },
    "lakestream.storage.write.inline_budget": {
        "MAX_QUEUED": "Inline batches that wait for a commit on one broker",
        "MAX_AGE_MS": "Age of the oldest inline batch in the database",
        "MAX_JOURNAL_LAG": "Wait of a change for a cut",
    },
    "lakestream.storage.journal.shipper": {
        "_WAIT_SECONDS": "Wait of an edit, a table or GC for a cut",
    },
    "lakestream.storage.journal.checkpoints": {
        "INTERVAL_MS": "Age of the newest checkpoint, unless the cluster is idle",
        "MIN_SEGMENT_BYTES": "Segments since the newest checkpoint, if also four times its size",
    },
    "lakestream.kafka.handlers.produce": {
        "_MAX_GROWTH": (
            "Growth of a Produce request when it is converted to its topics' `compression.type`"
        ),
    },
    "lakestream.storage.compaction.schedule": {
        "MAX_LOOSE_WAIT": (
            "Wait of a record for a pack or a Parquet file, unless `compactor.interval` is shorter"
        ),
        "MAX_FILE_WAIT": (
            "Wait of a small log for its Parquet file, unless `compactor.interval` is longer"
        ),
    },
    "lakestream.storage.read.consumers": {
        "_MAX_CONSUMERS": "Consumers for which a broker reads ahead",
    },
    "lakestream.storage.options:EngineOptions": {
        "inline_bytes": "Inline batches that wait in the database for compaction",
        "inline_pinned_bytes": "Inline batches of one broker while an outside snapshot is open",
        "queued_bytes": "Memory for appends that wait for their commit",
        "tail_cache_bytes": "Cache of recent records",
        "replay_cache_bytes": "Cache of compacted records, for replay",
        "read_ahead_bytes": "Memory for reading ahead during replay",
    },
    "lakestream.metadata.log.cursors": {
        "MAX_RANGES": "Separate acknowledged ranges of a library cursor",
    },
    "lakestream.kafka.limits:Limits": {
        "produce_request_bytes": "Size of a Produce request",
        "other_request_bytes": "Size of a Kafka request other than Produce",
        "login_request_bytes": "Size of a Kafka request before login",
        "login_seconds": "Time for a Kafka connection to log in",
        "stall_seconds": (
            "Time to send a Kafka request or read its response, while other connections wait for "
            "memory"
        ),
        "idle_seconds": "Idle time of a Kafka connection",
        "connections": "Kafka connections of a broker",
        "prelogin_connections": "Kafka connections that have yet to log in or to send a request",
        "prelogin_seconds": (
            "Time for a Kafka connection to log in or send a request, while new ones wait to be "
            "accepted"
        ),
        "login_requests": "Requests on a Kafka connection before login",
        "pipelined": "Requests in flight on a Kafka connection",
        "fetch_bytes": "Size of a Fetch response, unless its first batch is larger",
        "fetch_wait_seconds": "Time that a Fetch waits for records",
        "produce_memory": "Memory for Produce requests",
        "request_memory": "Memory for Kafka requests above 512 bytes, other than Produce",
        "small_request_memory": (
            "Memory for Kafka requests of at most 512 bytes, such as heartbeats"
        ),
        "login_memory": "Memory for Kafka requests before login",
        "large_buffer_connections": (
            "Producer connections whose receive buffer may grow, for each 512 MiB of the "
            "container's memory limit"
        ),
        "kept_connections": "Kafka connections that a broker keeps however little memory is free",
        "listing_overdraft": (
            "Memory for Kafka responses other than Fetch, including those of at most 64 KiB that "
            "went ahead"
        ),
        "fetch_memory": "Memory for Fetch responses",
        "listing_memory": "Memory for Kafka responses other than Fetch",
        "listing_bytes": "Size of a response that lists configs, groups, offsets or producers",
    },
    "lakestream.kafka.server.pressure": {
        "TIGHTEN_AT_FREE": "Least free memory at which a broker runs at full speed",
        "SHED_AT_FREE": "Least free memory at which a broker keeps every Kafka connection",
    },
    "lakestream.kafka.wire.codec": {
        "MAX_ELEMENTS": "Array elements in a Kafka request",
    },
    "lakestream.kafka.handlers.catalog_edits": {
        "MAX_CHANGES": "Topics or config resources that one Kafka request changes",
        "MAX_TOPICS_BYTES": "Metadata of all topics, at about 1 KiB a topic and 170 bytes a config",
    },
    "lakestream.groups.classic": {
        "MAX_NAME_BYTES": "Size of a group id or a group instance id",
        "MAX_GROUPS_OF_NAMESPACE": "Consumer groups of a namespace",
        "MAX_MEMBERS": "Members of a group",
        "MAX_GROUP_BYTES": (
            "Total size of a group's subscriptions, and separately of its assignments"
        ),
        "MAX_PROTOCOLS": "Assignors that a group member offers",
        "MIN_SESSION_TIMEOUT_MS": "Shortest session timeout",
        "MAX_SESSION_TIMEOUT_MS": "Longest session timeout",
    },
    "lakestream.groups.consumer": {
        "MAX_SUBSCRIBED_TOPICS": (
            "Topics of a `consumer` group's members, counted once for each subscriber"
        ),
    },
    "lakestream.groups.configs": {
        "MIN_HEARTBEAT_INTERVAL_MS": "Shortest heartbeat interval of a group"
    },
    "lakestream.groups.patterns": {
        "MAX_PATTERN_LENGTH": (
            "Characters in a subscription's regular expression, also with each `{n}` written out"
        ),
    },
    "lakestream.kafka.handlers.groups.consumer": {
        "_MAX_DESCRIPTION_BYTES": "Size of a `consumer` group's description",
    },
    "lakestream.groups.offsets": {
        "MAX_METADATA_BYTES": "Metadata of a committed offset",
        "MAX_GROUP_METADATA_BYTES": (
            "Metadata of all of a group's offsets, counting only entries above 64 bytes"
        ),
        "RETENTION_MS": "Retention of an empty group's offsets",
    },
    "lakestream.groups.metrics": {
        "MAX_LAG_SERIES": "Groups in the lag metric",
    },
    "lakestream.api.mirrors": {"MAX_MIRROR_PATTERNS": "Patterns in one list of a StreamMirror"},
    "lakestream.metadata.mirrors": {"MAX_STATUS_AGE_MS": "Age of a mirror's status"},
    "lakestream.mirror.shares": {
        "MAX_MIRROR_REPLICAS": "Replicas that share a mirror's partitions",
    },
    "lakestream.mirror.services": {
        "MAX_BUFFERED_BYTES": "Batches that wait for their files in a mirror's process",
        "MAX_FETCHING_BYTES": "Fetch responses that a mirror's process asks for at once",
    },
    "lakestream.mirror.source.connection": {
        "MAX_RESPONSE_BYTES": "Size of a source's response",
        "MAX_SILENCE_SECONDS": "Silence of a source's broker or registry",
    },
    "lakestream.mirror.source.registry": {"MAX_SOURCE_SUBJECTS": "Subjects in a source's registry"},
    "lakestream.mirror.partition": {
        "MIN_TOMBSTONE_LAG_MS": (
            "Lag that never counts as missing tombstones, whatever `delete.retention.ms` is"
        ),
    },
    "lakestream.web.server": {
        "MAX_BODY_BYTES": "Size of a request body under `/registry` or `/iceberg`",
        "MAX_ADMIN_BODY_BYTES": "Size of a request body under `/v1`",
        "MAX_HEAD_BYTES": "Size of an HTTP request's line and headers",
        "BODY_SECONDS": "Time to send an HTTP request's body",
        "MAX_HANDLERS": (
            "Requests that `/registry` or `/iceberg` serves at once, with reads and writes counted"
            " separately"
        ),
        "MAX_NAMESPACE_HANDLERS": (
            "Requests of one namespace that `/registry` or `/iceberg` serves at once, with reads "
            "and writes counted separately"
        ),
    },
    "lakestream.net.http": {
        "HANDSHAKE_SECONDS": "Time for a TLS handshake on the HTTP port",
        "IDLE_SECONDS": "Idle time of an HTTP connection",
    },
    "lakestream.web.server:LIMITS": {
        "connections": "HTTP connections of a broker",
        "prelogin_connections": "HTTP connections that have not logged in",
        "prelogin_seconds": (
            "Time for an HTTP connection to log in, while new ones wait to be accepted"
        ),
        "memory": "Memory for requests and responses on the HTTP port",
    },
    "lakestream.net.probes:LIMITS": {
        "connections": "Connections to the metrics port",
        "memory": "Memory for requests and responses on the metrics port",
    },
    "lakestream.net.handshakes": {
        "MAX_HANDSHAKES": "TLS handshakes in progress, on all ports together",
        "PATIENCE_SECONDS": "Time for a TLS handshake, while other handshakes wait",
    },
    "lakestream.web.registry": {
        "MAX_LISTING_BYTES": (
            "Size of a listing under `/registry`, at 64 bytes plus the name for each entry"
        ),
    },
    "lakestream.web.auth": {
        "MAX_TOKEN_REQUEST_BYTES": "Size of an OAuth token request's body",
    },
    "lakestream.api.admin": {
        "MAX_CHANGES": "Changes in an admin API request",
    },
    "lakestream.schemas.limits": {
        "MAX_SCHEMA_BYTES": "Size of a schema",
        "MAX_REFERENCES": "References of a schema, indirect ones included",
        "MAX_REFERENCED_BYTES": "Total size of the schemas that a schema refers to",
        "MAX_SUBJECT_LENGTH": "Characters in a subject's name",
        "MAX_VERSIONS": "Versions of a subject",
        "MAX_COMPARISONS": "Pairs of types that a compatibility check compares",
        "MAX_TEXT_DEPTH": "Nesting depth of a schema's text, or of a value that is stored as JSON",
        "MAX_COLUMN_DEPTH": "Nesting depth of a column",
        "MAX_COLUMNS": "Columns from a schema, nested ones included",
        "MAX_INFERRED_COLUMNS": "Columns inferred from JSON",
        "FREE_PATH_BYTES": (
            "Size of the paths of a record's rescued values, beyond 64 bytes for each of its own"
        ),
    },
    "lakestream.schemas.columns.scalars": {
        "MAX_PRECISION": "Digits of a decimal",
        "MAX_UNSCALED_BYTES": "Size of an encoded decimal",
    },
    "lakestream.schemas.lookup": {
        "NAMES_AT_ONCE": "Unknown schema ids in a row, in keys or in a topic without a subject",
    },
    "lakestream.registry.contracts": {
        "MAX_CONTRACT_BYTES": "Size of a schema's `metadata` and `ruleSet` together",
    },
    "lakestream.api.tables": {"MAX_ADDITIONAL": "Additional tables of a stream"},
    "lakestream.api.column_rules": {"MAX_HINTS": "Entries of a policy's `columns`"},
    "lakestream.tables.toolkit.retyping": {"MAX_RETYPES": "Times that records retype one column"},
    "lakestream.tables.toolkit.maintenance": {
        "ABANDONED_AFTER_MS": "Time without progress in a rewrite",
    },
    "lakestream.tables.prepare.prepare": {
        "MAX_BEFORES": "Updates and deletes in one commit of a CDC table without a key",
    },
    "lakestream.tables.prepare.keyless": {
        "MAX_UNMATCHED": "Changes of such a table that wait for their row from another partition",
    },
    "lakestream.api.expressions.parsing": {
        "MAX_EXPRESSION_LENGTH": "Characters in an expression",
        "MAX_EXPRESSION_DEPTH": "Nesting depth of an expression",
        "MAX_EXPRESSION_NODES": "Parts of an expression, with its macros written out",
    },
    "lakestream.api.transform_rules": {
        "MAX_TRANSFORM_ENTRIES": "Entries of `transform.columns`, and of `transform.drop`",
    },
    "lakestream.api.expressions.sizes": {
        "MAX_GROWTH": "Times that a transform could multiply a field's size",
        "MAX_FIXED_BYTES": "Size that a transform could add to any record",
    },
    "lakestream.tables.transforms.evaluation": {
        "MAX_SEARCHED_BYTES": (
            "Size that a text may have grown to where it is searched for every match, searched "
            "with a pattern of over 512 characters, or normalized"
        ),
        "MAX_SEARCH_SECONDS": (
            "CPU time in which an expression searches a batch, beyond a microsecond for each byte"
        ),
    },
    "lakestream.api.expressions.patterns": {
        "MAX_PATTERN_LENGTH": "Characters in a regular expression, with its counts written out",
    },
    "lakestream.tables.prepare.transform_inputs": {
        "MAX_COMPUTED_BYTES": "Size of what a transform adds to one commit",
    },
    "lakestream.tables.letter_reasons": {
        "MAX_REASONS": "Reasons that `dead-letters list` tells apart",
    },
    "lakestream.tables.delivery.redrive.rounds": {
        "ROUND_LETTERS": "Dead letters in one round of a redrive",
    },
    "lakestream.tables.delivery.metrics": {"MAX_MISFIT_SERIES": "Series of `table_misfit_ratio`"},
    "lakestream.api.transactions": {
        "MAX_TIMEOUT_MS": "Timeout of a transaction",
        "MAX_ID_BYTES": "Size of a transactional id",
        "MAX_PARTITIONS": "Partitions of a transaction",
        "MAX_GROUPS": "Groups of a transaction",
        "MAX_IDS_OF_NAMESPACE": "Transactional ids of a namespace, and so its open transactions",
        "ID_LIFETIME_MS": "Lifetime of an idle transactional id",
    },
    "lakestream.api.resolution": {
        "MAX_TEMPLATE_LENGTH": "Characters in a table name template",
    },
    "lakestream.tables.delivery.zero_copy.loop": {
        "_WRITTEN_FILES": "Files that are written anew for one commit of a zero-copy table",
    },
    "lakestream.tables.delivery.zero_copy.plan": {
        "MAX_FILES": "Files that one commit adds to a zero-copy table",
    },
    "lakestream.tables.sinks.iceberg.partitions": {
        "MAX_PARTITIONS_PER_COMMIT": "Iceberg partitions in one commit",
    },
    "lakestream_operator.resources.policy": {
        "MAX_PATTERNS": (
            "Patterns in a policy's `topics.include`, and separately in `topics.exclude`"
        ),
    },
    "lakestream_operator.resources.mirror": {
        "MAX_LISTED_TOPICS": "Topics listed in a StreamMirror's status",
    },
    "lakestream_operator.resources.user": {
        "MAX_RULES": "Access rules of a StreamUser, imported or not",
    },
    "lakestream_operator.resources.cluster": {
        "MAX_NAME_LENGTH": "Characters in a LakestreamCluster's name",
    },
    "lakestream_operator.manifests.documents": {
        "MAX_FILE_BYTES": "Size of a file given to `dev` or `validate`",
        "MAX_DEPTH": "Nesting depth of a YAML or JSON document",
        "MAX_EXPANSION": "Values that YAML aliases add to a document",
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
    assert len(dict(stated)) == len(stated), "two rows have one name"

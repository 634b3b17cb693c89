"""Names what a zero-copy table cannot do: its files are the stream's, as compaction wrote them."""

from collections.abc import Iterable, Iterator, Mapping

from lakestream.api.capabilities import Refusal, fields_of
from lakestream.api.policy import (
    CatalogType,
    Compression,
    MaterializationPolicy,
    TableCatalog,
    WriteMode,
)
from lakestream.api.resolution import Resolution
from lakestream.api.topics import InvalidTopicConfig, TopicSettings

# Any other field is refused, so a new one is never accepted without effect.
_APPLIED = (
    *("zeroCopy", "catalogRef", "enabled", "topics", "tableNaming"),
    *("tableIdentifier", "rebuildToken", "allowRowLoss", "table.retention.", "framework.paused"),
    *("framework.start", "framework.commit.interval", "framework.commit.maxRetries"),
    "framework.commit.retryDelayMs",
)
_AS_IT_IS = {
    "framework.writeMode": WriteMode.APPEND,
    "table.compression": Compression.ZSTD,
    "adoptExisting": False,
}
# Even from a baseline: without these, the table would show rows or values that it must not.
_NEVER_PASSED_OVER = ("transform.", "framework.writeMode")
_REASONS = {
    ("primaryKey", "framework.writeMode", "framework.cdc."): "has no key, and keeps every record",
    ("transform.",): "has every record as it was produced",
    ("table.sortBy",): "is in the order of offsets",
    ("table.partitionBy",): "is partitioned as its topic is",
    ("table.", "framework.commit.batchSize"): "takes the stream's files as they are",
    ("framework.errorHandling.",): "has no bad records",
    ("adoptExisting",): "has no files but the stream's",
    ("connectionOverrides",): "is in the built-in Iceberg catalog",
    ("columns", "evolution.", "baseSchemaVersion", "defaultSchemaType"): "does not decode values",
}


def refused_in_policy(
    catalog: TableCatalog, policy: MaterializationPolicy, own: MaterializationPolicy | None = None
) -> list[Refusal]:
    """Lists what `zeroCopy` rules out in an effective policy, of which `own` is the stream's part.

    A stream cannot unset what it inherits. So where it chooses `zeroCopy` itself, a baseline's
    field that only describes a copy is let through.
    """
    if not policy.zero_copy:
        return []
    refusals = [*_refused_catalog(catalog), *_refused_fields(policy, own)]
    if own is None or own.zero_copy:
        return refusals
    remedy = "; the baseline sets zeroCopy, so give this policy zeroCopy: false"
    return [Refusal(field, reason + remedy) for field, reason in refusals]


def refused_in_topic(policy: MaterializationPolicy, config: Mapping[str, str]) -> list[Refusal]:
    if policy.zero_copy and TopicSettings.of(config).compact:
        reason = (
            "the topic's cleanup.policy has compact, and key compaction would rewrite the table's "
            "files; set zeroCopy: false for this stream"
        )
        return [Refusal("zeroCopy", reason)]
    return []


def check_config(
    before: Mapping[str, str], after: Mapping[str, str], tables: Iterable[Resolution]
) -> None:
    """Raises if a client's new topic config asks for what one of the topic's tables rules out."""
    for table in tables:
        if refused_in_topic(table.policy, after) and not TopicSettings.of(before).compact:
            raise InvalidTopicConfig(
                f"cleanup.policy cannot have compact: the table {table.full_name} has zeroCopy, "
                "and key compaction would rewrite its files"
            )


def _refused_catalog(catalog: TableCatalog) -> Iterator[Refusal]:
    if catalog.type == CatalogType.NONE:
        return  # It refuses every field itself.
    if catalog.type != CatalogType.ICEBERG or catalog.connection or catalog.secret_keys:
        yield Refusal(
            "zeroCopy",
            f"TableCatalog {catalog.name} is not the built-in Iceberg catalog (type ICEBERG, with "
            "no connection), the only one in which no other engine can rewrite the stream's files",
        )


def _refused_fields(
    policy: MaterializationPolicy, own: MaterializationPolicy | None
) -> Iterator[Refusal]:
    chosen = fields_of(own or MaterializationPolicy())
    for field, value in fields_of(policy).items():
        if field.startswith(_APPLIED) or value in ((), "", _AS_IT_IS.get(field)):
            continue
        inherited = "zeroCopy" in chosen and field not in chosen
        if inherited and not field.startswith(_NEVER_PASSED_OVER):
            continue
        known = (reason for names, reason in _REASONS.items() if field.startswith(names))
        yield Refusal(field, f"a table with zeroCopy {next(known, 'has no use for it')}")

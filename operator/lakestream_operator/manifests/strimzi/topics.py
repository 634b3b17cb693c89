"""Turns a KafkaTopic into the spec of a Stream that deletes no more than the topic did.

Where a setting that deletes records is unknown or unreadable, the Stream keeps them.
"""

import re
from collections.abc import Mapping
from typing import Any

from lakestream.api import topics, units
from lakestream.api.errors import InvalidArgument
from lakestream.api.mirrors import Mirror, Source
from lakestream_operator.manifests.strimzi.models import Kafka, KafkaTopic, Note

_INTERNAL = re.compile(
    r"__consumer_offsets|__transaction_state|__share_group_state|__strimzi.*"
    r"|strimzi\.cruisecontrol\..*"
)
_DEFAULT_MIRROR = Mirror("", Source(""), "")
# The broker config that gives each topic config its default.
_BROKER_DEFAULTS = {
    "cleanup.policy": "log.cleanup.policy",
    "retention.ms": "log.retention.ms",
    "retention.bytes": "log.retention.bytes",
    "delete.retention.ms": "log.cleaner.delete.retention.ms",
    "min.compaction.lag.ms": "log.cleaner.min.compaction.lag.ms",
    "max.compaction.lag.ms": "log.cleaner.max.compaction.lag.ms",
    "min.cleanable.dirty.ratio": "log.cleaner.min.cleanable.ratio",
    "max.message.bytes": "message.max.bytes",
    "message.timestamp.type": "log.message.timestamp.type",
    "message.timestamp.before.max.ms": "log.message.timestamp.before.max.ms",
    "message.timestamp.after.max.ms": "log.message.timestamp.after.max.ms",
    "message.timestamp.difference.max.ms": "log.message.timestamp.difference.max.ms",
    "compression.type": "compression.type",
}
# In Kafka the finer unit wins.
_RETENTION_UNITS = {"log.retention.hours": 3_600_000, "log.retention.minutes": 60_000}
# For each config that decides what is deleted, the value that deletes nothing.
_KEEPING = {
    "cleanup.policy": "",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "delete.retention.ms": str(units.INT64_MAX),
    "min.compaction.lag.ms": str(units.INT64_MAX),
}


def is_internal(topic: KafkaTopic) -> bool:
    return bool(_INTERNAL.fullmatch(topic.topic))


def broker_defaults(kafka: Kafka, note: Note) -> dict[str, str]:
    """The topic configs that the brokers' own configs stand for."""
    given = kafka.spec.kafka.config
    defaults: dict[str, str] = {}
    fields = [(field, "retention.ms") for field in _RETENTION_UNITS]
    for field, name in fields + [(field, name) for name, field in _BROKER_DEFAULTS.items()]:
        if field in given:
            text = given[field].strip()
            if name == "retention.ms" and re.fullmatch(r"[-+]?[0-9]{1,19}", text):
                milliseconds = int(text) * _RETENTION_UNITS.get(field, 1)
                text = str(max(-1, min(milliseconds, units.INT64_MAX)))
            defaults |= _checked(name, text, note, "spec", "kafka", "config", field)
    return defaults


def stream_spec(
    topic: KafkaTopic, kafka: Kafka | None, defaults: Mapping[str, str], note: Note
) -> dict[str, Any]:
    if not _DEFAULT_MIRROR.copies(topic.topic):
        note((), f"the Stream stays empty unless the mirror's topics.include names {topic.topic}")
    config = dict(defaults)
    for name, text in topic.spec.config.items():
        config |= _checked(name, text, note, "spec", "config", name)
    policy = topics.list_items(config.get("cleanup.policy", "delete"))
    brokers = kafka.spec.kafka.config if kafka else {}
    if "compact" in policy and brokers.get("log.cleaner.enable", "").lower() == "false":
        policy.remove("compact")
        config["cleanup.policy"] = ",".join(policy)
        note(("spec", "config", "cleanup.policy"), "compact is left out: the log cleaner is off")
    if kafka is None and "retention.ms" not in config and "delete" in policy:
        config["retention.ms"] = "-1"
        message = (
            "the brokers' default is unknown, so it is unlimited; import the Kafka resource too"
        )
        note(("spec", "config", "retention.ms"), message)
    retention = {}
    if (time := config.pop("retention.ms", None)) is not None:
        retention["time"] = _duration(int(time))
    if (size := config.pop("retention.bytes", None)) is not None:
        retention["size"] = _size(int(size))
    default_count = brokers.get("num.partitions", "")
    count = topic.spec.partitions or (int(default_count) if default_count.isdecimal() else None)
    return {
        "topicName": topic.topic if topic.topic != topic.metadata.name else None,
        "partitions": count,
        "retention": retention,
        "config": config,
    }


def _checked(name: str, text: str, note: Note, *path: str) -> dict[str, str]:
    """The config as a Stream takes it, or the safest thing in its place."""
    if name in topics.CONFIGS and topics.CONFIGS[name].inert:
        note(path, "not needed: it is about brokers' disks or replicas")
        return {}
    try:
        return topics.checked_config({name: text})
    except InvalidArgument as error:
        if name in _KEEPING:
            note(path, f"{error}. The Stream has the value that deletes nothing")
            return {name: _KEEPING[name]}
        if name == "max.message.bytes" and text.strip().isdecimal():
            note(path, f"lowered to {topics.MAX_BATCH_BYTES}, which is the most that a batch holds")
            return {name: str(topics.MAX_BATCH_BYTES)}
        note(path, str(error))
        return {}


def _duration(milliseconds: int) -> str:
    if milliseconds in (-1, units.INT64_MAX):
        return "unlimited"
    # A float of seconds would round a long time.
    return f"{milliseconds}ms" if milliseconds % 1000 else units.duration_text(milliseconds // 1000)


def _size(count: int) -> str:
    return "unlimited" if count < 0 else units.size_text(count) if count else "0"

"""Checks topic names and topic configs, and parses the configs that have an effect."""

import base64
import difflib
import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from lakestream.api.errors import InvalidArgument
from lakestream.api.records import Codec
from lakestream.api.units import INT64_MAX, MIB

MAX_PARTITIONS = 10_000
MAX_BATCH_BYTES = 16 * MIB
PROFILE = "lakestream.profile"
MAX_DECOMPRESSED = "max.decompressed.message.bytes"


class Profile(StrEnum):
    """Which of a topic's appends go through the metadata store, and not through WAL objects."""

    AUTO = "Auto"  # Small ones, unless their producer is waiting for an upload anyway.
    STANDARD = "Standard"  # None.
    LOW_LATENCY = "LowLatency"  # All small ones.


class InvalidTopicName(InvalidArgument):
    """Kafka does not allow that name for a topic."""


class InvalidTopicConfig(InvalidArgument):
    """A topic config is unknown, or has a bad value."""


class InvalidPartitions(InvalidArgument):
    """The number of partitions is out of range, or lower than before."""


def is_topic_name(name: str) -> bool:
    return name not in (".", "..") and bool(re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name))


def check_topic_name(name: str) -> None:
    if not is_topic_name(name):
        raise InvalidTopicName(
            f"{name[:260]!r} is not a topic name: use 1 to 249 letters, digits, '.', '_' or '-'"
        )


def new_topic_id() -> str:
    # A leading dash would read as a flag in Kafka's own tools.
    while (text := topic_id_text(os.urandom(16))).startswith("-"):
        pass
    return text


def topic_id_text(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def topic_id_bytes(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


class ValueRule(NamedTuple):
    """The values that a topic config accepts."""

    kind: str  # Kafka's name for the type.
    wanted: str  # Completes "it must be ...".
    stored: Callable[[str], str | None]  # Gives the value as it is stored, or None if it is bad.


class TopicConfig(NamedTuple):
    """One known topic config."""

    default: str
    rule: ValueRule
    inert: bool = False  # It is accepted and has no effect, as it is about what is not here.


def list_items(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, (part.strip() for part in text.split(",")))))


def _integer(low: int, high: int = INT64_MAX) -> ValueRule:
    def stored(text: str) -> str | None:
        fits = re.fullmatch(r"[+-]?[0-9]{1,19}", text) and low <= int(text) <= high
        return str(int(text)) if fits else None

    kind = "long" if high == INT64_MAX else "int"
    return ValueRule(kind, f"a whole number from {low} to {high}", stored)


def _one_of(*choices: str, kind: str = "string") -> ValueRule:
    by_lower = {choice.lower(): choice for choice in choices}
    return ValueRule(kind, f"one of {', '.join(choices)}", lambda text: by_lower.get(text.lower()))


def _matching(kind: str, pattern: str, wanted: str) -> ValueRule:
    return ValueRule(kind, wanted, lambda text: text if re.fullmatch(pattern, text) else None)


def _ratio(text: str) -> str | None:
    is_number = re.fullmatch(r"\+?([0-9]{0,9}\.?[0-9]{1,30}|[0-9]\.)([eE][+-]?[0-9]{1,2})?", text)
    return text if is_number and float(text) <= 1 else None


def _cleanup_policy(text: str) -> str | None:
    parts = list_items(text)
    return ",".join(parts) if set(parts) <= {"compact", "delete"} else None


def _inert(default: object, rule: ValueRule) -> TopicConfig:
    return TopicConfig(str(default), rule, inert=True)


_INT32_MAX = 2**31 - 1
_LARGEST_ARRAY = _INT32_MAX - 8  # Of Java.
_BOOLEAN = _one_of("true", "false", kind="boolean")
_RATIO = ValueRule("double", "a number from 0 to 1", _ratio)
_CLEANUP = ValueRule("list", "delete, compact, both or neither", _cleanup_policy)
_RELEASE = _matching("string", r"[0-9][0-9.]{1,12}(-IV[0-9])?", "a Kafka release")
_UNLIMITED = str(INT64_MAX)
_CODECS = {codec.name.lower() if codec else "uncompressed": codec for codec in Codec}
_REPLICAS = _matching("list", r"\*|[0-9:, ]{0,32767}", "* or a list of partition:broker")

CONFIGS: dict[str, TopicConfig] = {
    "cleanup.policy": TopicConfig("delete", _CLEANUP),
    "retention.ms": TopicConfig("604800000", _integer(-1)),
    "retention.bytes": TopicConfig("-1", _integer(-INT64_MAX - 1)),
    "delete.retention.ms": TopicConfig("86400000", _integer(0)),
    "min.compaction.lag.ms": TopicConfig("0", _integer(0)),
    "max.compaction.lag.ms": TopicConfig(_UNLIMITED, _integer(1)),
    "min.cleanable.dirty.ratio": TopicConfig("0.5", _RATIO),
    "max.message.bytes": TopicConfig("1048588", _integer(0, MAX_BATCH_BYTES)),
    MAX_DECOMPRESSED: TopicConfig(str(_LARGEST_ARRAY), _integer(1, _LARGEST_ARRAY)),
    "message.timestamp.type": TopicConfig("CreateTime", _one_of("CreateTime", "LogAppendTime")),
    "message.timestamp.before.max.ms": TopicConfig(_UNLIMITED, _integer(0)),
    "message.timestamp.after.max.ms": TopicConfig(_UNLIMITED, _integer(0)),
    "message.timestamp.difference.max.ms": TopicConfig(_UNLIMITED, _integer(0)),
    PROFILE: TopicConfig("Auto", _one_of(*map(str, Profile))),
    "compression.type": TopicConfig("producer", _one_of("producer", *_CODECS)),
    "compression.gzip.level": TopicConfig("-1", _integer(-1, 9)),
    "compression.lz4.level": TopicConfig("9", _integer(1, 17)),
    "compression.zstd.level": TopicConfig("3", _integer(-131072, 22)),
    "errors.deadletterqueue.group.enable": _inert("false", _BOOLEAN),
    "file.delete.delay.ms": _inert(60000, _integer(0)),
    "flush.messages": _inert(_UNLIMITED, _integer(1)),
    "flush.ms": _inert(_UNLIMITED, _integer(0)),
    "follower.replication.throttled.replicas": _inert("", _REPLICAS),
    "index.interval.bytes": _inert(4096, _integer(0, _INT32_MAX)),
    "internal.segment.bytes": _inert(1073741824, _integer(1, _INT32_MAX)),
    "leader.replication.throttled.replicas": _inert("", _REPLICAS),
    "local.retention.bytes": _inert(-2, _integer(-2)),
    "local.retention.ms": _inert(-2, _integer(-2)),
    "message.downconversion.enable": _inert("true", _BOOLEAN),
    "message.format.version": _inert("3.0-IV1", _RELEASE),
    "min.insync.replicas": _inert(1, _integer(1, _INT32_MAX)),
    "preallocate": _inert("false", _BOOLEAN),
    "remote.copy.lag.bytes": _inert(-1, _integer(-1)),
    "remote.copy.lag.ms": _inert(0, _integer(-1)),
    "remote.log.copy.disable": _inert("false", _BOOLEAN),
    "remote.log.delete.on.disable": _inert("false", _BOOLEAN),
    "remote.storage.enable": _inert("false", _BOOLEAN),
    "segment.bytes": _inert(1073741824, _integer(14, _INT32_MAX)),
    "segment.index.bytes": _inert(10485760, _integer(4, _INT32_MAX)),
    "segment.jitter.ms": _inert(0, _integer(0)),
    "segment.ms": _inert(604800000, _integer(1)),
    "unclean.leader.election.enable": _inert("false", _BOOLEAN),
}


def known_config(name: str) -> TopicConfig:
    if name not in CONFIGS:
        close = difflib.get_close_matches(name[:80], CONFIGS, n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise InvalidTopicConfig(f"unknown topic config {name[:80]!r}{hint}")
    return CONFIGS[name]


def checked_config(config: Mapping[str, str]) -> dict[str, str]:
    """Returns the configs as they are stored. An unknown name or a bad value is refused by name."""
    checked = {}
    for name, value in config.items():
        rule = known_config(name).rule
        if (stored := rule.stored(value.strip())) is None:
            raise InvalidTopicConfig(f"{name} is {value[:80]!r}; it must be {rule.wanted}")
        checked[name] = stored
    return checked


@dataclass(frozen=True, slots=True)
class TopicSettings:
    """A topic's configs that have an effect, parsed. A negative retention is unlimited."""

    delete: bool
    compact: bool
    retention_ms: int
    retention_bytes: int
    delete_retention_ms: int
    min_compaction_lag_ms: int
    max_compaction_lag_ms: int
    min_dirty_ratio: float
    max_batch_bytes: int
    max_decompressed_bytes: int  # Of one record of a compressed batch.
    log_append_time: bool
    profile: Profile
    max_past_ms: int  # How far a record's timestamp may lie from the broker's clock.
    max_future_ms: int
    codec: Codec | None  # None keeps the producer's.
    compression_level: int

    @staticmethod
    def of(config: Mapping[str, str]) -> "TopicSettings":
        return _parsed(tuple(config.items()))


@functools.lru_cache(maxsize=4096)
def _parsed(items: tuple[tuple[str, str], ...]) -> TopicSettings:
    config = {name: known.default for name, known in CONFIGS.items()} | dict(items)
    either_way = int(config["message.timestamp.difference.max.ms"])
    return TopicSettings(
        delete="delete" in config["cleanup.policy"],
        compact="compact" in config["cleanup.policy"],
        retention_ms=int(config["retention.ms"]),
        retention_bytes=int(config["retention.bytes"]),
        delete_retention_ms=int(config["delete.retention.ms"]),
        min_compaction_lag_ms=int(config["min.compaction.lag.ms"]),
        max_compaction_lag_ms=int(config["max.compaction.lag.ms"]),
        min_dirty_ratio=float(config["min.cleanable.dirty.ratio"]),
        max_batch_bytes=int(config["max.message.bytes"]),
        max_decompressed_bytes=int(config[MAX_DECOMPRESSED]),
        log_append_time=config["message.timestamp.type"] == "LogAppendTime",
        profile=Profile(config[PROFILE]),
        max_past_ms=min(either_way, int(config["message.timestamp.before.max.ms"])),
        max_future_ms=min(either_way, int(config["message.timestamp.after.max.ms"])),
        codec=_CODECS.get(config["compression.type"]),
        compression_level=_compression_level(config),
    )


def _compression_level(config: Mapping[str, str]) -> int:
    name = f"compression.{config['compression.type']}.level"
    level = int(config.get(name, 0))
    # As in Kafka, LZ4's default stands for its fast compressor, which the library calls level 0.
    return 0 if (name, level) == ("compression.lz4.level", 9) else level

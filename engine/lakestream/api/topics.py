"""Topic names and topic configs."""

import base64
import difflib
import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lakestream.api.errors import InvalidArgument
from lakestream.api.units import INT64_MAX, MIB

MAX_PARTITIONS = 10_000
MAX_BATCH_BYTES = 16 * MIB
PROFILE = "lakestream.profile"


class InvalidTopicName(InvalidArgument):
    pass


class InvalidTopicConfig(InvalidArgument):
    pass


class InvalidPartitions(InvalidArgument):
    pass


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


class TopicConfig(NamedTuple):
    default: str
    check: Callable[[str], str]  # Gives the value as it is stored, or raises ValueError.
    inert: bool = False  # It only means something with disks.


def _integer(low: int, high: int = INT64_MAX) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(r"[+-]?[0-9]{1,19}", text) or not low <= int(text) <= high:
            raise ValueError(f"a whole number from {low} to {high}")
        return str(int(text))

    return check


def _one_of(*choices: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"one of {', '.join(choices)}")

    return check


def _ratio(text: str) -> str:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+([eE]-?[0-9]{1,2})?", text) or float(text) > 1:
        raise ValueError("a number from 0 to 1")
    return text


def _cleanup_policy(text: str) -> str:
    parts = list(dict.fromkeys(part.strip() for part in text.split(",")))
    if not set(parts) <= {"compact", "delete"}:
        raise ValueError("delete, compact or compact,delete")
    return ",".join(parts)


_BOOLEAN = _one_of("true", "false")

CONFIGS: dict[str, TopicConfig] = {
    "cleanup.policy": TopicConfig("delete", _cleanup_policy),
    "retention.ms": TopicConfig("604800000", _integer(-1)),
    "retention.bytes": TopicConfig("-1", _integer(-1)),
    "delete.retention.ms": TopicConfig("86400000", _integer(0)),
    "min.compaction.lag.ms": TopicConfig("0", _integer(0)),
    "max.compaction.lag.ms": TopicConfig(str(INT64_MAX), _integer(1)),
    "min.cleanable.dirty.ratio": TopicConfig("0.5", _ratio),
    "max.message.bytes": TopicConfig("1048588", _integer(0, MAX_BATCH_BYTES)),
    "message.timestamp.type": TopicConfig("CreateTime", _one_of("CreateTime", "LogAppendTime")),
    PROFILE: TopicConfig("Standard", _one_of("Standard", "LowLatency")),
    "min.insync.replicas": TopicConfig("1", _integer(1), inert=True),
    "segment.bytes": TopicConfig("1073741824", _integer(14), inert=True),
    "segment.ms": TopicConfig("604800000", _integer(1), inert=True),
    "unclean.leader.election.enable": TopicConfig("false", _BOOLEAN, inert=True),
}


def checked_config(config: Mapping[str, str]) -> dict[str, str]:
    """The configs as they are stored. An unknown name or a bad value is refused by name."""
    checked = {}
    for name, value in config.items():
        if name not in CONFIGS:
            close = difflib.get_close_matches(name[:80], CONFIGS, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InvalidTopicConfig(f"unknown topic config {name[:80]!r}{hint}")
        try:
            checked[name] = CONFIGS[name].check(value.strip())
        except ValueError as wanted:
            raise InvalidTopicConfig(f"{name} is {value[:80]!r}; it must be {wanted}") from None
    return checked


@dataclass(frozen=True, slots=True)
class TopicSettings:
    """The configs that act, parsed. A negative retention is unlimited."""

    delete: bool
    compact: bool
    retention_ms: int
    retention_bytes: int
    delete_retention_ms: int
    min_compaction_lag_ms: int
    max_compaction_lag_ms: int
    min_dirty_ratio: float
    max_batch_bytes: int
    log_append_time: bool
    low_latency: bool

    @staticmethod
    def of(config: Mapping[str, str]) -> "TopicSettings":
        return _parsed(tuple(config.items()))


@functools.lru_cache(maxsize=4096)
def _parsed(items: tuple[tuple[str, str], ...]) -> TopicSettings:
    config = {name: known.default for name, known in CONFIGS.items()} | dict(items)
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
        log_append_time=config["message.timestamp.type"] == "LogAppendTime",
        low_latency=config[PROFILE] == "LowLatency",
    )

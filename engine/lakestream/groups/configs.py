"""Defines a group's configs, which set the timing of its members of the consumer protocol.

As in Kafka, they can be set before the group exists, and they outlast it.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from lakestream.groups import consumer
from lakestream.groups.classic import (
    MAX_SESSION_TIMEOUT_MS,
    MIN_SESSION_TIMEOUT_MS,
    GroupError,
    GroupErrorCode,
)

# librdkafka waits only one interval for the response to a heartbeat.
MIN_HEARTBEAT_INTERVAL_MS = 1_000
NAMES = _SESSION, _INTERVAL = "consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"
_LEAST = {_SESSION: MIN_SESSION_TIMEOUT_MS, _INTERVAL: MIN_HEARTBEAT_INTERVAL_MS}


class GroupConfig(NamedTuple):
    """The configs, in the order of `NAMES`. None stands for the default."""

    session_timeout_ms: int | None = None
    heartbeat_interval_ms: int | None = None

    @property
    def timing(self) -> consumer.Timing:
        return consumer.Timing(
            self.session_timeout_ms or consumer.SESSION_TIMEOUT_MS,
            self.heartbeat_interval_ms or consumer.HEARTBEAT_INTERVAL_MS,
        )

    def amended(self, changes: Mapping[str, str | None]) -> "GroupConfig":
        """Sets configs by name, and deletes those whose value is None."""
        values = dict(zip(NAMES, self, strict=True))
        for name, text in changes.items():
            values[name] = None if text is None else _parse(name, text)
        config = GroupConfig(values[_SESSION], values[_INTERVAL])
        session, interval = config.timing
        if interval >= session:
            raise _invalid(f"{_INTERVAL} ({interval}) must be below {_SESSION} ({session})")
        return config


def _parse(name: str, text: str) -> int:
    if name not in _LEAST:
        raise _invalid(f"a group has no config {name[:80]!r}, only {' and '.join(NAMES)}")
    least, most, text = _LEAST[name], MAX_SESSION_TIMEOUT_MS, text.strip()
    if not re.fullmatch(r"\+?[0-9]{1,10}", text) or not least <= int(text) <= most:
        raise _invalid(f"{name} must be an integer from {least} to {most}, not {text[:80]!r}")
    return int(text)


def _invalid(why: str) -> GroupError:
    return GroupError(GroupErrorCode.INVALID_CONFIG, why)

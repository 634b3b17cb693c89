"""Recognises the topics in which Kafka's own programs keep their state.

A baseline policy gives them no table: none holds records that are meant to be rows, and Connect's
hold passwords. Connect's can have any name, so they are known by their first records.
"""

import re
from collections.abc import Mapping

import msgspec

from lakestream.api.logs import Bounds
from lakestream.api.streams import Stream
from lakestream.api.topics import TopicSettings
from lakestream.api.units import KIB
from lakestream.storage.read.reader import LogReader

_CONNECT = "Kafka Connect"
# The program, the topic's name, and whether the program always makes that topic compacted.
_NAMES = (
    ("Kafka Streams", r".+-.+-changelog", True),
    ("Kafka Streams", r".+-.+-repartition", False),
    ("Kafka Streams", r"(?i).+-subscription-(registration|response)(-[0-9]+)?-topic", False),
    ("MirrorMaker", r"mm2-.+[.-]internal|.+\.checkpoints\.internal", False),
    ("MirrorMaker", r"(.+\.)?heartbeats", True),
    ("a schema registry", r"_schemas", True),
    ("Kafka or one of its tools", r"__.+|_confluent.+", False),
)
# The keys of Connect's config and status topics, each with a field that its value always has.
_CONNECT_RECORDS = (
    (rb"session-key", "algorithm"),
    (rb"connector-.+|task-.+-[0-9]+", "properties"),
    (rb"commit-.+", "tasks"),
    (rb"status-(connector|task)-.+", "worker_id"),
    (rb"status-topic-.+:connector-.+", "topic"),
)
_SAMPLE_RECORDS, _SAMPLE_BYTES, _SAMPLE_LOGS = 20, 64 * KIB, 4


def program_by_name(stream: Stream) -> str:
    """Returns the program that names its topics like this one, or ""."""
    compacted = TopicSettings.of(stream.config).compact
    for program, name, needs_compaction in _NAMES:
        if re.fullmatch(name, stream.topic or "") and (compacted or not needs_compaction):
            return program
    return ""


async def program_of(reader: LogReader, stream: Stream, bounds: Mapping[int, Bounds]) -> str:
    """Returns the program that keeps its state in the topic, or "". `bounds` are by partition."""
    # Connect refuses to start on topics that are not compacted.
    if (program := program_by_name(stream)) or not TopicSettings.of(stream.config).compact:
        return program
    written = [(stream.log_ids[p], log) for p, log in bounds.items() if log.start < log.end]
    for log_id, log in written[:_SAMPLE_LOGS]:
        offset = log.start
        records: list[dict[str, bytes | None]] = []
        while offset < log.end and not records:
            found, offset = await reader.records(log_id, offset, log.end, _SAMPLE_BYTES)
            records = found.select(["key", "value"]).slice(0, _SAMPLE_RECORDS).to_pylist()
        if any(_is_connect_record(each["key"] or b"", each["value"] or b"") for each in records):
            return _CONNECT
    return ""


def _is_connect_record(key: bytes, value: bytes) -> bool:
    try:
        for pattern, field in _CONNECT_RECORDS:
            if re.fullmatch(pattern, key):
                return field in msgspec.json.decode(value, type=dict[str, msgspec.Raw])
        # The offsets topic is keyed by the connector's name and its source partition.
        msgspec.json.decode(key, type=tuple[str, dict[str, msgspec.Raw] | None])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return True

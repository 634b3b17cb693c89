"""Finds where two responses differ in what a client can act on."""

import re
import struct
import time
from collections import namedtuple

import msgspec
from aiokafka.record.memory_records import MemoryRecords
from kio.schema.errors import ErrorCode

ABSENT = "absent"
CLOSED = "a closed connection"

# Each broker makes these up. They must stand for each other throughout a sequence.
_ID_KINDS = {
    "topic_id": "topic",
    "member_id": "member",
    "leader": "member",
    "producer_id": "producer",
    "v3_and_below_producer_id": "producer",
    "cluster_id": "cluster",
    "port": "port",
    "log_dir": "folder",
}
_NO_IDS = (None, "", -1, bytes(16))
# Arrays are compared without regard to order, by the first of these fields that is set.
_KEYS = (
    *("name", "topic", "topic_name", "resource_name", "group_id", "key", "user", "client_id"),
    *("transactional_id", "partition_index", "partition", "partition_id", "index", "batch_index"),
    *("member_id", "group_instance_id", "topic_id", "producer_id"),
    *("node_id", "broker_id", "api_key"),
)
_PROSE = {"error_message", "batch_index_error_message", "documentation"}
# What clients still read beside an error code.
_BESIDE_AN_ERROR = {"error_code", "base_offset", "record_errors", "member_id"}
_CLOCKS = {"timestamp", "log_append_time_ms", "last_timestamp", "transaction_start_time_ms"}
_SETS = {"partitions", "subscribed_topic_names", "unknown_state_filters"}
_RECENT_MS = 600_000
# A batch's length, leader epoch, attributes, producer epoch and base sequence.
_BATCH = struct.Struct(">8xii5xh28xhi")

Found = namedtuple("Found", "api version request path kafka ours")


class Known(namedtuple("Known", "row apis path kafka ours when", defaults=[..., ..., None])):
    """A difference that is allowed, because the manual has `row` for it.

    `apis` and `path` are patterns. `kafka` and `ours` are the values, where they are fixed, and
    `when` narrows it down further.
    """

    def explains(self, found):
        return (
            re.fullmatch(self.apis, found.api)
            and re.search(f"(^|\\.)({self.path})$", found.path)
            and self.kafka in (..., found.kafka)
            and self.ours in (..., found.ours)
            and (self.when is None or self.when(found))
        )


def known_code(row, apis, kafka, ours, when=None):
    """A difference in an error code. Kafka has codes that we never send, so these go by name."""
    return Known(row, apis, "error_code", kafka, ours, when)


def with_request(pattern):
    """A `when` for requests whose `repr` holds the pattern."""
    return lambda found: re.search(pattern, repr(found.request))


class Ids:
    """Which of our ids stands for which of Kafka's."""

    def __init__(self):
        self._ours, self._kafkas = {}, {}

    def ours(self, field, value):
        return self._ours.get((_ID_KINDS[field], value), value) if field in _ID_KINDS else value

    def kafkas(self, field, value):
        return self._kafkas.get((_ID_KINDS[field], value), value) if field in _ID_KINDS else value

    def match(self, field, kafka, ours):
        """Says whether the two stand for each other. Two that are both new do from now on."""
        if field not in _ID_KINDS or kafka in _NO_IDS or ours in _NO_IDS:
            return kafka == ours
        theirs, own = (_ID_KINDS[field], kafka), (_ID_KINDS[field], ours)
        if theirs not in self._ours and own not in self._kafkas:
            self._ours[theirs], self._kafkas[own] = ours, kafka
        return self._ours.get(theirs) == ours


def plain(value, field=""):
    """A decoded response as dicts and lists, without its prose and with its records decoded."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value).items()
        return {name: plain(each, name) for name, each in fields if name not in _PROSE}
    if field == "records":
        return tuple(_records(value or b""))
    if isinstance(value, list | tuple) or field == "aborted_transactions":  # Null means none.
        items = [plain(each) for each in value or ()]
        return sorted(items) if field in _SETS and not _holds_structs(items) else items
    if field in ("error_code", "partition_error_code"):
        return ErrorCode(value).name.upper()
    return _clock(value) if field in _CLOCKS else value


def _clock(timestamp):
    return "now" if abs(timestamp - time.time() * 1000) < _RECENT_MS else timestamp


def _records(data):
    """Kafka may end a response with part of a batch, which clients drop."""
    while len(data) >= _BATCH.size and len(data) >= (size := 12 + _BATCH.unpack_from(data)[0]):
        about = _BATCH.unpack_from(data)[1:]
        batch, data = MemoryRecords(bytes(data[:size])).next_batch(), data[size:]
        assert batch.validate_crc()
        for each in batch:
            yield each.offset, _clock(each.timestamp), each.key, each.value, each.headers, about


def differences(kafka, ours, ids, path="", field=""):
    """Yields the path of each difference, with Kafka's value and ours."""
    if isinstance(kafka, dict) and isinstance(ours, dict):
        codes = kafka.get("error_code", "NONE"), ours.get("error_code", "NONE")
        if codes[0] != codes[1]:
            yield f"{path}.error_code", *codes
            return
        for name in kafka:
            if codes[0] == "NONE" or name in _BESIDE_AN_ERROR:
                yield from differences(kafka[name], ours[name], ids, f"{path}.{name}", name)
    elif _holds_structs(kafka, ours):
        theirs, own = _by_key(kafka, lambda _, value: value), _by_key(ours, ids.kafkas)
        for key in theirs | own:
            pair = theirs.get(key, ABSENT), own.get(key, ABSENT)
            yield from differences(*pair, ids, f"{path}[{key}]")
    elif not ids.match(field, kafka, ours):
        yield path, kafka, ours


def _holds_structs(*arrays):
    are_arrays = all(isinstance(array, list) for array in arrays)
    return are_arrays and any(isinstance(each, dict) for array in arrays for each in array)


def _by_key(entries, translate):
    """An entry whose key was seen before gets a ' for each time."""
    keyed = {}
    for entry in entries:
        names = (n for n in _KEYS if entry.get(n) not in (None, "", bytes(16)))
        key = str(translate(name, entry[name])) if (name := next(names, None)) else ""
        if "resource_type" in entry:
            key = f"{entry['resource_type']}:{key}"
        while key in keyed:
            key += "'"
        keyed[key] = entry
    return keyed

"""Reads from Debezium's `source` where each event stands in the log of its database."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lakestream.schemas.columns.decoded import DecodedRun
from lakestream.tables.source_history import Place
from lakestream.tables.toolkit.columns import kind

_TABLE = ("name", "db", "schema", "table", "collection")
_OF_SNAPSHOT = ("connector", "version", "snapshot")
_TEXTS = (*_TABLE, "sequence", "file", "gtid", "commit_lsn", "change_lsn", *_OF_SNAPSHOT)
_NUMBERS = ("ts_ms", "lsn", "txId", "pos", "row", "event_serial_no")
_OF_RECORD = ("partition", "offset", "timestamp")
_SENT = "sent_ms"
_LAST_COMMIT = re.compile(r'\["([0-9]{1,19})"')
_BINLOG_NUMBER = re.compile(r"\.([0-9]{1,18})\Z")
_SQL_SERVER_LSN = re.compile("[0-9a-f]{8}:[0-9a-f]{8}:[0-9a-f]{4}", re.IGNORECASE)
# These connectors give one `ts_ms` to all rows of a table's snapshot. Before 2.2, each may differ.
_WHOLE_SNAPSHOT = re.compile(
    r"(postgresql|mysql|mariadb|sqlserver) (2\.[2-9]|[3-9]|[1-9][0-9])\.\S+ "
    "(true|(first|last)(_in_data_collection)?)"
)


def source_of(events: DecodedRun) -> DecodedRun:
    """Keeps what says where the events stand: some members of `source`, and the time of sending."""
    rows, found = events.rows, {}
    if "source" in rows.column_names and kind(type_ := rows["source"].type) == "struct":
        for member in type_:
            is_text = member.name in _TEXTS and member.type == pa.string()
            if is_text or (member.name in _NUMBERS and pa.types.is_integer(member.type)):
                found[member.name] = pc.struct_field(rows["source"], [member.name])
        if "ts_ms" in rows.column_names and pa.types.is_integer(rows["ts_ms"].type):
            found[_SENT] = rows["ts_ms"]
    return DecodedRun(events.positions, pa.table(found))


def tables_of(sources: Sequence[DecodedRun]) -> dict[str, int]:
    """Returns the source tables that the events name, each with its first position."""
    first: dict[str, int] = {}
    for run in sources:
        if names := [name for name in _TABLE if name in run.rows.column_names]:
            rows = run.rows.select(names).append_column("position", pa.array(run.positions))
            for row in rows.group_by(names).aggregate([("position", "min")]).to_pylist():
                if table := _table(row):
                    first[table] = min(row["position_min"], first.get(table, row["position_min"]))
    return first


def are_newer_than(records: pa.Table, sources: Sequence[DecodedRun], place: Place) -> bool:
    """Whether the clocks alone show that none of the events precedes that place."""
    if not place.log and not place.source_ms:
        partitions, offsets, times = (records[name].to_numpy() for name in _OF_RECORD)
        earlier = (partitions == place.partition) & (offsets < place.offset)
        return not (earlier | (times <= place.timestamp)).any()
    for run in sources:
        for name, time in ("ts_ms", place.logged_ms), (_SENT, place.sent_ms):
            if not time or name not in run.rows.column_names or run.rows[name].null_count:
                return False
            if pc.min(run.rows[name]).as_py() <= time:
                return False
    return True


def places_of(records: pa.Table, sources: Sequence[DecodedRun]) -> dict[int, Place]:
    """Returns the place of each event, by its position among the records, in their order."""
    places = {}
    for run in sources:
        own = (records[name].take(run.positions).to_pylist() for name in _OF_RECORD)
        said = run.rows.to_pylist() or [{}] * len(run.positions)
        for position, source, *record in zip(run.positions.tolist(), said, *own, strict=True):
            partition, offset, timestamp = record
            last_commit = _LAST_COMMIT.match(source.get("sequence") or "")
            binlog = bool(source.get("file"))
            places[position] = Place(
                partition,
                offset,
                timestamp,
                _table(source),
                _log_position(source),
                source.get("txId") or 0,
                int(last_commit[1]) if last_commit else 0,
                source.get("ts_ms") or 0,
                source.get(_SENT) or 0,
                _is_of_snapshot(source),
                binlog,
                # With a GTID, Debezium gives the time of the commit.
                began=binlog and not source.get("gtid"),
            )
    return dict(sorted(places.items()))


def _table(source: dict[str, Any]) -> str:
    if not source.get("table") and not source.get("collection"):
        return ""
    return sys.intern(".".join(filter(None, map(source.get, _TABLE)))[:1000])


def _is_of_snapshot(source: dict[str, Any]) -> bool:
    said = " ".join(source.get(name) or "" for name in _OF_SNAPSHOT)
    return bool(source.get("ts_ms") and _WHOLE_SNAPSHOT.fullmatch(said))


def _log_position(source: dict[str, Any]) -> tuple[int, ...]:
    if lsn := source.get("lsn"):  # PostgreSQL
        return (lsn,)
    if source.get("pos") and (number := _BINLOG_NUMBER.search(source.get("file") or "")):
        return int(number[1]), source["pos"], source.get("row") or 0  # MySQL and MariaDB
    lsns = [source.get(name) or "" for name in ("commit_lsn", "change_lsn")]
    if all(map(_SQL_SERVER_LSN.fullmatch, lsns)):
        parts = (int(part, 16) for text in lsns for part in text.split(":"))
        return *parts, source.get("event_serial_no") or 0
    return ()

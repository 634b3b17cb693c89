"""Writes bad records exactly once to the table `<table>_dlt`, and at least once to a topic."""

import asyncio
from collections.abc import Iterator, Mapping

import pyarrow as pa

from lakestream.api.catalog import Catalog
from lakestream.api.policy import TableIdentifier
from lakestream.api.records import Record
from lakestream.api.resolution import Resolution
from lakestream.api.streams import Stream
from lakestream.api.units import KIB, MIB
from lakestream.storage.logs import Logs
from lakestream.tables.delivery import withheld
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.run_caster import metadata_of
from lakestream.tables.sink import AddColumn, Sink, SinkUnavailable
from lakestream.tables.state import digest
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.program import Program

PAYLOAD, REASON = "payload", "failure_reason"
REASON_HEADER = "lakestream.error.reason"
_BATCH_BYTES = 512 * KIB
_ROUND_BYTES = 8 * MIB  # Letters are held as Python objects until their append is answered.
_MAX_REASON = 1000


def table_name(table: TableIdentifier) -> TableIdentifier:
    return TableIdentifier(table.namespace, f"{table.name}_dlt")


def cannot_read_back(table: Resolution) -> str:
    return f"the sink {table.catalog.type} cannot scan or rewrite a table of dead letters"


def as_stored(reason: str) -> bytes:
    return reason[:_MAX_REASON].encode(errors="replace")


def letters_of(block: Block, bad: Mapping[int, str], transform: Program) -> pa.Table:
    """Returns the bad records of a block, with the further column `reason`."""
    positions = sorted(bad)
    reasons = [as_stored(bad[position]) for position in positions]
    records = withheld.from_letters(block.records.take(positions), transform, REASON_HEADER)
    return records.append_column("reason", pa.array(reasons, pa.string()))


def store(table: ClaimedTable, sink: Sink, block: Block, letters: pa.Table, version: int) -> None:
    """Commits the letters that the dead-letter table does not have yet. Blocks on the sink."""
    schema = columns.stored_schema(columns.DEAD_LETTERS, sink)
    known = table.schema
    missing = [f.with_nullable(True) for f in schema if known and f.name not in known.names]
    steps = [AddColumn((), field) for field in missing]
    table.ensure_schema(pa.schema([*known, *missing]) if known else schema, steps)
    rows = _rows(letters, schema, sink)
    # The table's own offsets tell whether the block has been here before.
    if any(table.committed_offsets.get(p, 0) > offset for p, offset in block.start.items()):
        positions = rows.select(columns.POSITION)
        stored = set(_positions(table.lookup(positions, positions.schema)))
        rows = rows.filter([position not in stored for position in _positions(positions)])
    if len(rows):
        # Named by its rows: under another policy, the same block has other dead letters.
        table.commit(rows, None, block.end, digest(list(_positions(rows))), version)


async def forward(
    logs: Logs, catalog: Catalog, stream: Stream, topic: str, letters: pa.Table
) -> None:
    """Appends the letters to the dead-letter topic, with headers that say why and from where."""
    target = catalog.topics.get(topic)
    if target is None or target.namespace != stream.namespace:
        raise SinkUnavailable(
            f"framework.errorHandling.dlqTopic: namespace {stream.namespace} has no topic {topic}"
        )
    appends, gathered = [], 0
    for partition, records, size in _batches(stream, letters):
        appends.append((target.log_ids[partition % len(target.log_ids)], records))
        await asyncio.sleep(0)  # Building many batches in a row would hold up the event loop.
        if (gathered := gathered + size) >= _ROUND_BYTES:
            await logs.append_records(appends, waive_rules=True)
            appends, gathered = [], 0
    if appends:
        await logs.append_records(appends, waive_rules=True)


def _rows(letters: pa.Table, schema: pa.Schema, sink: Sink) -> pa.Table:
    given = metadata_of(letters, sink)
    given |= {"payload": letters["value"], "failure_reason": letters["reason"]}
    arrays = [given[field.name].cast(field.type) for field in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def _positions(rows: pa.Table) -> Iterator[tuple[int, ...]]:
    return zip(*(rows[n].cast(pa.int64()).to_pylist() for n in columns.POSITION), strict=True)


def _batches(stream: Stream, letters: pa.Table) -> Iterator[tuple[int, list[Record], int]]:
    records: list[Record] = []
    partition = size = 0
    for chunk in letters.sort_by("partition").to_batches(1000):
        for letter in chunk.to_pylist():
            headers = [(header["name"], header["value"]) for header in letter["headers"] or ()]
            # A letter that failed again stays in its table, so that topics cannot form a loop.
            if any(name == REASON_HEADER for name, _ in headers):
                continue
            headers += [
                (REASON_HEADER, letter["reason"].encode()),
                ("lakestream.error.topic", stream.logical_name.encode()),
                ("lakestream.error.partition", b"%d" % letter["partition"]),
                ("lakestream.error.offset", b"%d" % letter["offset"]),
            ]
            parts = (letter["value"], letter["key"], *(value for _, value in headers))
            length = sum(len(part or b"") + 32 for part in parts)
            if records and (letter["partition"] != partition or size + length > _BATCH_BYTES):
                yield partition, records, size
                records, size = [], 0
            key, value, time = letter["key"], letter["value"], letter["timestamp"]
            records.append(Record(value, key, tuple(headers), time))
            partition, size = letter["partition"], size + length
    if records:
        yield partition, records, size

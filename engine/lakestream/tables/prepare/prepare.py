"""Turns a block into what one commit needs: columns, rows, deletions and bad records.

Invariant: each record is a row, a deletion or a bad record, or is a change event that leaves
nothing to do. Nothing here writes anywhere.
"""

import asyncio
from dataclasses import replace

import numpy as np
import pyarrow as pa
from msgspec import structs

from lakestream.api.policy import WriteMode
from lakestream.schemas.columns.decoded import Decoded, DecodedRun
from lakestream.schemas.columns.hints import Rules
from lakestream.schemas.decoder import StreamDecoder
from lakestream.tables.prepare import (
    documents,
    key_fields,
    member_keys,
    transform_inputs,
    transformed,
    truncations,
    write_modes,
)
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.block_builder import NO_POSITIONS, BlockBuilder, PreparedBlock
from lakestream.tables.prepare.documents import DOCUMENT_KEY, Documents
from lakestream.tables.prepare.transformed import BlockTransform
from lakestream.tables.prepare.write_modes import BlockRows, Events
from lakestream.tables.sink import (
    Sink,
    TableUnusable,
)
from lakestream.tables.state import RecordKeys
from lakestream.tables.toolkit import columns
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import KEY, POSITION, RESCUED, kind
from lakestream.tables.toolkit.evolution import evolve
from lakestream.tables.toolkit.settings import EffectivePolicy

_MAX_ALTERATIONS = 64  # In one block. With more, several sources write with different schemas.
_MAX_CELLS = 16_000_000
MAX_BEFORES = 20_000  # The updates and deletes in one block, for a table without a key.
SLICE = 32_768
# Where Debezium's transform that flattens events puts the operation.
_FLATTENED = ("__op", "__deleted")


async def prepare(
    block: Block,
    decoder: StreamDecoder,
    table: pa.Schema | None,
    lineage: Lineage,
    policy: EffectivePolicy,
    sink: Sink,
    *,
    may_cut: bool,
    record_keys: RecordKeys = RecordKeys(),  # noqa: B008
) -> PreparedBlock:
    """Decodes a block for a table of the schema `table`, or for a new table if that is None.

    Records are decoded a slice at a time, each with the columns that those before it gave. With
    `may_cut`, the block ends where its rows would take too much memory.
    """
    if table is not None and RESCUED in table.names and table.field(RESCUED).type != pa.string():
        policy = replace(policy, rescue=False)  # A field had that name before it was reserved.
    hints, timestamps = (
        policy.hints(policy.with_hints(lineage)),
        block.records["timestamp"].to_numpy(),
    )
    retypes = "widenType" in policy.switches and policy.rewrites and not policy.adopted
    decoder.rules, transform = Rules(hints, policy.rescue, retypes), None
    if policy.transform:
        transform = BlockTransform(block, policy, lineage, decoder.topic)
        # Whether a value that does not fit makes its record bad shows only after the transform.
        decoder.rules = Rules({**transform.hints, **hints}, True, retypes, partial=True)
    base = await _base_run(decoder, policy) if table is None else None
    events = Events(writes=[base] if base else [])
    if base and transform:
        events.writes = await asyncio.to_thread(transform.columns, base)
    evolved = evolve(table, lineage, events.writes, timestamps, policy, sink)
    history, mongo = record_keys.source, None
    if policy.debezium and await documents.are_in(block.records, table, policy.adopted, decoder):
        mongo = Documents(decoder, policy.operation_field, history.looks_up_documents)
        policy = policy.with_key(policy.layout.key or (DOCUMENT_KEY,))
        if policy.transform.touches("_id") and not policy.transform.replaces(DOCUMENT_KEY):
            raise TableUnusable(f"transform: {DOCUMENT_KEY} has a copy of _id, so mask that too")

    async def decode(records: pa.Table, fields: pa.Schema) -> Decoded:
        if mongo:
            return await mongo.decode(records, fields)
        if block.decodings and records is values:  # And not a selection that is read again.
            return await block.decodings.of(decoder, records, start, fields)
        return await decoder.values(records["value"], fields, records["headers"])

    start = 0
    while start < len(block):
        values = block.records.slice(start, SLICE)
        fields = pa.schema(f for f in evolved.schema if f.name not in policy.key_members)
        if transform:
            values = transform_inputs.within_bounds(values, policy.transform)
            decoded = await transform_inputs.decoded(
                values, fields, decode, policy, transform.hints
            )
        else:
            decoded = await decode(values, fields)
        if policy.debezium and not policy.layout.key:
            key = await key_fields.names_in(block.records.slice(start), decoder)
            # Rows that another writer left have no positions by which to remove them.
            may_match = policy.rewrites and not policy.adopted
            policy = policy.with_key(POSITION if key is None and may_match else key or ())
        if policy.keyed and not set(policy.layout.key) <= set(table.names if table else ()):
            policy = member_keys.resolved(policy, decoded)
        decoded = member_keys.in_values(decoded, policy)
        more = await asyncio.to_thread(write_modes.events_of, decoded, policy, start)
        if policy.debezium and not mongo:
            more.writes = await key_fields.completed(more.writes, block.records, decoder, policy)
        if transform:
            transform.policy, transform.table = policy, fields.names
            await asyncio.to_thread(transform.apply, more)
        grown = evolve(table, lineage, [*events.writes, *more.writes], timestamps, policy, sink)
        is_full = start + len(values) > most_rows(grown.schema) or (transform and transform.is_full)
        if may_cut and start and is_full:
            block = block.head(start)
            break
        events.extend(more)
        evolved, start = grown, start + len(values)
    if may_cut and policy.mode == WriteMode.CDC and (end := _early_end(events, policy)):
        head = block.head(end)
        return await prepare(
            head, decoder, table, lineage, policy, sink, may_cut=False, record_keys=record_keys
        )
    evolved = transformed.with_key_steps(evolved, lineage, policy, is_new=table is None)
    if evolved.retyping:
        nothing = BlockRows(evolved.schema.empty_table(), NO_POSITIONS)
        return PreparedBlock(
            block,
            evolved.schema,
            [],
            lineage,
            policy.layout,
            nothing,
            None,
            {},
            None,
            None,
            record_keys,
            retyping=evolved.retyping,
        )

    truncation = None
    if policy.mode == WriteMode.CDC:
        if mongo:
            history = structs.replace(history, looks_up_documents=mongo.looks_up)
        at_snapshots = policy.keyless and policy.truncates and not record_keys.selected
        found = await asyncio.to_thread(
            truncations.in_block, block.records, events, history, at_snapshots=at_snapshots
        )
        truncation = found.truncation
        record_keys = structs.replace(record_keys, source=found.history)
        if len(found.void) and policy.truncates:
            events.leave_out(found.void)
            evolved = replace(evolved, runs=write_modes.without(evolved.runs, found.void))

    source_key: tuple[str, ...] = ()
    flattened = policy.mode == WriteMode.CDC and policy.operation_field in _FLATTENED
    if mongo:
        source_key = (DOCUMENT_KEY,) if DOCUMENT_KEY in evolved.schema.names else ()
    elif (policy.debezium or flattened) and not record_keys.shared:
        source_key = await _source_key(block, decoder, evolved.schema)
        if flattened and (policy.layout.key, source_key) == (("_id",), ("id",)):
            source_key = ()  # It is a MongoDB document's `_id`, and not its field `id`.
    record_key = source_key
    if transform:
        if policy.debezium and not mongo and not record_key:
            record_key = await key_fields.names_in(block.records, decoder) or ()
        source_key = await asyncio.to_thread(transform.by_source_key, events, source_key)
    keys = None
    if mongo and policy.layout.key != (KEY,):
        keys = Decoded([], NO_POSITIONS, [])  # Each `before` has what they say.
    elif events.by_key and not mongo and (source_key or policy.layout.key != (KEY,)):
        chosen = block.records.select(["key", "headers"]).take(np.concatenate(events.by_key))
        names = (*policy.layout.key, *source_key)
        # A hinted key is read as it comes, and is then converted as the rows' values are.
        plain = [n for n in names if n not in hints and not policy.transform.touches(n)]
        typed = pa.schema(f for f in evolved.schema if f.name in plain)
        keys = await decoder.keys(chosen["key"], typed, chosen["headers"])
        if transform:
            asked = np.concatenate(events.by_key)
            keys = await asyncio.to_thread(transform.keys, keys, asked, source_key)
        keys = member_keys.in_keys(keys, policy.key_members)
    shown = block.records
    if transform:
        shown = await asyncio.to_thread(transform.shown, events, record_key)
    builder = BlockBuilder(block, events, evolved, policy, sink, shown.slice(0, len(block)))
    prepared = await asyncio.to_thread(builder.build, keys, source_key, record_keys)
    return replace(prepared, truncation=truncation)


def most_rows(schema: pa.Schema) -> int:
    """Limits a block's rows, since sparse records take far more room as columns than as bytes."""
    return _MAX_CELLS // sum(1 for field in schema for _ in columns.leaves(field.type))


def _early_end(events: Events, policy: EffectivePolicy) -> int | None:
    """Finds where a block of change events must end, if not at its own end."""
    ends = [_first_alteration(events, policy)]
    if policy.keyless:
        removing = np.concatenate([NO_POSITIONS, *(run.positions for run in events.befores)])
        ends += np.sort(removing)[MAX_BEFORES:][:1].tolist()
    return min(filter(None, ends), default=None)


def _first_alteration(events: Events, policy: EffectivePolicy) -> int | None:
    """Finds the first row that a source table wrote after it was altered, if that changed rows.

    The table then goes through each alteration in turn, as the source's own rows did.
    """
    runs = [run for run in events.writes if run.declared and len(run.positions)]
    shapes = [frozenset((field.name, field.type) for field in run.rows.schema) for run in runs]
    numbers = {shape: number for number, shape in enumerate(dict.fromkeys(shapes))}
    fields = frozenset().union(*numbers)
    retyped = len(fields) > len({name for name, _ in fields})
    if len(numbers) < 2 or not (retyped or "dropColumn" in policy.switches):
        return None
    positions = np.concatenate([run.positions for run in runs])
    of_rows = np.repeat([numbers[shape] for shape in shapes], [len(run.positions) for run in runs])
    order = np.argsort(positions)
    changes = np.flatnonzero(np.diff(of_rows[order]))
    return int(positions[order[changes[0] + 1]]) if len(changes) <= _MAX_ALTERATIONS else None


async def _source_key(block: Block, decoder: StreamDecoder, schema: pa.Schema) -> tuple[str, ...]:
    """The columns of Debezium's record key, if they name a row."""
    names = await key_fields.names_in(block.records, decoder) or ()
    plain = all(name in schema.names and not kind(schema.field(name).type) for name in names)
    return names if plain else ()


async def _base_run(decoder: StreamDecoder, policy: EffectivePolicy) -> DecodedRun | None:
    """A run without records, which gives a new table the base version's columns."""
    if (version := policy.base_version) is None:
        return None
    if (schema := await decoder.columns_at(version)) is None:
        raise TableUnusable(f"baseSchemaVersion: the stream's subject has no version {version}")
    schema = write_modes.row_schema(schema) if policy.debezium else schema
    return DecodedRun(NO_POSITIONS, schema.empty_table(), version=version)

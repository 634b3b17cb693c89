"""Says what some records would do to a new table, for `lakestream validate --sample`."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from lakestream.api.capabilities import BUILT_IN
from lakestream.api.policy import CatalogType, MaterializationPolicy
from lakestream.api.records import Record
from lakestream.api.streams import SchemaType, Stream, StreamSchema
from lakestream.schemas.columns.decoded import Decoded
from lakestream.schemas.columns.hints import Hint, unit_of
from lakestream.schemas.decoder import StreamDecoder
from lakestream.schemas.json.writers import json_of
from lakestream.schemas.source import RegisteredSchema, SchemaRegistry
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.prepare import prepare
from lakestream.tables.prepare.write_modes import BlockRows
from lakestream.tables.toolkit.cast import as_array
from lakestream.tables.toolkit.claim import Lineage
from lakestream.tables.toolkit.columns import HEADERS, METADATA, POSITION
from lakestream.tables.toolkit.settings import effective_policy
from lakestream.tables.transforms.plain_sink import PLAIN


class Effect(NamedTuple):
    """What one record does. An update that changes a key both deletes and writes."""

    row: dict[str, Any] | None
    deletes: dict[str, Any] | None
    filtered: bool
    bad: str | None


class _NoSchemas:
    """All that plain JSON needs of a registry, which is asked if a key looks framed."""

    async def by_ids(self, ids: Collection[object], *asker: str) -> dict[int, RegisteredSchema]:
        return {}

    by_guids = by_ids


class _Decoder(StreamDecoder):
    """Reads JSON in the types that the stream's own schema would give."""

    declared = pa.schema([])

    async def values(
        self, column: pa.Array, columns: pa.Schema | None = None, headers: pa.Array | None = None
    ) -> Decoded:
        times = {f.name: Hint(f.type, unit) for f in self.declared if (unit := unit_of(f))}
        self.rules = replace(self.rules, hints={**times, **self.rules.hints})
        return await super().values(column, self.declared or columns, headers)


async def effects_of(
    records: Sequence[tuple[int, Record]],
    stream: Stream,
    policy: MaterializationPolicy,
    declared: pa.Schema | None,
) -> list[Effect]:
    """Takes each record, with its partition, as the compactor would. Raises `TableUnusable`."""
    applied = replace(effective_policy(policy, BUILT_IN[CatalogType.ICEBERG]), base_version=None)
    is_raw = stream.schema.type is SchemaType.NONE
    decoder = _Decoder(
        cast(SchemaRegistry, _NoSchemas()),
        topic=stream.topic or stream.logical_name,
        namespace=stream.namespace,
        schema=stream.schema if is_raw else StreamSchema(SchemaType.JSON),
        envelope=applied.debezium,
    )
    decoder.declared = declared or pa.schema([])
    columns = {
        "partition": pa.array([partition for partition, _ in records], pa.int32()),
        "offset": pa.array(np.arange(len(records))),
        "timestamp": pa.array([record.timestamp for _, record in records], pa.int64()),
        "key": pa.array([record.key for _, record in records], pa.binary()),
        "value": pa.array([record.value for _, record in records], pa.binary()),
        "headers": pa.array([list(r.headers) for _, r in records], METADATA.field(HEADERS).type),
    }
    block = Block(pa.table(columns), {0: 0}, {0: len(records)})
    prepared = await prepare(block, decoder, None, Lineage(), applied, PLAIN, may_cut=False)
    rows, deletes = _as_json(prepared.writes, ()), _as_json(prepared.deletes, POSITION)
    filtered = set(prepared.filtered)
    return [
        Effect(rows.get(n), deletes.get(n), n in filtered, prepared.bad.get(n))
        for n in range(len(records))
    ]


def _as_json(part: BlockRows | None, omitted: Sequence[str]) -> dict[int, dict[str, Any]]:
    if part is None:
        return {}
    rows = part.rows.drop_columns(list(omitted))
    texts = {name: json_of(as_array(rows[name])).to_pylist() for name in rows.column_names}
    return {
        position: {name: json.loads(column[row] or "null") for name, column in texts.items()}
        for row, position in enumerate(part.positions.tolist())
    }

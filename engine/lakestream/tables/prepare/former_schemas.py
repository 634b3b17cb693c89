"""Reads each bare value with the definition that was in force when it was appended."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from lakestream.api.streams import Framing, SchemaType, Stream, StreamSchema
from lakestream.schemas import definitions
from lakestream.schemas.columns.decoded import Decoded
from lakestream.schemas.confluent_framing import FIRST_MESSAGE
from lakestream.schemas.decoder import StreamDecoder
from lakestream.schemas.source import SchemaRegistry
from lakestream.tables.sink import Offsets


class Decoders:
    """A stream's decoders, by offset. Records of two definitions are never in one block."""

    def __init__(self, registry: SchemaRegistry, stream: Stream, envelope: bool) -> None:
        self._stream = stream
        schemas = [*(former.schema for former in stream.former_schemas), stream.schema]
        first = max((place for place, each in enumerate(schemas) if each.retroactive), default=0)
        self._history = stream.former_schemas[first:]
        self._make = partial(
            _Decoder,
            registry,
            topic=stream.topic or stream.logical_name,
            namespace=stream.namespace,
            envelope=envelope,
        )
        self._current = self._make(schema=stream.schema)

    def clip(self, start: Offsets, goal: Offsets) -> Offsets:
        """How far a block from `start` may go."""
        for former in self._history:
            ends = dict(enumerate(former.ends))
            if any(start[p] < min(goal[p], ends.get(p, 0)) for p in goal):
                return {p: min(goal[p], ends.get(p, 0)) for p in goal}
        return goal

    async def of(self, start: Offsets, end: Offsets) -> StreamDecoder:
        """The decoder of the block between these offsets."""
        history = self._history
        for place, former in enumerate(history):
            if any(start[p] < min(end[p], last) for p, last in enumerate(former.ends) if p in end):
                if await asyncio.to_thread(_only_adds, former.schema, self._stream.schema):
                    break
                own, *later = (self._make(schema=each.schema) for each in history[place:])
                own.later = [*later, self._current]
                return own
        return self._current


class _Decoder(StreamDecoder):
    """A value that its own definition cannot read is tried with the later ones: producers may
    have changed first, or the definition may have been wrong."""

    later: Sequence[StreamDecoder] = ()

    async def values(self, column: pa.Array, columns: pa.Schema | None = None) -> Decoded:
        decoded = await super().values(column, columns)
        for decoder in self.later:
            if not decoded.bad:
                break
            places = np.array([bad.position for bad in decoded.bad], np.int64)
            again = await decoder.values(column.take(places), columns)
            runs = [*decoded.runs, *(replace(r, positions=places[r.positions]) for r in again.runs)]
            decoded = Decoded(
                sorted(runs, key=lambda run: run.positions[0]),
                np.sort(np.concatenate([decoded.nulls, places[again.nulls]])),
                [decoded.bad[bad.position] for bad in again.bad],
            )
        return decoded


def _only_adds(former: StreamSchema, current: StreamSchema) -> bool:
    """Protobuf passes over fields that it does not know, so a definition that only adds some reads
    older values as theirs does, and misses less."""
    schemas = former, current
    if any((s.type, s.framing) != (SchemaType.PROTOBUF, Framing.NONE) for s in schemas):
        return False
    old, new = (
        definitions.codec(definitions.Definition("PROTOBUF", s.definition or ""), FIRST_MESSAGE)
        for s in schemas
    )
    return _within(old.shape.type, new.shape.type)


def _within(old: pa.DataType, new: pa.DataType) -> bool:
    """Whether `new` has every member of `old`, with the same name, field number and type."""
    if old.id != new.id or not old.num_fields:
        return bool(old == new)
    members = {new.field(n).name: new.field(n) for n in range(new.num_fields)}
    return all(
        (twin := members.get(member.name)) is not None
        and twin.metadata == member.metadata
        and _within(member.type, twin.type)
        for member in map(old.field, range(old.num_fields))
    )

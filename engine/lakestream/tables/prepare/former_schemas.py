"""Decodes each value that has no schema id with the definition in force when it was appended."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from lakestream.api.streams import Framing, SchemaType, Stream, StreamSchema
from lakestream.schemas import definitions
from lakestream.schemas.columns.decoded import Decoded, DecodedRun, Positions
from lakestream.schemas.columns.rescued import Cause, among
from lakestream.schemas.confluent_framing import FIRST_MESSAGE
from lakestream.schemas.decoder import StreamDecoder
from lakestream.schemas.source import SchemaRegistry
from lakestream.tables.prepare.write_modes import part_of
from lakestream.tables.sink import Offsets

_UNEXPECTED = [cause for cause in Cause if not cause.is_expected]


class Decoders:
    """Picks a stream's decoder by offset. Records of two definitions are never in one block."""

    def __init__(
        self,
        registry: SchemaRegistry,
        stream: Stream,
        envelope: bool,
        default_type: str | None = None,
    ) -> None:
        self._stream = stream
        schemas = [*(former.schema for former in stream.former_schemas), stream.schema]
        first = max((index for index, each in enumerate(schemas) if each.retroactive), default=0)
        self._history = stream.former_schemas[first:]
        self._make = partial(
            _Decoder,
            registry,
            topic=stream.topic or stream.logical_name,
            namespace=stream.namespace,
            envelope=envelope,
            default_type=SchemaType(default_type) if default_type else None,
        )
        self._current = self._make(schema=stream.schema)

    def clip(self, start: Offsets, goal: Offsets) -> Offsets:
        """Returns how far a block from `start` may go before the definition changes."""
        for former in self._history:
            ends = dict(enumerate(former.ends))
            if any(start[p] < min(goal[p], ends.get(p, 0)) for p in goal):
                return {p: min(goal[p], ends.get(p, 0)) for p in goal}
        return goal

    async def of(self, start: Offsets, end: Offsets) -> StreamDecoder:
        """Returns the decoder of the block between these offsets."""
        history = self._history
        for index, former in enumerate(history):
            if any(start[p] < min(end[p], last) for p, last in enumerate(former.ends) if p in end):
                if await asyncio.to_thread(_only_adds, former.schema, self._stream.schema):
                    break
                own, *later = (self._make(schema=each.schema) for each in history[index:])
                own.later = [*later, self._current]
                return own
        return self._current


class _Decoder(StreamDecoder):
    """Tries the later definitions on a value that does not fit its own: producers may have changed
    first, or the definition may have been wrong."""

    later: Sequence[StreamDecoder] = ()

    async def values(
        self, column: pa.Array, columns: pa.Schema | None = None, headers: pa.Array | None = None
    ) -> Decoded:
        decoded = await super().values(column, columns, headers)
        # A binary value shows in this way that another definition wrote it. An unknown field does
        # not, and JSON is JSON whatever it holds.
        is_binary = self.schema.type in (SchemaType.AVRO, SchemaType.PROTOBUF)
        telling = (Cause.TYPE, Cause.RANGE) if is_binary else ()
        for decoder in self.later:
            failed = np.array([bad.position for bad in decoded.bad], np.int64)
            if not len(tried := np.union1d(failed, _rescued_for(telling, decoded))):
                break
            decoder.rules = self.rules
            their_headers = None if headers is None else headers.take(tried)
            again = await decoder.values(column.take(tried), columns, their_headers)
            # A row gives way only to one that fits better, and a bad record to any row.
            worse = np.setdiff1d(tried[_rescued_for(_UNEXPECTED, again)], failed)
            refused = tried[[bad.position for bad in again.bad]]
            taken = np.setdiff1d(tried, np.concatenate([worse, refused]))
            runs = [_part(run, ~np.isin(run.positions, taken)) for run in decoded.runs]
            for run in again.runs:
                rescued = [each.at(tried) for each in run.rescued]
                moved = replace(run, positions=tried[run.positions], rescued=rescued)
                runs.append(_part(moved, np.isin(moved.positions, taken)))
            still_bad = ~np.isin(failed, taken)
            decoded = Decoded(
                sorted((r for r in runs if len(r.positions)), key=lambda run: run.positions[0]),
                np.union1d(decoded.nulls, tried[again.nulls]),
                list(compress(decoded.bad, still_bad)),
            )
        return decoded


def _rescued_for(causes: Collection[Cause], decoded: Decoded) -> Positions:
    """The positions of the rows with a value that was rescued for one of these causes."""
    rescued = (each for run in decoded.runs for each in among(run.rescued, run.positions))
    rows = [each.rows for each in rescued if each.cause in causes]
    return np.unique(np.concatenate([np.empty(0, np.int64), *rows]))


def _part(run: DecodedRun, chosen: npt.NDArray[np.bool_]) -> DecodedRun:
    part = part_of(run, chosen)
    return replace(part, rescued=among(run.rescued, part.positions))


def _only_adds(former: StreamSchema, current: StreamSchema) -> bool:
    """Whether `current` only adds Protobuf fields. It then reads older values as `former` does,
    and also has columns for the fields that are unknown to `former`."""
    schemas = former, current
    if any((s.type, s.framing) != (SchemaType.PROTOBUF, Framing.NONE) for s in schemas):
        return False
    old, new = (
        definitions.codec(definitions.Definition("PROTOBUF", s.definition or ""), FIRST_MESSAGE)
        for s in schemas
    )
    return _within(old.row_type.type, new.row_type.type)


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

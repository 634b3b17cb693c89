"""A stream's values and keys as typed rows."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from lakestream.api.streams import Framing, SchemaType, StreamSchema
from lakestream.schemas import confluent_framing, definitions
from lakestream.schemas.columns.convert import Codec, Piece, convert
from lakestream.schemas.columns.decoded import BadRecord, Decoded, Run
from lakestream.schemas.columns.names import Names
from lakestream.schemas.columns.scalars import BINARY
from lakestream.schemas.columns.types import PAYLOAD, Field, Struct
from lakestream.schemas.confluent_framing import FIRST_MESSAGE, UNFRAMED, Values
from lakestream.schemas.definitions import FORMATS, Definition
from lakestream.schemas.errors import InvalidSchema
from lakestream.schemas.json import connect
from lakestream.schemas.json.inference import infer
from lakestream.schemas.limits import MAX_COLUMNS
from lakestream.schemas.source import Registered, SchemaRegistry, value_subject

_RAW = Struct((Field(PAYLOAD, BINARY),))
_TOO_WIDE = f"its schema would take the table past {MAX_COLUMNS} columns"
_NOT_FRAMED = (
    "the value lacks Confluent framing (a zero byte and a schema id); for bare values set the"
    " Stream's schema.framing to None, or its schema.type to JSON"
)


class StreamDecoder:
    """`columns` are the table's: they fix plain JSON's types and keep names as they are.

    With `envelope`, values are change events whose `before` and `after` have those columns.
    What the registry has confirmed is not asked again, so a decoder is for a short while only.
    Every call may raise `RegistryUnavailable`, or `ForeignSubject`.
    """

    def __init__(
        self,
        registry: SchemaRegistry,
        *,
        topic: str,
        namespace: str,
        schema: StreamSchema,
        envelope: bool = False,
    ) -> None:
        self._registry = registry
        self._topic = topic
        self._namespace = namespace
        self._schema = schema
        self._envelope = envelope
        self._names: Names | None = None
        self._has_subject = False
        self._known: dict[str, dict[int, Registered]] = {}

    async def values(self, column: pa.Array, columns: pa.Schema | None = None) -> Decoded:
        values, batch = _begin(column)
        if len(values):
            await self._add_values(batch, values, columns)
        self._names = Names.of_table(columns)
        return batch.finish(self._names.enveloped() if self._envelope else self._names)

    async def keys(self, column: pa.Array, columns: pa.Schema | None = None) -> Decoded:
        """Keys in Confluent framing, or else JSON. Named as the last values were."""
        keys, batch = _begin(column)
        if len(keys) and (unframed := await self._add_framed(batch, keys, f"{self._topic}-key")):
            await asyncio.to_thread(batch.add_json, unframed, columns, False)
        return batch.finish(self._names or Names.of_table(columns))

    async def columns_at(self, version: int, columns: pa.Schema | None = None) -> pa.Schema | None:
        """What a run of that version of the subject has; None if there is no such version."""
        subject = value_subject(self._topic)
        definition = await self._registry.by_version(subject, version, self._namespace)
        if definition is None:
            return None
        codec = await asyncio.to_thread(definitions.codec, definition, FIRST_MESSAGE)
        names = Names.of_table(columns)
        return _schema(codec.shape, names.enveloped() if self._envelope else names)

    async def _add_values(self, batch: "_Batch", values: Values, columns: pa.Schema | None) -> None:
        kind, subject = self._schema.type, value_subject(self._topic)
        if kind is SchemaType.REGISTRY and not self._has_subject:
            self._has_subject = await self._registry.has_subject(subject, self._namespace)
            if not self._has_subject:
                kind = SchemaType.JSON if self._envelope else SchemaType.NONE
        if kind is SchemaType.NONE:
            rows = pa.StructArray.from_arrays([values.data], [PAYLOAD])
            batch.add([Piece(_RAW, values.positions, rows)])
        elif kind is SchemaType.JSON:
            await asyncio.to_thread(batch.add_json, values, columns, self._envelope)
        elif kind in FORMATS and self._schema.framing is Framing.NONE:
            own = Definition(FORMATS[kind], self._schema.definition or "")
            # A fault in the Stream's own definition is no record's, so it is raised.
            codec = await asyncio.to_thread(definitions.codec, own, FIRST_MESSAGE)
            await asyncio.to_thread(batch.add_typed, codec, values)
        elif unframed := await self._add_framed(batch, values, subject):
            batch.refuse(unframed, _NOT_FRAMED)

    async def _add_framed(self, batch: "_Batch", values: Values, subject: str) -> Values | None:
        """Gives back the values that are not framed."""
        groups = await asyncio.to_thread(confluent_framing.by_schema_id, values)
        unframed = groups.pop(UNFRAMED, None)
        if groups:
            known = self._known.get(subject, {})
            if not groups.keys() <= known.keys():
                known = await self._registry.by_ids(groups.keys(), subject, self._namespace)
                self._known[subject] = known
            await asyncio.to_thread(batch.add_registered, groups, known)
        return unframed


def _begin(column: pa.Array) -> tuple[Values, "_Batch"]:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    column = column.cast(pa.binary())
    if not column.null_count:
        return Values(column, np.arange(len(column), dtype=np.int64)), _Batch()
    present = column.is_valid().to_numpy(zero_copy_only=False)
    values = Values(column.drop_null(), np.flatnonzero(present))
    return values, _Batch(nulls=np.flatnonzero(~present).tolist())


@dataclass
class _Batch:
    """Collects what becomes of each record."""

    nulls: list[int] = field(default_factory=list)
    bad: list[BadRecord] = field(default_factory=list)
    runs: list[tuple[list[Piece], int | None, int | None]] = field(default_factory=list)

    def add(
        self, pieces: list[Piece], schema_id: int | None = None, version: int | None = None
    ) -> None:
        for piece in pieces:
            self.nulls += piece.nulls
            self.bad += piece.bad
        if filled := [piece for piece in pieces if len(piece.positions)]:
            self.runs.append((sorted(filled, key=lambda p: p.positions[0]), schema_id, version))

    def refuse(self, values: Values, reason: str) -> None:
        self.bad += (BadRecord(position, reason) for position in values.positions.tolist())

    def add_typed(
        self, codec: Codec, values: Values, schema_id: int | None = None, version: int | None = None
    ) -> None:
        self.add(convert(codec, values.data, values.positions), schema_id, version)

    def add_json(self, values: Values, columns: pa.Schema | None, envelope: bool) -> None:
        for schema, payloads in connect.by_schema(values):
            if schema is None:
                self.add(infer(payloads, columns, envelope))
                continue
            try:
                self.add_typed(connect.codec(schema), payloads)
            except InvalidSchema as error:
                self.refuse(payloads, f"the value's Connect schema cannot be used: {error}")

    def add_registered(self, groups: Mapping[int, Values], known: Mapping[int, Registered]) -> None:
        for schema_id, bodies in groups.items():
            if schema_id not in known:
                self.refuse(bodies, f"the registry has no schema {schema_id} for this stream")
                continue
            definition, version = known[schema_id]
            for path, messages in _by_message(definition, bodies):
                if isinstance(path, str):
                    self.refuse(messages, path)
                    continue
                try:
                    codec = definitions.codec(definition, path, framed=True)
                    self.add_typed(codec, messages, schema_id, version)
                except InvalidSchema as error:
                    self.refuse(messages, f"schema {schema_id} cannot be used: {error}")

    def finish(self, names: Names) -> Decoded:
        runs = []
        for pieces, schema_id, version in sorted(self.runs, key=lambda run: run[0][0].positions[0]):
            positions = np.concatenate([piece.positions for piece in pieces])
            # Each schema is within the limit, but a table gathers the columns of them all.
            added = names.unnamed(pieces[0].shape.type)
            if added and names.width() + added > MAX_COLUMNS:
                self.bad += (BadRecord(position, _TOO_WIDE) for position in positions.tolist())
                continue
            schema = _schema(pieces[0].shape, names)
            columns = [
                pa.chunked_array([_viewed(piece.rows.field(n), column.type) for piece in pieces])
                for n, column in enumerate(schema)
            ]
            runs.append(
                Run(positions, pa.Table.from_arrays(columns, schema=schema), schema_id, version)
            )
        return Decoded(runs, np.array(sorted(self.nulls), np.int64), sorted(self.bad))


def _by_message(
    definition: Definition, bodies: Values
) -> Iterator[tuple[tuple[int, ...] | str, Values]]:
    """The bodies under the path of their message, or under why they have none."""
    if definition.format != "PROTOBUF":
        yield FIRST_MESSAGE, bodies
        return
    for written, messages in confluent_framing.by_message(bodies):
        if written is None:
            yield "the Protobuf message indexes are malformed", messages
            continue
        try:
            schema = definitions.parse(definition)
        except InvalidSchema as error:
            yield f"its schema cannot be used: {error}", messages
            continue
        yield from schema.identify(written, messages)


def _schema(row: Struct, names: Names) -> pa.Schema:
    named = zip(names.apply(row.type), row.fields, strict=True)
    return pa.schema(column.with_nullable(not member.required) for column, member in named)


def _viewed(array: pa.Array, named: pa.DataType) -> pa.Array:
    return array if array.type == named else array.view(named)

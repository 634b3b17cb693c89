"""Decodes a stream's values and keys into typed rows, as the stream's schema settings say."""

import asyncio
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
import pyarrow as pa

from lakestream.api.streams import Framing, SchemaType, StreamSchema
from lakestream.schemas import confluent_framing, definitions
from lakestream.schemas.columns.convert import PAYLOAD, DecodedSlice, convert
from lakestream.schemas.columns.decoded import BadRecord, Decoded, DecodedRun, RawValues
from lakestream.schemas.columns.hints import Rules
from lakestream.schemas.columns.names import ColumnNames
from lakestream.schemas.columns.scalars import BINARY
from lakestream.schemas.columns.types import Field, Struct
from lakestream.schemas.confluent_framing import FIRST_MESSAGE, UNFRAMED
from lakestream.schemas.definitions import FORMATS, Definition
from lakestream.schemas.errors import InvalidSchema
from lakestream.schemas.json import connect
from lakestream.schemas.json.inference import infer
from lakestream.schemas.limits import MAX_COLUMNS
from lakestream.schemas.source import RegisteredSchema, SchemaRegistry, value_subject

_RAW = Struct((Field(PAYLOAD, BINARY),))
_TOO_WIDE = f"its schema would take the table past {MAX_COLUMNS} columns"
_NOT_FRAMED = (
    "the value lacks Confluent framing (a zero byte and a schema id); for bare values set the"
    " Stream's schema.framing to None, or its schema.type to JSON"
)


@dataclass(eq=False)
class StreamDecoder:
    """Decodes one stream's records. Any call may raise `RegistryUnavailable` or `ForeignSubject`.

    The `columns` of a call are the table's present ones: they fix plain JSON's types, and existing
    columns keep their names. With `envelope`, values are change events whose `before` and `after`
    have those columns. The registry's answers are cached, so keep a decoder only for a short while.
    """

    registry: SchemaRegistry
    _: KW_ONLY
    topic: str
    namespace: str
    schema: StreamSchema
    envelope: bool = False
    rules: Rules = field(default_factory=Rules)

    def __post_init__(self) -> None:
        self._names: ColumnNames | None = None
        self._has_subject = False
        self._known: dict[str, dict[int, RegisteredSchema]] = {}

    async def values(self, column: pa.Array, columns: pa.Schema | None = None) -> Decoded:
        values, output = _begin(column)
        if len(values):
            await self._add_values(output, values, columns)
        self._names = ColumnNames.of_table(columns)
        return output.finish(self._names.for_change_events() if self.envelope else self._names)

    async def keys(self, column: pa.Array, columns: pa.Schema | None = None) -> Decoded:
        """Decodes keys in Confluent framing, or else as JSON, named as the last values were."""
        keys, output = _begin(column)
        if len(keys) and (unframed := await self._add_framed(output, keys, f"{self.topic}-key")):
            await asyncio.to_thread(output.add_json, unframed, columns, False, Rules())
        return output.finish(self._names or ColumnNames.of_table(columns))

    async def columns_at(self, version: int, columns: pa.Schema | None = None) -> pa.Schema | None:
        """The columns that this version of the subject decodes to, or None if it is unknown."""
        subject = value_subject(self.topic)
        definition = await self.registry.by_version(subject, version, self.namespace)
        if definition is None:
            return None
        codec = await asyncio.to_thread(definitions.codec, definition, FIRST_MESSAGE)
        names = ColumnNames.of_table(columns)
        return _schema(codec.row_type, names.for_change_events() if self.envelope else names)

    async def _add_values(
        self, output: "_Output", values: RawValues, columns: pa.Schema | None
    ) -> None:
        kind, subject = self.schema.type, value_subject(self.topic)
        if kind is SchemaType.REGISTRY and not self._has_subject:
            self._has_subject = await self.registry.has_subject(subject, self.namespace)
            if not self._has_subject:
                kind = SchemaType.JSON if self.envelope else SchemaType.NONE
        if kind is SchemaType.NONE:
            rows = pa.StructArray.from_arrays([values.data], [PAYLOAD])
            output.add([DecodedSlice(_RAW, values.positions, rows)], declared=False)
        elif kind is SchemaType.JSON:
            await asyncio.to_thread(output.add_json, values, columns, self.envelope, self.rules)
        elif kind in FORMATS and self.schema.framing is Framing.NONE:
            own = Definition(FORMATS[kind], self.schema.definition or "")
            # An invalid definition is the Stream's fault and no record's, so its error is raised.
            codec = await asyncio.to_thread(definitions.codec, own, FIRST_MESSAGE)
            output.add(await asyncio.to_thread(convert, codec, values))
        elif unframed := await self._add_framed(output, values, subject):
            output.reject(unframed, _NOT_FRAMED)

    async def _add_framed(
        self, output: "_Output", values: RawValues, subject: str
    ) -> RawValues | None:
        """Decodes the values that have Confluent framing, and returns the others."""
        groups = await asyncio.to_thread(confluent_framing.by_schema_id, values)
        unframed = groups.pop(UNFRAMED, None)
        if groups:
            known = self._known.get(subject, {})
            if not groups.keys() <= known.keys():
                known = await self.registry.by_ids(groups.keys(), subject, self.namespace)
                self._known[subject] = known
            await asyncio.to_thread(output.add_registered, groups, known)
        return unframed


def _begin(column: pa.Array) -> tuple[RawValues, "_Output"]:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    column = column.cast(pa.binary())
    if not column.null_count:
        return RawValues(column, np.arange(len(column), dtype=np.int64)), _Output()
    present = column.is_valid().to_numpy(zero_copy_only=False)
    values = RawValues(column.drop_null(), np.flatnonzero(present))
    return values, _Output(nulls=np.flatnonzero(~present).tolist())


@dataclass
class _Output:
    """Collects the outcome of each record: a row, a null or the reason why it is bad."""

    nulls: list[int] = field(default_factory=list)
    bad: list[BadRecord] = field(default_factory=list)
    groups: list[tuple[list[DecodedSlice], int | None, int | None, bool]] = field(
        default_factory=list
    )

    def add(
        self,
        parts: list[DecodedSlice],
        schema_id: int | None = None,
        version: int | None = None,
        declared: bool = True,
    ) -> None:
        for part in parts:
            self.nulls += part.nulls
            self.bad += part.bad
        if filled := [part for part in parts if len(part.positions)]:
            self.groups.append(
                (sorted(filled, key=lambda p: p.positions[0]), schema_id, version, declared)
            )

    def reject(self, values: RawValues, reason: str) -> None:
        self.bad += (BadRecord(position, reason) for position in values.positions.tolist())

    def add_json(
        self, values: RawValues, columns: pa.Schema | None, envelope: bool, rules: Rules
    ) -> None:
        for schema, payloads in connect.by_schema(values):
            if schema is None:
                self.add(infer(payloads, columns, envelope, rules), declared=False)
                continue
            try:
                self.add(convert(connect.codec(schema), payloads))
            except InvalidSchema as error:
                self.reject(payloads, f"the value's Connect schema cannot be used: {error}")

    def add_registered(
        self, groups: dict[int, RawValues], known: dict[int, RegisteredSchema]
    ) -> None:
        for schema_id, bodies in groups.items():
            if schema_id not in known:
                self.reject(bodies, f"the registry has no schema {schema_id} for this stream")
                continue
            definition, version = known[schema_id]
            for path, messages in _by_message(definition, bodies):
                if isinstance(path, str):
                    self.reject(messages, path)
                    continue
                try:
                    codec = definitions.codec(definition, path, framed=True)
                    self.add(convert(codec, messages), schema_id, version)
                except InvalidSchema as error:
                    self.reject(messages, f"schema {schema_id} cannot be used: {error}")

    def finish(self, names: ColumnNames) -> Decoded:
        runs = []
        for parts, schema_id, version, declared in sorted(
            self.groups, key=lambda g: g[0][0].positions[0]
        ):
            positions = np.concatenate([part.positions for part in parts])
            # Each schema alone is within the limit, but the table has the columns of them all.
            added = names.added_width(parts[0].row_type.type)
            if added and names.width() + added > MAX_COLUMNS:
                self.bad += (BadRecord(position, _TOO_WIDE) for position in positions.tolist())
                continue
            schema = _schema(parts[0].row_type, names)
            columns = [_column(parts, number, column.type) for number, column in enumerate(schema)]
            paired = zip(schema, columns, strict=True)
            schema = pa.schema(f.with_nullable(f.nullable or c.null_count > 0) for f, c in paired)
            rows = pa.Table.from_arrays(columns, schema=schema)
            rescued = [each for part in parts for each in part.rescued]
            runs.append(DecodedRun(positions, rows, schema_id, version, rescued, declared))
        return Decoded(runs, np.array(sorted(self.nulls), np.int64), sorted(self.bad))


def _by_message(
    definition: Definition, bodies: RawValues
) -> Iterator[tuple[tuple[int, ...] | str, RawValues]]:
    """Groups bodies by the path of their Protobuf message, or by the reason why they have none."""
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


def _schema(row: Struct, names: ColumnNames) -> pa.Schema:
    named = zip(names.apply(row.type), row.fields, strict=True)
    return pa.schema(column.with_nullable(not member.required) for column, member in named)


def _column(parts: list[DecodedSlice], number: int, named: pa.DataType) -> pa.ChunkedArray:
    arrays = (part.rows.field(number) for part in parts)
    return pa.chunked_array([each if each.type == named else each.view(named) for each in arrays])

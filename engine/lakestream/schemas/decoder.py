"""Decodes a stream's values and keys into typed rows, as the stream's schema settings say."""

import asyncio
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.streams import Framing, SchemaType, StreamSchema
from lakestream.schemas import confluent_framing, definitions
from lakestream.schemas.columns.convert import PAYLOAD, DecodedSlice, convert
from lakestream.schemas.columns.decoded import BadRecord, Decoded, DecodedRun, Positions, RawValues
from lakestream.schemas.columns.hints import Rules
from lakestream.schemas.columns.names import ColumnNames, value_columns
from lakestream.schemas.columns.scalars import BINARY
from lakestream.schemas.columns.types import Field, Struct
from lakestream.schemas.confluent_framing import (
    FIRST_MESSAGE,
    KEY_HEADER,
    VALUE_HEADER,
    Frames,
    SchemaName,
)
from lakestream.schemas.definitions import FORMATS, Definition
from lakestream.schemas.errors import InvalidSchema
from lakestream.schemas.json import connect
from lakestream.schemas.json.inference import infer
from lakestream.schemas.limits import MAX_COLUMNS
from lakestream.schemas.lookup import NAMES_AT_ONCE, SchemaLookup
from lakestream.schemas.source import SchemaOfGuid, SchemaRegistry, value_subject

_RAW = Struct((Field(PAYLOAD, BINARY),))
_TOO_WIDE = f"its schema would take the table past {MAX_COLUMNS} columns"
_BAD_HEADER = "the header with its schema id has the wrong length"
_NOT_FRAMED = (
    "the value lacks Confluent framing (a zero byte and a schema id); for bare values set the"
    " Stream's schema.framing to None, or its schema.type to JSON"
)


@dataclass(eq=False)
class StreamDecoder:
    """Decodes one stream's records. Any call may raise `RegistryUnavailable` or `ForeignSubject`.

    The `columns` of a call are the table's present ones: they fix plain JSON's types, and existing
    columns keep their names. With `envelope`, values are change events whose `before` and `after`
    have those columns. `headers` has each record's headers, which may name its schema. The
    registry's answers are cached, so keep a decoder only for a short while.
    """

    registry: SchemaRegistry
    _: KW_ONLY
    topic: str
    namespace: str
    schema: StreamSchema
    envelope: bool = False
    rules: Rules = field(default_factory=Rules)
    # Under `REGISTRY`, how values that name no schema are read while the topic has no subject.
    default_type: SchemaType | None = None

    def __post_init__(self) -> None:
        self.names: ColumnNames | None = None  # Those that the last values got.
        self._has_subject = False
        self._of_values = SchemaLookup(self.registry, value_subject(self.topic), self.namespace)
        self._of_keys = SchemaLookup(self.registry, f"{self.topic}-key", self.namespace)

    async def values(
        self, column: pa.Array, columns: pa.Schema | None = None, headers: pa.Array | None = None
    ) -> Decoded:
        values, output = _begin(column)
        if len(values):
            await self._add_values(output, values, columns, headers)
        self.names = ColumnNames.of_table(columns)
        return output.finish(self.names.for_change_events() if self.envelope else self.names)

    async def keys(
        self, column: pa.Array, columns: pa.Schema | None = None, headers: pa.Array | None = None
    ) -> Decoded:
        """Decodes keys by the schema that they name, or as JSON, named as the last values were."""
        keys, output = _begin(column)
        if len(keys):
            rest = await _add_framed(output, keys, headers, KEY_HEADER, self._of_keys, False)
            if len(rest):
                await asyncio.to_thread(output.add_json, keys.at(rest), columns, False, Rules())
        return output.finish(self.names or ColumnNames.of_table(columns))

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
        self,
        output: "_Output",
        values: RawValues,
        columns: pa.Schema | None,
        headers: pa.Array | None,
    ) -> None:
        kind, subject = self.schema.type, value_subject(self.topic)
        if kind is SchemaType.REGISTRY and not self._has_subject:
            self._has_subject = await self.registry.has_subject(subject, self.namespace)
        if kind is SchemaType.NONE:
            output.add_binary(values)
        elif kind is SchemaType.JSON:
            await asyncio.to_thread(output.add_json, values, columns, self.envelope, self.rules)
        elif kind in FORMATS and self.schema.framing is Framing.NONE:
            own = Definition(FORMATS[kind], self.schema.definition or "")
            # An invalid definition is the Stream's fault and no record's, so its error is raised.
            codec = await asyncio.to_thread(definitions.codec, own, FIRST_MESSAGE)
            output.add(await asyncio.to_thread(convert, codec, values))
        else:
            expected = kind in FORMATS or self._has_subject
            lookup = self._of_values
            rest = await _add_framed(output, values, headers, VALUE_HEADER, lookup, expected)
            if expected:
                output.reject(rest, _NOT_FRAMED)
            elif not self.envelope and self.default_type != SchemaType.JSON:
                _add_as_binary(output, values, rest, value_columns(columns))
            elif len(rest) or output.bad:
                await asyncio.to_thread(self._add_as_json, output, values, rest, columns)

    def _add_as_json(
        self, output: "_Output", values: RawValues, rest: Positions, columns: pa.Schema | None
    ) -> None:
        """Completes the output for a topic that may hold plain JSON. `rest` names no schema."""
        # A processor may copy a header that names a schema to an object that it has written anew.
        failed = output.take_bad()
        tried = values.at(np.array(sorted(failed), np.int64))
        objects = tried.positions[pc.starts_with(tried.data, "{").to_numpy(False)]
        if len(plain := values.at(np.union1d(rest, objects))):
            output.add_json(plain, columns, self.envelope, self.rules)
        reasons = output.take_bad()
        if reasons:
            frames = Frames(values.at(np.array(sorted(reasons), np.int64)))
            for name in islice(frames.names(), NAMES_AT_ONCE):
                for position in frames.positions(name).tolist():
                    reasons[position] = f"{_no_schema(name)}; {reasons[position]}"
        for position in set(objects.tolist()) - reasons.keys():
            del failed[position]
        output.bad += map(BadRecord._make, (reasons | failed).items())


def _no_schema(name: SchemaName) -> str:
    return f"the registry has no schema {name} for this stream"


async def _add_framed(
    output: "_Output",
    values: RawValues,
    headers: pa.Array | None,
    header: str,
    lookup: SchemaLookup,
    expected: bool,
) -> Positions:
    """Decodes the values that name a schema, and returns the positions of the others.

    Unless framing is `expected`, a name that the registry does not know is taken for data.
    """

    async def add(frames: Frames) -> Positions:
        found = await lookup.find(frames.names(), all_of_them=expected)
        if not expected:
            found = {name: schema for name, schema in found.items() if schema}
        await asyncio.to_thread(output.add_registered, frames, found)
        return frames.positions_without(found)

    named, failed = None, {}
    if headers is not None:
        named = confluent_framing.from_headers(values, _as_array(headers), header)
    if named:
        # A processor may copy a header to a value that it has written anew, with a prefix.
        unnamed = np.setdiff1d(values.positions, named.values.positions, assume_unique=True)
        unknown = await add(named)
        failed = output.take_bad()
        again = np.concatenate([unnamed, unknown, np.fromiter(failed, np.int64)])
        if not len(values := values.at(np.sort(again))):
            return values.positions
    rest = await add(await asyncio.to_thread(Frames, values))
    if failed:
        unframed = np.isin(rest, list(failed))
        reasons = output.take_bad() | dict.fromkeys(rest[unframed].tolist(), "")
        output.bad += (BadRecord(p, failed.get(p, reason)) for p, reason in reasons.items())
        rest = rest[~unframed]
    return rest


def _add_as_binary(
    output: "_Output", values: RawValues, rest: Positions, columns: list[pa.Field]
) -> None:
    """Completes the output for a topic that may hold any bytes. `rest` names no schema."""
    began_binary = bool(columns) and (columns[0].name, columns[0].type) == (PAYLOAD, pa.binary())
    if began_binary or len(rest) or not (columns or output.groups):
        # Bytes may name a schema by chance. That they do not fit it is then no fault of theirs.
        rest = np.concatenate([rest, np.fromiter(output.take_bad(), np.int64)])
    if began_binary:
        # Those who read the table's `payload` go on finding each value there.
        framed_nulls = np.isin(output.nulls, values.positions)
        rest = np.concatenate([rest, np.array(output.nulls, np.int64)[framed_nulls]])
        output.nulls = list(compress(output.nulls, ~framed_nulls))
        groups, output.groups = output.groups, []
        for group in groups:
            own = group.parts[0].row_type.by_name.get(PAYLOAD)
            if own is None:
                parts = [_with_payload(part, values) for part in group.parts]
                output.groups.append(group._replace(parts=parts))
            elif own.column_type.type == pa.binary():
                output.groups.append(group)
            else:
                rest = np.concatenate([rest, *(part.positions for part in group.parts)])
    output.add_binary(values.at(np.sort(rest, kind="stable")))


def _with_payload(part: DecodedSlice, values: RawValues) -> DecodedSlice:
    row = Struct((*_RAW.fields, *part.row_type.fields))
    members = [values.at(part.positions).data, *part.rows.flatten()]
    return replace(part, row_type=row, rows=pa.StructArray.from_arrays(members, fields=row.type))


def _as_array(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def _begin(column: pa.Array) -> tuple[RawValues, "_Output"]:
    column = _as_array(column).cast(pa.binary())
    if not column.null_count:
        return RawValues(column, np.arange(len(column), dtype=np.int64)), _Output()
    present = column.is_valid().to_numpy(zero_copy_only=False)
    values = RawValues(column.drop_null(), np.flatnonzero(present))
    return values, _Output(nulls=np.flatnonzero(~present).tolist())


class _Group(NamedTuple):
    """The slices that become one run."""

    parts: list[DecodedSlice]
    schema_id: int | None
    version: int | None
    declared: bool


@dataclass
class _Output:
    """Collects the outcome of each record: a row, a null or the reason why it is bad."""

    nulls: list[int] = field(default_factory=list)
    bad: list[BadRecord] = field(default_factory=list)
    groups: list[_Group] = field(default_factory=list)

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
            filled.sort(key=lambda part: part.positions[0])
            self.groups.append(_Group(filled, schema_id, version, declared))

    def reject(self, positions: Positions, reason: str) -> None:
        self.bad += (BadRecord(position, reason) for position in positions.tolist())

    def take_bad(self) -> dict[int, str]:
        """Forgets the bad records so far, so that they can be read in another way."""
        bad, self.bad = self.bad, []
        return dict(bad)

    def add_binary(self, values: RawValues) -> None:
        rows = pa.StructArray.from_arrays([values.data], [PAYLOAD])
        self.add([DecodedSlice(_RAW, values.positions, rows)], declared=False)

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
                reason = f"the value's Connect schema cannot be used: {error}"
                self.reject(payloads.positions, reason)

    def add_registered(self, frames: Frames, found: dict[SchemaName, SchemaOfGuid | None]) -> None:
        for name, registered in found.items():
            if registered is None:
                self.reject(frames.positions(name), _no_schema(name))
                continue
            schema_id, (definition, version) = registered
            bodies, wrong = frames.bodies(name, has_indexes=definition.format == "PROTOBUF")
            self.reject(wrong, _BAD_HEADER)
            for path, messages in _by_message(definition, bodies) if len(bodies) else ():
                if isinstance(path, str):
                    self.reject(messages.positions, path)
                    continue
                try:
                    codec = definitions.codec(definition, path, framed=True)
                    self.add(convert(codec, messages), schema_id, version)
                except InvalidSchema as error:
                    self.reject(messages.positions, f"schema {name} cannot be used: {error}")

    def finish(self, names: ColumnNames) -> Decoded:
        runs = []
        for parts, schema_id, version, declared in sorted(
            self.groups, key=lambda g: g.parts[0].positions[0]
        ):
            positions = np.concatenate([part.positions for part in parts])
            # Each schema alone is within the limit, but the table has the columns of them all.
            added = names.added_width(parts[0].row_type.type)
            if added and names.width() + added > MAX_COLUMNS:
                self.reject(positions, _TOO_WIDE)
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

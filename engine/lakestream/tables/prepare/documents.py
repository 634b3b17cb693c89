"""Turns the events of Debezium's MongoDB connector into ordinary change events in plain JSON.

Their `before` and `after` are texts of extended JSON, and so is the `id` in their key. A table is
keyed by that id as text, since the `_id`s of one collection may be of any types, even documents.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.schemas import json_text
from lakestream.schemas.columns.decoded import BadRecord, Decoded
from lakestream.schemas.columns.hints import Rules
from lakestream.schemas.columns.names import ROW_IMAGES
from lakestream.schemas.decoder import StreamDecoder
from lakestream.schemas.errors import BadValue
from lakestream.tables.prepare.extended_json import DocumentReader
from lakestream.tables.toolkit.cast import as_array, mask_of
from lakestream.tables.toolkit.columns import kind

DOCUMENT_KEY = "__key_id"
_PROBED = 32
# The connector's name stands in the `source` of each event, whatever the converter.
_SIGN = r'mongodb|"after"\s*:\s*"'
_NO_DOCUMENT = (
    "the update has no document in 'after'; set the connector's capture.mode to "
    "change_streams_update_full"
)
_encode = msgspec.json.Encoder(decimal_format="number").encode
_Fields = dict[str, Any]


async def are_in(
    records: pa.Table, table: pa.Schema | None, adopted: bool, decoder: StreamDecoder
) -> bool:
    """Whether change events are MongoDB's. The first that a table gets settle it."""
    if table is not None and (DOCUMENT_KEY in table.names or not adopted):
        return DOCUMENT_KEY in table.names
    present = np.flatnonzero(mask_of(as_array(records["value"].is_valid())))
    first = records.select(["value", "headers"]).take(present[:_PROBED])
    if not pc.any(pc.match_substring_regex(first["value"], _SIGN)).as_py():
        return False
    runs = (await _flat(decoder).values(first["value"], None, first["headers"])).runs
    fields = [field for run in runs for field in run.rows.schema]
    images = [field.type for field in fields if field.name in ROW_IMAGES]
    sources = [f.type for f in fields if f.name == "source" and kind(f.type) == "struct"]
    if images:
        return all(type_ == pa.string() for type_ in images)
    return any("collection" in source.names for source in sources)


@dataclass
class Documents:
    """Decodes the slices of one block."""

    decoder: StreamDecoder
    operation_field: str
    looks_up: bool  # An update has come with its whole document.

    async def decode(self, records: pa.Table, columns: pa.Schema) -> Decoded:
        """Like `StreamDecoder.values`. Each image has the column `DOCUMENT_KEY` too."""
        flat = _flat(self.decoder)
        values = await flat.values(records["value"], None, records["headers"])
        keys = await flat.keys(records["key"], None, records["headers"])
        rules = self.decoder.rules
        reader, bad = DocumentReader(columns, rules.hints), dict(values.bad)
        texts = await asyncio.to_thread(self._rewritten, values, keys, reader, bad, len(records))
        rules = replace(rules, hints={**reader.hints(), **rules.hints})
        plain = replace(self.decoder, schema=StreamSchema(SchemaType.JSON), rules=rules)
        decoded = await plain.values(texts, columns)
        refused = sorted(BadRecord(*each) for each in (dict(decoded.bad) | bad).items())
        return Decoded(decoded.runs, decoded.nulls[:0], refused)

    def _rewritten(
        self,
        values: Decoded,
        keys: Decoded,
        reader: DocumentReader,
        bad: dict[int, str],
        count: int,
    ) -> pa.Array:
        """Returns each record's event. It is null if the record is bad, or changes nothing."""
        operation, ids = self.operation_field, dict(_fields_of(keys))
        events = dict(_fields_of(values, (operation, *ROW_IMAGES)))
        events |= {p: {operation: "d"} for p in values.nulls.tolist() if ids.get(p, {}).get("id")}
        self.looks_up |= any(e.get(operation) == "u" and e.get("after") for e in events.values())
        texts: list[bytes | None] = [None] * count
        replaced: set[str | None] = set()  # The documents that later events write or delete.
        for position in sorted(events, reverse=True):
            try:
                event = _event(events[position], ids.get(position, {}), operation, reader)
            except BadValue as error:
                bad[position] = f"the event's document cannot be read: {error}"
                continue
            key = (event.get("after") or event.get("before") or {}).get(DOCUMENT_KEY)
            if event.get(operation) != "u" or "after" in event:
                replaced.add(key)
                texts[position] = _encode(event)
            elif not self.looks_up and key not in replaced:
                # A connector that looks documents up finds none only if a delete is to follow.
                bad[position] = _NO_DOCUMENT
        return pa.array(texts, pa.binary())


def _flat(decoder: StreamDecoder) -> StreamDecoder:
    return replace(decoder, envelope=False, default_type=SchemaType.JSON, rules=Rules())


def _fields_of(decoded: Decoded, names: tuple[str, ...] = ()) -> Iterator[tuple[int, _Fields]]:
    for run in decoded.runs:
        chosen = [
            f.name for f in run.rows.schema if not kind(f.type) and f.name in (names or [f.name])
        ]
        rows = run.rows.select(chosen).to_pylist() if chosen else [{}] * len(run.positions)
        yield from zip(run.positions.tolist(), rows, strict=True)


def _event(given: _Fields, key: _Fields, operation: str, reader: DocumentReader) -> _Fields:
    event = {operation: given.get(operation)}
    name = "after" if given.get("after") else "before"
    parsed = _parsed(given[name]) if given.get(name) else {}
    if type(parsed) is not dict:
        raise BadValue(f"{name!r} is not an object")
    if "id" in key:
        try:
            id_ = _parsed(key["id"])
        except BadValue:  # A transform has made it plain text.
            id_ = key["id"]
    elif "_id" in parsed:
        id_ = parsed["_id"]
    else:
        return event
    # A router that merges collections adds a field to the key.
    others = [value for field, value in key.items() if field != "id" and value is not None]
    document = reader.read({"_id": id_, **parsed} if name == "after" else {"_id": id_})
    parts = [reader.canonical(id_), *others]
    document[DOCUMENT_KEY] = json_text.exact(parts if others else parts[0])
    return event | {name: document}


def _parsed(text: Any) -> Any:
    return json_text.parse(text.encode()) if type(text) is str else text

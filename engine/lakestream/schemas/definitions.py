"""Parses, fingerprints and compares schema definitions of any format. It touches no store.

The late imports keep protobuf, the bulk parsers and Arrow's compute library out of processes that
decode no values: a broker loads this module for its registry.
"""

from __future__ import annotations

import hashlib
import threading
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache, cached

from lakestream.api.streams import SchemaType
from lakestream.schemas import json_text
from lakestream.schemas.avro import canonical as avro_canonical
from lakestream.schemas.avro import schema as avro
from lakestream.schemas.avro.compatibility import AvroCheck
from lakestream.schemas.errors import BadValue, InvalidSchema
from lakestream.schemas.json.compatibility import JsonCheck
from lakestream.schemas.json.schema import JsonSchema
from lakestream.schemas.limits import MAX_REFERENCED_BYTES, MAX_REFERENCES, MAX_SCHEMA_BYTES

if TYPE_CHECKING:
    from lakestream.schemas.columns.convert import Codec

# From a Stream's schema type to the schema registry's name for the format.
FORMATS = {SchemaType.AVRO: "AVRO", SchemaType.JSON_SCHEMA: "JSON", SchemaType.PROTOBUF: "PROTOBUF"}
_CACHED_TEXT_BYTES = MAX_SCHEMA_BYTES * 3 // 2


@dataclass(frozen=True)
class Definition:
    """A schema's text, with the texts of all the schemas that it references."""

    format: str  # AVRO, JSON or PROTOBUF
    text: str
    imports: tuple[tuple[str, str], ...] = ()  # Names and texts, each after those that it uses.

    def size(self) -> int:
        return len(self.text) + sum(len(source) for _, source in self.imports)


def check_definition(type: str, definition: str) -> None:
    """Raises `InvalidSchema` unless a Stream of that schema type can fill a table with it."""
    own = Definition(FORMATS[SchemaType(type)], definition)
    validate(own)
    codec(own, (0,))


def validate(definition: Definition) -> None:
    """Raises `InvalidSchema` unless it may be registered, which asks more than decoding does."""
    schema = parse(definition)
    if definition.format == "AVRO":
        avro.check_defaults(schema)


def check_size(source: str, imports: int = 0, imported_bytes: int = 0) -> None:
    if len(source) > MAX_SCHEMA_BYTES or len(source.encode(errors="replace")) > MAX_SCHEMA_BYTES:
        raise InvalidSchema(f"it is longer than {MAX_SCHEMA_BYTES} bytes")
    if imports > MAX_REFERENCES:
        raise InvalidSchema(f"it has more than {MAX_REFERENCES} references, indirect ones included")
    if imported_bytes > MAX_REFERENCED_BYTES:
        raise InvalidSchema(f"its references are longer than {MAX_REFERENCED_BYTES} bytes together")


def parse(definition: Definition) -> Any:
    """Returns a cached `AvroType`, `JsonSchema` or `ProtobufSchema`, or raises `InvalidSchema`."""
    return _parse_with_size(definition)[1]


# A parsed schema takes about twenty times the memory of its text. At most 256 are kept.
@cached(LRUCache(_CACHED_TEXT_BYTES, itemgetter(0)), lock=threading.Lock())
def _parse_with_size(definition: Definition) -> tuple[int, Any]:
    return max(definition.size(), _CACHED_TEXT_BYTES // 256), _parse(definition)


def _parse(definition: Definition) -> Any:
    imports = definition.imports
    check_size(definition.text, len(imports), sum(len(source) for _, source in imports))
    if "\0" in definition.text or not definition.text.strip():
        raise InvalidSchema("it is empty, or holds a NUL character")
    try:
        if definition.format == "AVRO":
            return avro.parse(definition.text, (source for _, source in imports))
        if definition.format == "JSON":
            return JsonSchema(definition.text, dict(imports))
        from lakestream.schemas.protobuf.schema import ProtobufSchema

        return ProtobufSchema(definition.text, imports)
    except UnicodeError:
        raise InvalidSchema("it is not valid Unicode") from None


@lru_cache(maxsize=128)
def codec(definition: Definition, message: tuple[int, ...], framed: bool = False) -> Codec:
    """Builds the schema's parsers. `message` is the path to a Protobuf message in its file."""
    schema = parse(definition)
    try:
        if definition.format == "AVRO":
            from lakestream.schemas.avro.columns import codec as avro_codec

            return avro_codec(schema, framed)
        if definition.format == "JSON":
            from lakestream.schemas.json.columns import codec as json_codec

            return json_codec(schema)
        from lakestream.schemas.protobuf.columns import codec as protobuf_codec

        return protobuf_codec(schema, message)
    except RecursionError:
        raise InvalidSchema("its types are nested too deeply") from None


def fingerprint(definition: Definition) -> str:
    """A hash that is the same for texts that differ only in layout. It is stored, so it stays."""
    schema = parse(definition)
    if definition.format == "PROTOBUF":
        return hashlib.sha256(schema.comparable).hexdigest()
    document = json_text.parse_schema(definition.text)
    if definition.format == "AVRO" and type(document) is dict and len(document) == 1:
        document = document["type"]
    return hashlib.sha256(json_text.canonical(document)).hexdigest()


def canonical(definition: Definition, normalize: bool, as_printed: bool = False) -> str:
    """A hash that is the same for all spellings that Confluent's registry takes as one schema.

    `as_printed` gives that of the text which a Java client may make of it: Avro with the types
    that it imports defined in place, and Protobuf with its maps before its nested messages.
    """
    schema = parse(definition)
    if definition.format == "PROTOBUF":
        return str(schema.canonical(normalize, as_printed))
    if definition.format == "JSON":
        return fingerprint(definition)
    try:
        text = json_text.canonical(avro_canonical.document(schema, inline=as_printed))
    except RecursionError:
        if not as_printed:
            raise InvalidSchema("its types are nested too deeply") from None
        return canonical(definition, normalize)  # No text that deep would be accepted.
    return hashlib.sha256(text).hexdigest()


def settles_indexes(definition: Definition) -> bool:
    """Whether the text fixes Protobuf's message indexes, where an equivalent text might not."""
    return definition.format == "PROTOBUF" and bool(parse(definition).settles_indexes)


def normalized(definition: Definition) -> str:
    """The text for `normalize=true`, under which Java's message indexes skip map entries."""
    if definition.format != "PROTOBUF":
        document = json_text.parse_schema(definition.text)
        try:
            json_text.write(document)
        except BadValue:  # It holds NaN, which would be written as null.
            return definition.text
        if definition.format == "JSON":
            return json_text.canonical(document).decode()
        return json_text.write(avro_canonical.document(parse(definition)))
    if not settles_indexes(definition):
        return definition.text
    from lakestream.schemas.protobuf.indexes import with_map_fields

    return with_map_fields(definition.text, parse(definition).file)


def incompatibilities(reader: Definition, writer: Definition) -> list[str]:
    """The reasons why `reader` cannot read all that `writer` may write; empty if it can."""
    if reader.format != writer.format:
        return [f"{writer.format} cannot be read as {reader.format}"]
    wanted, written = parse(reader), parse(writer)
    try:
        if reader.format == "AVRO":
            return AvroCheck().problems(wanted, written)
        if reader.format == "JSON":
            return JsonCheck(wanted, written).of_roots()
        from lakestream.schemas.protobuf.compatibility import ProtobufCheck

        return ProtobufCheck().of_files(wanted.descriptor, written.descriptor)
    except RecursionError:
        raise InvalidSchema("its types are nested too deeply to check") from None

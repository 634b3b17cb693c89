"""Decodes Kafka messages from bytes, and encodes them.

A function is generated for each message and version from Kafka's own definitions. Invariants:

- Decoding raises `Malformed` and nothing else. No length is trusted before its bytes are there.
- Arrays and tagged fields share one allowance of elements, so a message costs bounded time and
  memory however it nests.
- Record bytes are never copied: decoding gives a view of the frame, and encoding returns large
  ones as chunks of their own.
- Tagged fields, which are optional, are skipped in decoding. Only those at the top level of a
  message are written.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from lakestream.api.units import KIB
from lakestream.api.values import Bytes
from lakestream.kafka.wire import definitions
from lakestream.kafka.wire.definitions import Field

# A decoded message: its fields are attributes in snake case. One that the version lacks has its
# default.
Message = Any
# A response or a struct of one, keyed by the same names. A missing key takes its default.
Response = Mapping[str, Any]

_T = TypeVar("_T")

MAX_ELEMENTS = 100_000
_MAX_STRING_BYTES = 2**15 - 1
_OWN_CHUNK_BYTES = 16 * KIB
_FORMATS = {
    "bool": "?",
    "int8": "b",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "int64": "q",
    "float64": "d",
    "uuid": "16s",
}
_HEADER = struct.Struct(">hhih")
_RESPONSE_HEADER = struct.Struct(">ii")


class Malformed(Exception):
    """The bytes are not the message they claim to be."""


class Header(NamedTuple):
    """The fixed part of a request's header, which ends at position `end` of the frame."""

    key: int
    version: int
    correlation_id: int
    client_id: bytes
    end: int


class LazyArray(Generic[_T]):
    """An array whose elements are made one at a time as they are encoded, to save memory."""

    def __init__(self, items: Collection[_T], make: Callable[[_T], Response]) -> None:
        self._items, self._make = items, make

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Response]:
        return map(self._make, self._items)


def key_of(api: str) -> int:
    return definitions.load(f"{api}Request").key


def read_header(frame: memoryview) -> Header:
    if len(frame) < _HEADER.size:
        raise Malformed("the frame is shorter than a request header")
    key, version, correlation_id, length = _HEADER.unpack_from(frame)
    end = _HEADER.size + max(length, 0)
    if end > len(frame):
        raise Malformed("the client id is cut short")
    return Header(key, version, correlation_id, bytes(frame[_HEADER.size : end]), end)


def decode(
    name: str, version: int, frame: memoryview, start: int, elements: int | None = None
) -> tuple[Message, int]:
    """Returns the message after the fixed part of a header, and how many elements it holds."""
    elements = elements or MAX_ELEMENTS
    try:
        message, end, left = _decoder(name, version)(frame, start, elements)
    except (struct.error, IndexError):
        raise Malformed(f"{name} v{version} is cut short") from None
    except UnicodeDecodeError:
        raise Malformed(f"{name} v{version} holds a string that is not UTF-8") from None
    # Bytes after the message are ignored, as Kafka does: some clients send them.
    if end > len(frame):
        raise Malformed(f"{name} v{version} is cut short")
    return message, elements - left


def encode(name: str, version: int, message: Mapping[str, Any]) -> list[Bytes]:
    """Encodes a request or a response, from where the fixed part of its header ends."""
    return _encoder(name, version)(message, bytearray())


def encode_response(api: str, request: Header, response: Response) -> list[Bytes]:
    """Encodes the whole frame that responds to a request, with its length and its header."""
    head = bytearray(_RESPONSE_HEADER.size)
    chunks = _encoder(f"{api}Response", request.version)(response, head)
    _RESPONSE_HEADER.pack_into(head, 0, sum(map(len, chunks)) - 4, request.correlation_id)
    return chunks


def _read_varint(frame: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 35, 7):
        byte = frame[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise Malformed("a variable-length integer is longer than five bytes")


def _write_varint(out: bytearray, value: int) -> None:
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)


def _too_many() -> Malformed:
    return Malformed(f"the request holds more than {MAX_ELEMENTS} array elements")


def _skip_tags(frame: memoryview, position: int, left: int) -> tuple[int, int]:
    count, position = _read_varint(frame, position)
    if count > left:
        raise _too_many()
    for _ in range(count):
        _tag, position = _read_varint(frame, position)
        size, position = _read_varint(frame, position)
        position += size
    return position, left - count


def _clip(text: bytes) -> bytes:
    return text[:_MAX_STRING_BYTES].decode(errors="ignore").encode()


# What the generated code may call.
_HELPERS = Malformed, _clip, _read_varint, _skip_tags, _too_many, _write_varint


class _Source:
    """Collects the text and the constants of one generated function."""

    def __init__(self, name: str, version: int) -> None:
        self.definition = definitions.load(name)
        self.version = version
        self.flexible = version in self.definition.flexible
        # ApiVersions responds with the oldest header, so that any client can read its error.
        self.header_has_tags = self.flexible and name != "ApiVersionsResponse"
        self._lines: list[str] = []
        self._depth = 0
        self._numbers = itertools.count()
        self._scope: dict[str, Any] = {helper.__name__: helper for helper in _HELPERS}

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening}:")
        self._depth += 1
        yield
        self._depth -= 1

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def constant(self, value: object) -> str:
        name = self.variable()
        self._scope[name] = value
        return name

    def runs(self, fields: tuple[Field, ...]) -> Iterator[tuple[struct.Struct | None, list[Field]]]:
        """Yields this version's fields, with neighbours of fixed width joined into one layout."""
        present = [f for f in fields if self.version in f.versions and f.tag is None]
        by_width = itertools.groupby(present, lambda f: f.kind in _FORMATS and not f.is_array)
        for fixed, run in by_width:
            members = list(run)
            if fixed:
                yield struct.Struct(">" + "".join(_FORMATS[f.kind] for f in members)), members
            else:
                yield from ((None, [member]) for member in members)

    def function(self) -> Any:
        label = f"<{self.definition.name} v{self.version}>"
        exec(compile("\n".join(self._lines), label, "exec"), self._scope)
        return self._scope["run"]


class _Decoder(_Source):
    """Generates a decoder, in which `b` is the frame, `p` the position and `left` the allowance."""

    def struct(self, name: str, fields: tuple[Field, ...]) -> str:
        values = {field.name: repr(field.default) for field in fields}
        for layout, run in self.runs(fields):
            if layout is None:
                values[run[0].name] = self.field(run[0])
            else:
                values |= zip((f.name for f in run), self.fixed(layout, len(run)), strict=True)
        if self.flexible:
            self.tags()
        struct_type = msgspec.defstruct(name, list(values), gc=False)
        return f"{self.constant(struct_type)}({', '.join(values.values())})"

    def tags(self) -> None:
        self.line("if b[p]: p, left = _skip_tags(b, p, left)")
        self.line("else: p += 1")

    def fixed(self, layout: Any, count: int) -> list[str]:
        names = [self.variable() for _ in range(count)]
        self.line(f"{', '.join(names)}, = {self.constant(layout.unpack_from)}(b, p)")
        self.line(f"p += {layout.size}")
        return names

    def field(self, field: Field) -> str:
        nullable = self.version in field.nullable
        if not field.is_array:
            return self.value(field, nullable)
        name = self.variable()
        with self.sized(name, field, "i", nullable):
            self.line("left -= n")
            self.line("if left < 0: raise _too_many()")
            self.line(f"{name} = []")
            with self.block("for _ in range(n)"):
                self.line(f"{name}.append({self.value(field, nullable=False)})")
        return name

    def value(self, field: Field, nullable: bool) -> str:
        if field.fields:
            if not nullable:
                return self.struct(field.kind, field.fields)
            name = self.variable()
            self.line(f"{name} = None")
            with self.block(f"if {self.fixed(struct.Struct('b'), 1)[0]} >= 0"):
                self.line(f"{name} = {self.struct(field.kind, field.fields)}")
            return name
        if field.kind in _FORMATS:
            return self.fixed(struct.Struct(">" + _FORMATS[field.kind]), 1)[0]
        name = self.variable()
        with self.sized(name, field, "h" if field.kind == "string" else "i", nullable):
            if field.kind == "string":
                self.line(f"if n > {_MAX_STRING_BYTES}: raise Malformed('a string is too long')")
            template = {"string": "str({}, 'utf-8')", "bytes": "bytes({})", "records": "{}"}
            self.line(f"{name} = {template[field.kind].format('b[p:p + n]')}")
            self.line("p += n")
        return name

    @contextmanager
    def sized(self, name: str, field: Field, prefix: str, nullable: bool) -> Iterator[None]:
        """Reads a length into `n`; the block runs when that is neither null nor too long."""
        if self.flexible:
            self.line("n = b[p]")
            self.line("if n < 128: p += 1")
            self.line("else: n, p = _read_varint(b, p)")
            self.line("n -= 1")
        else:
            self.line(f"n = {self.fixed(struct.Struct('>' + prefix), 1)[0]}")
        null = f"{name} = None" if nullable else f"raise Malformed('{field.name} is null')"
        self.line(f"if n < 0: {null}")
        self.line(f"elif p + n > size: raise Malformed('{field.name} is cut short')")
        with self.block("else"):
            yield


class _Encoder(_Source):
    """Generates an encoder, in which `out` is the chunk being filled: the last of `chunks`."""

    def struct(self, source: str, name: str, fields: tuple[Field, ...]) -> None:
        self.untagged(source, name, fields)
        if self.flexible:
            self.line("out.append(0)")

    def message(self) -> None:
        fields = self.definition.fields
        self.untagged("message", self.definition.name, fields)
        if not self.flexible:
            return
        tagged = {f.tag: f for f in fields if f.tag is not None and self.version in f.versions}
        given = (f"({field.name!r} in message)" for field in tagged.values())
        self.line(f"out.append({' + '.join(given) or 0})")
        for tag, field in sorted(tagged.items()):
            with self.block(f"if {field.name!r} in message"):
                self.line("outer, out = chunks, bytearray()")
                self.line("chunks = [out]")
                if field.is_array or field.fields:
                    self.field(field, f"message[{field.name!r}]")
                else:
                    self.line(f"value = message[{field.name!r}]")
                    self.value(field, "value")
                self.line("value, chunks, out = b''.join(chunks), outer, outer[-1]")
                self.line(f"_write_varint(out, {tag})")
                self.line("_write_varint(out, len(value))")
                self.line("out += value")

    def untagged(self, source: str, name: str, fields: tuple[Field, ...]) -> None:
        known = self.constant(frozenset(field.name for field in fields))
        with self.block(f"if not {known}.issuperset({source})"):
            self.line(f"raise KeyError('{name} has no', set({source}) - {known})")
        for layout, run in self.runs(fields):
            values = [f"{source}.get({field.name!r}, {field.default!r})" for field in run]
            if layout is None:
                self.field(run[0], values[0])
            else:
                self.line(f"out += {self.constant(layout.pack)}({', '.join(values)})")

    def field(self, field: Field, expression: str) -> None:
        name = self.variable()
        self.line(f"{name} = {expression}")
        if field.fields and not field.is_array:
            nullable = self.version in field.nullable
            if nullable:
                self.line(f"out.append(255 if {name} is None else 1)")
            with self.block(f"if {name} is not None or {not nullable}"):
                self.struct(f"({name} or {{}})", field.kind, field.fields)
            return
        with self.block(f"if {name} is None"):
            # A version that has no null gets the empty value.
            self.length("-1" if self.version in field.nullable else "0", field, field.is_array)
        with self.block("else"):
            if field.is_array:
                self.length(f"len({name})", field, of_array=True)
                element = self.variable()
                with self.block(f"for {element} in {name}"):
                    self.value(field, element)
            else:
                self.value(field, name)

    def value(self, field: Field, name: str) -> None:
        if field.fields:
            self.struct(name, field.kind, field.fields)
            return
        if field.kind in _FORMATS:
            pack = struct.Struct(">" + _FORMATS[field.kind]).pack
            self.line(f"out += {self.constant(pack)}({name})")
            return
        if field.kind == "string":
            self.line(f"{name} = {name}.encode()")
            self.line(f"if len({name}) > {_MAX_STRING_BYTES}: {name} = _clip({name})")
        self.length(f"len({name})", field, of_array=False)
        self.line(f"if len({name}) < {_OWN_CHUNK_BYTES}: out += {name}")
        self.line(f"else: out = bytearray(); chunks += ({name}, out)")

    def length(self, expression: str, field: Field, of_array: bool) -> None:
        if self.flexible:
            self.line(f"n = {expression} + 1")
            self.line("if n < 128: out.append(n)")
            self.line("else: _write_varint(out, n)")
        else:
            prefix = struct.Struct(">h" if field.kind == "string" and not of_array else ">i")
            self.line(f"out += {self.constant(prefix.pack)}({expression})")


@functools.cache
def _decoder(name: str, version: int) -> Callable[[memoryview, int, int], tuple[Message, int, int]]:
    source = _Decoder(name, version)
    with source.block("def run(b, p, left)"):
        source.line("size = len(b)")
        if source.header_has_tags:
            source.tags()
        source.line(f"return {source.struct(name, source.definition.fields)}, p, left")
    return source.function()  # type: ignore[no-any-return]


@functools.cache
def _encoder(name: str, version: int) -> Callable[[Response, bytearray], list[Bytes]]:
    source = _Encoder(name, version)
    with source.block("def run(message, out)"):
        source.line("chunks = [out]")
        if source.header_has_tags:
            source.line("out.append(0)")
        source.message()
        source.line("return chunks")
    return source.function()  # type: ignore[no-any-return]

"""Resolves a value's message indexes, which Confluent's serializers count in different ways.

protoc makes a nested message for each map and group. The Python, .NET and Go serializers count
these. Java's counts the messages that its schema's text spells out: all of them when it made the
text from a generated class, and none when the text has `map<K, V>`. Go registers such a text too,
with every field before the nested messages, wherever they stood when it counted.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError

Path = tuple[int, ...]  # Indexes as a descriptor counts them, map entries included.

_OPTION = r"\boption\s+map_entry\s*=\s*true\s*;"
_MARK = DescriptorProto.ReservedRange(start=2**29 - 1, end=2**29)


def for_protoc(source: str) -> str:
    """Swaps Java's `map_entry` option, which protoc refuses, for a reserved range as a mark."""
    return re.sub(_OPTION, lambda m: f"reserved {_MARK.start};" + "\n" * m[0].count("\n"), source)


def restore_entries(file: FileDescriptorProto) -> set[Path]:
    """Undoes `for_protoc` in the compiled file. Returns the messages that the text only implies."""
    implied = set()
    for path, name, message in _messages(file):
        if message.options.map_entry:
            implied.add(path)
        elif message.name.endswith("Entry") and list(message.reserved_range) == [_MARK]:
            message.ClearField("reserved_range")
            message.options.map_entry = True
        groups = {f.type_name for f in message.field if f.type == f.TYPE_GROUP}
        for index, nested in enumerate(message.nested_type):
            if f"{name}.{nested.name}" in groups:
                implied.add((*path, index))
    return implied


def with_map_fields(source: str, file: FileDescriptorProto) -> str:
    """Rewrites Java's text of `file` with `map<K, V>` in place of explicit entry messages."""
    for _, name, message in _messages(file):
        if message.options.map_entry:
            types = ", ".join(
                field.type_name or field.Type.Name(field.type).removeprefix("TYPE_").lower()
                for field in message.field
            )
            source = source.replace(f"repeated {name} ", f"map<{types}> ")
    return re.sub(rf"\n *message \w+ \{{\s*{_OPTION}[^{{}}]*\}}", "", source)


def has_entry_before_message(file: FileDescriptorProto) -> bool:
    """Whether a map entry precedes a nested message, whose index then depends on who counts."""
    kinds = ([n.options.map_entry for n in m.nested_type] for _, _, m in _messages(file))
    return any(entries != sorted(entries) for entries in kinds)


def candidates(
    declared: Sequence[DescriptorProto], implied: Collection[Path], indexes: Path, parent: Path = ()
) -> Iterator[Path]:
    """Yields the path of each message that some serializer may mean by these indexes."""
    explicit = 0
    for place, message in enumerate(declared):
        path = (*parent, place)
        if explicit <= indexes[0] <= place and not message.options.map_entry:
            if indexes[1:]:
                yield from candidates(message.nested_type, implied, indexes[1:], path)
            else:
                yield path
        explicit += path not in implied


def group_by_fit(
    messages: Sequence[Any], values: Sequence[bytes]
) -> dict[tuple[int, ...], list[int]]:
    """Groups the indexes of `values` by those of the `messages` that know all their fields."""
    classes = [message_factory.GetMessageClass(message) for message in messages]
    found = defaultdict(list)
    for index, data in enumerate(values):
        found[tuple(n for n, class_ in enumerate(classes) if _fits(class_, data))].append(index)
    return found


def _fits(message_class: Any, data: bytes) -> bool:
    try:
        message = message_class.FromString(data)
    except DecodeError:
        return False
    size = len(message.SerializePartialToString())
    message.DiscardUnknownFields()
    return len(message.SerializePartialToString()) == size


def _messages(file: FileDescriptorProto) -> Iterator[tuple[Path, str, DescriptorProto]]:
    """Yields every message, nested ones too, with its path and its fully qualified name."""
    scope = f".{file.package}" if file.package else ""
    found: list[tuple[Path, str, DescriptorProto]] = [
        ((n,), f"{scope}.{message.name}", message) for n, message in enumerate(file.message_type)
    ]
    for path, name, message in found:
        yield path, name, message
        found += [((*path, n), f"{name}.{m.name}", m) for n, m in enumerate(message.nested_type)]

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

from lakestream.schemas.protobuf.text import PROSE

Path = tuple[int, ...]  # Indexes as a descriptor counts them, map entries included.

_OPTION = r"\boption\s+map_entry\s*=\s*(true|false)\s*;"
_MARK = DescriptorProto.ReservedRange(start=2**29 - 1, end=2**29)


def for_protoc(source: str) -> str:
    """Swaps Java's `map_entry` option, which protoc refuses, for a reserved range as a mark."""

    def swap(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        mark = f"reserved {_MARK.start};" if match[1] == "true" else ""
        return mark + "\n" * match[0].count("\n")

    return re.sub(f"{PROSE}|{_OPTION}", swap, source)


def restore_entries(file: FileDescriptorProto) -> set[Path]:
    """Undoes `for_protoc` in the compiled file. Returns the messages that the text only implies."""
    implied = set()
    fields = (field for _, _, message in _messages(file) for field in message.field)
    singular = {field.type_name for field in fields if field.label != field.LABEL_REPEATED}
    for path, name, message in _messages(file):
        if message.options.map_entry:
            implied.add(path)
        elif list(message.reserved_range) == [_MARK]:
            message.ClearField("reserved_range")
            # Java takes the option on any message. One that no map could have stays a message.
            if name not in singular and _fits_a_map(message):
                message.options.map_entry = True
        groups = {f.type_name for f in message.field if f.type == f.TYPE_GROUP}
        for index, nested in enumerate(message.nested_type):
            if f"{name}.{nested.name}" in groups:
                implied.add((*path, index))
    return implied


def _fits_a_map(entry: DescriptorProto) -> bool:
    if [(field.name, field.number) for field in entry.field] != [("key", 1), ("value", 2)]:
        return False
    key = entry.field[0]
    return (
        entry.name.endswith("Entry")
        and not (entry.nested_type or entry.enum_type or entry.oneof_decl or key.type_name)
        and key.type not in (key.TYPE_FLOAT, key.TYPE_DOUBLE, key.TYPE_BYTES)
        and all(field.label == field.LABEL_OPTIONAL for field in entry.field)
    )


def with_map_fields(source: str, file: FileDescriptorProto) -> str:
    """Rewrites Java's text of `file` with `map<K, V>` in place of explicit entry messages."""
    maps: dict[str, set[str]] = defaultdict(set)  # By each name that a field may give an entry.
    for _, name, message in _messages(file):
        if message.options.map_entry:
            types = ", ".join(
                field.type_name or field.Type.Name(field.type).removeprefix("TYPE_").lower()
                for field in message.field
            )
            maps[name].add(types)
            maps[message.name].add(types)

    def swap(match: re.Match[str]) -> str:
        if len(found := maps.get(match["field"], ())) == 1:
            return f"map<{min(found)}>"
        return "" if match["entry"] in maps else match[0]

    field = r"\brepeated\s+(?P<field>[\w.]+)"
    entry = rf"(?:\n *)?\bmessage\s+(?P<entry>\w+)\s*\{{\s*{_OPTION}[^{{}}]*\}}"
    return re.sub(f"{PROSE}|{field}|{entry}", swap, source)


def has_entry_before_message(file: FileDescriptorProto) -> bool:
    """Whether a map entry precedes a nested message, whose index then depends on who counts."""
    kinds = ([n.options.map_entry for n in m.nested_type] for _, _, m in _messages(file))
    return any(entries != sorted(entries) for entries in kinds)


def maps_may_go_first(file: FileDescriptorProto, implied: Collection[Path]) -> bool:
    """Whether no index names the wrong message if its writer's file has the `implied` ones first.

    That raises the index of each message before them, to one that the next message may have.
    """
    for path, _, message in _messages(file) if implied else ():
        nested = list(enumerate(message.nested_type))
        last_named = max((n for n, each in nested if not each.options.map_entry), default=0)
        last_implied = max((n for n, _ in nested if (*path, n) in implied), default=0)
        if any((*path, n) not in implied for n in range(min(last_named, last_implied))):
            return False
    return True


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

"""Puts a Protobuf file's parts in the order in which Confluent's registry compares them.

Messages never change places with each other or with a map's entry, because records name their
message by its index. The result is only compared, and need not be a valid descriptor.
"""

from collections.abc import Callable, Collection, Iterable
from itertools import groupby
from operator import attrgetter, is_
from typing import Any

from lakestream.schemas.protobuf import standard_files
from lakestream.schemas.protobuf.indexes import Path


def arrange(file: Any, normalize: bool, first: Collection[Path] = ()) -> None:
    """Rearranges a `FileDescriptorProto`. The nested messages at `first` go before the others."""
    public = {file.dependency[n] for n in file.public_dependency if 0 <= n < len(file.dependency)}
    plain = [n for n in file.dependency if n not in public and not standard_files.is_file(n)]
    exported = [f"public {name}" for name in file.dependency if name in public]
    file.dependency[:] = sorted(plain + exported) if normalize else plain + exported
    file.ClearField("public_dependency")
    if file.syntax == "proto2":
        file.ClearField("syntax")
    if normalize:
        _sort_declarations(file)
    for index, message in enumerate(file.message_type):
        _arrange_message(message, (index,), normalize, first)


def _arrange_message(message: Any, path: Path, normalize: bool, first: Collection[Path]) -> None:
    if message.nested_type:
        _arrange_nested(message, path, normalize, first)
    if normalize:
        _sort_declarations(message)
        _sort_reserved(message)
        _sort(message.extension_range, attrgetter("start"))
    _sort(message.field, attrgetter("number") if normalize else _printed_place)
    if not message.oneof_decl:
        return
    places: dict[int, int] = {}
    for field in message.field:
        if field.HasField("oneof_index"):
            field.oneof_index = places.setdefault(field.oneof_index, len(places))
    _replace(message.oneof_decl, [message.oneof_decl[index] for index in places])


def _arrange_nested(message: Any, path: Path, normalize: bool, first: Collection[Path]) -> None:
    declared = list(message.nested_type)
    for index, nested in enumerate(declared):
        _arrange_message(nested, (*path, index), normalize, first)
    placed = sorted(enumerate(declared), key=lambda n: (*path, n[0]) not in first)
    ordered: list[Any] = []
    for are_entries, run in groupby((n for _, n in placed), attrgetter("options.map_entry")):
        ordered += sorted(run, key=attrgetter("name") if are_entries else lambda _: 0)
    if not all(map(is_, ordered, declared)):
        _replace(message.nested_type, ordered)


def _sort(repeated: Any, key: Callable[[Any], Any]) -> None:
    """The library's own sort copies every item, and most are in order already."""
    if len(repeated) > 1 and (keys := list(map(key, repeated))) != sorted(keys):
        repeated.sort(key=key)


def _printed_place(field: Any) -> tuple[int, int]:
    """Java prints plain fields, then each oneof, then groups."""
    if field.HasField("oneof_index") and not field.proto3_optional:
        return 1, field.oneof_index
    return 2 if field.type == field.TYPE_GROUP else 0, 0


def _sort_declarations(scope: Any) -> None:
    _sort(scope.extension, attrgetter("extendee", "number"))
    for enum in scope.enum_type:
        _sort(enum.value, attrgetter("number", "name"))
        _sort_reserved(enum)


def _sort_reserved(declared: Any) -> None:
    _sort(declared.reserved_range, attrgetter("start"))
    _sort(declared.reserved_name, str)  # One that is not UTF-8 comes as bytes.


def _replace(repeated: Any, items: Iterable[Any]) -> None:
    copies = [item.SerializePartialToString() for item in items]
    del repeated[:]
    for copy in copies:
        repeated.add().MergeFromString(copy)

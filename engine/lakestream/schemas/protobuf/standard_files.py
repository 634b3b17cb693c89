"""Google's and Confluent's Protobuf files, which a schema may use without a reference or import."""

import importlib
import pkgutil
from collections.abc import Iterable
from functools import cache

from google.protobuf.descriptor_pb2 import FileDescriptorProto

_META = "confluent/meta.proto"
_OPTIONS = {
    "File": "file_meta",
    "Message": "message_meta",
    "Field": "field_meta",
    "Enum": "enum_meta",
    "EnumValue": "enum_value_meta",
}
CONFLUENT_FILES = {
    "confluent/type/decimal.proto": """
        syntax = "proto3"; package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }""",
    "confluent/type/variant.proto": """
        syntax = "proto3"; package confluent.type;
        message Variant { bytes metadata = 1; bytes value = 2; }""",
    _META: """
        syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
        message Meta {
          string doc = 1; map<string, string> params = 2; repeated string tags = 3;
          repeated Rule rules = 4;
        }
        message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }"""
    + "".join(
        f"extend google.protobuf.{kind}Options {{ Meta {name} = 1088; }}"
        for kind, name in _OPTIONS.items()
    ),
}
_CONFLUENT_NAMES = {
    "confluent.type.Decimal": "confluent/type/decimal.proto",
    "confluent.type.Variant": "confluent/type/variant.proto",
    **{f"confluent.{name}": _META for name in ("Meta", "Rule", *_OPTIONS.values())},
}


def is_file(name: str) -> bool:
    return name in CONFLUENT_FILES or name in _google_modules()


def google_file(name: str) -> FileDescriptorProto | None:
    if (module := _google_modules().get(name)) is None:
        return None
    return FileDescriptorProto.FromString(importlib.import_module(module).DESCRIPTOR.serialized_pb)


def files_declaring(names: Iterable[str]) -> list[str]:
    """The files that declare any of these fully qualified types and options, or their parents."""
    parts = (name.removeprefix(".").split(".", 3) for name in names)
    wanted = {".".join(p[:n]) for p in parts if p[0] in ("google", "confluent") for n in (2, 3)}
    return sorted({_files_by_name()[name] for name in wanted if name in _files_by_name()})


@cache
def _google_modules() -> dict[str, str]:
    return {
        f"google/{package}/{module.name.removesuffix('_pb2')}.proto": (
            f"google.{package}.{module.name}"
        )
        for package in ("protobuf", "type")
        for module in pkgutil.iter_modules(importlib.import_module(f"google.{package}").__path__)
        if module.name.endswith("_pb2")
    }


@cache
def _files_by_name() -> dict[str, str]:
    found = dict(_CONFLUENT_NAMES)
    for name, module in _google_modules().items():
        file = importlib.import_module(module).DESCRIPTOR
        declared = *file.message_types_by_name.values(), *file.enum_types_by_name.values()
        found |= {each.full_name: name for each in declared}
    return found

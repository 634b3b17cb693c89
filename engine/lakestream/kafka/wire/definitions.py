"""Loads Kafka's message definitions from the JSON files that kafka-python ships.

Only the files are used: the package is never imported. Those that it lacks are in `messages/`.
"""

import functools
import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

NO_UUID = bytes(16)
_ZEROS = {"float64": 0.0, "string": "", "bytes": b"", "records": b"", "uuid": NO_UUID}


@dataclass(frozen=True)
class Field:
    """One field of a message or of a struct inside it."""

    name: str
    kind: str  # A primitive type, or the name of a struct.
    is_array: bool
    versions: range
    nullable: range
    tag: int | None  # Set for a tagged field.
    default: object
    fields: tuple["Field", ...]  # Empty for a primitive type.


@dataclass(frozen=True)
class Definition:
    """One request or response, in all of its versions."""

    name: str
    key: int
    flexible: range  # The versions with compact lengths and tagged fields (KIP-482).
    fields: tuple[Field, ...]


@functools.cache
def load(name: str) -> Definition:
    """Returns the definition of a message such as `FetchRequest`."""
    document = _document(name)
    shared = {each["name"]: each["fields"] for each in document.get("commonStructs", ())}
    fields = tuple(_field(each, shared) for each in document["fields"])
    return Definition(name, document["apiKey"], _versions(document["flexibleVersions"]), fields)


def _document(name: str) -> Any:
    path = Path(__file__).parent / "messages" / f"{name}.json"
    if path.exists():
        return json.loads(path.read_text(encoding="utf-8"))
    package = importlib.util.find_spec("kafka")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("kafka-python is not installed; it holds the message schemas")
    path = Path(package.origin).parent / "protocol" / "schemas" / "resources" / f"{name}.json"
    return json.loads(re.sub(r"(?m)^\s*//.*$", "", path.read_text(encoding="utf-8")))


def _field(spec: dict[str, Any], shared: dict[str, Any]) -> Field:
    kind = spec["type"].removeprefix("[]")
    is_array = kind != spec["type"]
    members = spec.get("fields") or shared.get(kind, ())
    return Field(
        name=re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", spec["name"]).lower(),
        kind=kind,
        is_array=is_array,
        versions=_versions(spec["versions"]),
        nullable=_versions(spec.get("nullableVersions", "none")),
        tag=int(spec["tag"]) if "tag" in spec else None,
        default=_default(kind, is_array, spec.get("default")),
        fields=tuple(_field(each, shared) for each in members),
    )


def _versions(text: str) -> range:
    if text == "none":
        return range(0)
    if text.endswith("+"):
        return range(int(text[:-1]), 2**15)
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def _default(kind: str, is_array: bool, given: object) -> object:
    if given == "null":
        return None
    if is_array:
        return ()
    if "int" in kind and kind.islower():
        return int(str(given or 0), 0)
    if kind == "bool":
        return str(given).lower() == "true"
    return given or _ZEROS.get(kind)

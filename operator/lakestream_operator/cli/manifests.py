"""Reads manifests as `kubectl apply` would, remembering where each field was written."""

import base64
import binascii
import codecs
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lakestream_operator.cli.failure import Failure, printable
from lakestream_operator.resources import (
    API_VERSION,
    GROUP,
    KINDS,
    Invalid,
    Key,
    Problem,
    Resource,
    parse,
)
from lakestream_operator.resources.parsing import FieldPath, suggestion

STDIN = Path("-")
MAX_FILE_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_EXPANSION = 100_000  # the values that aliases may add to a document, beyond its length

_SUFFIXES = (".yaml", ".yml", ".json")
_TOP_LEVEL = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA = (
    *("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "uid"),
    *("generateName", "generation", "resourceVersion", "selfLink", "managedFields"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)


@dataclass(frozen=True)
class Finding:
    file: str
    line: int
    problem: Problem
    resource: Key | None = None

    def __str__(self) -> str:
        subject = f"{self.resource}: " if self.resource else ""
        return printable(f"{self.file}:{self.line}: {subject}{self.problem}")


@dataclass(frozen=True)
class Source:
    """Where an object was written: the line of each of its fields."""

    file: str
    lines: dict[FieldPath, int]
    root: FieldPath = ()

    def finding(self, problem: Problem, resource: Key | None = None) -> Finding:
        path = (*self.root, *problem.path)
        while path not in self.lines:
            path = path[:-1]
        return Finding(self.file, self.lines[path], problem, resource)


@dataclass
class Manifests:
    resources: dict[Key, Resource | Invalid] = field(default_factory=dict)
    sources: dict[Key, Source] = field(default_factory=dict)
    secrets: dict[tuple[str, str], dict[str, bytes]] = field(default_factory=dict, repr=False)
    config_maps: dict[tuple[str, str], dict[str, bytes]] = field(default_factory=dict)
    # What is wrong apart from the resources' own specs: syntax, unknown kinds, duplicates.
    findings: list[Finding] = field(default_factory=list)


def manifest_files(paths: Iterable[Path]) -> list[Path]:
    """The files that `-f` names: folders are searched, without their hidden entries."""
    found: dict[Path, Path] = {}
    for path in paths:
        if path != STDIN and not path.exists():
            raise Failure(f"{path}: no such file or folder")
        for file in _walk(path) if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def read_manifests(paths: Iterable[Path], namespace: str = "default") -> Manifests:
    """`namespace` is for the objects that name none."""
    manifests = Manifests()
    for file in manifest_files(paths):
        name = "<stdin>" if file == STDIN else str(file)
        try:
            for body, lines in _documents(_text(file)):
                _collect(manifests, body, Source(name, lines), namespace)
        except _Unreadable as error:
            manifests.findings.append(Finding(name, error.line, Problem((), str(error))))
    return manifests


class _Unreadable(Exception):
    def __init__(self, message: str, line: int = 1) -> None:
        super().__init__(message)
        self.line = line


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def _text(file: Path) -> str:
    try:
        with open(sys.stdin.fileno() if file == STDIN else file, "rb", closefd=file != STDIN) as f:
            data = f.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise _Unreadable(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise _Unreadable(f"is larger than {MAX_FILE_BYTES // 2**20} MiB; split it")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _Unreadable("is not UTF-8 or UTF-16 text; save it as UTF-8", line) from None
    # Files that were joined with `cat` have a byte order mark at the start of each.
    mark = codecs.BOM_UTF8.decode()
    return re.sub(r"\r\n?", "\n", text).replace(f"\n{mark}", "\n").lstrip(mark)


def _documents(text: str) -> Iterator[tuple[Any, dict[FieldPath, int]]]:
    try:
        values = list(_json_values(text))
    except (ValueError, RecursionError):
        yield from _yaml_documents(text, 0)
        return
    for value, start, end in values:
        # JSON is YAML but for its escapes, which the search for lines can do without.
        plain = re.sub(r"\\u[dD][89a-fA-F]", r"\\u00", text[start:end])
        _, lines = next(_yaml_documents(plain, text.count("\n", 0, start)))
        yield value, lines


def _json_values(text: str) -> Iterator[tuple[Any, int, int]]:
    visible, end = re.compile(r"\S"), 0
    while match := visible.search(text, end):
        value, end = json.JSONDecoder().raw_decode(text, match.start())
        yield value, match.start(), end


def _yaml_documents(text: str, first_line: int) -> Iterator[tuple[Any, dict[FieldPath, int]]]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        depth = 0
        for event in yaml.parse(text, loader):  # libyaml's composer recurses without a limit
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _Unreadable(_TOO_DEEP, first_line + getattr(event.start_mark, "line", 0) + 1)
        for node in yaml.compose_all(text, loader):
            document = _Document(first_line, node.end_mark.index - node.start_mark.index)
            document.lines[()] = document.line(node)
            yield document.value(node, ()), document.lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = min(mark.line, text.rstrip().count("\n")) if mark else 0
        near = "\n".join(text.split("\n")[max(line - 1, 0) : line + 1])
        hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in near), "")
        raise _Unreadable(f"invalid YAML: {error.problem}{hint}", first_line + line + 1) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise _Unreadable("invalid YAML: it holds a control character", line) from None


_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"
_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace the no-break space on or above this line with a plain one",
    "```": "remove the Markdown fence",
}
_TAG = "tag:yaml.org,2002:"


class _Document:
    """Turns YAML nodes into the JSON values that kubectl would send."""

    def __init__(self, first_line: int, length: int) -> None:
        self.lines: dict[FieldPath, int] = {}
        self._first_line = first_line
        self._values_left = length + MAX_EXPANSION
        self._scalars = yaml.constructor.SafeConstructor()

    def line(self, node: yaml.Node) -> int:
        return self._first_line + int(node.start_mark.line) + 1

    def value(self, node: yaml.Node, path: FieldPath) -> Any:
        self._count(node, len(path))
        if isinstance(node, yaml.MappingNode):
            mapping = {}
            for name, (key, item) in self._entries(node, len(path)).items():
                self.lines[*path, name] = self.line(key)
                mapping[name] = self.value(item, (*path, name))
            return mapping
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.lines[*path, index] = self.line(item)
            return [self.value(item, (*path, index)) for index, item in enumerate(node.value)]
        # Dates and base-60 numbers are plain strings to Kubernetes.
        if (
            node.tag.removeprefix(_TAG) in ("null", "bool", "int", "float")
            and ":" not in node.value
        ):
            try:
                return self._scalars.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise _Unreadable("invalid YAML: a value does not fit", self.line(node)) from None
        return node.value

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._count(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise _Unreadable("invalid YAML: << merges mappings only", self.line(node))
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, item in node.value:
            if key.tag == f"{_TAG}merge":
                for other in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    merged = self._entries(other, depth + 1) | merged
            elif not isinstance(key, yaml.ScalarNode):
                message = "invalid YAML: a key must be text; is this an unrendered template?"
                raise _Unreadable(message, self.line(key))
            elif key.value in own:
                raise _Unreadable(f"{key.value} is given twice; is a --- missing?", self.line(key))
            else:
                own[key.value] = key, item
        return merged | own

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values_left -= 1
        if depth > MAX_DEPTH:
            raise _Unreadable(_TOO_DEEP, self.line(node))
        if self._values_left < 0:
            raise _Unreadable(f"its aliases add more than {MAX_EXPANSION:,} values", self.lines[()])


def _collect(manifests: Manifests, body: Any, source: Source, namespace: str) -> None:
    def report(path: FieldPath, message: str, key: Key | None = None) -> None:
        manifests.findings.append(source.finding(Problem(path, message), key))

    def collect_all(items: list[Any], *path: str) -> None:
        for index, item in enumerate(items):
            inner = Source(source.file, source.lines, (*source.root, *path, index))
            _collect(manifests, item, inner, namespace)

    if isinstance(body, list):
        collect_all(body)
    if not isinstance(body, dict):
        return
    kind, version = str(body.get("kind") or ""), str(body.get("apiVersion") or "")
    group = version.partition("/")[0]
    metadata = body.get("metadata")
    if isinstance(metadata, dict):
        body["metadata"] = metadata = {
            **metadata,
            "namespace": metadata.get("namespace") or namespace,
        }
    if kind.endswith("List") and isinstance(body.get("items"), list):
        collect_all(body["items"], "items")
    elif (version, kind) == ("v1", "Secret") and isinstance(metadata, dict):
        try:
            name = str(metadata["namespace"]), str(metadata.get("name"))
            manifests.secrets[name] = _secret_values(body)
        except (binascii.Error, ValueError, TypeError, AttributeError):
            report(("data",), "a Secret's data must be base64 strings, and its stringData strings")
    elif (version, kind) == ("v1", "ConfigMap") and isinstance(metadata, dict):
        if isinstance(data := body.get("data"), dict):
            name = str(metadata["namespace"]), str(metadata.get("name"))
            manifests.config_maps[name] = {key: str(text).encode() for key, text in data.items()}
    elif version != API_VERSION:
        # Other projects have a kind called Stream too.
        if group == GROUP or (kind in KINDS and ("." not in group or suggestion(group, [GROUP]))):
            report(("apiVersion",), f"must be {API_VERSION}")
    elif kind not in KINDS:
        report(("kind",), f"must be one of {', '.join(KINDS)}{suggestion(kind, KINDS)}")
    else:
        resource = parse(body)
        key = resource.key
        for path, given, known in ((), body, _TOP_LEVEL), (("metadata",), metadata, _METADATA):
            for unknown in given if isinstance(given, dict) else ():
                if unknown not in known:
                    report((*path, unknown), "unknown field" + suggestion(unknown, known), key)
        if first := manifests.sources.get(key):
            place = first.finding(Problem((), ""))
            report(("metadata", "name"), f"already defined at {place.file}:{place.line}", key)
        else:
            manifests.resources[key], manifests.sources[key] = resource, source


def _secret_values(body: dict[str, Any]) -> dict[str, bytes]:
    encoded, plain = body.get("data") or {}, body.get("stringData") or {}
    values = {
        key: base64.b64decode("".join((text or "").split()), validate=True)
        for key, text in encoded.items()
    }
    return values | {key: (text or "").encode() for key, text in plain.items()}

"""Reads manifests as `kubectl apply` would, remembering where each field was written."""

import base64
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lakestream.cli.failure import Failure, printable
from lakestream_operator.manifests.documents import STDIN, UnreadableFile, read_documents
from lakestream_operator.resources import API_VERSION, GROUP, KINDS, Key, Parsed, Problem, parse
from lakestream_operator.resources.parsing import FieldPath, suggestion

_SUFFIXES = (".yaml", ".yml", ".json")
_TOP_LEVEL = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA = (
    *("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "uid"),
    *("generateName", "generation", "resourceVersion", "selfLink", "managedFields"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)


@dataclass(frozen=True)
class Finding:
    """A problem, and the file and line at which to mend it."""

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
    """Everything that a set of files declares."""

    resources: dict[Key, Parsed] = field(default_factory=dict)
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
    """Reads the files and folders in `paths`. Objects that name no namespace get `namespace`."""
    manifests = Manifests()
    for body, source in read_objects(paths, manifests.findings):
        _collect(manifests, body, source, namespace)
    return manifests


def read_objects(
    paths: Iterable[Path], findings: list[Finding]
) -> Iterator[tuple[dict[str, Any], Source]]:
    """Yields the objects of any kind, also those in Lists. Unreadable files go to `findings`."""
    for file in manifest_files(paths):
        name = "<stdin>" if file == STDIN else str(file)
        try:
            for body, lines in read_documents(file):
                yield from _objects(body, Source(name, lines))
        except UnreadableFile as error:
            findings.append(Finding(name, error.line, Problem((), str(error))))


def _objects(body: Any, source: Source) -> Iterator[tuple[dict[str, Any], Source]]:
    path = source.root
    if isinstance(body, dict):
        if not (str(body.get("kind")).endswith("List") and isinstance(body.get("items"), list)):
            yield body, source
            return
        body, path = body["items"], (*path, "items")
    for index, item in enumerate(body if isinstance(body, list) else ()):
        yield from _objects(item, Source(source.file, source.lines, (*path, index)))


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def _collect(manifests: Manifests, body: dict[str, Any], source: Source, namespace: str) -> None:
    def report(path: FieldPath, message: str, key: Key | None = None) -> None:
        manifests.findings.append(source.finding(Problem(path, message), key))

    kind, version = str(body.get("kind") or ""), str(body.get("apiVersion") or "")
    group = version.partition("/")[0]
    metadata = body.get("metadata")
    if isinstance(metadata, dict):
        metadata["namespace"] = metadata.get("namespace") or namespace
        name = str(metadata["namespace"]), str(metadata.get("name"))
    if (version, kind) == ("v1", "Secret") and isinstance(metadata, dict):
        try:
            manifests.secrets[name] = _secret_values(body)
        except (ValueError, TypeError, AttributeError):
            report(("data",), "a Secret's data must be base64 strings, and its stringData strings")
    elif (version, kind) == ("v1", "ConfigMap") and isinstance(metadata, dict):
        if isinstance(data := body.get("data"), dict):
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

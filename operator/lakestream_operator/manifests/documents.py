"""Turns a YAML or JSON file into the values that kubectl would send, and the line of each field."""

import codecs
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lakestream_operator.resources.parsing import FieldPath

STDIN = Path("-")
MAX_FILE_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_EXPANSION = 100_000  # the values that aliases may add to a document, beyond its length


class UnreadableFile(Exception):
    def __init__(self, message: str, line: int = 1) -> None:
        super().__init__(message)
        self.line = line


def read_documents(file: Path) -> Iterator[tuple[Any, dict[FieldPath, int]]]:
    """Raises `UnreadableFile` at the first document that is not YAML."""
    return _documents(_text(file))


def _text(file: Path) -> str:
    try:
        with open(sys.stdin.fileno() if file == STDIN else file, "rb", closefd=file != STDIN) as f:
            data = f.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UnreadableFile(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UnreadableFile(f"is larger than {MAX_FILE_BYTES // 2**20} MiB; split it")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnreadableFile("is not UTF-8 or UTF-16 text; save it as UTF-8", line) from None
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
                raise UnreadableFile(
                    _TOO_DEEP, first_line + getattr(event.start_mark, "line", 0) + 1
                )
        for node in yaml.compose_all(text, loader):
            document = _Document(first_line, node.end_mark.index - node.start_mark.index)
            document.lines[()] = document.line(node)
            yield document.value(node, ()), document.lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = min(mark.line, text.rstrip().count("\n")) if mark else 0
        near = "\n".join(text.split("\n")[max(line - 1, 0) : line + 1])
        hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in near), "")
        raise UnreadableFile(
            f"invalid YAML: {error.problem}{hint}", first_line + line + 1
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise UnreadableFile("invalid YAML: it holds a control character", line) from None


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
                raise UnreadableFile(
                    "invalid YAML: a value does not fit", self.line(node)
                ) from None
        return node.value

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._count(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise UnreadableFile("invalid YAML: << merges mappings only", self.line(node))
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, item in node.value:
            if key.tag == f"{_TAG}merge":
                for other in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    merged = self._entries(other, depth + 1) | merged
            elif not isinstance(key, yaml.ScalarNode):
                message = "invalid YAML: a key must be text; is this an unrendered template?"
                raise UnreadableFile(message, self.line(key))
            elif key.value in own:
                raise UnreadableFile(
                    f"{key.value} is given twice; is a --- missing?", self.line(key)
                )
            else:
                own[key.value] = key, item
        return merged | own

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values_left -= 1
        if depth > MAX_DEPTH:
            raise UnreadableFile(_TOO_DEEP, self.line(node))
        if self._values_left < 0:
            raise UnreadableFile(
                f"its aliases add more than {MAX_EXPANSION:,} values", self.lines[()]
            )
